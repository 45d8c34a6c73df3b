"""Serves a copy of a model under load while new versions are saved, and reports failures and the server's memory."""

import argparse
import asyncio
import itertools
import shutil
import sys
import tempfile
from pathlib import Path

import psutil
from traffic import fetch_health, generate_load, run_server, sample_queries

import whynext

_RESAVE_PROGRAM = "import sys, whynext; whynext.load(sys.argv[1]).save(sys.argv[1])"
_MEMORY_SAMPLE_COUNT = 20
# The delay before each new version, as a fraction of --seconds.
_FIRST_VERSION_DELAY = 0.2
_SECOND_VERSION_DELAY = 0.3


async def write_version(python_arguments: list[object], delay_seconds: float) -> None:
    """Wait for `delay_seconds`, then run Python with `python_arguments`."""
    await asyncio.sleep(delay_seconds)
    process = await asyncio.create_subprocess_exec(sys.executable, *python_arguments)
    if await process.wait():
        raise RuntimeError("The new version could not be written.")


async def write_two_versions(model_directory: Path, update_paths: list[Path], seconds: float) -> None:
    """Update the model with `update_paths`, or resave it if there are none. Later, resave it.

    The second version shows whether the server's memory grows with every version.
    """
    resave_arguments = ["-c", _RESAVE_PROGRAM, model_directory]
    update_arguments = ["-m", "whynext", "update", model_directory, *update_paths]
    await write_version(update_arguments if update_paths else resave_arguments, _FIRST_VERSION_DELAY * seconds)
    await write_version(resave_arguments, _SECOND_VERSION_DELAY * seconds)


async def report_memory(url: str, server: psutil.Process, seconds: float) -> None:
    """Print the server's resident memory and health at equal intervals over `seconds`."""
    for sample_number in range(1, _MEMORY_SAMPLE_COUNT + 1):
        await asyncio.sleep(seconds / _MEMORY_SAMPLE_COUNT)
        health = await fetch_health(url)
        megabytes = server.memory_info().rss / 1e6
        elapsed = sample_number * seconds / _MEMORY_SAMPLE_COUNT
        print(f"{elapsed:5.0f} s  {megabytes:6.0f} MB  version {health['version']}  {health['status']}", flush=True)


async def run_soak_test(model_directory: Path, options: argparse.Namespace) -> bool:
    """Return whether the server loaded a new version and no request failed."""
    queries = itertools.cycle(sample_queries(whynext.load(model_directory)))
    with run_server(model_directory) as (url, process_id):
        first_version = (await fetch_health(url))["version"]
        timings, *_ = await asyncio.gather(
            generate_load(url, queries, options.clients, options.seconds, with_reasons=True),
            report_memory(url, psutil.Process(process_id), options.seconds),
            write_two_versions(model_directory, options.update, options.seconds),
        )
        new_version_count = (await fetch_health(url))["version"] - first_version
    print(f"{len(timings.latencies):,} answers across {new_version_count} new versions: {timings}")
    return new_version_count > 0 and not timings.failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, metavar="DIR", help="it is copied, and left as it is")
    parser.add_argument("--update", type=Path, nargs="+", default=[], metavar="FILE", help="new rows for `update`")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--clients", type=int, default=32)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_copy = shutil.copytree(options.model, Path(temporary_directory, "model"))
        passed = asyncio.run(run_soak_test(model_copy, options))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
