"""The state behind the routes of one model directory, and how a route runs work on the model's thread."""

import asyncio
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from fastapi import HTTPException, Request

from whynext.server.auth import AccessPolicy
from whynext.server.authorization import Caller
from whynext.server.batcher import Worker
from whynext.server.log_capture import collect_notes
from whynext.server.metrics import Metrics
from whynext.server.model_loader import LoadedModel, ModelLoader

_CLIENT_CLOSED_REQUEST = 499  # nginx's status for this. Only the metrics see it.


class Service:
    """The access policy, model, worker thread and metrics of one served directory."""

    def __init__(self, directory: Path, access: AccessPolicy) -> None:
        self.access = access
        self.model_loader = ModelLoader(directory, access.grants)
        self.worker = Worker()
        self.metrics = Metrics(self.model_loader, self.worker)

    def close(self) -> None:
        self.model_loader.close()
        self.worker.close()


def get_service(request: Request) -> Service:
    return request.app.state.service


def get_caller(request: Request) -> Caller:
    return request.state.caller


async def run_on_worker[Result](request: Request, work: Callable[[LoadedModel], Result]) -> tuple[Result, list[str]]:
    """Run `work` on the model's thread, and return its result and the notes that this caller may read."""
    service = get_service(request)

    def run_with_notes() -> tuple[Result, list[str]]:
        with collect_notes() as notes:
            return work(service.model_loader.current), get_visible_notes(notes, request)

    return await run_while_connected(request, service.worker.run_function(run_with_notes))


async def run_while_connected[Result](request: Request, work: Coroutine[Any, Any, Result]) -> Result:
    """Await `work`, and cancel it if the client disconnects first. The request's body must have been read."""
    work_task = asyncio.create_task(work)
    disconnect_task = asyncio.create_task(_wait_for_disconnect(request))
    try:
        await asyncio.wait([work_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
        if work_task.done():
            return work_task.result()
        disconnect_task.result()  # Raises if the body was too large.
        raise HTTPException(_CLIENT_CLOSED_REQUEST, "The client closed the connection.")
    finally:
        work_task.cancel()
        disconnect_task.cancel()


async def _wait_for_disconnect(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def get_visible_notes(notes: list[str], request: Request) -> list[str]:
    """Notes can quote any part of the model, so a supplier gets none."""
    return notes if get_caller(request).supplier is None else []
