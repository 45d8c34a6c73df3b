"""Times storing and querying a synthetic intention graph of the paper's size, and deriving its item graph."""

import numpy as np
import polars as pl
from made_up import build_vocabularies
from stages import create_parser, ensure_dataset, print_report, time_stage

from whynext.data.sequences import Sequences
from whynext.graph.store import Graph
from whynext.intentions.item_graph import ItemGraph
from whynext.linalg.sparse import get_entry_rows
from whynext.persistence import store
from whynext.persistence.artifact import ModelArtifact, derive_manifest
from whynext.settings import SessionSettings

TWO_HOP_QUERY = """
SELECT related.relation, count(*) AS paths FROM nodes
JOIN edges AS intention_edges ON intention_edges.head = nodes.key AND intention_edges.relation = 'has_intention'
JOIN edges AS related ON related.head = intention_edges.tail
WHERE nodes.type = 'session' AND nodes.id = '0000007' GROUP BY ALL ORDER BY ALL
"""
TOP_IN_DEGREE_QUERY = (
    "SELECT tail, count(*) AS edges FROM edges WHERE relation = 'causes' GROUP BY tail ORDER BY edges DESC LIMIT 3"
)

options = create_parser(__doc__).parse_args()
data_directory = ensure_dataset("graph", options)
with time_stage("Storing"):
    graph = Graph(build_vocabularies(options.scale), data_directory / "edges.parquet")
    store.write_artifact(data_directory / "model", ModelArtifact(derive_manifest({"history": []}), graph, {}, {}))
with time_stage("Opening"):
    graph = store.read_artifact(data_directory / "model").graph
with time_stage("graph stats"), pl.Config(tbl_rows=5):
    print(graph.stats().filter(kind="total").select("name", "count"))
with time_stage("graph sql, two steps from a session"):
    print(graph.sql(TWO_HOP_QUERY))
with time_stage("graph sql, a count by node"):
    print(graph.sql(TOP_IN_DEGREE_QUERY))
with time_stage("Sessions that meta-paths connect"):
    empty_text_embeddings = np.zeros((len(graph.vocabularies["item"]), 0), dtype=np.float32)
    item_graph = ItemGraph(graph, empty_text_embeddings, SessionSettings(item_graph=("concepts", "relations")))
with time_stage("Item graph"):
    item_sessions = graph.to_matrix("item", "in_session", "session")
    sessions = Sequences.from_events(item_sessions.indices, get_entry_rows(item_sessions), item_sessions.shape[1])
    sources = item_graph.build_sources(sessions)
print({name: f"{source.nnz:,} edges" for name, source in sources.items()})
print_report()
