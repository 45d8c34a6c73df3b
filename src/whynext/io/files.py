"""Finds local and remote input files, and reads their bytes within the size limits."""

import glob
import gzip
import io
import os
import zlib
from collections.abc import Sequence
from pathlib import Path

from whynext.errors import InputError
from whynext.io import limits
from whynext.io.patterns import WILDCARD, expand_pattern
from whynext.io.remote import RemotePath, resolve_location
from whynext.utils.formatting import format_error_reason

# Peak memory as a multiple of the file size: the bytes, the decoded text and the parsed table coexist.
_PEAK_MEMORY_FACTOR = 6
_GZIP_SIGNATURE = b"\x1f\x8b"
_GZIP_CHUNK_BYTES = 1 << 24
_MAX_REASON_LENGTH = 200


def find_files(path: str | os.PathLike[str]) -> Sequence[Path | RemotePath]:
    """Return `path` if it exists or has no wildcard, and otherwise the files that it matches, sorted by name."""
    location = resolve_location(path)
    files = location.glob() if isinstance(location, RemotePath) else _find_local_files(str(location))
    if not files:
        raise InputError(f"No file matches {location}. Check the pattern and the folder.")
    return files


def _find_local_files(pattern: str) -> list[Path]:
    if os.path.lexists(pattern) or not WILDCARD.search(pattern) or "\0" in pattern:
        return [Path(pattern)]
    return [Path(match) for match in expand_pattern(pattern, _glob_local_files)]


def _glob_local_files(pattern: str) -> list[str]:
    matches = glob.glob(os.path.expanduser(pattern), recursive=True)  # noqa: PTH111, PTH207
    return [match for match in matches if Path(match).is_file()]


def read_bytes(path: Path | RemotePath) -> bytes:
    """Return the content of `path`, decompressed if it is gzip. Every failure raises `InputError`."""
    try:
        data = _read_file(path)
        return _decompress_gzip(data, str(path)) if data.startswith(_GZIP_SIGNATURE) else data
    except InputError:
        raise
    except MemoryError:
        raise limits.build_memory_error(str(path)) from None
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Check the name and the folder.") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Name the files in it.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy or export it again.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be opened ({error}). Check the name and its permissions.") from None


def _read_file(path: Path | RemotePath) -> bytes:
    if isinstance(path, Path) and (path.is_char_device() or path.is_block_device()):
        raise InputError(f"{path} is a device. Name a file.")
    byte_count = path.stat().st_size if isinstance(path, Path) else path.get_size()
    if byte_count > limits.MAX_FILE_BYTES:
        raise limits.build_file_size_error(str(path))
    limits.check_available_memory(_PEAK_MEMORY_FACTOR * byte_count, str(path))
    return path.read_bytes()


def _decompress_gzip(compressed: bytes, name: str) -> bytes:
    """Decompress in chunks, so that a decompression bomb is rejected before it exhausts memory."""
    chunks = []
    byte_count = 0
    with gzip.GzipFile(fileobj=io.BytesIO(compressed)) as stream:
        while chunk := stream.read(_GZIP_CHUNK_BYTES):
            chunks.append(chunk)
            byte_count += len(chunk)
            if byte_count > limits.get_max_decompressed_bytes(len(compressed)):
                hint = "If it is a real export, unpack it first."
                raise limits.build_decompression_error(name, len(compressed), hint)
            limits.check_available_memory(_PEAK_MEMORY_FACTOR * byte_count, name)
    return b"".join(chunks)


def build_corrupt_file_error(name: str, error: BaseException) -> InputError:
    reason = format_error_reason(error)[:_MAX_REASON_LENGTH]
    return InputError(f"{name} is damaged or is not a table ({reason}). Export it again.")


def build_empty_file_error(name: str) -> InputError:
    return InputError(f"{name} is empty. Export it again, with its rows.")
