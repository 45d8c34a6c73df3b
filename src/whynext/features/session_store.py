"""The feature store of the sessions job: item tables that are computed once per fit.

The table keys are saved with the model:

- "tie_starts" and "tie_items": the CSR row pointers and column indices of the item neighbor graph.
- "tie_strengths", shape (edges, `NEIGHBOR_CHANNELS`): the square roots of each edge's similarities.
- "item_facts", shape (items, 4): the log session count, the log lifts of being a session's last and first item, and
  the mean event type (0 for a view, 2 for a purchase).
- "stages", shape (items,): the HodgeRank score, which is higher for items that come later in sessions.
- "usual_lengths", shape (items,): the mean centered log length of the item's sessions.
- "brand" and "category", shape (items,): the group codes. "brand_lift" and "category_lift" are indexed by two codes.
- "period_limits", shape (periods - 1,): time quantiles. "trend", shape (periods, items): log popularity in each period.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from scipy import sparse

from whynext.data.sequences import Sequences
from whynext.data.sessions import SessionMetadata
from whynext.data.vocabulary import Vocabulary
from whynext.features.session_schema import NEIGHBOR_CHANNEL_WEIGHTS
from whynext.graph.schema import SERVES, SIMULTANEOUS
from whynext.graph.store import Graph
from whynext.intentions.dataset import GROUP_RELATIONS
from whynext.intentions.templates import TEMPLATES
from whynext.linalg.dense import normalize_vectors
from whynext.linalg.sparse import (
    apply_idf,
    binarize,
    compute_co_occurrence,
    count_pairs,
    get_entry_rows,
    get_values,
    keep_top_k_per_row,
    multiply_top_k,
    normalize_rows_l2,
    remove_diagonal,
    scale_columns,
    scale_rows,
    sum_pair_weights,
)
from whynext.retrieval.ivf_index import IvfIndex

_LOG_COUNT_COLUMN = 0
"""The column of the table "item_facts" that holds log(1 + the item's session count)."""
_MAX_SESSION_NEIGHBORS = 80
_MAX_CONTENT_NEIGHBORS = 30
_MAX_TRANSITION_GAP = 10
_GAP_DECAY_EXPONENT = 0.75
_MAX_HODGE_RANK_ITERATIONS = 50
_MAX_DOCUMENT_FREQUENCY = 2000
_MAX_LIFT_GROUPS = 500
_PERIOD_COUNT = 48
_TREND_HALF_LIFE_PERIODS = 2
# Pseudocounts for additive smoothing.
_SESSION_PSEUDOCOUNT = 2
_RATE_PSEUDOCOUNT = 3
_LIFT_PSEUDOCOUNT = 0.3
_TREND_PSEUDOCOUNT = 0.3


@dataclass(frozen=True)
class SessionFeatureStore:
    """The feature tables, the fitted sessions and the sequence model."""

    tables: dict[str, np.ndarray]
    text_embeddings: np.ndarray
    """Shape (items, text_dim), whitened. `text_dim` is 0 if items have no text."""
    sessions: Sequences
    session_metadata: SessionMetadata
    allows_repeats: bool
    embedding_components: dict[str, np.ndarray]
    """Arrays of shape (items, embedding_dim) that sum to the model's item embeddings. Empty without a model."""
    encode: Callable[[np.ndarray, Sequences], np.ndarray]
    """Takes the model's item embeddings and sessions, and returns the session embeddings."""
    index: IvfIndex | None = None

    @cached_property
    def vectors(self) -> np.ndarray:
        """Shape (items, embedding_dim): the model's item embeddings. `embedding_dim` is 0 without a model."""
        if self.index:
            return self.index.vectors
        if self.embedding_components:
            return sum(self.embedding_components.values())  # type: ignore[return-value]
        return self.text_embeddings[:, :0]

    @cached_property
    def centered_vectors(self) -> np.ndarray:
        """`vectors`, centered and L2-normalized."""
        return normalize_vectors(self.vectors - self.vectors.mean(axis=0))

    @property
    def item_log_counts(self) -> np.ndarray:
        """Shape (items,): log(1 + session count), the popularity feature."""
        return self.tables["item_facts"][:, _LOG_COUNT_COLUMN]

    @cached_property
    def neighbor_retrieval_weights(self) -> np.ndarray:
        """Shape (edges,): the weight of each neighbor edge in the retrieval score."""
        return np.square(self.tables["tie_strengths"] @ np.array(NEIGHBOR_CHANNEL_WEIGHTS, dtype=np.float32))


def build_session_tables(graph: Graph, sessions: Sequences, metadata: SessionMetadata) -> dict[str, np.ndarray]:
    """Compute the tables that the module docstring lists.

    `graph` provides the items' titles, groups and intentions. Its session nodes are not read.
    """
    item_count = len(graph.vocabularies["item"])
    session_items = binarize(sessions.to_count_matrix(item_count))
    session_counts = session_items.sum(axis=0)
    smoothed_counts = session_counts + _SESSION_PSEUDOCOUNT
    next_counts, later_weights = _count_transitions(sessions, item_count)
    hodge_ranks = _compute_hodge_rank(later_weights)
    degree_weights = smoothed_counts**-0.5
    later_weights = scale_columns(scale_rows(later_weights, degree_weights), degree_weights)
    # One (items, items) matrix for each of NEIGHBOR_CHANNELS.
    similarities = [
        keep_top_k_per_row(scale_rows(next_counts, 1 / smoothed_counts), _MAX_SESSION_NEIGHBORS),
        keep_top_k_per_row(later_weights, _MAX_SESSION_NEIGHBORS),
        keep_top_k_per_row(later_weights.T.tocsr(), _MAX_SESSION_NEIGHBORS),
        compute_co_occurrence(session_items, _MAX_SESSION_NEIGHBORS),
        _compute_title_similarity(graph.vocabularies["item"]),
        *_compute_intention_similarities(graph, session_counts),
    ]
    neighbors = binarize(sum(similarities[1:], similarities[0]))
    edge_rows = get_entry_rows(neighbors)
    log_lengths = np.log(np.maximum(sessions.lengths, 1))
    tables = {
        "tie_starts": neighbors.indptr,
        "tie_items": neighbors.indices,
        "tie_strengths": np.column_stack(
            [np.sqrt(get_values(similarity, edge_rows, neighbors.indices)) for similarity in similarities]
        ),
        "item_facts": _compute_item_features(sessions, metadata, session_counts),
        "stages": hodge_ranks,
        "usual_lengths": ((log_lengths - log_lengths.mean()) @ session_items / smoothed_counts).astype(np.float32),
    }
    for node_type, relation in GROUP_RELATIONS.items():
        item_groups = graph.to_matrix("item", relation, node_type)
        tables |= _build_group_tables(node_type, item_groups, later_weights, session_counts)
    return tables | _build_trend_tables(session_items, metadata.times)


def _compute_item_features(sessions: Sequences, metadata: SessionMetadata, session_counts: np.ndarray) -> np.ndarray:
    """Return the table "item_facts". `session_counts` has shape (items,)."""
    item_count = len(session_counts)
    smoothed_counts = session_counts + _RATE_PSEUDOCOUNT
    mean_rate = len(sessions) / session_counts.sum()

    def compute_log_lift(events: np.ndarray) -> np.ndarray:
        """Compare each item's rate of being one of `events`, which has one event per session, with the mean rate."""
        counts = np.bincount(sessions.items[events], minlength=item_count)
        return np.log((counts + _RATE_PSEUDOCOUNT * mean_rate) / smoothed_counts / mean_rate)

    # The sessions need not cover every element of `sessions.items`.
    _, events = Sequences(np.arange(len(sessions.items)), sessions.starts, sessions.ends).to_events()
    mean_event_types = np.bincount(sessions.items[events], metadata.event_types[events], item_count) / smoothed_counts
    columns = [
        np.log1p(session_counts),
        compute_log_lift(sessions.ends - 1),
        compute_log_lift(sessions.starts),
        mean_event_types,
    ]
    return np.column_stack(columns).astype(np.float32)


def _count_transitions(sessions: Sequences, item_count: int) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Count how often the column's item follows the row's. Both results have shape (items, items).

    The first counts direct transitions. The second counts gaps of up to `_MAX_TRANSITION_GAP` events, with weights
    that decay with the gap. Repeats of one item are left to the repeat features.
    """
    session_rows, items = sessions.to_events()

    def count_at_gap(gap: int) -> sparse.csr_array:
        starts = np.flatnonzero((session_rows[:-gap] == session_rows[gap:]) & (items[:-gap] != items[gap:]))
        weights = np.full(len(starts), gap**-_GAP_DECAY_EXPONENT)
        return sum_pair_weights(items[starts], items[starts + gap], weights, (item_count, item_count))

    next_counts = count_at_gap(1)
    return next_counts, sum(map(count_at_gap, range(2, _MAX_TRANSITION_GAP + 1)), next_counts)


def _compute_hodge_rank(transitions: sparse.csr_array) -> np.ndarray:
    """Score the items by least squares, so that a later item tends to be 1 higher (HodgeRank; Jiang et al., 2011)."""
    from scipy.sparse.linalg import cg  # Slow to import, and serving never fits.

    adjacency = transitions + transitions.T
    degrees = adjacency.sum(axis=1) + 1
    laplacian = sparse.diags_array(degrees) - adjacency
    net_inflows = transitions.sum(axis=0) - transitions.sum(axis=1)
    scores, _ = cg(laplacian, net_inflows, maxiter=_MAX_HODGE_RANK_ITERATIONS, M=sparse.diags_array(1 / degrees))
    return scores.astype(np.float32)


def _compute_title_similarity(items: Vocabulary) -> sparse.csr_array:
    """Return the largest TF-IDF cosine similarities of titles. An id that stands in for a title is ignored."""
    titles = pl.DataFrame([items.ids, items.names]).with_row_index().filter(pl.col("id") != pl.col("name"))
    words = titles.select("index", word=pl.col("name").str.to_lowercase().str.extract_all(r"\w\w+")).explode("word")
    words = words.drop_nulls().filter(pl.len().over("word") <= _MAX_DOCUMENT_FREQUENCY)
    vocabulary = Vocabulary.from_columns(words["word"])
    shape = (len(items), len(vocabulary))
    word_counts = count_pairs(words["index"].to_numpy(), vocabulary.encode(words["word"]), shape)
    tfidf = normalize_rows_l2(apply_idf(binarize(word_counts)))
    return remove_diagonal(multiply_top_k(tfidf, tfidf.T, _MAX_CONTENT_NEIGHBORS + 1))


def _compute_intention_similarities(graph: Graph, session_counts: np.ndarray) -> list[sparse.csr_array]:
    """Return two (items, items) matrices: for serving the same intention, and a simultaneous or following one."""
    item_count = len(session_counts)
    if "intention" not in graph.vocabularies:
        return [sparse.csr_array((item_count, item_count), dtype=np.float32)] * 2
    serves = graph.to_matrix("item", SERVES, "intention", "score")
    relations = {name: graph.to_matrix("intention", name, "intention", "score") for name in TEMPLATES}
    successors = sum(relations.values(), relations[SIMULTANEOUS].T)
    # Hundreds of items can serve one intention, so the popular ones are preferred as neighbors.
    served_by = scale_rows(serves, np.log1p(session_counts) / np.log1p(session_counts.max())).T
    return [
        remove_diagonal(multiply_top_k(item_intentions, served_by, _MAX_CONTENT_NEIGHBORS))
        for item_intentions in (serves, serves @ successors)
    ]


def _build_group_tables(
    node_type: str, item_groups: sparse.csr_array, transitions: sparse.csr_array, session_counts: np.ndarray
) -> dict[str, np.ndarray]:
    """Return each item's brand or category code, and the log lift of transitions from one code to another.

    Codes start at 1 for the most popular group, and 0 means no group. In the lift table, the groups past
    `_MAX_LIFT_GROUPS` share the code 0.
    """
    group_codes = np.argsort(np.argsort(-(session_counts @ item_groups), kind="stable")) + 1
    item_codes = (item_groups @ group_codes).astype(np.int32)
    item_count = len(item_codes)
    code_count = min(len(group_codes), _MAX_LIFT_GROUPS) + 1
    lift_codes = np.where(item_codes < code_count, item_codes, 0)
    one_hot = count_pairs(np.arange(item_count), lift_codes, (item_count, code_count))
    observed = (one_hot.T @ transitions @ one_hot).toarray()
    expected = np.outer(observed.sum(axis=1), observed.sum(axis=0)) / max(observed.sum(), 1e-9)
    log_lift = np.log((observed + _LIFT_PSEUDOCOUNT) / (expected + _LIFT_PSEUDOCOUNT))
    return {node_type: item_codes, f"{node_type}_lift": log_lift.astype(np.float32)}


def _build_trend_tables(session_items: sparse.csr_array, times: np.ndarray) -> dict[str, np.ndarray]:
    """Return the period boundaries, and each item's log fraction of exponentially decayed counts up to each period."""
    finite_times = times[np.isfinite(times)]
    boundaries = finite_times
    if len(finite_times):
        boundaries = np.unique(np.quantile(finite_times, np.arange(1, _PERIOD_COUNT) / _PERIOD_COUNT))
    shape = (len(boundaries) + 1, len(times))
    period_sessions = count_pairs(np.searchsorted(boundaries, times), np.arange(len(times)), shape)
    counts = (period_sessions @ session_items).toarray()
    decay = 0.5 ** (1 / _TREND_HALF_LIFE_PERIODS)
    for period in range(1, len(counts)):
        counts[period] += decay * counts[period - 1]
    counts += _TREND_PSEUDOCOUNT
    return {
        "period_limits": boundaries,
        "trend": np.log(counts / counts.sum(axis=1, keepdims=True)).astype(np.float16),
    }
