"""Queries on the trade graph of a prospects model. `model.trade` exposes them."""

import numpy as np
import polars as pl
from scipy import sparse

from whynext.data.ranked_lists import RankedLists
from whynext.errors import InputError
from whynext.explain.base import format_counts, get_quoted_names
from whynext.graph.paths import NO_NODE
from whynext.inference.id_lookup import Id, validate_count
from whynext.inference.kg_engine import KgEngine
from whynext.linalg.sparse import find_top_k_columns, keep_top_k_per_row, normalize_rows_l2, scale_columns
from whynext.retrieval.top_k import select_top_k
from whynext.utils.entry_points import entry_point_methods

_NEIGHBOR_COUNT = 100
_MAX_REASON_ATTRIBUTES = 3
_POPULARITY_WEIGHT = 1e-4  # Breaks ties, and ranks the suppliers that no neighbor has.
_EPSILON = 1e-9
_SCORE_DECIMALS = 4


@entry_point_methods
class TradeQueries:
    """Queries on a trade graph. The results contain the data of all suppliers, and must not be shown to one."""

    def __init__(self, engine: KgEngine) -> None:
        self._engine = engine
        self._graph = engine.graph
        self._feature_tables = engine.feature_store.tables

    def words(self) -> pl.DataFrame:
        """List the new words and compounds that the fit discovered in the item names.

        Returns:
            One row per word. Edit the column `keep`, and pass the table to a fit or an update as `words`.

        Raises:
            InputError: If the model was fitted without item names.

        Example:
            >>> model.trade.words().write_csv("words.csv")
        """
        if "words" not in self._engine.artifact.tables:
            raise InputError("This model has no words. Fit it on item names, named with --column item=NAME if need be.")
        return self._engine.artifact.tables["words"]

    def spellings(self) -> pl.DataFrame:
        """List the company ids that may be name variants of another company.

        Returns:
            One row per suspected duplicate. Edit the column `merge`, and pass the table to a fit or an update as
            `merge`.

        Example:
            >>> model.trade.spellings().write_csv("spellings.csv")
        """
        return self._engine.artifact.tables["spellings"]

    def similar(self, buyer: Id, k: int = 10) -> pl.DataFrame:
        """Rank the buyers most similar to one buyer, by their suppliers, keywords, industries and attributes.

        Args:
            buyer: The buyer's id.
            k: The maximum number of buyers.

        Returns:
            The columns `rank`, `buyer`, `name`, `score` and `reason`.

        Raises:
            InputError: If `buyer` is unknown or `k` is not a positive integer.

        Example:
            >>> model.trade.similar("Alder Bakery", k=5)
        """
        buyer_row = self._engine.resolve_row("buyer", buyer)
        attributes = self._engine.item_attributes
        ranked = _rank_positive_scores(self._compute_buyer_similarities(buyer_row), k)
        buyer_suppliers = attributes.item_users[[buyer_row]].T.toarray()[:, 0]
        common_supplier_counts = (attributes.item_users[ranked.targets] @ buyer_suppliers).astype(int)
        clauses = [f"Has {count} in common" for count in format_counts(common_supplier_counts, "supplier")]
        reasons = self._build_reasons(clauses, attributes.item_attributes[ranked.targets], buyer_row, "shares")
        return self._build_result_table("buyer", ranked, reasons)

    def suppliers(self, buyer: Id, k: int = 10) -> pl.DataFrame:
        """Rank new suppliers for a buyer, by k-nearest-neighbor collaborative filtering over similar buyers.

        Args:
            buyer: The buyer's id.
            k: The maximum number of suppliers.

        Returns:
            The columns `rank`, `supplier`, `name`, `score` and `reason`. The buyer's present suppliers are excluded.

        Raises:
            InputError: If `buyer` is unknown or `k` is not a positive integer.

        Example:
            >>> model.trade.suppliers("Alder Bakery", k=5)
        """
        buyer_row = self._engine.resolve_row("buyer", buyer)
        supplier_buyers = self._feature_tables["chosen"]
        similarities = sparse.csr_array(self._compute_buyer_similarities(buyer_row))
        neighbor_similarities = keep_top_k_per_row(similarities, _NEIGHBOR_COUNT).toarray()[0]
        neighbor_weights = neighbor_similarities**2 / max(np.sum(neighbor_similarities**2), _EPSILON)
        popularity = _POPULARITY_WEIGHT * np.diff(supplier_buyers.indptr) / supplier_buyers.shape[1]
        scores = supplier_buyers @ neighbor_weights + popularity
        excluded = self._feature_tables["barred"][:, [buyer_row]].T.tocsr()
        ranked = _rank_positive_scores(scores[None], k, excluded)

        neighbor_counts = (supplier_buyers[ranked.targets] @ (neighbor_similarities > 0)).astype(int)
        clauses = [f"Sells to {count} like this one" for count in format_counts(neighbor_counts, "buyer")]
        attributes = self._engine.item_attributes
        supplier_attributes = self._feature_tables["own"][ranked.targets][:, attributes.nodes]
        supplier_keywords = supplier_attributes.multiply(attributes.is_keyword).tocsr()
        reasons = self._build_reasons(clauses, supplier_keywords, buyer_row, "sells")
        return self._build_result_table("supplier", ranked, reasons)

    def _compute_buyer_similarities(self, buyer_row: int) -> np.ndarray:
        """Return the similarity of one buyer to each buyer, with shape (1, buyers), and 0 for the buyer itself.

        It is half the cosine of their suppliers plus half the mean cosine of their attributes over the relations.
        """
        buyer_suppliers = normalize_rows_l2(self._engine.item_attributes.item_users)
        relation_matrices = self._engine.feature_store.item_attribute_matrices
        similarities = (buyer_suppliers[[buyer_row]] @ buyer_suppliers.T).toarray() / 2
        similarities += sum(
            (buyer_attributes[[buyer_row]] @ attribute_buyers).toarray() / (2 * len(relation_matrices))
            for buyer_attributes, attribute_buyers in relation_matrices
        )
        similarities[0, buyer_row] = 0
        return similarities

    def _build_reasons(
        self, clauses: list[str], result_attributes: sparse.csr_array, buyer_row: int, verb: str
    ) -> list[str]:
        """Append to each clause `verb` and the most informative public attributes that the buyer also has.

        `result_attributes` has shape (clauses, attributes).
        """
        attributes = self._engine.item_attributes
        buyer_attributes = attributes.item_attributes[[buyer_row]].toarray()[0]
        weights = buyer_attributes * attributes.informativeness * attributes.is_public
        top_columns = find_top_k_columns(scale_columns(result_attributes, weights), _MAX_REASON_ATTRIBUTES)
        reasons = []
        for clause, columns in zip(clauses, top_columns, strict=True):
            node_keys = attributes.nodes[columns[columns != NO_NODE]]
            names = ", ".join(dict.fromkeys(get_quoted_names(self._graph, node_keys)))
            reasons.append(f"{clause}; {verb} {names}." if names else f"{clause}.")
        return reasons

    def _build_result_table(self, node_type: str, ranked: RankedLists, reasons: list[str]) -> pl.DataFrame:
        companies = self._graph.vocabularies[node_type]
        return pl.DataFrame(
            {
                "rank": ranked.ranks,
                node_type: companies.ids.gather(ranked.targets),
                "name": companies.names.gather(ranked.targets),
                "score": ranked.scores.astype(float).round(_SCORE_DECIMALS),
                "reason": pl.Series(reasons, dtype=pl.String),
            }
        )


def _rank_positive_scores(scores: np.ndarray, k: int, excluded: sparse.csr_array | None = None) -> RankedLists:
    """Return the top `k` positive entries of `scores` that are not in `excluded`. Both have shape (1, companies)."""
    return RankedLists.from_dense(*select_top_k(scores, validate_count(k), excluded, scores[0] > 0))
