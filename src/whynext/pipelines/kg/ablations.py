"""Refits a knowledge graph model without one component at a time."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from whynext.inference.engine import Engine
from whynext.inference.kg_engine import KgEngine
from whynext.linalg.sparse import binarize
from whynext.pipelines.kg.dataset import KgDataset
from whynext.pipelines.kg.train import train_kg_engine
from whynext.pipelines.refit import Ablations, disable_reranker
from whynext.splitting import split_pairs
from whynext.utils.progress import FitLog


class KgRefitter:
    """The `Refitter` of the prospects and graph jobs."""

    def __init__(self, engine: KgEngine) -> None:
        self._engine = engine
        self._dataset = KgDataset.from_engine(engine)

    def hold_out(self) -> sparse.csr_array:
        interactions = self._dataset.interactions
        settings = self._engine.settings
        rng = np.random.default_rng([settings.seed, 1])
        holdout = split_pairs(
            binarize(interactions.count_pairs()), settings.validation_share, rng, interactions.in_company_table
        )
        self._dataset = replace(self._dataset, interactions=interactions.drop_pairs(holdout))
        return holdout

    def fit(self, changes: dict[str, Any]) -> Engine:
        return train_kg_engine(self._dataset, self._engine.settings.with_changes(changes), FitLog(silent=True))

    def list_ablations(self) -> Ablations:
        ablations: Ablations = {}
        if self._engine.feature_store.relations:
            ablations["without its graph"] = ("The knowledge graph", {"relations": []})
        return disable_reranker(self._engine.settings, ablations)
