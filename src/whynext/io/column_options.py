"""Resolves `--column ROLE=VALUE` options. A field may have several values, and each file gets the first that applies.

A value is a header, which applies to the files that have it; a blank, which applies to every file and leaves the field
unread; or, for the buyer, a constant written `=NAME`, which applies to the files that have no buyer column.
"""

from collections.abc import Sequence

import polars as pl

from whynext.errors import InputError
from whynext.io.column_mapping import ColumnOptions, find_similar_headers, get_column_values
from whynext.io.parsing.values import normalize_id
from whynext.io.schema import FieldSpec, find_header_by_name
from whynext.io.table import RawTable
from whynext.utils.formatting import format_names

_CONSTANT_FIELD_NAME = "buyer"
_CONSTANT_PREFIX = "="


class _SavedValue(str):
    """A value from a model's saved settings. It was given for earlier files, so no new file has to match it."""

    __slots__ = ()


def merge_config_columns(configured: ColumnOptions, provided: ColumnOptions) -> dict[str, str | tuple[str, ...]]:
    """Combine a config file's values with the options'. Headers override headers, and a constant a constant."""
    merged = {}
    for field_name in {**configured, **provided}:
        values = get_column_values(provided, field_name)
        provided_constant_flags = {_is_constant(field_name, value) for value in values}
        for value in get_column_values(configured, field_name):
            if _is_constant(field_name, value) not in provided_constant_flags:
                values.append(value)
        merged[field_name] = _pack_values(values)
    return merged


def merge_saved_columns(saved: ColumnOptions, provided: ColumnOptions) -> dict[str, str | tuple[str, ...]]:
    """Combine a model's saved values with an update's, which take precedence."""
    merged = {}
    for field_name in {**saved, **provided}:
        values = get_column_values(provided, field_name)
        if "" not in values:
            values += [_SavedValue(value) for value in get_column_values(saved, field_name)]
        merged[field_name] = _pack_values(values)
    return merged


def assign_columns(
    tables: Sequence[RawTable], fields: Sequence[FieldSpec], columns: ColumnOptions
) -> list[tuple[RawTable, dict[str, str]]]:
    """Choose the one value of each field that applies to each table.

    Args:
        tables: The files of one reader.
        fields: The fields that the reader fills.
        columns: The user's values for each field.

    Returns:
        Each table, with a buyer column added if a constant applies to it, and its header for each field. A field to
        which no value applies is absent, so that the table keeps its alias match.

    Raises:
        InputError: If a value applies to no table, or if it is ambiguous which constant a table gets.
    """
    assignments = [_select_headers(table, columns) for table in tables]
    for field in fields:
        option = field.option_name or field.name
        _check_headers_used(option, get_column_values(columns, option), tables, assignments)
    for field in fields:
        if field.name == _CONSTANT_FIELD_NAME:
            tables = _apply_constant(field, get_column_values(columns, field.name), tables, assignments)
    return list(zip(tables, assignments, strict=True))


def _pack_values(values: list[str]) -> str | tuple[str, ...]:
    distinct = tuple(dict.fromkeys(values))
    return distinct[0] if len(distinct) == 1 else distinct


def _is_constant(field_name: str, value: str) -> bool:
    return field_name == _CONSTANT_FIELD_NAME and value.startswith(_CONSTANT_PREFIX)


def _select_headers(table: RawTable, columns: ColumnOptions) -> dict[str, str]:
    headers = {}
    for field_name in columns:
        for value in get_column_values(columns, field_name):
            header = None if _is_constant(field_name, value) else find_header_by_name(value, table.frame.columns)
            if header or not value:
                headers[field_name] = header or ""
                break
    return headers


def _check_headers_used(
    option: str, values: list[str], tables: Sequence[RawTable], assignments: list[dict[str, str]]
) -> None:
    """Reject a header that no table uses: it is mistyped, or an earlier value shadows it."""
    for value in values:
        # A lone saved header is still required: in its absence, an alias match may hold other ids than the model's.
        is_optional = isinstance(value, _SavedValue) and len(values) > 1
        if not value or is_optional or _is_constant(option, value):
            continue
        matches = [
            (table, header, assignment[option])
            for table, assignment in zip(tables, assignments, strict=True)
            if (header := find_header_by_name(value, table.frame.columns))
        ]
        if not matches:
            headers = list(dict.fromkeys(header for table in tables for header in table.frame.columns))
            subject = f"{tables[0].name} has no column {value!r}. Its"
            if len(tables) > 1:
                subject = f"The input has no column {value!r} in any of its {len(tables)} files. Their"
            raise InputError(
                f"{subject} columns are {format_names(headers)}. Name one of them with --column {option}=NAME."
            )
        if all(header != selected for _, header, selected in matches):
            table, _, selected = matches[0]
            raise InputError(
                f"--column {option}={value} would have no effect, because --column {option}={selected} comes first "
                f"and also applies to {table.name}. Give only one of them."
            )


def _apply_constant(
    field: FieldSpec, values: list[str], tables: Sequence[RawTable], assignments: list[dict[str, str]]
) -> list[RawTable]:
    """Add the constant as a column to each table that has neither a named header nor an alias match for `field`."""
    constants = [value for value in values if _is_constant(field.name, value)]
    provided = [value for value in constants if not isinstance(value, _SavedValue)]
    if len(provided) > 1:
        raise InputError(
            f"--column {field.name}==NAME is given {len(provided)} names, and nothing says which file gets which. "
            f"Add a {field.name} column to those files, or add them one at a time with `whynext update`."
        )
    indices = [
        index
        for index, table in enumerate(tables)
        if table.has_header and field.name not in assignments[index] and not field.match_headers(table.frame.columns)
    ]
    result = list(tables)
    if not constants or not indices:
        return result
    if not provided and len(constants) > 1:
        raise InputError(
            f"{tables[indices[0]].name} has no {field.name} column, and earlier files without one belonged to "
            f"{format_names([value[1:] for value in constants])}. "
            f"Name its {field.name} with --column {field.name}==NAME."
        )
    name = normalize_id(constants[0].removeprefix(_CONSTANT_PREFIX))
    if not name:
        raise InputError(f"--column {field.name}== has a blank name. Write it as --column {field.name}==NAME.")
    _check_misspelled_headers(field, name, [tables[index] for index in indices], is_saved=not provided)
    for index in indices:
        frame = tables[index].frame.with_columns(pl.lit(name).alias(field.name))
        result[index] = tables[index].reshape(frame, None, f"Every line's {field.name} is {name!r}.")
    return result


def _check_misspelled_headers(field: FieldSpec, name: str, tables: list[RawTable], *, is_saved: bool) -> None:
    """Reject the constant `name` if a table may have a misspelled header for `field`.

    A newly provided constant is accepted if every table has such a header, since it can be meant for no other table.
    """
    similar_headers = [find_similar_headers(field, table.frame.columns) for table in tables]
    if all(similar_headers) and not is_saved:
        return
    for table, headers in zip(tables, similar_headers, strict=True):
        if headers:
            raise InputError(
                f"Every line of {table.name} would get the {field.name} {name!r}, but its column {headers[0]!r} may "
                f"hold its own. If it does, add --column {field.name}={headers[0]}. If not, rename that column."
            )
