"""The interaction schema and the settings class of each job that the knowledge graph engine serves."""

from whynext.graph.schema import TRADE_SCHEMA, TRIPLE_SCHEMA
from whynext.settings import KgSettings, ProspectSettings

SCHEMA_BY_JOB = {"prospects": TRADE_SCHEMA, "graph": TRIPLE_SCHEMA}
SETTINGS_CLASS_BY_JOB: dict[str, type[KgSettings]] = {"prospects": ProspectSettings, "graph": KgSettings}
