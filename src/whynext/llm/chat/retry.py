"""Retries of a server's transient failures, with exponential backoff."""

import math
import random
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from whynext.errors import InputError
from whynext.utils.progress import log

RETRY_SECONDS = 60
"""Rate limits are usually per minute, and a server takes about as long to restart."""
MAX_RETRY_AFTER_SECONDS = 600
_MIN_RETRY_COUNT = 3
_MAX_BACKOFF_SECONDS = 16
_JITTER_FRACTION = 0.25
_MIN_REPORTED_SECONDS = 5


class ServerError(InputError):
    """A failed request to a language model server."""

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        is_transient: bool = False,
        is_rejection: bool = False,
        retry_after: float = 0,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.is_transient = is_transient
        """The same request may succeed later."""
        self.is_rejection = is_rejection
        """The request's content or parameters may be the cause, so another request may succeed now."""
        self.retry_after = retry_after


def parse_retry_after(headers: Mapping[str, str]) -> float:
    """Return the delay in seconds from `retry-after-ms` or `retry-after` (seconds or an HTTP date), or else 0."""
    delays = []
    with suppress(KeyError, ValueError):
        delays.append(float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        delays.append(float(headers["retry-after"]))
    with suppress(KeyError, ValueError, OverflowError):
        delays.append(parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return max([0, *filter(math.isfinite, delays)])


def wait_for_retry(cancelled: threading.Event, seconds: float) -> None:
    cancelled.wait(seconds)


class RetryPolicy:
    """Shared by the concurrent requests of one batch."""

    def __init__(self) -> None:
        self._cancelled = threading.Event()
        self._report_lock = threading.Lock()
        self._jitter = random.Random()

    def cancel(self) -> None:
        """End all waits, so that Ctrl+C or another request's failure takes effect at once."""
        self._cancelled.set()

    def call[T](self, function: Callable[[], T]) -> T:
        """Call `function` until it succeeds, for at least RETRY_SECONDS after its first transient failure."""
        retry_count = 0
        elapsed_seconds = 0.0
        while True:
            start_time = time.monotonic()
            try:
                return function()
            except ServerError as error:
                if retry_count:
                    elapsed_seconds += time.monotonic() - start_time
                is_exhausted = elapsed_seconds >= RETRY_SECONDS and retry_count >= _MIN_RETRY_COUNT
                if not error.is_transient or is_exhausted:
                    raise
                delay = self._choose_delay(error, retry_count)
                elapsed_seconds += delay
                # The lock is never released, so a batch reports one outage however many requests meet it.
                if elapsed_seconds >= _MIN_REPORTED_SECONDS and self._report_lock.acquire(blocking=False):
                    log.info("Retrying in %.0f s, and for at least %d s in all: %s", delay, RETRY_SECONDS, error)
                wait_for_retry(self._cancelled, delay)
                if self._cancelled.is_set():
                    raise
            retry_count += 1

    def _choose_delay(self, error: ServerError, retry_count: int) -> float:
        if error.retry_after > MAX_RETRY_AFTER_SECONDS:
            raise ServerError(f"{error} The server's Retry-After is {error.retry_after:,.0f} s.") from None
        backoff = min(2**retry_count, _MAX_BACKOFF_SECONDS) * (1 + _JITTER_FRACTION * self._jitter.random())
        return max(backoff, error.retry_after)
