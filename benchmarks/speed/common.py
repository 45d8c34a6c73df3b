"""The hyperparameters, file names and timers that whynext and the peer libraries share.

Every peer environment imports this module, so it uses only the standard library.
"""

import itertools
import json
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

EMBEDDING_DIM = 64

KGAT_LAYERS = (64, 32, 16)
KGAT_BATCH_SIZE = 1024
KGAT_DROPOUT = 0.1
KGAT_NEGATIVES = 1
WARM_UP_STEPS = 3
TIMED_STEPS = 10
TIMED_REFRESHES = 3

SASREC_BLOCKS = 2
SASREC_MAX_LENGTH = 50
# RecTools' default, and its fastest batch size among 8, 16, 32, 128 and 512 sessions.
SASREC_BATCH_SIZE = 128
SASREC_DROPOUT = 0.2
SASREC_NEGATIVES = 128
WARM_UP_SESSIONS = 256

# These paths are relative: each script runs in the directory of the prepared data.
GRAPH_PATH = Path("graph.npz")
SESSIONS_PATH = Path("sessions.npz")
RESULT_PATH = Path("result.json")
RECOMMENDATIONS_PATH = Path("lists.csv")
# The directory and the file stem of RecBole's atomic files.
RECBOLE_DATASET = Path("trade")

_BYTES_PER_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


class StepTimer:
    """Times a training loop through its batch iterator: a step lasts from one request for a batch to the next."""

    def __init__(self) -> None:
        self.step_seconds: list[float] = []

    def time_batches(self, batches: Iterable) -> Iterator:
        """Yield the first WARM_UP_STEPS + TIMED_STEPS of `batches`, and record the duration of each step."""
        start = time.perf_counter()
        for batch in itertools.islice(batches, WARM_UP_STEPS + TIMED_STEPS):
            yield batch
            now = time.perf_counter()
            self.step_seconds.append(now - start)
            start = now

    def compute_median_seconds(self) -> float:
        """Return the median duration of the steps after the warm-up."""
        return statistics.median(self.step_seconds[WARM_UP_STEPS:])


def measure_seconds(function: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the median wall time of `repeat_count` calls to `function`."""
    durations = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)


def write_result(**metrics: float) -> None:
    """Write `metrics`, the peak resident memory and the PyTorch runtime to RESULT_PATH, for the parent process."""
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _BYTES_PER_MAXRSS_UNIT
    torch = sys.modules.get("torch")
    runtime = None
    if torch is not None:
        runtime = f"PyTorch {torch.__version__.partition('+')[0]}, threads: {torch.get_num_threads()}"
    RESULT_PATH.write_text(json.dumps({**metrics, "gigabytes": peak_bytes / 1e9, "runtime": runtime}))
