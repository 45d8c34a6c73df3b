"""Adds new rows to a fitted model."""

import os
from collections.abc import Callable
from inspect import signature
from typing import Any

from whynext.data.tables import TrainingTables
from whynext.errors import InputError
from whynext.inference.engine import Engine
from whynext.io.schema import validate_field_names
from whynext.io.source import Sources
from whynext.persistence.artifact import ModelArtifact, derive_artifact
from whynext.persistence.decisions import apply_decisions, remove_review_tables
from whynext.pipelines.fit_reader import FitReader
from whynext.pipelines.ingest import read_graph_tables, read_prospects_tables, read_sessions_tables
from whynext.pipelines.rebuild import UPDATE_EPOCHS, are_rows_equal, rebuild_artifact
from whynext.utils.cluster import connect_cluster
from whynext.utils.progress import FitLog, log

_READ_FUNCTION_BY_JOB: dict[str, Callable[..., TrainingTables]] = {
    "sessions": read_sessions_tables,
    "prospects": read_prospects_tables,
    "graph": read_graph_tables,
}
_SETTING_NAMES = {"columns", "encoding", "device", "locale", "llm_url", "llm_sessions", "cluster"}
_PER_RUN_SETTINGS = {"encoding": None, "llm_sessions": None}  # Their saved values were for the previous files.


def update_model(
    engine: Engine, sources: Sources | None, dropped_rows_path: str | os.PathLike[str] | None, options: dict[str, Any]
) -> ModelArtifact | None:
    """Return an artifact with the rows of `sources` and of the files in `options`, or None if none is new."""
    job = engine.artifact.manifest["job"]
    read_tables = _READ_FUNCTION_BY_JOB[job]
    parameters = signature(read_tables).parameters.values()
    file_keywords = [parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY]
    setting_names = sorted(_SETTING_NAMES & type(engine.settings).model_fields.keys())
    options = {name: value for name, value in options.items() if value is not None}
    unknown_names = options.keys() - {*file_keywords, *setting_names}
    if unknown_names:
        raise InputError(
            f"An update of a {job} model takes no {min(unknown_names)!r}. "
            f"It takes: {', '.join([*file_keywords, *setting_names])}."
        )
    files = {name: value for name, value in options.items() if name in file_keywords}
    if sources is None and not files:
        raise InputError("Give the files with the new rows.")
    setting_changes = {name: value for name, value in options.items() if name in setting_names}
    settings = engine.settings.model_copy(update=_PER_RUN_SETTINGS).with_changes(setting_changes)
    validate_field_names(settings.columns, job)

    reader = FitReader(settings, FitLog(), dropped_rows_path)
    previous_tables = engine.artifact.load_training_tables()
    tables = read_tables(reader, remove_review_tables(previous_tables), sources, **files)
    reader.write_dropped_rows()
    tables, decisions = apply_decisions(tables, engine.artifact.decisions.add_reviews(tables), job, reader.fit_log)
    if are_rows_equal(tables, previous_tables):
        log.info("Nothing is new, so the model stays as it is.")
        return None
    with connect_cluster(getattr(settings, "cluster", None)):
        artifact = rebuild_artifact(engine, tables, decisions, settings, reader.fit_log, UPDATE_EPOCHS)
    return derive_artifact(engine.artifact, artifact, decisions)
