"""Reads KGAT's text format: lines of whitespace-separated integers with no header, as in train.txt and kg_final.txt."""

import re

import polars as pl

from whynext.errors import InputError
from whynext.io.table import RawTable

_SNIFF_CHARACTER_COUNT = 1 << 16
_MAX_LINE_EXCERPT_LENGTH = 60
_TRIPLE_COLUMNS = ("head", "relation", "tail")


def is_kgat_text(text: str) -> bool:
    """Return whether the start of `text` has only digits and whitespace, and a line with at least two numbers."""
    sample = text[:_SNIFF_CHARACTER_COUNT]
    return not re.search(r"[^0-9 \t\n]", sample) and bool(re.search(r"\d[ \t]+\d", sample))


def read_kgat_text(text: str, name: str, encoding: str) -> RawTable:
    """Return the non-blank lines in the single column `line`, for `explode_item_lists` or `split_triples`."""
    lines = pl.Series("line", [text]).str.split("\n").explode()
    is_non_blank = lines.str.contains(r"\S")
    return RawTable(
        name,
        lines.filter(is_non_blank).to_frame(),
        f"KGAT's text, {encoding}",
        row_numbers=lambda: is_non_blank.arg_true() + 1,
        has_header=False,
    )


def contains_triples(table: RawTable) -> bool:
    """Return whether every line has three ids and some first id repeats. In item lists, each user occurs once."""
    tokens = _tokenize_lines(table)
    return bool((tokens.list.len() == len(_TRIPLE_COLUMNS)).all()) and not tokens.list.first().is_unique().all()


def explode_item_lists(table: RawTable, owner: str, member: str) -> RawTable:
    """Convert each line `user item item ...` to one row per item. A table with a header is returned unchanged.

    Args:
        table: The result of `read_kgat_text`, or any table with a header.
        owner: The output column name for the first id of a line.
        member: The output column name for the other ids.
    """
    if table.has_header:
        return table
    tokens = _tokenize_lines(table)
    token_counts = tokens.list.len()
    first_ids = tokens.list.first()
    if token_counts.n_unique() == 1 and token_counts[0] > 2 and not first_ids.is_unique().all():
        duplicate_id = first_ids.filter(first_ids.is_duplicated())[0]
        raise InputError(
            f"{table.name} has no header, and its lines of {token_counts[0]} numbers "
            f"are not one list for each {owner}: {duplicate_id} begins several. Triples go with --triples. "
            f"Otherwise, separate the columns by tabs or commas, under a header such as {owner},{member},rating."
        )
    item_lists = pl.DataFrame({owner: first_ids, member: tokens.list.slice(1)}).with_row_index("line_index")
    rows = item_lists.explode(member, empty_as_null=True)
    message = f"Each of the {len(item_lists):,} lines lists one {owner}'s {member}s, and each {member} counts as a row."
    return table.reshape(rows.drop("line_index"), rows["line_index"], message)


def split_triples(table: RawTable) -> RawTable:
    """Split each line into the columns `head, relation, tail`. A table with a header is returned unchanged."""
    if table.has_header:
        return table
    tokens = _tokenize_lines(table)
    invalid_indices = (tokens.list.len() != len(_TRIPLE_COLUMNS)).arg_true()
    if len(invalid_indices):
        locations, lines = table.get_original_rows(invalid_indices.head(1))
        excerpt = lines.item()[:_MAX_LINE_EXCERPT_LENGTH]
        raise InputError(
            f"Line {locations['row'][0]} of {table.name} is not a triple: {excerpt!r}. "
            "Write each as: head relation tail."
        )
    return table.reshape(pl.DataFrame({name: tokens.list.get(index) for index, name in enumerate(_TRIPLE_COLUMNS)}))


def _tokenize_lines(table: RawTable) -> pl.Series:
    return table.frame["line"].str.extract_all(r"\S+")
