"""Files and directories named by a URL, such as s3://bucket/sales.csv, through fsspec."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any

from whynext.errors import InputError
from whynext.io.patterns import WILDCARD, expand_pattern
from whynext.io.s3 import S3_PROTOCOLS, S3Location, is_operation_unavailable, is_write_conflict
from whynext.io.urls import HTTP_PROTOCOLS, Url, redact_message, redact_url

_URL_SCHEME = re.compile(r"[a-zA-Z][\w+.-]+://")
# Object stores have no directories to create, and their `makedirs` may create the bucket.
_BUCKET_PROTOCOLS = S3_PROTOCOLS | {"abfs", "abfss", "az", "cos", "gcs", "gs", "oci", "oss", "tos"}

_ACCESS_ERROR = "{url} cannot be reached ({reason}). Check the URL, the credentials and fsspec's settings for it."
_UPLOAD_ERROR = "{url} cannot be written ({reason}). Check the URL and the permission to write there."
_DELETE_ERROR = (
    "{url} could not be deleted ({reason}), so its data remains. Grant the permission to list and delete its objects "
    "and their versions, lift any retention lock, and try again."
)


class RemoteNotFoundError(InputError):
    """The store responded, and has no object at the URL. A missing bucket is a plain `InputError`."""


@dataclass(frozen=True, repr=False)
class RemotePath:
    """A file or directory at a URL. Nothing about it is cached, and every failure raises `InputError`."""

    url: str

    def __str__(self) -> str:
        """Return the URL without its password or signature, because messages are saved with the model."""
        return redact_url(self.url)

    def __repr__(self) -> str:
        return f"Remote({str(self)!r})"

    def __truediv__(self, name: str) -> RemotePath:
        directory = self._url.path.rstrip("/")
        return RemotePath(self._url.replace_path(f"{directory}/{name}" if self._url.path else name))

    @property
    def suffix(self) -> str:
        return PurePosixPath(self._url.path).suffix

    def exists(self) -> bool:
        """Return whether a file or directory is at the URL.

        Raises:
            InputError: The store is unreachable, access is denied, or the bucket does not exist.
        """
        try:
            with self._open_filesystem() as (filesystem, path):
                filesystem.info(path)
        except RemoteNotFoundError:
            return False
        return True

    def glob(self) -> list[RemotePath]:
        """Return the file of this name, or else the files that match it as a glob pattern, sorted by name."""
        url = self._url
        wildcard = WILDCARD.search(url.path)
        if wildcard is None or (url.query and url.protocol in HTTP_PROTOCOLS):
            return [self]
        with self._open_filesystem() as (filesystem, path):
            if filesystem.isfile(path):
                return [self]
        pattern_start = url.path.rfind("/", 0, wildcard.start()) + 1
        directory = RemotePath(url.replace_path(url.path[:pattern_start]))
        return [directory / name for name in expand_pattern(url.path[pattern_start:], directory._glob_files)]

    def list_names(self, *, include_deleted: bool = False) -> set[str]:
        """Return the names in this directory, without its directory marker. A missing directory has none.

        Args:
            include_deleted: Also return the names that a versioned S3 bucket holds only as noncurrent versions.

        Raises:
            InputError: The store is unreachable, access is denied, or the bucket does not exist.
        """
        names = set()
        if self.exists():
            with self._open_filesystem() as (filesystem, path):
                entries = filesystem.ls(path, detail=True)
            names = {PurePosixPath(entry["name"]).name for entry in entries if not _is_directory_marker(entry, path)}
        if include_deleted and self._is_s3:
            with self._open_filesystem(_DELETE_ERROR) as (filesystem, path):
                names |= S3Location(filesystem, path).list_versioned_names()
        return names

    def get_size(self) -> int:
        with self._open_filesystem() as (filesystem, path):
            return filesystem.size(path) or 0

    def read_bytes(self) -> bytes:
        with self._open_filesystem() as (filesystem, path):
            return filesystem.cat_file(path)

    def download(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        with self._open_filesystem() as (filesystem, path):
            filesystem.get_file(path, str(file))

    def upload(self, file: Path) -> None:
        """Copy `file` to the URL. Missing directories are created, and a missing bucket is an error."""
        with self._open_filesystem(_UPLOAD_ERROR) as (filesystem, path):
            self._create_parent_directory(filesystem, path)
            filesystem.put_file(str(file), path)

    def create_exclusively(self) -> bool:
        """Create an empty file at the URL, and return False if one exists. On S3 this is one atomic request."""
        with self._open_filesystem(_UPLOAD_ERROR) as (filesystem, path):
            self._create_parent_directory(filesystem, path)
            try:
                filesystem.pipe_file(path, b"", mode="create")
            except OSError as error:
                if is_write_conflict(error):
                    return False
                if not is_operation_unavailable(error):
                    raise
                # Some S3-compatible servers have no conditional writes.
                if self.exists():
                    return False
                filesystem.pipe_file(path, b"")
        return True

    def remove(self, *, erase_versions: bool = True) -> None:
        """Delete this file or directory tree, if it exists. The URL is not a pattern.

        Args:
            erase_versions: On a versioned S3 bucket, also delete every noncurrent object version.

        Raises:
            InputError: Anything that was to be deleted remains.
        """
        with self._open_filesystem(_DELETE_ERROR) as (filesystem, path):
            if self._is_s3 and erase_versions:
                S3Location(filesystem, path).delete_all_versions()
            elif self._is_s3:
                S3Location(filesystem, path).delete_current_objects()
            elif self.exists():
                filesystem.rm(glob.escape(path), recursive=True)
                if self.exists():
                    raise OSError("it still exists after its deletion")

    @cached_property
    def _url(self) -> Url:
        return Url.from_text(self.url)

    @property
    def _is_s3(self) -> bool:
        return self._url.protocol in S3_PROTOCOLS

    @cached_property
    def _filesystem_and_path(self) -> tuple[Any, str]:
        import fsspec

        # Some filesystems reject this option. s3fs needs it, because threads share one instance and its cache.
        options = {"use_listings_cache": False} if self._is_s3 else {}
        return fsspec.url_to_fs(self.url, **options)

    @contextmanager
    def _open_filesystem(self, error_template: str = _ACCESS_ERROR) -> Iterator[tuple[Any, str]]:
        """Yield the filesystem, with an empty cache, and the path in it. Convert its errors to `InputError`."""
        try:
            filesystem, path = self._filesystem_and_path
            filesystem.invalidate_cache()
            try:
                yield filesystem, path
            except FileNotFoundError as error:
                self._check_bucket(filesystem, path)
                if self._url.protocol in HTTP_PROTOCOLS and _is_http_failure(error.__cause__):
                    raise OSError(error.__cause__) from None
                raise RemoteNotFoundError(f"{self} does not exist. Check the URL.") from None
        except InputError, MemoryError:
            raise
        except Exception as error:  # Each filesystem has its own exception types.
            reason = redact_message(str(error), self.url) or type(error).__name__
            raise InputError(error_template.format(url=self, reason=reason)) from None

    def _create_parent_directory(self, filesystem: Any, path: str) -> None:
        if self._url.protocol not in _BUCKET_PROTOCOLS:
            filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)

    def _check_bucket(self, filesystem: Any, path: str) -> None:
        if self._url.protocol not in _BUCKET_PROTOCOLS:
            return
        bucket = path.partition("/")[0]
        bucket_exists = S3Location(filesystem, path).bucket_exists() if self._is_s3 else filesystem.exists(bucket)
        if not bucket_exists:
            raise InputError(f"Bucket {bucket!r} of {self} does not exist. Correct its name, or create it first.")

    def _glob_files(self, pattern: str) -> list[str]:
        """Return the paths of the files that match `pattern`. Both are relative to this directory."""
        with self._open_filesystem() as (filesystem, path):
            if not path and self._url.protocol in _BUCKET_PROTOCOLS:
                raise InputError(f"The bucket name in {self / pattern} has a wildcard. Give the exact name.")
            if self._is_s3:
                return S3Location(filesystem, path).glob_files(pattern)
            prefix = f"{path.rstrip('/')}/" if path else ""
            paths = filesystem.glob(prefix + pattern)
            return [match.removeprefix(prefix).lstrip("/") for match in paths if filesystem.isfile(match)]


def _is_directory_marker(entry: dict[str, Any], directory: str) -> bool:
    """Return whether `entry` is the empty object that consoles create to represent `directory`."""
    return entry["name"].rstrip("/") == directory.rstrip("/") and not entry.get("size")


def _is_http_failure(cause: BaseException | None) -> bool:
    """fsspec raises FileNotFoundError for any failed HTTP request, and chains the actual error."""
    if cause is None or isinstance(cause, FileNotFoundError):
        return False
    return getattr(cause, "status", None) != HTTPStatus.NOT_FOUND


def resolve_location(name: str | os.PathLike[str]) -> Path | RemotePath:
    text = os.fspath(name)
    if text.startswith("file://"):
        return Path(text.removeprefix("file://"))
    return RemotePath(text) if _URL_SCHEME.match(text) else Path(text)
