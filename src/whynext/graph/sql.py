"""Runs a user's SQL query in a sandboxed DuckDB connection that can read only the provided tables."""

import json
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl
import pyarrow as pa

from whynext.errors import InputError
from whynext.io.header import deduplicate_headers

if TYPE_CHECKING:
    import duckdb

# The order matters: once external access is off and the configuration is locked, the earlier statements are rejected.
_SANDBOX_STATEMENTS = """
SET memory_limit = '{memory_limit_bytes}B';
SET temp_directory = '';
SET autoinstall_known_extensions = false;
SET autoload_known_extensions = false;
SET python_enable_replacements = false;
SET enable_progress_bar = false;
SET enable_external_access = false;
SET lock_configuration = true;
"""
# An allowlist, because other table functions read files or control the engine, and each DuckDB release adds more.
_ALLOWED_TABLE_FUNCTIONS = ("unnest", "range", "generate_series", "json_each", "json_tree")
_BASE_MEMORY_LIMIT_BYTES = 1 << 30
_TABLE_SIZE_MULTIPLIER = 8
_PARQUET_TABLE_SIZE_BYTES = 256 << 20
_ROWS_PER_BATCH = 2048
_POLL_INTERVAL_SECONDS = 0.05
_CANCEL_TIMEOUT_SECONDS = 1.0


def run_sql(query: str, tables: Mapping[str, pl.DataFrame | Path]) -> pl.DataFrame:
    """Run the SELECT statement `query` on `tables`, each a data frame or the path of a Parquet file.

    The execution and the result may each use 1 GB plus eight times the in-memory size of `tables`. A Parquet file is
    scanned, and counts as 256 MB. Ctrl+C cancels the query and raises `KeyboardInterrupt`.
    """
    import duckdb

    parquet_paths = [str(table) for table in tables.values() if isinstance(table, Path)]
    table_descriptions = " and ".join(f"{name}({', '.join(_get_schema(table))})" for name, table in tables.items())
    total_size_bytes = sum(_estimate_size_bytes(table) for table in tables.values())
    memory_limit_bytes = _BASE_MEMORY_LIMIT_BYTES + _TABLE_SIZE_MULTIPLIER * total_size_bytes

    def execute_query(connection: duckdb.DuckDBPyConnection) -> pl.DataFrame:
        if parquet_paths:
            connection.execute("SET allowed_paths = ?", [parquet_paths])
        connection.execute(_SANDBOX_STATEMENTS.format(memory_limit_bytes=memory_limit_bytes))
        if not _is_read_only_query(query, connection):
            raise InputError(
                f"Give one SELECT query, with no table function but {', '.join(_ALLOWED_TABLE_FUNCTIONS)}. "
                f"The graph is read-only, and its tables are {table_descriptions}."
            )
        for name, table in tables.items():
            source = connection.read_parquet(str(table)) if isinstance(table, Path) else table.to_arrow()
            connection.register(name, source)
        return _fetch_result(connection.sql(query), memory_limit_bytes)

    try:
        query.encode()  # Raises UnicodeError if a shell passed bytes that are not valid UTF-8.
        return _run_interruptibly(execute_query)
    except duckdb.OutOfMemoryException, MemoryError:
        raise _create_memory_error(memory_limit_bytes) from None
    except (
        duckdb.Error,
        pa.ArrowException,
        OSError,
        UnicodeError,
        RecursionError,
        pl.exceptions.PolarsError,
        pl.exceptions.PanicException,
    ) as error:
        if "Out of Memory" in str(error):  # Arrow forwards only the message of DuckDB's exception.
            raise _create_memory_error(memory_limit_bytes) from None
        raise InputError(f"The query failed: {error}\nThe tables are {table_descriptions}.") from error


def _get_schema(table: pl.DataFrame | Path) -> pl.Schema:
    return pl.scan_parquet(table, glob=False).collect_schema() if isinstance(table, Path) else table.schema


def _estimate_size_bytes(table: pl.DataFrame | Path) -> int:
    return _PARQUET_TABLE_SIZE_BYTES if isinstance(table, Path) else int(table.estimated_size())


def _run_interruptibly(execute_query: Callable[[duckdb.DuckDBPyConnection], pl.DataFrame]) -> pl.DataFrame:
    """Run `execute_query` on a new connection in a thread, since Python handles no signal while DuckDB computes."""
    import duckdb

    connection = duckdb.connect()
    result: Future[pl.DataFrame] = Future()

    def run_query() -> None:
        try:
            with connection:
                result.set_result(execute_query(connection))
        except BaseException as error:
            result.set_exception(error)

    def cancel_query() -> None:
        while query_thread.is_alive():  # Each new statement clears an earlier interrupt.
            with suppress(duckdb.Error):  # The connection may have just closed.
                connection.interrupt()
            query_thread.join(_POLL_INTERVAL_SECONDS)

    # Daemon threads, because DuckDB cannot stop within one function call, such as `levenshtein` on huge strings.
    query_thread = threading.Thread(target=run_query, name="whynext-sql", daemon=True)
    try:
        query_thread.start()
        while query_thread.is_alive():  # A signal that another thread receives does not end an untimed wait.
            query_thread.join(_POLL_INTERVAL_SECONDS)
    except BaseException:
        cancel_thread = threading.Thread(target=cancel_query, name="whynext-sql-cancel", daemon=True)
        cancel_thread.start()
        cancel_thread.join(_CANCEL_TIMEOUT_SECONDS)
        raise
    return result.result()


def _is_read_only_query(query: str, connection: duckdb.DuckDBPyConnection) -> bool:
    """Return whether `query` is one SELECT statement whose table functions are all in the allowlist."""
    import duckdb

    statement_types = [statement.type for statement in connection.extract_statements(query)]
    if statement_types != [duckdb.StatementType.SELECT]:
        return False
    ((syntax_tree_json,),) = connection.execute("SELECT json_serialize_sql(?)", [query]).fetchall()
    syntax_tree = json.loads(syntax_tree_json)
    if syntax_tree["error"]:
        return False
    return all(name.lower() in _ALLOWED_TABLE_FUNCTIONS for name in _iterate_table_functions(syntax_tree))


def _iterate_table_functions(node: object) -> Iterator[str]:
    """Yield the name of each table function in the JSON syntax tree under `node`."""
    if isinstance(node, dict):
        if node.get("type") == "TABLE_FUNCTION":
            yield node["function"].get("function_name", "")
        for child in node.values():
            yield from _iterate_table_functions(child)
    elif isinstance(node, list):
        for child in node:
            yield from _iterate_table_functions(child)


def _fetch_result(relation: duckdb.DuckDBPyRelation, memory_limit_bytes: int) -> pl.DataFrame:
    """Fetch in batches to enforce `memory_limit_bytes`, because DuckDB's own limit does not cover the result."""
    reader = relation.to_arrow_reader(_ROWS_PER_BATCH)
    batches = []
    size_bytes = 0
    for batch in reader:
        batches.append(batch)
        size_bytes += batch.nbytes
        if size_bytes > memory_limit_bytes:
            raise _create_memory_error(memory_limit_bytes)
    column_names = deduplicate_headers(reader.schema.names)
    return pl.DataFrame(pa.Table.from_batches(batches, reader.schema).rename_columns(column_names))


def _create_memory_error(memory_limit_bytes: int) -> InputError:
    limit_gb = memory_limit_bytes / 2**30
    return InputError(
        f"The query needs more than the {limit_gb:.1f} GB of memory that it may use, or than is free. "
        "Narrow it with WHERE or LIMIT, and check that each join has a condition."
    )
