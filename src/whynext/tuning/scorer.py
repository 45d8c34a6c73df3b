"""Fine-tunes and calibrates a relation scorer on labeled intention pairs, and evaluates it on a test set."""

import os
import re
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import fbeta_score, log_loss, precision_recall_fscore_support, roc_auc_score

from whynext.errors import InputError
from whynext.intentions.audit import read_audit_labels, select_relation_labels
from whynext.intentions.templates import TEMPLATES, build_statements
from whynext.io.readers.labels import read_labels
from whynext.io.source import Sources
from whynext.llm.cache import CallCache
from whynext.llm.factory import create_chat_model, create_plausibility_model, create_t5_scorer, resolve_scorer_name
from whynext.llm.scorers.base import PlausibilityModel, compute_mean_scores
from whynext.llm.scorers.calibration import TUNING_FILE, ScorerTuning, to_log_odds
from whynext.llm.scorers.t5 import T5Scorer
from whynext.metrics.classification import build_threshold_table
from whynext.persistence.local import check_writable, report_write_errors
from whynext.settings import TuningSettings
from whynext.tuning.adapter_training import train_adapters
from whynext.utils.device import resolve_device
from whynext.utils.progress import log
from whynext.utils.randomness import seed_everything

_HOLDOUT_FRACTION = 0.15
_MAX_HOLDOUT_SIZE = 400
_MIN_PAIRS_PER_CLASS = 10
_VALIDATION_BATCH_SIZE = 32
_LOG_LOSS_DIVISOR = 20
_PLATT_REGULARIZATION = 0.1
_F_BETA = 0.5  # Favors precision: a false edge costs more than a missing one.
_CANDIDATE_THRESHOLDS = [step / 20 for step in range(10, 20)]  # 0.50, 0.55, ..., 0.95
_METRIC_DECIMALS = 4
_ACCURACY_SCHEMA = {
    "relation": pl.String,
    "scorer": pl.String,
    "pairs": pl.Int64,
    "precision": pl.Float64,
    "recall": pl.Float64,
    "f1": pl.Float64,
    "auc": pl.Float64,
}
# Path collapses "s3://" to "s3:/". A single letter is a Windows drive.
_URL_SCHEME = re.compile(r"[a-zA-Z][\w+.-]+:[/\\]")


def build_accuracy_table(pairs: pl.DataFrame, predictions: dict[str, tuple[np.ndarray, float]]) -> pl.DataFrame:
    """Return the precision, recall, F1 and AUC of each scorer, for each relation and for "all" of them.

    Args:
        pairs: The labeled pairs, with the columns `relation` and `accepted`.
        predictions: By scorer name, its scores of shape (len(pairs),) and its threshold.
    """
    relations = [relation for relation in TEMPLATES if relation in pairs["relation"]]
    rows = []
    for relation in [*relations, "all"]:
        mask = (pairs["relation"] == relation).to_numpy() | (relation == "all")
        labels = pairs["accepted"].to_numpy()[mask]
        for scorer_name, (scores, threshold) in predictions.items():
            predicted_labels = scores[mask] >= threshold
            precision, recall, f1, _ = precision_recall_fscore_support(
                labels, predicted_labels, average="binary", zero_division=0
            )
            has_both_classes = 0 < labels.mean() < 1
            auc = roc_auc_score(labels, scores[mask]) if has_both_classes else None
            rows.append((relation, scorer_name, len(labels), precision, recall, f1, auc))
    table = pl.DataFrame(rows, schema=_ACCURACY_SCHEMA, orient="row")
    return table.with_columns(pl.col(pl.Float64).round(_METRIC_DECIMALS))


@dataclass(frozen=True)
class TunedScorer:
    """The result of `tune_scorer`."""

    tuning: ScorerTuning
    accuracy: pl.DataFrame
    """Precision, recall, F1 and AUC of each relation on the test pairs, untuned and tuned."""
    thresholds: pl.DataFrame
    """The edge count and the acceptance rate on the test pairs, at each threshold."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the scorer to the directory `path`, which can then be passed as `--scorer`."""
        validate_scorer_directory(path)
        with report_write_errors(Path(path)):
            Path(path).mkdir(parents=True, exist_ok=True)
            self.tuning.write(Path(path))


def validate_scorer_directory(path: str | os.PathLike[str]) -> None:
    """Raise `InputError` unless a tuned scorer can be saved at `path`."""
    if _URL_SCHEME.match(os.fspath(path)):
        raise InputError("A scorer cannot be saved at a URL. Give --out a local directory.")
    check_writable(path, "scorer", {TUNING_FILE})


def tune_scorer(
    labels: Sources | None = None, *, audits: Sources | None = None, test: Sources | None = None, **options: Any
) -> TunedScorer:
    """Fine-tune a relation scorer with LoRA, calibrate it and choose its threshold.

    The "chat" scorer, and any scorer with `epochs=0`, is only calibrated.

    Args:
        labels: Labeled pairs, with the columns head, relation, tail and label.
        audits: Audit sheets that raters have filled in. They are combined with `labels`.
        test: Test pairs, in the format of `labels`. By default, some of the labeled pairs are held out.
        **options: `scorer`, `epochs`, `llm`, `llm_url`, `encoding`, `seed` and `device`.

    Returns:
        The tuned scorer, with its metrics on the test pairs.

    Raises:
        InputError: The labels are invalid or too few, or the scorer cannot be tuned on them.
    """
    settings = TuningSettings.resolve(None, options)
    rng = seed_everything(settings.seed)
    device = str(resolve_device(settings.device))
    cache = CallCache()

    pairs = _read_labeled_pairs(labels, audits, settings.encoding)
    _validate_class_counts(pairs)
    train_pairs, validation_pairs = _split_holdout(pairs, rng)
    if test is None:
        train_pairs, test_pairs = _split_holdout(train_pairs, rng)
    else:
        test_pairs = _read_labeled_pairs(test, None, settings.encoding)
    log.info(
        f"Tuning on {len(train_pairs):,} pairs, calibrating on {len(validation_pairs):,} "
        f"and testing on {len(test_pairs):,}."
    )

    base_name = resolve_scorer_name(settings.scorer)
    if Path(base_name, TUNING_FILE).exists():
        raise InputError(f"{settings.scorer} is already tuned. Tune its base model on all of the labels together.")
    with closing(create_chat_model(settings.llm, settings.llm_url)) as chat:
        scorer: PlausibilityModel = create_plausibility_model(base_name, chat, cache, device)
        untuned_scores = _score_pairs(scorer, test_pairs)
        untuned_threshold = scorer.threshold
        tuning = ScorerTuning(base_name, scorer.identity, {})
        if isinstance(scorer, T5Scorer) and settings.epochs:
            adapters = _fine_tune(scorer, train_pairs, validation_pairs, settings.epochs, rng)
            tuning = replace(tuning, adapters=adapters)
            scorer = create_t5_scorer(base_name, cache, device, adapters)
            if not adapters:
                log.info("No epoch beat the untuned model on the held-out pairs, so it is only calibrated.")
            calibration_pairs = validation_pairs
        else:
            calibration_pairs = pl.concat([validation_pairs, train_pairs])
        calibration_scores = _score_pairs(scorer, calibration_pairs)
        tuning = _fit_calibration(tuning, calibration_scores, calibration_pairs["accepted"].to_numpy())
        tuned_scores = tuning.calibrate(_score_pairs(scorer, test_pairs))
    predictions = {"untuned": (untuned_scores, untuned_threshold), "tuned": (tuned_scores, tuning.threshold)}
    return TunedScorer(
        tuning,
        build_accuracy_table(test_pairs, predictions),
        build_threshold_table(test_pairs["accepted"].to_numpy(), tuned_scores, tuning.threshold),
    )


def _read_labeled_pairs(labels: Sources | None, audits: Sources | None, encoding: str | None) -> pl.DataFrame:
    """Return the pairs of both sources, with the columns `relation`, `head`, `tail` and `accepted`."""
    tables = []
    if audits is not None:
        tables.append(select_relation_labels(read_audit_labels(audits, encoding)))
    if labels is not None:
        read_result = read_labels(labels, encoding=encoding)
        log.info(" ".join(read_result.summarize()))
        tables.append(read_result.frame)
    if not tables:
        raise InputError("Give a file of labelled pairs, or filled-in audit sheets with --audit.")
    return pl.concat(tables)


def _validate_class_counts(pairs: pl.DataFrame) -> None:
    for label, class_name in ((True, "accepted"), (False, "rejected")):
        pair_count = (pairs["accepted"] == label).sum()
        if pair_count < _MIN_PAIRS_PER_CLASS:
            raise InputError(
                f"Only {pair_count} of the pairs are {class_name}. Label at least {_MIN_PAIRS_PER_CLASS} of each kind."
            )


def _split_holdout(pairs: pl.DataFrame, rng: np.random.Generator) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return the remaining rows and a holdout set that is stratified by label.

    Rows about the same two intentions, in either order, are in the same split, which prevents leakage.
    """
    unordered_pair_key = pl.concat_list(pl.col("head", "tail").str.to_lowercase()).list.sort().list.join("\n")
    keyed_pairs = pairs.with_columns(pair=unordered_pair_key)
    distinct_pairs = keyed_pairs.unique("pair", keep="first", maintain_order=True)
    shuffled_pairs = distinct_pairs[rng.permutation(len(distinct_pairs))]
    index_in_class = pl.int_range(pl.len()).over("accepted")
    class_size = pl.len().over("accepted")
    holdout_fraction = min(_HOLDOUT_FRACTION, _MAX_HOLDOUT_SIZE / len(pairs))
    holdout_keys = shuffled_pairs.filter(index_in_class < holdout_fraction * class_size)["pair"]
    is_holdout = keyed_pairs["pair"].is_in(holdout_keys.implode())
    holdout_pairs = pairs.filter(is_holdout)
    if is_holdout.all() or holdout_pairs["accepted"].n_unique() < 2:
        raise InputError("The labels are about too few different pairs of intentions. Label more pairs.")
    return pairs.filter(~is_holdout), holdout_pairs


def _build_paraphrases(pairs: pl.DataFrame) -> list[list[str]]:
    return [build_statements(*row) for row in pairs.select("relation", "head", "tail").iter_rows()]


def _score_pairs(scorer: PlausibilityModel, pairs: pl.DataFrame) -> np.ndarray:
    return compute_mean_scores(scorer.score, _build_paraphrases(pairs))


def _fine_tune(
    scorer: T5Scorer,
    train_pairs: pl.DataFrame,
    validation_pairs: pl.DataFrame,
    max_epochs: int,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """Return the adapter weights with the best validation score, which are empty if the untuned model has it."""

    def score_without_cache(statements: list[str]) -> np.ndarray:
        batches = batched(statements, _VALIDATION_BATCH_SIZE, strict=False)
        return np.concatenate([scorer.compute_probabilities(batch) for batch in batches])

    # Pairs of similar length need the least padding.
    text_length = pl.col("head").str.len_chars() + pl.col("tail").str.len_chars()
    sorted_pairs = validation_pairs.sort(text_length, maintain_order=True)

    def compute_validation_score() -> float:
        labels = sorted_pairs["accepted"]
        scores = compute_mean_scores(score_without_cache, _build_paraphrases(sorted_pairs))
        # On a small validation set the AUC changes in steps. The log loss shows progress between them.
        return roc_auc_score(labels, scores) - log_loss(labels, scores) / _LOG_LOSS_DIVISOR

    train_labels = train_pairs["accepted"].to_numpy()
    return train_adapters(
        scorer, _build_paraphrases(train_pairs), train_labels, compute_validation_score, max_epochs, rng
    )


def _fit_calibration(tuning: ScorerTuning, scores: np.ndarray, labels: np.ndarray) -> ScorerTuning:
    """Return `tuning` with Platt scaling fitted to `scores`, and with the threshold that maximizes F0.5."""
    regression = LogisticRegression(alpha=_PLATT_REGULARIZATION).fit(to_log_odds(scores)[:, None], labels)
    scale = float(regression.coef_[0, 0])
    if scale <= 0:
        raise InputError(
            "The scorer does no better than chance on these labels. Check them, or choose another --scorer."
        )
    tuning = replace(tuning, scale=scale, shift=float(regression.intercept_[0]))
    calibrated_scores = tuning.calibrate(scores)

    def compute_f_score(threshold: float) -> float:
        return fbeta_score(labels, calibrated_scores >= threshold, beta=_F_BETA, zero_division=0)

    return replace(tuning, threshold=max(_CANDIDATE_THRESHOLDS, key=compute_f_score))
