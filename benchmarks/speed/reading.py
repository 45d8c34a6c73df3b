"""Times whynext's readers against plain Polars, on synthetic events and invoices in CSV and Parquet.

    python benchmarks/speed/reading.py [--rows 10000000] [--repeats 3] [--cpu-time]

There are two baselines. "Load" is the fastest way to a table with parsed timestamps. "Same result" continues, without
validation, to the frame that the reader returns: string ids, no returns, and events grouped by session.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl

from whynext.io.readers.events import read_events
from whynext.io.readers.invoices import read_invoices

_START_TIME = datetime(2024, 1, 1)
_TIME_FORMAT = "%Y-%m-%d %H:%M:%S"


def generate_events(row_count: int, rng: np.random.Generator) -> pl.DataFrame:
    """Return an event log in time order, with several hundred concurrent sessions."""
    session = np.arange(row_count) // 6 + rng.integers(0, 500, row_count)
    frame = pl.DataFrame({
        "session": session,
        "item": rng.zipf(1.2, row_count) % 100_000,
        "time": np.arange(row_count) * 3,
        "user": session * 7919 % (row_count // 20),
        "event": pl.Series(["view", "cart", "purchase"]).gather(rng.choice(3, row_count, p=[0.85, 0.1, 0.05])),
    })  # fmt: skip
    return frame.with_columns(
        session=pl.format("s{}", "session"),
        item=pl.format("P{}", "item"),
        time=_START_TIME + pl.duration(seconds="time"),
    )


def generate_invoices(row_count: int, rng: np.random.Generator) -> pl.DataFrame:
    """Return invoice lines over two years. 2% are returns, which have a negative amount."""
    frame = pl.DataFrame({
        "supplier": rng.zipf(1.2, row_count) % 20_000,
        "buyer": rng.integers(0, 200_000, row_count),
        "item": rng.zipf(1.2, row_count) % 50_000,
        "date": rng.integers(0, 730, row_count),
        "amount": rng.lognormal(5, 1, row_count).round(2) * rng.choice([1, -1], row_count, p=[0.98, 0.02]),
    })  # fmt: skip
    return frame.with_columns(
        supplier=pl.format("Supplier {} Ltd", "supplier"),
        item=pl.format("Steel bolt M{}", "item"),
        date=_START_TIME.date() + pl.duration(days="date"),
    )


def sort_events(frame: pl.DataFrame) -> pl.DataFrame:
    """Sort the events by the first row of their session, then by time."""
    frame = frame.with_row_index("first_row")
    frame = frame.with_columns(pl.col("first_row").min().over("session"), pl.col("user").cast(str))
    return frame.sort("first_row", "time", maintain_order=True).drop("first_row")


def drop_returns(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.filter(pl.col("amount") >= 0).cast({"buyer": pl.String})


def load_with_polars(path: Path, schema: pl.Schema) -> pl.DataFrame:
    if path.suffix == ".parquet":
        return pl.read_parquet(path)
    if "time" not in schema:
        return pl.read_csv(path, schema=schema)
    # This is several times faster than parsing the timestamps in `read_csv`.
    return pl.read_csv(path).with_columns(pl.col("time").str.to_datetime(_TIME_FORMAT, cache=False))


def benchmark_file(
    path: Path, schema: pl.Schema, read_file: Callable, postprocess: Callable, options: argparse.Namespace
) -> str:
    """Return the table row that compares `read_file` with Polars alone, and with Polars followed by `postprocess`."""
    clock = time.process_time if options.cpu_time else time.perf_counter

    def measure_seconds(function: Callable[[], object]) -> float:
        start = clock()
        function()
        return clock() - start

    def load_and_postprocess() -> pl.DataFrame:
        return postprocess(load_with_polars(path, schema))

    assert read_file(path).frame.equals(load_and_postprocess()), "whynext and Polars must return the same frame"
    functions = (lambda: load_with_polars(path, schema), load_and_postprocess, lambda: read_file(path))
    durations = [[measure_seconds(function) for function in functions] for _ in range(options.repeats)]
    load_seconds, same_result_seconds, whynext_seconds = np.min(durations, axis=0)
    return (
        f"| {path.name} | {whynext_seconds:.2f} | {load_seconds:.2f} | {whynext_seconds / load_seconds:.1f} "
        f"| {same_result_seconds:.2f} | {whynext_seconds / same_result_seconds:.1f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    options = parser.parse_args()
    print(f"{options.rows:,} rows, best of {options.repeats}, {'CPU' if options.cpu_time else 'wall'} seconds\n")
    print("| File | whynext | Polars, load | Ratio | Polars, same result | Ratio |\n|---|---|---|---|---|---|")
    datasets = {
        "events": (generate_events, read_events, sort_events),
        "invoices": (generate_invoices, read_invoices, drop_returns),
    }
    with tempfile.TemporaryDirectory() as data_directory:
        for name, (generate_frame, read_file, postprocess) in datasets.items():
            csv_path = Path(data_directory, f"{name}.csv")
            parquet_path = Path(data_directory, f"{name}.parquet")
            frame = generate_frame(options.rows, np.random.default_rng(0))
            frame.write_csv(csv_path, datetime_format=_TIME_FORMAT)
            frame.write_parquet(parquet_path)
            schema = frame.schema
            del frame
            for path in (csv_path, parquet_path):
                print(benchmark_file(path, schema, read_file, postprocess, options), flush=True)


if __name__ == "__main__":
    main()
