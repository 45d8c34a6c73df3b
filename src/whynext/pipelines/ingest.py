"""Reads each job's input files and merges them into the training tables.

The keyword-only parameters of the `read_*_tables` functions are the public file keywords of `update`.
"""

import polars as pl

from whynext.data.tables import TrainingTables
from whynext.io.merge.schema import INVOICE_SCHEMA, ORDER_SCHEMA
from whynext.io.readers.companies import read_codes, read_companies
from whynext.io.readers.events import read_catalog, read_events
from whynext.io.readers.id_lists import read_merges, read_words
from whynext.io.readers.interactions import read_interactions, read_links, read_triples
from whynext.io.readers.invoices import read_invoices
from whynext.io.source import Source, Sources
from whynext.persistence import local, store
from whynext.persistence.decisions import Decisions
from whynext.pipelines.fit_reader import FitReader, append_without_duplicates, upsert_rows
from whynext.settings import ProspectSettings, SessionSettings
from whynext.text.tokenizer import normalize_words
from whynext.utils.progress import FitLog


def read_sessions_tables(
    reader: FitReader, saved_tables: TrainingTables, events: Sources | None, *, items: Source | None = None
) -> TrainingTables:
    """Return `saved_tables` merged with the files of a sessions job."""
    settings = reader.settings
    assert isinstance(settings, SessionSettings)
    tables = dict(saved_tables)
    catalog_columns = settings.columns
    if events is not None:
        merge_result = reader.merge_documents(
            "Events", read_events, events, tables, ORDER_SCHEMA, locale=settings.locale, sessionize=False
        )
        tables |= merge_result.tables
        catalog_columns = {"item": merge_result.reading.columns["item"]} | catalog_columns
    if items is not None:
        catalog = reader.read_table("Catalogue", read_catalog, items, columns=catalog_columns, locale=settings.locale)
        tables["catalogue"] = upsert_rows(tables.get("catalogue"), catalog.frame, "item")
    return tables


def read_prospects_tables(
    reader: FitReader,
    saved_tables: TrainingTables,
    invoices: Sources | None,
    *,
    companies: Source | None = None,
    codes: Source | None = None,
    words: Source | None = None,
    merge: Source | None = None,
) -> TrainingTables:
    """Return `saved_tables` merged with the files of a prospects job.

    The tables `verdicts` and `merges` hold only the new reviews. `Decisions` combines them with the stored ones.
    """
    settings = reader.settings
    assert isinstance(settings, ProspectSettings)
    tables = dict(saved_tables)
    if invoices is not None:
        options = {"attributes": settings.attributes, "supplier": settings.ledger_of}
        merge_result = reader.merge_documents("Invoices", read_invoices, invoices, tables, INVOICE_SCHEMA, **options)
        tables |= merge_result.tables
        tables["returns"] = _union_rows(tables.get("returns"), merge_result.reading.returns.drop_nulls())
    if companies is not None:
        new_companies = reader.read_table("Companies", read_companies, companies).frame
        tables["companies"] = upsert_rows(tables.get("companies"), new_companies, "company")
    if codes is not None:
        tables["codes"] = reader.read_table("Codes", read_codes, codes).frame
    if words is not None:
        reviews = reader.read_table("Words", read_words, words).frame
        tables["verdicts"] = reviews.with_columns(normalize_words(pl.col("word")))
    if merge is not None:
        tables["merges"] = reader.read_table("Merges", read_merges, merge).frame
    return tables


def read_graph_tables(
    reader: FitReader,
    saved_tables: TrainingTables,
    interactions: Sources | None,
    *,
    triples: Source | None = None,
    links: Source | None = None,
) -> TrainingTables:
    """Return `saved_tables` merged with the files of a graph job."""
    tables = dict(saved_tables)
    if interactions is not None:
        read_result = reader.read_table("Interactions", read_interactions, interactions, by_source=True)
        tables["lines"] = append_without_duplicates(tables.get("lines"), read_result.frame, reader.fit_log)
        tables["returns"] = read_result.returns
    if triples is not None:
        new_triples = reader.read_table("Triples", read_triples, triples).frame.with_columns(source=0)
        tables["triples"] = append_without_duplicates(tables.get("triples"), new_triples, reader.fit_log)
    if links is not None:
        new_links = reader.read_table("Links", read_links, links).frame
        tables["links"] = _union_rows(tables.get("links"), new_links)
    return tables


def _union_rows(saved_rows: pl.DataFrame | None, new_rows: pl.DataFrame) -> pl.DataFrame:
    frames = [new_rows] if saved_rows is None else [saved_rows, new_rows]
    return pl.concat(frames, how="diagonal_relaxed").unique(maintain_order=True)


def read_previous_decisions(path: local.DirectoryPath | None, fit_log: FitLog) -> Decisions:
    """Return the decisions that a fit inherits from the model directory `path`, and log their counts."""
    decisions = Decisions() if path is None else store.read_decisions(path)
    if decisions:
        fit_log.add(f"Kept the decisions of the previous model: {decisions.summarize()}.")
    return decisions
