"""The precision of a plausibility model on labeled pairs, by threshold (tables 4 and 17 of the intention paper)."""

import numpy as np
import polars as pl

from whynext.metrics.statistics import compute_wilson_interval

_THRESHOLDS = (0.3, 0.5, 0.7, 0.8, 0.85, 0.9, 0.95)
_DECIMAL_PLACES = 4
_TABLE_SCHEMA = pl.Schema(
    {
        "threshold": pl.Float64,
        "edges": pl.Int64,
        "share": pl.Float64,
        "acceptance": pl.Float64,
        "low": pl.Float64,
        "high": pl.Float64,
        "chosen": pl.Boolean,
    }
)


def build_threshold_table(labels: np.ndarray, scores: np.ndarray, selected_threshold: float) -> pl.DataFrame:
    """Return one row for each standard threshold and for `selected_threshold`, which the column `chosen` marks.

    `edges` and `share` are the number and the fraction of pairs that score at least the threshold. `acceptance` is the
    mean of their `labels`, and `low` and `high` are its 95% Wilson interval. These three are null without edges.
    """
    rows = []
    for threshold in sorted({*_THRESHOLDS, selected_threshold}):
        edge_labels = labels[scores >= threshold]
        edge_count = len(edge_labels)
        precision = lower_bound = upper_bound = None
        if edge_count:
            precision = edge_labels.mean()
            lower_bound, upper_bound = compute_wilson_interval(edge_labels.sum(), edge_count)
        is_selected = threshold == selected_threshold
        rows.append((threshold, edge_count, edge_count / len(labels), precision, lower_bound, upper_bound, is_selected))
    table = pl.DataFrame(rows, schema=_TABLE_SCHEMA, orient="row")
    return table.with_columns(pl.col(pl.Float64).round(_DECIMAL_PLACES))
