"""Pairs the lines of two versions of a document, where an export may have gained or lost columns."""

from collections.abc import Sequence

import polars as pl

from whynext.io.merge.schema import MARKER_STATES, has_state, hash_columns


def match_lines(left: pl.DataFrame, right: pl.DataFrame, group: str, fields: Sequence[str]) -> pl.DataFrame:
    """Pair each line of `left` with at most one equal line of `right`.

    Args:
        left: Entries with `row`, `group` and `fields`.
        right: Entries with the same columns.
        group: The column that identifies a document. Lines are paired within a document only.
        fields: The columns to compare. One that a side leaves blank throughout a document is ignored for it.

    Returns:
        `group`, `row` (of `left`) and `matched_row` (of `right`), in the order of `left`.
    """
    columns = ["row", group, *fields]
    if left.is_empty() or right.is_empty():
        return left.clear().select(group, "row", matched_row="row")
    lines = pl.concat(
        [left.select(*columns, is_left=pl.lit(True)), right.select(*columns, is_left=pl.lit(False))], rechunk=True
    )
    is_left = pl.col("is_left")
    compared = []
    for field in fields:
        if not lines[field].has_nulls():
            compared.append(pl.col(field))
        elif lines[field].count():
            is_filled = pl.col(field).is_not_null()
            on_both_sides = (is_filled & is_left).any().over(group) & (is_filled & ~is_left).any().over(group)
            compared.append(pl.when(on_both_sides).then(field))
    lines = lines.select(group, "row", "is_left", signature=hash_columns(group, *compared))
    lines = lines.with_columns(occurrence=count_previous_rows("signature", "is_left"))
    candidates = lines.filter(~is_left).select("signature", "occurrence", matched_row="row")
    pairs = lines.filter(is_left).join(candidates, on=["signature", "occurrence"], maintain_order="left")
    return pairs.select(group, "row", "matched_row")


def count_previous_rows(*columns: str) -> pl.Expr:
    """Return the number of previous rows that are equal in `columns`."""
    return pl.int_range(pl.len(), dtype=pl.UInt32).over(columns)


def count_by_group(group: str, **frames: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each value of `group`, with its row count in each of `frames` under that frame's name."""
    stacked = pl.concat(frame.select(group, frame_name=pl.lit(name)) for name, frame in frames.items())
    return stacked.group_by(group).agg((pl.col("frame_name") == name).sum().alias(name) for name in frames)


def identify_documents(entries: pl.DataFrame) -> pl.DataFrame:
    """Add `document_party`, `document_time` and their hash with `key`, `document`.

    A blank party or time takes the value of the other entries of its number, where these agree on one.
    """
    entries = entries.with_columns(document_party="party", document_time="time")
    inferences = [
        ("document_time", ["key", "document_party"]),
        ("document_party", ["key", "document_time"]),
        ("document_time", ["key"]),
        ("document_party", ["key"]),
    ]
    for column, group in inferences:
        if entries[column].has_nulls() and entries[column].count():
            values = pl.when(~has_state(*MARKER_STATES)).then(column)
            only_value = pl.when(values.min().over(group) == values.max().over(group)).then(values.min().over(group))
            entries = entries.with_columns(pl.col(column).fill_null(only_value))
    return entries.with_columns(document=hash_columns("key", "document_party", "document_time"))


def fill_blanks(rows: pl.DataFrame, pairs: pl.DataFrame, donors: pl.DataFrame, columns: Sequence[str]) -> pl.DataFrame:
    """Fill the nulls of `rows` in `columns` from their duplicates among `donors`.

    `pairs` has the `row` of a donor and the `matched_row` that it duplicates. The first value for a null is used.
    """
    for column in columns:
        if not (pairs.height and rows[column].has_nulls() and donors[column].count()):
            continue
        values = pairs.join(donors.select("row", value=column).drop_nulls(), on="row", maintain_order="left")
        values = values.unique("matched_row", keep="first").select("value", row="matched_row")
        filled = rows.select("row").join(values, on="row", how="left", maintain_order="left")["value"]
        rows = rows.with_columns(pl.col(column).fill_null(filled))
    return rows
