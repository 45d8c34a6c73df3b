"""Support for the Amazon M2 dataset, which has one session on each row and several locales in one file."""

import zlib
from dataclasses import replace

import polars as pl

from whynext.errors import InputError
from whynext.io.parsing.values import parse_ids
from whynext.io.reader import ATTRIBUTE_PREFIX, ReadResult, TableReader
from whynext.io.schema import EVENT_FIELDS, find_header_by_name
from whynext.io.table import RawTable
from whynext.utils.formatting import format_names

PREVIOUS_ITEMS_COLUMN = "prev_items"
NEXT_ITEM_COLUMN = "next_item"
LOCALE_COLUMN = "locale"
ALL_LOCALES = "all"
_MAX_DISPLAYED_LOCALE_LENGTH = 20
# The dataset's sentinel for an unknown price is 40000000.07.
_UNKNOWN_PRICE_PATTERN = r"^40[,. ]?000[,. ]?000[.,]07"


def explode_sessions(table: RawTable) -> RawTable:
    """Return a row for each item of `prev_items` and one for `next_item`. A table of another format is unchanged."""
    frame = table.frame
    previous_header = find_header_by_name(PREVIOUS_ITEMS_COLUMN, frame.columns)
    if not previous_header:
        return table
    item_lists = _parse_item_lists(frame[previous_header], table.name)
    next_header = find_header_by_name(NEXT_ITEM_COLUMN, frame.columns)
    if next_header:
        with_next_item = pl.concat_list(pl.lit(item_lists), pl.lit(parse_ids(frame[next_header])))
        item_lists = pl.select(with_next_item.list.drop_nulls()).to_series()
    frame = frame.drop(previous_header, next_header or previous_header, "item_id", strict=False)
    if not EVENT_FIELDS[0].match_headers(frame.columns):
        frame = frame.with_columns(session=_generate_session_ids(item_lists))
    row_counts = item_lists.list.len().fill_null(0).clip(1)
    row_indices = pl.int_range(len(item_lists), eager=True).repeat_by(row_counts).explode()
    events = frame[row_indices].with_columns(item_id=item_lists.explode(empty_as_null=True))
    message = f"Each of the {len(item_lists):,} rows is a session, and each of its items counts as a row here."
    return table.reshape(events, row_indices, message)


def _parse_item_lists(values: pl.Series, table_name: str) -> pl.Series:
    """Return a list of ids for each of `values`, which are lists or their string representations."""
    if isinstance(values.dtype, pl.List) and not values.dtype.inner.is_nested():
        return values.cast(pl.List(pl.String)).fill_null([])
    text = parse_ids(values).fill_null("")
    if text.str.contains(r"\s\.\.\.\s").any():
        raise InputError(
            f"NumPy shortened a list in {table_name} to '...'. Save the sessions whole, such as in Parquet."
        )
    # NumPy prints a list without commas, which a parser of Python literals would concatenate into one id.
    return text.str.extract_all(r"""[^\s,|'"\[\]]+""")


def _generate_session_ids(item_lists: pl.Series) -> pl.Series:
    """Return the row number and a checksum of the items.

    Row numbers alone would collide between two files, and the file name is not stable under copying.
    """
    texts = item_lists.list.join(" ")
    return pl.Series([f"{row}-{zlib.crc32(text.encode()):08x}" for row, text in enumerate(texts, 1)], dtype=pl.String)


def add_locale_column(reader: TableReader, locale: str | None) -> None:
    """Add LOCALE_COLUMN if a `locale` is requested or the file has M2's format, where each is a separate store."""
    original_frame = reader.table.original_frame
    original_headers = (reader.raw if original_frame is None else original_frame).columns
    is_m2_sessions = find_header_by_name(PREVIOUS_ITEMS_COLUMN, original_headers)
    is_m2_catalog = all(find_header_by_name(name, original_headers) for name in ("id", "title"))
    header = find_header_by_name(LOCALE_COLUMN, reader.raw.columns)
    if header and (locale or is_m2_sessions or is_m2_catalog):
        reader.extra_columns.append(parse_ids(reader.raw[header]).alias(LOCALE_COLUMN))


def filter_locale(read_result: ReadResult, locale: str | None) -> ReadResult:
    """Keep the rows of `locale` and those without a locale, and drop LOCALE_COLUMN.

    Raises:
        InputError: If `locale` is not in the data, or is None and the data has several locales.
    """
    if LOCALE_COLUMN not in read_result.frame.columns:
        return read_result
    available = read_result.frame[LOCALE_COLUMN].unique().drop_nulls().sort()
    requested = (locale or "").lower()
    matches = available.filter(available.str.to_lowercase() == requested.strip())
    max_unmatched_count = 0 if locale else 1
    if len(matches):
        is_other_locale = ~pl.col(LOCALE_COLUMN).is_in(matches.implode()) & pl.col(LOCALE_COLUMN).is_not_null()
        read_result = read_result.drop_rows(is_other_locale, "another locale")
    elif requested != ALL_LOCALES and available.str.to_lowercase().n_unique() > max_unmatched_count:
        missing_clause = f", and not {locale!r}" if locale else ""
        example = available[0][:_MAX_DISPLAYED_LOCALE_LENGTH]
        raise InputError(
            f"{read_result.name} has the locales {format_names(available.to_list())}{missing_clause}. "
            f"Choose one, as in --locale {example}, or read them together with --locale {ALL_LOCALES}."
        )
    return replace(read_result, frame=read_result.frame.drop(LOCALE_COLUMN))


def nullify_unknown_prices(read_result: ReadResult) -> ReadResult:
    """Replace M2's sentinel price with null."""
    column = find_header_by_name(ATTRIBUTE_PREFIX + "price", read_result.frame.columns)
    if not column:
        return read_result
    is_unknown = read_result.frame[column].str.contains(_UNKNOWN_PRICE_PATTERN).fill_null(False)
    if not is_unknown.any():
        return read_result
    message = f"{is_unknown.sum():,} prices are 40000000.07, which means unknown, and are not used; their rows stay."
    frame = read_result.frame.with_columns(pl.when(~is_unknown).then(pl.col(column)).alias(column))
    return replace(read_result, frame=frame, messages=[*read_result.messages, message])
