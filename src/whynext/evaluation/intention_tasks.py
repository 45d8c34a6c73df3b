"""Builds and evaluates the intention paper's three tasks on the annotated edges of a fitted model."""

import numpy as np
import polars as pl
from scipy import sparse

from whynext.data.sequences import Sequences
from whynext.errors import InputError
from whynext.evaluation.intention_metrics import FOLD_COUNT, Encoder, IntentionTask, evaluate_task
from whynext.graph.store import Graph
from whynext.linalg.dense import find_nonzero_rows, normalize_vectors
from whynext.linalg.sparse import binarize, count_pairs
from whynext.models.intention_predictor import fit_predictor
from whynext.models.text_matcher import fit_matcher
from whynext.persistence.artifact import ModelArtifact
from whynext.utils.device import resolve_device
from whynext.utils.progress import log

_MIN_QUERY_COUNT = 3 * FOLD_COUNT
_SESSION_CANDIDATE_COUNT = 30
_CONCEPT_CANDIDATE_COUNT = 500
_PRODUCT_CANDIDATE_COUNT = 11
_METRIC_DECIMALS = 4


def evaluate_tasks(artifact: ModelArtifact) -> pl.DataFrame:
    """Return the metrics of each task that has enough queries. Raise InputError if none has."""
    metrics = []
    for task in _build_tasks(artifact):
        query_count = np.count_nonzero(np.diff(task.ground_truth.indptr))
        if query_count >= _MIN_QUERY_COUNT:
            metrics += evaluate_task(task, np.random.default_rng(0))
        else:
            log.info(f"The task {task.name!r} is left out: it has fewer than {_MIN_QUERY_COUNT} cases.")
    if not metrics:
        raise InputError("Too few sessions were described to hold some out. Fit again with a larger --llm-sessions.")
    return pl.DataFrame(metrics).with_columns(pl.col(pl.Float64).round(_METRIC_DECIMALS))


def _build_tasks(artifact: ModelArtifact) -> list[IntentionTask]:
    """Return the tasks: session to intention, intention to concept, and intention to product."""
    arrays = artifact.arrays
    device = resolve_device(artifact.manifest["settings"]["device"])
    item_embeddings = arrays["item_text"]
    intention_embeddings = arrays["intention_text"]
    item_count = len(item_embeddings)
    annotated_graph = Graph(artifact.graph.vocabularies, artifact.graph.edges.filter(pl.col("origin") != "linked"))
    session_intentions = binarize(annotated_graph.to_matrix("session", "has_intention", "intention"))
    intention_concepts = binarize(annotated_graph.to_matrix("intention", "has_concept", "concept"))
    intention_rows, item_rows = arrays["written_for"]
    intention_items = count_pairs(intention_rows, item_rows, (len(intention_embeddings), item_count))
    has_text = find_nonzero_rows(item_embeddings)
    sessions = Sequences(arrays["session_items"], *arrays["session_bounds"])

    def encode_by_item_mean(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        session_vectors = normalize_vectors(sessions[rows].to_count_matrix(item_count) @ item_embeddings)
        return session_vectors, intention_embeddings

    def fit_session_encoder(train_rows: np.ndarray) -> Encoder:
        predictor = fit_predictor(
            item_embeddings, intention_embeddings, sessions[train_rows], session_intentions[train_rows], device
        )
        return lambda rows: (predictor.compute_session_vectors(sessions[rows]), predictor.get_intention_vectors())

    def build_text_task(
        name: str, target_embeddings: np.ndarray, ground_truth: sparse.csr_array, candidate_count: int, *, prior: bool
    ) -> IntentionTask:
        def encode_by_text(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return intention_embeddings[rows], target_embeddings

        def fit_text_encoder(train_rows: np.ndarray) -> Encoder:
            matcher = fit_matcher(
                intention_embeddings[train_rows], target_embeddings, ground_truth[train_rows], device, prior=prior
            )
            return lambda rows: matcher.compute_vectors(intention_embeddings[rows])

        return IntentionTask(name, ground_truth, candidate_count, encode_by_text, fit_text_encoder)

    return [
        IntentionTask(
            "session", session_intentions, _SESSION_CANDIDATE_COUNT, encode_by_item_mean, fit_session_encoder
        ),
        build_text_task("concepts", arrays["concept_text"], intention_concepts, _CONCEPT_CANDIDATE_COUNT, prior=True),
        build_text_task(
            "products", item_embeddings[has_text], intention_items[:, has_text], _PRODUCT_CANDIDATE_COUNT, prior=False
        ),
    ]
