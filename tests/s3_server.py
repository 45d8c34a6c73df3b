"""An S3 server (moto) on loopback. pytest loads this module as a plugin, so any test can take `s3_bucket`."""

import functools
import logging
import os
import threading
import uuid
from dataclasses import dataclass, field
from typing import Any
from xml.etree import ElementTree
from xml.sax.saxutils import escape

import pytest

_HOST = "127.0.0.1"
_REGION = "us-east-1"
_ACCESS_DENIED = "<Code>AccessDenied</Code><Message>Access Denied</Message>"


@dataclass
class S3Bucket:
    """One test's bucket. `client` is a boto3 client, and `denied_operations` holds names such as "PutObject"."""

    name: str
    client: Any
    denied_operations: set[str] = field(default_factory=set)

    @property
    def url(self):
        return f"s3://{self.name}"

    def put_object(self, key, body=b""):
        self.client.put_object(Bucket=self.name, Key=key, Body=body)

    def read_object(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def list_keys(self, prefix=""):
        """Return the sorted keys of the current objects."""
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return sorted(entry["Key"] for page in pages for entry in page.get("Contents", []))

    def list_version_keys(self, prefix=""):
        """Return the sorted keys of all object versions, noncurrent ones included, with one entry per version."""
        pages = self.client.get_paginator("list_object_versions").paginate(Bucket=self.name, Prefix=prefix)
        return sorted(entry["Key"] for page in pages for entry in page.get("Versions", []))

    def list_bucket_names(self):
        """Return the names of all buckets on the server."""
        return {entry["Name"] for entry in self.client.list_buckets()["Buckets"]}

    def enable_versioning(self):
        self.client.put_bucket_versioning(Bucket=self.name, VersioningConfiguration={"Status": "Enabled"})

    def deny_deletes(self):
        """As on S3, DeleteObject then returns 403, and DeleteObjects returns 200 with an error per key."""
        self.denied_operations |= {"DeleteObject", "DeleteObjects"}

    def allow_deletes(self):
        self.denied_operations -= {"DeleteObject", "DeleteObjects"}


class _AccessControlMiddleware:
    """WSGI middleware that rejects each bucket's `denied_operations`."""

    def __init__(self, application):
        self.application = application
        self.buckets = {}

    def __call__(self, environ, start_response):
        from werkzeug import Request, Response

        request = Request(environ, populate_request=False)
        bucket_name, _, key = request.path.lstrip("/").partition("/")
        bucket = self.buckets.get(bucket_name)
        operation = _get_operation_name(request, key)
        if bucket is None or operation not in bucket.denied_operations:
            return self.application(environ, start_response)
        body = request.get_data()
        if operation == "DeleteObjects":
            keys = [element.text for element in ElementTree.fromstring(body).iterfind(".//{*}Key")]
            errors = "".join(f"<Error><Key>{escape(key)}</Key>{_ACCESS_DENIED}</Error>" for key in keys)
            response = Response(f"<DeleteResult>{errors}</DeleteResult>", 200, mimetype="application/xml")
        else:
            response = Response(f"<Error>{_ACCESS_DENIED}</Error>", 403, mimetype="application/xml")
        return response(environ, start_response)


def _get_operation_name(request, key):
    if request.method == "PUT" and "If-None-Match" in request.headers:
        return "ConditionalPutObject"
    if key:
        return {"DELETE": "DeleteObject", "PUT": "PutObject", "GET": "GetObject"}.get(request.method)
    operations = {"delete": "DeleteObjects", "versions": "ListObjectVersions", "versioning": "GetBucketVersioning"}
    return next((operation for parameter, operation in operations.items() if parameter in request.args), None)


@functools.cache
def _start_server():
    """Start the server of this process, and return its endpoint URL and its middleware."""
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    middleware = _AccessControlMiddleware(create_backend_app("s3"))
    server = make_server(_HOST, 0, middleware, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://{_HOST}:{server.server_port}", middleware


def _isolate_environment(monkeypatch):
    """Replace the developer's AWS configuration, so that no client can find real credentials."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_S3")):
            monkeypatch.delenv(name)
    variables = {
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": _REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": _HOST,
        "no_proxy": _HOST,
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def s3_bucket(monkeypatch):
    """Yield a new, empty `S3Bucket`. Subprocesses inherit the endpoint and the dummy credentials."""
    _isolate_environment(monkeypatch)
    endpoint_url, middleware = _start_server()
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint_url)

    import boto3
    import fsspec.config
    import s3fs

    for protocol in s3fs.S3FileSystem.protocol:
        monkeypatch.setitem(fsspec.config.conf, protocol, {})
    s3fs.S3FileSystem.clear_instance_cache()
    bucket = S3Bucket(f"test-{uuid.uuid4().hex}", boto3.client("s3", endpoint_url=endpoint_url))
    bucket.client.create_bucket(Bucket=bucket.name)
    middleware.buckets[bucket.name] = bucket
    yield bucket
    bucket.client.close()
    s3fs.S3FileSystem.clear_instance_cache()
