"""Atomic saves, versions and corruption detection in a model directory on a disk."""

import json
import shutil

import numpy as np
import pytest
from model_files import read_all_text
from polars.testing import assert_frame_equal

import whynext
from whynext import InputError
from whynext.persistence import local, version_files


def test_failed_save_leaves_the_previous_model_intact(fitted, tmp_path, monkeypatch):
    fitted("kgat").save(tmp_path / "model")
    original_files = sorted((tmp_path / "model").rglob("*"))

    def raise_disk_full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(local.os, "fsync", raise_disk_full)
    with pytest.raises(InputError, match="No space left"):
        fitted("bpr").save(tmp_path / "model")
    assert sorted((tmp_path / "model").rglob("*")) == original_files
    assert_frame_equal(whynext.load(tmp_path / "model").recommend_all(), fitted("kgat").recommend_all())


def test_save_moves_the_pointer_and_keeps_one_previous_version(fitted, tmp_path):
    for name in ("kgat", "bpr", "kgat", "gru"):
        fitted(name).save(tmp_path / "model")
    assert whynext.load(tmp_path / "model").query_type == "session"
    assert sorted(path.name for path in (tmp_path / "model" / "whynext-versions").iterdir()) == ["3", "4"]


@pytest.mark.parametrize("relative_path", ["mine", "mine/notes.txt", "mine/notes.txt/model"])
def test_other_files_are_never_overwritten(fitted, tmp_path, relative_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").write_text("keep")
    with pytest.raises(InputError, match="--out"):
        fitted("bpr").save(tmp_path / relative_path)
    assert [(file.name, file.read_text()) for file in (tmp_path / "mine").iterdir()] == [("notes.txt", "keep")]


@pytest.mark.parametrize("name", ["bpr", "rigrec"])
def test_each_corrupt_or_missing_file_raises_input_error(fitted, tmp_path, name):
    fitted(name).save(tmp_path / "model")
    for file in [tmp_path / "model" / "whynext.json", *(tmp_path / "model").glob("*/*/*.*")]:
        original = file.read_bytes()
        for corrupt_data in (original[: len(original) // 2], b"", b"{}", None):
            if corrupt_data is None:
                file.unlink()
            else:
                file.write_bytes(corrupt_data)
            with pytest.raises(InputError, match=r"is damaged|not a whynext model"):
                whynext.load(tmp_path / "model")
        file.write_bytes(original)


def test_model_recommends_without_its_training_rows(fitted, tmp_path):
    fitted("prospects").save(tmp_path / "model")
    shutil.rmtree(next(tmp_path.rglob("rows")))
    model = whynext.load(tmp_path / "model")
    assert model.recommend("Alder Dairy").equals(fitted("prospects").recommend("Alder Dairy"))
    with pytest.raises(InputError, match="needs the training rows"):
        model.evaluate()


def test_newer_format_error_suggests_an_upgrade(fitted, tmp_path):
    fitted("bpr").save(tmp_path / "model")
    manifest = next(tmp_path.rglob("manifest.json"))
    manifest.write_text(json.dumps({"format": version_files.FORMAT + 1}))
    with pytest.raises(InputError, match="Upgrade"):
        whynext.load(tmp_path / "model")


@pytest.mark.parametrize("max_loaded_edge_bytes", [0, version_files.MAX_LOADED_EDGE_BYTES])
def test_repeated_saves_to_the_source_directory_keep_rows_and_edges(
    fitted, tmp_path, monkeypatch, max_loaded_edge_bytes
):
    monkeypatch.setattr(version_files, "MAX_LOADED_EDGE_BYTES", max_loaded_edge_bytes)
    original = fitted("bpr")
    original.save(tmp_path / "model")
    model = whynext.load(tmp_path / "model")
    for _ in range(4):
        model.save(tmp_path / "model")
    for actual in (model, whynext.load(tmp_path / "model")):
        assert_frame_equal(
            actual.artifact.load_training_tables()["lines"], original.artifact.load_training_tables()["lines"]
        )
        assert actual.graph.sql("SELECT count(*) FROM edges").item() == len(original.graph.edges)


@pytest.mark.parametrize("step", ["read_manifest", "read_version"])
def test_reader_gets_the_new_version_if_forget_deletes_the_one_it_reads(fitted, tmp_path, monkeypatch, step):
    fitted("prospects none").save(tmp_path / "model")
    without_company = whynext.load(tmp_path / "model").forget(firm="Alder Dairy")
    original_step = getattr(version_files, step)

    def save_before_step(*arguments):
        monkeypatch.setattr(version_files, step, original_step)
        without_company.save(tmp_path / "model")
        return original_step(*arguments)

    monkeypatch.setattr(version_files, step, save_before_step)
    assert "Alder Dairy" not in whynext.load(tmp_path / "model").graph.nodes["id"]


def test_rows_of_a_deleted_version_are_reported_as_a_changed_model(fitted, tmp_path):
    fitted("prospects none").save(tmp_path / "model")
    stale = whynext.load(tmp_path / "model")
    whynext.load(tmp_path / "model").forget(firm="Alder Dairy").save(tmp_path / "model")
    with pytest.raises(InputError, match="has changed since it was loaded"):
        stale.evaluate()


def test_forget_fails_until_the_previous_version_is_deleted(run, fitted, tmp_path, monkeypatch):
    def deny_deletion(path, **_):
        raise PermissionError(f"Permission denied: {path}")

    fitted("prospects none").save("model")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", deny_deletion)
        assert "forgotten rows remain" in run("forget", "model", "--firm", "Alder Dairy", status=2).err
    run("forget", "model", "--firm", "Alder Dairy")
    assert "Alder Dairy" not in read_all_text(tmp_path / "model")


def test_flipped_bit_in_any_file_is_detected(fitted, tmp_path):
    fitted("prospects none").forget(firm="Alder Dairy").save(tmp_path / "model")
    rng = np.random.default_rng(0)
    for file in (tmp_path / "model" / "whynext-versions").rglob("*.*"):
        original = file.read_bytes()
        digit_indices = [index for index, byte in enumerate(original[:10_000]) if chr(byte) in "2345"]
        for index in rng.choice(digit_indices, 3):
            flipped = bytearray(original)
            flipped[index] ^= 1
            if file.name == version_files.MANIFEST_FILE and json.loads(flipped) == json.loads(original):
                continue  # A change in the 17th digit of a float can parse to the same value.
            file.write_bytes(flipped)
            with pytest.raises(InputError, match=r"is damaged|Upgrade"):
                whynext.load(tmp_path / "model").artifact.load_training_tables()
        file.write_bytes(original)
