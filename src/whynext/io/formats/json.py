"""Reads JSON Lines, and JSON arrays of objects."""

import json
from functools import partial

import numpy as np
import polars as pl

from whynext.errors import InputError
from whynext.io import limits
from whynext.io.table import RawTable

_NESTED_VALUE_START = r"\[|:\s*\{"
# String literals, and any other characters that are not brackets or braces.
_NON_BRACKET_TEXT = r'(?:"(?:[^"\\\n]|\\.)*"|[^\[\]{}"])+'


def read_json(text: str, name: str, encoding: str) -> RawTable:
    """Return one row for each object in `text`. NaN and Infinity become null."""
    _check_nesting_depth(text, name)
    if text.lstrip().startswith("["):
        frame = _parse_json_lines(_convert_array_to_lines(text, name), name)
        return RawTable(name, frame, f"a JSON array, {encoding}")
    try:
        frame = _parse_json_lines(text, name)
    except pl.exceptions.PolarsError:
        # Polars reports no line number, and rejects the NaN that Python's `json` writes.
        lines = [_normalize_line(line, number, name) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        frame = _parse_json_lines("\n".join(lines), name)
    line_count = text.count("\n") + (0 if text.endswith("\n") else 1)
    row_numbers = 1 if line_count == frame.height else partial(_find_non_blank_line_numbers, text)
    return RawTable(name, frame, f"JSON Lines, {encoding}", row_numbers=row_numbers)


def _find_non_blank_line_numbers(text: str) -> pl.Series:
    return pl.Series([number for number, line in enumerate(text.split("\n"), 1) if line.strip()])


def _parse_json_lines(text: str, name: str) -> pl.DataFrame:
    """Infer the schema from all lines, and check the size limits before the frame is allocated."""
    data = text.encode()
    schema = pl.scan_ndjson(data, infer_schema_length=None).collect_schema()
    column_count = sum(map(_count_leaf_columns, schema.dtypes()))
    limits.check_column_count(column_count, name)
    limits.check_cell_count(column_count * text.count("\n"), name)
    return pl.read_ndjson(data, schema=schema)


def _count_leaf_columns(dtype: object) -> int:
    if isinstance(dtype, pl.Struct):
        return sum(_count_leaf_columns(field.dtype) for field in dtype.fields)
    if isinstance(dtype, pl.List):
        return _count_leaf_columns(dtype.inner)
    return 1


def _check_nesting_depth(text: str, name: str) -> None:
    """Reject nesting deeper than `MAX_JSON_DEPTH`, which could overflow the stack of the recursive parsers."""
    document = pl.Series([text])
    if not document.str.contains(_NESTED_VALUE_START).item():
        return
    brackets = np.frombuffer(document.str.replace_all(_NON_BRACKET_TEXT, "").item().encode(), np.uint8)
    depth_changes = np.isin(brackets, list(b"[{")).astype(np.int8) - np.isin(brackets, list(b"]}"))
    depths = depth_changes.cumsum(dtype=np.int32)
    # Subtract the running minimum, so that unmatched closing brackets do not offset later nesting.
    max_depth = (depths - np.minimum(np.minimum.accumulate(depths), 0)).max(initial=0)
    if max_depth > limits.MAX_JSON_DEPTH:
        raise InputError(
            f"{name} nests lists or objects deeper than the limit of {limits.MAX_JSON_DEPTH}, or leaves many unclosed. "
            "Write one whole, flat object a line."
        )


def _convert_array_to_lines(text: str, name: str) -> str:
    try:
        # `{**row}` raises TypeError unless `row` is an object.
        return "\n".join(json.dumps({**row}) for row in json.loads(text, parse_constant=lambda _: None))
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} is not a JSON array of objects ({error}). Write one whole object a line.") from None


def _normalize_line(line: str, line_number: int, name: str) -> str:
    """Return the object on `line` as standard JSON, with null for NaN and Infinity."""
    try:
        return json.dumps({**json.loads(line, parse_constant=lambda _: None)})
    except ValueError, TypeError:
        raise InputError(f"Line {line_number} of {name} is not a JSON object. Write one whole object a line.") from None
