"""Detects non-sale rows that have no negative amount: credit notes, voids, drafts and failed orders."""

import re
from collections.abc import Sequence
from enum import IntFlag, StrEnum, auto
from functools import reduce
from operator import or_

import polars as pl

from whynext.io.column_mapping import ColumnOptions, get_column_values
from whynext.io.parsing.values import evaluate_streaming, is_negative, map_unique_values, parse_ids
from whynext.io.reader import RETURN_REASON, TableReader
from whynext.io.schema import (
    DOCUMENT_FIELDS,
    DOCUMENT_STATUS_FIELD,
    SIGNED_FIELDS,
    FieldSpec,
    find_header_by_name,
    normalize_header,
)
from whynext.io.table import RawTable

CANCELLED = "cancelled or void"
UNISSUED = "draft or failed"
IS_CONTINUED = "is_continued"
"""The column that marks a file's first row when the status of its document is in the previous file."""
IS_ORDER = "is_order"
"""The column that distinguishes the lines of orders from the events of click sessions."""
_CREDIT_NUMBER_PATTERN = r"^(?:C|S?CN|S?CM|CRN?)[-/_ ]?\d"
# Invoice numbers are one series if this fraction of them have the same prefix.
_MIN_SAME_PREFIX_FRACTION = 0.95
_MAX_DISPLAYED_NUMBER_LENGTH = 40
# The fields that identify a void document. A list of voids needs no other.
_VOID_FIELD_NAMES = ("supplier", "invoice", "session", *(field.name for field in DOCUMENT_FIELDS))
# Databases write these years where a row has no date.
_PLACEHOLDER_DATE = r"(?:^|\D)(?:0000|0001|1753|1899|1900|1970|9999)"


class VoidScope(StrEnum):
    """How much of a document a void row removes. The values are saved with a model."""

    DOCUMENT = "document"
    LINES = "lines"
    """The status may be that of a line, so the document's unlisted lines stay."""
    BESIDE_SALES = "beside sales"
    """The same file has sales of the document: its other lines, or a reissue."""


class _Status(IntFlag):
    """The status that a row's type, status, cancellation date and number indicate. A sale has no flag."""

    SALE = 0
    VOID = auto()
    """The whole document is cancelled."""
    CANCELLED = auto()
    """The document or just this line is cancelled."""
    REFUNDED = auto()
    CREDIT = auto()
    UNISSUED = auto()


# Values are compared as headers are. WooCommerce prefixes its statuses with "wc-".
_STATUS_PATTERNS = {
    _Status.VOID: r"(?:order|invoice)?void(?:ed)?|storn(?:o|iert)|발행취소(?:완료)?",
    _Status.CANCELLED: r"(?:order|invoice|wc)?cancell?(?:ed|ation)?|deleted|trash|(?:주문|결제)?취소(?:완료)?",
    _Status.REFUNDED: r"(?:wc|fully)?refunded|returned|(?:반품|환불)(?:완료)?",
    _Status.CREDIT: r"(?:sales|purchase|customer|vendor|supplier|a[pr]|out|in|acc(?:rec|pay))"
    r"(?:credit(?:note|memo)?|return|refund)s?|credit(?:note|memo)s?|cr?n|refunds?|return(?:s|order)?"
    r"|gutschrift|retoure|avoir",
    _Status.UNISSUED: r"(?:wc)?(?:failed|(?:checkout)?draft)",
}
_STATUSES_BY_REASON = {
    CANCELLED: _Status.VOID | _Status.CANCELLED,
    UNISSUED: _Status.UNISSUED,
    RETURN_REASON: _Status.REFUNDED | _Status.CREDIT,
}
_VOIDING = _STATUSES_BY_REASON[CANCELLED] | _Status.REFUNDED


def mark_documents(reader: TableReader, number_header: str | None, *, records_voids: bool = False) -> None:
    """Exclude rows by their document type, their status, their cancellation date and their number.

    Args:
        reader: The table that is being read.
        number_header: The header of the invoice numbers, if any.
        records_voids: Whether to also collect what a merge with other files needs: the voids and IS_CONTINUED.
    """
    order_header = number_header or reader.headers.get("session")
    statuses = []
    is_continued = False
    for field in DOCUMENT_FIELDS:
        for header in reader.candidates.get(field.name, []):
            values = parse_ids(reader.raw[header])
            if order_header and values.has_nulls():
                filled = _fill_from_first_lines(values, parse_ids(reader.raw[order_header]))
                is_continued |= field.name == "status" and filled[0] is None and filled.count() > values.count()
                values = filled
            statuses.append(_classify_values(values, field.name, header))
    is_detection_enabled = reader.column_options.get("document") != ""
    if number_header and is_detection_enabled and _may_have_credit_numbers(reader.raw[number_header]):
        ids = parse_ids(reader.raw[number_header])
        if (is_credit := _find_credit_numbers(ids)) is not None:
            statuses.append(_build_flags(is_credit, _Status.CREDIT))
            example = ids.filter(is_credit)[0][:_MAX_DISPLAYED_NUMBER_LENGTH]
            reader.messages.append(
                f"Numbers such as {example!r} in {number_header!r} are taken for credit notes or "
                "cancellations. If they are purchases, give --column document= to read them so."
            )
    if statuses:
        flags = reduce(or_, statuses)
        reader.excluded += [(_has_status(flags, status), reason) for reason, status in _STATUSES_BY_REASON.items()]
        # A void needs no buyer or item.
        reader.null_id_rules.append((_has_status(flags, _STATUSES_BY_REASON[CANCELLED]), CANCELLED))
        reader.null_id_rules.append((_has_status(flags, _Status.REFUNDED), RETURN_REASON))
        if records_voids:
            reader.void_scopes = _find_void_scopes(reader, flags)
    if records_voids and is_continued:
        reader.extra_columns.append((pl.int_range(len(reader.raw), eager=True) == 0).alias(IS_CONTINUED))


def complete_void_lists(
    tables: list[RawTable], columns: ColumnOptions, required_field: FieldSpec
) -> tuple[list[RawTable], ColumnOptions]:
    """Make tables that list only voids readable, although they lack columns that a sale needs.

    Returns:
        The `tables`, where each void list without a column for `required_field` has a blank one, and the `columns`,
        without the headers of line details if only void lists are given and none has them.
    """
    line_options = [option for option in columns if option not in _VOID_FIELD_NAMES]
    named_options = [option for option in line_options if any(get_column_values(columns, option))]
    absent_options = {option for option in named_options if not _find_named_headers(tables, option, columns)}
    constants = [value for value in get_column_values(columns, required_field.name) if value.startswith("=")]
    completed = []
    all_are_void_lists = True
    for table in tables:
        lacks_field = not constants and not _find_headers(table, required_field, columns)
        is_void_list = bool(lacks_field or absent_options) and _is_void_list(table, columns)
        all_are_void_lists &= is_void_list
        if lacks_field and is_void_list:
            table = table.reshape(table.frame.with_columns(pl.lit(None, pl.String).alias(required_field.name)))
        completed.append(table)
    if not all_are_void_lists:
        return completed, columns
    remaining = {option: values for option, values in columns.items() if option not in absent_options}
    if constants:
        remaining[required_field.name] = columns[required_field.name]
    return completed, remaining


def _find_named_headers(tables: Sequence[RawTable], option: str, columns: ColumnOptions) -> list[str]:
    names = get_column_values(columns, option)
    return [header for table in tables for name in names if (header := find_header_by_name(name, table.frame.columns))]


def _find_headers(table: RawTable, field: FieldSpec, columns: ColumnOptions) -> list[str]:
    named_headers = _find_named_headers([table], field.name, columns)
    if named_headers or "" in get_column_values(columns, field.name):
        return named_headers
    return field.match_headers(table.frame.columns)


def _is_void_list(table: RawTable, columns: ColumnOptions) -> bool:
    if not table.has_header or table.original_frame is not None or table.frame.is_empty():
        return False
    for frame in (table.frame.head(1), table.frame):
        statuses = [
            _classify_values(parse_ids(frame[header]), field.name, header)
            for field in DOCUMENT_FIELDS
            for header in _find_headers(table, field, columns)
        ]
        if not statuses or not _has_status(reduce(or_, statuses), _VOIDING).all():
            return False
    return True


def _find_void_scopes(reader: TableReader, flags: pl.Series) -> pl.Series | None:
    """Return each row's `VoidScope`, or None if no row voids a sale. A credit note voids nothing, even when void."""
    rows = (_has_status(flags, _VOIDING) & ~_has_status(flags, _Status.CREDIT)).arg_true()
    if rows.is_empty():
        return None
    signs = [
        is_negative(reader.raw[header][rows])
        for field in SIGNED_FIELDS
        for header in reader.candidates.get(field.name, [])
    ]
    is_reversal = pl.any_horizontal(False, *map(pl.lit, signs))
    scope = (
        pl.when(pl.lit(_has_status(flags[rows], _Status.VOID)) & ~is_reversal)
        .then(pl.lit(VoidScope.DOCUMENT.value))
        .when(pl.lit(_has_status(flags[rows], _STATUSES_BY_REASON[CANCELLED])) | ~is_reversal)
        .then(pl.lit(VoidScope.LINES.value))
    )
    scopes = pl.repeat(None, len(flags), dtype=pl.Enum(VoidScope), eager=True)
    return scopes.scatter(rows, pl.select(scope.cast(scopes.dtype)).to_series())


def _has_status(flags: pl.Series, status: _Status) -> pl.Series:
    """Return whether each row has any flag of `status`."""
    return (flags & status.value) != 0


def _build_flags(mask: pl.Series, status: _Status) -> pl.Series:
    return mask.fill_null(False).cast(pl.UInt8) * status.value


def _fill_from_first_lines(values: pl.Series, orders: pl.Series) -> pl.Series:
    """Shopify's exports, among others, give an order's status on its first line only."""
    lines = pl.DataFrame({"value": values, "order": orders})
    value = pl.col("value")
    order = pl.col("order")
    if lines.select((value.is_not_null() & (order == order.shift())).any()).item():
        return values
    return lines.select(pl.when(order.is_null()).then(value).otherwise(value.first().over(order.rle_id()))).to_series()


def _classify_values(values: pl.Series, field_name: str, header: str) -> pl.Series:
    """Return the `_Status` flags of each of a column's `values`."""
    if field_name == "cancelled":
        is_date = values.str.contains(r"[1-9]\d{3}|\d[-/.]\d*[1-9]") & ~values.str.contains(_PLACEHOLDER_DATE)
        return _build_flags(is_date, _Status.VOID)
    synonyms = {}
    if field_name == "document":
        synonyms[_Status.REFUNDED] = _Status.CREDIT
        # As a type, "Draft" may be a payment method or a product.
        synonyms[_Status.UNISSUED] = _Status.SALE
    if field_name == "document" or DOCUMENT_STATUS_FIELD.match_headers([header]):
        synonyms[_Status.CANCELLED] = _Status.VOID

    def classify_unique(unique_values: pl.Series) -> pl.Series:
        keys = [normalize_header(value) for value in unique_values]
        # Alone, "credit" could be a payment method or a side of the ledger.
        credit_keys = ("credit", "cr", "cm") if {"invoice", "inv"} & set(keys) else ()
        statuses = [_Status.CREDIT if key in credit_keys else _match_status(key) for key in keys]
        return pl.Series([synonyms.get(status, status).value for status in statuses], dtype=pl.UInt8)

    return map_unique_values(values, classify_unique).fill_null(_Status.SALE.value)


def _match_status(key: str) -> _Status:
    return next((status for status, pattern in _STATUS_PATTERNS.items() if re.fullmatch(pattern, key)), _Status.SALE)


def _may_have_credit_numbers(numbers: pl.Series) -> bool:
    """Return False if a scan of the raw `numbers` shows that converting them to ids would find no credit note."""
    if numbers.dtype != pl.String:
        return not numbers.dtype.is_numeric()
    return bool(evaluate_streaming(numbers, pl.first().str.contains(r"^\s*S?C").any()).item())


def _find_credit_numbers(ids: pl.Series) -> pl.Series | None:
    """Return a mask of the credit note numbers, such as C536379 among 536365 or CN-0007 among INV-0912, or None.

    The other `ids` must be one series: among the numbers of many suppliers, the prefix C is not evidence.
    """
    is_credit = ids.str.contains(_CREDIT_NUMBER_PATTERN).fill_null(False)
    if not is_credit.any():
        return None
    other_ids = ids.filter(~is_credit).drop_nulls().unique()
    if ids.filter(is_credit).n_unique() > len(other_ids):
        return None
    prefixes = other_ids.str.extract(r"^(\D*)")
    most_common_prefix = prefixes.mode()[0]
    if (prefixes == most_common_prefix).sum() < _MIN_SAME_PREFIX_FRACTION * len(other_ids):
        return None
    # Among A100 and B100, C100 is only another series.
    if most_common_prefix or not other_ids.str.contains(r"^\d+$").any():
        is_credit &= ~ids.str.contains(r"^C[-/_ ]?\d").fill_null(False)
    return is_credit if is_credit.any() else None
