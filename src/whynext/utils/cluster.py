"""Maps a function over tasks on a Dask cluster if one is connected, and otherwise in this process."""

import pickle
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import lru_cache
from importlib.metadata import version
from typing import Any

from whynext.errors import InputError
from whynext.utils.threads import iterate_results

_CONNECT_TIMEOUT_SECONDS = 10
_WORKER_TIMEOUT_SECONDS = 30
_MAX_PENDING_TASKS_PER_WORKER = 4
_client: ContextVar[Any] = ContextVar("client", default=None)
# A worker runs one task at a time: a model keeps state between calls, and one task already uses every core.
_task_lock = threading.Lock()


@contextmanager
def connect_cluster(scheduler_url: str | None) -> Iterator[None]:
    """Make `map_on_workers` use a Dask cluster within the block.

    Args:
        scheduler_url: The URL of a running scheduler, such as tcp://10.0.0.1:8786, or None to run in this process.

    Raises:
        InputError: Dask is not installed, the cluster is unreachable, or a worker has another whynext version.
    """
    if scheduler_url is None:
        yield
        return
    try:
        from distributed import Client
    except ImportError:
        raise InputError(
            "--cluster needs Dask. Install whynext with its extra: pip install 'whynext[cluster]'."
        ) from None
    with ExitStack() as stack:
        try:
            client = stack.enter_context(Client(scheduler_url, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False))
            client.wait_for_workers(1, _WORKER_TIMEOUT_SECONDS)
            worker_versions = set(client.run(version, "whynext").values())
        except (OSError, ValueError, ImportError) as error:
            raise InputError(
                f"The cluster {scheduler_url} cannot be used ({error}). "
                "Give --cluster a running Dask scheduler, with workers that have whynext installed."
            ) from None
        local_version = version("whynext")
        if worker_versions != {local_version}:
            raise InputError(f"The workers have whynext {', '.join(worker_versions)}. Install {local_version} on each.")
        context_token = _client.set(client)
        stack.callback(_client.reset, context_token)
        yield


def map_on_workers[Task, Result](function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
    """Yield `function(task)` for each task, in order.

    Each worker unpickles `function` once, so a model that it loads is reused by later tasks.
    """
    client = _client.get()
    if client is None:
        yield from map(function, tasks)
        return
    from distributed import KilledWorker

    # Sent as bytes, so that the scheduler neither needs nor loads the model.
    pickled_function = pickle.dumps(function)
    try:
        worker_count = max(len(client.nthreads()), 1)
        futures = (client.submit(_run_task, pickled_function, pickle.dumps(task), pure=False) for task in tasks)
        yield from iterate_results(futures, _MAX_PENDING_TASKS_PER_WORKER * worker_count)
    except (KilledWorker, OSError, CancelledError) as error:
        raise InputError(
            f"The cluster failed ({error}). Check it and its workers' memory, and run this again."
        ) from None


@lru_cache(maxsize=2)
def _unpickle_function(pickled_function: bytes) -> Callable[[Any], Any]:
    return pickle.loads(pickled_function)


def _run_task(pickled_function: bytes, pickled_task: bytes) -> Any:
    with _task_lock:
        function = _unpickle_function(pickled_function)
        return function(pickle.loads(pickled_task))
