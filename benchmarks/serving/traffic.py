"""Starts `whynext serve` and generates closed-loop load: each client sends its next request after each response."""

import asyncio
import json
import os
import secrets
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import numpy as np

import whynext

TOKEN = secrets.token_urlsafe()
AUTHORIZATION = {"Authorization": f"Bearer {TOKEN}"}
MAX_QUERY_COUNT = 20_000
MAX_SESSION_LENGTH = 50
REQUEST_TIMEOUT_SECONDS = 30


def sample_queries(model: whynext.Recommender) -> list[dict]:
    """Return up to MAX_QUERY_COUNT request bodies, sampled without replacement.

    A sessions model gets the items of its fitted sessions, as new sessions. Other models get fitted ids.
    """
    query_ids = model.graph.vocabularies[model.query_type].ids
    rows = np.random.default_rng(0).permutation(len(query_ids))[:MAX_QUERY_COUNT]
    if model.query_type != "session":
        return [{"for": query_id} for query_id in query_ids.gather(rows)]
    sessions = model.engine.feature_store.sessions.keep_last(MAX_SESSION_LENGTH)
    item_ids = model.graph.vocabularies["item"].ids.to_numpy()
    return [{"items": item_ids[sessions.items[sessions.starts[row] : sessions.ends[row]]].tolist()} for row in rows]


@contextmanager
def run_server(model_directory: Path) -> Iterator[tuple[str, int]]:
    """Serve `model_directory` on a free port, and yield `(url, process_id)`. Requests need the AUTHORIZATION header."""
    command = [sys.executable, "-m", "whynext", "serve", model_directory, "--port", "0"]
    environment = os.environ | {"WHYNEXT_TOKEN": TOKEN}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            startup_line = server.stdout.readline()
            if not startup_line:
                sys.exit("The server did not start.")
            url = startup_line.split()[-1]
            yield url, server.pid
        finally:
            server.terminate()


@dataclass
class Timings:
    """The result of one measurement."""

    latencies: list[float] = field(default_factory=list)
    """The seconds of each successful request."""
    failures: Counter = field(default_factory=Counter)
    """The number of failed requests, by HTTP status or exception name."""
    elapsed_seconds: float = 0

    @property
    def throughput(self) -> float:
        """Successful requests per second."""
        return len(self.latencies) / self.elapsed_seconds

    def __str__(self) -> str:
        if len(self.latencies) < 2:
            return f"too few answers; failures: {dict(self.failures)}"
        median_ms = 1000 * statistics.median(self.latencies)
        p99_ms = 1000 * statistics.quantiles(self.latencies, n=100, method="inclusive")[98]
        return (
            f"{self.throughput:7.1f} a second, median {median_ms:6.1f} ms, 99th percentile {p99_ms:6.1f} ms, "
            f"{self.failures.total()} failed {dict(self.failures) or ''}"
        )


async def generate_load(
    url: str, queries: Iterator[dict], client_count: int, seconds: float, with_reasons: bool
) -> Timings:
    """Run `client_count` clients for `seconds`. Each keeps one connection, and sends one query per request."""
    timings = Timings()
    timeout = aiohttp.ClientTimeout(REQUEST_TIMEOUT_SECONDS)
    start = time.perf_counter()

    async def run_client() -> None:
        async with aiohttp.ClientSession(url, headers=AUTHORIZATION, timeout=timeout) as session:
            while (request_start := time.perf_counter()) < start + seconds:
                request_body = next(queries) | {"reasons": with_reasons}
                try:
                    async with session.post("/v1/recommend", json=request_body) as response:
                        response_body = await response.read()
                except (aiohttp.ClientError, TimeoutError) as error:
                    timings.failures[type(error).__name__] += 1
                    continue
                if response.status == 200 and response_body.startswith(b'{"recommendations":['):
                    timings.latencies.append(time.perf_counter() - request_start)
                else:
                    timings.failures[response.status] += 1

    await asyncio.gather(*(run_client() for _ in range(client_count)))
    timings.elapsed_seconds = time.perf_counter() - start
    return timings


async def fetch_health(url: str) -> dict:
    async with aiohttp.ClientSession(url) as session, session.get("/healthz") as response:
        return json.loads(await response.read())
