"""Runs the same workloads on the CPU and on a GPU, and compares their speed and results."""

import argparse
import os
import tempfile
from collections.abc import Callable
from functools import partial

import numpy as np
import polars as pl
from datasets import build_parser, format_metric, load_task
from timing import time_call

from whynext.llm.cache import CallCache
from whynext.llm.embedder import ENGLISH_EMBEDDER, SentenceEmbedder
from whynext.llm.factory import create_t5_scorer
from whynext.settings import SessionSettings
from whynext.utils.progress import suppress_logging

WARMUP_TEXT_COUNT = 100
TITLES_PER_STATEMENT = 10
MAX_TITLE_LENGTH = 60
SESSION_DATASETS = ("beauty", "online-retail")


def compare_inference(
    label: str, create_function: Callable[[str], Callable], texts: list[str], devices: list[str], cache_root: str
) -> None:
    """Print the throughput of `create_function(device)`, and its largest difference from the first device's output.

    Each device gets an empty cache under `cache_root`, and loads its model during an untimed warm-up.
    """
    outputs = []
    for device in devices:
        os.environ["WHYNEXT_CACHE"] = tempfile.mkdtemp(dir=cache_root)
        function = create_function(device)
        function(texts[:WARMUP_TEXT_COUNT])
        output, seconds = time_call(partial(function, texts[WARMUP_TEXT_COUNT:]))
        outputs.append(output)
        max_difference = np.abs(output - outputs[0]).max()
        throughput = len(output) / seconds
        print(f"{label}  {device}  {throughput:,.0f} a second  differs by {max_difference:.4f} at most", flush=True)


def compare_fits(name: str, options: argparse.Namespace) -> None:
    """Print the test recall and the median fit time of the dataset `name` on each device."""
    task = load_task(options.data, name)
    fit = task.fit
    if name in SESSION_DATASETS:
        fit = partial(fit, intentions=None, llm_sessions=0, embedder=options.embedder)
    for device in options.devices:
        timed_fits = [time_call(partial(fit, device=device, seed=seed)) for seed in range(options.seeds)]
        metrics = pl.concat(model.evaluate(task.test_pairs, quick=True) for model, _ in timed_fits)
        recalls = metrics.filter(k=task.k, method="whynext")["recall"]
        median_seconds = np.median([seconds for _, seconds in timed_fits])
        recall_summary = format_metric("recall", task.k, recalls)
        print(name, device, recall_summary, f"fit {median_seconds:.1f} s", sep="  ", flush=True)


def main() -> None:
    parser = build_parser(__doc__, ["beauty", "iowa", "ml-100k", "ml-1m"])
    parser.add_argument("--devices", nargs="+", default=["cpu", "cuda"])
    parser.add_argument("--embedder", default=ENGLISH_EMBEDDER)
    parser.add_argument("--scorer", default=SessionSettings().scorer)
    options = parser.parse_args()
    catalog = pl.read_parquet(options.data / "beauty" / "items.parquet")
    titles = catalog["title"].drop_nulls().unique().sort().to_list()
    statements = [
        f"People use {title[:MAX_TITLE_LENGTH]} to look their best." for title in titles[::TITLES_PER_STATEMENT]
    ]

    def create_embed_function(device: str) -> Callable:
        return SentenceEmbedder(options.embedder, CallCache(), device).embed

    def create_score_function(device: str) -> Callable:
        return create_t5_scorer(options.scorer, CallCache(), device).score

    with tempfile.TemporaryDirectory() as cache_root, suppress_logging():
        compare_inference("Embedding", create_embed_function, titles, options.devices, cache_root)
        compare_inference("Scoring", create_score_function, statements, options.devices, cache_root)
        for name in options.names:
            compare_fits(name, options)


if __name__ == "__main__":
    main()
