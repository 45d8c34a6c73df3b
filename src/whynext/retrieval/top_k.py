"""Exact top-k selection, from a score matrix or by dot product."""

import numpy as np
from scipy import sparse

from whynext.data.ranked_lists import RankedLists
from whynext.linalg.sparse import expand_counts, get_entry_rows, get_values, split_row_blocks
from whynext.utils.threads import map_in_threads

_MIN_TILE_SIZE = 2048
_TILE_TARGETS_PER_RESULT = 16
_MIN_TILE_COUNT = 16  # Fewer targets than this many tiles are scored in one product.


def select_top_k(
    scores: np.ndarray, k: int, excluded: sparse.csr_array | None = None, allowed: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's top `k` columns and their scores, best first. Ties go to the lower column.

    Args:
        scores: Shape (rows, columns). It is modified in place: filtered entries become -inf.
        k: The number of results per row, limited to the number of columns.
        excluded: A matrix of the same shape. Its stored entries are filtered out.
        allowed: A mask of shape (columns,) or (rows, columns). Its false entries are filtered out.
    """
    if excluded is not None:
        scores[get_entry_rows(excluded), excluded.indices] = -np.inf
    if allowed is not None:
        scores[..., ~allowed] = -np.inf
    top_columns = _partition_top_k(scores, min(k, scores.shape[1]))
    top_scores = np.take_along_axis(scores, top_columns, axis=1)
    order = np.argsort(-top_scores, axis=1, kind="stable")
    return np.take_along_axis(top_columns, order, axis=1), np.take_along_axis(top_scores, order, axis=1)


def rank_by_dot_product(
    queries: np.ndarray, targets: np.ndarray, k: int, excluded: sparse.csr_array | None = None
) -> RankedLists:
    """Return each query's top `k` targets by dot product, without the pairs in `excluded`, (queries, targets)."""
    k = min(k, len(targets))
    top_targets = np.empty((len(queries), k), dtype=np.int64)
    top_scores = np.empty((len(queries), k), dtype=np.float32)

    tile_size = max(_MIN_TILE_SIZE, _TILE_TARGETS_PER_RESULT * k)
    tiling_threshold = _MIN_TILE_COUNT * tile_size
    first_tile_size = len(targets) if len(targets) < tiling_threshold else tile_size
    tile_starts = range(first_tile_size, len(targets), tile_size)

    def rank_block(block: slice) -> None:
        block_queries = queries[block]
        block_excluded = sparse.csr_array((len(block_queries), len(targets))) if excluded is None else excluded[block]
        initial_targets, initial_scores = select_top_k(
            block_queries @ targets[:first_tile_size].T, k, block_excluded[:, :first_tile_size]
        )
        top_targets[block], top_scores[block] = _merge_tiles(
            initial_targets, initial_scores, block_queries, targets, tile_starts, block_excluded
        )

    blocks = split_row_blocks(len(queries), min(len(targets), tiling_threshold))
    list(map_in_threads(rank_block, blocks))
    return RankedLists.from_dense(top_targets, top_scores)


def _merge_tiles(
    top_targets: np.ndarray,
    top_scores: np.ndarray,
    queries: np.ndarray,
    targets: np.ndarray,
    tile_starts: range,
    excluded: sparse.csr_array,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the running top k, of shape (queries, k), after scoring the tiles of `targets` at `tile_starts`.

    A tile's scores stay in the CPU cache, and few of them exceed a query's kth score. Those candidates are buffered
    and merged in batches.
    """
    query_count, k = top_targets.shape
    pending_candidates: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
    pending_count = 0
    for start in tile_starts:
        tile_scores = queries @ targets[start : start + tile_starts.step].T
        rows, columns = np.divmod(np.flatnonzero(tile_scores > top_scores[:, -1:]), tile_scores.shape[1])
        pending_candidates.append((rows, columns + start, tile_scores[rows, columns]))
        pending_count += len(rows)
        if start != tile_starts[-1] and pending_count <= top_targets.size:
            continue

        rows, columns, scores = map(np.concatenate, zip(*pending_candidates, strict=True))
        pending_candidates = []
        pending_count = 0
        scores[get_values(excluded, rows, columns) != 0] = -np.inf

        # Append each query's candidates to its top k, and select again.
        row_order = np.argsort(rows, kind="stable")
        sorted_rows, offsets = expand_counts(np.bincount(rows, minlength=query_count))
        padding = ((0, 0), (0, offsets.max(initial=0) + 1))
        top_targets = np.pad(top_targets, padding)
        top_scores = np.pad(top_scores, padding, constant_values=-np.inf)
        top_targets[sorted_rows, k + offsets] = columns[row_order]
        top_scores[sorted_rows, k + offsets] = scores[row_order]
        top_columns, top_scores = select_top_k(top_scores, k)
        top_targets = np.take_along_axis(top_targets, top_columns, axis=1)
    return top_targets, top_scores


def _partition_top_k(scores: np.ndarray, k: int) -> np.ndarray:
    """Return the columns of each row's `k` highest scores, in column order. Ties go to the lower column."""
    kth_scores = np.partition(scores, -k, axis=1)[:, -k, None]
    top_mask = scores >= kth_scores
    for row in np.flatnonzero(np.count_nonzero(top_mask, axis=1) > k):
        tied_columns = np.flatnonzero(scores[row] == kth_scores[row])
        excess_count = np.count_nonzero(top_mask[row]) - k
        top_mask[row, tied_columns[-excess_count:]] = False
    return np.flatnonzero(top_mask).reshape(-1, k) % scores.shape[1]
