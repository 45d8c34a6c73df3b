"""Each model recovers a known structure from synthetic data."""

import numpy as np
import polars as pl
import pytest
import torch
from scipy import sparse

import whynext
from whynext.data.sequences import Sequences
from whynext.linalg.dense import normalize_vectors
from whynext.linalg.sparse import count_pairs
from whynext.metrics.ranking import compute_mean_metrics
from whynext.models.intention_predictor import IntentionPredictor, fit_predictor
from whynext.models.rigrec import encode_sessions
from whynext.models.training.sequential import NextItemTrainer
from whynext.retrieval.top_k import rank_by_dot_product
from whynext.settings import SessionSettings
from whynext.splitting import split_sessions


@pytest.mark.parametrize("model_name", ["rigrec", "rig-gru", "sasrec", "gru"])
def test_next_item_model_learns_a_cyclic_item_order(model_name):
    cycle = np.random.default_rng(0).permutation(40)
    event_rows = [(session, cycle[(session + step) % 40]) for session in range(400) for step in range(4)]
    events = pl.DataFrame(event_rows, schema=["session", "item"], orient="row")
    model = whynext.fit_sessions(events, model=model_name, ranker=False)
    top_items = [
        model.recommend(items=cycle[start : start + 2], k=1, reasons=False)["target"][0] for start in range(38)
    ]
    assert np.mean(np.array(top_items) == cycle[2:].astype(str)) > 0.9


def test_informative_item_graph_source_gets_a_higher_weight_than_a_random_source():
    """Each session stays within a cluster of four items, which are too rare for id embeddings to learn the clusters."""
    rng = np.random.default_rng(0)
    item_count = 4000
    session_clusters = rng.integers(item_count // 4, size=1500)
    items = np.concatenate([4 * cluster + rng.permutation(4)[:2] for cluster in session_clusters])
    sessions = Sequences.from_events(np.arange(3000) // 2, items, 1500)
    cluster_source = sparse.csr_array(sparse.kron(sparse.eye(item_count // 4), (1 - np.eye(4)) / 3), dtype=np.float32)
    random_neighbors = rng.integers(item_count, size=3 * item_count)
    random_source = count_pairs(np.arange(3 * item_count) // 3, random_neighbors, (item_count, item_count)) / 3

    split = split_sessions(sessions, 0.2, np.zeros(0))
    training_sessions = sessions.drop_last(split.validation_rows)
    ground_truth = split.get_ground_truth(split.validation_rows, item_count)

    def train_and_evaluate(sources):
        trainer = NextItemTrainer(np.zeros((item_count, 0)), sources, SessionSettings())
        trainer.train_with_early_stopping(training_sessions, split.validation_rows, ground_truth, repeats=False)
        item_embeddings = trainer.model.compute_item_embeddings().detach()
        queries = encode_sessions(trainer.model.encoder, item_embeddings, training_sessions[split.validation_rows], 50)
        ranked_lists = rank_by_dot_product(queries, item_embeddings.numpy(), 10)
        return trainer.weights, compute_mean_metrics(ranked_lists, ground_truth, 10)["recall"]

    source_weights, recall_with_graph = train_and_evaluate({"clusters": cluster_source, "random": random_source})
    _, recall_without_graph = train_and_evaluate({})
    assert source_weights["clusters"] > 3 * source_weights["random"]
    assert recall_with_graph > recall_without_graph + 0.2


def parse_id_numbers(ids):
    """Return the number after each id's one-letter prefix."""
    return ids.str.slice(1).cast(pl.Int64)


@pytest.mark.parametrize("model_name", ["graph", "graph kgat", "graph bpr"])
def test_kg_model_recommends_films_of_each_users_genre(fitted, model_name):
    recommendations = fitted(model_name).recommend_all(5, reasons=False)
    user_genres = parse_id_numbers(recommendations["query"]) % 4
    film_genres = parse_id_numbers(recommendations["target"]) % 4
    assert (user_genres == film_genres).mean() > 0.9


def test_kgat_recommends_buyers_connected_to_the_supplier_only_by_a_keyword():
    """No two suppliers share a buyer, so the interactions alone carry no collaborative signal."""
    products = ["glass", "flour", "tyres", "paper", "steel"]
    invoice_rows = [(f"s{buyer // 6}", f"b{buyer}", products[buyer // 6 % 5]) for buyer in range(180)]
    invoices = pl.DataFrame(invoice_rows, schema=["supplier", "buyer", "item"], orient="row")
    recommendations = whynext.fit_prospects(invoices, ranker=False).recommend_all(5)
    supplier_products = parse_id_numbers(recommendations["query"]) % 5
    buyer_products = parse_id_numbers(recommendations["target"]) // 6 % 5
    assert (supplier_products == buyer_products).mean() > 0.9


def test_intention_predictor_learns_links_that_are_independent_of_text_similarity():
    rng = np.random.default_rng(0)
    item_text = normalize_vectors(rng.normal(size=(24, 16))).astype(np.float32)
    intention_text = normalize_vectors(rng.normal(size=(6, 16))).astype(np.float32)
    labels = np.arange(400) % 6
    items = (labels[:, None] + 6 * rng.integers(4, size=(400, 3))).ravel()
    sessions = Sequences.from_events(np.arange(1200) // 3, items, 400)
    session_intentions = count_pairs(np.arange(300), labels[:300], (300, 6))

    def compute_accuracy(predictor):
        scores = predictor.compute_session_vectors(sessions[300:]) @ predictor.get_intention_vectors().T
        return (scores.argmax(axis=1) == labels[300:]).mean()

    assert compute_accuracy(IntentionPredictor(item_text, intention_text).eval()) < 0.5
    predictor = fit_predictor(item_text, intention_text, sessions[:300], session_intentions, torch.device("cpu"))
    assert compute_accuracy(predictor) > 0.9
