"""Compares the time and test NDCG of an update with the last 5% of the rows and of a full fit on all rows.

Language model calls are cached, so run it twice: the second run times both without those calls.
"""

from functools import partial

import polars as pl
from datasets import Task, build_parser, load_task
from timing import time_call

import whynext
from whynext.utils.progress import suppress_logging

INITIAL_FIT_PERCENT = 95


def compute_test_ndcg(model: whynext.Recommender, task: Task) -> float:
    return model.evaluate(task.test_pairs, quick=True).filter(k=task.k, method="whynext")["ndcg"][0]


def compare_update_with_full_fit(name: str, task: Task) -> None:
    rows, *side_tables = task.fit.args
    if not isinstance(rows, pl.DataFrame):
        rows = pl.read_parquet(rows).sort("date", maintain_order=True)
    split_index = len(rows) * INITIAL_FIT_PERCENT // 100
    fit_initial_rows = partial(task.fit.func, rows[:split_index], *side_tables, **task.fit.keywords)
    with suppress_logging():
        full_model, full_seconds = time_call(task.fit)
        initial_model, initial_seconds = time_call(fit_initial_rows)
        updated_model, update_seconds = time_call(partial(initial_model.update, rows[split_index:]))
        updated_ndcg = compute_test_ndcg(updated_model, task)
        full_ndcg = compute_test_ndcg(full_model, task)
    print(
        f"{name}: {update_seconds:.1f} s against {full_seconds:.1f} s, "
        f"and {initial_seconds:.1f} s for the fit before; "
        f"NDCG@{task.k} {updated_ndcg:.4f} against {full_ndcg:.4f}",
        flush=True,
    )


def main() -> None:
    options = build_parser(__doc__, ["iowa", "online-retail"]).parse_args()
    for name in options.names:
        compare_update_with_full_fit(name, load_task(options.data, name))


if __name__ == "__main__":
    main()
