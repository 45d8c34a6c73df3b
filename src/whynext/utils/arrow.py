"""Builds Arrow-backed list columns."""

import numpy as np
import polars as pl
import pyarrow as pa


def split_into_lists(values: pl.Series, lengths: np.ndarray) -> pl.Series:
    """Return a list column whose row i holds the next `lengths[i]` elements of `values`."""
    arrow_values = values.rechunk().to_arrow(compat_level=pl.CompatLevel.newest())
    return pl.Series(split_array(arrow_values, lengths))


def split_array(values: pa.Array, lengths: np.ndarray) -> pa.LargeListArray:
    """Return a list array whose row i holds the next `lengths[i]` elements of `values`, without copying them."""
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    return pa.LargeListArray.from_arrays(offsets, values)
