"""A model directory on an S3 server."""

import pytest

import whynext
from whynext import InputError
from whynext.data.samples import generate_invoices
from whynext.io.remote import RemotePath
from whynext.persistence import remote

COMPANY_ID = "Alder Dairy"


@pytest.fixture
def model_url(s3_bucket, fitted):
    fitted("prospects none").save(f"{s3_bucket.url}/model")
    return f"{s3_bucket.url}/model"


def list_version_numbers(keys):
    return {key.split("/")[2] for key in keys if "whynext-versions" in key}


def test_forget_fails_while_deletes_are_denied(run, s3_bucket, model_url):
    s3_bucket.deny_deletes()
    assert "forgotten rows remain" in run("forget", model_url, "--firm", COMPANY_ID, status=2).err
    assert "forgotten rows remain" in run("forget", model_url, "--firm", COMPANY_ID, status=2).err
    s3_bucket.allow_deletes()
    run("forget", model_url, "--firm", COMPANY_ID)
    assert list_version_numbers(s3_bucket.list_keys()) == {"3", "4"}


def test_ordinary_save_succeeds_while_deletes_are_denied(s3_bucket, model_url, fitted):
    s3_bucket.deny_deletes()
    for name in ("prospects none", "bpr"):
        fitted(name).save(model_url)
    assert whynext.load(model_url).settings.model == "bpr"


def test_forget_erases_noncurrent_object_versions(s3_bucket, fitted):
    s3_bucket.enable_versioning()
    url = f"{s3_bucket.url}/model"
    for _ in range(3):
        fitted("prospects none").save(url)
    whynext.load(url).forget(firm=COMPANY_ID).save(url)
    assert list_version_numbers(s3_bucket.list_version_keys()) == {"4"}


@pytest.mark.parametrize(
    "key", ["whynext.json", "whynext-versions/2/manifest.json", "whynext-versions/2/nodes.parquet"]
)
def test_new_fit_replaces_a_corrupt_model_and_keeps_its_decisions(s3_bucket, model_url, key):
    whynext.load(model_url).forget(firm=COMPANY_ID).save(model_url)
    s3_bucket.put_object(f"model/{key}", b"x")
    with pytest.raises(InputError, match="is damaged"):
        whynext.load(model_url)
    whynext.fit_prospects(generate_invoices()[:200], model="none", earlier=model_url).save(model_url)
    assert COMPANY_ID in generate_invoices()[:200]["supplier"]
    assert COMPANY_ID not in whynext.load(model_url).graph.nodes["id"]


def test_concurrent_writer_that_finishes_last_is_rejected(s3_bucket, model_url, fitted, monkeypatch):
    upload = RemotePath.upload

    def save_other_model_first(remote_path, file):
        monkeypatch.setattr(RemotePath, "upload", upload)
        fitted("bpr").save(model_url)
        upload(remote_path, file)

    monkeypatch.setattr(RemotePath, "upload", save_other_model_first)
    with pytest.raises(InputError, match="Another program is writing"):
        fitted("kgat").save(model_url)
    assert whynext.load(model_url).settings.model == "bpr"
    assert list_version_numbers(s3_bucket.list_keys()) == {"1", "3"}


def test_reserved_version_number_is_never_overwritten(s3_bucket, model_url, fitted):
    with pytest.raises(InputError, match="Another program is writing"):
        remote.commit_version(RemotePath(model_url), 1, fitted("bpr").artifact, lambda: True)
    assert whynext.load(model_url).settings.model == "none"
