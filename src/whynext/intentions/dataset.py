"""Converts events and a catalog to sessions of item indices, with a text and facets for each item."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import sparse

from whynext.data.sequences import Sequences
from whynext.data.sessions import EVENT_TYPES, SessionMetadata
from whynext.data.vocabulary import UNKNOWN, Vocabulary
from whynext.errors import InputError
from whynext.graph.store import Graph
from whynext.io.reader import ATTRIBUTE_PREFIX
from whynext.io.readers.events import TEXT_COLUMNS
from whynext.linalg.sparse import binarize, count_pairs
from whynext.llm.embedder import Embedder
from whynext.utils.progress import FitLog

GROUP_RELATIONS = {"brand": "has_brand", "category": "in_category"}
"""The catalog columns whose values become nodes, and the relation of each."""


@dataclass(frozen=True)
class SessionDataset:
    items: Vocabulary
    session_ids: Vocabulary
    sessions: Sequences
    products: pl.DataFrame
    """One row per item: title, brand, category, description, specifications."""
    session_metadata: SessionMetadata
    facets: pl.DataFrame
    """The `row, column, value` triples that item filters match."""

    @classmethod
    def from_tables(cls, events: pl.DataFrame, catalog: pl.DataFrame | None, fit_log: FitLog) -> SessionDataset:
        """Build the dataset. An item without a title in `catalog` takes its most frequent title in `events`."""
        events = _encode_event_types(events, fit_log)
        if catalog is None:
            catalog = pl.DataFrame(schema=dict.fromkeys(("item", *TEXT_COLUMNS), pl.String))
        else:
            _check_catalog_overlap(events["item"].unique(maintain_order=True), catalog["item"], fit_log)
        items = Vocabulary.from_columns(events["item"], catalog["item"])
        products = items.ids.to_frame("item").join(catalog, on="item", how="left", maintain_order="left")
        if "title" in events.columns:
            event_titles = items.find_most_common_values(events["item"], events["title"])
            products = products.with_columns(pl.col("title").fill_null(event_titles))
        session_ids = Vocabulary.from_columns(events["session"])
        sessions = Sequences.from_events(
            session_ids.encode(events["session"]), items.encode(events["item"]), len(session_ids)
        )
        return cls(
            Vocabulary(items.ids, products["title"]),
            session_ids,
            sessions,
            products.select(TEXT_COLUMNS),
            SessionMetadata.from_events(events, session_ids),
            _build_facets(products),
        )

    def count_by_event_type(self) -> dict[str, sparse.csr_array]:
        """Return a (sessions, items) count matrix per event type, or the single entry "events" if there is one type.

        All events of an item in a session count under the last of `EVENT_TYPES` that it reached there.
        """
        remaining_counts = self.sessions.to_count_matrix(len(self.items))
        if not self.session_metadata.event_types.any():
            return {"events": remaining_counts}
        event_sessions, event_items = self.sessions.to_events()
        counts_by_type = {}
        for type_index, event_type in reversed(list(enumerate(EVENT_TYPES))):
            mask = self.session_metadata.event_types == type_index
            counts_by_type[event_type] = remaining_counts.multiply(
                binarize(count_pairs(event_sessions[mask], event_items[mask], remaining_counts.shape))
            )
            remaining_counts = remaining_counts - counts_by_type[event_type]
        return counts_by_type

    def add_group_nodes(self, graph: Graph) -> Graph:
        """Return a copy of `graph` with a node for each brand and category, and the edges from their items."""
        groups = {node_type: Vocabulary.from_columns(self.products[node_type]) for node_type in GROUP_RELATIONS}
        graph = Graph(graph.vocabularies | groups, graph.edges, graph.aliases)
        for node_type, relation in GROUP_RELATIONS.items():
            edges = pl.DataFrame({"tail": groups[node_type].encode(self.products[node_type])}).with_row_index("head")
            edges = edges.filter(pl.col("tail") != UNKNOWN)
            edges = edges.with_columns(relation=pl.lit(relation), origin=pl.lit("catalogue"))
            graph.add_edges("item", edges, node_type)
        return graph

    def get_item_texts(self) -> pl.Series:
        """Return the embedder's input for each item, or null for an item without text."""
        text = pl.concat_str(pl.all(), separator=". ", ignore_nulls=True)
        return self.products.select(pl.when(text != "").then(text)).to_series()

    def embed_items(self, embedder: Embedder) -> np.ndarray:
        """Return unit vectors of shape (items, embedding_dim), with a zero row for each item without text."""
        texts = self.get_item_texts()
        text_embeddings = embedder.embed(texts.drop_nulls().to_list())
        item_embeddings = np.zeros((len(texts), text_embeddings.shape[1]), dtype=np.float32)
        item_embeddings[texts.is_not_null().to_numpy()] = text_embeddings
        return item_embeddings


def _encode_event_types(events: pl.DataFrame, fit_log: FitLog) -> pl.DataFrame:
    """Add the column `kind`, an index into `EVENT_TYPES`, and collapse each run of rising types to its last event.

    A consecutive view, cart and purchase of one item is one step. Otherwise the next item would be the same item.
    """
    if "event" not in events.columns or events["event"].drop_nulls().n_unique() < 2:
        return events.with_columns(kind=pl.lit(0, pl.Int8))
    events = events.with_columns(
        kind=pl.col("event").replace_strict(EVENT_TYPES, range(len(EVENT_TYPES)), default=0, return_dtype=pl.Int8)
    )
    next_has_same_item = pl.all_horizontal(pl.col("session", "item") == pl.col("session", "item").shift(-1))
    is_superseded = next_has_same_item & (pl.col("kind") < pl.col("kind").shift(-1))
    collapsed_events = events.filter(~is_superseded.fill_null(False))
    type_counts = ", ".join(f"{(events['kind'] == index).sum():,} {name}" for index, name in enumerate(EVENT_TYPES))
    fit_log.add(
        f"Kinds of event: {type_counts}. {len(events) - len(collapsed_events):,} lead straight to a further kind "
        "for the same item, and are one step with it."
    )
    return collapsed_events


def _build_facets(products: pl.DataFrame) -> pl.DataFrame:
    """Return `row, column, value` triples. A category path such as "Home > Lamps" also yields each of its levels."""
    facets = products.select(*GROUP_RELATIONS, pl.selectors.starts_with(ATTRIBUTE_PREFIX)).with_row_index("row")
    facets = facets.unpivot(index="row", variable_name="column").drop_nulls()
    category_levels = (
        facets.filter(column="category")
        .with_columns(pl.col("value").str.extract_all(r"[^>|]+"))
        .explode("value")
        .with_columns(pl.col("value").str.strip_chars())
    )
    facets = pl.concat([facets, category_levels]).unique(maintain_order=True)
    return facets.with_columns(pl.col("column").str.strip_prefix(ATTRIBUTE_PREFIX))


def _check_catalog_overlap(event_ids: pl.Series, catalog_ids: pl.Series, fit_log: FitLog) -> None:
    """Log the item ids in `event_ids` that `catalog_ids` lacks. Raises `InputError` if it lacks all of them."""
    missing_ids = event_ids.filter(~event_ids.is_in(catalog_ids.implode()))
    if len(missing_ids) == len(event_ids):
        raise InputError(
            f"No item of the events, such as {event_ids[0]!r}, is in the catalogue, "
            f"whose ids look like {catalog_ids[0]!r}. "
            "Give the catalogue of these events, or name its id column with --column item=NAME."
        )
    if len(missing_ids):
        fit_log.add(
            f"The catalogue lacks {len(missing_ids):,} of the events' items, such as {missing_ids[0]!r}. They stay."
        )
