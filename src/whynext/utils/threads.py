"""A thread pool for NumPy and SciPy tasks, which release the GIL, and limits on BLAS and OpenMP threads."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from functools import lru_cache

from threadpoolctl import LibController, OpenBLASController, ThreadpoolController

_MAX_THREAD_COUNT = 8  # More would only wait for the GIL, and each holds a task's data in memory.
_thread_state = threading.local()


def get_core_count() -> int:
    """Return how many cores the calling thread may keep busy."""
    if getattr(_thread_state, "is_worker", False):
        return 1
    available_count = os.process_cpu_count() or 1
    requested_count = os.environ.get("OMP_NUM_THREADS", "")
    if requested_count.isdecimal() and int(requested_count) > 0:
        return min(available_count, int(requested_count))
    return available_count


@dataclass(frozen=True)
class _Libraries:
    """The loaded BLAS and OpenMP libraries, by the scope of their thread count."""

    per_thread: list[LibController]
    process_wide: list[LibController]


def _has_per_thread_count(library: LibController) -> bool:
    if library.internal_api == "openblas":
        return bool(library.threading_layer == "openmp")
    return library.internal_api in ("openmp", "mkl") and library.prefix != "vcomp"


@lru_cache(maxsize=1)
def _find_libraries(_module_count: int) -> _Libraries:
    """The search takes milliseconds, so it is repeated only after an import."""
    libraries = ThreadpoolController().lib_controllers
    return _Libraries(
        per_thread=[library for library in libraries if _has_per_thread_count(library)],
        process_wide=[library for library in libraries if not _has_per_thread_count(library)],
    )


class _ProcessWideLimit:
    """Limits libraries to one thread while any caller holds it. The last caller to leave restores their counts.

    If each caller restored the count that it had found, one that entered second and left last would restore 1.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder_count = 0
        self._original_counts: list[tuple[LibController, int]] = []

    def acquire(self, libraries: list[LibController]) -> None:
        with self._lock:
            self._holder_count += 1
            for library in libraries:
                original_count = library.get_num_threads()
                if original_count != 1 and self._set_thread_count(library, 1):
                    self._original_counts.append((library, original_count))

    def release(self) -> None:
        with self._lock:
            self._holder_count -= 1
            while self._original_counts and not self._holder_count:
                self._set_thread_count(*self._original_counts.pop())

    @staticmethod
    def _set_thread_count(library: LibController, thread_count: int) -> bool:
        """Return whether it took effect, which it does not while another thread is within `threadpool_limits`."""
        library.set_num_threads(thread_count)
        # threadpoolctl ignores all threads but the one that last set a count, until that one gives up control.
        OpenBLASController.clear_controlling_thread()
        return bool(library.get_num_threads() == thread_count)


_process_wide_limit = _ProcessWideLimit()


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Run BLAS and OpenMP on one thread within the block. Any number of threads may enter it, in any order."""
    if torch := sys.modules.get("torch"):
        torch.get_num_threads()  # A thread's first call to PyTorch sets its OpenMP count, and would undo the limit.
    libraries = _find_libraries(len(sys.modules))
    original_counts = [library.get_num_threads() for library in libraries.per_thread]
    _process_wide_limit.acquire(libraries.process_wide)
    try:
        for library in libraries.per_thread:
            library.set_num_threads(1)
        yield
    finally:
        for library, original_count in zip(libraries.per_thread, original_counts, strict=True):
            library.set_num_threads(original_count)
        _process_wide_limit.release()


def _run_on_worker[Task, Result](function: Callable[[Task], Result], task: Task) -> Result:
    _thread_state.is_worker = True
    with limit_to_one_thread():
        return function(task)


def map_in_threads[Task, Result](function: Callable[[Task], Result], tasks: Sequence[Task]) -> Iterator[Result]:
    """Yield `function(task)` for each task, in order, using one core per task and buffering only a few results.

    Thread limits apply only while a task runs, so a suspended or abandoned iterator holds none.
    """
    thread_count = min(get_core_count(), _MAX_THREAD_COUNT, len(tasks))
    if thread_count < 2:
        yield from map(function, tasks)
        return
    with ThreadPoolExecutor(thread_count, "whynext") as pool:
        futures = (pool.submit(copy_context().run, _run_on_worker, function, task) for task in tasks)
        yield from iterate_results(futures, max_pending_count=2 * thread_count)


def iterate_results[Result](futures: Iterable[Future[Result]], max_pending_count: int) -> Iterator[Result]:
    """Yield the results in order. `futures` is consumed lazily, at most `max_pending_count` ahead of the consumer."""
    pending: deque[Future[Result]] = deque()
    for future in futures:
        pending.append(future)
        if len(pending) > max_pending_count:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
