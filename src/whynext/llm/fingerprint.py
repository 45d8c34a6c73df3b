"""A hash of a local model's content, which is the same for every copy of its directory."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from whynext.errors import InputError
from whynext.llm.cache import get_cache_directory
from whynext.utils.atomic_write import write_text

_FINGERPRINT_LENGTH = 16
_MIN_MEMOIZED_BYTES = 4 << 20
# Hidden files, documentation, other frameworks' weights and training state do not change a model's outputs.
_IGNORED_NAMES = (
    *(".*", "readme*", "license*", "*.md", "thumbs.db", "desktop.ini"),
    *("*.h5", "*.msgpack", "*.ot", "*.onnx", "*.gguf", "onnx", "openvino"),
    *("optimizer.*", "scheduler.*", "rng_state*", "checkpoint-*", "runs", "eval"),
)


def compute_fingerprint(model_directory: Path) -> str:
    """Hash the relative path and content of each model file. Large files are read only when they have changed."""
    # Only sentence-transformers models have modules in subdirectories.
    paths = _list_model_files(model_directory, recursive=(model_directory / "modules.json").is_file())
    digests = {path.relative_to(model_directory).as_posix(): _get_file_digest(path) for path in paths}
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()[:_FINGERPRINT_LENGTH]


def compute_legacy_fingerprint(model_directory: Path) -> str:
    """Hash names, sizes and modification times, as whynext 0.1.0 did for its cache keys and tuned scorers."""
    paths = [path for path in sorted(model_directory.iterdir()) if path.exists()]
    entries = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return hashlib.sha256(repr(entries).encode()).hexdigest()[:_FINGERPRINT_LENGTH]


def _list_model_files(directory: Path, *, recursive: bool) -> Iterator[Path]:
    for path in directory.iterdir():
        if any(fnmatch(path.name.lower(), pattern) for pattern in _IGNORED_NAMES):
            continue
        if path.is_file():
            yield path
        elif recursive and path.is_dir():
            yield from _list_model_files(path, recursive=True)


def _get_file_digest(path: Path) -> str:
    status = path.stat()
    if status.st_size < _MIN_MEMOIZED_BYTES:
        return _hash_file(path)
    # The change time reveals a rewrite that restores the modification time, as `cp -p` does.
    signature = repr((str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    memo_path = get_cache_directory() / "digests" / hashlib.sha256(signature.encode()).hexdigest()
    with suppress(OSError):
        if digest := memo_path.read_text("utf-8"):
            return digest
    digest = _hash_file(path)
    with suppress(OSError, InputError):  # A read-only cache directory only costs time.
        get_cache_directory().mkdir(parents=True, exist_ok=True, mode=0o700)
        memo_path.parent.mkdir(exist_ok=True)
        write_text(memo_path, [digest])
    return digest


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
