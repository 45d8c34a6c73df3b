"""Reports how files will be read, and estimates the cost of a fit on them. This must not import PyTorch."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

import polars as pl

from whynext.errors import InputError
from whynext.io.column_mapping import ColumnOptions
from whynext.io.dropped_rows import write_dropped_rows
from whynext.io.merge.files import merge_files
from whynext.io.merge.schema import BOOKKEEPING_COLUMNS, INVOICE_SCHEMA, ORDER_SCHEMA, DocumentSchema
from whynext.io.reader import ReadResult
from whynext.io.readers.companies import read_codes, read_companies
from whynext.io.readers.events import TEXT_COLUMNS, read_catalog, read_events, sessionize_read_result
from whynext.io.readers.interactions import read_ground_truth, read_interactions, read_links, read_triples
from whynext.io.readers.invoices import read_invoices
from whynext.io.schema import validate_field_names
from whynext.io.sessionization import sessionize_events
from whynext.io.source import Sources
from whynext.io.table_detection import detect_table_types
from whynext.io.writers import validate_table_path
from whynext.pipelines.cost import FitCost
from whynext.utils.formatting import format_count, format_names

# Approximate costs on two cores.
_LANGUAGE_MODEL_MIN_SECONDS = 600
_LANGUAGE_MODEL_MAX_SECONDS = 1500
_LANGUAGE_MODEL_DOWNLOAD_GIGABYTES = 9.5
_LANGUAGE_MODEL_MEMORY_GIGABYTES = 6
_EMBEDDED_ITEMS_PER_SECOND = 330
_NO_MODEL_TIME_FRACTION = 0.2

_DURATION_STEP_SECONDS = 5
_MIN_SECONDS_SHOWN_AS_MINUTES = 90
_MIN_SECONDS_SHOWN_AS_HOURS = 7200

_JOB_BY_TABLE_TYPE = {"events": "sessions", "invoices": "prospects", "interactions": "graph"}
_USAGE_BY_TABLE_TYPE = {
    "events": "whynext fit sessions",
    "invoices": "whynext fit prospects",
    "interactions": "whynext fit graph, with --triples, and whynext fit sessions, with each user as one session",
    "catalogue": "--items of whynext fit sessions",
    "companies": "--companies of whynext fit prospects",
    "codes": "--codes of whynext fit prospects",
    "triples": "--triples of whynext fit graph",
    "links": "--links of whynext fit graph",
    "test": "whynext evaluate",
}
_COUNTED_COLUMNS = {
    "events": ("session", "item", "user"),
    "invoices": ("supplier", "buyer"),
    "interactions": ("user", "item"),
    "triples": ("relation",),
}
_DOCUMENT_SCHEMAS = {"events": ORDER_SCHEMA, "invoices": INVOICE_SCHEMA}
_USER_ITEM_COLUMNS = {"invoices": ("supplier", "buyer"), "interactions": ("user", "item")}


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect`. `str()` gives the report."""

    readings: dict[str, ReadResult]
    """The read result of each table type: "events", "catalogue", "invoices" and so on."""
    merged: dict[str, pl.DataFrame] = field(default_factory=dict)
    """The events or invoice lines that a fit would use, in which rows that several files share count once."""

    @property
    def job(self) -> str | None:
        """The job that the files suit, or None if they are all side tables, such as a catalog."""
        return next((job for table_type, job in _JOB_BY_TABLE_TYPE.items() if table_type in self.readings), None)

    def estimate(self) -> list[str]:
        """Return sentences that estimate the time, memory and downloads of a fit."""
        sentences = []
        if self._has_rows("events"):
            sentences += _describe_sessions_cost(self._get_rows("events"), self.readings.get("catalogue"))
        for table_type, pair_columns in _USER_ITEM_COLUMNS.items():
            if self._has_rows(table_type):
                sentences += _describe_kg_cost(self._get_rows(table_type), pair_columns)
        return sentences

    def _has_rows(self, table_type: str) -> bool:
        return table_type in self.readings and not self._get_rows(table_type).is_empty()

    def _get_rows(self, table_type: str) -> pl.DataFrame:
        return self.merged.get(table_type, self.readings[table_type].frame)

    def __str__(self) -> str:
        sections = {
            table_type.capitalize(): _describe_table(table_type, read_result, self._get_rows(table_type))
            for table_type, read_result in self.readings.items()
        }
        sections["Estimate of a fit on two cores (it may be out by a factor of two or more)"] = self.estimate()
        return "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items() if lines)


def inspect(
    sources: Sources,
    *,
    columns: ColumnOptions | None = None,
    encoding: str | None = None,
    locale: str | None = None,
    left_out: str | os.PathLike[str] | None = None,
) -> Inspection:
    """Read files as a fit would, and estimate the cost of that fit. No model is loaded.

    The headers of each file determine its table type: events, catalog, invoices and so on.

    Args:
        sources: A path, glob pattern or data frame, or a list of them.
        columns: The header of each field that is not detected, such as `{"buyer": "Customer No"}`.
        encoding: The text encoding of the files. It is detected by default.
        locale: The one locale of the events and the catalog to read, or "all".
        left_out: A file to write the dropped rows to, each with its reason.

    Returns:
        An `Inspection`. `str()` of it is the report, `job` is the job that the files suit, and `readings` has the
        result of each table type.

    Raises:
        InputError: A file cannot be read or has no recognized column, `columns` names an unknown field or header, or
            `left_out` cannot be written.

    Example:
        >>> inspection = whynext.inspect(["events.csv", "items.csv"])
        >>> inspection.job
        'sessions'
        >>> report = str(inspection)
    """
    validate_field_names(columns, None)
    if left_out is not None:
        validate_table_path(left_out)
    read_functions: dict[str, Callable[..., ReadResult]] = {
        "events": partial(read_events, locale=locale, by_source=True, sessionize=False),
        "catalogue": partial(read_catalog, locale=locale),
        "invoices": partial(read_invoices, by_source=True),
        "companies": read_companies,
        "codes": read_codes,
        "interactions": read_interactions,
        "triples": read_triples,
        "links": read_links,
        "test": read_ground_truth,
    }
    tables_by_type = detect_table_types(sources, columns or {}, encoding)
    if unrecognized_tables := tables_by_type.get(None):
        table = unrecognized_tables[0]
        raise InputError(
            f"No column of {table.name} is recognised. Its columns are {format_names(table.frame.columns)}. "
            "Name them with --column session=NAME --column item=NAME, "
            "or with --column supplier=NAME --column buyer=NAME."
        )
    read_results = {
        table_type: read_function(tables_by_type[table_type], columns=columns)
        for table_type, read_function in read_functions.items()
        if table_type in tables_by_type
    }
    merged_rows = {}
    for table_type in read_results.keys() & _DOCUMENT_SCHEMAS.keys():
        schema = _DOCUMENT_SCHEMAS[table_type]
        read_results[table_type], merged_rows[table_type] = _merge_documents(read_results[table_type], schema)
    if left_out is not None:
        write_dropped_rows(read_results.values(), left_out)
    return Inspection(read_results, merged_rows)


def _merge_documents(read_result: ReadResult, schema: DocumentSchema) -> tuple[ReadResult, pl.DataFrame]:
    """Return `read_result` as a fit reports it, and the rows that the fit uses."""
    if read_result.frame.is_empty():
        messages = [
            *read_result.messages,
            "There are only voids. Give them to `whynext update`, or to a fit beside the sales.",
        ]
        frame = read_result.frame.drop(BOOKKEEPING_COLUMNS, strict=False)
        return replace(read_result, frame=frame, messages=messages), frame
    merge_result = merge_files(read_result, {}, schema)
    frame = merge_result.reading.frame.drop(BOOKKEEPING_COLUMNS, strict=False)
    read_result = replace(merge_result.reading, frame=frame)
    rows = merge_result.tables[schema.table]
    if schema is not ORDER_SCHEMA:
        return read_result, rows
    read_result = sessionize_read_result(read_result)
    if len(read_result.provenance.tables) == 1:
        return read_result, read_result.frame
    events, _ = sessionize_events(rows)
    return read_result, events


def _describe_table(table_type: str, read_result: ReadResult, rows: pl.DataFrame) -> list[str]:
    """Return the lines of the report's section on one table type."""
    lines = [f"{table.name}: {table.format}." for table in read_result.provenance.tables]
    lines += [f"Suits {_USAGE_BY_TABLE_TYPE[table_type]}.", *read_result.summarize()]
    if rows.is_empty():
        return lines
    distinct_counts = {
        column: rows[column].drop_nulls().n_unique()
        for column in _COUNTED_COLUMNS.get(table_type, ())
        if column in rows.columns
    }
    if table_type in _USER_ITEM_COLUMNS:
        distinct_counts["pair"] = rows.n_unique(_USER_ITEM_COLUMNS[table_type])
    if distinct_counts:
        lines.append(f"Found {_format_counts(distinct_counts.items())}.")
    if distinct_counts.get("session") == rows.height:
        lines.append("Every session has one event, so a fit has nothing to learn. Try --column session=NAME.")
    if table_type == "events" and "event" in rows.columns:
        event_type_counts = rows["event"].drop_nulls().value_counts().sort("count", "event", descending=True)
        lines.append(f"Kinds of event: {_format_counts(event_type_counts.rows())}.")
    for timestamps in rows.select(pl.selectors.temporal()):
        first_date = timestamps.bottom_k(1).cast(pl.Date).item()
        last_date = timestamps.top_k(1).cast(pl.Date).item()
        lines.append(f"Dates run from {first_date} to {last_date}.")
    return lines


def _describe_sessions_cost(events: pl.DataFrame, catalog: ReadResult | None) -> list[str]:
    frames = [events] if catalog is None else [events, catalog.frame]
    has_text = pl.any_horizontal(False, pl.selectors.by_name(*TEXT_COLUMNS, require_all=False).is_not_null())
    text_item_count = pl.concat(frame.filter(has_text)["item"] for frame in frames).n_unique()
    item_count = pl.concat(frame["item"] for frame in frames).n_unique()
    cost = FitCost.estimate_sessions_fit(events.height, item_count, text_item_count)
    if not text_item_count:
        return [
            f"Time: about {_format_duration(cost.seconds)}. Memory: about {cost.gigabytes:.0f} GB. Downloads: none.",
            "No item has text, so that fit learns from ids alone. Inspect the catalogue too, if there is one.",
        ]
    embedding_seconds = text_item_count / _EMBEDDED_ITEMS_PER_SECOND
    base_seconds = cost.seconds + embedding_seconds
    min_duration = _format_duration(base_seconds + _LANGUAGE_MODEL_MIN_SECONDS)
    max_duration = _format_duration(base_seconds + _LANGUAGE_MODEL_MAX_SECONDS)
    peak_gigabytes = max(cost.gigabytes, _LANGUAGE_MODEL_MEMORY_GIGABYTES)
    return [
        f"Time: {min_duration} to {max_duration}, of which embedding {format_count(text_item_count, 'item')} takes "
        f"{_format_duration(embedding_seconds)}, training {_format_duration(cost.seconds)}, "
        "and language models the rest.",
        f"Memory: about {peak_gigabytes:.0f} GB. Downloads: {_LANGUAGE_MODEL_DOWNLOAD_GIGABYTES} GB on first use.",
        f"With --llm-sessions 0: about {_format_duration(base_seconds)} and {cost.gigabytes:.0f} GB, "
        "and only the small embedding model is downloaded.",
    ]


def _describe_kg_cost(interactions: pl.DataFrame, pair_columns: tuple[str, str]) -> list[str]:
    _, item_column = pair_columns
    pair_count = interactions.n_unique(pair_columns)
    cost = FitCost.estimate_kg_fit(interactions.height, pair_count, interactions[item_column].n_unique())
    duration_without_model = _format_duration(_NO_MODEL_TIME_FRACTION * cost.seconds)
    return [
        f"Time: about {_format_duration(cost.seconds)}, or {duration_without_model} with --model none.",
        f"Memory: about {cost.gigabytes:.0f} GB. Downloads: none.",
    ]


def _format_counts(counts: Iterable[tuple[str, int]]) -> str:
    return ", ".join(format_count(count, noun) for noun, count in counts)


def _format_duration(seconds: float) -> str:
    if seconds < _MIN_SECONDS_SHOWN_AS_MINUTES:
        step_count = max(1, round(seconds / _DURATION_STEP_SECONDS))
        return format_count(_DURATION_STEP_SECONDS * step_count, "second")
    if seconds < _MIN_SECONDS_SHOWN_AS_HOURS:
        return format_count(round(seconds / 60), "minute")
    return format_count(round(seconds / 3600), "hour")
