"""Logging and progress bars. Raising the `whynext` logger's level silences both.

Records propagate to the application's handlers, and go to standard error unless one of those writes to the console.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

log = logging.getLogger("whynext")
_BAR_FORMAT = "{desc}: {n_fmt}/{total_fmt} {unit} [{elapsed}, {remaining} left]{postfix}"
_BAR_DELAY_SECONDS = 1
_TERMINAL_REFRESH_SECONDS = 0.2
_LOG_FILE_REFRESH_SECONDS = 10
_is_silenced: ContextVar[bool] = ContextVar("is_silenced", default=False)


class _FallbackHandler(logging.Handler):
    """Prints a record above the progress bars, unless the application prints log records itself."""

    def emit(self, record: logging.LogRecord) -> None:
        if any(handler is not self and _may_write_to_console(handler) for handler in _iterate_handlers()):
            return
        tqdm.write(self.format(record), file=sys.stderr)


def _iterate_handlers() -> Iterator[logging.Handler]:
    yield from log.handlers
    if log.propagate:
        yield from logging.root.handlers


def _may_write_to_console(handler: logging.Handler) -> bool:
    """A handler without a stream, such as Rich's or a queue, is assumed to."""
    if isinstance(handler, logging.StreamHandler):
        console_streams = (sys.stderr, sys.stdout, sys.__stderr__, sys.__stdout__)
        return any(handler.stream is stream for stream in console_streams)
    return not isinstance(handler, logging.NullHandler)


def _is_record_allowed(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING or not _is_silenced.get()


log.addHandler(_FallbackHandler())
log.addFilter(_is_record_allowed)
log.setLevel(log.level or logging.INFO)


class _ProgressBar(tqdm):
    """Shows "?" as the remaining time until `min_count_for_estimate` units are done."""

    min_count_for_estimate = 0

    @property
    def format_dict(self) -> dict[str, Any]:
        format_values = dict(super().format_dict)
        if self.n < self.min_count_for_estimate:
            format_values["bar_format"] = _BAR_FORMAT.replace("{remaining}", "?")
        return format_values


def create_progress_bar(description: str, total: int, unit: str, *, min_count_for_estimate: int = 0) -> tqdm:
    """Return a progress bar on standard error. It is hidden for short tasks, and refreshes rarely in a log file.

    The remaining time is shown only after `min_count_for_estimate` units, since batched work gives no reliable estimate
    before.
    """
    progress_bar = _ProgressBar(
        desc=description,
        total=total,
        unit=unit,
        bar_format=_BAR_FORMAT,
        file=sys.stderr,
        disable=_is_silenced.get() or not log.isEnabledFor(logging.INFO),
        delay=_BAR_DELAY_SECONDS,
        mininterval=_TERMINAL_REFRESH_SECONDS if sys.stderr.isatty() else _LOG_FILE_REFRESH_SECONDS,
        smoothing=0,
    )
    progress_bar.min_count_for_estimate = min_count_for_estimate
    return progress_bar


@contextmanager
def suppress_logging() -> Iterator[None]:
    """Hide progress bars and records below WARNING in this context. Other threads are not affected."""
    token = _is_silenced.set(True)
    try:
        yield
    finally:
        _is_silenced.reset(token)


class FitLog(list[str]):
    """A fit's user-facing messages. Each is logged when added (at DEBUG level if `silent`) and saved with the model."""

    def __init__(self, *, silent: bool = False) -> None:
        self._level = logging.DEBUG if silent else logging.INFO

    def add(self, *messages: str) -> None:
        for message in messages:
            log.log(self._level, "%s", message)
            self.append(message)

    def add_with_title(self, title: str, messages: list[str]) -> None:
        """Add each message with the prefix "`title`: "."""
        self.add(*(f"{title}: {message}" for message in messages))
