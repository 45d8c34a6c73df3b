"""Output under a locale that is not UTF-8, and into closed pipes."""

import io
import os
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest

import whynext
from whynext.cli.main import main

BUYER = "서울상사 Café"
INVOICES = pl.DataFrame({"supplier": ["A", "B", "B"], "buyer": ["X", "X", BUYER], "품목명": ["차", "차", "빵"]})


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("streams")
    INVOICES.write_csv(path / "invoices.csv")
    whynext.fit_prospects(INVOICES, model="none").save(path / "m")
    return path


def run_process(directory, *arguments, **streams):
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONUNBUFFERED": ""}
    command = [sys.executable, "-m", "whynext", *arguments]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run(command, cwd=directory, env=environment, check=False, **streams)


@pytest.mark.parametrize("encoding", ["ascii", "cp1252", "cp949"])
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["recommend", "m", "--all"], BUYER),
        (["explain", "m", "--for", "A", "--target", BUYER], BUYER),
        (["inspect", "invoices.csv"], "품목명"),
        (["recommend", "--help"], "--exclude"),
    ],
)
def test_piped_output_is_utf8(directory, monkeypatch, encoding, arguments, expected):
    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding))
    with pytest.raises(SystemExit, match="0"):
        main(arguments)
    assert expected in sys.stdout.buffer.getvalue().decode("utf-8")


def test_terminal_output_escapes_unencodable_characters(directory, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "latin-1"))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "300")
    with pytest.raises(SystemExit, match="0"):
        main(["recommend", str(directory / "m"), "--for", "A"])
    assert r"\uc0ac Café" in sys.stdout.buffer.getvalue().decode("latin-1")


def test_results_and_errors_are_printed_under_the_c_locale(directory):
    result = run_process(directory, "recommend", "m", "--for", "A")
    assert (result.returncode, result.stderr) == (0, b"")
    assert BUYER in result.stdout.decode("utf-8")
    result = run_process(directory, "recommend", "m", "--for", "없음")
    assert result.returncode == 2
    assert b"There is no supplier" in result.stderr


@pytest.mark.parametrize("arguments", [["--help"], ["recommend", "m", "--all"]])
def test_broken_pipe_exits_with_status_1_and_no_error_message(directory, arguments):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    result = run_process(directory, *arguments, stdout=write_descriptor)
    os.close(write_descriptor)
    assert result.returncode == 1
    assert b"Error" not in result.stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="/dev/full does not exist.")
def test_full_disk_exits_with_status_2_and_an_error_message(directory):
    with Path("/dev/full").open("w") as full_device:
        result = run_process(directory, "recommend", "m", "--all", stdout=full_device)
    assert result.returncode == 2
    assert b"Standard output cannot be written" in result.stderr
    assert b"Traceback" not in result.stderr
