"""The mapping between external ids and row indices."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import polars as pl

UNKNOWN = -1


class Vocabulary:
    """The distinct ids of a node type, each with a display name that defaults to the id."""

    def __init__(self, ids: pl.Series, names: pl.Series | None = None) -> None:
        self.ids = ids.alias("id")
        self.names = (ids if names is None else names.fill_null(ids)).alias("name")

    @classmethod
    def from_columns(cls, *columns: pl.Series) -> Vocabulary:
        """Collect the distinct non-null ids of `columns`, sorted so that indices do not depend on the row order."""
        return cls(pl.concat([column.unique().cast(pl.String) for column in columns]).drop_nulls().unique().sort())

    @classmethod
    def factorize(cls, column: pl.Series) -> tuple[Vocabulary, np.ndarray]:
        """Return the vocabulary in order of first occurrence, and the indices of `column`.

        For many distinct values this is much faster than `from_columns` followed by `encode`.
        """
        encoded = column.rechunk().to_arrow().dictionary_encode()
        indices = pl.Series(encoded.indices).fill_null(UNKNOWN).cast(pl.Int64).to_numpy()
        return cls(pl.Series(encoded.dictionary)), indices

    def find_most_common_values(self, ids: pl.Series, values: pl.Series) -> pl.Series:
        """Return the mode of `values`, grouped by `ids`, for each vocabulary id, or null. Ties go to the smallest."""
        modes = (
            pl.DataFrame({"id": ids, "value": values})
            .drop_nulls()
            .group_by("id", "value")
            .len()
            .sort("len", "value", descending=[True, False])
            .unique("id", keep="first")
        )
        return self.ids.to_frame().join(modes, on="id", how="left", maintain_order="left")["value"]

    def __len__(self) -> int:
        return len(self.ids)

    def encode(self, ids: pl.Series) -> np.ndarray:
        """Return the index of each of `ids`, or `UNKNOWN` if it is not in the vocabulary."""
        indices = pl.int_range(len(self), dtype=pl.Int64, eager=True)
        return ids.cast(pl.String).replace_strict(self.ids, indices, default=UNKNOWN, return_dtype=pl.Int64).to_numpy()

    def find(self, ids: Iterable[str]) -> np.ndarray:
        """Return the same as `encode` by dictionary lookup, which is faster for a few `ids`."""
        return np.array([self._index_by_id.get(node_id, UNKNOWN) for node_id in ids], dtype=np.int64)

    @cached_property
    def _index_by_id(self) -> dict[str, int]:
        return {node_id: index for index, node_id in enumerate(self.ids.to_list())}
