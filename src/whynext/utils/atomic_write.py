"""Writes a file so that a failure leaves the previous one intact."""

import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import polars as pl
import xlsxwriter

from whynext.errors import InputError


def validate_output_path(path: Path) -> None:
    """Raise `InputError` unless `path` can be a file in an existing, writable directory."""
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file.")
        if not path.parent.is_dir():
            raise InputError(f"The folder {path.parent} does not exist. Create it, or choose another.")
    except OSError as error:
        raise _build_write_error(path, error) from None
    if not os.access(path.parent, os.W_OK):
        raise _build_write_error(path, "no permission")


def validate_report_path(path: Path, extensions: Sequence[str] = (".html",)) -> None:
    """Raise `InputError` unless `path` is writable and has one of the lowercase `extensions`."""
    if path.suffix.lower() not in extensions:
        raise InputError(
            f"This is written as {' or '.join(extensions)}, and {path} has another ending. Name such a file."
        )
    validate_output_path(path)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, and rename it to `path` on success. On failure, `path` is unchanged."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary_path
        temporary_path.replace(path)
    except (OSError, pl.exceptions.ComputeError, xlsxwriter.exceptions.FileCreateError) as error:
        raise _build_write_error(path, error) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, chunks: Iterable[str]) -> None:
    """Write the concatenation of `chunks` to `path` atomically, as UTF-8 without newline translation."""
    with replace_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(chunks)


def _build_write_error(path: Path, reason: object) -> InputError:
    return InputError(f"{path} cannot be written ({reason}). Check its name, the folder's permissions and free space.")
