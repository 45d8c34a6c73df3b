"""Hyperparameter search with Optuna's TPE sampler, which maximizes validation NDCG within a time budget."""

import json
import numbers
import os
import time
from operator import attrgetter
from pathlib import Path
from typing import Any

import optuna
import polars as pl

from whynext.errors import DivergedError, InputError
from whynext.inference.engine import Engine
from whynext.pipelines.registry import create_refitter
from whynext.settings import Settings
from whynext.utils.atomic_write import validate_report_path, write_text
from whynext.utils.global_settings import suppress_library_logging
from whynext.utils.progress import log, suppress_logging

type _SearchSpace = dict[str, list[float]]
"""The candidate values of each setting, by its dotted name (`section.key`)."""

_RANKER_SPACE: _SearchSpace = {
    "ranker_training.width": [32, 64, 128],
    "ranker_training.learning_rate": [0.001, 0.002, 0.004, 0.008],
    "ranker_training.weight_decay": [0.1, 0.3, 1.0, 3.0],
}
_MODEL_SPACE: _SearchSpace = {
    "training.width": [32, 64, 128],
    "training.learning_rate": [0.002, 0.004, 0.008, 0.01, 0.02],
}
_SESSION_MODEL_SPACE: _SearchSpace = {
    "training.dropout": [0.1, 0.3, 0.5, 0.6],
    "training.blocks": [1, 2],
    "training.weight_decay": [0.0, 0.03, 0.1, 0.3],
}
_KG_MODEL_SPACE: _SearchSpace = {
    "training.l2": [0.001, 0.002, 0.004, 0.01, 0.03],
    "training.anchor": [0.0, 0.2, 0.7, 2.0],
    "training.negatives": [1, 4, 8],
    "training.user_balance": [0.25, 0.5, 0.75, 1.0],
}
_MIN_TRIAL_COUNT = 2
_MAX_MINUTES = 1e6


def tune_hyperparameters(model: Engine, minutes: float, output_path: str | os.PathLike[str] | None) -> pl.DataFrame:
    """Search the training settings of `model`. Trial 0 is `model` itself, which is not refitted.

    Args:
        model: A fitted model with validation metrics.
        minutes: The time budget. After the first refit, a trial starts only if one of mean duration would end in time.
        output_path: A TOML file that receives the best trial's settings, or None.

    Returns:
        One row per trial, with its NDCG@100 and its settings, best first.

    Raises:
        InputError: `minutes` or `output_path` is invalid, or `model` has no validation set.
    """
    if not (isinstance(minutes, numbers.Real) and 0 < minutes < _MAX_MINUTES):
        raise InputError(f"The time budget is {minutes!r}. Give a number of minutes above 0.")
    if output_path is not None:
        validate_report_path(Path(output_path), [".toml"])
    if not model.artifact.manifest["validation"]:
        raise InputError("The data is too thin to hold rows out for validation, so there is nothing to tune on.")
    settings = model.settings
    refitter = create_refitter(model)
    start_time = time.monotonic()
    search_space = _build_search_space(model)
    baseline_values = {name: attrgetter(name)(settings) for name in search_space}
    with suppress_library_logging("optuna"):
        study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=settings.seed))
    study.enqueue_trial(baseline_values)
    trial_rows: list[dict[str, Any]] = []
    while _should_start_trial(len(trial_rows), time.monotonic() - start_time, 60 * minutes):
        trial_index = len(trial_rows)
        trial = study.ask()
        trial_values = {
            name: trial.suggest_categorical(name, sorted({*candidates, baseline_values[name]}))
            for name, candidates in search_space.items()
        }
        try:
            with suppress_logging():
                trial_model = refitter.fit(_group_by_section(trial_values)) if trial_index else model
            ndcg = trial_model.artifact.manifest["validation"][-1]["ndcg"]
        except DivergedError:
            ndcg = 0.0
        study.tell(trial, ndcg)
        trial_rows.append({"trial": trial_index, "ndcg@100": ndcg} | trial_values)
        log.info(f"Trial {trial_index}: {ndcg:.4f}. The best is {study.best_value:.4f}.")
    log.info("The best of several trials is ahead partly by luck. Confirm it with `evaluate` on later rows.")
    if output_path is not None:
        best_settings = settings.with_changes(_group_by_section(study.best_params))
        write_text(Path(output_path), [_format_toml(best_settings)])
    return pl.DataFrame(trial_rows, strict=False).sort("ndcg@100", descending=True, maintain_order=True)


def _build_search_space(model: Engine) -> _SearchSpace:
    search_space: _SearchSpace = {}
    if model.settings.ranker:
        search_space |= _RANKER_SPACE
    if model.settings.model != "none":
        search_space |= _MODEL_SPACE
        search_space |= _SESSION_MODEL_SPACE if model.query_type == "session" else _KG_MODEL_SPACE
    return search_space


def _should_start_trial(trial_count: int, elapsed_seconds: float, budget_seconds: float) -> bool:
    if trial_count < _MIN_TRIAL_COUNT:
        return True
    refit_count = trial_count - 1  # Trial 0 takes no time.
    projected_seconds = elapsed_seconds * (refit_count + 1) / refit_count
    return projected_seconds < budget_seconds


def _group_by_section(values: dict[str, Any]) -> dict[str, Any]:
    """Convert {"section.key": value} to {"section": {"key": value}}."""
    sections: dict[str, Any] = {}
    for name, value in values.items():
        section, _, key = name.partition(".")
        sections.setdefault(section, {})[key] = value
    return sections


def _format_toml(settings: Settings) -> str:
    """Return a configuration file. It includes the untuned settings, so that it alone reproduces the best trial."""
    sections = {name: getattr(settings, name).model_dump(exclude_none=True) for name in ("training", "ranker_training")}
    if settings.columns:
        sections["columns"] = settings.columns
    top_level_values = settings.model_dump(mode="json", exclude_defaults=True, exclude={*sections, "device"})
    lines = _format_assignments(top_level_values)
    for name, values in sections.items():
        lines += ["", f"[{name}]", *_format_assignments(values)]
    return "\n".join(lines).lstrip() + "\n"


def _format_assignments(values: dict[str, Any]) -> list[str]:
    return [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in values.items()]
