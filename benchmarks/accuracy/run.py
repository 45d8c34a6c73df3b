"""Measures test accuracy over several seeds, compared with popularity and the best single-feature baseline."""

from functools import partial

import polars as pl
from datasets import Task, build_parser, format_metric, load_task
from timing import time_call

from whynext.utils.progress import suppress_logging


def evaluate_seeds(task: Task, seed_count: int, settings: dict) -> pl.DataFrame:
    """Return the metrics at `task.k` of each method and seed, with the fit time in `seconds`."""
    tables = []
    for seed in range(seed_count):
        with suppress_logging():
            model, fit_seconds = time_call(partial(task.fit, seed=seed, **settings))
            metrics = model.evaluate(task.test_pairs, quick=True)
        tables.append(metrics.filter(k=task.k).with_columns(seconds=fit_seconds))
    return pl.concat(tables)


def main() -> None:
    parser = build_parser(__doc__, ["beauty", "iowa", "korea", "ml-100k"])
    parser.add_argument("--model")
    parser.add_argument("--item-graph")
    parser.add_argument("--no-ranker", action="store_true")
    options = parser.parse_args()
    settings = {"model": options.model, "ranker": not options.no_ranker}
    if options.item_graph:
        settings["item_graph"] = options.item_graph

    for name in options.names:
        task = load_task(options.data, name)
        metrics = evaluate_seeds(task, options.seeds, settings)
        for (method,), rows in metrics.group_by("method", maintain_order=True):
            summaries = [format_metric(metric, task.k, rows[metric]) for metric in ("recall", "ndcg")]
            fit_time = f"fit {rows['seconds'].mean():.0f} s" if method == "whynext" else ""
            print(name, method, *summaries, fit_time, sep="  ", flush=True)


if __name__ == "__main__":
    main()
