"""Fits the prospects and graph jobs, which differ only in how their interactions become a graph."""

import os
from dataclasses import replace
from typing import Any, Literal

from whynext.data.tables import TrainingTables
from whynext.io.schema import validate_field_names
from whynext.io.source import Source, Sources
from whynext.persistence import local
from whynext.persistence.artifact import ModelArtifact
from whynext.persistence.decisions import Decisions, apply_decisions
from whynext.pipelines.fit_reader import FitReader
from whynext.pipelines.ingest import read_graph_tables, read_previous_decisions, read_prospects_tables
from whynext.pipelines.kg.dataset import KgDataset
from whynext.pipelines.kg.train import train_kg_engine
from whynext.settings import KgSettings, ProspectSettings
from whynext.utils.device import resolve_device
from whynext.utils.progress import FitLog


def run_prospects_fit(
    invoices: Sources,
    *,
    companies: Source | None = None,
    codes: Source | None = None,
    words: Source | None = None,
    merge: Source | Literal["auto"] | None = None,
    earlier: local.DirectoryPath | None = None,
    left_out: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    **options: Any,
) -> ModelArtifact:
    """Read the files and fit the model. `whynext.fit_prospects` documents the arguments."""
    if isinstance(merge, str) and merge == "auto":
        merge = None
        options = options | {"merge_certain": True}
    reader = _create_reader("prospects", ProspectSettings.resolve(config, options), left_out)
    decisions = read_previous_decisions(earlier, reader.fit_log)
    tables = read_prospects_tables(reader, {}, invoices, companies=companies, codes=codes, words=words, merge=merge)
    return _fit_tables("prospects", tables, decisions, reader)


def run_graph_fit(
    interactions: Sources,
    triples: Source,
    links: Source | None = None,
    *,
    earlier: local.DirectoryPath | None = None,
    left_out: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    **options: Any,
) -> ModelArtifact:
    """Read the files and fit the model. `whynext.fit_graph` documents the arguments."""
    reader = _create_reader("graph", KgSettings.resolve(config, options), left_out)
    decisions = read_previous_decisions(earlier, reader.fit_log)
    tables = read_graph_tables(reader, {}, interactions, triples=triples, links=links)
    return _fit_tables("graph", tables, decisions, reader)


def _create_reader(job: str, settings: KgSettings, dropped_rows_path: str | os.PathLike[str] | None) -> FitReader:
    """Return the reader of a fit. Invalid column options and devices are rejected before any file is read."""
    validate_field_names(settings.columns, job)
    resolve_device(settings.device)
    return FitReader(settings, FitLog(), dropped_rows_path)


def _fit_tables(job: str, tables: TrainingTables, decisions: Decisions, reader: FitReader) -> ModelArtifact:
    settings = reader.settings
    assert isinstance(settings, KgSettings)
    tables, decisions = apply_decisions(tables, decisions.add_reviews(tables), job, reader.fit_log)
    dataset = KgDataset.from_rows(job, tables, settings, reader.fit_log)
    if settings.core > 1:
        # The first result is that of the interactions.
        reader.read_results[0] = reader.read_results[0].drop_rows(
            dataset.build_outside_k_core_mask(), f"fewer than {settings.core} partners"
        )
    reader.write_dropped_rows()
    engine = train_kg_engine(dataset, settings, reader.fit_log)
    return replace(engine.artifact, decisions=decisions)
