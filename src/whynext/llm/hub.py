"""Finds a pretrained model's files, downloading them on first use."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from whynext.errors import InputError
from whynext.llm.cache import get_cache_directory
from whynext.llm.fingerprint import compute_fingerprint, compute_legacy_fingerprint
from whynext.utils.atomic_write import write_text
from whynext.utils.formatting import format_error_reason
from whynext.utils.progress import log

PINNED_REVISIONS = {
    "HuggingFaceTB/SmolLM3-3B": "fcdab600285a1a9288ed2b08a38e2499bb9cca79",
    "google/flan-t5-large": "0613663d0d48ea86ba8cb3d7a44f0f65dc596a2a",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
}
"""The commits of the default models, to which the prompts and thresholds are calibrated."""
_CONFIG_PATTERNS = ["*.json", "*.txt", "*.model", "*.jinja"]
# In order of preference: Vera has only the second. transformers loads only tensors from it, and runs no code.
_WEIGHT_PATTERNS = ("*.safetensors", "pytorch_model*.bin")
_IGNORED_PATTERNS = ["onnx/*", "openvino/*", "runs/*"]
_RECEIPT_NAME_LENGTH = 16


@dataclass(frozen=True)
class ModelFiles:
    directory: Path
    identity: str
    """`name@commit` for a hub model, or `local@fingerprint` for a directory. It changes whenever the weights do."""
    name: str
    legacy_identity: str
    """The identity that whynext 0.1.0 gave these files."""

    def __reduce__(self) -> tuple:
        """Pickle by name, so that a worker locates its own copy of the model."""
        is_local = Path(self.name).expanduser().is_dir()
        name = resolve_model_name(self.name) if is_local else self.identity
        return _locate_identical_model, (name, self.identity)


def _locate_identical_model(name: str, identity: str) -> ModelFiles:
    files = locate_model(name)
    if files.identity != identity:
        raise InputError(f"A worker has {files.identity} in place of {identity}. Give every machine the same model.")
    return files


def resolve_model_name(name: str) -> str:
    """Return the form of `name` to save: a directory's absolute path, or a hub model's name unchanged."""
    directory = Path(name).expanduser()
    return str(directory.resolve()) if directory.is_dir() else name


def locate_model(name: str) -> ModelFiles:
    """Find a model's files. Once a model is downloaded, the network is not used again.

    Args:
        name: A directory, or a Hugging Face model as `name` or `name@revision`. The revision is a commit, tag or
            branch. It defaults to the pinned commit if there is one, and otherwise to the main branch.

    Returns:
        The directory that holds the files, and their identity.

    Raises:
        InputError: The model cannot be read or downloaded.
    """
    directory = Path(name).expanduser()
    if directory.is_dir():
        return _identify_directory(directory, name)
    repository, revision = _parse_name(name)
    snapshot = _find_snapshot(repository, revision)
    if snapshot is None:
        snapshot = _download_snapshot(repository, revision)
        for receipt_revision in (revision, snapshot.name):
            receipt_path = _get_receipt_path(repository, receipt_revision)
            receipt_path.parent.mkdir(parents=True, exist_ok=True)
            write_text(receipt_path, [str(snapshot)])
    identity = f"{repository}@{snapshot.name}"
    return ModelFiles(snapshot, identity, name, identity)


def apply_recorded_revision(name: str, identity: str | None) -> str:
    """Return `identity` if it names a revision of the hub model `name`, and otherwise `name`."""
    repository = name.partition("@")[0]
    if identity is None or Path(name).expanduser().is_dir():
        return name
    return identity if identity.partition("@")[0] == repository else name


def prefer_recorded_revision(name: str, identity: str | None) -> str:
    """Return the revision of `name` that a saved model used if it is already downloaded, and otherwise `name`."""
    recorded_name = apply_recorded_revision(name, identity)
    if recorded_name != name and _find_snapshot(*_parse_name(recorded_name)):
        return recorded_name
    return name


def _identify_directory(directory: Path, name: str) -> ModelFiles:
    try:
        identity = f"local@{compute_fingerprint(directory)}"
        legacy_identity = f"{directory.resolve().name}@{compute_legacy_fingerprint(directory)}"
    except OSError as error:
        raise InputError(f"The model directory {name!r} cannot be read ({error}). Check its permissions.") from error
    return ModelFiles(directory, identity, name, legacy_identity)


def _parse_name(name: str) -> tuple[str, str | None]:
    """Return the repository and the revision, which is None for the main branch of a model without a pin."""
    repository, separator, revision = name.partition("@")
    if not separator:
        return repository, PINNED_REVISIONS.get(repository)
    if not repository or not revision:
        raise InputError(f"Invalid model name {name!r}. Expected a directory, NAME or NAME@REVISION.")
    if Path(repository).expanduser().is_dir():
        raise InputError(f"The model {repository!r} is a directory, which has no revisions. Remove '@{revision}'.")
    return repository, revision


def _get_receipt_path(repository: str, revision: str | None) -> Path:
    """A receipt holds a finished download's path. The hub's cache cannot tell it from an interrupted one offline."""
    name = f"{repository}@{revision}" if revision else repository
    return get_cache_directory() / "downloads" / hashlib.sha256(name.encode()).hexdigest()[:_RECEIPT_NAME_LENGTH]


def _read_receipt(repository: str, revision: str | None) -> Path | None:
    receipt_path = _get_receipt_path(repository, revision)
    if not receipt_path.is_file():
        return None
    snapshot = Path(receipt_path.read_text("utf-8"))
    has_weights = any(any(snapshot.rglob(pattern)) for pattern in _WEIGHT_PATTERNS)
    return snapshot if has_weights else None


def _find_snapshot(repository: str, revision: str | None) -> Path | None:
    if snapshot := _read_receipt(repository, revision):
        return snapshot
    # A download of the main branch may be the requested commit.
    snapshot = _read_receipt(repository, None)
    return snapshot if snapshot and snapshot.name == revision else None


def _download_snapshot(repository: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    name = f"{repository}@{revision}" if revision else repository
    log.info("Fetching the model %s (first use only).", name)
    try:
        for pattern in _WEIGHT_PATTERNS:
            snapshot = snapshot_download(
                repository,
                revision=revision,
                allow_patterns=[*_CONFIG_PATTERNS, pattern],
                ignore_patterns=_IGNORED_PATTERNS,
            )
            if any(Path(snapshot).rglob(pattern)):
                return Path(snapshot)
    except Exception as error:
        reason = format_error_reason(error)
        raise InputError(
            f"The model {name!r} is not a directory and could not be downloaded from Hugging Face ({reason}). "
            "Check the name, the revision and the network, or give a directory that holds the model."
        ) from error
    raise InputError(f"The model {name!r} has no safetensors or PyTorch weights. Choose a model that has them.")
