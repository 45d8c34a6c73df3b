"""Reads Parquet files. The size limits are checked against the footer metadata before any data is decoded."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl
import pyarrow as pa
from pyarrow import parquet

from whynext.io import limits
from whynext.io.files import build_corrupt_file_error

PARQUET_SIGNATURE = b"PAR1"

_STDERR_DESCRIPTOR = 2


def read_parquet(data: bytes, name: str) -> pl.DataFrame:
    try:
        metadata = parquet.read_metadata(pa.BufferReader(data))
    except (OSError, UnicodeError) as error:
        raise build_corrupt_file_error(name, error) from None
    limits.check_column_count(metadata.num_columns, name)
    row_groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    # In a corrupt footer the counts may be negative or inconsistent.
    row_count = max(0, metadata.num_rows, sum(group.num_rows for group in row_groups))
    limits.check_cell_count(row_count * metadata.num_columns, name)
    limits.check_text_size(sum(max(group.total_byte_size, 0) for group in row_groups), name)
    with _suppress_stderr():
        return pl.read_parquet(data)


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Redirect the stderr descriptor: on some corrupt files, Polars prints a Rust backtrace before it raises."""
    with Path(os.devnull).open("wb") as null_device:
        original_descriptor = os.dup(_STDERR_DESCRIPTOR)
        os.dup2(null_device.fileno(), _STDERR_DESCRIPTOR)
        try:
            yield
        finally:
            os.dup2(original_descriptor, _STDERR_DESCRIPTOR)
            os.close(original_descriptor)
