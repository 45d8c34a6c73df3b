"""The saved tables that record voids and replaced lines, so that an old export cannot bring them back.

Parties are in the job's own columns (`supplier`, `buyer`, `user`), so that `forget` deletes their rows. An order's
number is a session id, so it and the order's items are saved as digests.
"""

import hashlib
from dataclasses import asdict

import polars as pl

from whynext.io.merge.layout import Layout
from whynext.io.merge.schema import MARKER_STATES, SAVED_SOURCE, DocumentSchema, has_state, select_entry_columns
from whynext.io.parsing.values import map_unique_values
from whynext.io.reader import VOID_SCOPE

HISTORY_TABLE = "document_history"
LAYOUT_TABLE = "document_layout"
_DIGEST_BYTES = 12


def load_history(
    table: pl.DataFrame, schema: DocumentSchema, line_entries: pl.DataFrame, first_file_row: int
) -> pl.DataFrame:
    """Return the saved history as entries without `row` and `key`.

    Args:
        table: The saved HISTORY_TABLE.
        schema: The job's schema.
        line_entries: The entries of all sales and voids. Their numbers and items resolve the digests.
        first_file_row: The index in `line_entries` at which the saved sales end.
    """
    entries = select_entry_columns(table, _get_party_names(schema))
    entries = entries.with_columns(table["state"], source=pl.lit(SAVED_SOURCE, pl.Int32))
    if not schema.number_is_session:
        return entries
    numbers = line_entries["number"].slice(first_file_row).drop_nulls().unique()
    numbers_by_digest = pl.DataFrame({"digest": _compute_digests(numbers), "plaintext": numbers})
    entries = entries.join(numbers_by_digest, left_on="number", right_on="digest", maintain_order="left")
    entries = entries.with_columns(number="plaintext").drop("plaintext")
    items = line_entries.select("number", "item").join(entries, on="number", how="semi").drop_nulls().unique()
    return entries.with_columns(pl.col("item").replace(_compute_item_digests(items), items["item"]))


def append_history(table: pl.DataFrame | None, entries: pl.DataFrame, schema: DocumentSchema) -> pl.DataFrame:
    """Return the saved HISTORY_TABLE, `table`, with the new history `entries`."""
    is_marker = has_state(*MARKER_STATES)
    entries = entries.with_columns(pl.when(~is_marker).then(pl.col("time", "item", "amount")))
    if schema.number_is_session:
        entries = entries.with_columns(number=_compute_digests(entries["number"]), item=_compute_item_digests(entries))
    parties = {saved_name: pl.col(name) for name, saved_name in _get_party_names(schema).items()}
    added = entries.select("state", "number", "time", "item", "amount", VOID_SCOPE, **parties)
    history = added if table is None else pl.concat([table, added])
    return history.filter(~is_marker | pl.struct(pl.all()).is_first_distinct())


def load_layout(table: pl.DataFrame) -> Layout:
    """Return the layout in the saved LAYOUT_TABLE."""
    return Layout(**table.row(0, named=True))


def build_layout_table(layout: Layout) -> pl.DataFrame:
    """Return the LAYOUT_TABLE for `layout`."""
    return pl.DataFrame([asdict(layout)])


def _get_party_names(schema: DocumentSchema) -> dict[str, str]:
    return {name: saved_name for name, saved_name in schema.column_names.items() if name in ("issuer", "party")}


def _compute_item_digests(entries: pl.DataFrame) -> pl.Series:
    return _compute_digests(entries["number"] + "\n" + entries["item"])


def _compute_digests(texts: pl.Series) -> pl.Series:
    def digest_unique(unique_texts: pl.Series) -> pl.Series:
        digests = [
            hashlib.blake2b(text.encode(), digest_size=_DIGEST_BYTES).hexdigest() for text in unique_texts.to_list()
        ]
        return pl.Series(digests, dtype=pl.String)

    return map_unique_values(texts, digest_unique)
