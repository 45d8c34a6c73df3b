"""Checks that `fit` and `update` lose no data when they are killed, run concurrently or run out of disk space."""

import argparse
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import polars as pl

import whynext
from whynext.data.samples import generate_invoices

KILL_COUNT = 30
INITIAL_LINE_COUNT = 300
INPUT_ERROR_STATUS = 2
POLL_INTERVAL_SECONDS = 0.001
MAX_WRITE_KILL_DELAY_SECONDS = 0.03
MAX_VERSION_COUNT = 2
MAX_DISK_BYTES = 100e6
FREE_BYTE_COUNTS = (0, 40_000)


class InvoiceFile:
    """A CSV file of sample invoices that grows by one buyer at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.frame = generate_invoices()[:INITIAL_LINE_COUNT]
        self.frame.write_csv(path)

    def build_line(self, buyer: str) -> pl.DataFrame:
        """Return a copy of the first invoice line, sold to `buyer`."""
        return self.frame[:1].with_columns(buyer=pl.lit(buyer))

    def add_buyer(self, buyer: str) -> set[str]:
        """Append an invoice line for `buyer`, and return all the buyers in the file."""
        self.frame = pl.concat([self.frame, self.build_line(buyer)])
        self.frame.write_csv(self.path)
        return set(self.frame["buyer"])


def start_cli(arguments: tuple) -> subprocess.Popen:
    return subprocess.Popen([sys.executable, "-m", "whynext", *arguments], stderr=subprocess.PIPE, text=True)


def run_cli(arguments: tuple) -> None:
    """Run a command that must succeed."""
    process = start_cli(arguments)
    _, stderr = process.communicate()
    assert process.returncode == 0, stderr


def was_rejected(process: subprocess.Popen, expected_message: str) -> bool:
    """Wait for `process`, and return whether it failed. A failure must be an input error with `expected_message`."""
    _, stderr = process.communicate()
    if process.returncode == 0:
        return False
    assert process.returncode == INPUT_ERROR_STATUS, stderr
    assert expected_message in stderr, stderr
    assert "Traceback" not in stderr, stderr
    return True


def load_buyers(model_directory: Path) -> set[str]:
    """Return the model's buyer ids, after checking that it recommends and that its graph matches its training rows."""
    model = whynext.load(model_directory)
    buyer_vocabulary = model.graph.vocabularies["buyer"]
    assert len(model.recommend("Alder Dairy")) == 10
    assert model.artifact.load_training_tables()["lines"]["buyer"].n_unique() == len(buyer_vocabulary)
    return set(buyer_vocabulary.ids)


def build_commands(model_directory: Path, invoices: InvoiceFile) -> tuple[tuple, tuple]:
    """Return the arguments of `fit` and of `update`."""
    return ("fit", "prospects", invoices.path, "--out", model_directory), ("update", model_directory, invoices.path)


def check_random_kills(model_directory: Path, invoices: InvoiceFile) -> None:
    """Kill `fit` and `update` alternately. Half of the kills come at a random time, and half during the save."""
    rng = random.Random(0)
    versions_directory = model_directory / "whynext-versions"
    fit_command, update_command = build_commands(model_directory, invoices)
    start = time.perf_counter()
    run_cli(fit_command)
    fit_seconds = time.perf_counter() - start
    unchanged_count = 0
    for kill_index in range(KILL_COUNT):
        previous_buyers = load_buyers(model_directory)
        previous_versions = set(versions_directory.iterdir())
        expected_buyers = invoices.add_buyer(f"New {kill_index}")
        process = start_cli(update_command if kill_index % 2 else fit_command)
        if kill_index % 4 < 2:
            time.sleep(rng.uniform(0, fit_seconds))
        else:
            while set(versions_directory.iterdir()) <= previous_versions and process.poll() is None:
                time.sleep(POLL_INTERVAL_SECONDS)
            time.sleep(rng.uniform(0, MAX_WRITE_KILL_DELAY_SECONDS))
        process.kill()
        process.communicate()
        actual_buyers = load_buyers(model_directory)
        assert actual_buyers in (previous_buyers, expected_buyers)
        if actual_buyers == previous_buyers:
            unchanged_count += 1
    for command in (update_command, fit_command):
        run_cli(command)
        assert load_buyers(model_directory) == expected_buyers
    assert len(list(versions_directory.iterdir())) <= MAX_VERSION_COUNT
    print(f"{KILL_COUNT} kills: {unchanged_count} left the earlier model and the rest the new. Both commands then ran.")


def check_concurrent_updates(model_directory: Path, invoices: InvoiceFile) -> None:
    """Start two updates together, and retry any that is rejected. The model must then have the rows of both."""
    new_buyers = ("One", "Other")
    commands = []
    for buyer in new_buyers:
        path = invoices.path.with_name(f"{buyer}.csv")
        invoices.build_line(buyer).write_csv(path)
        commands.append(("update", model_directory, path))
    processes = [start_cli(command) for command in commands]
    rejected_commands = [
        command
        for command, process in zip(commands, processes, strict=True)
        if was_rejected(process, "has changed since it was loaded")
    ]
    for command in rejected_commands:
        run_cli(command)
    assert set(new_buyers) <= load_buyers(model_directory)
    print(f"Two updates at once: {len(rejected_commands)} told to run again, and the model then had the rows of both.")


def check_full_disk(disk_directory: Path, invoices: InvoiceFile) -> None:
    """Fill the file system of `disk_directory`. Each command must fail cleanly, and succeed once space is freed."""
    model_directory = disk_directory / "model"
    filler_path = disk_directory / "filler"
    fit_command, update_command = build_commands(model_directory, invoices)
    run_cli(fit_command)
    for command_index, command in enumerate((fit_command, update_command)):
        previous_buyers = load_buyers(model_directory)
        expected_buyers = invoices.add_buyer(f"Late {command_index}")
        for free_bytes in FREE_BYTE_COUNTS:
            filler_path.unlink(missing_ok=True)
            filler_path.write_bytes(bytes(shutil.disk_usage(disk_directory).free - free_bytes))
            assert was_rejected(start_cli(command), "free space")
            assert load_buyers(model_directory) == previous_buyers
        filler_path.unlink()
        run_cli(command)
        assert load_buyers(model_directory) == expected_buyers
    print("A full disk: fit and update were refused, left the model whole, and ran once there was room.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--disk", type=Path, metavar="DIR", help="an empty file system of under 100 MB, which is filled"
    )
    disk_directory = parser.parse_args().disk
    if disk_directory and shutil.disk_usage(disk_directory).total > MAX_DISK_BYTES:
        parser.error("--disk must be on a file system of under 100 MB")
    with tempfile.TemporaryDirectory() as working_directory:
        invoices = InvoiceFile(Path(working_directory, "lines.csv"))
        model_directory = Path(working_directory, "model")
        check_random_kills(model_directory, invoices)
        check_concurrent_updates(model_directory, invoices)
        if disk_directory:
            check_full_disk(disk_directory, invoices)


if __name__ == "__main__":
    main()
