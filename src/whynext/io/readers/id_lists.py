"""Readers for manually edited lists: ids to include or exclude, reviewed words and reviewed merges."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from whynext.errors import InputError
from whynext.io.column_mapping import ColumnOptions
from whynext.io.files import find_files
from whynext.io.parsing.values import is_total, parse_ids, parse_numbers
from whynext.io.reader import ReadResult, read_fields
from whynext.io.readers.labels import parse_labels
from whynext.io.schema import (
    EVENT_FIELDS,
    ID_LIST_FIELDS,
    INTERACTION_FIELDS,
    INVOICE_FIELDS,
    MERGE_FIELDS,
    WORD_FIELDS,
    FieldSpec,
    normalize_header,
)
from whynext.io.source import Source, open_list
from whynext.io.table import RawTable
from whynext.utils.progress import log

_SOLD_OUT_PATTERN = r"(?i)^(no?|false|none|out.*|sold.?out|unavailable|not.available|discontinued|품절|단종)$"
_STOCK_HEADER_PATTERN = re.compile("(?<!outof)stock|qty|quantity|onhand|(?<!un)availab|inventory|units|재고|수량")
_QUERY_FIELD = FieldSpec("query", "query > queryid querykey > queryname")
_FIELDS_BY_NAME = {field.name: field for field in (*INVOICE_FIELDS, *INTERACTION_FIELDS, *EVENT_FIELDS)}

QUERY_FIELDS: dict[str, tuple[FieldSpec, ...]] = {
    "supplier": (_QUERY_FIELD, _FIELDS_BY_NAME["supplier"]),
    "session": (_QUERY_FIELD, _FIELDS_BY_NAME["session"], _FIELDS_BY_NAME["user"]),
    "user": (_QUERY_FIELD, _FIELDS_BY_NAME["user"]),
}
"""For each query type, the columns that limit a list's rows to one query each, in order of precedence."""
TARGET_FIELD = FieldSpec(
    "target", f"target targetid > {_FIELDS_BY_NAME['buyer'].headers} > {_FIELDS_BY_NAME['item'].headers}"
)


def open_id_lists(source: Source) -> list[RawTable]:
    """Open the list at `source`, or each that it matches as a glob. Files with equal headers are concatenated."""

    def count_headers(row: Sequence[str]) -> int:
        return sum(bool(field.match_headers(row)) for field in (*ID_LIST_FIELDS, _QUERY_FIELD))

    sources = find_files(source) if isinstance(source, str | os.PathLike) else [source]
    tables_by_headers: dict[tuple[str, ...], list[RawTable]] = {}
    for table in (open_list(file, count_headers) for file in sources):
        tables_by_headers.setdefault(tuple(table.frame.columns), []).append(table)
    return [
        replace(
            tables[0],
            name=", ".join(table.name for table in tables),
            frame=pl.concat([table.frame for table in tables], how="vertical_relaxed"),
        )
        for tables in tables_by_headers.values()
    ]


def select_ids(table: RawTable, mark_known: Callable[[pl.Series], np.ndarray], *, in_stock: bool) -> pl.Series:
    """Return the column of a list that holds its ids.

    Args:
        table: The list.
        mark_known: Returns a mask of the values that are in the model's vocabulary.
        in_stock: Whether to blank the rows that a stock column marks as sold out.

    Returns:
        One id for each row, or null where the row is blank, sold out or a total.

    Raises:
        InputError: If the list has values and none is in the model's vocabulary.
    """
    if not table.frame.width:
        return pl.Series(dtype=pl.String)
    columns = {column.name: parse_ids(column) for column in table.frame}
    known_counts = {header: mark_known(values.drop_nulls()).sum() for header, values in columns.items()}
    # A column with an id header takes precedence over one of quantities that coincide with ids.
    id_headers = ID_LIST_FIELDS[0].match_headers(table.frame.columns)
    id_header = max(columns, key=lambda header: (known_counts[header] > 0, header in id_headers, known_counts[header]))
    ids = columns[id_header].alias(id_header)
    if not ids.count() and any(values.count() for values in columns.values()):
        raise InputError(f"Column {id_header!r} of {table.name} is blank in every row. Export it again, with its ids.")
    if ids.count() and not known_counts[id_header]:
        raise InputError(
            f"This model knows nothing that {table.name} lists, such as {ids.drop_nulls()[0]!r}. "
            "List the ids or the names of the fitted data."
        )
    last_row = ids.is_not_null().arg_true().tail(1)
    if len(last_row) and is_total(ids[last_row[0]]) and not mark_known(ids.gather(last_row)).any():
        ids = ids.clone().scatter(last_row, None)
    other_headers = [header for header in columns if header != id_header and header not in id_headers]
    if in_stock and other_headers:
        ids = ids.clone().scatter(_find_sold_out_rows(table, other_headers), None)
    return ids


def _find_sold_out_rows(table: RawTable, headers: list[str]) -> pl.Series:
    """Return the indices of the rows that the stock column among `headers` marks as sold out."""
    stock_headers = ID_LIST_FIELDS[1].match_headers(headers) or [
        header for header in headers if _STOCK_HEADER_PATTERN.search(normalize_header(header))
    ]
    if not stock_headers:
        log.info(f"No column of {table.name} is named as stock, so all of its rows count.")
        return pl.Series(dtype=pl.UInt32)
    stock = parse_ids(table.frame[stock_headers[0]])
    rows = ((parse_numbers(stock) <= 0) | stock.str.contains(_SOLD_OUT_PATTERN)).fill_null(False).arg_true()
    log.info(f"By its column {stock_headers[0]!r}, {len(rows):,} of the rows of {table.name} are out of stock.")
    return rows


def read_words(source: Source, *, columns: ColumnOptions | None = None, encoding: str | None = None) -> ReadResult:
    """Read `word` and `keep`, which defaults to True."""
    read_result = read_fields(source, WORD_FIELDS, columns, encoding)
    return replace(read_result, frame=read_result.frame.select("word", keep=_parse_reviews(read_result.frame, "keep")))


def read_merges(source: Source, *, columns: ColumnOptions | None = None, encoding: str | None = None) -> ReadResult:
    """Read `id` and `same_as`. A rejected merge maps its id to itself, which revokes a previous merge of that id."""
    read_result = read_fields(source, MERGE_FIELDS, columns, encoding)
    same_as = pl.when(_parse_reviews(read_result.frame, "merge")).then("same_as").otherwise("id")
    return replace(read_result, frame=read_result.frame.select("id", same_as=same_as))


def _parse_reviews(frame: pl.DataFrame, column: str) -> pl.Series:
    """Return the labels in `column` as Booleans. A blank value or a missing column counts as True."""
    labels = frame.get_column(column, default=pl.repeat(None, len(frame), dtype=pl.String, eager=True))
    return parse_labels(labels.fill_null("yes").alias(column))
