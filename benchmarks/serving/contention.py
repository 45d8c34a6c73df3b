"""Measures a cheap request beside a large batch, abandoned batches and stalled connections, on a prospects model."""

import argparse
import asyncio
import resource
import socket
import statistics
import time
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import psutil
from traffic import AUTHORIZATION, TOKEN, run_server

import whynext

BATCH_SIZE = 100
SAMPLE_COUNT = 20
IDLE_CPU_PERCENT = 5
STALLED_CONNECTION_COUNT = 1_000
SMALL_BUFFER_BYTES = 1_024
RECOVERY_TIMEOUT_SECONDS = 15
POST_HEADERS = (
    "POST /v1/recommend HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    f"Authorization: Bearer {TOKEN}\r\n"
)
STALLED_REQUESTS = {
    "idle": "",
    "in the headers": POST_HEADERS,
    "in the body": POST_HEADERS + "Content-Length: 100\r\n\r\n{",
    "reading": "GET /static/vendor/cytoscape-3.35.1.js HTTP/1.1\r\nHost: localhost\r\n\r\n",
}


async def time_request(url: str, path: str, body: dict) -> tuple[int, float]:
    """Send one request on a new connection, and return its status and duration in seconds."""
    start = time.perf_counter()
    async with aiohttp.ClientSession(url, headers=AUTHORIZATION) as session, session.post(path, json=body) as response:
        await response.read()
    return response.status, time.perf_counter() - start


def format_durations(durations: list[float]) -> str:
    return f"median {statistics.median(durations):.3f} s, maximum {max(durations):.3f} s"


async def measure_batch_delay(url: str, query: dict, batch: dict, label: str) -> None:
    batch_task = asyncio.create_task(time_request(url, "/v1/recommend/batch", batch))
    durations = []
    while not batch_task.done():
        await asyncio.sleep(0.05)
        _, duration = await time_request(url, "/v1/recommend", query)
        durations.append(duration)
    status, batch_duration = batch_task.result()
    print(f"Beside {label}: {format_durations(durations)}. The batch: status {status}, {batch_duration:.2f} s")


async def measure_abandoned_work(url: str, query: dict, batch: dict, server: psutil.Process) -> None:
    start_cpu_seconds = sum(server.cpu_times()[:2])
    batch_tasks = [asyncio.create_task(time_request(url, "/v1/recommend/batch", batch)) for _ in range(2)]
    await asyncio.sleep(0.2)
    for task in batch_tasks:
        task.cancel()
    await time_request(url, "/v1/recommend", query)
    while await measure_cpu_percent(server) > IDLE_CPU_PERCENT:
        pass
    print(f"Two batches abandoned after 0.2 s: {sum(server.cpu_times()[:2]) - start_cpu_seconds:.2f} s of CPU time")


async def measure_cpu_percent(server: psutil.Process) -> float:
    server.cpu_percent()  # Starts the interval.
    await asyncio.sleep(0.5)
    return server.cpu_percent()


async def measure_stalled_connections(url: str, query: dict, label: str) -> None:
    writers = []
    for _ in range(STALLED_CONNECTION_COUNT):
        connection = socket.socket()
        # Small segments and a small window keep the kernel from buffering a whole response.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, SMALL_BUFFER_BYTES)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SMALL_BUFFER_BYTES)
        connection.connect(("127.0.0.1", urlsplit(url).port))
        _, writer = await asyncio.open_connection(sock=connection)
        writer.transport.pause_reading()
        writer.write(STALLED_REQUESTS[label].encode())
        writers.append(writer)
    start = time.perf_counter()
    status, _ = await time_request(url, "/v1/recommend", query)
    while status != 200 and time.perf_counter() - start < RECOVERY_TIMEOUT_SECONDS:
        await asyncio.sleep(1)
        status, _ = await time_request(url, "/v1/recommend", query)
    print(f"{len(writers):,} connections stalled ({label}): status {status} after {time.perf_counter() - start:.2f} s")
    for writer in writers:
        writer.transport.abort()
    await asyncio.sleep(1)


async def run_benchmarks(model_directory: Path) -> None:
    graph = whynext.load(model_directory).graph
    suppliers = graph.vocabularies["supplier"].ids
    query = {"for": suppliers[0]}
    sells_batch = {"queries": [{"sells": keyword} for keyword in graph.vocabularies["keyword"].ids.tail(BATCH_SIZE)]}
    supplier_batch = {"queries": [{"for": supplier} for supplier in suppliers.head(BATCH_SIZE)], "k": 50}
    with run_server(model_directory) as (url, process_id):
        durations = [(await time_request(url, "/v1/recommend", query))[1] for _ in range(SAMPLE_COUNT)]
        print(f"Alone: {format_durations(durations)}")
        await measure_batch_delay(url, query, sells_batch, "a batch of new suppliers")
        await measure_batch_delay(url, query, supplier_batch, "a batch of fitted suppliers")
        await measure_abandoned_work(url, query, sells_batch, psutil.Process(process_id))
        for label in STALLED_REQUESTS:
            await measure_stalled_connections(url, query, label)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, metavar="DIR", help="a prospects model with keywords")
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, 2 * STALLED_CONNECTION_COUNT), hard_limit))
    asyncio.run(run_benchmarks(parser.parse_args().model))


main()
