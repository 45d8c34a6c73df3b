"""Reads and replaces the current version of a model directory, on a disk or in object storage."""

import json
import shutil
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cache, partial, reduce
from pathlib import Path

import polars as pl

from whynext.errors import CorruptModelError, InputError, ModelChangedError
from whynext.graph.store import Graph
from whynext.io.remote import RemotePath, resolve_location
from whynext.persistence import local, remote, version_files
from whynext.persistence.artifact import ModelArtifact
from whynext.persistence.decisions import Decisions
from whynext.persistence.local import POINTER_FILE, VERSIONS_DIRECTORY
from whynext.persistence.version_files import Location, Manifest, report_corruption
from whynext.utils.progress import log

_MAX_SUGGESTIONS = 3


class UnappliedDecisionsError(Exception):
    """The directory holds `decisions` that the model to be written does not reflect."""

    def __init__(self, decisions: Decisions) -> None:
        super().__init__("The model does not reflect the decisions of its directory.")
        self.decisions = decisions


def check_writable(path: local.DirectoryPath) -> None:
    """Raise InputError unless a model may be written to `path`."""
    directory = resolve_location(path)
    if isinstance(directory, RemotePath):
        remote.check_writable(directory)
    else:
        local.check_writable(directory)


def get_uri(path: local.DirectoryPath) -> str:
    """Return the name of the directory at `path` that is the same from any working directory and through any link."""
    directory = resolve_location(path)
    return directory.url.rstrip("/") if isinstance(directory, RemotePath) else str(directory.resolve())


def read_artifact(path: local.DirectoryPath) -> ModelArtifact:
    """Return the current version of the model at `path`. Its training rows are read on first use."""
    directory = resolve_location(path)
    while True:
        number = _read_current_number(directory)
        try:
            return _read_version(directory, number)
        except CorruptModelError:
            # `forget` deletes the previous version at once, even while it is being read.
            if _read_current_number(directory) == number:
                raise


def read_other_versions(path: local.DirectoryPath) -> list[ModelArtifact]:
    """Return each readable version at `path` but the current one."""
    directory = resolve_location(path)
    versions = []
    with suppress(InputError):
        for number in _list_version_numbers(directory) - {_read_current_number(directory)}:
            with suppress(CorruptModelError):
                versions.append(_read_version(directory, number))
    return versions


def read_decisions(path: local.DirectoryPath) -> Decisions:
    """Return the decisions stored at `path`, even if the rest of its model is corrupt. No model means none.

    Raises:
        CorruptModelError: The decisions themselves are corrupt.
    """
    directory = resolve_location(path)
    while True:
        number = _find_current_number(directory)
        numbers = _list_version_numbers(directory)
        if number in numbers:
            numbers = {number}
        try:
            decisions = [_read_version_decisions(directory, number) for number in numbers]
        except CorruptModelError:
            if _find_current_number(directory) == number:
                raise
        else:
            if _find_current_number(directory) == number:
                return reduce(Decisions.merge, decisions, Decisions())


def write_artifact(path: local.DirectoryPath, artifact: ModelArtifact) -> None:
    """Make `artifact` the current version at `path`, and delete the obsolete versions.

    Raises:
        ModelChangedError: Writing would undo a change that was saved since `artifact` left this directory.
        UnappliedDecisionsError: Writing would undo a decision that is stored in this directory.
    """
    check_writable(path)
    directory = resolve_location(path)
    with nullcontext() if isinstance(directory, RemotePath) else local.lock_directory(directory):
        previous_number = _find_current_number(directory)
        _validate_replacement(path, previous_number, artifact)
        # A versioned bucket still holds the objects of the versions that earlier saves deleted.
        old_numbers = _list_version_numbers(directory, include_deleted=bool(artifact.decisions.tombstones))
        number = max(old_numbers, default=0) + 1
        if isinstance(directory, RemotePath):
            remote.commit_version(
                directory, number, artifact, lambda: _find_current_number(directory) == previous_number
            )
        else:
            local.commit_version(directory, number, artifact)
        _delete_obsolete_versions(directory, old_numbers, previous_number, artifact.decisions)


def _get_version(directory: Location, number: int) -> Location:
    return directory / VERSIONS_DIRECTORY / str(number)


def _list_version_numbers(directory: Location, *, include_deleted: bool = False) -> set[int]:
    versions = directory / VERSIONS_DIRECTORY
    with report_corruption(directory):
        if isinstance(versions, RemotePath):
            names = versions.list_names(include_deleted=include_deleted)
        else:
            names = local.list_names(versions)
    return {int(name) for name in names if name.isdecimal()}


def _read_current_number(directory: Location) -> int:
    with report_corruption(directory):
        if not (directory / POINTER_FILE).exists():
            raise InputError(_describe_missing_model(directory))
        return _read_pointer(directory)


def _find_current_number(directory: Location) -> int | None:
    """Return None if the pointer is missing or corrupt."""
    with suppress(CorruptModelError), report_corruption(directory):
        return _read_pointer(directory)
    return None


def _read_pointer(directory: Location) -> int:
    return int(json.loads((directory / POINTER_FILE).read_bytes())["current"])


def _describe_missing_model(directory: Location) -> str:
    hint = "Give the folder that `whynext fit --out` wrote."
    if isinstance(directory, Path):
        nested_models = [str(pointer.parent) for pointer in sorted(directory.glob(f"*/{POINTER_FILE}"))]
        if nested_models:
            hint = f"Did you mean {' or '.join(nested_models[:_MAX_SUGGESTIONS])}?"
    reason = "" if directory.exists() else ": it does not exist"
    return f"{directory} is not a whynext model{reason}. {hint}"


def _find_manifest(directory: Location, number: int) -> Manifest | None:
    """Return None if the manifest is missing or corrupt."""
    with suppress(CorruptModelError), report_corruption(directory):
        return version_files.read_manifest(_get_version(directory, number))
    return None


def _read_version(directory: Location, number: int) -> ModelArtifact:
    version = _get_version(directory, number)
    with report_corruption(directory):
        manifest = version_files.read_manifest(version)
        decisions = version_files.read_decisions(version, manifest)
        if isinstance(version, RemotePath):
            artifact = remote.download_version(version, manifest, decisions)
        else:
            artifact = version_files.read_version(version, manifest, decisions)
    uri = get_uri(directory.url if isinstance(directory, RemotePath) else directory)
    # Cached, since saving to this directory deletes the version that the rows come from.
    load_rows = cache(partial(_read_rows, resolve_location(uri), number, manifest, artifact.graph))
    return replace(artifact, load_training_tables=load_rows, address=uri, source_uris=frozenset({uri}))


def _read_rows(directory: Location, number: int, manifest: Manifest, graph: Graph) -> dict[str, pl.DataFrame]:
    version = _get_version(directory, number)
    try:
        with report_corruption(directory):
            return version_files.read_rows(version, manifest, graph)
    except CorruptModelError:
        current_number = _find_current_number(directory)
        is_replaced = current_number != number or _find_manifest(directory, number) != manifest
        if current_number is not None and is_replaced:
            raise _build_changed_error(directory) from None
        rows_directory = version / version_files.ROWS_DIRECTORY
        if not rows_directory.exists():
            raise InputError(
                f"This needs the training rows, and {rows_directory} is gone. Use the model where it was fitted."
            ) from None
        raise


def _read_version_decisions(directory: Location, number: int) -> Decisions:
    version = _get_version(directory, number)
    manifest = _find_manifest(directory, number)
    try:
        with report_corruption(directory):
            return version_files.read_decisions(version, manifest)
    except CorruptModelError as error:
        raise CorruptModelError(
            f"The decisions in {version} (forgotten ids, rejected edges, reviewed words and merges) are damaged, and "
            "a new model would undo them. Restore that version from a copy, or save to a new directory and repeat them."
        ) from error


def _build_changed_error(directory: Location) -> ModelChangedError:
    return ModelChangedError(
        f"The model in {directory} has changed since it was loaded, and stays as it is. "
        "Load it again and repeat the change."
    )


def _validate_replacement(path: local.DirectoryPath, number: int | None, artifact: ModelArtifact) -> None:
    directory = resolve_location(path)
    manifest = None if number is None else _find_manifest(directory, number)
    if manifest is not None:
        stored_history = manifest["history"]
        history = artifact.manifest["history"]
        is_related = stored_history[0] == history[0] or get_uri(path) in artifact.source_uris
        if is_related and stored_history[-1] not in history:
            raise _build_changed_error(directory)
    decisions = artifact.decisions.merge(read_decisions(path))
    if decisions != artifact.decisions:
        raise UnappliedDecisionsError(decisions)


def _delete_obsolete_versions(
    directory: Location, numbers: set[int], previous_number: int | None, decisions: Decisions
) -> None:
    """Delete the versions `numbers`, but keep the previous one for rollback unless it may hold forgotten rows."""
    failures = []
    for number in sorted(numbers):
        may_hold_forgotten_rows = _may_hold_forgotten_rows(directory, number, decisions)
        if number == previous_number and not may_hold_forgotten_rows:
            continue
        version = _get_version(directory, number)
        try:
            if isinstance(version, RemotePath):
                version.remove(erase_versions=may_hold_forgotten_rows)
            else:
                shutil.rmtree(version)
        except (OSError, InputError) as error:
            if may_hold_forgotten_rows:
                failures.append(f"{version} ({error})")
            else:
                log.warning(f"The obsolete version {version} could not be deleted ({error}).")
    if failures:
        raise InputError(
            f"The new version is saved, but forgotten rows remain in what could not be deleted: {'; '.join(failures)}. "
            "Allow deletion there, and run `forget` again."
        )


def _may_hold_forgotten_rows(directory: Location, number: int, decisions: Decisions) -> bool:
    if not decisions.tombstones:
        return False
    with suppress(InputError):
        return not _read_version_decisions(directory, number).tombstones.includes(decisions.tombstones)
    return True
