"""A model directory in object storage. Its versions pass through a temporary directory."""

import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from whynext.errors import InputError
from whynext.io.remote import RemotePath
from whynext.persistence import local
from whynext.persistence.artifact import ModelArtifact
from whynext.persistence.decisions import Decisions
from whynext.persistence.version_files import Manifest, read_version, write_version

_RESERVATION_FILE = "reserved"


def check_writable(directory: RemotePath) -> None:
    """Raise InputError if the prefix `directory` holds objects but no model."""
    names = directory.list_names()
    if names and not names & {local.POINTER_FILE, local.VERSIONS_DIRECTORY}:
        raise InputError(f"{directory} holds files and is not a whynext model. Give --out a new or empty folder.")


def download_version(version: RemotePath, manifest: Manifest, decisions: Decisions) -> ModelArtifact:
    """Return the verified artifact of `version`, without its training rows."""
    local_copy = Path(tempfile.mkdtemp(prefix="whynext-"))
    try:
        for name in manifest["checksums"]:
            (version / Path(name).name).download(local_copy / Path(name).name)
        artifact = read_version(local_copy, manifest, decisions)
    except BaseException:
        shutil.rmtree(local_copy, ignore_errors=True)
        raise
    # A large graph scans its edges from the copy.
    weakref.finalize(artifact.graph, shutil.rmtree, local_copy, ignore_errors=True)
    return artifact


def commit_version(
    directory: RemotePath, number: int, artifact: ModelArtifact, is_pointer_unchanged: Callable[[], bool]
) -> None:
    """Upload version `number` and point to it.

    Object storage has no lock. So the version number is reserved by a conditional write, and the upload is discarded
    unless `is_pointer_unchanged` after it.
    """
    version = directory / local.VERSIONS_DIRECTORY / str(number)
    conflict_message = f"Another program is writing to {directory}. Try again when it has finished."
    with tempfile.TemporaryDirectory(prefix="whynext-") as name:
        local_version = Path(name, "version")
        local_pointer = Path(name, local.POINTER_FILE)
        with local.report_write_errors(Path(name)):
            write_version(local_version, artifact)
            local_pointer.write_text(local.format_pointer(number))
        if not (version / _RESERVATION_FILE).create_exclusively():
            raise InputError(conflict_message)
        try:
            for file in sorted(local_version.rglob("*.*")):
                (version / file.relative_to(local_version).as_posix()).upload(file)
            if not is_pointer_unchanged():
                raise InputError(conflict_message)
        except BaseException:
            with suppress(InputError):
                version.remove()
            raise
        (directory / local.POINTER_FILE).upload(local_pointer)
