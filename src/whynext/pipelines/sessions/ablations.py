"""Refits a sessions model without one component at a time."""

from typing import Any

import polars as pl
from scipy import sparse

from whynext.graph.schema import SERVES
from whynext.graph.store import Graph
from whynext.inference.engine import Engine
from whynext.inference.session_engine import SessionEngine
from whynext.intentions.item_graph import ItemGraph
from whynext.intentions.linking import add_session_links
from whynext.linalg.sparse import count_pairs
from whynext.persistence.artifact import ModelArtifact
from whynext.pipelines.manifest import build_manifest
from whynext.pipelines.refit import Ablations, disable_reranker
from whynext.pipelines.sessions.train import train_session_model
from whynext.splitting import split_sessions
from whynext.utils.progress import FitLog

# A key of an ablation's changes that is no setting.
_SHUFFLE_KEY = "shuffled"


class SessionRefitter:
    """The `Refitter` of the sessions job."""

    def __init__(self, engine: SessionEngine) -> None:
        self._engine = engine
        self._sessions = engine.feature_store.sessions
        self._leaked_rows = engine.artifact.arrays["spoiled"]

    def hold_out(self) -> sparse.csr_array:
        """Hold out the validation items of the original fit, since no annotation has seen those."""
        validation_rows = self._engine.artifact.arrays["held"]
        sessions = self._sessions
        self._sessions = sessions.drop_last(validation_rows)
        last_items = sessions.items[sessions.ends[validation_rows] - 1]
        item_count = len(self._engine.feature_store.text_embeddings)
        return count_pairs(validation_rows, last_items, (len(sessions), item_count))

    def fit(self, changes: dict[str, Any]) -> Engine:
        engine = self._engine
        fit_log = FitLog(silent=True)
        setting_changes = {name: value for name, value in changes.items() if name != _SHUFFLE_KEY}
        settings = engine.settings.with_changes(setting_changes)
        split = split_sessions(self._sessions, settings.validation_share, self._leaked_rows)
        graph = engine.graph
        if "intention" in graph.vocabularies:
            # The saved links were predicted from all events, including the held-out ones.
            graph = add_session_links(graph, engine.predictor, split.train)
        if _SHUFFLE_KEY in changes:
            graph = _shuffle_intention_edges(graph)
        item_graph = ItemGraph(graph, engine.feature_store.text_embeddings, settings)
        trained_model = train_session_model(
            graph, split, engine.feature_store.session_metadata, item_graph, settings, engine.allows_repeats, fit_log
        )
        manifest = build_manifest(
            "sessions", settings, fit_log, trained_model.validation_metrics, **trained_model.metadata
        )
        return SessionEngine(ModelArtifact(manifest, graph, trained_model.arrays, {}))

    def list_ablations(self) -> Ablations:
        settings = self._engine.settings
        sources = list(self._engine.artifact.manifest["item_graph"])
        baseline_changes = {"model": "gru" if settings.model.endswith("gru") else "sasrec"}

        def exclude_sources(*excluded: str) -> dict[str, Any]:
            remaining = [source for source in sources if source not in excluded]
            return {"item_graph": remaining} if remaining else baseline_changes

        ablations: Ablations = {}
        if sources:
            ablations["without its graph"] = ("The item graph", baseline_changes)
        intention_sources = [source for source in ("concepts", "relations") if source in sources]
        if intention_sources:
            ablations["without intentions"] = ("Intentions", exclude_sources(*intention_sources))
            ablations["shuffled intentions"] = ("True intentions against shuffled ones", {_SHUFFLE_KEY: True})
        if len(intention_sources) > 1:
            for source in intention_sources:
                ablations[f"without {source}"] = (source.capitalize(), exclude_sources(source))
        return disable_reranker(settings, ablations)


def _shuffle_intention_edges(graph: Graph) -> Graph:
    """Permute the heads of the edges to intentions: among sessions, and separately among items."""
    is_intention_edge = pl.col("relation").is_in(["has_intention", SERVES])
    heads = graph.edges.filter(is_intention_edge).select("relation", "head").unique().sort("relation", "head")
    shuffled_heads = heads.select(pl.col("head").shuffle(seed=0).over("relation"))["head"]
    new_head = pl.col("head").replace(heads["head"], shuffled_heads)
    edges = graph.edges.with_columns(pl.when(is_intention_edge).then(new_head).otherwise("head"))
    return Graph(graph.vocabularies, edges)
