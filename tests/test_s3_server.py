"""The test server's denials have the form that S3 gives them."""

import pytest
from botocore.exceptions import ClientError


def test_denied_deletes_return_403_or_per_key_errors(s3_bucket):
    s3_bucket.put_object("a&b.csv", b"1")
    s3_bucket.deny_deletes()
    with pytest.raises(ClientError) as raised:
        s3_bucket.client.delete_object(Bucket=s3_bucket.name, Key="a&b.csv")
    assert raised.value.response["ResponseMetadata"]["HTTPStatusCode"] == 403
    response = s3_bucket.client.delete_objects(Bucket=s3_bucket.name, Delete={"Objects": [{"Key": "a&b.csv"}]})
    assert [(error["Key"], error["Code"]) for error in response["Errors"]] == [("a&b.csv", "AccessDenied")]
    assert s3_bucket.read_object("a&b.csv") == b"1"

    s3_bucket.allow_deletes()
    s3_bucket.client.delete_object(Bucket=s3_bucket.name, Key="a&b.csv")
    assert s3_bucket.list_keys() == []
