"""Readers for event logs and product catalogs."""

import re
from dataclasses import replace
from functools import partial

import polars as pl

from whynext.io.column_mapping import ColumnOptions, build_unresolved_column_error
from whynext.io.parsing.datetimes import combine_date_and_time, parse_datetimes
from whynext.io.parsing.event_types import REVERSAL, parse_event_types
from whynext.io.parsing.values import parse_ids, parse_text
from whynext.io.reader import (
    ATTRIBUTE_PREFIX,
    ReadResult,
    TableReader,
    add_attribute_columns,
    read_fields,
    require_rows,
    select_fields,
)
from whynext.io.readers import amazon_m2
from whynext.io.readers.documents import IS_CONTINUED, IS_ORDER, complete_void_lists, mark_documents
from whynext.io.schema import (
    CATALOG_FIELDS,
    CLICK_SESSION_FIELD,
    EVENT_FIELDS,
    INVOICE_NUMBER_FIELD,
    RECEIPT_NUMBER_FIELD,
    SIGNED_FIELDS,
    find_header_by_name,
    normalize_header,
)
from whynext.io.sessionization import sessionize_events
from whynext.io.source import Source, Sources
from whynext.utils.formatting import format_names

TEXT_COLUMNS = (*(field.name for field in CATALOG_FIELDS[1:]), "specifications")
_ITEM_FIELD = next(field for field in EVENT_FIELDS if field.name == "item")
_EVENT_COLUMNS = ("session", "item", "title", "time", "user", "event", "position")
_NON_DESCRIPTIVE_HEADER = re.compile(
    r"\b(ids?|code|sku|asin|ean|upc|gtin|isbn|barcode|uuid|urls?|link|slug|price|cost|stock|locale|date|at)$|(코드|번호)$"
    r"|^(images?|img|unnamed|created|updated)\b|^(handle|index|\(column \d+\))$"
)
_SAMPLE_ROW_COUNT = 1000
_EXAMPLE_COUNT = 5
# A column with at least this many values holds identifiers if this fraction of them are distinct codes.
_MIN_IDENTIFIER_COUNT = 20
_MIN_IDENTIFIER_FRACTION = 0.9


def read_events(
    sources: Sources,
    *,
    columns: ColumnOptions | None = None,
    encoding: str | None = None,
    locale: str | None = None,
    by_source: bool = False,
    sessionize: bool = True,
) -> ReadResult:
    """Read `session` and `item`, with `title`, `time`, `user` and `event` where present.

    `event` is "view", "cart", "purchase" or null.

    Args:
        sources: The files or frames.
        columns: The header to use for a field, where it should not be detected.
        encoding: The text encoding, or None to detect it.
        locale: Selects one locale of an Amazon M2 file.
        by_source: Whether to add `source` (the index of each row's file) and IS_ORDER, and to collect the `voids`.
        sessionize: Whether to sessionize, which sorts by session and event order. If False, the rows stay in file
            order,
            keep `position` and may lack a session, until `sessionize_read_result` is called.
    """

    def configure_reader(reader: TableReader) -> None:
        _select_grouping_field(reader)
        _select_title_column(reader)
        _select_time_column(reader)
        _add_event_types(reader)
        number_headers = INVOICE_NUMBER_FIELD.match_headers(reader.raw.columns)
        has_orders = by_source and _has_orders(reader)
        mark_documents(reader, number_headers[0] if number_headers else None, records_voids=has_orders)
        if by_source:
            reader.extra_columns.append(pl.repeat(has_orders, len(reader.raw), eager=True).alias(IS_ORDER))
        amazon_m2.add_locale_column(reader, locale)

    read_result = read_fields(
        sources,
        EVENT_FIELDS,
        columns,
        encoding,
        configure_reader,
        reshape=amazon_m2.explode_sessions,
        prepare=partial(complete_void_lists, required_field=_ITEM_FIELD),
        by_source=by_source,
    )
    read_result = _filter_voids_by_locale(read_result, locale)
    read_result = require_rows(amazon_m2.filter_locale(read_result, locale))
    read_result = select_fields(read_result, *_EVENT_COLUMNS, "source", IS_ORDER, IS_CONTINUED)
    return sessionize_read_result(read_result) if sessionize else read_result


def sessionize_read_result(read_result: ReadResult) -> ReadResult:
    """Sessionize events that were read with `sessionize=False`, and reorder their provenance to match."""
    frame, messages = sessionize_events(read_result.frame.with_columns(at=read_result.provenance.kept_indices))
    provenance = replace(read_result.provenance, kept_indices=frame["at"])
    return replace(read_result, frame=frame.drop("at"), messages=read_result.messages + messages, provenance=provenance)


def _has_orders(reader: TableReader) -> bool:
    """Return whether the file's sessions are orders, which a later file can void or replace."""
    header = reader.headers.get("session")
    if header is None or CLICK_SESSION_FIELD.match_headers([header]):
        return False
    if any(column.name == "event" and column.is_in(["view", "cart"]).any() for column in reader.extra_columns):
        return False
    is_order_number = INVOICE_NUMBER_FIELD.match_headers([header]) or RECEIPT_NUMBER_FIELD.match_headers([header])
    return bool(is_order_number) or not {"status", "cancelled"}.isdisjoint(reader.candidates)


def _filter_voids_by_locale(read_result: ReadResult, locale: str | None) -> ReadResult:
    """Drop the voids of other locales, whose order numbers may collide with those of `locale`."""
    voids = read_result.voids
    if not locale or locale.lower() == amazon_m2.ALL_LOCALES or amazon_m2.LOCALE_COLUMN not in voids.columns:
        return read_result
    is_selected = pl.col(amazon_m2.LOCALE_COLUMN).str.to_lowercase() == locale.strip().lower()
    return replace(read_result, voids=voids.filter(is_selected.fill_null(True)))


def _select_grouping_field(reader: TableReader) -> None:
    """Make `session` a required field, or `user` if the table has no session column."""
    headers = reader.headers
    if "session" not in reader.column_options and {"session", "user"} <= headers.keys():
        sessions = reader.raw[headers["session"]]
        # In a click log, only the purchases have an order number.
        if INVOICE_NUMBER_FIELD.match_headers([sessions.name]) and 2 * parse_ids(sessions).count() < len(sessions):
            del headers["session"]
            del reader.candidates["session"]
            reader.messages.append(f"{sessions.name!r} is blank in most rows, so it does not name the sessions.")
    field_name = "session" if "session" in reader.candidates else "user"
    if field_name not in headers:
        candidates = reader.candidates.get(field_name, [])
        field = reader.fields[field_name if candidates else "session"]
        raise build_unresolved_column_error(field, candidates, reader.raw, reader.name)
    reader.fields[field_name] = replace(reader.fields[field_name], is_required=True)


def _select_title_column(reader: TableReader) -> None:
    """Use the item column as the title too, if there is no title column and its header denotes a name."""
    item_header = reader.headers["item"]
    if "title" not in reader.candidates and re.search("name|title|description|명", normalize_header(item_header)):
        reader.headers["title"] = item_header


def _select_time_column(reader: TableReader) -> None:
    """Merge a date column into `time`, and use a `time` column as `position` if it holds no datetimes."""
    headers = reader.headers
    reader.candidates.pop("date", None)
    if date_header := headers.pop("date", None):
        time_header = headers.setdefault("time", date_header)
        reader.candidates["time"] = [time_header]
        combined = combine_date_and_time(reader.raw[date_header], reader.raw[time_header])
        if combined is not None:
            reader.raw = reader.raw.with_columns(combined)
    if "time" in headers and "position" not in headers:
        sample = parse_ids(reader.raw[headers["time"]].head(_SAMPLE_ROW_COUNT)).drop_nulls()
        numeric_count = sample.cast(pl.Float64, strict=False).count()
        # A counter or an elapsed time gives the order of the events, but no dates.
        if 2 * parse_datetimes(sample).count() < numeric_count:
            headers["position"] = headers.pop("time")


def _add_event_types(reader: TableReader) -> None:
    """Add the column `event` with the event types, and exclude the reversals."""
    has_event_column = "event" in reader.candidates or "event" in reader.column_options
    if not has_event_column and (type_header := find_header_by_name("type", reader.raw.columns)):
        # A column "Type" may also describe the product or the document.
        sample_types = parse_event_types(parse_ids(reader.raw[type_header].head(_SAMPLE_ROW_COUNT)))
        if sample_types.is_in(["view", "cart"]).any():
            reader.headers["event"] = type_header
            reader.headers.pop("document", None)
    header = reader.headers.get("event")
    if not header:
        return
    event_names = parse_ids(reader.raw[header])
    event_types = parse_event_types(event_names)
    # With the value type "sign", `read_rows` omits the raw column.
    reader.fields["event"] = replace(reader.fields["event"], value_type="sign")
    reader.extra_columns.append(event_types.alias("event"))
    reader.excluded.append(((event_types == REVERSAL).fill_null(False), "return, cancellation or removal"))
    is_view_or_other = event_names.is_not_null() & (event_types == "view").fill_null(True)
    is_non_item_event = is_view_or_other & reader.parse_field_ids("item").is_null()
    reader.null_id_rules.append((is_non_item_event, "about no product, as a search or a page view is"))
    unknown_names = event_names.filter(event_types.is_null() & ~is_non_item_event).drop_nulls()
    if len(unknown_names):
        examples = unknown_names.unique(maintain_order=True).head(_EXAMPLE_COUNT).to_list()
        reader.messages.append(
            f"{len(unknown_names):,} events in {header!r} are neither a view, a cart nor a purchase: "
            f"{format_names(examples)}. They stay, as events of no kind."
        )


def read_catalog(
    source: Source, *, columns: ColumnOptions | None = None, encoding: str | None = None, locale: str | None = None
) -> ReadResult:
    """Read one row for each item: `item`, the TEXT_COLUMNS, and `attribute:<header>` for each other column."""

    def configure_reader(reader: TableReader) -> None:
        _add_specifications(reader)
        amazon_m2.add_locale_column(reader, locale)

    read_result = read_fields(source, CATALOG_FIELDS, columns, encoding, configure_reader)
    read_result = amazon_m2.filter_locale(read_result, locale)
    read_result = amazon_m2.nullify_unknown_prices(read_result)
    read_result = read_result.drop_rows(~pl.col("item").is_first_distinct(), "item listed before")
    frame = read_result.frame
    standard_columns = [
        pl.col(name) if name in frame.columns else pl.lit(None, pl.String).alias(name)
        for name in ("item", *TEXT_COLUMNS)
    ]
    return replace(read_result, frame=frame.select(*standard_columns, pl.selectors.starts_with(ATTRIBUTE_PREFIX)))


def _add_specifications(reader: TableReader) -> None:
    """Add the attribute columns, and join the descriptive ones into `specifications`: "color: red; size: M"."""
    specifications = []
    for header in add_attribute_columns(reader):
        label = _format_label(header)
        is_id_or_amount = any(field.match_headers([header]) for field in (CATALOG_FIELDS[0], *SIGNED_FIELDS))
        if not label or _NON_DESCRIPTIVE_HEADER.search(label) or is_id_or_amount:
            continue
        values = parse_text(reader.raw[header])
        if _is_descriptive(values.drop_nulls()):
            specifications.append((f"{label}: " + values).alias(header))
    if specifications:
        joined = pl.DataFrame(specifications).select(pl.concat_str(pl.all(), separator="; ", ignore_nulls=True))
        reader.extra_columns.append(parse_ids(joined.to_series()).alias("specifications"))


def _format_label(header: str) -> str:
    """Convert a camelCase or snake_case `header` to lowercase words, without a RecBole type suffix."""
    label = re.sub(r":(token|float)(_seq)?$", "", header)
    return " ".join(re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", label).lower().split())


def _is_descriptive(values: pl.Series) -> bool:
    """Return False for a column of URLs, image paths or per-item identifiers."""
    url_count = values.str.contains(r"(?i)^(https?://|www\.)|\.(jpe?g|png|gif|webp)$").sum()
    code_count = values.unique().str.contains(r"^[\w-]*\d[\w-]*$").sum()
    is_identifier = values.len() >= _MIN_IDENTIFIER_COUNT and code_count >= _MIN_IDENTIFIER_FRACTION * values.len()
    return 2 * url_count < values.len() and not is_identifier
