"""Parses columns as ids, text and numbers."""

import html
import re
import unicodedata
from collections.abc import Callable

import polars as pl

TOTAL_PATTERN = r"(?i)^((grand|sub)\W?)?(totals?|sum|summe|gesamt|합\s*계|총\s*계|소\s*계)\W*$"
_MAX_IN_MEMORY_ROW_COUNT = 50_000
_PATTERN_SAMPLE_SIZE = 100
_DECIMAL_MARK_SAMPLE_SIZE = 1000
_HTML_ENTITY = re.compile(r"&(?:amp;)*(#\d{1,7};|#[xX][0-9a-fA-F]{1,6};|\w+;)")
_CURRENCY = r"[A-Z]{0,2}\p{Sc}|원|円|元|USD|EUR|GBP|KRW|JPY|CNY|CHF|CAD|AUD|NZD|INR|SEK|NOK|DKK|PLN|kr\.?|zł"
_NEGATIVE_NUMBER = r"^(?:-[0-9.,]+(?:[eE][-+]?\d+)?|\(-?[0-9.,]+\)|[0-9.,]+(?:-|CR))$"
_HTML_TAG = r"(?i)</?(?:a|b|br|div|em|font|h[1-6]|i|img|li|ol|p|span|strong|table|td|tr|u|ul)(?:\s[^<>]*)?/?>"
_THOUSANDS_SEPARATOR = r"[,\xa0\x{202F}]"
_ANSI_COLOR_CODE = r"\x1b\[[0-9;]*m"
_POINT_DECIMAL = r"^(?:\d*|[1-9]\d{0,2}(?:,\d{2,3})*,\d{3})(?:\.\d*)?(?:[eE][-+]?\d+)?$"
_COMMA_DECIMAL = r"^(?:\d*|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d*)?(?:[eE][-+]?\d+)?$"


def evaluate_streaming(values: pl.Series, *expressions: pl.Expr) -> pl.DataFrame:
    """Evaluate `expressions`, in which `pl.first()` is `values`, in parallel chunks. Series methods use one core."""
    columns = (expression.alias(str(index)) for index, expression in enumerate(expressions))
    query = values.to_frame("values").lazy().select(columns)
    return query.collect(engine="streaming" if len(values) > _MAX_IN_MEMORY_ROW_COUNT else "in-memory")


def map_unique_values(values: pl.Series, convert: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """Apply `convert` to the distinct non-null `values`, and broadcast the results to all rows."""
    unique_values = values.drop_nulls().unique(maintain_order=True)
    converted = convert(unique_values)
    if unique_values.is_empty():
        return converted.extend_constant(None, values.len())
    if converted.dtype == unique_values.dtype and converted.equals(unique_values):
        return values
    return values.replace_strict(unique_values, converted, default=None, return_dtype=converted.dtype)


def normalize_id(text: str) -> str:
    """Apply the whitespace and Unicode normalization of `parse_ids` to one user-provided id."""
    return unicodedata.normalize("NFC", text.strip()).replace("\xa0", " ")


def parse_ids(values: pl.Series) -> pl.Series:
    """Return `values` as stripped strings, null where blank. An integer has no decimals, whatever its dtype."""
    if values.dtype.is_integer():
        return values.cast(pl.String)
    if values.dtype.is_numeric():
        numbers = values.fill_nan(None) if values.dtype.is_float() else values
        return numbers.cast(pl.String).str.replace(r"\.0+$", "")
    if values.dtype.is_nested() or values.dtype in (pl.Object, pl.Duration, pl.Binary):
        values = pl.Series(values.name, [_format_value(value) for value in values.to_list()], pl.String)
    text = values.cast(pl.String)
    # Most columns are ASCII with nothing to strip, and need no copy.
    byte_count = pl.first().str.len_bytes()
    stripped_length = pl.first().str.strip_chars().str.len_chars()
    is_stripped_ascii = evaluate_streaming(text, ((stripped_length == byte_count) & (byte_count > 0)).all()).item()
    if not is_stripped_ascii:
        text = text.str.strip_chars().replace("", None)
    # pandas writes integers as floats when their column has nulls.
    if _all_match(text, r"^-?\d+\.0$"):
        return text.str.strip_suffix(".0")
    # A spreadsheet exports numbers in their display format.
    if _all_match(text, rf"^(0|[1-9]\d{{0,2}}({_THOUSANDS_SEPARATOR}\d{{3}})*)$"):
        return text.str.replace_all(_THOUSANDS_SEPARATOR, "")
    if is_stripped_ascii or text.str.len_chars().equals(text.str.len_bytes()):
        return text
    # macOS stores accents and Korean syllables decomposed (NFD). Text from web pages has no-break spaces.
    return map_unique_values(
        text, lambda unique_text: unique_text.str.normalize("NFC").str.replace_all("\xa0", " ", literal=True)
    )


def _all_match(text: pl.Series, pattern: str) -> bool:
    """Return whether all of `text` matches `pattern`. The first rows nearly always have a mismatch, if any does."""
    return all(values.str.contains(pattern).all() for values in (text.head(_PATTERN_SAMPLE_SIZE), text))


def _format_value(value: object) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{key}: {_format_value(member)}" for key, member in value.items() if member is not None)
    if isinstance(value, list):
        return " | ".join(filter(None, map(_format_value, value)))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return "" if value is None else str(value)


def is_total(value: str) -> bool:
    """Return whether `value` is the label of a total row, such as "Grand total"."""
    return bool(pl.Series([value]).str.contains(TOTAL_PATTERN).item())


def parse_text(values: pl.Series) -> pl.Series:
    """Return `values` as display text: HTML entities decoded, tags removed and whitespace collapsed."""
    return map_unique_values(_ensure_strings(values), _normalize_text)


def _ensure_strings(values: pl.Series) -> pl.Series:
    return values if values.dtype == pl.String else parse_ids(values)


def _normalize_text(text: pl.Series) -> pl.Series:
    text = text.str.replace_all(_ANSI_COLOR_CODE, "").str.replace_all(_HTML_TAG, " ")
    escaped = text.filter(text.str.contains(r"&#?\w+;"))
    if escaped.len():
        escaped = escaped.unique()
        text = text.replace(escaped, [_decode_entities(value) for value in escaped])
    return parse_ids(text.str.replace_all(r"[\s\p{Cc}]+", " "))


def _decode_entities(text: str) -> str:
    """Decode only the entities that end in a semicolon. `html.unescape` alone would corrupt "cut&copy"."""
    return _HTML_ENTITY.sub(lambda match: html.unescape(f"&{match[1]}"), text)


def is_negative(values: pl.Series) -> pl.Series:
    """Return whether each value is written as -5, (5), 5- or 5 CR. This works even if the decimal mark is ambiguous."""
    if values.dtype.is_numeric():
        return (values < 0).fill_null(False)
    text = _ensure_strings(values)
    is_below_zero = evaluate_streaming(text, pl.first().cast(pl.Float64, strict=False) < 0).to_series()
    if is_below_zero.null_count() == text.null_count():
        return is_below_zero.fill_null(False)
    # Only a value with a character other than digits and separators can have a sign.
    may_be_signed = evaluate_streaming(text, pl.first().str.contains(r"[^0-9.,]").fill_null(False)).to_series()
    has_sign = map_unique_values(
        text.filter(may_be_signed), lambda unique_text: _has_negative_sign(_remove_currency(unique_text))
    )
    return may_be_signed.scatter(may_be_signed.arg_true(), has_sign)


def _remove_currency(text: pl.Series) -> pl.Series:
    """Remove currencies, spaces and apostrophes, and normalize the minus sign."""
    text = text.str.normalize("NFKC").str.replace(r"[\x{2212}\x{2013}△▲]", "-")
    return text.str.replace_all(_CURRENCY + r"|[\s'\x{2019}]", "")


def _has_negative_sign(text: pl.Series) -> pl.Series:
    is_nonzero = text.str.contains("[1-9]")
    return text.str.contains(_NEGATIVE_NUMBER) & is_nonzero


def parse_numbers(values: pl.Series) -> pl.Series:
    """Return floats. The decimal mark is inferred from the entire column. If it is ambiguous, 1,234 is null."""
    if values.dtype.is_numeric():
        return values.cast(pl.Float64).fill_nan(None)
    if values.dtype == pl.String and (numbers := _parse_float_literals(values)) is not None:
        return numbers
    return map_unique_values(parse_ids(values), _parse_localized_numbers)


def _parse_float_literals(text: pl.Series) -> pl.Series | None:
    """Cast `text`, or return None if a value is not a finite float or the point may be a thousands separator."""
    numbers = evaluate_streaming(text, pl.first().cast(pl.Float64, strict=False)).to_series().alias(text.name)
    if numbers.null_count() > text.null_count() or not numbers.is_finite().all():
        return None
    # A thousands separator has exactly three digits after it.
    has_decimal_point = text.head(_DECIMAL_MARK_SAMPLE_SIZE).str.contains(r"\.(\d\d?|\d{4,})$").any()
    return numbers if has_decimal_point or not text.str.contains(".", literal=True).any() else None


def _parse_localized_numbers(text: pl.Series) -> pl.Series:
    """Parse `text` with a decimal point and with a decimal comma, and use the one that the column has evidence for."""
    signed_text = _remove_currency(text)
    unsigned_text = signed_text.str.strip_suffix("CR").str.strip_chars("+-()")
    point_text = pl.col("text").str.extract(_POINT_DECIMAL, 0).str.replace_all(",", "", literal=True)
    comma_text = pl.col("text").str.extract(_COMMA_DECIMAL, 0).str.replace_all(".", "", literal=True)
    candidates = unsigned_text.to_frame("text").select(point=point_text, comma=comma_text.str.replace(",", "."))
    candidates = candidates.cast(pl.Float64, strict=False)
    point = pl.col("point")
    comma = pl.col("comma")
    # These currencies are written with a decimal point.
    has_point_currency = bool(text.str.contains(r"^-?[$£¥₩]|원").any())
    has_point_evidence = (point.is_not_null() & comma.is_null()).any() | has_point_currency
    has_comma_evidence = (comma.is_not_null() & point.is_null()).any()
    magnitude = (
        pl.when(point.is_null() | comma.is_null() | (point == comma))
        .then(pl.coalesce(point, comma))
        .when(has_point_evidence != has_comma_evidence)
        .then(pl.when(has_point_evidence).then(point).otherwise(comma))
    )
    return candidates.select(pl.when(_has_negative_sign(signed_text)).then(-magnitude).otherwise(magnitude)).to_series()
