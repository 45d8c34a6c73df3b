"""S3 operations for which s3fs hides failures: it skips unreadable prefixes in a glob, and ignores denied deletes."""

import glob
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from whynext.io.patterns import WILDCARD

S3_PROTOCOLS = frozenset({"s3", "s3a"})

_UNAVAILABLE_ERROR_CODES = frozenset({"AccessDenied", "MethodNotAllowed", "NotImplemented"})
_CONFLICT_ERROR_CODES = frozenset({"ConditionalRequestConflict", "PreconditionFailed"})
_UNVERSIONED_ID = "null"
_NEXT_PAGE_PARAMETERS = ("ContinuationToken", "KeyMarker", "VersionIdMarker")
_VERSIONS_NOT_LISTABLE = "the bucket has versioning, and listing object versions is denied"


@dataclass(frozen=True)
class ObjectVersion:
    key: str
    version_id: str
    is_delete_marker: bool


class S3Location:
    """An object, or a prefix that represents a directory. Failed requests raise OSError.

    Args:
        filesystem: An `s3fs.S3FileSystem`.
        path: "bucket/key".
    """

    def __init__(self, filesystem: Any, path: str) -> None:
        self._filesystem = filesystem
        self._bucket, key, _ = filesystem.split_path(path)
        self._key = key.rstrip("/")
        self._prefix = f"{self._key}/" if self._key else ""

    def bucket_exists(self) -> bool:
        # Unlike HeadBucket, this request is allowed by a policy that is limited to a prefix.
        try:
            self._call_api("list_objects_v2", Prefix=self._prefix, MaxKeys=1)
        except FileNotFoundError:
            return False
        return True

    def glob_files(self, pattern: str) -> list[str]:
        """Return the keys that match `pattern`. Both are relative to this prefix."""
        return [key.removeprefix(self._prefix) for key in self._glob_keys(self._prefix, pattern)]

    def list_versioned_names(self) -> set[str]:
        """Return the names of the children that have any object version, current or not."""
        keys = [version.key for version in self._list_versions() or [] if version.key.startswith(self._prefix)]
        return {key.removeprefix(self._prefix).partition("/")[0] for key in keys} - {""}

    def delete_current_objects(self) -> bool:
        """Delete the current objects, and return whether the bucket kept any as a noncurrent version."""
        responses = [self._call_api("delete_object", Key=key) for key in self._list_keys()]
        if remaining_keys := self._list_keys():
            raise OSError(f"{remaining_keys[0]} still exists after its deletion")
        return any(response.get("DeleteMarker") for response in responses)

    def delete_all_versions(self) -> None:
        """Delete the objects with all their versions."""
        versions = self._list_versions()
        if versions is None:
            if self.delete_current_objects():
                raise OSError(_VERSIONS_NOT_LISTABLE)
            return
        if all(version.version_id == _UNVERSIONED_ID for version in versions):
            # Deleting by version id needs a permission that users of an unversioned bucket seldom have.
            self.delete_current_objects()
            versions = self._list_versions() or []
        # Delete markers go last, so that a failure restores no deleted object.
        for version in sorted(versions, key=lambda version: version.is_delete_marker):
            self._call_api("delete_object", Key=version.key, VersionId=version.version_id)
        if versions and (remaining_versions := self._list_versions()):
            raise OSError(f"a version of {remaining_versions[0].key} still exists after its deletion")

    def _glob_keys(self, prefix: str, pattern: str) -> Iterator[str]:
        """List one directory level per pattern segment, so that unrelated subtrees are not listed."""
        segment, _, remaining_pattern = pattern.partition("/")
        if remaining_pattern and not WILDCARD.search(segment):
            yield from self._glob_keys(f"{prefix}{segment}/", remaining_pattern)
            return
        is_recursive = segment == "**"
        regex = re.compile(
            glob.translate(pattern if is_recursive else segment, recursive=True, include_hidden=True, seps="/")
        )
        literal_prefix = prefix + WILDCARD.split(segment)[0]
        delimiter = {} if is_recursive else {"Delimiter": "/"}
        for page in self._list_pages("list_objects_v2", Prefix=literal_prefix, **delimiter):
            if is_recursive or not remaining_pattern:
                keys = [entry["Key"] for entry in page.get("Contents", []) if not entry["Key"].endswith("/")]
                yield from (key for key in keys if regex.match(key.removeprefix(prefix)))
                continue
            for entry in page.get("CommonPrefixes", []):
                if regex.match(entry["Prefix"].removeprefix(prefix).removesuffix("/")):
                    yield from self._glob_keys(entry["Prefix"], remaining_pattern)

    def _list_keys(self) -> list[str]:
        pages = self._list_pages("list_objects_v2", Prefix=self._key)
        return [entry["Key"] for page in pages for entry in page.get("Contents", []) if self._contains(entry["Key"])]

    def _list_versions(self) -> list[ObjectVersion] | None:
        """Return None if versions cannot be listed and nothing indicates that the bucket keeps any."""
        try:
            pages = list(self._list_pages("list_object_versions", Prefix=self._key))
        except OSError as error:
            if not is_operation_unavailable(error):
                raise
            if self._has_versioning():
                raise OSError(_VERSIONS_NOT_LISTABLE) from None
            return None
        return [
            ObjectVersion(entry["Key"], entry["VersionId"], is_delete_marker=section == "DeleteMarkers")
            for page in pages
            for section in ("Versions", "DeleteMarkers")
            for entry in page.get(section, [])
            if self._contains(entry["Key"])
        ]

    def _has_versioning(self) -> bool:
        try:
            return self._call_api("get_bucket_versioning").get("Status") in ("Enabled", "Suspended")
        except OSError as error:
            if not is_operation_unavailable(error):
                raise
        responses = (self._call_api("head_object", Key=key) for key in self._list_keys())
        return any(response.get("VersionId", _UNVERSIONED_ID) != _UNVERSIONED_ID for response in responses)

    def _contains(self, key: str) -> bool:
        return key == self._key or key.startswith(self._prefix)

    def _list_pages(self, operation: str, **parameters: str) -> Iterator[dict[str, Any]]:
        page_parameters: dict[str, str] = {}
        while True:
            page = self._call_api(operation, **parameters, **page_parameters)
            yield page
            if not page.get("IsTruncated"):
                return
            page_parameters = {name: page[f"Next{name}"] for name in _NEXT_PAGE_PARAMETERS if page.get(f"Next{name}")}
            if not page_parameters:
                raise OSError("the server truncated a listing and gave no continuation token")

    def _call_api(self, operation: str, **parameters: Any) -> dict[str, Any]:
        # s3fs passes on those of `req_kw` (RequestPayer) that the operation accepts.
        return self._filesystem.call_s3(operation, self._filesystem.req_kw, Bucket=self._bucket, **parameters)


def is_operation_unavailable(error: OSError) -> bool:
    """Return whether the server denies or does not implement the operation."""
    return _get_error_code(error) in _UNAVAILABLE_ERROR_CODES


def is_write_conflict(error: OSError) -> bool:
    """Return whether a conditional write lost to another. s3fs recognizes only AWS's form of the response."""
    return isinstance(error, FileExistsError) or _get_error_code(error) in _CONFLICT_ERROR_CODES


def _get_error_code(error: OSError) -> str | None:
    response = getattr(error.__cause__, "response", None) or {}  # s3fs chains botocore's error.
    return response.get("Error", {}).get("Code")
