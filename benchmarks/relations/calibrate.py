"""Evaluates the default scorer's thresholds on the model-labelled intention pairs in this directory.

pairs.csv contains pairs written for this benchmark. candidates.csv contains random candidate pairs from the intention
graphs of two shops, with their cosine similarity in `likeness`.
"""

from pathlib import Path

import numpy as np
import polars as pl
from scipy import special
from sklearn.metrics import roc_auc_score

from whynext.graph.schema import BEFORE, CAUSES, SIMULTANEOUS
from whynext.intentions.relation_candidates import MIN_SIMILARITY
from whynext.intentions.relations import DIRECTED_THRESHOLD_OFFSET, MARGIN, create_teacher
from whynext.llm.cache import CallCache
from whynext.llm.factory import create_plausibility_model
from whynext.settings import TuningSettings

PAIRS = pl.read_csv(Path(__file__).with_name("pairs.csv"))
CANDIDATES = pl.read_csv(Path(__file__).with_name("candidates.csv"))
SCORER = create_plausibility_model(TuningSettings().scorer, None, CallCache(), "cpu")
THRESHOLDS = (0.25, SCORER.threshold, 0.5, 0.9)


def compute_log_odds(relation: str, pairs: pl.DataFrame) -> np.ndarray:
    """Return the log-odds of each pair in column 0 and, for a directed `relation`, of its reverse in column 1."""
    texts = [*pairs["head"], *pairs["tail"]]
    index_pairs = np.arange(len(texts)).reshape(2, -1).T
    return create_teacher(SCORER, relation, texts)(index_pairs)


def report_thresholds(
    title: str, pairs: pl.DataFrame, is_related: np.ndarray, is_eligible: np.ndarray | bool = True
) -> None:
    """Print the AUC on all `pairs`, then the edge and true positive counts of the eligible pairs at each threshold."""
    probabilities = special.expit(compute_log_odds(SIMULTANEOUS, pairs)[:, 0])
    auc = roc_auc_score(is_related, probabilities)
    print(f"{title}: {is_related.sum()} of {len(is_related)} related, AUC {auc:.3f}")
    for threshold in THRESHOLDS:
        edge_labels = is_related[(probabilities >= threshold) & is_eligible]
        print(f"  at {threshold:.2f}: {len(edge_labels)} edges, {edge_labels.sum()} of them related")


def report_direction(relation: str) -> None:
    """Print how many pairs with the label `relation` get an edge in the correct and in the reverse direction."""
    pairs = PAIRS.filter(label=relation)
    log_odds = compute_log_odds(relation, pairs)
    is_above_threshold = log_odds >= special.logit(SCORER.threshold) + DIRECTED_THRESHOLD_OFFSET
    exceeds_reverse = log_odds - log_odds[:, ::-1] >= MARGIN
    forward_count, reverse_count = (is_above_threshold & exceeds_reverse).sum(axis=0)
    print(f"{relation}: of {len(pairs)} pairs, {forward_count} get the edge and {reverse_count} its reverse")


def main() -> None:
    report_thresholds("written pairs", PAIRS, (PAIRS["label"] != "none").to_numpy())
    for (shop_name,), candidates in CANDIDATES.group_by("shop", maintain_order=True):
        is_related = candidates["related"].to_numpy() > 0
        is_similar = candidates["likeness"].to_numpy() >= MIN_SIMILARITY
        report_thresholds(f"{shop_name}, all candidates", candidates, is_related)
        report_thresholds(f"{shop_name}, alike enough", candidates, is_related, is_similar)
    report_direction(BEFORE)
    report_direction(CAUSES)


if __name__ == "__main__":
    main()
