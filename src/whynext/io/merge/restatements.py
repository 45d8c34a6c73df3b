"""Decides whether a file's version of a document replaces the earlier one, continues it, or is out of date."""

from dataclasses import dataclass

import polars as pl

from whynext.io.merge.layout import FileProfile, Layout
from whynext.io.merge.matching import count_by_group, match_lines
from whynext.io.merge.schema import DETAIL_PREFIX, LINE_FIELDS, MAX_DATE_GAP, State, has_state, hash_columns, is_among

# A file is an extract, or another number series, if this many of its documents lack earlier items, and they are more
# than this fraction of the unchanged ones.
_MIN_CONFLICT_COUNT = 5
_MIN_CONFLICT_RATIO = 0.1
_MIN_SAME_ORDER_FRACTION = 0.9


@dataclass(frozen=True)
class RestatementResult:
    """Entries, grouped by the effect of the file."""

    duplicates: pl.DataFrame
    """`row` and `matched_row` for each incoming line that is already active."""
    added: pl.DataFrame
    outdated: pl.DataFrame
    """Incoming lines that an earlier correction replaced."""
    replaced: pl.DataFrame
    ambiguous: pl.DataFrame
    """Active lines that stay although the file has other lines under their number."""
    assembled: pl.DataFrame
    """Active lines of documents that now differ from every single file's version."""
    reassigned: pl.DataFrame
    """Added lines of documents whose party was corrected."""


def apply_restatements(entries: pl.DataFrame, profile: FileProfile, layout: Layout) -> RestatementResult:
    """Compare the incoming sales among `entries` with the active ones.

    Args:
        entries: With the columns of `identify_documents`, and `is_old_export` for documents with voided lines.
        profile: The incoming file's profile.
        layout: The conventions of this file and all earlier ones.
    """
    incoming = entries.filter(has_state(State.INCOMING))
    active = entries.filter(has_state(State.ACTIVE))
    details = [name for name in entries.columns if name.startswith(DETAIL_PREFIX)]
    duplicates = match_lines(incoming, active, "document", [*LINE_FIELDS, *details])
    unmatched = incoming.filter(~is_among("row", duplicates))
    missing = active.filter(~pl.col("row").is_in(duplicates["matched_row"].implode()))

    previously_replaced = match_lines(unmatched, entries.filter(has_state(State.REPLACED)), "document", LINE_FIELDS)
    outdated = unmatched.filter(is_among("row", previously_replaced).all().over("document"))
    added = unmatched.filter(~is_among("row", outdated))
    if not missing["key"].is_in(incoming["key"].implode()).any():
        empty = active.clear()
        assembled = active.filter(is_among("document", added))
        return RestatementResult(duplicates, added, outdated, empty, empty, assembled, empty)
    old_versions = incoming.filter(pl.col("is_old_export") | is_among("document", previously_replaced))

    incoming, active = _pair_versions(incoming.filter(~is_among("document", old_versions)), active, missing)
    documents = _compare_versions(incoming, active, duplicates)
    # A file without a number column has just those lines of a document that it shares with another file.
    if profile.first.is_empty() or _is_extract(documents, duplicates) or _is_filtered_by_item(entries, missing):
        restated = documents.clear()
    else:
        is_revised = _is_corrected(layout) | _is_shortened(documents, duplicates, profile, layout)
        restated = documents.filter(
            pl.when("party_differs").then(_is_reassigned(profile, layout)).otherwise(is_revised)
        )
    replaced = missing.filter(is_among("row", active.filter(is_among("version", restated))))
    ambiguous = _find_ambiguous_lines(missing.filter(~is_among("row", replaced)), incoming, added)
    is_assembled = is_among("document", added) | is_among("document", ambiguous)
    assembled = entries.filter(has_state(State.ACTIVE), ~is_among("row", replaced), is_assembled)
    reassigned = incoming.filter(is_among("version", restated.filter("party_differs"))).drop("version")
    return RestatementResult(duplicates, added, outdated, replaced, ambiguous, assembled, reassigned)


def _pair_versions(
    incoming: pl.DataFrame, active: pl.DataFrame, missing: pl.DataFrame
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the lines of the numbers that have `missing` lines, with the id that two versions share, `version`.

    The party is no part of that id where each side has a single party under a number and time.
    """
    lines = pl.concat([incoming, active]).filter(is_among("key", missing))
    lines = lines.with_columns(version=hash_columns("key", "document_time"))
    has_one_party = (pl.col("document").n_unique().over("version", "state") == 1).all().over("version")
    lines = lines.with_columns(version=pl.when(has_one_party).then("version").otherwise("document"))
    return lines.filter(has_state(State.INCOMING)), lines.filter(has_state(State.ACTIVE))


def _compare_versions(incoming: pl.DataFrame, active: pl.DataFrame, duplicates: pl.DataFrame) -> pl.DataFrame:
    """Return a row of statistics for each `version` of which the file lacks an active line."""
    counts = count_by_group(
        "version",
        new_count=incoming,
        old_count=active,
        equal_count=incoming.filter(is_among("row", duplicates)),
        equal_item_count=match_lines(incoming, active, "version", ["item"]),
        equal_amount_count=match_lines(incoming, active, "version", ["amount"]),
    )
    shared_statistics = {
        "document": pl.col("document").first(),
        "is_dated": pl.col("time").is_not_null().any(),
        "has_items": pl.col("item").is_not_null().any(),
        "has_amounts": pl.col("amount").is_not_null().any(),
        "repeats_item": pl.col("item").n_unique() < pl.len(),
        "is_split": pl.col("is_split").any(),
    }
    new = incoming.group_by("version").agg(
        pl.col("is_first", "is_last").any(),
        has_issuer=pl.col("issuer").is_not_null().any(),
        **{f"new_{name}": statistic for name, statistic in shared_statistics.items()},
    )
    active = active.join(duplicates.select(row="matched_row", new_row="row"), on="row", how="left").sort("row")
    is_equal = pl.col("new_row").is_not_null()
    old = active.group_by("version").agg(
        pl.col("is_boundary", "is_party_final").any(),
        has_first_line=is_equal.first(),
        has_last_line=is_equal.last(),
        equal_run_count=(is_equal & ~is_equal.shift(fill_value=False)).sum(),
        is_same_order=(pl.col("new_row").drop_nulls().cast(pl.Int64).diff() > 0).all(),
        **{f"old_{name}": statistic for name, statistic in shared_statistics.items()},
    )
    documents = counts.join(new, on="version").join(old, on="version")
    documents = documents.filter(pl.col("equal_count") < pl.col("old_count"))
    return documents.with_columns(party_differs=pl.col("new_document") != pl.col("old_document"))


def _is_extract(documents: pl.DataFrame, duplicates: pl.DataFrame) -> bool:
    """Return whether the file conflicts with too many documents for the differences to be corrections."""
    conflicts = documents.filter(pl.col("equal_item_count") < pl.col("old_count"))
    intact = duplicates.filter(pl.len().over("document") > 1)
    intact = intact.filter(~pl.col("document").is_in(conflicts["new_document"].implode()))
    intact_count = intact["document"].n_unique()
    return conflicts.height >= _MIN_CONFLICT_COUNT and conflicts.height > _MIN_CONFLICT_RATIO * intact_count


def _is_filtered_by_item(entries: pl.DataFrame, missing: pl.DataFrame) -> bool:
    """Return whether several shortened documents lack the same item, and no compared line of the file has it."""
    incoming = entries.filter(has_state(State.INCOMING))
    counts = count_by_group("document", new_count=incoming, old_count=entries.filter(has_state(State.ACTIVE)))
    shortened = counts.filter(pl.col("new_count").is_between(1, pl.col("old_count") - 1))
    absent = missing.filter(is_among("document", shortened), ~is_among("item", incoming))
    return absent.select("document", "item").unique()["item"].is_duplicated().any()


def _is_filled_in_both(name: str) -> pl.Expr:
    return pl.col(f"new_{name}") & pl.col(f"old_{name}")


def _is_reassigned(profile: FileProfile, layout: Layout) -> pl.Expr:
    """Return whether a version for another party is the same sale."""
    if profile.is_purchase_ledger or layout.shares_numbers:
        return pl.lit(False)
    same_items = pl.col("equal_item_count") == pl.col("old_count")
    same_amounts = pl.col("equal_amount_count") == pl.col("old_count")
    same_either = (same_items & _is_filled_in_both("has_items")) | (same_amounts & _is_filled_in_both("has_amounts"))
    is_same_sale = (same_items & same_amounts & pl.col("has_issuer")) | (same_either & _is_filled_in_both("is_dated"))
    return is_same_sale & (pl.col("new_count") == pl.col("old_count")) & ~pl.col("is_party_final")


def _is_corrected(layout: Layout) -> pl.Expr:
    """Return whether each earlier line has a counterpart with its item or its amount."""
    new_may_be_truncated = pl.col("is_first") | pl.col("is_last") | pl.col("new_is_split")
    old_may_be_truncated = pl.col("is_boundary") | pl.col("old_is_split")
    may_straddle = (new_may_be_truncated & old_may_be_truncated) | layout.is_interleaved
    may_repeat_item = pl.col("new_repeats_item") | pl.col("old_repeats_item") | layout.repeats_items
    same_amounts = pl.col("equal_amount_count") == pl.col("old_count")
    keeps_items = pl.col("equal_item_count") == pl.col("old_count")
    # One line at the edge of one file, and its item at the edge of the next, may be two lines of one document.
    is_at_one_edge = pl.col("is_first") != pl.col("is_last")
    may_repeat_item |= is_at_one_edge & pl.col("is_boundary") & (pl.col("old_count") == 1)
    corrects_amounts = keeps_items & (~may_straddle | (~same_amounts & ~may_repeat_item))
    same_length = pl.col("new_count") == pl.col("old_count")
    corrects_items = same_amounts & _is_filled_in_both("has_amounts") & same_length & ~may_straddle
    # A version whose date is missing or unreadable may be another year's document.
    is_same_document = (pl.col("new_is_dated") == pl.col("old_is_dated")) | (pl.col("equal_count") > 0)
    return (corrects_amounts | corrects_items) & is_same_document


def _is_shortened(documents: pl.DataFrame, duplicates: pl.DataFrame, profile: FileProfile, layout: Layout) -> pl.Expr:
    """Return whether the file repeats part of a document, and truncation does not explain the missing lines."""
    if profile.layout.is_interleaved:
        return pl.lit(False)
    is_at_edge = pl.col("is_first") | pl.col("is_last")
    # An export that starts or ends inside a document from the middle of another export overlaps its neighbor too.
    corrected = documents.filter(pl.col("equal_count") < pl.col("new_count"))
    overlap = duplicates.filter(~pl.col("document").is_in(corrected["new_document"].implode()))
    own_overlap_count = (pl.col("equal_count") == pl.col("new_count")).cast(pl.UInt32)
    overlaps_neighbor = own_overlap_count < overlap["document"].n_unique()
    may_be_truncated = is_at_edge & (pl.col("is_boundary") | overlaps_neighbor)

    if _keeps_row_order(duplicates):
        # Truncation removes a prefix of the first document or a suffix of the last one.
        has_unexplained_gap = (
            (~pl.col("has_first_line") & ~pl.col("is_first"))
            | (~pl.col("has_last_line") & ~pl.col("is_last"))
            | (pl.col("equal_run_count") > 1)
        )
        # Without an overlap, equal lines may be an item that the document has on both sides of the file boundary.
        is_only_document = pl.col("is_first") & pl.col("is_last")
        are_same_lines = overlaps_neighbor | (is_only_document & (not layout.repeats_items))
        may_be_truncated &= ~(
            has_unexplained_gap & are_same_lines & pl.col("is_same_order") & ~pl.col("old_repeats_item")
        )
    return (pl.col("equal_count") > 0) & ~may_be_truncated & ~pl.col("old_is_split") & ~pl.col("new_is_split")


def _keeps_row_order(duplicates: pl.DataFrame) -> bool:
    """Return whether the file has the rows that it repeats in their earlier order."""
    is_ascending = (duplicates["matched_row"].cast(pl.Int64).diff() > 0).drop_nulls()
    return len(is_ascending) > 0 and is_ascending.sum() >= _MIN_SAME_ORDER_FRACTION * len(is_ascending)


def _find_ambiguous_lines(missing: pl.DataFrame, incoming: pl.DataFrame, added: pl.DataFrame) -> pl.DataFrame:
    """Return the `missing` lines whose document the file has, or may have under another party or date."""
    time = pl.col("document_time")
    periods = added.group_by("key", "document_party").agg(first_time=time.min(), last_time=time.max(), is_added=True)
    lines = missing.join(periods, on=["key", "document_party"], how="left", nulls_equal=True, maintain_order="left")
    is_near = time.is_between(pl.col("first_time") - MAX_DATE_GAP, pl.col("last_time") + MAX_DATE_GAP).fill_null(True)
    has_other_date = pl.col("is_added").is_not_null() & is_near
    number_and_time = hash_columns("key", "document_time")
    has_other_party = number_and_time.is_in(added.select(number_and_time).to_series().implode())
    return lines.filter(is_among("document", incoming) | has_other_date | has_other_party).select(missing.columns)
