"""The one thread that runs the model, and its round-robin queue.

More threads would only contend for the GIL. Each request gets a short turn and then goes to the back of the queue if it
has queries left, so a batch delays other requests by one turn. Single queries that wait with the same options share a
turn, since one pass over them costs far less than a pass for each.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from fastapi import HTTPException

from whynext.server import limits


def _build_busy_error() -> HTTPException:
    return HTTPException(503, "The server is busy. Try again in a second.", {"Retry-After": "1"})


@dataclass(eq=False)
class _Job:
    """One request's work. Its future stays pending until the last turn, so that it can be cancelled between turns."""

    inputs: Sequence[Any]
    process: Callable[[Sequence[Any]], list[Any]]
    merge_key: object | None
    outputs: list[Any] = field(default_factory=list)
    future: Future = field(default_factory=Future)
    queued_at: float = field(default_factory=time.monotonic)

    def finish(self) -> None:
        with suppress(InvalidStateError):  # It was cancelled during its turn.
            self.future.set_result(self.outputs)

    def fail(self, error: Exception) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)


class Worker:
    """Runs jobs on one thread.

    Attributes:
        waiting: The total weight of the unfinished jobs.
    """

    def __init__(self) -> None:
        self.waiting = 0
        self._job_count = 0
        self._executor = ThreadPoolExecutor(1, "whynext-model")
        self._queue: deque[_Job] = deque()
        self._lock = threading.Lock()
        self._is_draining = False

    async def run_function[Output](self, function: Callable[[], Output]) -> Output:
        """Run `function` in one turn, and return its result."""
        [output] = await self.run_job([None], lambda _: [function()])
        return output

    async def run_job[Input, Output](
        self,
        inputs: Sequence[Input],
        process: Callable[[Sequence[Input]], list[Output]],
        *,
        merge_key: object | None = None,
        weight: int = 1,
    ) -> list[Output]:
        """Process `inputs` in as many turns as they need. Cancelling the call drops the turns that have not started.

        Args:
            inputs: At least one.
            process: Runs one turn. It returns the outputs of the first input and of as many more as fit in a turn.
            merge_key: Jobs of one input with equal keys share a turn, so their `process` must be equivalent.
            weight: The job's cost, in queries.

        Returns:
            One output for each input, in order.

        Raises:
            HTTPException: With status 503, if the queue is full or the job waited too long for a turn.
        """
        # Heavy jobs have their own budget, so that a few batches cannot lock out single queries.
        exceeds_budget = weight > 1 and self.waiting + weight > limits.MAX_QUEUE_SIZE
        if exceeds_budget or self._job_count >= limits.MAX_QUEUE_SIZE:
            raise _build_busy_error()
        job = _Job(inputs, process, merge_key if len(inputs) == 1 else None)
        with self._lock:
            self._queue.append(job)
            if not self._is_draining:
                self._executor.submit(self._drain_queue)
                self._is_draining = True
        self.waiting += weight
        self._job_count += 1
        try:
            return await asyncio.wrap_future(job.future)
        finally:
            self.waiting -= weight
            self._job_count -= 1

    def close(self) -> None:
        """Cancel the waiting jobs, and wait for the current turn."""
        with self._lock:
            for job in self._queue:
                job.future.cancel()
        self._executor.shutdown()

    def _drain_queue(self) -> None:
        while jobs := self._select_next_jobs():
            self._run_turn(jobs)

    def _select_next_jobs(self) -> list[_Job]:
        """Return the first live job and those that can share its turn. All of them stay in the queue."""
        with self._lock:
            now = time.monotonic()
            for job in self._queue:
                if now - job.queued_at > limits.QUEUE_TIMEOUT_SECONDS:
                    job.fail(_build_busy_error())
            self._queue = deque(job for job in self._queue if not job.future.done())
            if not self._queue:
                self._is_draining = False
                return []
            first_job = self._queue[0]
            if first_job.merge_key is None:
                return [first_job]
            return [job for job in self._queue if job.merge_key == first_job.merge_key]

    def _run_turn(self, jobs: list[_Job]) -> None:
        owners = [job for job in jobs for _ in job.inputs[len(job.outputs) :]]
        inputs = [value for job in jobs for value in job.inputs[len(job.outputs) :]]
        try:
            outputs = jobs[0].process(inputs)
        except BaseException as error:  # A panic in Polars is no Exception, and its callers must not wait forever.
            for job in jobs:
                job.fail(error if isinstance(error, Exception) else RuntimeError(repr(error)))
            return
        for job, output in zip(owners, outputs, strict=False):
            job.outputs.append(output)
            if len(job.outputs) == len(job.inputs):
                job.finish()
        if not jobs[0].future.done():
            jobs[0].queued_at = time.monotonic()
            with self._lock:
                self._queue.rotate(-1)
