"""Converts a checkpoint to ONNX once, into the cache directory."""

import shutil
from hashlib import sha256
from pathlib import Path

from filelock import FileLock

from whynext.llm.cache import get_cache_directory
from whynext.llm.hub import ModelFiles
from whynext.llm.onnx.constants import TOKEN_CAPACITY
from whynext.utils.progress import log

_FORMAT_VERSION = 2
_DIRECTORY_NAME_LENGTH = 16


def _get_converted_directory(identity: str) -> Path:
    digest = sha256(f"{identity} {_FORMAT_VERSION} {TOKEN_CAPACITY}".encode()).hexdigest()
    return get_cache_directory() / "converted" / digest[:_DIRECTORY_NAME_LENGTH]


def convert_to_onnx(files: ModelFiles) -> Path:
    """Return the directory of the model's ONNX graph, and export the graph on first use.

    The directory is created by an atomic rename, so it is complete if it exists.
    """
    output_directory = _get_converted_directory(files.identity)
    if output_directory.is_dir():
        return output_directory
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(output_directory.with_suffix(".lock")):
        legacy_directory = _get_converted_directory(files.legacy_identity)
        if legacy_directory.is_dir() and not output_directory.is_dir():
            legacy_directory.rename(output_directory)
        if not output_directory.is_dir():
            from whynext.llm.onnx.export import export_onnx_graph

            log.info("Preparing %s for this machine (first use only).", files.name)
            temporary_directory = output_directory.with_suffix(".partial")
            temporary_directory.mkdir(exist_ok=True)
            try:
                export_onnx_graph(files.directory, temporary_directory)
                temporary_directory.rename(output_directory)
            finally:
                shutil.rmtree(temporary_directory, ignore_errors=True)
    return output_directory
