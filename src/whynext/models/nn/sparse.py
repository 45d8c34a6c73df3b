"""Differentiable products of a constant sparse matrix and a dense matrix, for the graph models."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

_ROWS_PER_BLOCK = 4096


@dataclass(frozen=True)
class _CsrMatrix:
    """The three arrays of a CSR matrix, as tensors."""

    indptr: Tensor
    indices: Tensor
    weights: Tensor

    @classmethod
    def from_scipy(cls, matrix: sparse.csr_array, device: torch.device) -> _CsrMatrix:
        return cls(
            indptr=torch.as_tensor(matrix.indptr, device=device).int(),
            indices=torch.as_tensor(matrix.indices, device=device).int(),
            weights=torch.as_tensor(matrix.data, device=device).float(),
        )

    def __matmul__(self, dense: Tensor) -> Tensor:
        # On a CPU, embedding_bag is several times as fast as torch.sparse.mm.
        return functional.embedding_bag(
            self.indices, dense, self.indptr, mode="sum", per_sample_weights=self.weights, include_last_offset=True
        )


class _SparseDenseProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, dense: Tensor, matrix: _CsrMatrix, get_transpose: Callable[[], _CsrMatrix]) -> Tensor:
        context.get_transpose = get_transpose
        return matrix @ dense.detach()

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.get_transpose() @ output_gradient.contiguous(), None, None


def multiply_sparse(matrix: sparse.csr_array, dense: Tensor) -> Tensor:
    """Return `matrix @ dense`. Each call converts `matrix`, so use `SparseMatrix` for repeated products."""

    def build_transpose() -> _CsrMatrix:
        return _CsrMatrix.from_scipy(matrix.T.tocsr(), dense.device)

    return _SparseDenseProduct.apply(dense, _CsrMatrix.from_scipy(matrix, dense.device), build_transpose)


class _PairDotProducts(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, vectors: Tensor, left_rows: Tensor, right_rows: Tensor) -> Tensor:
        context.save_for_backward(vectors, left_rows, right_rows)

        def score_block(left_block: Tensor, right_block: Tensor) -> Tensor:
            left_vectors = vectors.index_select(0, left_block)[:, None]
            return functional.embedding(right_block, vectors).mul_(left_vectors).sum(dim=2)

        blocks = zip(left_rows.split(_ROWS_PER_BLOCK), right_rows.split(_ROWS_PER_BLOCK), strict=True)
        return torch.cat([score_block(left_block, right_block) for left_block, right_block in blocks])

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, None, None]:
        """The gradient is G @ vectors, where G has each pair's output gradient at (left, right) and (right, left)."""
        vectors, left_rows, right_rows = context.saved_tensors
        left_rows = left_rows.repeat_interleave(right_rows.shape[1])
        right_rows = right_rows.flatten()
        sorted_rows, sort_order = torch.cat([left_rows, right_rows]).sort(stable=True)
        gradient_matrix = _CsrMatrix(
            indptr=functional.pad(sorted_rows.bincount(minlength=len(vectors)).cumsum(0), (1, 0)),
            indices=torch.cat([right_rows, left_rows])[sort_order],
            weights=output_gradient.flatten().repeat(2)[sort_order],
        )
        return gradient_matrix @ vectors.detach(), None, None


def compute_pair_scores(vectors: Tensor, left_rows: Tensor, right_rows: Tensor) -> Tensor:
    """Return `scores[n, m] = vectors[left_rows[n]] . vectors[right_rows[n, m]]`.

    The gradient is a sparse product, so the gathered rows are not stored for the backward pass.
    """
    return _PairDotProducts.apply(vectors, left_rows, right_rows)


class SparseMatrix:
    """A square sparse matrix without a gradient. It stores its transpose, so the backward pass is one more product."""

    def __init__(self, rows: np.ndarray, columns: np.ndarray, size: int, device: torch.device) -> None:
        """`rows` must be sorted. Duplicate entries are allowed. All weights are 1 until `set_weights` is called."""
        column_order = torch.from_numpy(columns).argsort(stable=True).numpy()
        ones = torch.ones(len(rows), device=device)

        def build_csr(major_indices: np.ndarray, minor_indices: np.ndarray) -> _CsrMatrix:
            indptr = np.concatenate([[0], np.cumsum(np.bincount(major_indices, minlength=size))])
            return _CsrMatrix(
                indptr=torch.tensor(indptr, device=device).int(),
                indices=torch.tensor(minor_indices, device=device).int(),
                weights=ones,
            )

        self._matrix = build_csr(rows, columns)
        self._transpose = build_csr(columns, rows[column_order])
        self._column_order = torch.tensor(column_order, device=device).int()

    @property
    def weights(self) -> Tensor:
        """One weight per entry, in the order of `rows` and `columns`."""
        return self._matrix.weights

    def set_weights(self, weights: Tensor) -> None:
        self._matrix = replace(self._matrix, weights=weights)
        self._transpose = replace(self._transpose, weights=weights.index_select(0, self._column_order))

    def __matmul__(self, dense: Tensor) -> Tensor:
        return _SparseDenseProduct.apply(dense, self._matrix, lambda: self._transpose)
