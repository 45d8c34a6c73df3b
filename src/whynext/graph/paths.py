"""Batches of graph paths, the search for common neighbors, and the `paths` column of a result."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
import polars as pl
import pyarrow as pa
from scipy import sparse

from whynext.graph.store import Graph
from whynext.linalg.sparse import expand_counts, split_row_blocks
from whynext.utils.arrow import split_array
from whynext.utils.formatting import format_count

NO_NODE = -1
COUNT_SUFFIX = "_count"
"""The suffix of a count node's type. A count node replaces sessions, suppliers or users that must stay anonymous."""
_COUNTED_TYPES = {"session": "session", "earlier visit": "session", "supplier": "supplier", "user": "user"}
"""The node type for each noun that a count node can have in its name."""
_COUNT_NOUNS = list(_COUNTED_TYPES)
_WEIGHT_DECIMAL_PLACES = 6
_MIN_WEIGHT = 1e-6
_TEMPORARY_ELEMENTS_PER_ENTRY = 4
_NODE_STRUCT_TYPE = pa.struct([(name, pa.large_string()) for name in ("type", "id", "name")])


def encode_count_nodes(noun: str, counts: np.ndarray) -> np.ndarray:
    """Return the keys of the count nodes named, for example, "3 sessions". All these keys are below `NO_NODE`."""
    return NO_NODE - 1 - (counts.astype(np.int64) * len(_COUNT_NOUNS) + _COUNT_NOUNS.index(noun))


@lru_cache(maxsize=2**14)
def _decode_count_node(key: int) -> tuple[str, str, str]:
    """Return the node's type, id and name. The id is empty, because the node is not in the graph."""
    count, noun_index = divmod(NO_NODE - 1 - key, len(_COUNT_NOUNS))
    noun = _COUNT_NOUNS[noun_index]
    return _COUNTED_TYPES[noun] + COUNT_SUFFIX, "", format_count(count, noun)


def make_name_getter(graph: Graph) -> Callable[[int], str]:
    """Return a memoized function from the key of a graph node or a count node to its name."""
    names = graph.nodes["name"]
    return cache(lambda key: _decode_count_node(key)[2] if key < NO_NODE else names.item(key))


def _gather_node_structs(graph: Graph, keys: np.ndarray) -> pa.StructArray:
    """Return `{type, id, name}` for each key of a graph node or a count node."""
    unique_keys, indices = np.unique(keys, return_inverse=True)
    graph_start = np.searchsorted(unique_keys, 0)
    count_nodes = pa.array(list(map(_decode_count_node, unique_keys[:graph_start].tolist())), _NODE_STRUCT_TYPE)
    graph_nodes = graph.node_structs[unique_keys[graph_start:]].to_arrow()
    return pa.concat_arrays([count_nodes, graph_nodes]).take(indices)


@dataclass(frozen=True)
class PathStep:
    """One edge of each path in a `PathBatch`. A field is an array with one element per path, or a shared scalar.

    `node` holds the keys of the nodes that the edges lead to. A path whose `node` is `NO_NODE` skips the step.
    """

    relation: str | np.ndarray
    node: np.ndarray
    weight: float | np.ndarray = 1.0

    def select(self, mask: np.ndarray) -> PathStep:
        """Return the step of the paths at which the boolean `mask` is true."""
        relation = self.relation[mask] if isinstance(self.relation, np.ndarray) else self.relation
        weight = self.weight[mask] if isinstance(self.weight, np.ndarray) else self.weight
        return PathStep(relation, self.node[mask], weight)


@dataclass(frozen=True)
class PathBatch:
    """Paths with the same number of steps.

    Attributes:
        row_indices: The result row that each path belongs to.
        start: The key of each path's first node. With `NO_NODE`, the path starts at the node of its first step.
        steps: The edges, in order.
    """

    row_indices: np.ndarray
    start: np.ndarray
    steps: Sequence[PathStep]

    def select(self, mask: np.ndarray) -> PathBatch:
        """Return the paths at which the boolean `mask` is true."""
        if mask.all():
            return self
        return PathBatch(self.row_indices[mask], self.start[mask], [step.select(mask) for step in self.steps])

    def get_nodes(self, position: int) -> np.ndarray:
        """Return each path's node key at `position`: 0 is the start, and n is the end of the nth step."""
        return self.steps[position - 1].node if position else self.start


@dataclass(frozen=True)
class CommonNeighbors:
    """The result of `find_common_neighbors`.

    Attributes:
        pair_indices: The indices of the pairs that have a common neighbor.
        best_neighbors: For each of these pairs, the common neighbor with the largest product of weights.
        counts: For each of these pairs, the number of common neighbors.
    """

    pair_indices: np.ndarray
    best_neighbors: np.ndarray
    counts: np.ndarray


def find_common_neighbors(
    left: sparse.csr_array, left_rows: np.ndarray, right: sparse.csr_array, right_rows: np.ndarray
) -> CommonNeighbors:
    """Find the columns that `left[left_rows[n]]` and `right[right_rows[n]]` both store, for each pair n."""
    pair_count = len(left_rows)
    best_neighbors = np.zeros(pair_count, dtype=np.int64)
    counts = np.zeros(pair_count, dtype=np.int64)
    entry_count = _get_row_lengths(left, left_rows).sum() + _get_row_lengths(right, right_rows).sum()
    for block in split_row_blocks(pair_count, _TEMPORARY_ELEMENTS_PER_ENTRY * entry_count // max(1, pair_count)):
        left_indices, left_weights = _gather_row_entries(left, left_rows[block])
        right_indices, right_weights = _gather_row_entries(right, right_rows[block])
        right_positions = np.searchsorted(right_indices, left_indices)
        # The sentinel -1 matches no index, and makes the position after the end valid.
        matches = np.flatnonzero(np.append(right_indices, [-1])[right_positions] == left_indices)
        products = left_weights[matches] * right_weights[right_positions[matches]]
        # In ascending order of product, so that each pair's last assignment is its best neighbor.
        pairs, neighbors = np.divmod(left_indices[matches][np.argsort(products, kind="stable")], left.shape[1])
        best_neighbors[block][pairs] = neighbors
        counts[block] = np.bincount(pairs, minlength=block.stop - block.start)
    pair_indices = np.flatnonzero(counts)
    return CommonNeighbors(pair_indices, best_neighbors[pair_indices], counts[pair_indices])


def _get_row_lengths(matrix: sparse.csr_array, rows: np.ndarray) -> np.ndarray:
    return matrix.indptr[rows + 1] - matrix.indptr[rows]


def _gather_row_entries(matrix: sparse.csr_array, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted flat indices and the values of `matrix[rows]`. For few rows, SciPy is ten times as slow."""
    row_indices, offsets = expand_counts(_get_row_lengths(matrix, rows))
    entries = matrix.indptr[rows][row_indices] + offsets
    flat_indices = row_indices * matrix.shape[1] + matrix.indices[entries]
    if matrix.has_sorted_indices:
        return flat_indices, matrix.data[entries]
    order = np.argsort(flat_indices)  # Not `matrix.sort_indices()`, because threads share the matrix.
    return flat_indices[order], matrix.data[entries[order]]


def build_path_column(graph: Graph, batches: Sequence[PathBatch], row_count: int) -> pl.Series:
    """Return the `paths` column: for each of `row_count` result rows, its distinct paths in the order of `batches`.

    A path is the struct `{nodes: [{type, id, name}], relations, weights}`.
    """
    # One row per path. Column n holds its nth node, and the relation and weight of the edge that leads to that node.
    row_indices = np.concatenate([np.zeros(0, dtype=np.int64), *(batch.row_indices for batch in batches)])
    max_step_count = max((len(batch.steps) for batch in batches), default=0)
    shape = (len(row_indices), 1 + max_step_count)
    keys = np.full(shape, NO_NODE)
    weights = np.zeros(shape)
    relation_ids = np.zeros(shape, dtype=np.int64)
    relation_vocabulary: defaultdict[str, int] = defaultdict(itertools.count().__next__)
    offset = 0
    for batch in batches:
        block = slice(offset, offset + len(batch.row_indices))
        offset = block.stop
        keys[block, 0] = batch.start
        for position, step in enumerate(batch.steps, 1):
            relations = [step.relation] if isinstance(step.relation, str) else step.relation.tolist()
            relation_ids[block, position] = [relation_vocabulary[relation] for relation in relations]
            keys[block, position] = step.node
            weights[block, position] = step.weight

    # Deduplicate by result row, nodes and relations, viewed as one opaque value per path.
    signatures = np.column_stack([row_indices, keys, relation_ids])
    signature_dtype = f"V{signatures.itemsize * signatures.shape[1]}"
    _, distinct_paths = np.unique(signatures.view(signature_dtype), return_index=True)
    order = distinct_paths[np.lexsort([distinct_paths, row_indices[distinct_paths]])]

    is_node = keys[order] != NO_NODE
    is_edge = is_node & (np.cumsum(is_node, axis=1) > 1)
    edge_counts = is_edge.sum(axis=1)
    edge_weights = weights[order][is_edge].round(_WEIGHT_DECIMAL_PLACES).clip(_MIN_WEIGHT)
    relation_names = pa.array(list(relation_vocabulary), pa.large_string())
    fields = {
        "nodes": split_array(_gather_node_structs(graph, keys[order][is_node]), is_node.sum(axis=1)),
        "relations": split_array(relation_names.take(relation_ids[order][is_edge]), edge_counts),
        "weights": split_array(pa.array(edge_weights), edge_counts),
    }
    paths = pa.StructArray.from_arrays(list(fields.values()), list(fields))
    return pl.Series("paths", split_array(paths, np.bincount(row_indices[order], minlength=row_count)))
