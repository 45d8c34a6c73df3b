"""Exports a graph as Parquet, GraphML, or CSV for the Neo4j importer.

The files are for importers, not for spreadsheets, so values are exact. Where a format cannot represent a value, an
additional column `<name>_json` has it as JSON.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from whynext.errors import InputError
from whynext.io.writers import write_table
from whynext.utils.atomic_write import replace_atomically, validate_output_path, write_text

_ROWS_PER_BATCH = 200_000
_INVALID_XML_PATTERN = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x{FFFE}\x{FFFF}]"
_LABEL_SEPARATOR = ";"
_ALIAS_SEPARATOR = " | "
_XML_ESCAPES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "\r": "&#13;"}


def join_aliases(nodes: pl.DataFrame, aliases: pl.DataFrame) -> pl.DataFrame:
    """Return `nodes` with the column `aliases`, which joins each node's aliases into one string."""
    alias_lists = aliases.group_by("key", maintain_order=True).agg(aliases="alias")
    joined_nodes = nodes.lazy().join(alias_lists.lazy(), on="key", how="left", maintain_order="left")
    joined_aliases = pl.col("aliases").list.join(_ALIAS_SEPARATOR)
    is_ambiguous = joined_aliases.str.split(_ALIAS_SEPARATOR) != pl.col("aliases")
    is_lossy = is_ambiguous | joined_aliases.str.contains(_INVALID_XML_PATTERN)
    return _add_json_column(joined_nodes, "aliases", is_lossy).with_columns(joined_aliases).collect()


def export_graph(nodes: pl.DataFrame, edges: pl.LazyFrame, path: str | os.PathLike[str]) -> list[Path]:
    """Write the graph in the format of the extension of `path`, and return the paths written. See `Graph.export`."""
    path = Path(path)
    extension = path.suffix.lower()
    if extension not in (".parquet", ".graphml", ".csv"):
        raise InputError(f"The ending of {path} names no graph format. Use .parquet, .graphml, or .csv for Neo4j.")
    validate_output_path(path)
    if extension == ".graphml":
        write_text(path, _generate_graphml(nodes.lazy(), edges))
        return [path]

    node_path = path.parent / f"{path.stem}.nodes{path.suffix}"
    validate_output_path(node_path)
    if extension == ".parquet":
        with replace_atomically(path) as temporary_path:
            edges.sink_parquet(temporary_path)
        write_table(nodes, node_path)
    else:
        # Not through write_table, which adds a byte-order mark, and an apostrophe before text such as "@Home".
        write_text(path, _generate_neo4j_csv(edges, {"relation": ":TYPE", "head": ":START_ID", "tail": ":END_ID"}))
        labeled_nodes = _add_json_column(nodes.lazy(), "type", pl.col("type").str.contains(_LABEL_SEPARATOR))
        labeled_nodes = labeled_nodes.with_columns(pl.col("type").str.replace_all(_LABEL_SEPARATOR, "_"))
        write_text(node_path, _generate_neo4j_csv(labeled_nodes, {"key": "key:ID", "type": ":LABEL"}))
    return [path, node_path]


def _add_json_column(table: pl.LazyFrame, column: str, is_lossy: pl.Expr) -> pl.LazyFrame:
    """Add `<column>_json`, with the exact value in the rows where `is_lossy` holds. Without such a row, add nothing."""
    if not table.select(is_lossy.any()).collect().item():
        return table
    json_values = pl.when(is_lossy).then(pl.col(column)).map_batches(_encode_json, pl.String, is_elementwise=True)
    return table.with_columns(json_values.alias(f"{column}_json"))


def _encode_json(values: pl.Series) -> pl.Series:
    """The JSON is ASCII without control characters, which every format can hold."""
    return pl.Series([None if value is None else json.dumps(value) for value in values.to_list()], dtype=pl.String)


def _preserve_non_xml_text(table: pl.LazyFrame) -> pl.LazyFrame:
    """XML 1.0 has no way to write most control characters, not even as character references."""
    for column, dtype in table.collect_schema().items():
        if dtype == pl.String and f"{column}_json" not in table.collect_schema():
            table = _add_json_column(table, column, pl.col(column).str.contains(_INVALID_XML_PATTERN))
    return table


def _get_type_name(dtype: pl.DataType) -> str:
    """Return the name of `dtype` in Neo4j and GraphML, which use the same names."""
    if dtype.is_integer():
        return "long"
    if dtype.is_float():
        return "double"
    return "string"


def _generate_neo4j_csv(table: pl.LazyFrame, reserved_headers: dict[str, str]) -> Iterator[str]:
    """Yield `table` as chunks of CSV. A column that is not in `reserved_headers` gets the header `<name>:<type>`."""
    typed_headers = {column: f"{column}:{_get_type_name(dtype)}" for column, dtype in table.collect_schema().items()}
    table = table.rename(typed_headers | reserved_headers)
    yield table.clear().collect().write_csv()
    for batch in table.collect_batches(chunk_size=_ROWS_PER_BATCH):
        yield batch.write_csv(include_header=False)


def _generate_graphml(nodes: pl.LazyFrame, edges: pl.LazyFrame) -> Iterator[str]:
    """Yield the GraphML document in chunks."""
    # GraphML readers confuse a data attribute named "id" with the id of the element.
    nodes = _preserve_non_xml_text(nodes.rename({"id": "own_id"}))
    edges = _preserve_non_xml_text(edges)
    node_schema = nodes.drop("key").collect_schema()
    edge_schema = edges.drop("head", "tail").collect_schema()
    node_start_tag = pl.format('<node id="n{}">', "key")
    edge_start_tag = pl.format('<edge source="n{}" target="n{}">', "head", "tail")

    yield '<?xml version="1.0" encoding="UTF-8"?>\n<graphml xmlns="http://graphml.graphdrawing.org/xmlns">\n'
    for element, schema in (("node", node_schema), ("edge", edge_schema)):
        for column, dtype in schema.items():
            yield f'<key id="{column}" for="{element}" attr.name="{column}" attr.type="{_get_type_name(dtype)}"/>\n'
    yield '<graph edgedefault="directed">\n'
    yield from _generate_xml_elements(nodes, "node", node_start_tag, node_schema.names())
    yield from _generate_xml_elements(edges, "edge", edge_start_tag, edge_schema.names())
    yield "</graph>\n</graphml>\n"


def _generate_xml_elements(table: pl.LazyFrame, element: str, start_tag: pl.Expr, columns: list[str]) -> Iterator[str]:
    """Yield chunks with one `element` per row of `table`, and a `<data>` child for each non-null value in `columns`."""
    children = [pl.format(f'<data key="{column}">{{}}</data>', _escape_xml(pl.col(column))) for column in columns]
    line = pl.concat_str(start_tag, *children, pl.lit(f"</{element}>\n"), ignore_nulls=True)
    for batch in table.collect_batches(chunk_size=_ROWS_PER_BATCH):
        yield batch.select(line.str.join()).item()


def _escape_xml(value: pl.Expr) -> pl.Expr:
    """Escape `value` as XML text. Characters that XML forbids become U+FFFD."""
    return value.cast(pl.String).str.replace_all(_INVALID_XML_PATTERN, "\ufffd").str.replace_many(_XML_ESCAPES)
