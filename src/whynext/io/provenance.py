"""Tracks the input row behind each parsed row, so that dropped rows can be reported with their original values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import polars as pl

from whynext.io.header import deduplicate_headers
from whynext.io.parsing.values import parse_ids
from whynext.io.table import RawTable

_REPORT_SCHEMA = {"file": pl.String, "row": pl.Int64, "cause": pl.String}


@dataclass(frozen=True)
class RowProvenance:
    """Which input rows were kept and dropped. Row indices are 0-based, into the concatenation of `tables`."""

    tables: Sequence[RawTable]
    kept_indices: pl.Series
    """The input row index of each row of `ReadResult.frame`, in that frame's order."""
    dropped: pl.DataFrame
    """Columns `row_index, cause`."""

    @classmethod
    def concatenate(cls, provenances: Sequence[RowProvenance]) -> RowProvenance:
        tables: list[RawTable] = []
        kept_indices = []
        dropped_frames = []
        offset = 0
        for provenance in provenances:
            tables += provenance.tables
            kept_indices.append(provenance.kept_indices + offset)
            dropped_frames.append(provenance.dropped.with_columns(pl.col("row_index") + offset))
            offset += sum(map(len, provenance.tables))
        return cls(tables, pl.concat(kept_indices), pl.concat(dropped_frames))

    def drop_rows(self, mask: pl.Series, reason: str) -> RowProvenance:
        """Return a copy in which the kept rows where `mask` is true are dropped for `reason`."""
        dropped = tag_rows(self.kept_indices.filter(mask), reason)
        return replace(self, kept_indices=self.kept_indices.filter(~mask), dropped=pl.concat([self.dropped, dropped]))

    def get_dropped_rows(self) -> pl.DataFrame:
        """Return `file, row, cause` for each dropped row, followed by the input columns as strings."""
        reports = []
        offset = 0
        for table in self.tables:
            is_in_table = pl.col("row_index").is_between(offset, offset + len(table), "left")
            dropped = self.dropped.filter(is_in_table).sort("row_index")
            if len(dropped):
                reports.append(_build_report(table, dropped["row_index"] - offset, dropped["cause"]))
            offset += len(table)
        return concatenate_dropped_rows(reports)


def tag_rows(row_indices: pl.Series, reason: str) -> pl.DataFrame:
    """Return `row_indices` and the constant `reason` in the schema of `RowProvenance.dropped`."""
    return row_indices.to_frame("row_index").with_columns(cause=pl.lit(reason))


def concatenate_dropped_rows(reports: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Concatenate results of `get_dropped_rows`, with the union of their columns."""
    return pl.concat([pl.DataFrame(schema=_REPORT_SCHEMA), *reports], how="diagonal")


def _build_report(table: RawTable, row_indices: pl.Series, reasons: pl.Series) -> pl.DataFrame:
    locations, original_rows = table.get_original_rows(row_indices)
    locations = locations.with_columns(reasons)
    # One input line may have been exploded into many rows.
    is_first = locations.select(pl.struct(pl.all()).is_first_distinct()).to_series()
    names = deduplicate_headers([*_REPORT_SCHEMA, *original_rows.columns])[len(_REPORT_SCHEMA) :]
    columns = [
        _format_values(column).alias(name) for column, name in zip(original_rows.filter(is_first), names, strict=True)
    ]
    return locations.filter(is_first).hstack(columns)


def _format_values(values: pl.Series) -> pl.Series:
    if values.dtype == pl.String:
        return values.replace("", None)
    strings = parse_ids(values)
    return strings.str.strip_suffix(".000000") if values.dtype.is_temporal() else strings
