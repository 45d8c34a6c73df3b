"""Builds the item graph that RIGRec convolves over.

Each source is a sparse matrix of shape (items, items) whose rows sum to 1 or are empty.
"""

from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np
from scipy import sparse

from whynext.data.sequences import Sequences
from whynext.errors import InputError
from whynext.graph.adjacency import DiskAdjacency
from whynext.graph.schema import SERVES
from whynext.graph.store import Graph
from whynext.intentions.templates import TEMPLATES
from whynext.linalg.dense import center_vectors, compute_pair_dots
from whynext.linalg.sparse import (
    apply_idf,
    binarize,
    compute_co_occurrence,
    compute_idf_from_counts,
    count_pairs,
    get_entry_rows,
    keep_top_k_per_row,
    multiply_top_k,
    normalize_rows_l1,
    normalize_rows_l2,
    remove_diagonal,
    scale_columns,
    split_row_blocks,
    sum_pair_weights,
)
from whynext.retrieval.ivf_index import find_nearest
from whynext.settings import SessionSettings
from whynext.utils.threads import map_in_threads

INTENTION_SOURCES = ("concepts", "relations")
NEIGHBOR_COUNT = 10
_MAX_GROUP_NEIGHBORS = 30
_MAX_GROUPS_PER_ITEM = 10 * _MAX_GROUP_NEIGHBORS
_MAX_CO_OCCURRING_ITEMS = 10 * NEIGHBOR_COUNT
_MAX_PROFILE_ENTRIES = 30
_ELEMENTS_PER_PROFILE_PAIR = 8 * _MAX_PROFILE_ENTRIES  # Sets the block size of the profile products.
_CROSS_SESSION_WEIGHT = 0.15  # Relative to co-occurrence within a session.
_SESSION_INTENTION_WEIGHT = 0.6  # Relative to the intentions that an item serves.
_MIN_TITLE_SIMILARITY = 0.35
_MIN_TEXT_WEIGHT = 0.01
_FULL_COVERAGE_THRESHOLD = 0.999  # 1, less a tolerance for rounding errors.
_HASH_RANGE = 2**48


def find_similar_titles(embeddings: np.ndarray) -> sparse.csr_array:
    """Return the positive cosines of each item's `NEIGHBOR_COUNT` nearest neighbors in the whitened `embeddings`."""
    neighbors = find_nearest(embeddings, embeddings, NEIGHBOR_COUNT + 1, "similar titles")
    neighbors = neighbors.select(neighbors.queries != neighbors.targets)
    mask = (neighbors.scores > 0) & (neighbors.positions < NEIGHBOR_COUNT)
    shape = (len(embeddings), len(embeddings))
    return sum_pair_weights(neighbors.queries[mask], neighbors.targets[mask], neighbors.scores[mask], shape)


def filter_similar_pairs(similarities: sparse.csr_array, embeddings: np.ndarray) -> sparse.csr_array:
    """Keep the pairs whose centered `embeddings` have a cosine of at least `_MIN_TITLE_SIMILARITY`.

    In a small catalog even the nearest title can be unrelated.
    """
    if not similarities.nnz:
        return similarities
    centered = center_vectors(embeddings)
    filtered = similarities.copy()
    cosines = compute_pair_dots(centered, get_entry_rows(filtered), centered, filtered.indices)
    filtered.data *= cosines >= _MIN_TITLE_SIMILARITY
    filtered.eliminate_zeros()
    return filtered


def weight_co_occurrence_by_text(co_occurrence: sparse.csr_array, embeddings: np.ndarray) -> sparse.csr_array:
    """Multiply `co_occurrence` by the text cosine, if items have text, and keep each row's top `NEIGHBOR_COUNT`.

    Most pairs that co-occur only once are noise.
    """
    weighted = co_occurrence.copy()
    if embeddings.shape[1]:
        weighted.data *= np.maximum(
            compute_pair_dots(embeddings, get_entry_rows(weighted), embeddings, weighted.indices), _MIN_TEXT_WEIGHT
        )
    return keep_top_k_per_row(weighted, NEIGHBOR_COUNT)


@dataclass(frozen=True)
class SessionPairs:
    """The session pairs that meta-paths connect.

    Sessions with equal intention sets form one group, so the pairs are never materialized.
    """

    membership: sparse.csr_array
    """Shape (sessions, groups)."""
    group_adjacency: sparse.csr_array
    """Shape (groups, groups)."""

    def count_item_pairs(self, session_items: sparse.csr_array) -> sparse.csr_array:
        """Count how often two items occur in connected sessions, normalized by the frequency of each.

        `session_items` has the shape (sessions, items). The result keeps each item's top `NEIGHBOR_COUNT`.
        """
        item_groups = normalize_rows_l2((binarize(session_items).T @ self.membership).tocsr())
        group_items = item_groups.T.tocsr()
        reachable_blocks = (
            multiply_top_k(item_groups[block], self.group_adjacency, _MAX_GROUPS_PER_ITEM)
            for block in split_row_blocks(item_groups.shape[0], _MAX_GROUPS_PER_ITEM)
        )
        item_pairs = sparse.vstack(
            [multiply_top_k(reachable, group_items, NEIGHBOR_COUNT + 1) for reachable in reachable_blocks], format="csr"
        )
        return keep_top_k_per_row(remove_diagonal(item_pairs), NEIGHBOR_COUNT)


def _group_sessions(session_intentions: sparse.csr_array) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Group sessions by a hash of their intention set. Returns shapes (sessions, groups) and (groups, intentions)."""
    session_intentions = binarize(session_intentions)
    intention_hashes = np.random.default_rng(0).integers(_HASH_RANGE, size=session_intentions.shape[1])
    _, first_sessions, group_indices = np.unique(
        session_intentions.astype(np.int64) @ intention_hashes, return_index=True, return_inverse=True
    )
    session_count = len(group_indices)
    membership = count_pairs(np.arange(session_count), group_indices, (session_count, len(first_sessions)))
    return membership, session_intentions[first_sessions]


def _build_session_pairs(membership: sparse.csr_array, group_adjacency: sparse.csr_array) -> SessionPairs:
    # The self-loop of a one-session group would count ordinary co-occurrence as a meta-path.
    singleton_loops = sparse.diags_array(group_adjacency.diagonal() * (membership.sum(axis=0) == 1))
    return SessionPairs(membership, binarize((group_adjacency - singleton_loops).tocsr()))


def pair_sessions_by_concepts(
    session_intentions: sparse.csr_array, intention_concepts: sparse.csr_array
) -> SessionPairs:
    """Apply the RIGRec paper's second rule: every concept of one session is reachable from the other's intentions."""
    membership, group_intentions = _group_sessions(session_intentions)
    group_concepts = binarize(group_intentions @ intention_concepts)
    group_adjacency = multiply_top_k(
        normalize_rows_l1(group_concepts), group_concepts.T, _MAX_GROUP_NEIGHBORS, _FULL_COVERAGE_THRESHOLD
    )
    return _build_session_pairs(membership, group_adjacency)


def pair_sessions_by_relations(
    session_intentions: sparse.csr_array, relations: DiskAdjacency, min_path_count: int
) -> SessionPairs:
    """Apply the RIGRec paper's first rule: at least `min_path_count` meta-paths connect two sessions' intentions."""
    membership, group_intentions = _group_sessions(session_intentions)
    intention_groups = group_intentions.T.tocsr()
    mean_degree = int((group_intentions @ relations.degrees).mean())
    threshold = min_path_count - 0.5  # `multiply_top_k` keeps the entries strictly above it.

    def find_connected_groups(block: slice) -> sparse.csr_array:
        reachable_intentions = relations.left_multiply(group_intentions[block])
        return multiply_top_k(reachable_intentions, intention_groups, _MAX_GROUP_NEIGHBORS, threshold)

    adjacency_blocks = map_in_threads(find_connected_groups, split_row_blocks(group_intentions.shape[0], mean_degree))
    return _build_session_pairs(membership, sparse.vstack(list(adjacency_blocks), format="csr"))


def _weight_by_profile_similarity(item_pairs: sparse.csr_array, profiles: sparse.csr_array) -> sparse.csr_array:
    """Multiply `item_pairs` in place by the squared cosine of the items' `profiles`, and return each row's top entries.

    Most items of a session serve another intention than a given item does.
    """
    profiles = normalize_rows_l2(profiles)
    rows = get_entry_rows(item_pairs)

    def weight_block(block: slice) -> None:
        cosines = profiles[rows[block]].multiply(profiles[item_pairs.indices[block]]).sum(axis=1)
        item_pairs.data[block] *= cosines**2

    list(map_in_threads(weight_block, split_row_blocks(item_pairs.nnz, _ELEMENTS_PER_PROFILE_PAIR)))
    return keep_top_k_per_row(item_pairs, NEIGHBOR_COUNT)


def _compute_item_profiles(item_intentions: sparse.csr_array, intention_targets: sparse.csr_array) -> sparse.csr_array:
    """Return each item's top meta-path targets by TF-IDF, with the shape (items, targets)."""
    item_count = item_intentions.shape[0]
    target_count = intention_targets.shape[1]

    def count_items_per_target(block: slice) -> np.ndarray:
        return np.bincount((item_intentions[block] @ intention_targets).indices, minlength=target_count)

    blocks = split_row_blocks(item_count, _MAX_PROFILE_ENTRIES**2)
    document_frequency = sum(map_in_threads(count_items_per_target, blocks))
    idf = compute_idf_from_counts(item_count, np.asarray(document_frequency))
    return multiply_top_k(item_intentions, scale_columns(intention_targets, idf), _MAX_PROFILE_ENTRIES)


class ItemGraph:
    """Builds the item graph sources that the settings request and the data supports."""

    def __init__(self, graph: Graph, text_embeddings: np.ndarray, settings: SessionSettings) -> None:
        """`text_embeddings` is whitened, with the shape (items, embedding_dim), or (items, 0) if items have no text.

        Raises:
            InputError: `settings.item_graph` names a source that the data does not support.
        """
        self.text_embeddings = text_embeddings
        self._graph = graph
        self._source_names = _select_sources(graph, bool(text_embeddings.shape[1]), settings)
        self._meta_paths = {
            name: _build_meta_path(graph, name, settings) for name in self._source_names if name in INTENTION_SOURCES
        }

    @cached_property
    def title_similarities(self) -> sparse.csr_array:
        """The text cosines of each item's nearest neighbors, with the shape (items, items)."""
        item_count, embedding_dim = self.text_embeddings.shape
        if not embedding_dim:
            return sparse.csr_array((item_count, item_count))
        return find_similar_titles(self.text_embeddings)

    def build_sources(self, sessions: Sequences) -> dict[str, sparse.csr_array]:
        """Return the row-normalized adjacency matrix of each source, computed from `sessions`."""
        session_items = sessions.to_count_matrix(len(self.text_embeddings))
        get_co_occurrence = cache(partial(compute_co_occurrence, session_items, _MAX_CO_OCCURRING_ITEMS))
        get_item_intentions = cache(partial(self._compute_item_intentions, session_items))

        def build_source(name: str) -> sparse.csr_array:
            if name in self._meta_paths:
                session_pairs, intention_targets = self._meta_paths[name]
                item_pairs = get_co_occurrence() + _CROSS_SESSION_WEIGHT * normalize_rows_l1(
                    session_pairs.count_item_pairs(session_items)
                )
                return _weight_by_profile_similarity(
                    item_pairs, _compute_item_profiles(get_item_intentions(), intention_targets)
                )
            if name == "titles":
                return self.title_similarities
            return weight_co_occurrence_by_text(get_co_occurrence(), self.text_embeddings)

        return {name: normalize_rows_l1(build_source(name)) for name in self._source_names}

    def _compute_item_intentions(self, session_items: sparse.csr_array) -> sparse.csr_array:
        """Return (items, intentions) weights: the intentions that each item serves, plus those of its sessions."""
        session_intentions = binarize(self._graph.to_matrix("session", "has_intention", "intention"))
        from_sessions = multiply_top_k(binarize(session_items).T, apply_idf(session_intentions), _MAX_PROFILE_ENTRIES)
        from_serves = normalize_rows_l2(self._graph.to_matrix("item", SERVES, "intention", "score"))
        return from_serves + _SESSION_INTENTION_WEIGHT * normalize_rows_l2(from_sessions)


def _select_sources(graph: Graph, has_text: bool, settings: SessionSettings) -> list[str]:
    """Return the names of the sources to build, in a fixed order. Only the RIGRec models use any."""
    available: list[str] = []
    if "intention" in graph.vocabularies:
        available += INTENTION_SOURCES
    if has_text:
        available.append("titles")
    available.append("co-occurrence")
    for name in settings.item_graph or ():
        if name not in available:
            requirement = "item titles" if name == "titles" else "an intention graph"
            raise InputError(
                f"--item-graph {name} needs {requirement}, and this fit has none. Choose from: {', '.join(available)}."
            )
    if not settings.model.startswith("rig"):
        return []
    requested = settings.item_graph or available
    return [name for name in available if name in requested]


def _build_meta_path(
    graph: Graph, source_name: str, settings: SessionSettings
) -> tuple[SessionPairs, sparse.csr_array]:
    """Return the session pairs that a source's meta-path connects, and its weights of shape (intentions, targets).

    The targets are an intention's concepts for "concepts", and itself and its related intentions for "relations".
    """
    session_intentions = graph.to_matrix("session", "has_intention", "intention")
    if source_name == "concepts":
        intention_concepts = graph.to_matrix("intention", "has_concept", "concept")
        session_pairs = pair_sessions_by_concepts(session_intentions, intention_concepts)
        return session_pairs, normalize_rows_l2(binarize(intention_concepts))
    intention_count = session_intentions.shape[1]
    relations = DiskAdjacency(graph.scan_typed_edges("intention", list(TEMPLATES), "intention"), intention_count)
    identity = sparse.eye_array(relations.size, dtype=np.float32, format="csr")
    intention_targets = identity + normalize_rows_l1(relations.sample_neighbors(_MAX_PROFILE_ENTRIES))
    return pair_sessions_by_relations(session_intentions, relations, settings.relation_paths), intention_targets
