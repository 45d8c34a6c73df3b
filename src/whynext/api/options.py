"""The keyword options of the public functions, as `TypedDict`s that editors and type checkers can read.

Each mirrors a pydantic class of `whynext.settings`, which holds the defaults and validates the values. An option that
is None keeps its default.
"""

import os
from collections.abc import Sequence
from typing import Literal, TypedDict

from whynext.io.column_mapping import ColumnOptions
from whynext.io.source import Source
from whynext.settings import ItemGraphSource


class TrainingOptions(TypedDict, total=False):
    """The keys of `ranker_training`, which `training` also has."""

    width: int
    learning_rate: float
    weight_decay: float
    averaging: float
    max_epochs: int
    patience: int


class SequenceTrainingOptions(TrainingOptions, total=False):
    """The keys of `training` in `fit_sessions`."""

    blocks: int
    max_length: int
    dropout: float
    negatives: int
    batch_tokens: int | None
    source_weight: float


class KgTrainingOptions(TrainingOptions, total=False):
    """The keys of `training` in `fit_prospects` and `fit_graph`."""

    layers: Sequence[int]
    dropout: float
    l2: float
    anchor: float
    facts: int
    negatives: int
    user_balance: float
    batch_size: int | None


class _CommonOptions(TypedDict, total=False):
    encoding: str | None
    seed: int | None
    device: str | None


class _FitOptions(_CommonOptions, total=False):
    columns: ColumnOptions | None
    ranker: bool | None
    ranker_training: TrainingOptions | None
    validation_share: float | None


class _LanguageModelOptions(TypedDict, total=False):
    llm: str | None
    llm_url: str | None
    scorer: str | os.PathLike[str] | None


class SessionOptions(_FitOptions, _LanguageModelOptions, total=False):
    """The options of `fit_sessions`."""

    model: Literal["rigrec", "rig-gru", "sasrec", "gru", "none"] | None
    llm_concurrency: int | None
    llm_timeout: float | None
    llm_sessions: int | Literal["all"] | None
    cluster: str | None
    embedder: str | os.PathLike[str] | None
    item_graph: str | Sequence[ItemGraphSource] | None
    repeats: bool | None
    locale: str | None
    drop_intentions: bool | None
    link_calls: int | None
    relation_calls: int | None
    relation_threshold: float | None
    relation_paths: int | None
    training: SequenceTrainingOptions | None


class GraphOptions(_FitOptions, total=False):
    """The options of `fit_graph`."""

    model: Literal["kgat", "bpr", "none"] | None
    core: int | None
    relations: str | Sequence[str] | None
    training: KgTrainingOptions | None


class ProspectOptions(GraphOptions, total=False):
    """The options of `fit_prospects`."""

    attributes: str | Sequence[str] | None
    ledger_of: str | None
    new_words: bool | None
    merge_certain: bool | None


class TuningOptions(_CommonOptions, _LanguageModelOptions, total=False):
    """The options of `tune_scorer`."""

    epochs: int | None


class UpdateOptions(TypedDict, total=False):
    """The options of `Recommender.update`: the side tables of each job, and the settings that an update may change."""

    columns: ColumnOptions | None
    encoding: str | None
    device: str | None
    # Sessions
    items: Source | None
    locale: str | None
    llm_url: str | None
    llm_sessions: int | Literal["all"] | None
    cluster: str | None
    # Prospects
    companies: Source | None
    codes: Source | None
    words: Source | None
    merge: Source | None
    # Graph
    triples: Source | None
    links: Source | None
