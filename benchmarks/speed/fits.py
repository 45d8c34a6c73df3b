"""Times complete fits from input files through the command line, with implicit's ALS as the baseline for invoices."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common
import peers
import polars as pl

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
WHYNEXT_COMMAND = (sys.executable, "-m", "whynext")
PROSPECTS_K = 20
SESSIONS_K = 10


def time_command(working_directory: Path, *command: object) -> float:
    """Run `command` on all cores, and return its wall time in seconds."""
    environment = peers.build_environment(peers.CORE_COUNT)
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), cwd=working_directory, env=environment, check=True, capture_output=True)
    return time.perf_counter() - start


def compute_recall(working_directory: Path, test_path: Path) -> float:
    """Return the mean recall per query of the recommendations that the last command wrote."""
    recommendations = pl.read_csv(working_directory / common.RECOMMENDATIONS_PATH, infer_schema=False)
    ground_truth = pl.read_csv(test_path, infer_schema=False)
    matches = ground_truth.join(recommendations, on=["query", "target"], how="left")
    recalls = matches.group_by("query").agg(recall=pl.col("rank").is_not_null().mean())
    return recalls["recall"].mean()


def benchmark_fit(working_directory: Path, title: str, fit_arguments: list[object], test_path: Path, k: int) -> None:
    """Print the time of `whynext fit`, its Recall@`k` on `test_path`, and the time of `recommend --all`."""
    fit_seconds = time_command(working_directory, *WHYNEXT_COMMAND, "fit", *fit_arguments, "--out", "model")
    recommend_arguments = ["model", "--all", "-k", k, "--no-reasons", "--out", common.RECOMMENDATIONS_PATH]
    recommend_seconds = time_command(working_directory, *WHYNEXT_COMMAND, "recommend", *recommend_arguments)
    recall = compute_recall(working_directory, test_path)
    print(
        f"{title}: {fit_seconds:.1f} s, Recall@{k} {recall:.4f}; recommend --all {recommend_seconds:.1f} s", flush=True
    )


def benchmark_prospects(working_directory: Path, data_directory: Path) -> None:
    train_path = data_directory / "train.csv"
    test_path = data_directory / "test.csv"
    time_command(working_directory, peers.install("implicit"), SCRIPT_DIRECTORY / "als_implicit.py", train_path)
    seconds = json.loads((working_directory / common.RESULT_PATH).read_text())["seconds"]
    recall = compute_recall(working_directory, test_path)
    print(f"implicit's ALS: {seconds:.1f} s, Recall@{PROSPECTS_K} {recall:.4f}", flush=True)
    for model_name in ("none", "kgat"):
        fit_arguments = ["prospects", train_path, "--model", model_name]
        benchmark_fit(working_directory, f"fit prospects --model {model_name}", fit_arguments, test_path, PROSPECTS_K)


def benchmark_sessions(working_directory: Path, data_directory: Path) -> None:
    fit_arguments = ["sessions", data_directory / "train.parquet"]
    fit_arguments += ["--items", data_directory / "items.parquet"]
    fit_arguments += ["--intentions", data_directory / "intentions.jsonl"]
    # This untimed fit fills the call cache.
    time_command(working_directory, *WHYNEXT_COMMAND, "fit", *fit_arguments, "--model", "none", "--out", "model")
    benchmark_fit(working_directory, "fit sessions", fit_arguments, data_directory / "test.csv", SESSIONS_K)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--invoices", type=Path, metavar="FOLDER", help="with train.csv and test.csv")
    parser.add_argument("--beauty", type=Path, metavar="FOLDER", help="a first, untimed fit fills the call cache")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as working_directory:
        if options.invoices:
            benchmark_prospects(Path(working_directory), options.invoices.resolve())
        if options.beauty:
            benchmark_sessions(Path(working_directory), options.beauty.resolve())


if __name__ == "__main__":
    main()
