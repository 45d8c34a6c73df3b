"""Maps a table's headers to schema fields, and builds the error for a field that is missing or ambiguous."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches

import polars as pl

from whynext.errors import InputError
from whynext.io.limits import MAX_COLUMN_COUNT
from whynext.io.parsing.values import parse_ids
from whynext.io.schema import FieldSpec, find_header_by_name, normalize_header
from whynext.utils.formatting import format_names

type ColumnOptions = Mapping[str, str | Sequence[str]]
"""The `--column` value, or values in order of precedence, for each field name. See `column_options`."""

_MIN_HEADER_SIMILARITY = 0.82
_MAX_FUZZY_HEADER_COUNT = 60
_MAX_FUZZY_HEADER_LENGTH = 50
_MAX_EXAMPLE_COLUMN_COUNT = 5
_MAX_EXAMPLE_LENGTH = 50
_EXAMPLE_SEARCH_ROW_COUNT = 1000
_MISSING_FIELD_HINTS = {
    "supplier": " For one company's own ledger, give its name with --ledger-of.",
    "buyer": " If every line has the same buyer, give its name with --column buyer==NAME.",
}


def get_column_values(columns: ColumnOptions, field_name: str) -> list[str]:
    """Return the distinct values that `columns` has for `field_name`, in order."""
    values = columns.get(field_name, ())
    return [values] if isinstance(values, str) else list(dict.fromkeys(values))


def find_similar_headers(field: FieldSpec, headers: Sequence[str]) -> list[str]:
    """Return the `headers` that may be misspellings of one of the field's aliases."""
    aliases = sorted(set().union(*field.alias_tiers))
    similar_headers = []
    for header in headers[:_MAX_FUZZY_HEADER_COUNT]:
        normalized = normalize_header(header[:_MAX_FUZZY_HEADER_LENGTH])
        if get_close_matches(normalized, aliases, n=1, cutoff=_MIN_HEADER_SIMILARITY):
            similar_headers.append(header)
    return similar_headers


def count_field_headers(row: Sequence[str], fields: Sequence[FieldSpec], columns: ColumnOptions) -> int:
    """Return how many values of `row` match an alias of one of `fields`, or a header named in `columns`."""
    headers = [value for value in row if value][:MAX_COLUMN_COUNT]
    alias_matches = {header for field in fields for header in field.match_headers(headers)}
    names = [name for field_name in columns for name in get_column_values(columns, field_name)]
    name_matches = {header for name in names if (header := find_header_by_name(name, headers))}
    return len(alias_matches | name_matches)


def choose_headers(
    fields: Sequence[FieldSpec], frame: pl.DataFrame, columns: Mapping[str, str], table_name: str
) -> dict[str, list[str]]:
    """Return the candidate headers of each field that has any. Only an optional field can have more than one.

    Headers named in `columns` are assigned first. The other fields are then matched by alias, in order.

    Raises:
        InputError: If a named header is missing, or a required field does not have exactly one column of its own.
    """
    candidates = _resolve_named_headers(fields, frame.columns, columns, table_name)
    for field in fields:
        if field.name in candidates:
            continue
        assigned_headers = {matches[0] for matches in candidates.values() if len(matches) == 1}
        matches = field.match_headers([header for header in frame.columns if header not in assigned_headers])
        if field.is_required and len(matches) != 1:
            raise build_unresolved_column_error(field, matches, frame, table_name)
        candidates[field.name] = matches
    required_names = [field.name for field in fields if field.is_required]
    if len({candidates[name][0] for name in required_names}) < len(required_names):
        raise InputError(
            f"One column of {table_name} is named for two of {format_names(required_names)}. "
            "Give each its own --column."
        )
    return {name: matches for name, matches in candidates.items() if matches}


def _resolve_named_headers(
    fields: Sequence[FieldSpec], headers: Sequence[str], columns: Mapping[str, str], table_name: str
) -> dict[str, list[str]]:
    """Return `[header]` for each field that `columns` names, and `[]` for an optional field that it sets to ""."""
    candidates: dict[str, list[str]] = {}
    for field in fields:
        option = field.option_name if field.option_name in columns else field.name
        name = columns.get(option or "")
        if name is None:
            continue
        if name == "" and not field.is_required:
            candidates[field.name] = []
        elif header := find_header_by_name(name, headers):
            candidates[field.name] = [header]
        elif field.option_name in (None, option):
            raise InputError(
                f"{table_name} has no column {name!r}. Its columns are {format_names(headers)}. "
                f"Name one of them with --column {option}=NAME."
            )
    return candidates


def build_unresolved_column_error(
    field: FieldSpec, matches: Sequence[str], frame: pl.DataFrame, table_name: str
) -> InputError:
    """Return the error for a required `field` whose `matches` are empty or hold more than one header."""
    option = field.option_name or field.name
    if field.by_header_only:
        hint = f"Give the right one alone the header {field.name!r}"
    else:
        hint = f"Name the right one with --column {option}=NAME"
    if matches:
        examples = " and ".join(_describe_column(frame[header]) for header in matches[:_MAX_EXAMPLE_COLUMN_COUNT])
        return InputError(
            f"{table_name} could take its {field.name} from any of {format_names(matches)}: see {examples}. {hint}."
        )
    similar_headers = find_similar_headers(field, frame.columns)
    suggestion = f" Perhaps it is {_describe_column(frame[similar_headers[0]])}." if similar_headers else ""
    return InputError(
        f"{table_name} has no {option} column. Its columns are {format_names(frame.columns)}.{suggestion} "
        f"{hint}, or add it to the file.{_MISSING_FIELD_HINTS.get(field.name, '')}"
    )


def _describe_column(column: pl.Series) -> str:
    """Return the column's header and its first non-blank value, for an error message."""
    values = parse_ids(column.head(_EXAMPLE_SEARCH_ROW_COUNT)).drop_nulls()
    example = f"holds {values[0][:_MAX_EXAMPLE_LENGTH]!r}" if len(values) else "begins blank"
    return f"{column.name[:_MAX_EXAMPLE_LENGTH]!r}, which {example}"
