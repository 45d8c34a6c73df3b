"""`RemotePath` against an S3 server on loopback, and against fsspec's in-memory filesystem."""

import socket
import uuid
import zipfile

import fsspec
import polars as pl
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from whynext import InputError
from whynext.io.files import find_files, read_bytes
from whynext.io.remote import RemoteNotFoundError, RemotePath
from whynext.io.s3 import S3Location
from whynext.io.urls import redact_message
from whynext.io.writers import validate_table_path, write_table

GLOB_CASES = {
    "in/a??.csv": ["in/a01.csv", "in/a02.csv"],
    "in/a0[2-9].csv": ["in/a02.csv"],
    "in/a[!0].csv": ["in/a1.csv"],
    "in/b[1].csv": ["in/b[1].csv"],
    "in/*.xlsx": ["in/c.xlsx"],
    "in/**/p.csv": ["in/y=2024/m=01/p.csv", "in/y=2025/m=01/p.csv", "in/y=2025/m=02/p.csv"],
    "in/y=202?/m=01/*": ["in/y=2024/m=01/p.csv", "in/y=2025/m=01/p.csv"],
    "exports [old]/*.csv": ["exports [old]/d.csv"],
}
GLOB_KEYS = {key for keys in GLOB_CASES.values() for key in keys} | {"in/b1.csv", "in/~$c.xlsx", "exports o/d.csv"}


@pytest.fixture
def memory_url():
    url = f"memory://{uuid.uuid4().hex}"
    yield url
    RemotePath(url).remove()


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.mark.parametrize("storage", ["s3", "memory", "local"])
def test_patterns_expand_identically_on_every_storage(storage, s3_bucket, memory_url, tmp_path):
    root = {"s3": s3_bucket.url, "memory": memory_url, "local": str(tmp_path)}[storage]
    filesystem, root_path = fsspec.url_to_fs(root)
    for key in GLOB_KEYS:
        filesystem.makedirs(f"{root_path}/{key}".rpartition("/")[0], exist_ok=True)
        filesystem.pipe_file(f"{root_path}/{key}", key.encode())
    s3_bucket.put_object("in/y=2024/m=01/")
    for pattern, expected in GLOB_CASES.items():
        assert [read_bytes(file).decode() for file in find_files(f"{root}/{pattern}")] == expected, pattern
    with pytest.raises(InputError, match=r"No file matches .*/in/z\?\?\.csv"):
        find_files(f"{root}/in/z??.csv")


def test_glob_inside_a_remote_archive_keeps_the_archive_url(memory_url):
    with fsspec.open(f"{memory_url}/a.zip", "wb") as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a1.csv", b"content")
    assert [read_bytes(file) for file in find_files(f"zip://a?.csv::{memory_url}/a.zip")] == [b"content"]


def test_glob_raises_if_a_subdirectory_cannot_be_listed(s3_bucket, monkeypatch):
    for key in ("in/1/a.csv", "in/2/a.csv"):
        s3_bucket.put_object(key, b"1")
    call_api = S3Location._call_api

    def deny_second_directory(self, operation, **parameters):
        if parameters["Prefix"].startswith("in/2/"):
            raise PermissionError("Access Denied")
        return call_api(self, operation, **parameters)

    monkeypatch.setattr(S3Location, "_call_api", deny_second_directory)
    with pytest.raises(InputError, match="Access Denied"):
        find_files(f"{s3_bucket.url}/in/*/a.csv")


def test_changes_by_another_client_are_visible(s3_bucket):
    directory = RemotePath(f"{s3_bucket.url}/in")
    first_file = directory / "a.csv"
    second_file = directory / "b.csv"
    s3_bucket.put_object("in/a.csv", b"1")
    assert (directory / "*.csv").glob() == [first_file]
    assert directory.list_names() == {"a.csv"}
    assert first_file.get_size() == 1
    assert not second_file.exists()

    s3_bucket.put_object("in/a.csv", b"123")
    s3_bucket.put_object("in/b.csv", b"1")
    assert first_file.get_size() == 3
    assert second_file.exists()
    assert (directory / "*.csv").glob() == [first_file, second_file]

    s3_bucket.client.delete_object(Bucket=s3_bucket.name, Key="in/a.csv")
    assert not first_file.exists()
    assert directory.list_names() == {"b.csv"}


def test_missing_bucket_is_an_error_and_is_never_created(s3_bucket, tmp_path):
    bucket_names = s3_bucket.list_bucket_names()
    remote = RemotePath(f"{s3_bucket.url}-typo/out/lists.csv")
    (tmp_path / "a.csv").write_text("a")
    for operation in (
        remote.exists,
        remote.list_names,
        remote.read_bytes,
        remote.remove,
        RemotePath(f"{s3_bucket.url}-typo").list_names,
        lambda: remote.upload(tmp_path / "a.csv"),
        lambda: validate_table_path(remote.url),
        lambda: write_table(pl.DataFrame({"a": [1]}), remote.url),
        lambda: find_files(f"{s3_bucket.url}-typo/*.csv"),
    ):
        with pytest.raises(InputError, match=r"Bucket '.*-typo' .* does not exist") as raised:
            operation()
        assert not isinstance(raised.value, RemoteNotFoundError)
    assert s3_bucket.list_bucket_names() == bucket_names


def test_missing_object_differs_from_unreachable_store(s3_bucket, closed_port, monkeypatch, tmp_path):
    missing = RemotePath(f"{s3_bucket.url}/a.csv")
    for operation in (missing.get_size, missing.read_bytes, lambda: missing.download(tmp_path / "a.csv")):
        with pytest.raises(RemoteNotFoundError):
            operation()

    import s3fs

    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed_port}")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    s3fs.S3FileSystem.clear_instance_cache()
    for url in (missing.url, s3_bucket.url, f"http://127.0.0.1:{closed_port}/a.csv"):
        with pytest.raises(InputError, match="cannot be reached"):
            RemotePath(url).exists()


def test_list_names_ignores_directory_markers(s3_bucket):
    for key in ("empty/", "slashless", "full/"):
        s3_bucket.put_object(key)
    s3_bucket.put_object("full/full", b"1")
    root = RemotePath(s3_bucket.url)
    assert (root / "empty").list_names() == (root / "empty/").list_names() == (root / "slashless").list_names() == set()
    assert (root / "full").list_names() == {"full"}
    assert (root / "full/full").list_names() == {"full"}  # A file must not be mistaken for an empty directory.


def test_query_strings_are_not_patterns(s3_bucket):
    s3_bucket.enable_versioning()
    parameters = {"Bucket": s3_bucket.name, "Key": "a.csv"}
    version_id = s3_bucket.client.put_object(**parameters, Body=b"old")["VersionId"]
    s3_bucket.put_object("a.csv", b"new")
    presigned_url = s3_bucket.client.generate_presigned_url("get_object", Params=parameters)
    for url, expected in {presigned_url: b"new", f"{s3_bucket.url}/a.csv?versionId={version_id}": b"old"}.items():
        [file] = find_files(url)
        assert read_bytes(file) == expected
        assert str(file).endswith("/a.csv")


def test_http_errors_omit_the_signature(s3_bucket):
    s3_bucket.denied_operations.add("GetObject")
    url = f"{s3_bucket.client.meta.endpoint_url}/{s3_bucket.name}/a.csv?token=secret%2Fsecret%7E"
    with pytest.raises(InputError, match="403") as raised:
        RemotePath(url).read_bytes()
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("sftp://ann:secret@host/a.csv?signature=secret", "sftp://host/a.csv"),
        ("ftp://ann:secret/secret@host/a.csv", "ftp://host/a.csv"),
        ("ftp://ann:secret::secret@host/a.csv", "ftp://host/a.csv"),
        ("https://host/a.csv?secret", "https://host/a.csv"),
        ("https://host?user=a@secret&key=secret", "https://host"),
        ("https://host:8080/a@b.csv?key=secret::secret", "https://host:8080/a@b.csv"),
        ("zip://a.csv::https://ann:secret@host/a.zip?key=secret", "zip://a.csv::https://host/a.zip"),
        ("s3://bucket/y=20??/m=01/*.csv", "s3://bucket/y=20??/m=01/*.csv"),
    ],
)
def test_credentials_are_redacted(url, expected):
    assert str(RemotePath(url)) == expected
    assert "secret" not in repr(RemotePath(url)) + redact_message(f"Request to {url} failed", url)


@pytest.mark.parametrize("versioning", ["never", "always", "after the first upload"])
def test_remove_erases_every_version_under_the_prefix_only(s3_bucket, versioning):
    if versioning == "always":
        s3_bucket.enable_versioning()
    for key in ("m/[1]/", "m/[1]/a", "m/[1]/rows/b", "m/[1]0/a", "m/1/a"):
        s3_bucket.put_object(key)
    if versioning == "after the first upload":
        s3_bucket.enable_versioning()
    RemotePath(f"{s3_bucket.url}/m/[1]").remove()
    assert s3_bucket.list_version_keys() == ["m/1/a", "m/[1]0/a"]
    RemotePath(f"{s3_bucket.url}/m/absent").remove()


def test_noncurrent_versions_can_be_kept_then_found_and_erased(s3_bucket, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")  # Listings then span several pages.
    s3_bucket.enable_versioning()
    for key in ("m/1/a", "m/1/a", "m/1/b", "m/1/c", "m/2/a"):
        s3_bucket.put_object(key, b"1")
    directory = RemotePath(f"{s3_bucket.url}/m")
    (directory / "1").remove(erase_versions=False)
    assert s3_bucket.list_keys() == ["m/2/a"]
    assert directory.list_names(include_deleted=True) == {"1", "2"}
    (directory / "1").remove()
    assert s3_bucket.list_version_keys() == ["m/2/a"]
    assert directory.list_names(include_deleted=True) == {"2"}


@pytest.mark.parametrize("is_versioned", [False, True])
@pytest.mark.parametrize("erase_versions", [False, True])
def test_remove_raises_if_deletes_are_denied(s3_bucket, is_versioned, erase_versions):
    if is_versioned:
        s3_bucket.enable_versioning()
    s3_bucket.put_object("m/1/a", b"1")
    s3_bucket.deny_deletes()
    with pytest.raises(InputError, match="could not be deleted"):
        RemotePath(f"{s3_bucket.url}/m/1").remove(erase_versions=erase_versions)
    assert s3_bucket.list_keys() == ["m/1/a"]


@pytest.mark.parametrize("denied", [{"ListObjectVersions"}, {"ListObjectVersions", "GetBucketVersioning"}])
def test_listing_versions_is_required_only_on_a_versioned_bucket(s3_bucket, denied):
    s3_bucket.denied_operations |= denied
    directory = RemotePath(f"{s3_bucket.url}/m")
    s3_bucket.put_object("m/a", b"1")
    directory.remove()
    assert s3_bucket.list_keys() == []

    s3_bucket.denied_operations.clear()
    s3_bucket.enable_versioning()
    s3_bucket.denied_operations |= denied
    s3_bucket.put_object("m/a", b"1")
    with pytest.raises(InputError, match="versioning"):
        directory.remove()
    assert s3_bucket.list_keys() == ["m/a"]


def test_remove_on_other_filesystems_is_literal_and_verified(memory_url, monkeypatch):
    for key in ("[1]/a", "1/a"):
        fsspec.filesystem("memory").pipe_file(f"{memory_url}/{key}", b"1")
    (RemotePath(memory_url) / "[1]").remove()
    assert RemotePath(memory_url).list_names() == {"1"}
    with monkeypatch.context() as patch:
        patch.setattr(MemoryFileSystem, "rm", lambda *args, **kwargs: None)
        with pytest.raises(InputError, match="could not be deleted"):
            RemotePath(memory_url).remove()


@pytest.mark.parametrize("storage", ["s3", "s3 without conditional writes", "memory"])
def test_create_exclusively_succeeds_once(storage, s3_bucket, memory_url):
    if storage == "s3 without conditional writes":
        s3_bucket.denied_operations.add("ConditionalPutObject")
    remote = RemotePath(memory_url if storage == "memory" else s3_bucket.url) / "m/1/reserved"
    assert remote.create_exclusively()
    assert remote.exists()
    assert not remote.create_exclusively()


@pytest.mark.parametrize("error_code", ["PreconditionFailed", "ConditionalRequestConflict"])
def test_create_exclusively_recognizes_conflicts_without_a_condition_field(s3_bucket, monkeypatch, error_code):
    import s3fs
    from botocore.exceptions import ClientError

    def raise_conflict(*args, **kwargs):
        raise s3fs.errors.translate_boto_error(ClientError({"Error": {"Code": error_code}}, "PutObject"))

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", raise_conflict)
    assert not RemotePath(f"{s3_bucket.url}/reserved").create_exclusively()
