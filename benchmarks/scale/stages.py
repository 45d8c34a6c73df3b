"""Times the stages of a run by wrapping their functions. A stage's total excludes the time of its nested stages."""

import argparse
import resource
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name

_BYTES_PER_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024

_seconds_by_stage: Counter[str] = Counter()
_stage_stack: list[str] = []


def create_parser(description: str) -> argparse.ArgumentParser:
    """Return a parser with the arguments that `ensure_dataset` needs."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "output_directory",
        type=Path,
        metavar="folder",
        help="for the synthetic files and the model; files there are reused",
    )
    parser.add_argument("--scale", type=float, default=1.0)
    return parser


def get_peak_gigabytes() -> float:
    """Return the peak resident memory of this process."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _BYTES_PER_MAXRSS_UNIT / 1e9


@contextmanager
def time_stage(name: str) -> Iterator[None]:
    """Add the block's wall time to the stage `name`, and subtract it from the enclosing stage."""
    _stage_stack.append(name)
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    _stage_stack.pop()
    _seconds_by_stage[name] += seconds
    if _stage_stack:
        _seconds_by_stage[_stage_stack[-1]] -= seconds
    print(f"  [{name}: {seconds:.1f} s, peak so far {get_peak_gigabytes():.1f} GB]", file=sys.stderr, flush=True)


def _wrap_with_timer(stage_name: str, function: Callable) -> Callable:
    def timed_function(*args: object, **kwargs: object) -> object:
        with time_stage(stage_name):
            return function(*args, **kwargs)

    return timed_function


def instrument_functions(stage_by_function: dict[str, str]) -> None:
    """Patch each function so that its calls count toward its stage.

    Each key of `stage_by_function` is a dotted name in the namespace where the caller looks the function up.
    """
    for dotted_name, stage_name in stage_by_function.items():
        namespace_name, _, function_name = dotted_name.rpartition(".")
        namespace = resolve_name(namespace_name)
        setattr(namespace, function_name, _wrap_with_timer(stage_name, getattr(namespace, function_name)))


def print_report() -> None:
    for name, seconds in _seconds_by_stage.items():
        print(f"{name:<40}{seconds:9.1f} s")
    print(f"{'All':<40}{_seconds_by_stage.total():9.1f} s, peak {get_peak_gigabytes():.1f} GB")


def ensure_dataset(dataset_name: str, options: argparse.Namespace) -> Path:
    """Generate the synthetic dataset `dataset_name` unless it exists, and return its directory.

    A subprocess generates it, so that the peak memory of this process excludes the generation.
    """
    data_directory = options.output_directory / f"{dataset_name}-{options.scale:g}"
    marker_file = data_directory / "done"
    if not marker_file.exists():
        script = Path(__file__).with_name("made_up.py")
        subprocess.run([sys.executable, script, dataset_name, data_directory, str(options.scale)], check=True)
        marker_file.touch()
    return data_directory
