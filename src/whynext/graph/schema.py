"""The names of the relations and node types that several packages share."""

from dataclasses import dataclass

import polars as pl
from scipy import sparse

from whynext.graph.store import Graph
from whynext.linalg.sparse import count_pairs

# Relations of the trade graph.
BOUGHT_KEYWORD = "bought_keyword"
IN_INDUSTRY = "in_industry"
BUYS_FROM_INDUSTRY = "buys_from_industry"
SELLS_KEYWORD = "sells_keyword"
SELLS_IN_INDUSTRY = "sells_in_industry"
SAME_COMPANY = "same_firm"
CREDITED = "credited"
NAMESAKE = "namesake"
PART_OF = "part_of"

# Relations of the session graphs.
BEFORE = "before"
SIMULTANEOUS = "simultaneous"
CAUSES = "causes"
SERVES = "serves"
SIMILAR_TO = "similar_to"


@dataclass(frozen=True)
class InteractionSchema:
    """A job's names for users, items and the relation between them. These are its graph's first two node types."""

    user_type: str
    relation: str
    item_type: str

    def get_user_items(self, graph: Graph, value: str = "support") -> sparse.csr_array:
        """Return the interactions as a (users, items) matrix of the edge column `value`."""
        return graph.to_matrix(self.user_type, self.relation, self.item_type, value)

    def get_exclusion_matrix(self, graph: Graph) -> sparse.csr_array:
        """Return the (users, items) matrix of the pairs not to recommend: those with an edge of any relation."""
        user_count = len(graph.vocabularies[self.user_type])
        item_count = len(graph.vocabularies[self.item_type])
        edges = graph.edges.filter(pl.col("head") < user_count, pl.col("tail") < user_count + item_count)
        return count_pairs(edges["head"].to_numpy(), edges["tail"].to_numpy() - user_count, (user_count, item_count))


TRADE_SCHEMA = InteractionSchema("supplier", "sells_to", "buyer")
TRIPLE_SCHEMA = InteractionSchema("user", "interacts_with", "item")
