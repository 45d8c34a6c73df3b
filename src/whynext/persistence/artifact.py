"""The in-memory form of a saved model."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from whynext.graph.store import Graph
from whynext.persistence.decisions import Decisions


@dataclass(frozen=True)
class ModelArtifact:
    """All that a fitted model consists of."""

    manifest: dict[str, Any]
    graph: Graph
    arrays: dict[str, Any]
    """Dense or sparse."""
    tables: dict[str, pl.DataFrame]
    load_training_tables: Callable[[], dict[str, pl.DataFrame]] = dict
    """Returns the training rows. Recommending never reads them."""
    decisions: Decisions = field(default_factory=Decisions)
    """The user decisions that the graph and the rows already reflect."""
    address: str = ""
    """The directory that this version was read from, if it is unchanged since."""
    source_uris: frozenset[str] = frozenset()
    """The directories that held this model or an ancestor. Saving there requires that they still hold one."""
    saved_uris: set[str] = field(default_factory=set)
    """The directories that this model was saved to."""


def derive_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return the manifest of a model that is derived from this one."""
    return manifest | {"history": [*manifest["history"], uuid.uuid4().hex[:12]]}


def derive_artifact(parent: ModelArtifact, changed: ModelArtifact, decisions: Decisions) -> ModelArtifact:
    """Return `changed` as the next version of `parent`. Its manifest needs only the keys that differ."""
    return ModelArtifact(
        manifest=derive_manifest(parent.manifest | changed.manifest),
        graph=changed.graph,
        arrays=changed.arrays,
        tables=changed.tables,
        load_training_tables=changed.load_training_tables,
        decisions=decisions,
        source_uris=parent.source_uris | parent.saved_uris,
    )
