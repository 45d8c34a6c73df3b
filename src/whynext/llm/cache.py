"""A persistent cache of language model outputs, so that no model call is repeated."""

import hashlib
import os
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from whynext.errors import InputError
from whynext.utils.cluster import map_on_workers
from whynext.utils.progress import create_progress_bar

_READ_BATCH_SIZE = 20_000
_LOCK_TIMEOUT_SECONDS = 60
# A key is the request's digest followed by the namespace's, so one key range holds a request under every model.
_REQUEST_DIGEST_BYTES = 16
_NAMESPACE_DIGEST_BYTES = 8
# whynext 0.1.0 hashed namespace and request together. Such "legacy" keys are recognized by their length.
_LEGACY_KEY_BYTES = 32
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS calls (key BLOB PRIMARY KEY, answer BLOB NOT NULL)",
    "CREATE TABLE IF NOT EXISTS session_requests (session BLOB, request BLOB, PRIMARY KEY (session, request))"
    " WITHOUT ROWID",
)


def get_cache_directory() -> Path:
    return Path(os.environ.get("WHYNEXT_CACHE") or user_cache_path("whynext"))


@dataclass(frozen=True)
class VectorFunction:
    """A picklable model call, which may run on a cluster's worker."""

    compute: Callable[[list[str]], np.ndarray]
    """Maps texts to an array of shape (text_count, dimension) or (text_count,)."""
    get_precision: Callable[[], str]
    """Returns the numeric precision of `compute` on the machine that runs it."""

    def __call__(self, texts: list[str]) -> tuple[str, list[bytes]]:
        """Return the precision and one float32 row for each text. With no texts, the model is not loaded."""
        rows: Iterable[np.ndarray] = self.compute(texts).astype(np.float32) if texts else []
        return self.get_precision(), [row.tobytes() for row in rows]


class CallCache:
    """A SQLite map from (namespace, request) to a model's output. Requests and sessions are stored only as hashes.

    A namespace names everything else that the output depends on: model, revision, precision and prompt.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.path = path or get_cache_directory() / "calls.sqlite"

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with closing(sqlite3.connect(self.path, timeout=_LOCK_TIMEOUT_SECONDS)) as database, database:
                for statement in _SCHEMA:
                    database.execute(statement)
                yield database
        except (sqlite3.Error, OSError) as error:
            raise InputError(
                f"The call cache {self.path} cannot be used ({error}). "
                "Delete it, or set WHYNEXT_CACHE to another folder."
            ) from error

    def get_many(self, namespace: str, requests: Sequence[str]) -> list[bytes | None]:
        return self._read_values(_build_keys(namespace, requests))

    def put_many(self, namespace: str, requests: Sequence[str], values: Sequence[bytes]) -> None:
        rows = zip(_build_keys(namespace, requests), values, strict=True)
        with self._open_transaction() as database:
            database.executemany("INSERT OR REPLACE INTO calls VALUES (?, ?)", rows)

    def _read_values(self, keys: list[bytes]) -> list[bytes | None]:
        with self._open_transaction() as database:
            rows = [database.execute("SELECT answer FROM calls WHERE key = ?", (key,)).fetchone() for key in keys]
        return [row[0] if row else None for row in rows]

    def get_vectors(
        self, model_key: str, texts: Sequence[str], function: VectorFunction, *, description: str, batch_size: int
    ) -> np.ndarray:
        """Return an array of shape (len(texts), dimension), computing only the rows that are not cached."""
        text_indices = {text: index for index, text in enumerate(dict.fromkeys(texts))}
        vectors = np.zeros((0, 1), dtype=np.float32)

        def store_row(text: str, value: bytes) -> None:
            nonlocal vectors
            row = np.frombuffer(value, dtype=np.float32)
            if not len(vectors):
                vectors = np.empty((len(text_indices), len(row)), dtype=np.float32)
            vectors[text_indices[text]] = row

        [(precision, _)] = map_on_workers(function, [list[str]()])
        missing_texts = []
        for batch in _split_batches(list(text_indices), _READ_BATCH_SIZE):
            for text, value in zip(batch, self.get_many(f"{model_key} {precision}", batch), strict=True):
                if value:
                    store_row(text, value)
                else:
                    missing_texts.append(text)
        # Texts of similar length need the least padding.
        batches = _split_batches(sorted(missing_texts, key=len, reverse=True), batch_size)
        with create_progress_bar(description, len(missing_texts), "texts") as progress_bar:
            # A cluster's workers may differ, so each batch is stored under the precision that computed it.
            for (batch_precision, values), batch in zip(map_on_workers(function, batches), batches, strict=True):
                self.put_many(f"{model_key} {batch_precision}", batch, values)
                for text, value in zip(batch, values, strict=True):
                    store_row(text, value)
                progress_bar.update(len(batch))
        if len(text_indices) == len(texts):
            return vectors
        return vectors[[text_indices[text] for text in texts]]

    def link_sessions(self, session_keys: Sequence[str], requests: Sequence[str]) -> None:
        """Record that each request is about the corresponding session, so that `erase` finds it under any model."""
        rows = zip(map(_hash_text, session_keys), map(_hash_text, requests), strict=True)
        with self._open_transaction() as database:
            database.executemany("INSERT OR IGNORE INTO session_requests VALUES (?, ?)", rows)

    def get_session_values(self, session_keys: Iterable[str]) -> list[bytes]:
        """Return every output for the requests that are linked to these sessions."""
        query = "SELECT answer FROM calls WHERE key BETWEEN ? AND ?"
        with self._open_transaction() as database:
            key_ranges = map(_get_key_range, _find_linked_requests(database, session_keys))
            return [value for key_range in key_ranges for (value,) in database.execute(query, key_range)]

    def erase(self, session_keys: Sequence[str], requests: Iterable[str]) -> None:
        """Delete the outputs for these sessions and requests in every namespace, and all deleted bytes in the file."""
        with self._open_transaction() as database:
            request_digests = _find_linked_requests(database, session_keys) | set(map(_hash_text, requests))
            database.executemany("DELETE FROM calls WHERE key BETWEEN ? AND ?", map(_get_key_range, request_digests))
            session_digests = [(_hash_text(session_key),) for session_key in session_keys]
            database.executemany("DELETE FROM session_requests WHERE session = ?", session_digests)
            database.commit()
            # secure_delete is not enough: a page split leaves copies of rows in the page's unused space.
            database.execute("VACUUM")

    def get_legacy_values(self, namespace: str, requests: Sequence[str]) -> list[bytes | None]:
        return self._read_values(_build_legacy_keys(namespace, requests))

    def delete_legacy_values(self, namespace: str, requests: Sequence[str]) -> None:
        keys = [(key,) for key in _build_legacy_keys(namespace, requests)]
        with self._open_transaction() as database:
            database.executemany("DELETE FROM calls WHERE key = ?", keys)

    def rewrite_legacy_values(self, rewrite: Callable[[bytes], bytes | None]) -> None:
        """Replace each legacy value with `rewrite(value)`, or delete it if that is None."""
        deleted_rows = []
        changed_rows = []
        with self._open_transaction() as database:
            query = "SELECT key, answer FROM calls WHERE length(key) = ?"
            for key, value in database.execute(query, (_LEGACY_KEY_BYTES,)):
                new_value = rewrite(value)
                if new_value is None:
                    deleted_rows.append((key,))
                elif new_value != value:
                    changed_rows.append((new_value, key))
            database.executemany("DELETE FROM calls WHERE key = ?", deleted_rows)
            database.executemany("UPDATE calls SET answer = ? WHERE key = ?", changed_rows)


def _hash_text(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:_REQUEST_DIGEST_BYTES]


def _build_keys(namespace: str, requests: Sequence[str]) -> list[bytes]:
    suffix = _hash_text(namespace)[:_NAMESPACE_DIGEST_BYTES]
    return [_hash_text(request) + suffix for request in requests]


def _build_legacy_keys(namespace: str, requests: Sequence[str]) -> list[bytes]:
    return [hashlib.sha256(f"{namespace}\0{request}".encode()).digest() for request in requests]


def _get_key_range(request_digest: bytes) -> tuple[bytes, bytes]:
    return request_digest, request_digest + b"\xff" * _NAMESPACE_DIGEST_BYTES


def _find_linked_requests(database: sqlite3.Connection, session_keys: Iterable[str]) -> set[bytes]:
    query = "SELECT request FROM session_requests WHERE session = ?"
    return {digest for key in session_keys for (digest,) in database.execute(query, (_hash_text(key),))}


def _split_batches(texts: list[str], batch_size: int) -> list[list[str]]:
    return [texts[start : start + batch_size] for start in range(0, len(texts), batch_size)]
