"""Merges the rows of one or more files into a model's saved rows, and reports what that did."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import polars as pl

from whynext.errors import InputError
from whynext.io.merge.duplicates import describe_duplicates, drop_duplicates, infer_numbers
from whynext.io.merge.history import (
    HISTORY_TABLE,
    LAYOUT_TABLE,
    append_history,
    build_layout_table,
    load_history,
    load_layout,
)
from whynext.io.merge.layout import Layout, profile_file
from whynext.io.merge.replay import Outcome, build_file_markers, narrow_void_scopes, replay_files
from whynext.io.merge.schema import (
    BOOKKEEPING_COLUMNS,
    SAVED_SOURCE,
    DocumentSchema,
    State,
    add_keys,
    build_entries,
    has_state,
    is_among,
    set_state,
)
from whynext.io.reader import ReadResult
from whynext.io.readers.documents import IS_CONTINUED
from whynext.utils.formatting import format_count, format_names

DROP_REASONS = {State.VOIDED: "voided in another file", State.REPLACED: "replaced by a later file"}
_EXAMPLE_COUNT = 5


@dataclass(frozen=True)
class MergeResult:
    """The outcome of `merge_files`."""

    tables: dict[str, pl.DataFrame]
    """The table of sales and, once there are documents, HISTORY_TABLE and LAYOUT_TABLE."""
    reading: ReadResult
    """The input without its voided and replaced rows, and with messages on the merge."""


def merge_files(read_result: ReadResult, saved: Mapping[str, pl.DataFrame], schema: DocumentSchema) -> MergeResult:
    """Add the rows of `read_result` to the `saved` tables, one file after another.

    Args:
        read_result: Invoices or unsessionized events, read with `by_source=True`.
        saved: A model's rows. It is empty for a new fit.
        schema: The job's document schema.

    Returns:
        The tables to save, and the read result to report.

    Raises:
        InputError: If no sale remains.
    """
    saved_sales = saved.get(schema.table)
    saved_count = 0 if saved_sales is None else saved_sales.height
    rows = read_result.frame
    if saved_sales is not None:
        with_source = saved_sales.with_columns(source=pl.lit(SAVED_SOURCE, pl.Int32))
        rows = pl.concat([with_source, rows], how="diagonal_relaxed")
    rows = rows.with_row_index("row")
    sales = _build_sale_entries(rows, schema, saved_count)
    voids = set_state(build_entries(read_result.voids, schema), State.INCOMING_VOID)
    voids = narrow_void_scopes(voids.with_columns(pl.lit(False).alias(IS_CONTINUED)), sales)
    entries = pl.concat([sales, voids.with_row_index("row", rows.height)], how="diagonal")

    file_count = len(read_result.provenance.tables)
    if saved_sales is None and file_count == 1:
        outcome = _record_single_file(sales, entries.slice(rows.height))
        merged = rows
    else:
        entries = _add_saved_history(entries, saved, schema, saved_count)
        outcome, rows = _resolve_documents(entries, rows, saved, schema, file_count)
        merged, read_result = _apply_outcome(outcome, rows, read_result, schema, saved_count)
    if merged.is_empty():
        raise InputError(
            f"No sale remains after reading {read_result.name}: every {schema.noun} is void. "
            "Give a file of sales too, or check the status column with `whynext inspect`."
        )

    merged = merged.drop("row", "source", IS_CONTINUED, strict=False)
    if saved_sales is not None:
        merged = merged.select(column.name for column in merged if column.count() or column.name in saved_sales.columns)
    tables = {schema.table: merged} | {name: saved[name] for name in (HISTORY_TABLE, LAYOUT_TABLE) if name in saved}
    if outcome.history:
        history = pl.concat(outcome.history, how="diagonal")
        tables[HISTORY_TABLE] = append_history(saved.get(HISTORY_TABLE), history, schema)
        tables[LAYOUT_TABLE] = build_layout_table(outcome.layout)
    return MergeResult(tables, read_result)


def _build_sale_entries(rows: pl.DataFrame, schema: DocumentSchema, saved_count: int) -> pl.DataFrame:
    is_continued = rows[IS_CONTINUED].fill_null(False) if IS_CONTINUED in rows.columns else pl.lit(False)
    sales = build_entries(rows, schema).with_columns(rows["row"], is_continued.alias(IS_CONTINUED))
    saved_sales = set_state(sales.head(saved_count), State.ACTIVE)
    return pl.concat([saved_sales, set_state(sales.slice(saved_count), State.INCOMING)])


def _record_single_file(sales: pl.DataFrame, voids: pl.DataFrame) -> Outcome:
    """Return the history of a first file, which has nothing to be compared with."""
    profile = profile_file(sales)
    history = pl.concat([set_state(add_keys(voids), State.VOID), build_file_markers(profile)])
    return Outcome(profile.layout, history=[history] if history.height else [])


def _add_saved_history(
    entries: pl.DataFrame, saved: Mapping[str, pl.DataFrame], schema: DocumentSchema, saved_count: int
) -> pl.DataFrame:
    if HISTORY_TABLE not in saved:
        return entries
    history = load_history(saved[HISTORY_TABLE], schema, entries, saved_count)
    return pl.concat([entries, history.with_row_index("row", entries.height)], how="diagonal")


def _resolve_documents(
    entries: pl.DataFrame,
    rows: pl.DataFrame,
    saved: Mapping[str, pl.DataFrame],
    schema: DocumentSchema,
    file_count: int,
) -> tuple[Outcome, pl.DataFrame]:
    """Replay the files. Return the outcome, and `rows` with the numbers that other files gave them."""
    sales = entries.head(rows.height)
    starts = sales["source"].search_sorted(pl.Series(range(file_count + 1), dtype=pl.Int32)).to_list()
    layout = load_layout(saved[LAYOUT_TABLE]) if LAYOUT_TABLE in saved else Layout()
    if not entries["number"].count():
        outcome = Outcome(layout)
    else:
        profiles = {index: profile_file(sales[starts[index] : starts[index + 1]]) for index in range(file_count)}
        saved_markers = profiles[0].first.clear()
        if LAYOUT_TABLE not in saved and starts[0]:
            # Rows that were saved without a history are taken for one file.
            saved_profile = profile_file(sales.head(starts[0]))
            saved_markers = build_file_markers(saved_profile)
            layout = saved_profile.layout
        if sales["number"].has_nulls() and not schema.number_is_session:
            entries = infer_numbers(entries, rows.height)
            rows = rows.with_columns(entries["number"].head(rows.height).alias(schema.number))
        details = rows.drop("row", *BOOKKEEPING_COLUMNS, *schema.column_names.values(), strict=False)
        outcome = replay_files(pl.concat([add_keys(entries), saved_markers]), details, profiles, layout)
        if outcome.history:
            outcome.history.insert(0, saved_markers)
    outcome.ambiguous.append(_find_sales_of_unnumbered_voids(entries, schema))
    return outcome, rows


def _find_sales_of_unnumbered_voids(entries: pl.DataFrame, schema: DocumentSchema) -> pl.DataFrame:
    """Return the `row` of each sale that equals a void without a number in another file."""
    voids = entries.filter(has_state(State.INCOMING_VOID), pl.col("number").is_null())
    if voids.is_empty() or schema.number_is_session:
        return entries.clear().select("row")
    sales = entries.filter(has_state(State.ACTIVE, State.INCOMING))
    fields = [
        name for name in ("issuer", "party", "time", "item", "amount") if voids[name].count() and sales[name].count()
    ]
    sources = voids.group_by(fields).agg(void_sources=pl.col("source").unique())
    sales = sales.join(sources, on=fields, nulls_equal=True)
    return sales.filter(~pl.col("void_sources").list.contains(pl.col("source"))).select("row")


def _apply_outcome(
    outcome: Outcome, rows: pl.DataFrame, read_result: ReadResult, schema: DocumentSchema, saved_count: int
) -> tuple[pl.DataFrame, ReadResult]:
    """Return the `rows` that count, and `read_result` with the others dropped."""
    no_rows = rows.clear().select("row")
    removed = pl.concat([set_state(no_rows, State.VOIDED), *outcome.removed])
    duplicates = pl.concat([no_rows.with_columns(matched_row="row"), *outcome.duplicates])
    removed_copies = duplicates.join(removed, left_on="matched_row", right_on="row").select("row", "state")
    removed = pl.concat([removed, removed_copies])
    if removed.height:
        rows = rows.filter(~is_among("row", removed))
    merged, duplicate_count = drop_duplicates(rows, [duplicates])

    messages = []
    if duplicate_count:
        messages.append(describe_duplicates(duplicate_count, has_saved_rows=saved_count > 0))
    read_result = replace(read_result, frame=read_result.frame.with_row_index("row", saved_count))
    for state, reason in DROP_REASONS.items():
        removed_in_state = removed.filter(has_state(state))
        if removed_in_state.height:
            read_result = read_result.drop_rows(is_among("row", removed_in_state), reason)
        if removed_saved_count := int((removed_in_state["row"] < saved_count).sum()):
            messages.append(f"Removed {format_count(removed_saved_count, 'row')} from the model: {reason}.")
    ambiguous = merged.filter(is_among("row", pl.concat(outcome.ambiguous)))
    if ambiguous.height:
        messages.append(_describe_ambiguous_rows(ambiguous, schema))
    return merged, replace(
        read_result, frame=read_result.frame.drop("row"), messages=[*read_result.messages, *messages]
    )


def _describe_ambiguous_rows(ambiguous: pl.DataFrame, schema: DocumentSchema) -> str:
    row_count = format_count(ambiguous.height, "row")
    message = f"Kept {row_count} where it is unclear whether another file voids or replaces them"
    if schema.number in ambiguous.columns and ambiguous[schema.number].count():
        numbers = ambiguous[schema.number].drop_nulls().unique(maintain_order=True)
        examples = format_names(numbers.head(_EXAMPLE_COUNT).to_list())
        message += f", in {format_count(len(numbers), schema.noun)} such as {examples}"
    return (
        f"{message}. To remove single lines, give a file of just those lines with 'cancelled' in a column 'status'. "
        f"The status 'void' removes the whole {schema.noun}."
    )
