"""Verifies with the plausibility model that items are used for their intentions.

Text similarity alone would link a paisley notebook to the intention "carry a paisley lunch bag".
"""

import numpy as np
import polars as pl
from scipy import sparse

from whynext.data.vocabulary import UNKNOWN
from whynext.intentions.dataset import SessionDataset
from whynext.intentions.prompts import format_product_line
from whynext.intentions.templates import build_use_statement
from whynext.linalg.sparse import get_entry_rows
from whynext.llm.scorers.base import PlausibilityModel

MIN_SERVES_SIMILARITY = 0.4
"""An item and an intention with a lower text similarity are rejected without a scorer call."""
_MAX_VERIFIED_ITEMS = 3
# An unscored pair is accepted if the scorer's estimated acceptance rate at its similarity is at least this.
_MIN_ACCEPTANCE_RATE = 0.7
_MIN_CALIBRATION_PAIRS = 50
_UNCALIBRATED_THRESHOLD = 0.5
_CALIBRATION_GRID_SIZE = 100
_CALIBRATION_ALPHA = 0.01


def verify_item_uses(
    dataset: SessionDataset, items: np.ndarray, intentions: pl.Series, scorer: PlausibilityModel
) -> np.ndarray:
    """Return a mask of the pairs `(items[n], intentions[n])` that `scorer` accepts."""
    statements = [
        build_use_statement(format_product_line(*dataset.products.row(item)), intention)
        for item, intention in zip(items.tolist(), intentions, strict=True)
    ]
    return scorer.accepts_uses(statements) if statements else np.zeros(0, dtype=bool)


def find_supporting_items(
    dataset: SessionDataset, similarities: sparse.csr_array, intentions: pl.Series, scorer: PlausibilityModel
) -> np.ndarray:
    """Return each intention's most similar item that `scorer` accepts, or `UNKNOWN`.

    `similarities` has the shape (intentions, items). Only the top `_MAX_VERIFIED_ITEMS` of each row are tried.
    """
    entry_order = np.lexsort([-similarities.data, get_entry_rows(similarities)])
    supporting_items = np.full(similarities.shape[0], UNKNOWN)
    for rank in range(_MAX_VERIFIED_ITEMS):
        rows = np.flatnonzero((supporting_items == UNKNOWN) & (np.diff(similarities.indptr) > rank))
        items = similarities.indices[entry_order[similarities.indptr[rows] + rank]]
        is_accepted = verify_item_uses(dataset, items, intentions.gather(rows), scorer)
        supporting_items[rows] = np.where(is_accepted, items, UNKNOWN)
    return supporting_items


def select_serves_edges(
    dataset: SessionDataset,
    candidates: sparse.csr_array,
    intention_names: pl.Series,
    popularity: np.ndarray,
    scorer: PlausibilityModel,
    budget: int,
) -> pl.DataFrame:
    """Return the accepted entries of `candidates`, which holds similarities of shape (items, intentions), as edges.

    `scorer` labels the `budget` entries with the highest `popularity` times similarity, because most session links
    depend on them. Its labels calibrate the similarity threshold for the other entries.
    """
    items = get_entry_rows(candidates)
    intentions = candidates.indices
    similarities = candidates.data
    scored_entries = np.argsort(-popularity[items] * similarities, kind="stable")[:budget]
    scored_names = intention_names.gather(intentions[scored_entries])
    labels = verify_item_uses(dataset, items[scored_entries], scored_names, scorer)
    is_accepted = similarities >= _calibrate_threshold(similarities[scored_entries], labels)
    is_accepted[scored_entries] = labels
    origins = np.full(len(similarities), "embedded")
    origins[scored_entries] = "scored"
    edges = pl.DataFrame({"head": items, "tail": intentions, "score": similarities, "origin": origins})
    return edges.with_columns(support=popularity[items]).filter(is_accepted)


def _calibrate_threshold(similarities: np.ndarray, labels: np.ndarray) -> float:
    """Return the similarity above which a logistic regression of `labels` predicts `_MIN_ACCEPTANCE_RATE` or more."""
    from sklearn.linear_model import LogisticRegression

    if len(similarities) < _MIN_CALIBRATION_PAIRS:
        return _UNCALIBRATED_THRESHOLD
    if labels.all():
        return MIN_SERVES_SIMILARITY
    if not labels.any():
        return np.inf
    grid = np.linspace(MIN_SERVES_SIMILARITY, 1, _CALIBRATION_GRID_SIZE)
    classifier = LogisticRegression(alpha=_CALIBRATION_ALPHA).fit(similarities[:, None], labels)
    probabilities = classifier.predict_proba(grid[:, None])[:, 1]
    return float(grid[probabilities < _MIN_ACCEPTANCE_RATE].max(initial=MIN_SERVES_SIMILARITY))
