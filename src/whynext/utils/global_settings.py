"""Temporary changes to other libraries' process-wide settings.

Two threads that each save and restore a setting can interleave and leave it changed, so all changes share one lock.
"""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Ignore all warnings within the block. Only one thread is within such a block at a time."""
    with _lock, warnings.catch_warnings(action="ignore"):
        yield


@contextmanager
def suppress_library_logging(logger_name: str) -> Iterator[None]:
    """Drop the records below ERROR of an imported library's logger within the block."""
    logger = logging.getLogger(logger_name)
    with _lock:
        original_level = logger.level
        logger.setLevel(max(original_level, logging.ERROR))
        try:
            yield
        finally:
            logger.setLevel(original_level)
