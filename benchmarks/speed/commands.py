"""Times operations on a fitted model, in Python and through the command line, which adds startup and loading."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from common import measure_seconds

import whynext
from whynext.utils.progress import suppress_logging

SQL_QUERY = "SELECT relation, count(*) FROM edges GROUP BY ALL"
COLUMN_WIDTH = 9


class Operation(NamedTuple):
    """One row of the table. `function` or `cli_arguments` is None if the operation lacks that form."""

    name: str
    function: Callable[[], object] | None
    cli_arguments: list[object] | None
    repeat_count: int = 1


def run_cli(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "whynext", *map(str, arguments)], check=True, capture_output=True)


def list_operations(model_directory: Path, test_path: Path, output_path: Path) -> list[Operation]:
    model = whynext.load(model_directory)
    query_id = model.graph.vocabularies[model.query_type].ids[0]
    return [
        Operation("--help", None, ["--help"], repeat_count=5),
        Operation("load", partial(whynext.load, model_directory), None, repeat_count=3),
        Operation(
            "recommend --for",
            partial(model.recommend, query_id),
            ["recommend", model_directory, "--for", query_id],
            repeat_count=5,
        ),
        Operation(
            "recommend --all --no-reasons",
            partial(model.recommend_all, reasons=False),
            ["recommend", model_directory, "--all", "--no-reasons", "--out", output_path],
        ),
        Operation(
            "recommend --all", model.recommend_all, ["recommend", model_directory, "--all", "--out", output_path]
        ),
        Operation(
            "evaluate --quick",
            partial(model.evaluate, test_path, quick=True),
            ["evaluate", model_directory, test_path, "--quick"],
        ),
        Operation("graph sql", partial(model.graph.sql, SQL_QUERY), ["graph", "sql", model_directory, SQL_QUERY]),
        Operation(
            "graph export",
            partial(model.graph.export, output_path),
            ["graph", "export", model_directory, "--out", output_path],
        ),
    ]


def measure_and_format(function: Callable[[], object] | None, repeat_count: int) -> str:
    """Return a table cell with the median seconds of `function`, or a blank cell if it is None."""
    if function is None:
        return " " * COLUMN_WIDTH
    return f"{measure_seconds(function, repeat_count):{COLUMN_WIDTH}.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, metavar="DIR")
    parser.add_argument("test", type=Path, metavar="TEST", help="a file with the columns query and target")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory, suppress_logging():
        operations = list_operations(options.model, options.test, Path(temporary_directory, "out.parquet"))
        print(f"{'Seconds':<30}{'Python':>10}{'Command':>10}")
        for operation in operations:
            command = partial(run_cli, *operation.cli_arguments) if operation.cli_arguments else None
            python_cell = measure_and_format(operation.function, operation.repeat_count)
            command_cell = measure_and_format(command, operation.repeat_count)
            print(f"{operation.name:<30}", python_cell, command_cell, flush=True)


if __name__ == "__main__":
    main()
