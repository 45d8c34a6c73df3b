"""Changing the held-out rows changes nothing that was learned from the training rows."""

import numpy as np
import polars as pl
import torch
from polars.testing import assert_frame_equal

import whynext
from whynext.data.samples import generate_invoices, generate_shop
from whynext.graph.schema import TRADE_SCHEMA
from whynext.linalg.sparse import binarize, get_values
from whynext.models.training import sequential
from whynext.pipelines.kg import train as kg_train
from whynext.pipelines.sessions import fit as sessions_fit
from whynext.pipelines.sessions import intentions
from whynext.pipelines.sessions import train as sessions_train
from whynext.splitting import split_pairs
from whynext.trade.interactions import Interactions


def record_calls(monkeypatch, module, name, extract=lambda arguments, result: result):
    """Wrap `module.name`, and return a list that receives `extract(arguments, result)` for each call."""
    calls = []
    original = getattr(module, name)

    def record_call(*arguments, **options):
        result = original(*arguments, **options)
        calls.append(extract(arguments, result))
        return result

    monkeypatch.setattr(module, name, record_call)
    return calls


def test_held_out_events_do_not_affect_sessions_training(chat, monkeypatch, tmp_path):
    splits = record_calls(monkeypatch, sessions_fit, "split_sessions")
    graphs = record_calls(
        monkeypatch, intentions, "build_intention_graph", lambda _, result: (result.graph.edges, result.predictor)
    )

    recorded_features = record_calls(monkeypatch, sessions_train, "build_session_tables")

    def snapshot_model(arguments, _):
        return [weight.detach().clone() for weight in arguments[0].parameters()], arguments[0].sources

    training_calls = record_calls(monkeypatch, sequential, "train_model", snapshot_model)
    events, catalog = generate_shop(300)

    def fit_and_list_requests(events, cache_name):
        monkeypatch.setenv("WHYNEXT_CACHE", str(tmp_path / cache_name))
        chat.requests = []
        # Validation rows choose the epoch and the sources' weights, as they should. One epoch leaves them no choice.
        whynext.fit_sessions(events, catalog, llm_sessions="all", training={"max_epochs": 1})
        return chat.requests

    first_requests = fit_and_list_requests(events, "first")
    holdout = events["session"].unique().sort().gather(np.append(splits[0].validation_rows, splits[0].labeled_rows))
    is_held_out = pl.col("session").is_in(holdout.implode()) & pl.col("session").is_last_distinct()
    altered_events = events.with_columns(item=pl.when(is_held_out).then(pl.lit("P072")).otherwise("item"))
    assert fit_and_list_requests(altered_events, "second") == first_requests

    assert (splits[0].sessions.items != splits[1].sessions.items).sum() > 150
    assert_frame_equal(graphs[0][0], graphs[1][0], check_exact=True)
    torch.testing.assert_close(graphs[0][1].state_dict(), graphs[1][1].state_dict(), rtol=0, atol=0)
    (weights, sources), (final_weights, _), (other_weights, other_sources), (other_final_weights, _) = training_calls
    torch.testing.assert_close(weights, other_weights, rtol=0, atol=0)
    assert all((source != other_source).nnz == 0 for source, other_source in zip(sources, other_sources, strict=True))
    np.testing.assert_equal(recorded_features[0], recorded_features[2])
    assert not torch.equal(final_weights[0], other_final_weights[0]), "the final model does use every row"


def test_held_out_pairs_do_not_affect_prospects_training(monkeypatch):
    invoices = generate_invoices()
    interactions = Interactions.from_frame(invoices, invoices.clear(), TRADE_SCHEMA)
    holdout = split_pairs(binarize(interactions.count_pairs()), 0.1, np.random.default_rng(0))
    user_rows = interactions.frame["user_row"].to_numpy(writable=True)
    item_rows = interactions.frame["item_row"].to_numpy(writable=True)
    is_held_out = get_values(holdout, user_rows, item_rows) > 0
    altered = invoices.filter(is_held_out).with_columns(
        item=pl.lit("unobtainium"), region=pl.lit("Moon"), buyer_industry=pl.lit("Space")
    )
    training_calls = record_calls(
        monkeypatch, kg_train, "train_kg_model", lambda arguments, trained: (arguments[0], trained)
    )
    recorded_features = record_calls(monkeypatch, kg_train, "fit_reranker", lambda arguments, _: arguments[1].features)

    whynext.fit_prospects(invoices, attributes=["region"])
    whynext.fit_prospects(pl.concat([invoices.filter(~is_held_out), altered, altered]), attributes=["region"])

    (graph, trained), _, (other_graph, other_trained), (final_graph, _) = training_calls
    assert TRADE_SCHEMA.get_user_items(graph).multiply(holdout).nnz == 0 < holdout.nnz
    assert_frame_equal(graph.nodes, other_graph.nodes)
    assert_frame_equal(graph.edges, other_graph.edges)
    np.testing.assert_array_equal(*recorded_features)
    np.testing.assert_array_equal(trained.vectors, other_trained.vectors)
    assert "unobtainium" in final_graph.vocabularies["keyword"].ids, "the final model does use every row"
