"""Size limits on input files. Each is far above real use, and is checked before the expensive work that it guards.

In every function, `name` is the file name that the error message shows.
"""

import mmap

from whynext.errors import InputError
from whynext.utils.container import get_container_memory_limit

MAX_FILE_BYTES = 8 << 30
MAX_COMPRESSION_RATIO = 250
MIN_DECOMPRESSED_LIMIT_BYTES = 64 << 20
MAX_CELL_BYTES = 1 << 20
MAX_COLUMN_COUNT = 2_000
MAX_RAW_COLUMN_COUNT = 20_000
"""Applies before empty, unnamed columns are dropped: Excel may pad each line to 16,384 columns."""
MAX_CELL_COUNT = 2_000_000_000
MAX_SHEET_CELL_COUNT = 100_000_000
MAX_JSON_DEPTH = 32
MAX_SESSION_EVENT_COUNT = 100_000

_MEMORY_BYTES_PER_CELL = 32
_TEXT_MEMORY_FACTOR = 2


def get_max_decompressed_bytes(compressed_bytes: int) -> int:
    return min(max(MIN_DECOMPRESSED_LIMIT_BYTES, MAX_COMPRESSION_RATIO * compressed_bytes), MAX_FILE_BYTES)


def build_decompression_error(name: str, compressed_bytes: int, hint: str) -> InputError:
    max_megabytes = get_max_decompressed_bytes(compressed_bytes) >> 20
    return InputError(f"{name} unpacks to more than {max_megabytes:,} MB, the limit for a file of its size. {hint}")


def build_file_size_error(name: str) -> InputError:
    return InputError(
        f"{name} is larger than the limit of {MAX_FILE_BYTES >> 30} GB. Split it, and name all the parts."
    )


def build_cell_size_error(location: str) -> InputError:
    return InputError(
        f"{location} has a cell longer than the limit of {MAX_CELL_BYTES >> 20} MB. "
        "Shorten it, or look for a quote that is not closed."
    )


def check_column_count(column_count: int, name: str, max_column_count: int = MAX_COLUMN_COUNT) -> None:
    if column_count > max_column_count:
        raise InputError(
            f"{name} has {column_count:,} columns, and the limit is {MAX_COLUMN_COUNT:,}. Export only those you need."
        )


def check_cell_count(cell_count: int, name: str) -> None:
    """Limit rows x columns. File size does not bound it: a blank cell takes at most a byte on disk, but more in RAM."""
    if cell_count > MAX_CELL_COUNT:
        raise InputError(
            f"{name} has {cell_count:,} cells, and the limit is {MAX_CELL_COUNT:,}. Export fewer rows or columns."
        )
    check_available_memory(_MEMORY_BYTES_PER_CELL * cell_count, name)


def check_text_size(byte_count: int, name: str) -> None:
    """Limit the total size of the decoded strings, for dictionary-encoded formats that store each string once."""
    if byte_count > MAX_FILE_BYTES:
        raise build_file_size_error(f"Unpacked, {name}")
    check_available_memory(_TEXT_MEMORY_FACTOR * byte_count, name)


def check_available_memory(byte_count: int, name: str) -> None:
    """Raise `InputError` if `byte_count` bytes cannot be allocated.

    Polars aborts the process when an allocation fails, so probe with an anonymous mapping, whose pages stay untouched.
    """
    # In a container the mapping always succeeds, and the process is killed when it touches the pages.
    if byte_count > get_container_memory_limit():
        raise build_memory_error(name)
    try:
        mmap.mmap(-1, byte_count + 1).close()
    except OSError, OverflowError:
        raise build_memory_error(name) from None


def build_memory_error(name: str) -> InputError:
    return InputError(
        f"{name} does not fit in the memory that this process may use. "
        "Export fewer rows or columns, or allow more memory."
    )
