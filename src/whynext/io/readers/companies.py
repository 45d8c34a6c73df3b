"""Readers for company master data and industry code tables."""

from dataclasses import replace

from whynext.io.column_mapping import ColumnOptions
from whynext.io.reader import ReadResult, add_attribute_columns, read_fields
from whynext.io.schema import CODE_FIELDS, COMPANY_FIELDS
from whynext.io.source import Source


def read_companies(source: Source, *, columns: ColumnOptions | None = None, encoding: str | None = None) -> ReadResult:
    """Read `company`, and any of `company_name`, `company_industry` and `attribute:<header>` that has values."""
    read_result = read_fields(source, COMPANY_FIELDS, columns, encoding, add_attribute_columns)
    non_empty_columns = [column.name for column in read_result.frame if column.count()]
    return replace(read_result, frame=read_result.frame.select(non_empty_columns))


def read_codes(source: Source, *, columns: ColumnOptions | None = None, encoding: str | None = None) -> ReadResult:
    """Read `code` and `code_name`, and `revision` if the table has several revisions of the classification."""
    return read_fields(source, CODE_FIELDS, columns, encoding)
