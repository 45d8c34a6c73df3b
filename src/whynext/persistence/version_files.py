"""Writes and reads the files of one immutable version of a model directory."""

import json
import os
import shutil
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from safetensors import SafetensorError
from safetensors import numpy as safetensors
from scipy import sparse

from whynext.errors import CorruptModelError, InputError
from whynext.graph.store import Graph
from whynext.io.remote import RemoteNotFoundError, RemotePath
from whynext.persistence import format_1
from whynext.persistence.artifact import ModelArtifact
from whynext.persistence.decisions import Decisions

FORMAT = 2
MANIFEST_FILE = "manifest.json"
DECISIONS_FILE = "decisions.json"
ROWS_DIRECTORY = "rows"
_EDGES_FILE = "edges.parquet"
_ARRAYS_FILE = "arrays.safetensors"
_MANIFEST_CHECKSUM_KEY = "manifest_checksum"
_SPARSE_COMPONENTS = ("data", "indices", "indptr", "shape")
_CHECKSUM_CHUNK_BYTES = 4 << 20
_POLARS_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)
MAX_LOADED_EDGE_BYTES = 256 << 20
"""A larger edge file stays on disk and is scanned."""

type Location = Path | RemotePath
type Manifest = dict[str, Any]


def write_version(version: Path, artifact: ModelArtifact) -> None:
    """Write `artifact` into the new directory `version`. The manifest is written last."""
    rows = artifact.load_training_tables()
    (version / ROWS_DIRECTORY).mkdir(parents=True)
    graph = artifact.graph
    graph.scan_edges().sink_parquet(version / _EDGES_FILE)
    for name, table in ({"nodes": graph.nodes, "aliases": graph.aliases} | artifact.tables).items():
        table.write_parquet(version / f"{name}.parquet")
    row_checksums = {}
    for name, table in rows.items():
        file = version / ROWS_DIRECTORY / f"{name}.parquet"
        table.write_parquet(file)
        row_checksums[name] = _compute_file_checksum(file)
    safetensors.save_file(_flatten_sparse_arrays(artifact.arrays), version / _ARRAYS_FILE)
    shutil.copymode(version / "nodes.parquet", version / _ARRAYS_FILE)
    if artifact.decisions:
        (version / DECISIONS_FILE).write_text(artifact.decisions.model_dump_json(indent=1), encoding="utf-8")
    manifest = artifact.manifest | {
        "format": FORMAT,
        "node_types": list(graph.vocabularies),
        "tables": list(artifact.tables),
        "rows": list(rows),
        "checksums": {file.name: _compute_file_checksum(file) for file in sorted(version.glob("*.*"))},
        "row_checksums": row_checksums,
    }
    manifest[_MANIFEST_CHECKSUM_KEY] = _compute_manifest_checksum(manifest)
    (version / MANIFEST_FILE).write_text(json.dumps(manifest, indent=2, ensure_ascii=False), encoding="utf-8")


def read_manifest(version: Location) -> Manifest:
    """Return the verified manifest of `version`, in the format that it was saved in."""
    manifest = json.loads((version / MANIFEST_FILE).read_bytes())
    if manifest["format"] > FORMAT:
        raise InputError(f"{version} was saved by a newer whynext, in format {manifest['format']}. Upgrade whynext.")
    if manifest["format"] > 1:
        saved_checksum = manifest.pop(_MANIFEST_CHECKSUM_KEY)
        _verify_checksum(MANIFEST_FILE, _compute_manifest_checksum(manifest), saved_checksum)
    return manifest


def read_decisions(version: Location, manifest: Manifest | None) -> Decisions:
    """Return the decisions of `version`. `manifest` is None if it is unreadable, which need not lose them."""
    file = version / DECISIONS_FILE
    if manifest is None:
        return Decisions.model_validate_json(file.read_bytes()) if file.exists() else Decisions()
    if manifest["format"] == 1:
        return format_1.read_decisions(version, manifest)
    if DECISIONS_FILE not in manifest["checksums"]:
        return Decisions()
    data = file.read_bytes()
    _verify_checksum(DECISIONS_FILE, zlib.crc32(data), manifest["checksums"][DECISIONS_FILE])
    return Decisions.model_validate_json(data)


def read_version(version: Path, manifest: Manifest, decisions: Decisions) -> ModelArtifact:
    """Return the verified artifact of `version`, without its training rows."""
    for name, checksum in manifest["checksums"].items():
        _verify_checksum(name, _compute_file_checksum(version / Path(name).name), checksum)
    if manifest["format"] == 1:
        manifest = format_1.migrate_manifest(manifest)
    tables = {name: _read_table(version / f"{name}.parquet") for name in manifest["tables"]}
    # Mapping the file would hold it in memory twice.
    arrays = _restore_sparse_arrays(safetensors.load_file(version / _ARRAYS_FILE, backend="pread"))
    return ModelArtifact(manifest, _read_graph(version, manifest["node_types"]), arrays, tables, decisions=decisions)


def read_rows(version: Location, manifest: Manifest, graph: Graph) -> dict[str, pl.DataFrame]:
    """Return the verified training rows of `version`, from which `graph` was built."""
    rows = {}
    for name in manifest["rows"]:
        data = (version / ROWS_DIRECTORY / f"{Path(name).name}.parquet").read_bytes()
        if manifest["format"] > 1:
            _verify_checksum(f"{ROWS_DIRECTORY}/{name}.parquet", zlib.crc32(data), manifest["row_checksums"][name])
        rows[name] = pl.read_parquet(data)
    if manifest["format"] == 1:
        format_1.verify_rows(rows, manifest, graph)
    return rows


@contextmanager
def report_corruption(directory: object) -> Iterator[None]:
    """Convert whatever a corrupt model in `directory` raises into CorruptModelError."""
    try:
        yield
    except (FileNotFoundError, RemoteNotFoundError) as error:
        raise _build_corruption_error(directory, "a file is missing") from error
    except InputError:
        raise
    except json.JSONDecodeError as error:
        raise _build_corruption_error(directory, "a .json file in it is truncated or changed") from error
    except PermissionError as error:
        raise InputError(f"The model in {directory} cannot be read ({error}). Check its permissions.") from error
    except (OSError, ValueError, LookupError, TypeError, SafetensorError, *_POLARS_ERRORS) as error:
        raise _build_corruption_error(directory, error) from error


def _build_corruption_error(directory: object, reason: object) -> CorruptModelError:
    return CorruptModelError(f"The model in {directory} is damaged ({reason}). Restore it from a copy, or fit again.")


def _read_table(file: Path) -> pl.DataFrame:
    return pl.read_parquet(file.read_bytes())


def _read_graph(version: Path, node_types: list[str]) -> Graph:
    nodes = _read_table(version / "nodes.parquet")
    aliases = _read_table(version / "aliases.parquet")
    edge_file = version.absolute() / _EDGES_FILE
    if edge_file.stat().st_size <= MAX_LOADED_EDGE_BYTES:
        return Graph.from_tables(node_types, nodes, _read_table(edge_file), aliases)
    # An open descriptor keeps the edges readable after a later save has deleted this version.
    descriptor = os.open(edge_file, os.O_RDONLY)
    descriptor_path = Path(f"/proc/self/fd/{descriptor}")
    graph = Graph.from_tables(node_types, nodes, descriptor_path if descriptor_path.exists() else edge_file, aliases)
    weakref.finalize(graph, os.close, descriptor)
    return graph


def _compute_file_checksum(file: Path) -> int:
    checksum = 0
    with file.open("rb") as stream:
        while chunk := stream.read(_CHECKSUM_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _compute_manifest_checksum(manifest: Manifest) -> int:
    return zlib.crc32(json.dumps(manifest).encode())


def _verify_checksum(name: str, actual: int, expected: int) -> None:
    if actual != expected:
        raise ValueError(f"{name} does not match its checksum")


def _flatten_sparse_arrays(arrays: dict[str, Any]) -> dict[str, np.ndarray]:
    """Replace each CSR matrix `name` with the dense arrays `name#data`, `name#indices` and so on."""
    dense: dict[str, Any] = {}
    for name, array in arrays.items():
        if sparse.issparse(array):
            dense |= {f"{name}#{component}": getattr(array, component) for component in _SPARSE_COMPONENTS}
        else:
            dense[name] = array
    return {name: np.ascontiguousarray(array) for name, array in dense.items()}


def _restore_sparse_arrays(arrays: dict[str, Any]) -> dict[str, Any]:
    for name in [name.removesuffix("#shape") for name in arrays if name.endswith("#shape")]:
        *components, shape = (arrays.pop(f"{name}#{component}") for component in _SPARSE_COMPONENTS)
        arrays[name] = sparse.csr_array(tuple(components), tuple(shape))
        arrays[name].check_format()  # SciPy's kernels trust the indices.
    return arrays
