"""Replays the files in order, as a sequence of updates would.

Only numbers that occur in several sources are compared. After each file, a number's entries move straight to the next
file that has the number, so the work is linear in the rows read however many files there are.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import polars as pl

from whynext.io.merge.layout import FileProfile, Layout, is_split
from whynext.io.merge.matching import fill_blanks, identify_documents
from whynext.io.merge.restatements import apply_restatements
from whynext.io.merge.schema import (
    DETAIL_PREFIX,
    ENTRY_DTYPES,
    SAVED_SOURCE,
    State,
    has_state,
    hash_columns,
    is_among,
    set_state,
)
from whynext.io.merge.voids import apply_voids
from whynext.io.reader import VOID_SCOPE
from whynext.io.readers.documents import IS_CONTINUED, VoidScope


@dataclass
class Outcome:
    """What the files did. Each list has one frame for each file that had such rows."""

    layout: Layout
    history: list[pl.DataFrame] = field(default_factory=list)
    """Entries to add to the saved history."""
    removed: list[pl.DataFrame] = field(default_factory=list)
    """`row` and `state`, VOIDED or REPLACED, of the sales that do not count."""
    duplicates: list[pl.DataFrame] = field(default_factory=list)
    """`row` and `matched_row`."""
    ambiguous: list[pl.DataFrame] = field(default_factory=list)
    """The `row` of each sale that was kept for lack of proof."""


def narrow_void_scopes(voids: pl.DataFrame, sales: pl.DataFrame) -> pl.DataFrame:
    """Limit a void to the lines that it lists where its own file has sales of the same document."""
    if voids.is_empty():
        return voids
    document = hash_columns("source", "issuer", "number", "party", "time")
    sales = sales.filter(is_among("number", voids))
    has_sales = document.is_in(sales.select(document).to_series().implode())
    names_line = pl.col("item").is_not_null() | pl.col("amount").is_not_null()
    is_narrowed = has_sales & (names_line | (pl.col(VOID_SCOPE) != VoidScope.DOCUMENT))
    scope = pl.when(is_narrowed).then(pl.lit(VoidScope.BESIDE_SALES.value)).otherwise(VOID_SCOPE)
    return voids.with_columns(scope.alias(VOID_SCOPE))


def build_file_markers(profile: FileProfile) -> pl.DataFrame:
    """Return the history entries that mark where a file may have cut a document."""
    boundaries = set_state(pl.concat([profile.first, profile.last]), State.BOUNDARY)
    return pl.concat([boundaries, set_state(profile.continued, State.CONTINUED)])


def replay_files(
    entries: pl.DataFrame, details: pl.DataFrame, profiles: dict[int, FileProfile], layout: Layout
) -> Outcome:
    """Apply each file's sales and voids to what the earlier ones left.

    Args:
        entries: All entries with a `key`, in order of `row`.
        details: The sales' other columns, indexed by `row`. They take part in the comparison of lines.
        profiles: The profile of each file, by source, in order.
        layout: The conventions of the saved rows.
    """
    source = pl.col("source")
    occurrences = entries.select("key", "source").unique().sort("key", "source")
    occurrences = occurrences.with_columns(
        next_source=pl.when(pl.col("key") == pl.col("key").shift(-1)).then(source.shift(-1)),
        is_first_occurrence=pl.col("key").is_first_distinct(),
    )
    introducing_sources = set(occurrences.filter("is_first_occurrence")["source"].unique())
    occurrences = occurrences.filter(~pl.col("is_first_occurrence") | pl.col("next_source").is_not_null())
    shared_entries = _add_comparison_columns(entries.filter(is_among("key", occurrences)), details)
    shared_by_source = shared_entries.partition_by("source", as_dict=True)
    occurrences_by_source = occurrences.partition_by("source", as_dict=True)
    voids_by_source = entries.filter(has_state(State.INCOMING_VOID)).partition_by("source", as_dict=True)

    pending: defaultdict[int, list[pl.DataFrame]] = defaultdict(list)

    def forward_entries(finished: pl.DataFrame, index: int) -> None:
        routes = occurrences_by_source.get((index,), occurrences.clear()).select("key", "next_source").drop_nulls()
        routed = finished.join(routes, on="key", maintain_order="left")
        for (next_source,), partition in routed.partition_by("next_source", as_dict=True, include_key=False).items():
            pending[next_source].append(partition)

    forward_entries(shared_by_source.get((SAVED_SOURCE,), shared_entries.clear()), SAVED_SOURCE)
    outcome = Outcome(layout)
    for index, profile in profiles.items():
        file_entries = shared_by_source.get((index,), shared_entries.clear())
        previous_entries = pl.concat([shared_entries.clear(), *pending.pop(index, [])]).sort("row", maintain_order=True)
        is_existing_key = is_among("key", previous_entries)
        new_history = pl.concat(
            [
                set_state(voids_by_source.get((index,), entries.clear()).filter(~is_existing_key), State.VOID),
                build_file_markers(profile).filter(~is_existing_key),
            ]
        )
        has_new_keys = index in introducing_sources
        active = set_state(file_entries.filter(~is_existing_key, has_state(State.INCOMING)), State.ACTIVE)
        finished = [active, new_history]
        if previous_entries.height:
            finished.append(
                _apply_file(
                    pl.concat([previous_entries, file_entries.filter(is_existing_key)]), profile, has_new_keys, outcome
                )
            )
        if has_new_keys:
            outcome.layout |= profile.layout
            outcome.history.append(new_history)
        forward_entries(pl.concat([shared_entries.clear(), *finished], how="diagonal"), index)
    return outcome


def _add_comparison_columns(entries: pl.DataFrame, details: pl.DataFrame) -> pl.DataFrame:
    """Add the detail columns, and `is_split` for documents whose lines are not adjacent in their source."""
    sale_rows = entries.select(pl.when(has_state(State.ACTIVE, State.INCOMING)).then("row")).to_series()
    entries = entries.with_columns(column.gather(sale_rows).alias(DETAIL_PREFIX + column.name) for column in details)
    entries = entries.with_columns(is_split=hash_columns("source", "state", "key", "party", "time"))
    return entries.with_columns(is_split=is_split("is_split"))


def _apply_file(entries: pl.DataFrame, profile: FileProfile, has_new_keys: bool, outcome: Outcome) -> pl.DataFrame:
    """Record in `outcome` what one file does to the earlier `entries`, and return the entries that remain.

    A file that changes no sale and adds no void leaves no marker either, unless it `has_new_keys`.
    """
    layout = outcome.layout | profile.layout
    flagged = _add_flags(identify_documents(entries), profile)
    voids = apply_voids(flagged, layout)
    void_sales = pl.concat([voids.voided, voids.voided_again])
    remaining = flagged.filter(~(has_state(State.ACTIVE, State.INCOMING) & is_among("row", void_sales)))
    old_documents = void_sales.filter(has_state(State.INCOMING))
    remaining = remaining.with_columns(is_old_export=is_among("document", old_documents))
    sales = apply_restatements(remaining, profile, layout)

    outcome.removed.append(set_state(void_sales.select("row"), State.VOIDED))
    outcome.removed.append(set_state(pl.concat([sales.replaced, sales.outdated]).select("row"), State.REPLACED))
    outcome.duplicates.append(sales.duplicates.select("row", "matched_row"))
    outcome.ambiguous += [voids.ambiguous.select("row"), sales.ambiguous.select("row")]

    changes = [
        set_state(voids.new_voids, State.VOID),
        set_state(voids.voided, State.VOIDED),
        set_state(sales.replaced, State.REPLACED),
    ]
    history = entries.clear()
    if has_new_keys or sales.added.height or any(change.height for change in changes):
        changes.append(set_state(sales.assembled.unique("key", keep="first", maintain_order=True), State.ASSEMBLED))
        changes.append(set_state(sales.reassigned.unique("key", keep="first", maintain_order=True), State.REASSIGNED))
        markers = build_file_markers(profile).filter(is_among("key", sales.added))
        history = pl.concat([*(change.select(entries.columns) for change in changes), markers], how="diagonal")
        outcome.history.append(history)
        outcome.layout = layout

    active = entries.filter(has_state(State.ACTIVE), ~is_among("row", voids.voided), ~is_among("row", sales.replaced))
    columns = [name for name in entries.columns if name in ENTRY_DTYPES or name.startswith(DETAIL_PREFIX)]
    active = fill_blanks(active, sales.duplicates, entries.filter(has_state(State.INCOMING)), columns)
    previous_history = entries.filter(~has_state(State.ACTIVE, State.INCOMING, State.INCOMING_VOID))
    added = set_state(sales.added.select(entries.columns), State.ACTIVE)
    return pl.concat([active, added, previous_history, history])


def _add_flags(entries: pl.DataFrame, profile: FileProfile) -> pl.DataFrame:
    """Add what the markers and the file's `profile` say about each entry's number."""

    def has_marker(state: State) -> pl.Expr:
        return is_among("key", entries.filter(has_state(state)))

    is_incoming = has_state(State.INCOMING)
    is_continued = pl.when(is_incoming).then(is_among("key", profile.continued)).otherwise(has_marker(State.CONTINUED))
    return entries.with_columns(
        is_continued.alias(IS_CONTINUED),
        is_first=is_among("key", profile.first),
        is_last=is_among("key", profile.last),
        is_boundary=has_marker(State.BOUNDARY),
        is_split=pl.col("is_split").fill_null(False) | (~is_incoming & has_marker(State.ASSEMBLED)),
        # The replaced lines were deleted with a forgotten party, whose old export would now look like a correction.
        is_party_final=has_marker(State.REASSIGNED) & ~has_marker(State.REPLACED),
    )
