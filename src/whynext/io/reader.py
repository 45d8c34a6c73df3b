"""The steps that all readers share: map columns to fields, parse their values, and record why rows are dropped."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import polars as pl

from whynext.errors import InputError
from whynext.io.column_mapping import ColumnOptions, choose_headers, count_field_headers
from whynext.io.column_options import assign_columns
from whynext.io.parsing.datetimes import parse_datetimes
from whynext.io.parsing.values import (
    TOTAL_PATTERN,
    evaluate_streaming,
    is_negative,
    is_total,
    parse_ids,
    parse_numbers,
    parse_text,
)
from whynext.io.provenance import RowProvenance, tag_rows
from whynext.io.schema import SIGNED_FIELDS, FieldSpec
from whynext.io.source import Sources, open_tables
from whynext.io.table import RawTable
from whynext.utils.formatting import format_names

ATTRIBUTE_PREFIX = "attribute:"
RETURN_REASON = "return or credit note"
VOID_SCOPE = "void_scope"

_MAX_NON_DATA_ROW_COUNT = 5  # Totals, blank rows and text below the table.
_MAX_EXAMPLE_LENGTH = 40
_MASK_COLUMN = "left out because"
_SCIENTIFIC_NOTATION = r"^\d([.,]\d+)?[eE]\+\d\d$"
_PARSERS = {"id": parse_ids, "text": parse_text, "number": parse_numbers, "time": parse_datetimes}
_FORMAT_EXAMPLES = {"number": "1234.5", "time": "2024-01-31 09:30"}


@dataclass(frozen=True)
class ReadResult:
    """The parsed rows of a reader's input. Each input row is either in `frame` or counted in `dropped_counts`."""

    frame: pl.DataFrame
    read_row_count: int
    dropped_counts: dict[str, int]
    """The number of dropped rows for each reason."""
    columns: dict[str, str]
    """The input header for each field name."""
    messages: list[str]
    returns: pl.DataFrame
    """The required id fields of the rows that were dropped as returns."""
    provenance: RowProvenance
    """Aligned with the rows of `frame`, so remove rows with `drop_rows` and do not reorder them."""
    voids: pl.DataFrame = field(default_factory=pl.DataFrame)
    """The dropped rows that void a sale, with the columns of `frame` and `VOID_SCOPE`."""

    def summarize(self) -> list[str]:
        """Return user-facing sentences on the row counts and the column mapping, followed by `messages`."""
        mapping = ", ".join(f"{field_name}={header!r}" for field_name, header in self.columns.items())
        return [
            f"Read {_format_row_count(self.read_row_count)} and used {self.frame.height:,}.",
            f"Columns: {mapping}.",
            *(f"Left out {_format_row_count(count)}: {reason}." for reason, count in self.dropped_counts.items()),
            *self.messages,
        ]

    @property
    def name(self) -> str:
        return ", ".join(table.name for table in self.provenance.tables)

    def drop_rows(self, predicate: pl.Expr, reason: str) -> ReadResult:
        """Return a copy without the rows where `predicate` is true, which are recorded as dropped for `reason`."""
        mask = self.frame.with_columns(predicate.fill_null(False).alias(_MASK_COLUMN))[_MASK_COLUMN]
        dropped_counts = Counter(self.dropped_counts) + Counter({reason: int(mask.sum())})
        provenance = self.provenance.drop_rows(mask, reason)
        return replace(self, frame=self.frame.filter(~mask), dropped_counts=dict(dropped_counts), provenance=provenance)

    def get_dropped_rows(self) -> pl.DataFrame:
        """Return `file, row, cause` for each dropped row, followed by its original values."""
        return self.provenance.get_dropped_rows()


def _format_row_count(count: int) -> str:
    return f"{count:,} {'row' if count == 1 else 'rows'}"


class TableReader:
    """Parses one table. A reader may change the header mapping, or add columns and row masks, before `read_rows`."""

    def __init__(self, table: RawTable, fields: Sequence[FieldSpec], columns: Mapping[str, str]) -> None:
        self.table = table
        self.name = table.name
        self.raw = table.frame
        self.column_options = columns
        self.candidates = choose_headers(fields, self.raw, columns, self.name)
        """The matching headers of each field that has any."""
        self.headers = {name: matches[0] for name, matches in self.candidates.items() if len(matches) == 1}
        """The header of each field that has exactly one match."""
        self.fields = {spec.name: spec for spec in fields}
        self.extra_columns: list[pl.Series] = []
        self.excluded: list[tuple[pl.Series, str]] = []
        """`(mask, reason)` for rows to drop even though they have all required ids."""
        self.null_id_rules: list[tuple[pl.Series, str]] = []
        """`(mask, reason)` for rows that are reported with `reason`, not "no <field>", if a required id is null."""
        self.void_scopes: pl.Series | None = None
        """The scope of each row that voids a sale. Null for the other rows."""
        self.messages = list(table.messages)
        self._id_cache: dict[str, pl.Series] = {}

    def read_rows(self) -> ReadResult:
        """Return the valid rows, with one parsed column for each mapped field and the `extra_columns`."""
        required_ids = {name: self.parse_field_ids(name) for name in self.headers if self.fields[name].is_required}
        dropped = self._find_dropped_rows(pl.DataFrame(required_ids))
        keep_mask = pl.repeat(True, len(self.raw), eager=True).scatter(dropped["row_index"], False)
        # Voids are parsed with the sales, whose values may disambiguate the format of their dates and amounts.
        parse_mask = keep_mask if self.void_scopes is None else keep_mask | self.void_scopes.is_not_null()
        frame = self._parse_columns(required_ids, parse_mask if len(dropped) else None)
        voids = frame.clear()
        if self.void_scopes is not None:
            scopes = self.void_scopes.filter(parse_mask).alias(VOID_SCOPE)
            voids = frame[scopes.is_not_null().arg_true()].with_columns(scopes.drop_nulls())
            frame = frame.filter(keep_mask.filter(parse_mask))
        self._report_ambiguous_fields()

        returns = pl.DataFrame(required_ids)[dropped.filter(cause=RETURN_REASON)["row_index"]]
        footer_indices = pl.int_range(len(self.raw), len(self.table), dtype=pl.UInt32, eager=True)
        dropped = pl.concat([dropped, tag_rows(footer_indices, "text below the table")])
        return ReadResult(
            frame=frame,
            read_row_count=len(self.table),
            dropped_counts=dict(dropped["cause"].value_counts().sort("cause").rows()),
            columns=self.headers,
            messages=self.messages,
            returns=returns,
            provenance=RowProvenance([self.table], keep_mask.arg_true(), dropped),
            voids=voids,
        )

    def parse_field_ids(self, field_name: str) -> pl.Series:
        """Return the column of `field_name` parsed as ids, one for each row of `raw`. The result is cached."""
        if field_name not in self._id_cache:
            self._id_cache[field_name] = self._parse_and_validate_ids(field_name)
        return self._id_cache[field_name]

    def _parse_and_validate_ids(self, field_name: str) -> pl.Series:
        """Reject nested values, and ids that a spreadsheet rounded to scientific notation."""
        header = self.headers[field_name]
        column = self.raw[header]
        if column.dtype.is_nested():
            raise InputError(f"Column {header!r} of {self.name} holds lists or objects. Give one {field_name} a row.")
        ids = parse_ids(column)
        if column.dtype.is_integer() or str(ids.min()) > "9":  # No id starts with a digit.
            return ids
        ids_with_plus = ids.filter(evaluate_streaming(ids, pl.first().str.contains("+", literal=True)).to_series())
        rounded_ids = ids_with_plus.str.extract(_SCIENTIFIC_NOTATION, 0).drop_nulls().sort()
        if rounded_ids.len():
            raise InputError(
                f"Column {header!r} of {self.name} has ids that were rounded as numbers, such as {rounded_ids[0]}. "
                "Export it again with that column as text."
            )
        return ids

    def _parse_columns(self, required_ids: dict[str, pl.Series], mask: pl.Series | None) -> pl.DataFrame:
        """Return the output columns for the rows in `mask`, or for all rows if it is None."""
        output_names = [name for name in self.headers if self.fields[name].value_type != "sign"]
        unparsed = pl.DataFrame(
            [required_ids.get(name, self.raw[self.headers[name]]).alias(name) for name in output_names]
            + self.extra_columns
        )
        if mask is not None:
            unparsed = unparsed.filter(mask)
        optional_names = set(output_names) - required_ids.keys()
        return pl.DataFrame(
            [self._parse_column(column) if column.name in optional_names else column for column in unparsed]
        )

    def _parse_column(self, column: pl.Series) -> pl.Series:
        """Parse `column`, which is named after its field, and report the values that become null."""
        header = self.headers[column.name]
        value_type = self.fields[column.name].value_type
        values = _PARSERS[value_type](column)
        if value_type in _FORMAT_EXAMPLES and values.null_count() > column.null_count():
            invalid_values = parse_ids(column.filter(values.is_null())).drop_nulls()
            if invalid_values.len():
                example = invalid_values[0][:_MAX_EXAMPLE_LENGTH]
                self.messages.append(
                    f"{invalid_values.len():,} of the values in {header!r}, such as {example!r}, are ambiguous or "
                    f"unreadable and are not used; their rows stay. Write them like {_FORMAT_EXAMPLES[value_type]}."
                )
        return values.alias(column.name)

    def _report_ambiguous_fields(self) -> None:
        for name, matches in self.candidates.items():
            if len(matches) > 1 and self.fields[name].value_type != "sign":
                self.messages.append(
                    f"No {name} is used, as it could be any of {format_names(matches)}: use --column {name}=NAME."
                )

    def _find_dropped_rows(self, ids: pl.DataFrame) -> pl.DataFrame:
        """Return `row_index, cause` for each row to drop, given the required `ids`. The first matching rule wins."""
        has_null_id = ids.select(pl.any_horizontal(pl.all().is_null())).to_series()
        is_empty, is_totals_row = _find_empty_and_totals_rows(self.raw, ids, has_null_id)
        rules = [(is_totals_row, "totals row"), (is_empty, "empty row")]
        rules += [(mask & has_null_id, reason) for mask, reason in self.null_id_rules]
        rules += [(column.is_null(), f"no {column.name}") for column in ids]
        if ids.width > 1:
            equals_header = pl.all_horizontal(pl.col(name) == self.headers[name] for name in ids.columns)
            rules.append((ids.select(equals_header.fill_null(False)).to_series(), "repeated header"))
        rules += self.excluded
        signed_headers = [header for spec in SIGNED_FIELDS for header in self.candidates.get(spec.name, [])]
        rules += [(is_negative(self.raw[header]), RETURN_REASON) for header in signed_headers]
        matches = [tag_rows(mask.arg_true(), reason) for mask, reason in rules]
        return pl.concat(matches).unique("row_index", keep="first").sort("row_index")


def _find_empty_and_totals_rows(
    frame: pl.DataFrame, ids: pl.DataFrame, has_null_id: pl.Series
) -> tuple[pl.Series, pl.Series]:
    """Return the masks `(is_empty, is_totals_row)` over the rows of `frame`.

    Only the rows with a null id, and the last row without one, are candidates. In a totals row, the first non-null
    value matches `TOTAL_PATTERN` and is the only value that contains a letter.
    """
    last_complete_index = (~has_null_id).arg_true().tail(1)
    candidate_indices = pl.concat([has_null_id.arg_true(), last_complete_index])
    candidates = pl.DataFrame([parse_ids(column) for column in frame[candidate_indices]])
    first_value = pl.coalesce(pl.all())
    text_value_count = pl.sum_horizontal(pl.all().str.contains(r"\p{L}"))
    flags = candidates.select(
        empty=first_value.is_null(),
        total=(first_value.str.contains(TOTAL_PATTERN) & (text_value_count == 1)).fill_null(False),
    )
    empty_indices = candidate_indices.filter(flags["empty"])
    totals_indices = candidate_indices.filter(flags["total"])
    # "Total" is also a company name. If it occurs in other rows of the same id column, the last row is data.
    for index in last_complete_index:
        if any(is_total(column[index]) and (column == column[index]).sum() > 1 for column in ids):
            totals_indices = totals_indices.filter(totals_indices != index)
    all_false = pl.repeat(False, len(frame), eager=True)
    is_empty = all_false.clone().scatter(empty_indices, True)
    is_totals_row = all_false.scatter(totals_indices, True)
    return is_empty, is_totals_row


def read_fields(
    sources: Sources,
    fields: Sequence[FieldSpec],
    columns: ColumnOptions | None,
    encoding: str | None,
    adjust: Callable[[TableReader], object] = lambda reader: None,
    *,
    reshape: Callable[[RawTable], RawTable] = lambda table: table,
    prepare: Callable[[list[RawTable], ColumnOptions], tuple[list[RawTable], ColumnOptions]] | None = None,
    by_source: bool = False,
) -> ReadResult:
    """Parse each source with its own header mapping, and concatenate the results.

    Args:
        sources: Paths, glob patterns or in-memory tables.
        fields: The fields to read.
        columns: The `--column` values for each field name.
        encoding: The character encoding of text files. None detects it.
        adjust: Called with each table's `TableReader` before its rows are read.
        reshape: Applied to each table after it is opened.
        prepare: May replace the reshaped tables and `columns` before the headers are mapped.
        by_source: Add the column `source`, the 0-based index of each row's table.

    Raises:
        InputError: If a source cannot be read, a required field is unresolved, or no row is valid.
    """
    options = columns or {}
    tables = open_tables(sources, lambda row: count_field_headers(row, fields, options), encoding)
    tables = list(map(reshape, tables))
    if prepare:
        tables, options = prepare(tables, options)
    results = []
    messages = []
    for table_index, (table, headers) in enumerate(assign_columns(tables, fields, options)):
        if not table.has_header:
            raise InputError(
                f"{table.name} is lines of numbers with no header. "
                "Add a first line that names its columns, and separate them by tabs or commas."
            )
        reader = TableReader(table, fields, headers)
        adjust(reader)
        if by_source:
            source_column = pl.repeat(table_index, len(reader.raw), dtype=pl.Int32, eager=True)
            reader.extra_columns.append(source_column.alias("source"))
        results.append(reader.read_rows())
        prefix = f"{table.name}: " if len(tables) > 1 else ""
        messages += [prefix + message for message in reader.messages]
    return require_rows(_concatenate_results(results, messages))


def _concatenate_results(results: Sequence[ReadResult], messages: list[str]) -> ReadResult:
    return ReadResult(
        frame=pl.concat([result.frame for result in results], how="diagonal"),
        read_row_count=sum(result.read_row_count for result in results),
        dropped_counts=dict(sum((Counter(result.dropped_counts) for result in results), Counter())),
        # Reversed, so that the first table's header wins.
        columns={name: header for result in reversed(results) for name, header in result.columns.items()},
        messages=messages,
        returns=pl.concat([result.returns for result in results], how="diagonal"),
        provenance=RowProvenance.concatenate([result.provenance for result in results]),
        voids=pl.concat([result.voids for result in results], how="diagonal"),
    )


def require_rows(result: ReadResult) -> ReadResult:
    """Return `result`, or raise `InputError` if it has no valid row."""
    # A file of only voids is valid, unless most of its other rows were dropped: that indicates a mismapped column.
    void_count = result.voids.height
    other_row_count = result.read_row_count - void_count - result.dropped_counts.get(RETURN_REASON, 0)
    has_only_voids = void_count > 0 and other_row_count <= void_count + _MAX_NON_DATA_ROW_COUNT
    if result.frame.is_empty() and not has_only_voids:
        hint = "Check the columns used, and name others with --column ROLE=NAME."
        if RETURN_REASON in result.dropped_counts:
            hint += " If purchases are negative here, --column amount= leaves the amounts unread."
        raise InputError(f"No row of {result.name} can be used. {' '.join(result.summarize()[1:])} {hint}")
    return result


def select_fields(result: ReadResult, *field_names: str) -> ReadResult:
    """Return `result` with only the columns `field_names`, in that order. Absent and all-null columns are omitted."""
    frame = result.frame
    names = [name for name in field_names if name in frame.columns and (frame[name].count() or frame.is_empty())]
    return replace(result, frame=pl.DataFrame([frame[name] for name in names]))


def add_attribute_columns(reader: TableReader) -> list[str]:
    """Add each column that maps to no field as `attribute:<header>`, and return those headers."""
    headers = [header for header in reader.raw.columns if header not in reader.headers.values()]
    reader.extra_columns += [parse_ids(reader.raw[header]).alias(ATTRIBUTE_PREFIX + header) for header in headers]
    return headers
