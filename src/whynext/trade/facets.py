"""Builds the facet table that filters on buyers, or on a graph's items, are evaluated against."""

import polars as pl

from whynext.graph.schema import BOUGHT_KEYWORD, IN_INDUSTRY, InteractionSchema
from whynext.graph.store import Graph
from whynext.io.reader import ATTRIBUTE_PREFIX


def build_item_facets(graph: Graph, schema: InteractionSchema, companies: pl.DataFrame | None) -> pl.DataFrame:
    """Return `row` (the item index), `column` and `value`.

    The values are the id and the name of each attribute node except keywords, and the attributes in `companies`.
    """
    item_keys = graph.key_ranges[schema.item_type]
    edges = graph.edges.filter(
        pl.col("head").is_between(item_keys.start, item_keys.stop, "left"), pl.col("relation") != BOUGHT_KEYWORD
    )
    attributes = edges.select(
        row=pl.col("head") - item_keys.start, column=pl.col("relation").replace(IN_INDUSTRY, "industry")
    )
    facets = [attributes.with_columns(value=graph.nodes[field].gather(edges["tail"])) for field in ("id", "name")]
    if companies is not None:
        rows = pl.Series("row", graph.vocabularies[schema.item_type].encode(companies["company"]), pl.Int32)
        values = companies.select(rows, pl.selectors.starts_with(ATTRIBUTE_PREFIX))
        values = values.unpivot(index="row", variable_name="column").filter(pl.col("row") >= 0)
        facets.append(values.with_columns(pl.col("column").str.strip_prefix(ATTRIBUTE_PREFIX)))
    return pl.concat(facets, how="vertical_relaxed").drop_nulls().unique(maintain_order=True)
