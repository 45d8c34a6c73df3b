"""Input files and model directories at fsspec URLs, with the in-memory file system as a bucket."""

import fsspec
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import whynext
from whynext import InputError
from whynext.data.samples import generate_invoices
from whynext.io.remote import RemotePath


@pytest.fixture
def bucket():
    file_system = fsspec.filesystem("memory")
    yield file_system
    file_system.store.clear()
    file_system.pseudo_dirs[:] = [""]


def test_fit_update_and_recommend_touch_no_local_file(bucket, run, tmp_path):
    invoices = generate_invoices()
    for name, chunk in {"a1": invoices[:200], "a2": invoices[200:400], "b": invoices[400:450]}.items():
        bucket.pipe(f"/in/{name}.csv", chunk.write_csv().encode())
    assert (
        "Read 400 rows" in run("fit", "prospects", "memory://in/a*.csv", "--model", "none", "--out", "memory://m").err
    )
    run("update", "memory://m", "memory://in/b.csv")
    run("recommend", "memory://m", "--all", "--out", "memory://out/lists.parquet")
    model = whynext.load("memory://m")
    assert len(model.artifact.load_training_tables()["lines"]) == 450
    assert_frame_equal(pl.read_parquet(bucket.cat("/out/lists.parquet")), model.recommend_all())
    assert RemotePath("memory://m/whynext-versions").list_names() == {"1", "2"}
    run("forget", "memory://m", "--firm", invoices["buyer"][0])
    assert RemotePath("memory://m/whynext-versions").list_names() == {"3"}
    assert not list(tmp_path.iterdir())


def test_non_model_prefix_and_missing_url_raise_input_error(bucket, fitted):
    bucket.pipe("/mine/notes.txt", b"keep")
    with pytest.raises(InputError, match="not a whynext model"):
        fitted("bpr").save("memory://mine")
    for url, message in {"memory://nothing": "does not exist", "no-such-storage://model": "cannot be reached"}.items():
        with pytest.raises(InputError, match=message):
            whynext.load(url)


def test_missing_bucket_is_rejected_before_the_input_is_read(s3_bucket, run, fitted):
    missing_url = f"{s3_bucket.url}-typo"
    bucket_names = s3_bucket.list_bucket_names()
    result = run("fit", "prospects", "absent.csv", "--out", f"{missing_url}/model", status=2)
    assert "Bucket" in result.err
    with pytest.raises(InputError, match=r"Bucket .* does not exist"):
        fitted("bpr").save(f"{missing_url}/model")
    assert s3_bucket.list_bucket_names() == bucket_names


def test_model_is_saved_under_an_empty_directory_marker(s3_bucket, fitted):
    s3_bucket.put_object("model/")
    model = fitted("bpr")
    model.save(f"{s3_bucket.url}/model")
    assert_frame_equal(whynext.load(f"{s3_bucket.url}/model/").recommend_all(), model.recommend_all())
