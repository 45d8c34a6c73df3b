import logging
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from whynext.utils import threads
from whynext.utils.progress import create_progress_bar, log, suppress_logging


@pytest.fixture
def root_handlers(monkeypatch):
    """Set the root logger's handlers. pytest adds its own to them after the fixtures have run."""
    return lambda *handlers: monkeypatch.setattr(logging.root, "handlers", list(handlers))


def test_records_propagate_to_the_application(caplog):
    log.info("Read 3 rows.")
    assert caplog.record_tuples == [("whynext", logging.INFO, "Read 3 rows.")]


def test_record_is_printed_without_logging_configuration(root_handlers, capsys):
    root_handlers()
    log.info("Read 3 rows.")
    log.warning("Using the CPU.")
    assert capsys.readouterr().err == "Read 3 rows.\nUsing the CPU.\n"


@pytest.mark.parametrize("stream_name", ["stdout", "stderr"])
def test_record_is_printed_once_after_basic_config(root_handlers, capsys, stream_name):
    root_handlers()
    logging.basicConfig(stream=getattr(sys, stream_name), format="application: %(message)s")
    log.info("Read 3 rows.")
    assert "".join(capsys.readouterr()) == "application: Read 3 rows.\n"


def test_record_is_printed_once_with_a_handler_on_the_whynext_logger(monkeypatch, capsys):
    monkeypatch.setattr(log, "handlers", [*log.handlers, logging.StreamHandler()])
    log.info("Read 3 rows.")
    assert capsys.readouterr().err == "Read 3 rows.\n"


def test_log_file_does_not_hide_progress_from_the_console(root_handlers, capsys, tmp_path):
    handler = logging.FileHandler(tmp_path / "application.log")
    root_handlers(handler)
    log.info("Read 3 rows.")
    handler.close()
    assert (tmp_path / "application.log").read_text() == capsys.readouterr().err == "Read 3 rows.\n"


def test_warning_level_silences_records_and_bars(caplog, capsys):
    with caplog.at_level(logging.WARNING, "whynext"):
        log.info("Read 3 rows.")
        assert create_progress_bar("Reading", 3, "rows").disable
    assert capsys.readouterr().err == ""


def test_suppress_logging_applies_to_its_own_workers_and_no_other_thread(caplog, monkeypatch):
    monkeypatch.setattr(threads, "get_core_count", lambda: 2)
    with suppress_logging(), ThreadPoolExecutor(1) as other_thread:
        list(threads.map_in_threads(log.info, ["first task", "second task"]))
        other_thread.submit(log.info, "other thread").result()
        log.warning("warning")
        assert create_progress_bar("Reading", 3, "rows").disable
        assert log.level == logging.INFO
    assert caplog.messages == ["other thread", "warning"]
