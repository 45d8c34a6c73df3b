"""Timeouts and eviction for connections that wait on their client.

uvicorn times out only the idle period after a response. It has no timeout for a first request, headers, a body or a
write, and past its concurrency limit it rejects the new connections instead of the stalled ones.
"""

import asyncio
import socket
import sys
import time
from contextlib import suppress
from typing import cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from whynext.server import limits

CHECK_INTERVAL_SECONDS = 1.0
# For loading a model, and for a burst of connections that is accepted before the evicted ones are closed.
_SPARE_FILE_DESCRIPTORS = 4_096


class TimeoutProtocol(HttpToolsProtocol):
    """Closes a connection whose client is too slow, and the longest stalled one if there are too many."""

    max_connections = limits.MAX_CONNECTION_COUNT

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._last_progress_at = time.monotonic()
        self._body_byte_count = 0
        self._unsent_byte_count = 0
        self._timer = self.loop.call_later(CHECK_INTERVAL_SECONDS, self._check_timeouts)
        if len(self.connections) > self.max_connections:
            self._evict_connection()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        if len(self.pipeline) > limits.MAX_PIPELINED_REQUEST_COUNT:
            self._abort()

    def on_body(self, body: bytes) -> None:
        self._body_byte_count += len(body)
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._last_progress_at = time.monotonic()
        self._body_byte_count = 0
        super().on_response_complete()

    def _is_waiting_on_client(self) -> bool:
        """Return False only while the server owes the response to a complete request, and can write it."""
        if self.transport.get_write_buffer_size() > 0:
            return True
        if self.pipeline:
            return False
        return self.cycle is None or self.cycle.more_body or self.cycle.response_complete

    def _check_timeouts(self) -> None:
        now = time.monotonic()
        unsent_byte_count = self.transport.get_write_buffer_size()
        if unsent_byte_count != self._unsent_byte_count or not self._is_waiting_on_client():
            self._last_progress_at = now
        self._unsent_byte_count = unsent_byte_count
        if unsent_byte_count > 0:
            timeout = limits.WRITE_TIMEOUT_SECONDS
        else:
            body_seconds = min(self._body_byte_count, limits.MAX_BODY_BYTES) / limits.MIN_BODY_BYTES_PER_SECOND
            timeout = limits.REQUEST_TIMEOUT_SECONDS + body_seconds
        if now - self._last_progress_at > timeout:
            self._abort()
        else:
            self._timer = self.loop.call_later(CHECK_INTERVAL_SECONDS, self._check_timeouts)

    def _evict_connection(self) -> None:
        """Close the connection that has waited longest on its client. The new one is always a candidate."""
        connections = cast("set[TimeoutProtocol]", self.connections)
        candidates = (connection for connection in connections if connection._is_waiting_on_client())
        min(candidates, key=lambda connection: connection._last_progress_at)._abort()

    def _abort(self) -> None:
        self.connections.discard(self)
        if self.transport.is_closing() and self.transport.get_write_buffer_size() > 0:
            # uvloop ignores `abort` after `close`, which waits for the unsent bytes. This makes that write fail.
            with suppress(OSError), self.transport.get_extra_info("socket").dup() as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)
        self.transport.abort()


def create_protocol_class() -> type[TimeoutProtocol]:
    """Raise the process's limit on open files if needed, and return a protocol whose connections fit within it."""

    class BoundedProtocol(TimeoutProtocol):
        max_connections = min(limits.MAX_CONNECTION_COUNT, _raise_file_limit() // 2)

    return BoundedProtocol


def _raise_file_limit() -> int:
    """Return the number of files that the process may open, up to as many as the server needs."""
    required = limits.MAX_CONNECTION_COUNT + _SPARE_FILE_DESCRIPTORS
    if sys.platform == "win32":
        return required
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit == resource.RLIM_INFINITY or soft_limit >= required:
        return required
    new_limit = required if hard_limit == resource.RLIM_INFINITY else min(required, hard_limit)
    resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
    return new_limit
