"""Applies void rows to the sales of other files, whichever of the two is read first."""

from dataclasses import dataclass

import polars as pl

from whynext.io.merge.layout import Layout
from whynext.io.merge.matching import count_by_group, match_lines
from whynext.io.merge.schema import LINE_FIELDS, MAX_DATE_GAP, State, has_state, hash_columns, is_among
from whynext.io.reader import VOID_SCOPE
from whynext.io.readers.documents import VoidScope

_AMOUNT_TOLERANCE = 0.005
_SALE_STATES = (State.ACTIVE, State.INCOMING, State.VOIDED, State.REPLACED)


@dataclass(frozen=True)
class VoidResult:
    """Entries, grouped by the effect of the voids."""

    new_voids: pl.DataFrame
    """The file's void rows that the history lacks."""
    voided: pl.DataFrame
    """Active and incoming sales that are voided for the first time."""
    voided_again: pl.DataFrame
    """Incoming sales of an old export, which the history already has."""
    ambiguous: pl.DataFrame
    """Sales that stay although a void has their number."""


def apply_voids(entries: pl.DataFrame, layout: Layout) -> VoidResult:
    """Decide which sales among `entries` are void. `entries` has the columns of `identify_documents`."""
    entries = entries.filter(is_among("key", entries.filter(has_state(State.VOID, State.INCOMING_VOID))))
    if entries.is_empty():
        return VoidResult(entries, entries, entries, entries)
    previous_voids = entries.filter(has_state(State.VOID))
    file_voids = entries.filter(has_state(State.INCOMING_VOID))
    repeated = match_lines(file_voids, previous_voids, "document", LINE_FIELDS)
    new_voids = file_voids.filter(~is_among("row", repeated))

    sales = entries.filter(has_state(*_SALE_STATES)).with_columns(target=_build_target())
    voids = _assign_targets(pl.concat([previous_voids, new_voids]), sales, layout)
    new_targeted = voids.filter(has_state(State.INCOMING_VOID))
    active = sales.filter(has_state(State.ACTIVE))
    voided_active = pl.concat(
        [_find_listed_sales(active, new_targeted), _find_amended_sales(sales, new_targeted, layout)]
    ).unique("row", maintain_order=True)
    active = active.filter(~is_among("row", voided_active))

    # A file that adds a void, or lists all known ones, is not older than they are. Its sales are reissues.
    unlisted_voids = voids.filter(has_state(State.VOID), ~pl.col("row").is_in(repeated["matched_row"].implode()))
    incoming = sales.filter(has_state(State.INCOMING), is_among("target", unlisted_voids))
    incoming = incoming.filter(~is_among("target", new_targeted))
    previously_voided = sales.filter(has_state(State.VOIDED))
    is_resolved = is_among("target", active) | is_among("target", previously_voided)
    voided_incoming = _find_listed_sales(incoming.filter(~is_resolved), voids)
    voided_again, ambiguous_incoming = _find_reexported_sales(
        incoming.filter(is_resolved), active, previously_voided, voids
    )
    ambiguous_incoming = pl.concat([ambiguous_incoming, incoming.filter(~is_resolved)])

    continued = sales.filter(has_state(State.ACTIVE, State.INCOMING), "is_continued", is_among("target", voids))
    continued = continued.filter(~is_among("row", voided_again), ~is_among("target", previously_voided))
    voided = pl.concat([voided_active, voided_incoming, continued]).unique("row", maintain_order=True)
    ambiguous = pl.concat([_find_ambiguous_sales(active, new_voids, voided_active), ambiguous_incoming])
    ambiguous = ambiguous.filter(~is_among("row", voided))
    return VoidResult(new_voids, voided.drop("target"), voided_again.drop("target"), ambiguous.drop("target"))


def _build_target() -> pl.Expr:
    """Return the id of what one void can remove: a known party's lines of one day, or else those of one time."""
    time = pl.col("document_time")
    period = pl.when(pl.col("document_party").is_null()).then(time).otherwise(time.dt.truncate("1d"))
    return hash_columns("key", "document_party", period)


def _assign_targets(voids: pl.DataFrame, sales: pl.DataFrame, layout: Layout) -> pl.DataFrame:
    """Add `target` and `is_exact`. A void of no known date goes to the only document in the MAX_DATE_GAP before it."""
    # Accounting programs zero or negate the amounts of a void.
    voids = voids.with_columns(pl.col("amount").abs().replace(0, None), target=_build_target())
    exact = voids.filter(is_among("target", sales)).with_columns(is_exact=pl.col("time").is_not_null())
    if layout.reuses_numbers:
        return exact
    targets = sales.unique("target").select("key", "document_party", "target", sale_time="document_time")
    nearby = voids.filter(~is_among("target", sales)).drop("target")
    nearby = nearby.join(targets, on=["key", "document_party"], nulls_equal=True, maintain_order="left")
    sale_time = pl.col("sale_time")
    delay = pl.col("document_time").dt.date() - sale_time.dt.date()
    nearby = nearby.filter(delay.dt.total_days().is_between(0, MAX_DATE_GAP.days))
    nearby = nearby.filter((sale_time.max().over("row") - sale_time.min().over("row")).dt.total_days() == 0)
    return pl.concat([exact, nearby.with_columns(is_exact=False).select(exact.columns)])


def _find_listed_sales(sales: pl.DataFrame, voids: pl.DataFrame) -> pl.DataFrame:
    """Return the `sales` that `voids` list, or whose whole document they void."""
    if sales.is_empty() or voids.is_empty():
        return sales.clear()
    matches = match_lines(sales, voids, "target", LINE_FIELDS)
    scope = pl.col(VOID_SCOPE)
    summary = voids.group_by("target").agg(
        voids_document=(scope == VoidScope.DOCUMENT).all(),
        is_beside_sales=(scope == VoidScope.BESIDE_SALES).any(),
        lacks_item=pl.col("item").is_null().all(),
        lacks_amount=pl.col("amount").is_null().all(),
        void_total=pl.col("amount").sum(),
    )
    counts = count_by_group("target", sale_count=sales, void_count=voids, match_count=matches)
    lines = sales.join(summary, on="target", maintain_order="left").join(counts, on="target", maintain_order="left")

    all_voids_match = pl.col("match_count") == pl.col("void_count")
    all_sales_match = pl.col("match_count") == pl.col("sale_count")
    has_total = (pl.col("void_total") - pl.col("amount").sum().over("target")).abs() < _AMOUNT_TOLERANCE
    is_summary_row = pl.col("lacks_item") & (pl.col("lacks_amount") | has_total) & ~pl.col("is_beside_sales")
    is_fully_voided = is_summary_row | (all_voids_match & pl.col("voids_document"))
    # Where each side has lines that the other lacks, the sales may be a reissue.
    is_listed = is_among("row", matches) & (all_voids_match | all_sales_match | pl.col("is_beside_sales"))
    return lines.filter(is_fully_voided | is_listed).select(sales.columns)


def _find_amended_sales(sales: pl.DataFrame, new_voids: pl.DataFrame, layout: Layout) -> pl.DataFrame:
    """Return the active lines of documents that were amended and then voided, so that the void's lines differ.

    The same difference at the boundary of a file may be a void and its reissue, split between two files.
    """
    if new_voids.is_empty():
        return sales.clear()
    voids = new_voids.filter("is_exact", (pl.col(VOID_SCOPE) == VoidScope.DOCUMENT).all().over("target"))
    previous_version_matches = match_lines(voids, sales.filter(has_state(State.REPLACED)), "target", LINE_FIELDS)
    return sales.filter(
        has_state(State.ACTIVE),
        is_among("target", voids),
        ~is_among("target", previous_version_matches),
        pl.col("time").is_not_null() & ~pl.col("is_boundary") & pl.lit(not layout.is_interleaved),
    )


def _find_reexported_sales(
    incoming: pl.DataFrame, active: pl.DataFrame, voided: pl.DataFrame, voids: pl.DataFrame
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Split the `incoming` lines that are not `active` into those of an old export and those that may be a reissue."""
    if incoming.is_empty():
        return incoming, incoming
    still_active = match_lines(incoming, active, "target", LINE_FIELDS)
    candidates = incoming.filter(~is_among("row", still_active))
    already_voided = match_lines(candidates, voided, "target", LINE_FIELDS)
    line_voids = voids.filter(pl.col("item").is_not_null() | pl.col("amount").is_not_null())
    applied_voids = match_lines(line_voids, voided, "target", LINE_FIELDS)
    unapplied_voids = line_voids.filter(~is_among("row", applied_voids))
    listed = match_lines(candidates.filter(~is_among("row", already_voided)), unapplied_voids, "target", LINE_FIELDS)

    was_voided = is_among("row", already_voided) | is_among("row", listed)
    is_old_export = was_voided.all().over("target") | is_among("target", still_active)
    # A reissue may repeat some voided lines, and a row limit may put them in the next file. An old export has all.
    repeated_voids = match_lines(line_voids, incoming, "target", LINE_FIELDS)
    continues_reissue = (
        (pl.col("is_first") | pl.col("is_last"))
        & is_among("target", active.filter("is_boundary"))
        & is_among("target", line_voids.filter(~is_among("row", repeated_voids)))
    )
    reexported = candidates.filter(was_voided & is_old_export & ~continues_reissue)
    return reexported, candidates.filter(~is_among("row", reexported))


def _find_ambiguous_sales(active: pl.DataFrame, new_voids: pl.DataFrame, voided: pl.DataFrame) -> pl.DataFrame:
    """Return the `active` lines that one of `new_voids` may mean, apart from those that it `voided`."""
    voids = new_voids.filter(pl.col(VOID_SCOPE) != VoidScope.BESIDE_SALES)
    if active.is_empty() or voids.is_empty():
        return active.clear()
    voids = voids.group_by("key").agg(
        void_parties=pl.col("document_party").unique(),
        first_void=pl.col("document_time").min(),
        last_void=pl.col("document_time").max(),
    )
    lines = active.join(voids, on="key", maintain_order="left")
    time = pl.col("document_time")
    is_near = time.is_between(pl.col("first_void") - MAX_DATE_GAP, pl.col("last_void") + MAX_DATE_GAP).fill_null(True)
    parties = pl.col("void_parties")
    may_be_party = parties.list.contains(pl.col("document_party")) | parties.list.contains(None)
    is_same_time = (time == pl.col("first_void")).fill_null(False)
    is_other_document = is_among("key", voided) & ~is_among("target", voided)
    return lines.filter(is_near, may_be_party | is_same_time, ~is_other_document).select(active.columns)
