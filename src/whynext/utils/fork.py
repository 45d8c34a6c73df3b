"""Makes a forked process either work or raise an error, instead of waiting for threads that `fork` did not copy.

Polars starts its thread pools at its first query and cannot restart them, so a child forked after that raises.
GNU OpenMP can release its pool, so that is done before each fork.
"""

import io
import os
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

from whynext.errors import InputError

_PROBE_TIMEOUT_SECONDS = 10
_PF_FORKNOEXEC = 0x40  # Linux's process flag for "forked, and has not called exec".
_STAT_FLAGS_INDEX = 6  # Among the fields of /proc/self/stat that follow the command name.
_OMP_PAUSE_SOFT = 1


@dataclass
class _PolarsState:
    is_started: bool = False
    """A whynext call has completed, in this process or in an ancestor before the fork."""
    is_inherited: bool = False
    """Polars was imported before a fork, and has not been seen to work since."""
    probe: threading.Thread | None = None


def _is_forked_process() -> bool:
    """Detect a fork that preceded the import of whynext. Only Linux reports it."""
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        return bool(int(fields[_STAT_FLAGS_INDEX]) & _PF_FORKNOEXEC)
    except OSError, IndexError, ValueError:
        return False


_state = _PolarsState(is_inherited="polars" in sys.modules and _is_forked_process())


def record_polars_started() -> None:
    """Note that Polars' threads are running, so that a later child can raise without waiting for a probe."""
    _state.is_started = True


def check_fork_safety() -> None:
    """Raise `InputError` if this process was forked after Polars had started its threads."""
    if not _state.is_inherited:
        return
    if _state.is_started or not _probe_polars():
        raise InputError(
            "This process was created by fork after its parent had used whynext or Polars, whose threads do not "
            "survive a fork. Call whynext.load in each worker and not in the parent (with gunicorn, omit --preload), "
            'or start the workers with multiprocessing.get_context("spawn").'
        )
    _state.is_inherited = False


def _probe_polars() -> bool:
    """Return whether Polars completes a query. It has no API that reports whether the parent started its threads."""
    if (probe := _state.probe) is None:
        probe = threading.Thread(target=_run_probe_query, name="whynext-fork-probe", daemon=True)
        probe.start()
        _state.probe = probe
    probe.join(_PROBE_TIMEOUT_SECONDS)
    return not probe.is_alive()


def _run_probe_query() -> None:
    """Use each of Polars' thread pools: compute, streaming and I/O."""
    import polars as pl

    buffer = io.BytesIO()
    pl.LazyFrame({"value": [2, 1]}).sink_parquet(buffer)
    buffer.seek(0)
    pl.scan_parquet(buffer).sort("value").collect(engine="in-memory")


def _release_openmp_threads() -> None:
    """Stop this thread's idle GNU OpenMP workers. Parent and child each start new ones at the next parallel region."""
    from threadpoolctl import ThreadpoolController

    for library in ThreadpoolController().select(prefix="libgomp").lib_controllers:
        if pause_resources := getattr(library.dynlib, "omp_pause_resource_all", None):
            pause_resources(_OMP_PAUSE_SOFT)


def _update_state_in_child() -> None:
    _state.is_inherited = "polars" in sys.modules
    _state.probe = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_release_openmp_threads, after_in_child=_update_state_in_child)
