"""Rebuilds a model on changed training rows, continuing from its weights."""

from dataclasses import replace
from typing import Any

import polars as pl

from whynext.data.tables import TrainingTables
from whynext.inference.engine import Engine
from whynext.persistence.artifact import ModelArtifact
from whynext.persistence.decisions import Decisions
from whynext.utils.progress import FitLog

UPDATE_EPOCHS = 2
WEIGHTS_NOTE = (
    "The trained weights were still shaped by those rows: they can reflect the patterns in them, though they hold no "
    "id or text of theirs."
)


def are_rows_equal(first: TrainingTables, second: TrainingTables) -> bool:
    """Return whether both have the same tables with the same values."""
    return first.keys() == second.keys() and all(first[name].equals(table) for name, table in second.items())


def rebuild_artifact(
    engine: Engine, tables: TrainingTables, decisions: Decisions, settings: Any, fit_log: FitLog, epoch_count: int
) -> ModelArtifact:
    """Build the graph and the features from `tables`, and train `engine`'s weights for `epoch_count` more epochs.

    The manifest of the result has only the keys that changed.
    """
    from whynext.pipelines.kg.dataset import KgDataset
    from whynext.pipelines.kg.train import continue_kg_training
    from whynext.pipelines.sessions.fit import continue_sessions_fit

    previous_engine: Any = engine
    job = engine.artifact.manifest["job"]
    if job == "sessions":
        artifact = continue_sessions_fit(previous_engine, tables, decisions, settings, fit_log, epoch_count)
    else:
        if job == "prospects":
            # A company that the model knows stays the canonical id of its name variants.
            tables = tables | {"settled": _list_remaining_companies(engine, decisions)}
        dataset = KgDataset.from_rows(job, tables, settings, fit_log)
        artifact = continue_kg_training(previous_engine, dataset, settings, epoch_count)
    fit_log.add("The ranker and the validation figures are those of the last full fit.")
    return replace(artifact, manifest=artifact.manifest | {"notes": list(fit_log)})


def rebuild_without_new_sessions(
    engine: Engine, tables: TrainingTables, decisions: Decisions, epoch_count: int
) -> ModelArtifact:
    """Like `rebuild_artifact`, for tables with no new session: it logs nothing and calls no chat model."""
    settings = engine.settings.model_copy(update={"llm_sessions": 0})
    return rebuild_artifact(engine, tables, decisions, settings, FitLog(silent=True), epoch_count)


def _list_remaining_companies(engine: Engine, decisions: Decisions) -> pl.DataFrame:
    companies = engine.graph.nodes.filter(pl.col("type").is_in(["supplier", "buyer"])).select("id")
    return companies.filter(~pl.col("id").is_in(decisions.tombstones.find("firm", companies["id"])))
