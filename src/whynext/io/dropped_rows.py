"""Writes the report of dropped input rows."""

import os
from collections.abc import Iterable

from whynext.errors import InputError
from whynext.io.provenance import concatenate_dropped_rows
from whynext.io.reader import ReadResult
from whynext.io.remote import resolve_location
from whynext.io.writers import write_table


def write_dropped_rows(read_results: Iterable[ReadResult], path: str | os.PathLike[str]) -> int:
    """Write `file, row, cause` and the input columns of each dropped row to `path`, and return the row count.

    Raises:
        InputError: If `path` is one of the input files, or `write_table` rejects it.
    """
    read_results = list(read_results)
    location = resolve_location(path)
    input_names = [table.name for result in read_results for table in result.provenance.tables]
    if any(os.path.realpath(name) == os.path.realpath(str(location)) for name in input_names):
        raise InputError(f"{location} is one of the files that were read. Name another for the rows left out.")
    dropped_rows = concatenate_dropped_rows([result.get_dropped_rows() for result in read_results])
    write_table(dropped_rows, path)
    return dropped_rows.height
