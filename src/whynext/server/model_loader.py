"""Loads the served model, and swaps in each new version after loading and testing it beside the current one."""

import gc
import json
import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import polars as pl

from whynext.api.recommender import Recommender, load
from whynext.errors import InputError
from whynext.inference.graph_search import GraphBrowser
from whynext.inference.id_lookup import suggest_similar_ids
from whynext.persistence.local import POINTER_FILE
from whynext.server.auth import Grant
from whynext.server.authorization import find_open_node_types
from whynext.server.log_capture import collect_notes
from whynext.utils.formatting import format_count
from whynext.utils.memory import release_memory

log = logging.getLogger("whynext.server")
POLL_INTERVAL_SECONDS = 1.0
# A version may look damaged only because it is still being copied.
RETRY_SECONDS = 30.0
NO_EMBEDDER_MESSAGE = "Products for an intention need the fit's embedding model, which could not be loaded."
_STALE_MESSAGE = "The folder's newest version could not be loaded, so version {} is still served."
_LOAD_ERRORS = (Exception, pl.exceptions.PanicException)


@dataclass(frozen=True, eq=False)
class LoadedModel:
    """One version of the model, ready to serve."""

    number: int
    saved_at: float
    """The modification time of the pointer file, in Unix time."""
    model: Recommender
    browser: GraphBrowser
    lacks_embedder: bool
    open_node_types: frozenset[str]
    """The node types that may be shown without a token."""
    orphaned_grants: frozenset[Grant]
    """The grants that are limited to a supplier which this version lacks."""

    @property
    def job(self) -> str:
        return self.model.artifact.manifest["job"]


class ModelLoader:
    """A request reads `current` once, and so is answered by one version throughout."""

    def __init__(self, directory: Path, grants: Sequence[Grant]) -> None:
        """Load the current version.

        Raises:
            InputError: If the model cannot be loaded, or one of `grants` is limited to a supplier that it lacks.
        """
        self.directory = directory
        self._last_pointer_state = _read_pointer_state(directory)
        self._grants = grants
        self.current = _load_version(directory, grants)
        self._reject_orphaned_grants()
        self._failed_at: float | None = None
        self._stop_event = threading.Event()
        self._polling_thread = threading.Thread(target=self._poll, name="whynext-versions", daemon=True)

    @property
    def is_stale(self) -> bool:
        return self._failed_at is not None

    def list_problems(self) -> list[str]:
        """Return the public messages for /healthz. Their causes can quote the data, so they go only to the log."""
        problems = []
        if self.is_stale:
            problems.append(_STALE_MESSAGE.format(self.current.number))
        if self.current.lacks_embedder:
            problems.append(NO_EMBEDDER_MESSAGE)
        if self.current.orphaned_grants:
            token_count = format_count(len(self.current.orphaned_grants), "token")
            problems.append(f"The served version lacks the supplier of {token_count}.")
        return [f"{problem} The server's log has the cause." for problem in problems]

    def start_polling(self) -> None:
        _collect_garbage()
        self._polling_thread.start()

    def close(self) -> None:
        self._stop_event.set()
        if self._polling_thread.is_alive():
            self._polling_thread.join()

    def refresh(self) -> bool:
        """Load the directory's current version if it is new, and return whether it is now served."""
        pointer_state = _read_pointer_state(self.directory)
        is_new = pointer_state != self._last_pointer_state
        self._last_pointer_state = pointer_state
        is_retry_due = self._failed_at is not None and time.monotonic() - self._failed_at >= RETRY_SECONDS
        if not is_new and not is_retry_due:
            return False
        try:
            self.current = _load_version(self.directory, self._grants, self.current.job)
        except _LOAD_ERRORS as error:
            self._failed_at = time.monotonic()
            log.log(
                logging.ERROR if is_new else logging.DEBUG, "%s %s", _STALE_MESSAGE.format(self.current.number), error
            )
            return False
        self._failed_at = None
        log.info("Now serving version %d of %s.", self.current.number, self.directory)
        # The version is served regardless, or a token would keep a forgotten firm's data online. Its id is not logged.
        for grant in self._list_orphaned_grants():
            log.error(
                "Version %d lacks the supplier of the token in %s, so that token now gets status 403. "
                "Remove or correct the line before the next start.",
                self.current.number,
                grant.source,
            )
        return True

    def _list_orphaned_grants(self) -> list[Grant]:
        """Return the current version's orphaned grants in the token file's order."""
        return [grant for grant in self._grants if grant in self.current.orphaned_grants]

    def _reject_orphaned_grants(self) -> None:
        orphaned_grants = self._list_orphaned_grants()
        if not orphaned_grants:
            return
        if self.current.job != "prospects":
            raise InputError(
                f"A token is limited to a supplier, and {self.directory} is not a prospects model. Use * for it."
            )
        suppliers = self.current.model.graph.vocabularies["supplier"]
        messages = []
        for grant in orphaned_grants:
            message = f"The token in {grant.source} is for the supplier {grant.supplier!r}, which the model lacks."
            messages.append(f"{message} {suggest_similar_ids(suppliers, str(grant.supplier))}".strip())
        raise InputError("\n".join([*messages, "Correct each id, or remove its line."]))

    def _poll(self) -> None:
        was_swapped = False
        while not self._stop_event.wait(POLL_INTERVAL_SECONDS):
            if was_swapped:
                _collect_garbage()
            was_swapped = self.refresh()


def _collect_garbage() -> None:
    """Free the previous model's reference cycles, and freeze the rest so that later collections stall no request."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    release_memory()


def _read_pointer_state(directory: Path) -> _PointerState | None:
    pointer = directory / POINTER_FILE
    try:
        return _PointerState(pointer.stat().st_mtime_ns, pointer.read_bytes())
    except OSError:
        return None


def _load_version(directory: Path, grants: Sequence[Grant], job: str | None = None) -> LoadedModel:
    pointer_state = _read_pointer_state(directory)
    model = load(directory)
    if pointer_state is None or pointer_state != _read_pointer_state(directory):
        return _load_version(directory, grants, job)
    if job not in (None, model.artifact.manifest["job"]):
        raise InputError(f"It is not a {job} model, which callers expect. Start the server again to change jobs.")
    browser = GraphBrowser(model.engine)
    with collect_notes():
        try:
            _warm_up(model, browser)
        except _LOAD_ERRORS as error:
            raise InputError(f"The model in {directory} is damaged ({error}). Restore it, or fit again.") from error
        lacks_embedder = "intention" in model.graph.vocabularies and not _can_embed(model)
        orphaned_grants = frozenset(grant for grant in grants if _is_orphaned(grant, model))
    return LoadedModel(
        number=int(json.loads(pointer_state.content)["current"]),
        saved_at=pointer_state.modified_at_ns / 1e9,
        model=model,
        browser=browser,
        lacks_embedder=lacks_embedder,
        open_node_types=find_open_node_types(model.artifact.manifest["job"], model.graph),
        orphaned_grants=orphaned_grants,
    )


class _PointerState(NamedTuple):
    """The time is part of the state because a recreated directory starts again from version 1."""

    modified_at_ns: int
    content: bytes


def _is_orphaned(grant: Grant, model: Recommender) -> bool:
    """Return whether the grant is limited to a supplier that the model has no list for."""
    if grant.supplier is None:
        return False
    if model.query_type != "supplier":
        return True
    try:
        # Not a lookup among the suppliers: a firm of the master file that has sold nothing also has a list.
        model.engine.resolve_query(grant.supplier)
    except InputError:
        return True
    return False


def _warm_up(model: Recommender, browser: GraphBrowser) -> None:
    """Run one query of each type, which builds the lazy lookup tables and proves that the model works."""
    key = model.graph.vocabularies[model.query_type].ids[0]
    target = model.graph.vocabularies[model.target_type].ids[0]
    model.recommend(key)
    if model.query_type == "supplier":
        model.recommend(customers=[target])
    else:
        model.recommend(items=[target])
    if "intention" in model.graph.vocabularies:
        model.intentions.session(items=[target])
    browser.search(target)
    browser.list_filters(public=True)


def _can_embed(model: Recommender) -> bool:
    try:
        model.intentions.products("text that names no intention, and so is embedded")
    except Exception as error:
        log.warning("%s %s", NO_EMBEDDER_MESSAGE, error)
        return False
    return True
