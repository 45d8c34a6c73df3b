"""A model directory on a disk: immutable versions, and a pointer to the current one that is swapped atomically."""

import json
import os
import shutil
from collections.abc import Iterator, Set
from contextlib import contextmanager
from pathlib import Path

import polars as pl
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from whynext.errors import InputError
from whynext.persistence.artifact import ModelArtifact
from whynext.persistence.version_files import write_version

POINTER_FILE = "whynext.json"
VERSIONS_DIRECTORY = "whynext-versions"
_LOCK_FILE = "whynext.lock"
_MARKER_FILES = frozenset({POINTER_FILE, VERSIONS_DIRECTORY, _LOCK_FILE})
_PARTIAL_POINTER_FILE = f"{POINTER_FILE}.partial"
_LOCK_TIMEOUT_SECONDS = 60

type DirectoryPath = str | os.PathLike[str]


def check_writable(
    directory: DirectoryPath, content_type: str = "model", marker_files: Set[str] = _MARKER_FILES
) -> None:
    """Raise InputError if `directory` is not writable, or if it holds files but none of `marker_files`."""
    directory = Path(directory)
    with report_write_errors(directory):
        existing_path = next(path for path in (directory, *directory.absolute().parents) if path.exists())
        if not existing_path.is_dir() or not os.access(existing_path, os.W_OK | os.X_OK):
            raise InputError(f"{existing_path} is not a folder that can be written to. Choose another --out.")
        names = list_names(directory)
        if names and not names & marker_files:
            raise InputError(
                f"{directory} holds files and is not a whynext {content_type}. Give --out a new or empty folder."
            )


def list_names(directory: Path) -> set[str]:
    """Return the names of the entries of `directory`, and none if it does not exist."""
    return {entry.name for entry in directory.iterdir()} if directory.is_dir() else set()


def format_pointer(number: int) -> str:
    """Return the text of a pointer file that makes version `number` current."""
    return json.dumps({"current": number})


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` if needed, and exclude other writers from it."""
    with report_write_errors(directory):
        (directory / VERSIONS_DIRECTORY).mkdir(parents=True, exist_ok=True)
        with FileLock(directory / _LOCK_FILE, timeout=_LOCK_TIMEOUT_SECONDS):
            yield


def commit_version(directory: Path, number: int, artifact: ModelArtifact) -> None:
    """Write version `number` and point to it. Until the last step, readers see the previous model."""
    version = directory / VERSIONS_DIRECTORY / str(number)
    partial_pointer = directory / _PARTIAL_POINTER_FILE
    try:
        write_version(version, artifact)
        partial_pointer.write_text(format_pointer(number))
        _fsync_paths(*version.rglob("*"), version, partial_pointer, directory / VERSIONS_DIRECTORY)
    except BaseException:
        shutil.rmtree(version, ignore_errors=True)
        partial_pointer.unlink(missing_ok=True)
        raise
    partial_pointer.replace(directory / POINTER_FILE)
    _fsync_paths(directory)


def _fsync_paths(*paths: Path) -> None:
    for path in paths:
        if path.is_file() or os.name == "posix":  # Windows cannot open a directory.
            descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


@contextmanager
def report_write_errors(directory: Path) -> Iterator[None]:
    """Convert lock timeouts and I/O errors while writing to `directory` into InputError."""
    try:
        yield
    except Timeout:
        raise InputError(f"Another program is writing to {directory}. Try again when it has finished.") from None
    except (OSError, SafetensorError, pl.exceptions.PolarsError) as error:
        raise InputError(
            f"{directory} cannot be written ({error}). Check its permissions and the free space."
        ) from error
