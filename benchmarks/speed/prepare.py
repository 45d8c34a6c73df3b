"""Reads or generates the data, and writes the same graph and the same sessions for whynext and the peers.

prepare.py SCALE INVOICES EVENTS

An empty INVOICES or EVENTS selects synthetic data of size SCALE.
"""

import sys

import common
import numpy as np
import polars as pl
import synthetic

from whynext.data.vocabulary import Vocabulary
from whynext.errors import InputError
from whynext.graph.schema import TRADE_SCHEMA
from whynext.io.readers.events import read_events
from whynext.io.readers.invoices import read_invoices
from whynext.io.source import Sources
from whynext.settings import ProspectSettings
from whynext.trade.interactions import Interactions
from whynext.trade.invoice_graph import TradeGraphBuilder, tokenize_item_names
from whynext.trade.pair_statistics import PairStatistics


def encode_ids(ids: pl.Series) -> np.ndarray:
    return Vocabulary.from_columns(ids).encode(ids)


def write_atomic_files(sales_edges: pl.DataFrame, attribute_edges: pl.DataFrame) -> None:
    """Write the graph in RecBole's input format."""
    tables = {
        "inter": sales_edges.select(user_id="head", item_id="tail"),
        "kg": attribute_edges.select(head_id="head", relation_id="relation", tail_id="tail"),
        "link": sales_edges.select(item_id="tail", entity_id="tail").unique(maintain_order=True),
    }
    common.RECBOLE_DATASET.mkdir()
    for suffix, table in tables.items():
        path = common.RECBOLE_DATASET / f"{common.RECBOLE_DATASET}.{suffix}"
        table.rename("{}:token".format).write_csv(path, separator="\t")


def write_graph(invoices: Sources) -> dict[str, int]:
    """Write the graph of `invoices` for both KGAT implementations, and return its counts.

    RecBole supports neither user attributes nor items without attributes, so the graph omits both.
    """
    frame = read_invoices(invoices).frame
    interactions, item_names = tokenize_item_names(Interactions.from_frame(frame, frame.clear(), TRADE_SCHEMA))
    builder = TradeGraphBuilder(interactions, {}, ProspectSettings(), item_names)
    graph = builder.build_graph(PairStatistics.from_interactions(interactions, builder.columns))
    supplier_count = len(interactions.users)
    buyer_count = len(interactions.items)
    # Suppliers have the first node keys, and buyers the next.
    head_is_buyer = pl.col("head").is_between(supplier_count, supplier_count + buyer_count, closed="left")
    attribute_edges = graph.edges.filter(head_is_buyer)
    sales_edges = graph.edges.filter(
        pl.col("relation") == TRADE_SCHEMA.relation, pl.col("tail").is_in(attribute_edges["head"].implode())
    )
    if len(sales_edges) <= (common.WARM_UP_STEPS + 1) * common.KGAT_BATCH_SIZE:
        raise InputError(
            f"{len(sales_edges):,} pairs are too few to time. Give more invoices, with item names or industries, "
            "or a larger --scale."
        )
    edges = pl.concat([sales_edges, attribute_edges])
    triples = edges.select("head", pl.Series(encode_ids(edges["relation"])), "tail")
    np.savez(
        common.GRAPH_PATH,
        triples=triples.to_numpy(),
        nodes=graph.node_count,
        pairs=sales_edges.select("head", pl.col("tail") - supplier_count).to_numpy(),
        shape=(supplier_count, buyer_count),
    )
    write_atomic_files(sales_edges, attribute_edges)
    return {"suppliers": supplier_count, "buyers": buyer_count, "pairs": len(sales_edges), "nodes": graph.node_count}


def write_sessions(events: Sources) -> dict[str, int]:
    """Write the sessions of `events` for both SASRec implementations, and return their counts.

    RecTools trains on the last SASREC_MAX_LENGTH + 1 events of each session and skips sessions of one event, so the
    output has only the events that it uses.
    """
    session_length = pl.len().over("session")
    position = pl.int_range(pl.len()).over("session")
    first_position = session_length.cast(pl.Int64) - common.SASREC_MAX_LENGTH - 1
    frame = read_events(events).frame.filter(session_length > 1, position >= first_position)
    if frame.is_empty():
        raise InputError("No session has two events, so there is nothing to learn. Give other --events.")
    np.savez(common.SESSIONS_PATH, session=encode_ids(frame["session"]), item=encode_ids(frame["item"]))
    return {"sessions": frame["session"].n_unique(), "items": frame["item"].n_unique(), "events": len(frame)}


def main() -> None:
    scale = float(sys.argv[1])
    invoices_path = sys.argv[2]
    events_path = sys.argv[3]
    try:
        graph_counts = write_graph(invoices_path or synthetic.generate_invoices(scale))
        session_counts = write_sessions(events_path or synthetic.generate_events(scale))
    except InputError as error:
        sys.exit(str(error))
    common.write_result(**graph_counts, **session_counts)


if __name__ == "__main__":
    main()
