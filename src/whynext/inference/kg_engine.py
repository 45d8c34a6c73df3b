"""The inference engine of the prospects and graph jobs. It does not import PyTorch."""

from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from scipy import sparse

from whynext.data.ranked_lists import RankedLists
from whynext.data.vocabulary import UNKNOWN
from whynext.errors import InputError
from whynext.explain.attributes import ItemAttributes
from whynext.explain.kg import KgExplainer
from whynext.features.base import CANDIDATE_COUNT
from whynext.features.kg import KgFeatureExtractor, KgModelScoreExtractor
from whynext.features.kg_store import MODEL_GROUP, FeatureLayout, KgFeatureStore
from whynext.graph.schema import NAMESAKE, TRADE_SCHEMA
from whynext.inference.cold_start import match_supplier_attributes
from whynext.inference.engine import Engine, QueryBatch
from whynext.inference.id_lookup import Id, resolve_known_rows, to_id
from whynext.inference.kg_jobs import SCHEMA_BY_JOB, SETTINGS_CLASS_BY_JOB
from whynext.linalg.sparse import binarize, count_pairs
from whynext.persistence.artifact import ModelArtifact
from whynext.persistence.tensors import select_by_prefix
from whynext.ranking.reranker import Reranker
from whynext.ranking.two_stage import ScoreAttribution, TwoStageRanker
from whynext.settings import KgSettings
from whynext.utils.progress import log


def build_kg_ranker(settings: KgSettings, arrays: dict[str, Any], feature_store: KgFeatureStore) -> TwoStageRanker:
    """Return the ranker with the reranker weights in `arrays`, or by model score alone if `settings.ranker` is off."""
    if not settings.ranker:
        return TwoStageRanker.from_score_components([MODEL_GROUP])
    return TwoStageRanker(feature_store.features, Reranker.from_arrays(arrays), CANDIDATE_COUNT)


class KgEngine(Engine):
    """Recommends buyers to suppliers (the prospects job), or items to users (the graph job)."""

    settings: KgSettings

    def __init__(self, artifact: ModelArtifact) -> None:
        super().__init__(artifact)
        manifest = artifact.manifest
        arrays = artifact.arrays
        self.schema = SCHEMA_BY_JOB[manifest["job"]]
        self.query_type = self.schema.user_type
        self.target_type = self.schema.item_type
        self.settings = SETTINGS_CLASS_BY_JOB[manifest["job"]].model_validate(manifest["settings"])
        self.feature_store = KgFeatureStore(
            FeatureLayout(**manifest["layout"]),
            select_by_prefix("signals", arrays),
            self.graph.key_ranges,
            arrays.get("vectors"),
        )
        self.ranker = build_kg_ranker(self.settings, arrays, self.feature_store)
        self._extractor_class = KgFeatureExtractor if self.settings.ranker else KgModelScoreExtractor

    @cached_property
    def item_attributes(self) -> ItemAttributes:
        """The targets' attribute nodes, and which of them a reason may name."""
        arrays = self.artifact.arrays
        return ItemAttributes(
            self.graph,
            self.schema,
            self.feature_store.layout,
            select_by_prefix("sellers", arrays),
            arrays.get("hidden"),
        )

    def create_extractor(self, rows: np.ndarray) -> KgFeatureExtractor:
        return self._extractor_class.from_rows(self.feature_store, rows)

    def describe_empty_list(self, where_mask: np.ndarray | None) -> str:
        reason = super().describe_empty_list(where_mask)
        if self.schema == TRADE_SCHEMA and where_mask is None:
            reason += " Fit again with --companies, a file of firms to choose from."
        return reason

    def _resolve_known_query(self, key: Id | None) -> QueryBatch:
        """Resolve `key`. A company that is in the company table and has no sales becomes a cold-start query."""
        node_id = to_id(key)
        user_row = int(self.graph.find_rows(self.query_type, [node_id])[0])
        item_row = int(self.graph.find_rows(self.target_type, [node_id])[0])
        if user_row == UNKNOWN and item_row != UNKNOWN and self.artifact.arrays["listed"][item_row]:
            return self._resolve_company_query(item_row)
        return super()._resolve_known_query(key)

    def _resolve_company_query(self, buyer_row: int) -> QueryBatch:
        """Return a cold-start query with the buyer's attributes from the company table. The buyer is excluded."""
        attribute_edges = self.graph.edges.filter(head=buyer_row + self.graph.offsets["buyer"], origin="companies")
        extractor = self._create_cold_start_extractor(
            attribute_edges["tail"].to_numpy(), item_rows=np.zeros(0), excluded_rows=np.array([buyer_row])
        )
        companies = self.graph.vocabularies[self.target_type]
        return QueryBatch(companies.ids[[buyer_row]], companies.names[[buyer_row]], extractor)

    def _resolve_new_query(self, query_features: dict[str, Any]) -> QueryBatch:
        is_supplier = self.schema == TRADE_SCHEMA
        if not is_supplier and query_features.keys() != {"items"}:
            raise InputError("A new user is described by the items that it chose. Give its `items`, or --item.")
        if is_supplier and "items" in query_features:
            raise InputError(
                "A new supplier is described by what it `sells`, its `industry` or its `customers`, and not by items."
            )
        history_option = "customers" if is_supplier else "items"
        if history_option in query_features:
            item_rows = resolve_known_rows(self.graph, self.target_type, query_features[history_option], history_option)
        else:
            item_rows = np.zeros(0)
        attribute_keys, error_messages = match_supplier_attributes(self.artifact, query_features)
        if error_messages:
            if not attribute_keys and not len(item_rows):
                raise InputError(" ".join(error_messages))
            log.info(f"{' '.join(error_messages)} The rest of the description is used.")
        extractor = self._create_cold_start_extractor(np.array(attribute_keys), item_rows, excluded_rows=item_rows)
        label = pl.Series([f"new {self.query_type}"])
        return QueryBatch(label, label, extractor)

    def _create_cold_start_extractor(
        self, attribute_keys: np.ndarray, item_rows: np.ndarray, excluded_rows: np.ndarray
    ) -> KgFeatureExtractor:
        """Return the feature extractor of one query that is not in the training data.

        Args:
            attribute_keys: The node keys of the query's attributes. A repeated key weighs 1 + log(count).
            item_rows: The rows of the targets that the query has interacted with.
            excluded_rows: The rows of the targets that must not be recommended.
        """
        user_attributes = _count_indices(attribute_keys, self.graph.node_count)
        user_attributes.data = 1 + np.log(user_attributes.data)
        user_items = binarize(_count_indices(item_rows, self.target_count))
        excluded = _count_indices(excluded_rows, self.target_count)
        # A new query's interactions have no dates, so `user_items` also serves as the recency-weighted matrix.
        return self._extractor_class(self.feature_store, user_items, user_items, user_attributes, excluded, None)

    def _explain_lists(
        self, extractor: KgFeatureExtractor, ranked: RankedLists, attribution: ScoreAttribution
    ) -> dict[str, pl.Series]:
        return KgExplainer(self.item_attributes, extractor, ranked).explain(attribution)

    def _describe_exclusion(self, queries: QueryBatch, target_row: int) -> str:
        if self.schema != TRADE_SCHEMA:
            return "Not offered, because you have already chosen it."
        if queries.is_fitted:
            buyer_key = target_row + self.graph.offsets["buyer"]
            edges = self.graph.edges.filter(head=queries.extractor.rows[0], tail=buyer_key)
            if NAMESAKE in edges["relation"]:
                return "Not offered, because it is another spelling of your own firm, or of one already your customer."
        if queries.ids[0] == self.graph.vocabularies[self.target_type].ids[target_row]:
            return "Not offered, because it is your own firm."
        return "Not offered, because it is already your customer."


def _count_indices(indices: np.ndarray, column_count: int) -> sparse.csr_array:
    """Return how often each index occurs, with shape (1, column_count)."""
    return count_pairs(np.zeros(len(indices)), indices, (1, column_count))
