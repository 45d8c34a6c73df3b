"""Selects and prioritizes the intention pairs for the plausibility model to score."""

import numpy as np
import polars as pl
from scipy import sparse

from whynext.intentions.temporal_order import find_observed_directions
from whynext.linalg.dense import center_vectors, compute_pair_dots
from whynext.linalg.sparse import (
    apply_idf,
    binarize,
    get_values,
    keep_top_k_per_row,
    multiply_top_k,
    normalize_rows_l2,
    split_row_blocks,
)

_NEIGHBOR_COUNT = 10  # Per intention and candidate source.
# Cosines of centered embeddings.
MIN_SIMILARITY = 0.1  # Below this, small scorers accept too many unrelated pairs.
_TARGET_SIMILARITY = 0.3
_PARAPHRASE_SIMILARITY = 0.7
# Weights in a pair's priority.
_CONCEPT_WEIGHT = 0.25
_ASSOCIATION_WEIGHT = 0.25


def select_candidate_pairs(
    embeddings: np.ndarray,
    intention_concepts: sparse.csr_array,
    co_occurrence: sparse.csr_array,
    precedence_counts: sparse.csr_array,
) -> pl.DataFrame:
    """Return candidate pairs in scoring order: every intention's best pair precedes any second-best pair.

    Args:
        embeddings: Shape (intentions, embedding_dim).
        intention_concepts: Shape (intentions, concepts).
        co_occurrence: Shape (intentions, intentions): the number of sessions that have both.
        precedence_counts: Shape (intentions, intentions): the number of sessions in which the row precedes the column.

    Returns:
        `head` and `tail` with head < tail, the session counts `together`, `forward` and `backward`, and `direction`,
        which is 1 or -1 if the observed order is significant and 0 otherwise.
    """
    centered = center_vectors(embeddings)
    concept_profiles = _compute_concept_profiles(intention_concepts)
    association = _compute_association(co_occurrence)
    directions = find_observed_directions(precedence_counts)
    sources = [
        _find_text_neighbors(centered),
        multiply_top_k(concept_profiles, concept_profiles.T, _NEIGHBOR_COUNT + 1),
        keep_top_k_per_row(association, _NEIGHBOR_COUNT),
        keep_top_k_per_row(_compute_association(precedence_counts + precedence_counts.T), _NEIGHBOR_COUNT),
    ]
    is_candidate = sum((sparse.csr_array(source != 0) for source in sources), start=directions != 0)
    heads, tails = sparse.triu(is_candidate + is_candidate.T, k=1, format="csr").nonzero()

    def get_pair_values(matrix: sparse.csr_array) -> np.ndarray:
        return get_values(sparse.csr_array(matrix), heads, tails)

    similarities = compute_pair_dots(centered, heads, centered, tails)
    concept_similarities = concept_profiles[heads].multiply(concept_profiles[tails]).sum(axis=1)
    pairs = pl.DataFrame(
        {
            "head": heads,
            "tail": tails,
            "together": get_pair_values(co_occurrence),
            "forward": get_pair_values(precedence_counts),
            "backward": get_pair_values(precedence_counts.T),
            "direction": get_pair_values(directions),
        }
    ).cast(pl.Int32)
    priorities = (
        _CONCEPT_WEIGHT * concept_similarities
        + _ASSOCIATION_WEIGHT * np.sqrt(get_pair_values(association))
        - np.abs(similarities - _TARGET_SIMILARITY)
    )
    has_direction = get_pair_values(directions) != 0
    keep_mask = (similarities < _PARAPHRASE_SIMILARITY) & ((similarities >= MIN_SIMILARITY) | has_direction)
    return _sort_round_robin(pairs.with_columns(priority=priorities).filter(keep_mask))


def _find_text_neighbors(centered: np.ndarray) -> sparse.coo_array:
    """Link each intention to those whose cosine is closest to `_TARGET_SIMILARITY`: related, but not paraphrases."""
    intention_count = len(centered)
    k = min(_NEIGHBOR_COUNT, intention_count)
    neighbor_blocks = [
        # The copy releases the block's full index array.
        np.argpartition(np.abs(centered[block] @ centered.T - _TARGET_SIMILARITY), k - 1)[:, :k].copy()
        for block in split_row_blocks(intention_count, intention_count)
    ]
    rows = np.repeat(np.arange(intention_count), k)
    columns = np.concatenate(neighbor_blocks).ravel()
    return sparse.coo_array((np.ones(len(rows)), (rows, columns)), shape=(intention_count, intention_count))


def _compute_concept_profiles(intention_concepts: sparse.csr_array) -> sparse.csr_array:
    """Return the IDF-weighted, L2-normalized concept vector of each intention."""
    if not intention_concepts.nnz:
        return sparse.csr_array((intention_concepts.shape[0], 1), dtype=np.float32)
    return normalize_rows_l2(apply_idf(binarize(intention_concepts)))


def _compute_association(counts: sparse.csr_array) -> sparse.csr_array:
    """Normalize the off-diagonal `counts` as D^-1/2 A D^-1/2, so that popular intentions do not dominate every row."""
    counts = sparse.csr_array(sparse.triu(counts, k=1) + sparse.tril(counts, k=-1), dtype=np.float32)
    scale = sparse.diags_array(np.maximum(counts.sum(axis=1), 1) ** -0.5)
    return sparse.csr_array(scale @ counts @ scale, dtype=np.float32)


def _sort_round_robin(pairs: pl.DataFrame) -> pl.DataFrame:
    """Sort `pairs` by the lower of each pair's ranks among the pairs of its two endpoints, then by `priority`."""
    pairs = pairs.sort("priority", "head", "tail", descending=[True, False, False])
    endpoints = pairs.with_row_index().unpivot(["head", "tail"], index="index").sort("index", maintain_order=True)
    endpoint_ranks = endpoints.select(pl.int_range(pl.len()).over("value")).to_numpy().reshape(-1, 2)
    return pairs[np.argsort(endpoint_ranks.min(axis=1), kind="stable")].drop("priority")
