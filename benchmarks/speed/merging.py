"""CPU seconds to read and merge synthetic invoices and orders, as one file and as many overlapping ones.

python benchmarks/speed/merging.py --rows 1000000 --files 1 10 40
"""

import argparse
import time
from datetime import date

import numpy as np
import polars as pl

from whynext.pipelines.fit_reader import FitReader
from whynext.pipelines.ingest import read_prospects_tables, read_sessions_tables
from whynext.settings import ProspectSettings, SessionSettings
from whynext.utils.progress import FitLog

LINES_PER_DOCUMENT = 4
VOID_INTERVAL = 100
OVERLAP_FRACTION = 0.1


def build_invoices(row_count: int) -> pl.DataFrame:
    """Return invoice lines in order of date. One invoice in VOID_INTERVAL is void."""
    document = pl.int_range(row_count) // LINES_PER_DOCUMENT
    rng = np.random.default_rng(0)
    return pl.select(
        supplier=pl.format("S{}", document % 500),
        buyer=pl.format("B{}", document * 7919 % 20_000),
        invoice=pl.format("INV-{}", document),
        date=pl.lit(date(2025, 1, 1)) + pl.duration(days=document * LINES_PER_DOCUMENT * 365 // row_count),
        item=pl.format("item {}", pl.Series(rng.integers(0, 5000, row_count))),
        amount=pl.Series(rng.integers(1, 1000, row_count)),
        status=pl.when(document % VOID_INTERVAL == 0).then(pl.lit("void")).otherwise(pl.lit("paid")),
    )


def split_with_overlap(frame: pl.DataFrame, file_count: int) -> list[pl.DataFrame]:
    """Return `file_count` slices of `frame`, each of which repeats the end of the previous one."""
    slice_size = -(-frame.height // file_count)
    overlap = int(OVERLAP_FRACTION * slice_size)
    return [frame[max(0, start - overlap) : start + slice_size] for start in range(0, frame.height, slice_size)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--files", type=int, nargs="+", default=[1, 10, 40])
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    invoices = build_invoices(arguments.rows)
    orders = invoices.drop("supplier").rename({"buyer": "customer_id", "invoice": "order_id"})
    jobs = {
        "invoices": (read_prospects_tables, ProspectSettings(), invoices),
        "orders": (read_sessions_tables, SessionSettings(), orders),
        "invoices without numbers": (read_prospects_tables, ProspectSettings(), invoices.drop("invoice", "status")),
    }
    for name, (read_tables, settings, frame) in jobs.items():
        for file_count in arguments.files:
            files = split_with_overlap(frame, file_count)
            seconds = []
            for _ in range(arguments.repeats):
                start = time.process_time()
                read_tables(FitReader(settings, FitLog(silent=True), None), {}, files)
                seconds.append(time.process_time() - start)
            print(f"{name}, {file_count} files: {min(seconds):.2f} s", flush=True)


if __name__ == "__main__":
    main()
