"""Rows that several exports share."""

from collections.abc import Sequence

import polars as pl

from whynext.io.merge.matching import count_previous_rows, fill_blanks
from whynext.io.merge.schema import BOOKKEEPING_COLUMNS, SAVED_SOURCE, is_among

_PAIR_SCHEMA = {"row": pl.UInt32, "matched_row": pl.UInt32}


def drop_duplicates(rows: pl.DataFrame, known_duplicates: Sequence[pl.DataFrame] = ()) -> tuple[pl.DataFrame, int]:
    """Return `rows` without those that repeat another file's, and the number dropped.

    Args:
        rows: With `row` and `source`.
        known_duplicates: The `row` and `matched_row` of duplicates that were found by comparing documents.

    A row that stays takes the values of columns that only its duplicate's file has.
    """
    duplicates = pl.concat([*known_duplicates, _find_duplicates(rows)]).unique("row", keep="first").sort("row")
    if duplicates.is_empty():
        return rows, 0
    distinct = rows.filter(~is_among("row", duplicates))
    return fill_blanks(distinct, duplicates, rows, _get_value_columns(rows)), rows.height - distinct.height


def _get_value_columns(rows: pl.DataFrame) -> list[str]:
    return [name for name in rows.columns if name not in ("row", *BOOKKEEPING_COLUMNS)]


def _find_duplicates(rows: pl.DataFrame) -> pl.DataFrame:
    """Return the `row` of each duplicate, and the `matched_row` of another file that it repeats.

    `rows` has `row` and `source`. A row counts as often as it occurs in the one file that has it most, so that
    overlapping exports count once and identical lines within one export all count. Two files are compared on the
    columns that both fill.
    """
    columns = _get_value_columns(rows)
    filled = rows.group_by("source").agg(pl.col(columns).is_not_null().any()).sort("source")
    sources_by_columns: dict[tuple[str, ...], list[int]] = {}
    for file in filled.iter_rows(named=True):
        sources_by_columns.setdefault(tuple(name for name in columns if file[name]), []).append(file["source"])

    duplicates = [pl.DataFrame(schema=_PAIR_SCHEMA)]
    distinct_groups: list[tuple[tuple[str, ...], pl.DataFrame]] = []
    for names, sources in sources_by_columns.items():
        group = rows if len(sources_by_columns) == 1 else rows.filter(pl.col("source").is_in(sources))
        if len(sources) > 1:
            duplicates.append(_pair_equal_rows(group, list(names)))
        if len(sources_by_columns) == 1:
            break
        group = group.join(duplicates[-1], on="row", how="anti", maintain_order="left")
        for previous_names, previous_group in distinct_groups:
            both = pl.concat([previous_group.with_columns(source=0), group.with_columns(source=1)])
            duplicates.append(_pair_equal_rows(both, [name for name in names if name in previous_names]))
            group = group.join(duplicates[-1], on="row", how="anti", maintain_order="left")
        distinct_groups.append((names, group))
    return pl.concat(duplicates)


def _pair_equal_rows(rows: pl.DataFrame, columns: list[str]) -> pl.DataFrame:
    if not columns:
        return pl.DataFrame(schema=_PAIR_SCHEMA)
    # The hash only narrows the search. Candidates are then compared by value.
    hashes = rows.select(columns).hash_rows()
    candidates = rows.select("row", "source", *columns).filter(hashes.is_duplicated())
    candidates = candidates.select("row", "source", first_row=pl.col("row").first().over(columns))
    candidates = candidates.with_columns(occurrence=count_previous_rows("first_row", "source"))
    pairs = candidates.select("row", matched_row=pl.col("row").first().over("first_row", "occurrence"))
    return pairs.filter(pl.col("row") != pl.col("matched_row"))


def infer_numbers(entries: pl.DataFrame, sale_count: int) -> pl.DataFrame:
    """Give the sales of exports without a number column the numbers of equal dated lines in other exports.

    The first `sale_count` of `entries` are sales, whose numbers are used before those of the voids and the history.
    """
    is_sale = pl.col("row") < sale_count
    lacks_column = pl.col("number").is_null().all().over("source") | (pl.col("source") == SAVED_SOURCE)
    is_recipient = is_sale & pl.col("number").is_null() & pl.col("time").is_not_null() & lacks_column
    recipients = entries.filter(is_recipient)
    donors = entries.drop_nulls("number")
    fields = [name for name in ("item", "amount") if recipients[name].count() and donors[name].count()]
    if not fields:
        return entries
    content = ["issuer", "party", "time", *fields]
    donors = donors.join(recipients, on=content, how="semi", nulls_equal=True, maintain_order="left")
    # Saved lines that already have a number come first, so that no number is given twice to the saved rows.
    saved = donors.filter(is_sale, pl.col("source") == SAVED_SOURCE)
    recipients = pl.concat([saved, recipients]).with_columns(rank=count_previous_rows(*content, "source"))
    donors = donors.with_columns(occurrence=count_previous_rows(*content, "number", "source", "state"))
    donors = donors.unique([*content, "number", "occurrence"], keep="first", maintain_order=True)
    donors = donors.select(*content, rank=count_previous_rows(*content), inferred="number")
    inferred = recipients.filter(pl.col("number").is_null()).join(donors, on=[*content, "rank"], nulls_equal=True)
    return entries.update(inferred.select("row", number="inferred"), on="row")


def describe_duplicates(duplicate_count: int, has_saved_rows: bool) -> str:
    """Return the log message on the rows that count once."""
    location = "the model or another file" if has_saved_rows else "another file"
    return f"{duplicate_count:,} rows were already in {location}, and count once."
