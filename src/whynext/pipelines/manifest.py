"""Builds the manifest of a model: its job, settings, log and validation metrics."""

from importlib.metadata import version
from typing import Any

import numpy as np
from scipy import sparse

from whynext.metrics.ranking import MAX_K
from whynext.metrics.summary import PRIMARY_K, compute_metrics
from whynext.persistence.artifact import derive_manifest
from whynext.retrieval.top_k import rank_by_dot_product
from whynext.settings import Settings
from whynext.utils.progress import FitLog

_MIN_RELIABLE_QUERY_COUNT = 20


def compute_popularity_metrics(
    popularity: np.ndarray, excluded: sparse.csr_array | None, ground_truth: sparse.csr_array
) -> list[dict[str, Any]]:
    """Return the metrics of the popularity baseline, the only one that is cheap enough for every fit.

    `popularity` has shape (items,). `excluded` and `ground_truth` have shape (queries, items).
    """
    query_vectors = np.ones((ground_truth.shape[0], 1), dtype=np.float32)
    ranked_lists = rank_by_dot_product(query_vectors, popularity[:, None].astype(np.float32), MAX_K, excluded)
    return [{"method": "popularity"} | row for row in compute_metrics(ranked_lists, ground_truth, len(popularity))]


def build_manifest(
    job: str, settings: Settings, fit_log: FitLog, validation_metrics: list[dict[str, Any]], **job_entries: Any
) -> dict[str, Any]:
    """Add the validation accuracy to `fit_log`, and return the manifest of a new fit, including `job_entries`."""
    _log_accuracy(validation_metrics, settings, fit_log)
    manifest = {
        "job": job,
        "history": [],
        "whynext": version("whynext"),
        "settings": settings.model_dump(mode="json"),
        "notes": list(fit_log),
        "validation": validation_metrics,
        **job_entries,
    }
    return derive_manifest(manifest)


def _log_accuracy(validation_metrics: list[dict[str, Any]], settings: Settings, fit_log: FitLog) -> None:
    metrics = next((row for row in validation_metrics if row["k"] == PRIMARY_K), None)
    if metrics is None:
        fit_log.add("The data is too thin to hold rows out for validation, so the accuracy is unknown.")
        if settings.ranker:
            fit_log.add("Lists are ordered by a fixed blend of the signals.")
        return
    warning = " That is too few to judge by." if metrics["queries"] < _MIN_RELIABLE_QUERY_COUNT else ""
    fit_log.add(
        f"On {metrics['queries']:,} validation queries: "
        f"Recall@{PRIMARY_K} {metrics['recall']:.3f}, NDCG@{PRIMARY_K} {metrics['ndcg']:.3f}.{warning}"
    )
