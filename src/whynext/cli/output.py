"""Writes command results: a formatted table to a terminal, CSV to a pipe, or a file for --out."""

import io
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from whynext.errors import InputError

if TYPE_CHECKING:
    import polars as pl

_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_MAX_TABLE_ROWS = 500


def sanitize_terminal_text(text: str) -> str:
    """Replace control and bidirectional override characters, so that input data cannot inject escape sequences."""
    return _CONTROL_CHARACTER_PATTERN.sub("\ufffd", text)


def configure_streams() -> None:
    """Make any text printable under any locale.

    Piped results are UTF-8, like the files that `--out` writes. A terminal and standard error keep the locale's
    encoding, and show a character that it lacks as a backslash escape.
    """
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # The process was started with this descriptor closed.
            setattr(sys, name, Path(os.devnull).open("w", encoding="utf-8"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        encoding = sys.stdout.encoding if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")


def flush_output() -> None:
    """Flush both streams now, because a failure at interpreter shutdown prints a traceback.

    Raises:
        SystemExit: With status 1 if a reader has closed its pipe, as `head` does.
    """
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except BrokenPipeError:
            _discard_output(stream)
            sys.exit(1)


def write_output(text: str) -> None:
    """Write `text` to standard output and flush it.

    Raises:
        BrokenPipeError: If the reader has closed the pipe. Typer then exits silently.
        InputError: If the write fails for another reason, such as a full disk.
    """
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        _discard_output(sys.stdout)
        raise InputError(f"Standard output cannot be written ({error}). Check its destination's free space.") from None


def _discard_output(stream: TextIO) -> None:
    """Point a failed stream at the null device, so that its buffered text cannot fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def is_terminal_output(output_path: str | Path | None) -> bool:
    """Whether results go to a terminal, and not to a file or a pipe."""
    return output_path is None and sys.stdout.isatty()


def output_table(table: pl.DataFrame | Iterable[pl.DataFrame], output_path: str | Path | None) -> None:
    """Write `table` to `output_path`, or else to standard output. Chunks are streamed, except to a terminal."""
    import polars as pl

    from whynext.io.remote import resolve_location
    from whynext.io.writers import to_csv_text, write_table
    from whynext.utils.progress import log

    chunks = [table] if isinstance(table, pl.DataFrame) else table
    row_count = 0

    def iterate_counted_chunks() -> Iterator[pl.DataFrame]:
        nonlocal row_count
        for chunk in chunks:
            row_count += len(chunk)
            yield chunk

    if output_path:
        write_table(iterate_counted_chunks(), output_path)
        log.info(f"Wrote {row_count:,} rows to {resolve_location(output_path)}.")
    elif not sys.stdout.isatty():
        for index, chunk in enumerate(chunks):
            write_output(to_csv_text(chunk, header=index == 0))
    else:
        full_table = pl.concat(chunks)
        if len(full_table) > _MAX_TABLE_ROWS:
            write_output(sanitize_terminal_text(to_csv_text(full_table)))
        else:
            show_table(full_table)


def show_table(table: pl.DataFrame) -> None:
    """Print `table` with aligned columns. Values are wrapped in `Text`, so that Rich does not parse them as markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    rich_table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name, dtype in table.schema.items():
        header = Text(sanitize_terminal_text(name))
        rich_table.add_column(header, justify="right" if dtype.is_numeric() else "left", overflow="fold")
    for row in table.iter_rows():
        rich_table.add_row(*(Text(_format_value(value)) for value in row))
    Console().print(rich_table)


def _format_value(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4f}"
    return sanitize_terminal_text(str(value))


def show_explanation(row: dict[str, Any]) -> None:
    """Print the rank, reason, score attribution and graph paths of one result row."""
    target_label = row["name"] if row["name"] == row["target"] else f"{row['name']} ({row['target']})"
    query_label = row.get("query_name", row["query"])
    rank_label = "not ranked" if row["rank"] is None else f"rank {row['rank']}"
    lines = [
        f"{target_label} for {query_label}: {rank_label}, score {row['score']:.4f}",
        row["reason"],
        "",
        *_format_attribution(row["parts"], row["base"]),
        "",
        *_format_paths(row["paths"]),
    ]
    write_output(sanitize_terminal_text("\n".join(lines)) + "\n")


def _format_attribution(contributions: list[dict[str, Any]], base_score: float) -> list[str]:
    """Return a heading and one line per nonzero contribution, in descending order, with `base_score` last."""
    lines = ["Parts of the score"]
    for contribution in sorted(contributions, key=lambda contribution: -contribution["value"]):
        if contribution["value"]:
            lines.append(f"  {contribution['value']:+8.4f}  {contribution['signal']}")
    if base_score:
        lines.append(f"  {base_score:+8.4f}  base: an average candidate's score")
    return lines


def _format_paths(paths: list[dict[str, Any]]) -> list[str]:
    """Return a heading and, for each path, one line for its first node and one per edge."""
    if not paths:
        return ["The graph holds no path that may be shown."]
    lines = ["Paths in the graph (with each link's strength)"]
    for path in paths:
        node_labels = [f"{node['type']} {node['name']}" for node in path["nodes"]]
        lines.append(f"  {node_labels[0]}")
        for relation, weight, node_label in zip(path["relations"], path["weights"], node_labels[1:], strict=True):
            lines.append(f"    -- {relation} ({weight:.2g}) -- {node_label}")
    return lines
