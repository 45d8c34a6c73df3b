"""Trains whynext's KGAT, or its SASRec on ids alone, with default settings until it reaches the peer's recall.

whynext_side.py kgat|sasrec
"""

import sys
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import polars as pl
import torch
from course import RECBOLE_DATASET, RaceMonitor

from whynext.data.sequences import Sequences
from whynext.io.readers.interactions import read_interactions, read_links, read_triples
from whynext.models.rigrec import NextItemModel, encode_sessions
from whynext.models.training.kg import train_kg_model
from whynext.models.training.loop import train_model
from whynext.pipelines.kg.dataset import KgDataset
from whynext.settings import KgSettings, SequenceTrainingSettings
from whynext.trade.pair_statistics import PairStatistics
from whynext.utils.progress import FitLog
from whynext.utils.randomness import seed_everything


class StopTraining(Exception):
    """Raised from the validation callback to exit the training loop."""


def validate_epoch(monitor: RaceMonitor, compute_scores: Callable[[], np.ndarray]) -> float:
    """Record an epoch and return its recall. Raise StopTraining if a stopping rule applies."""
    if monitor.record_epoch(compute_scores):
        raise StopTraining
    return monitor.recalls[-1]


def read_atomic_files() -> dict[str, pl.DataFrame]:
    """Return RecBole's input files as the training tables of a graph job."""
    path_stem = RECBOLE_DATASET / RECBOLE_DATASET
    interactions = read_interactions(path_stem.with_suffix(".inter")).frame
    return {
        "lines": interactions,
        "triples": read_triples(path_stem.with_suffix(".kg")).frame,
        "links": read_links(path_stem.with_suffix(".link")).frame,
        "returns": interactions.clear(),
    }


def train_kgat() -> None:
    """Every validation counts as an epoch, including those of the spectral initialization and of BPR pretraining."""
    settings = KgSettings()
    dataset = KgDataset.from_rows("graph", read_atomic_files(), settings, FitLog())
    interactions = dataset.interactions
    builder = dataset.create_graph_builder(interactions, settings)
    graph = builder.build_graph(PairStatistics.from_interactions(interactions, {}))
    user_items = interactions.count_pairs()
    monitor = RaceMonitor(k=20)

    def compute_scores(vectors: np.ndarray) -> np.ndarray:
        """`vectors` has a row for each user, followed by a row for each item."""
        scores = np.full((len(monitor.validation_users), monitor.item_count), -np.inf)
        user_rows = interactions.users.encode(pl.Series(monitor.validation_users))
        item_vectors = vectors[len(interactions.users) :]
        scores[:, interactions.items.ids.cast(int)] = vectors[user_rows] @ item_vectors.T
        return scores

    def validate(vectors: np.ndarray) -> float:
        return validate_epoch(monitor, lambda: compute_scores(vectors))

    train_kg_model(graph, user_items, settings, validate=validate)


def train_sasrec() -> None:
    monitor = RaceMonitor(k=10)
    settings = SequenceTrainingSettings()
    rng = seed_everything(0)
    sessions = Sequences.from_events(monitor.train_users, monitor.train_items, monitor.user_count)
    empty_text_embeddings = np.zeros((monitor.item_count, 0), dtype=np.float32)
    model = NextItemModel("sasrec", empty_text_embeddings, 0, settings)

    @torch.no_grad()
    def compute_scores() -> np.ndarray:
        item_embeddings = model.compute_item_embeddings()
        validation_sessions = sessions[monitor.validation_users]
        session_embeddings = encode_sessions(model.encoder, item_embeddings, validation_sessions, settings.max_length)
        return session_embeddings @ item_embeddings.numpy().T

    train_model(
        model,
        lambda: model.iterate_epoch_losses(sessions, rng),
        settings,
        title="SASRec",
        validate=lambda: validate_epoch(monitor, compute_scores),
    )


def main() -> None:
    train_function = {"kgat": train_kgat, "sasrec": train_sasrec}[sys.argv[1]]
    with suppress(StopTraining):
        train_function()


if __name__ == "__main__":
    main()
