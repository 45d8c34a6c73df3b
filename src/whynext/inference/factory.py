"""Creates the inference engine of a model's job."""

from whynext.inference.engine import Engine
from whynext.persistence import store
from whynext.persistence.artifact import ModelArtifact
from whynext.persistence.local import DirectoryPath
from whynext.persistence.version_files import report_corruption


def create_engine(artifact: ModelArtifact) -> Engine:
    """Return the engine for `artifact`. Only a sessions model imports PyTorch."""
    if artifact.manifest["job"] == "sessions":
        from whynext.inference.session_engine import SessionEngine

        return SessionEngine(artifact)
    from whynext.inference.kg_engine import KgEngine

    return KgEngine(artifact)


def load_engine(path: DirectoryPath) -> Engine:
    """Return the engine for the current version of the model directory at `path`."""
    artifact = store.read_artifact(path)
    with report_corruption(path):
        return create_engine(artifact)
