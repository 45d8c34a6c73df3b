"""Finds the graph nodes whose text would reveal the name of a supplier or a user."""

import numpy as np
import polars as pl

from whynext.graph.store import Graph
from whynext.text.entity_resolution import normalize_company_names
from whynext.text.keywords import split_words
from whynext.text.tokenizer import HANGUL_PATTERN

MIN_SUPPLIER_COUNT = 3
"""The anonymity threshold: a value that this many suppliers share identifies none of them."""


def find_identifying_nodes(graph: Graph, seller_counts: np.ndarray) -> np.ndarray:
    """Return a mask of shape (nodes,): whether a node contains a supplier's name or an identifying token of one.

    Args:
        graph: The trade graph.
        seller_counts: Shape (nodes,): the number of suppliers that sell each node.
    """
    suppliers = graph.vocabularies["supplier"]
    aliases = graph.aliases.filter(pl.col("key") < len(suppliers))["alias"]
    names = normalize_company_names(pl.concat([suppliers.names, suppliers.ids, aliases])).unique().alias("name")
    nodes = graph.nodes.with_columns(seller_count=seller_counts, text=normalize_company_names(graph.nodes["id"]))
    identifying_tokens = _find_identifying_tokens(names, nodes.filter(type="keyword")).implode()

    unspaced_names = names.str.replace_all(" ", "")
    korean_names = unspaced_names.filter(unspaced_names.str.contains(f"^{HANGUL_PATTERN}{{2,}}$"))
    name_patterns = pl.concat([" " + names + " ", korean_names]).to_list()
    text = pl.col("text")
    contains_name = (" " + text + " ").str.contains_any(name_patterns) | text.is_in(unspaced_names.implode())
    contains_token = pl.col("id").str.split(" ").list.eval(pl.element().is_in(identifying_tokens)).list.any()
    return nodes.select(contains_name | (contains_token & (pl.col("type") == "keyword"))).to_series().to_numpy()


def _find_identifying_tokens(names: pl.Series, keywords: pl.DataFrame) -> pl.Series:
    """Return the tokens of the supplier `names` that identify a supplier. `keywords` has `id` and `seller_count`.

    A rare prefix of a name always does. A later token, such as "Glass", does not if several other suppliers sell it.
    """
    # Korean names have no spaces, and MeCab segments an out-of-vocabulary one into morphemes that still identify it.
    korean_keywords = keywords["id"].filter(keywords["id"].str.contains(HANGUL_PATTERN))
    substrings = names.to_frame().with_columns(word=names.str.extract_many(korean_keywords.implode(), overlapping=True))
    tokens = pl.concat([split_words(names), substrings.explode("word").drop_nulls()]).unique()
    tokens = tokens.group_by("word").agg(
        name_count=pl.len(), is_prefix=pl.col("name").str.starts_with(pl.col("word")).any()
    )
    tokens = tokens.join(keywords.select("seller_count", word="id"), on="word", how="left").fill_null(0)
    is_rare = pl.col("name_count") < MIN_SUPPLIER_COUNT
    other_seller_count = pl.col("seller_count") - pl.col("name_count")
    # Korean item names include the manufacturer, so a token that few others sell is a name even if it is not rare.
    is_korean = pl.col("word").str.contains(HANGUL_PATTERN)
    is_used_as_name = (is_rare | is_korean) & (other_seller_count < MIN_SUPPLIER_COUNT)
    return tokens.filter((is_rare & pl.col("is_prefix")) | is_used_as_name)["word"]


def mark_user_entities(graph: Graph, relations: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Mark the graph job's attributes whose node is a user, as in the triple (ann, reviewed, film 7).

    Users and entities are often numbered independently, so a numeric id counts only if all entities of its relation
    have users' ids.

    Args:
        graph: A graph with the node types `user` and `entity`.
        relations: Shape (attributes,): the relation of each attribute.
        keys: Shape (attributes,): the key of each attribute's node.
    """
    attributes = graph.nodes[keys].with_columns(relation=pl.Series(relations.tolist(), dtype=pl.String))
    has_user_id = (pl.col("type") == "entity") & pl.col("id").is_in(graph.vocabularies["user"].ids.implode())
    is_numeric = pl.col("id").str.contains(r"^\d+$")
    is_user = has_user_id & (~is_numeric | has_user_id.all().over("relation"))
    return attributes.select(is_user).to_series().to_numpy()
