"""Measures latency and throughput in Python and over HTTP, against RecTools' SASRec on the same sessions."""

import argparse
import asyncio
import itertools
import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from traffic import Timings, generate_load, run_server, sample_queries

import whynext

WARM_UP_QUERY_COUNT = 20
K = 10
REASON_LABELS = {False: "without reasons", True: "with reasons"}


def measure_python_api(model: whynext.Recommender, queries: list[dict], seconds: float, with_reasons: bool) -> Timings:
    """Time `model.recommend` on one query at a time, for `seconds`."""

    def time_query(query: dict) -> float:
        start = time.perf_counter()
        model.recommend(query.get("for"), K, reasons=with_reasons, items=query.get("items"))
        return time.perf_counter() - start

    for query in queries[-WARM_UP_QUERY_COUNT:]:
        time_query(query)
    timings = Timings()
    query_cycle = itertools.cycle(queries)
    while timings.elapsed_seconds < seconds:
        latency = time_query(next(query_cycle))
        timings.latencies.append(latency)
        timings.elapsed_seconds += latency
    return timings


def measure_rectools(python: Path, model: whynext.Recommender, queries: list[dict], seconds: float) -> Timings:
    """Run rectools_peer.py with `python`. It reads its request from a JSON file, and overwrites it with latencies."""
    sessions = [model.graph.find_rows("item", query["items"]).tolist() for query in queries]
    request = {"items": len(model.graph.vocabularies["item"]), "sessions": sessions, "seconds": seconds}
    script = Path(__file__).resolve().with_name("rectools_peer.py")
    with tempfile.TemporaryDirectory() as working_directory:
        exchange_path = Path(working_directory, "exchange.json")
        exchange_path.write_text(json.dumps(request))
        subprocess.run([python.absolute(), script, exchange_path], check=True, cwd=working_directory)
        latencies = json.loads(exchange_path.read_text())
    return Timings(latencies, elapsed_seconds=sum(latencies))


def print_row(title: str, timings: Timings, comparison: str = "") -> None:
    print(f"{title:<38}{timings}{comparison}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, metavar="DIR")
    parser.add_argument("--rectools", type=Path, metavar="PYTHON", help="a Python with RecTools, for a sessions model")
    parser.add_argument("--seconds", type=float, default=20, help="for each measurement (default: 20)")
    parser.add_argument("--clients", type=int, default=32)
    options = parser.parse_args()
    model = whynext.load(options.model)
    queries = sample_queries(model)

    peer_timings = None
    if options.rectools and model.query_type == "session":
        peer_timings = measure_rectools(options.rectools, model, queries, options.seconds)
        print_row("RecTools in Python", peer_timings)

    for with_reasons, label in REASON_LABELS.items():
        timings = measure_python_api(model, queries, options.seconds, with_reasons)
        comparison = ""
        if peer_timings:
            comparison = f"{np.median(peer_timings.latencies) / np.median(timings.latencies):.1f} times as fast"
        print_row(f"Python, {label}", timings, comparison)

    with run_server(options.model) as (url, _):
        for client_count in (1, options.clients):
            for with_reasons, label in REASON_LABELS.items():
                query_cycle = itertools.cycle(queries)
                timings = asyncio.run(generate_load(url, query_cycle, client_count, options.seconds, with_reasons))
                comparison = ""
                if peer_timings:
                    comparison = f"{timings.throughput / peer_timings.throughput:.1f} times the rate"
                print_row(f"HTTP, {client_count} at once, {label}", timings, comparison)


if __name__ == "__main__":
    main()
