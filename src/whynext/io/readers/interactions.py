"""Readers for interactions, triples, item links and ground truth."""

from functools import partial

from whynext.io.column_mapping import ColumnOptions
from whynext.io.formats.kgat import explode_item_lists, split_triples
from whynext.io.reader import ReadResult, read_fields
from whynext.io.schema import GROUND_TRUTH_FIELDS, INTERACTION_FIELDS, LINK_FIELDS, TRIPLE_FIELDS
from whynext.io.source import Source, Sources


def read_interactions(
    sources: Sources, *, columns: ColumnOptions | None = None, encoding: str | None = None, by_source: bool = False
) -> ReadResult:
    """Read `user` and `item`. `by_source` adds `source`, the index of each row's file."""
    explode_lists = partial(explode_item_lists, owner="user", member="item")
    return read_fields(sources, INTERACTION_FIELDS, columns, encoding, reshape=explode_lists, by_source=by_source)


def read_triples(source: Source, *, columns: ColumnOptions | None = None, encoding: str | None = None) -> ReadResult:
    """Read `head`, `relation` and `tail`."""
    return read_fields(source, TRIPLE_FIELDS, columns, encoding, reshape=split_triples)


def read_links(source: Source, *, columns: ColumnOptions | None = None, encoding: str | None = None) -> ReadResult:
    """Read `item` and `entity`."""
    return read_fields(source, LINK_FIELDS, columns, encoding)


def read_ground_truth(
    source: Source, *, columns: ColumnOptions | None = None, encoding: str | None = None
) -> ReadResult:
    """Read `query` and `target`."""
    return read_fields(
        source,
        GROUND_TRUTH_FIELDS,
        columns,
        encoding,
        reshape=partial(explode_item_lists, owner="query", member="target"),
    )
