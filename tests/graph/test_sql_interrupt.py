import signal
import subprocess
import sys
import threading
import time

import polars as pl
import pytest

from whynext.graph.sql import run_sql

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Sends POSIX signals.")

TIMEOUT_SECONDS = 60
SIGNAL_DELAY_SECONDS = 0.3
ENDLESS_QUERIES = [
    "SELECT sum(hash(a.key, b.key, c.key)) FROM nodes a, nodes b, nodes c",
    "WITH RECURSIVE t(n) AS (SELECT 1::BIGINT UNION SELECT n + 1 FROM t) SELECT max(n) FROM t",
    "SELECT n FROM range(1e15::BIGINT) t(n) WHERE n < 300000 OR hash(n) = 1",
]
# Runs the command, and reports on standard output when the query's thread exists.
COMMAND_SCRIPT = """
import signal, threading, time
from whynext.cli.main import main

def report_query_start():
    while not any(thread.name == "whynext-sql" for thread in threading.enumerate()):
        time.sleep(0.01)
    print("started", flush=True)

signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=report_query_start, daemon=True).start()
main()
"""


def get_query_threads():
    return [thread for thread in threading.enumerate() if thread.name == "whynext-sql"]


@pytest.fixture
def interrupt_next_query():
    def send_signal():
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not get_query_threads() and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(SIGNAL_DELAY_SECONDS)
        signal.raise_signal(signal.SIGINT)

    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=send_signal, daemon=True).start()
    yield
    signal.signal(signal.SIGINT, original_handler)


@pytest.mark.parametrize("query", ENDLESS_QUERIES)
def test_ctrl_c_raises_keyboard_interrupt_and_cancels_the_query(interrupt_next_query, query):
    tables = {"nodes": pl.DataFrame({"key": range(100_000)})}
    with pytest.raises(KeyboardInterrupt):
        run_sql(query, tables)
    for thread in get_query_threads():
        thread.join(TIMEOUT_SECONDS)
    assert not get_query_threads()
    assert run_sql("SELECT count(*) FROM nodes", tables).item() == 100_000


def test_ctrl_c_ends_the_command_even_within_one_function_call(fitted, tmp_path):
    fitted("prospects").save(tmp_path / "model")
    query = "SELECT levenshtein(repeat('a', 2000000), repeat('b', 2000000))"
    command = [sys.executable, "-c", COMMAND_SCRIPT, "graph", "sql", tmp_path / "model", query]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "started\n"
            time.sleep(SIGNAL_DELAY_SECONDS)
            process.send_signal(signal.SIGINT)
            _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        finally:
            process.kill()
    assert process.returncode == 130
    assert stderr.strip() == ""
