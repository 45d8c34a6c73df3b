"""Times a KGAT step against RecBole's and a SASRec epoch against RecTools', each in a separate process."""

# A child's peak memory starts from its parent's, so this process loads no data and no large package.
import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import common
import peers
from peers import ALLOCATOR_VARIABLES, CORE_COUNT

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
LOG_PATH = peers.PEERS_DIRECTORY / "speed.log"
LOG_TAIL_BYTES = 4000
MIN_SCALE = 0.02
MAX_SCALE = 100
LOAD_AVERAGE_TOLERANCE = 0.5

METHODOLOGY = f"""\
KGAT: width {common.EMBEDDING_DIM}, layers {"/".join(map(str, common.KGAT_LAYERS))}, \
batch {common.KGAT_BATCH_SIZE}, \
dropout {common.KGAT_DROPOUT}, negatives {common.KGAT_NEGATIVES}. A step is sampling, forward, backward and
  update of the ranking loss: the median of up to {common.TIMED_STEPS}, after {common.WARM_UP_STEPS} to warm up. \
The TransR loss is not timed.
  Differences: RecBole's layers have biases, and its sales have one relation for both directions.
SASRec: {common.SASREC_BLOCKS} blocks, 1 head, width {common.EMBEDDING_DIM}, \
length {common.SASREC_MAX_LENGTH}, \
dropout {common.SASREC_DROPOUT}, sampled softmax with {common.SASREC_NEGATIVES} negatives, ids only,
  {common.SASREC_BATCH_SIZE} sessions a step on average. \
One whole epoch, after {common.WARM_UP_SESSIONS} sessions \
to warm up. "Defaults" are whynext's own settings.
  Differences: whynext batches sessions of like length, shares popularity-drawn negatives across a batch, and has
  no dropout inside attention or the feed-forward layer. \
RecTools pads every session to {common.SASREC_MAX_LENGTH}, and draws
  uniform negatives for each position, padding included.
Both: whynext uses fused AdamW and also averages its weights; the peers use Adam. Times leave out imports and
  data preparation. Peak memory is the whole process's, and includes them."""


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--invoices", type=Path, metavar="FILE", help="real invoices, in place of synthetic ones")
    parser.add_argument("--events", type=Path, metavar="FILE", help="real sessions, in place of synthetic ones")
    parser.add_argument("--scale", type=float, default=1.0, help="size of the synthetic data (default: 1)")
    parser.add_argument("--threads", type=int, default=CORE_COUNT, help="for every side (default: all cores)")
    options = parser.parse_args()
    if not MIN_SCALE <= options.scale <= MAX_SCALE or options.threads < 1:
        parser.error(f"--scale must be from {MIN_SCALE} to {MAX_SCALE}, and --threads at least 1")
    for path in (options.invoices, options.events):
        if path and not path.exists():
            parser.error(f"there is no file {path}")
    return options


def run_logged(title: str, *command: object, **subprocess_options: object) -> None:
    """Run `command` with its output appended to LOG_PATH. If it fails, exit with the end of that output."""
    print(f"{title} ...", file=sys.stderr)
    start_offset = LOG_PATH.stat().st_size
    with LOG_PATH.open("a") as log:
        status = subprocess.run(list(map(str, command)), stdout=log, stderr=log, **subprocess_options).returncode
    if status:
        output = LOG_PATH.read_bytes()[start_offset:][-LOG_TAIL_BYTES:].decode(errors="replace")
        sys.exit(f"{output}\n{title} failed with status {status}. The whole log is {LOG_PATH}.")


def require_equal_metric(name: str, *results: dict) -> object:
    """Return the metric `name`. Exit if it differs among `results`, because the comparison would be unfair."""
    values = [result[name] for result in results]
    if len(set(values)) > 1:
        sys.exit(f"The sides cannot be compared, as they differ in {name}: {values}.")
    return values[0]


def describe_hardware() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", cpuinfo_path.read_text()) if cpuinfo_path.exists() else None
    cpu_name = match[1] if match else platform.machine()
    memory_gigabytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9
    return f"{cpu_name}, {CORE_COUNT} cores, {memory_gigabytes:.0f} GB, {platform.system()}"


def format_counts(counts: dict, *names: str) -> str:
    return ", ".join(f"{counts[name]:,} {name}" for name in names)


def print_table(rows: list[tuple[str, str, str, dict, dict]]) -> None:
    """Print the comparison. Each of `rows` is `(title, peer_name, metric, peer_result, whynext_result)`."""
    format_row = "{:<24}{:<10}{:>10}{:>11}{:>8}{:>13}{:>16}".format
    print(format_row("", "Peer", "Peer's", "whynext's", "Ratio", "Peer's peak", "whynext's peak"))
    for title, peer_name, metric, peer_result, whynext_result in rows:
        results = (peer_result, whynext_result)
        durations = [f"{result[metric]:.3f} s" for result in results]
        memory_peaks = [f"{result['gigabytes']:.1f} GB" for result in results]
        speedup = peer_result[metric] / whynext_result[metric]
        print(format_row(title, peer_name, *durations, f"{speedup:.1f}x", *memory_peaks))


def main() -> None:
    options = parse_options()
    if os.getloadavg()[0] > CORE_COUNT - options.threads + LOAD_AVERAGE_TOLERANCE:
        print("The machine looks busy. Threads that share a core can run many times slower.", file=sys.stderr)
    peers.PEERS_DIRECTORY.mkdir(exist_ok=True)
    LOG_PATH.write_text("")
    recbole_python = peers.install("recbole", run_logged)
    rectools_python = peers.install("rectools", run_logged)
    environment = peers.build_environment(options.threads)

    with tempfile.TemporaryDirectory(prefix="whynext-speed-") as working_directory:

        def run_script(script: str, *arguments: object, python: object = sys.executable) -> dict:
            command = [python, SCRIPT_DIRECTORY / script, *arguments]
            run_logged(f"Running {script}", *command, cwd=working_directory, env=environment)
            return json.loads((working_directory / common.RESULT_PATH).read_text())

        input_paths = [path.resolve() if path else "" for path in (options.invoices, options.events)]
        counts = run_script("prepare.py", options.scale, *input_paths)
        whynext_kgat = run_script("kgat_whynext.py")
        recbole_kgat = run_script("kgat_recbole.py", python=recbole_python)
        edge_count = require_equal_metric("edges", whynext_kgat, recbole_kgat)
        whynext_sasrec = run_script("sasrec_whynext.py")
        whynext_default_sasrec = run_script("sasrec_whynext.py", "defaults")
        rectools_sasrec = run_script("sasrec_rectools.py", python=rectools_python)
        target_count = require_equal_metric("targets", whynext_sasrec, rectools_sasrec)

    print_table(
        [
            ("KGAT step", "RecBole", "step", recbole_kgat, whynext_kgat),
            ("KGAT attention refresh", "RecBole", "refresh", recbole_kgat, whynext_kgat),
            ("SASRec epoch", "RecTools", "epoch", rectools_sasrec, whynext_sasrec),
            ("SASRec epoch, defaults", "RecTools", "epoch", rectools_sasrec, whynext_default_sasrec),
        ]
    )
    graph_counts = format_counts(counts, "suppliers", "buyers", "pairs", "nodes")
    print(f"\nInvoices ({options.invoices or 'synthetic'}): {graph_counts};")
    print(f"  {edge_count:,} directed edges on both sides.")
    print(f"Sessions ({options.events or 'synthetic'}): {format_counts(counts, 'sessions', 'items', 'events')};")
    print(f"  {target_count:,} next items to predict on both sides.")
    step_count = recbole_kgat["steps"]
    epoch_seconds = step_count * recbole_kgat["step"]
    print(f"An epoch of RecBole's KGAT has {step_count:,} such steps: {epoch_seconds:.0f} s, before its TransR steps.")
    print(METHODOLOGY)
    print(f"Machine: {describe_hardware()}. CPU only.")
    runtimes = {result["runtime"] for result in (whynext_kgat, recbole_kgat, whynext_sasrec, rectools_sasrec)}
    print("Runtime:", " or ".join(sorted(runtimes)) + ";")
    print(" ", *(f"{name}={value}" for name, value in ALLOCATOR_VARIABLES.items()))


if __name__ == "__main__":
    main()
