"""The reader for invoice lines."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import polars as pl

from whynext.errors import InputError
from whynext.io.column_mapping import ColumnOptions
from whynext.io.parsing.values import parse_ids
from whynext.io.reader import ATTRIBUTE_PREFIX, ReadResult, TableReader, read_fields, select_fields
from whynext.io.readers.documents import IS_CONTINUED, complete_void_lists, mark_documents
from whynext.io.schema import INVOICE_FIELDS, find_header_by_name
from whynext.io.source import Sources
from whynext.utils.formatting import format_names

_OPTIONAL_COLUMNS = (
    "item",
    "date",
    "amount",
    "invoice",
    "supplier_industry",
    "buyer_industry",
    "supplier_name",
    "buyer_name",
    "supplier_industry_name",
    "buyer_industry_name",
)
_BUYER_FIELD = next(field for field in INVOICE_FIELDS if field.name == "buyer")


def read_invoices(
    sources: Sources,
    *,
    attributes: Sequence[str] = (),
    supplier: str | None = None,
    columns: ColumnOptions | None = None,
    encoding: str | None = None,
    by_source: bool = False,
) -> ReadResult:
    """Read `supplier`, `buyer` and the optional fields that are present.

    Args:
        sources: The files or frames.
        attributes: Additional columns, each read as `attribute:<name>`.
        supplier: The supplier of every line, for a single company's sales ledger.
        columns: The header to use for a field. With `{"buyer": "=NAME"}`, NAME is the buyer in each file that has no
            buyer column.
        encoding: The text encoding, or None to detect it.
        by_source: Whether to add `source`, the index of each row's file, and to collect the `voids`.
    """
    attribute_names = {ATTRIBUTE_PREFIX + name: name for name in attributes}

    def configure_reader(reader: TableReader) -> None:
        mark_documents(reader, reader.headers.get("invoice"), records_voids=by_source)
        if supplier:
            reader.extra_columns.append(pl.repeat(supplier, len(reader.raw), eager=True).alias("supplier"))
        _drop_unrelated_name_columns(reader)
        for column, name in attribute_names.items():
            reader.extra_columns.append(_read_attribute(reader, name).alias(column))

    fields = [field for field in INVOICE_FIELDS if not (supplier and field.name in ("supplier", "supplier_name"))]
    prepare = partial(complete_void_lists, required_field=_BUYER_FIELD)
    read_result = read_fields(
        sources, fields, columns, encoding, configure_reader, prepare=prepare, by_source=by_source
    )
    if supplier:
        read_result = replace(read_result, returns=read_result.returns.with_columns(supplier=pl.lit(supplier)))
    selected = select_fields(read_result, "supplier", "buyer", *_OPTIONAL_COLUMNS, "source", IS_CONTINUED).frame
    field_columns = [column.cast(pl.Date) if column.name == "date" else column for column in selected]
    attribute_columns = [read_result.frame[column] for column in attribute_names]
    voids = read_result.voids.with_columns(pl.selectors.by_name("date", require_all=False).cast(pl.Date))
    return replace(read_result, frame=pl.DataFrame(field_columns + attribute_columns), voids=voids)


def _drop_unrelated_name_columns(reader: TableReader) -> None:
    """Ignore a detected column such as "Supplier Name" if the user mapped the supplier id to an unrelated column."""
    for side in reader.headers.keys() & {"supplier", "buyer"}:
        has_custom_header = not reader.fields[side].match_headers([reader.headers[side]])
        if has_custom_header and f"{side}_name" not in reader.column_options:
            reader.headers.pop(f"{side}_name", None)


def _read_attribute(reader: TableReader, name: str) -> pl.Series:
    """Return the values of the column `name`. Only a file of voids may lack it, and its values are then null."""
    header = find_header_by_name(name, reader.raw.columns)
    if header is not None:
        return parse_ids(reader.raw[header])
    if reader.void_scopes is not None and not reader.void_scopes.has_nulls():
        return pl.repeat(None, len(reader.raw), dtype=pl.String, eager=True)
    raise InputError(
        f"{reader.name} has no column {name!r}. Its columns are {format_names(reader.raw.columns)}. "
        "Name one of them with --attribute."
    )
