"""The Python API logs what its caller should know. For an HTTP request, those messages belong in the response."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from whynext.utils.progress import log

_notes: ContextVar[list[str] | None] = ContextVar("notes", default=None)


class _CollectingLogger(type(log)):  # type: ignore[misc]
    """Diverts records of level INFO and above into the current context's notes, if it collects any.

    A handler or a filter would miss them under a raised level, `logging.disable` or a disabled logger. Lowering the
    level instead would change what the host application's other threads log.
    """

    def isEnabledFor(self, level: int) -> bool:
        return _get_collector(level) is not None or super().isEnabledFor(level)

    def handle(self, record: logging.LogRecord) -> None:
        notes = _get_collector(record.levelno)
        if notes is None:
            super().handle(record)
        else:
            notes.append(record.getMessage())


def _get_collector(level: int) -> list[str] | None:
    return _notes.get() if level >= logging.INFO else None


# The logger already exists and other modules hold it, so `logging.setLoggerClass` would come too late.
log.__class__ = _CollectingLogger


@contextmanager
def collect_notes() -> Iterator[list[str]]:
    """Yield a list that receives this thread's messages instead of the log, whatever the logging configuration."""
    notes: list[str] = []
    reset_token = _notes.set(notes)
    try:
        yield notes
    finally:
        _notes.reset(reset_token)
