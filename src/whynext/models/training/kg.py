"""Trains BPR on a collaborative knowledge graph, and then KGAT from the BPR embeddings."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl
import torch
from scipy import sparse

from whynext.data.vocabulary import Vocabulary
from whynext.graph.store import Graph
from whynext.models.bpr import Bpr
from whynext.models.kgat import Kgat, TripleIndex
from whynext.models.spectral_init import compute_spectral_embedding
from whynext.models.training.loop import train_model
from whynext.models.warm_start import WarmStartState, transfer_embedding, transfer_layers
from whynext.settings import KgSettings
from whynext.utils.device import resolve_device
from whynext.utils.randomness import seed_everything

# KGAT fine-tunes embeddings that are already good. At the full learning rate, the TransR loss degrades them.
_KGAT_LEARNING_RATE_SCALES = {"ranking": 0.05, "graph": 0.02}


@dataclass(frozen=True)
class TrainedKgModel:
    """The result of `train_kg_model`.

    Attributes:
        vectors: One row per user, then one per item.
        attention: For each edge, the weight from head to tail and from tail to head. Uniform for BPR.
        epochs: The best epoch of each stage that ran, "BPR" or "KGAT".
        weights: The model's state dict.
    """

    vectors: np.ndarray
    attention: tuple[np.ndarray, np.ndarray]
    epochs: dict[str, int]
    weights: dict[str, np.ndarray]


def compute_uniform_attention(graph: Graph) -> tuple[np.ndarray, np.ndarray]:
    """Return 1 / degree of the head and 1 / degree of the tail, for each edge."""
    endpoints = graph.edges.select("head", "tail").to_numpy()
    inverse_degrees = 1 / np.maximum(np.bincount(endpoints.ravel()), 1).astype(np.float32)
    return inverse_degrees[endpoints[:, 0]], inverse_degrees[endpoints[:, 1]]


def _select_edges_by_tfidf(graph: Graph, user_item_count: int, max_edges_per_relation: int) -> np.ndarray:
    """Return a mask of the edges that KGAT propagates along.

    It keeps every edge to a user or an item, and each head's top attribute edges per relation by TF-IDF. Otherwise
    hundreds of keywords would take nearly all of a buyer's attention from its few suppliers.
    """
    document_frequency = pl.len().over("relation", "tail")
    term_frequency = 1 + pl.col("support").log()
    idf = (1 + user_item_count / document_frequency).log()
    tfidf = term_frequency * idf * (document_frequency > 1)
    tfidf_rank = pl.col("tfidf").rank("ordinal", descending=True).over("relation", "head")
    is_selected = (pl.col("tail") < user_item_count) | (tfidf_rank <= max_edges_per_relation)
    return graph.edges.with_columns(tfidf=tfidf).select(is_selected).to_series().to_numpy()


def _export_weights(model: Bpr) -> dict[str, np.ndarray]:
    return {name: tensor.cpu().numpy() for name, tensor in model.state_dict().items()}


def train_kg_model(
    graph: Graph,
    user_items: sparse.csr_array,
    settings: KgSettings,
    *,
    validate: Callable[[np.ndarray], float] | None = None,
    epochs: dict[str, int] | None = None,
    earlier: WarmStartState | None = None,
) -> TrainedKgModel:
    """Train BPR and, unless `settings.model` is "bpr", KGAT.

    Args:
        graph: The collaborative knowledge graph. Users have the first node keys and items the next.
        user_items: The training interactions, of shape (users, items).
        settings: The model name, seed, device and hyperparameters.
        validate: Scores the user and item vectors, for early stopping.
        epochs: The number of epochs of each stage, as in `TrainedKgModel.epochs`.
        earlier: The model to warm-start from. KGAT then skips the BPR stage.
    """
    rng = seed_everything(settings.seed)
    device = resolve_device(settings.device)
    training_settings = settings.training
    relations = Vocabulary.from_columns(graph.edges["relation"])
    triples = graph.edges.select(
        "head", pl.Series(relations.encode(graph.edges["relation"]), dtype=pl.Int32), "tail"
    ).to_numpy()
    user_item_count = sum(user_items.shape)
    best_epochs: dict[str, int] = {}

    @torch.no_grad()
    def compute_vectors(model: Bpr) -> np.ndarray:
        model.update_attention()
        return model(torch.arange(user_item_count, device=device)).detach().cpu().numpy()

    def train_stage(
        stage: str, model: Bpr, patience: int, learning_rate_scales: dict[str, float] | None = None
    ) -> None:
        best_epochs[stage] = train_model(
            model.to(device),
            partial(model.iterate_epoch_losses, user_items, rng),
            training_settings.model_copy(update={"patience": patience}),
            title=f"Training {stage} on all rows" if epochs else f"Training {stage}",
            validate=(lambda: validate(compute_vectors(model))) if validate else None,
            epochs=epochs[stage] if epochs else None,
            learning_rate_scales=learning_rate_scales,
            may_skip=learning_rate_scales is None,
            data_parallel=True,
        )

    if earlier:
        initial_embedding = transfer_embedding(earlier, graph)
    else:
        initial_embedding = compute_spectral_embedding(triples, graph.node_count, user_items, training_settings.width)
    bpr = Bpr(initial_embedding[:user_item_count], training_settings)
    if settings.model == "bpr" or not earlier:
        train_stage("BPR", bpr, training_settings.patience)
    if settings.model == "bpr":
        return TrainedKgModel(compute_vectors(bpr), compute_uniform_attention(graph), best_epochs, _export_weights(bpr))

    initial_embedding[:user_item_count] = bpr.embedding.detach()
    edge_mask = _select_edges_by_tfidf(graph, user_item_count, training_settings.facts)
    kgat = Kgat(
        initial_embedding, TripleIndex(triples[edge_mask], graph.node_count, len(relations), device), training_settings
    )
    del initial_embedding, bpr
    if earlier is None:
        kgat.initialize_layers()
    else:
        transfer_layers(earlier, kgat, relations)
    kgat_patience = (training_settings.patience + 1) // 2  # A KGAT epoch costs ten times as much as a BPR epoch.
    train_stage("KGAT", kgat, kgat_patience, _KGAT_LEARNING_RATE_SCALES)
    vectors = compute_vectors(kgat)
    if not edge_mask.all():
        # The result needs attention weights for every edge. Free the old index before building the full one.
        del kgat.graph
        kgat.graph = TripleIndex(triples, graph.node_count, len(relations), device)
        kgat.update_attention()
    return TrainedKgModel(vectors, kgat.graph.get_attention_by_triple(), best_epochs, _export_weights(kgat))
