"""The clause templates of the prospects and graph jobs."""

import re
from dataclasses import dataclass
from functools import lru_cache

from whynext.explain.base import escape_template, join_names
from whynext.graph.schema import BOUGHT_KEYWORD, BUYS_FROM_INDUSTRY, IN_INDUSTRY

_VERBS = {BOUGHT_KEYWORD: "buys", IN_INDUSTRY: "is in the industry", BUYS_FROM_INDUSTRY: "buys from the industry"}
_LOCATION_LABEL = re.compile(r"\b(city|town|county|region|state|province|country|district|area)$")


@dataclass(frozen=True)
class ClauseTemplates:
    """The nouns and templates that differ between the two jobs."""

    anchor_noun: str
    pronouns: tuple[str, str]
    common_users: str
    connected: str
    popular: str
    gained_user: str
    recently_chosen: str

    def format_anchors(self, names: list[str]) -> str:
        plural_suffix = "s" if len(names) > 1 else ""
        return f"your {self.anchor_noun}{plural_suffix} {join_names(names)}"


TRADE_TEMPLATES = ClauseTemplates(
    anchor_noun="customer",
    pronouns=("that customer", "those customers"),
    common_users="buys from some of the same suppliers as {anchor}",
    connected="is connected in the trade graph to {anchor}",
    popular="is a popular buyer, with {count}",
    gained_user="has taken on a new supplier lately",
    recently_chosen="has been buying lately",
)
GRAPH_TEMPLATES = ClauseTemplates(
    anchor_noun="earlier choice",
    pronouns=("that choice", "those choices"),
    common_users="is chosen by some of the same people as {anchor}",
    connected="is connected in the graph to {anchor}",
    popular="is popular, with {count}",
    gained_user="has gained a new user lately",
    recently_chosen="has been chosen lately",
)
SIMILAR_SUPPLIERS_TEMPLATE = "buys from {count} that, like you, sold {facts}"


def _format_label(relation: str) -> str:
    """Return a dotted name's last segment, or its middle one where it leads back to the item, as in film.actor.film."""
    segments = [segment for segment in re.split(r"[./#:]", relation) if segment] or [relation]
    is_round_trip = len(segments) > 2 and segments[0] == segments[-1]
    return escape_template(segments[-2 if is_round_trip else -1].replace("_", " ").lower())


@lru_cache(maxsize=2**12)
def get_graph_template(relation: str, is_direct: bool) -> str:
    """Return the graph job's template for an attribute. `is_direct` means that its node is itself the anchor."""
    if is_direct:
        return f"is linked ({_format_label(relation)}) to {{anchor}}"
    return f"shares {{facts}} ({_format_label(relation)}) with {{anchor}}"


@lru_cache(maxsize=2**12)
def get_trade_template(relation: str, describes_purchases: bool, anchor_count: int) -> str:
    """Return the template for an attribute shared with `anchor_count` customers, or with the supplier if that is 0."""
    label = _format_label(relation)
    if relation in _VERBS:
        verb = _VERBS[relation]
    elif describes_purchases:
        verb = f"has purchases with the {label}"
    elif _LOCATION_LABEL.search(label):
        verb = f"is in the {label}"
    else:
        verb = f"has the {label}"
    if not anchor_count:
        suffix = "which you sell" if relation == BOUGHT_KEYWORD else "which is yours too"
        return f"{verb} {{facts}}, {suffix}"
    singular, plural = ("is", "are") if verb.startswith("is ") else ("does", "do")
    return f"{verb} {{facts}}, as {{anchor}} {plural if anchor_count > 1 else singular}"
