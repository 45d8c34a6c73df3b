"""Detects a table's type (events, invoices, catalogue and so on) from its headers."""

from collections.abc import Sequence
from typing import NamedTuple

from whynext.io import schema
from whynext.io.column_mapping import ColumnOptions, count_field_headers, get_column_values
from whynext.io.formats.kgat import contains_triples
from whynext.io.readers.amazon_m2 import PREVIOUS_ITEMS_COLUMN
from whynext.io.schema import FieldSpec, find_header_by_name
from whynext.io.source import Sources, open_tables
from whynext.io.table import RawTable

_COMPLETENESS_BONUS = 2


class _TableSchema(NamedTuple):
    fields: Sequence[FieldSpec]
    requires_any_of: Sequence[str] = ()
    """Names of optional fields, of which the table must have at least one."""


# A tie goes to the first entry.
_SCHEMAS_BY_TYPE = {
    "interactions": _TableSchema(schema.INTERACTION_FIELDS),
    "events": _TableSchema(schema.EVENT_FIELDS, ("session", "user")),
    "invoices": _TableSchema(schema.INVOICE_FIELDS),
    "triples": _TableSchema(schema.TRIPLE_FIELDS),
    "links": _TableSchema(schema.LINK_FIELDS),
    "test": _TableSchema(schema.GROUND_TRUTH_FIELDS),
    "catalogue": _TableSchema(schema.CATALOG_FIELDS, ("title", "brand", "category", "description")),
    "codes": _TableSchema(schema.CODE_FIELDS, ("code_name",)),
    "companies": _TableSchema(schema.COMPANY_FIELDS, ("company_name", "company_industry")),
}


def detect_table_types(
    sources: Sources, columns: ColumnOptions, encoding: str | None
) -> dict[str | None, list[RawTable]]:
    """Open `sources`, and group the tables by type. Tables with no recognized header have the key None."""

    def score_header(row: Sequence[str]) -> int:
        return max(count_field_headers(row, table_schema.fields, columns) for table_schema in _SCHEMAS_BY_TYPE.values())

    tables_by_type: dict[str | None, list[RawTable]] = {}
    for table in open_tables(sources, score_header, encoding):
        tables_by_type.setdefault(_detect_table_type(table, columns), []).append(table)
    # Timestamped ratings have the headers of an event log. Accompanying triples identify them as interactions.
    if "triples" in tables_by_type and "events" in tables_by_type:
        tables_by_type["interactions"] = tables_by_type.get("interactions", []) + tables_by_type.pop("events")
    return tables_by_type


def _detect_table_type(table: RawTable, columns: ColumnOptions) -> str | None:
    if not table.has_header:
        return "triples" if contains_triples(table) else "interactions"
    if find_header_by_name(PREVIOUS_ITEMS_COLUMN, table.frame.columns):
        return "events"
    scores = {
        table_type: _score_schema(table_schema, table.frame.columns, columns)
        for table_type, table_schema in _SCHEMAS_BY_TYPE.items()
    }
    best_type = max(scores, key=lambda table_type: scores[table_type])
    return best_type if scores[best_type] else None


def _score_schema(table_schema: _TableSchema, headers: Sequence[str], columns: ColumnOptions) -> int:
    """Return the number of fields that have a header or a constant, plus a bonus if no required field is missing."""
    mapped_names: set[str] = set()
    unassigned_headers = list(headers)
    for field in table_schema.fields:
        values = get_column_values(columns, field.option_name or "") or get_column_values(columns, field.name)
        named_headers = [header for value in values if (header := find_header_by_name(value, headers))]
        matches = named_headers or field.match_headers(unassigned_headers)
        header = matches[0] if matches else None
        has_constant = any(value.startswith("=") for value in values)
        if header or has_constant:
            mapped_names.add(field.name)
            unassigned_headers = [other for other in unassigned_headers if other != header]
    has_required = all(field.name in mapped_names for field in table_schema.fields if field.is_required)
    has_any_of = not table_schema.requires_any_of or not mapped_names.isdisjoint(table_schema.requires_any_of)
    bonus = _COMPLETENESS_BONUS if has_required and has_any_of else 0
    return len(mapped_names) + bonus
