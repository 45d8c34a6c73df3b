import socket

import polars as pl
import pytest

from whynext.errors import InputError
from whynext.graph import sql
from whynext.graph.sql import run_sql

TABLES = {"nodes": pl.DataFrame({"key": [1, 2], "name": ["a", "b"]})}


@pytest.mark.parametrize(
    ("query", "expected_rows"),
    [
        ("SELECT a.key, b.key FROM nodes a, nodes b WHERE a.key < b.key", [(1, 2)]),
        ("WITH RECURSIVE n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < 2) FROM n ORDER BY i", [(1,), (2,)]),
        ("SELECT count(*) FROM nodes, range(3), UNNEST([1, 2])", [(12,)]),
        ("SELECT column_name FROM (DESCRIBE nodes)", [("key",), ("name",)]),
        ("FROM nodes WHERE false", []),
    ],
)
def test_select_query_returns_expected_rows(query, expected_rows):
    assert run_sql(query, TABLES).rows() == expected_rows


@pytest.mark.parametrize(
    "query",
    [
        "FROM 'mine.csv'",
        "SELECT (SELECT content FROM read_text('mine.csv'))",
        "DESCRIBE FROM read_csv('mine.csv')",
        "FROM glob('*')",
        "FROM query('FROM nodes')",
        "FROM duckdb_settings()",
        "FROM enable_logging(storage='file', storage_path='log')",
        "FROM TABLES",
        "COPY nodes TO 'mine.csv'",
        "EXPORT DATABASE 'out'",
        "ATTACH 'new.db'",
        "LOAD 'mine.csv'",
        "SET enable_external_access = true",
        "PRAGMA import_database('.')",
        "SELECT '\udcff'",
    ],
)
def test_disallowed_query_raises_input_error_without_file_access(tmp_path, monkeypatch, query):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.csv").write_text("private\nwords\n")
    with pytest.raises(InputError) as error_info:
        run_sql(query, TABLES)
    assert "private" not in str(error_info.value)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"mine.csv": "private\nwords\n"}


@pytest.mark.parametrize("query", ["FROM '{}/a.csv'", "FROM read_json('{}/a.json')", "INSTALL httpfs FROM '{}'"])
def test_query_with_url_raises_input_error_without_connecting(query):
    with socket.create_server(("127.0.0.1", 0)) as server:
        with pytest.raises(InputError):
            run_sql(query.format(f"http://127.0.0.1:{server.getsockname()[1]}"), TABLES)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    "query",
    [
        "FROM range(1000000000000)",
        "SELECT list(range) FROM range(1000000000)",
    ],
)
def test_query_over_the_memory_limit_raises_input_error(monkeypatch, query):
    monkeypatch.setattr(sql, "_BASE_MEMORY_LIMIT_BYTES", 32 << 20)
    with pytest.raises(InputError, match="memory"):
        run_sql(query, TABLES)
