"""Evidence from the intention graph: paths from a session's intentions to those that the target serves."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import sparse

from whynext.data.ranked_lists import RankedLists
from whynext.explain.base import Evidence, Slot
from whynext.graph.paths import NO_NODE, PathBatch, PathStep, find_common_neighbors
from whynext.graph.schema import BEFORE, CAUSES, SERVES, SIMULTANEOUS
from whynext.graph.store import Graph
from whynext.intentions.templates import to_verb_phrase
from whynext.linalg.sparse import binarize, get_values, normalize_rows_l1

_RELATION_PHRASES = {BEFORE: "tends to come after", CAUSES: "can follow from", SIMULTANEOUS: "goes with"}
_get_phrase = lru_cache(maxsize=2**14)(to_verb_phrase)


def _format_intentions(names: list[str]) -> str:
    return " and ".join(map(_get_phrase, names))


@dataclass(frozen=True)
class _Recommendations:
    session_intentions: sparse.csr_array
    """Shape (queries, intentions)."""
    queries: np.ndarray
    targets: np.ndarray
    session_keys: np.ndarray


class IntentionExplainer:
    """The intention graph's edges as sparse matrices, and the evidence that they provide."""

    def __init__(self, graph: Graph) -> None:
        self._offsets = graph.offsets
        self.links = graph.to_matrix("session", "has_intention", "intention", "score")
        self.serves = graph.to_matrix("item", SERVES, "intention", "score")
        self._concepts = binarize(graph.to_matrix("intention", "has_concept", "concept"))
        self._relations = {name: graph.to_matrix("intention", name, "intention", "score") for name in _RELATION_PHRASES}
        self._relations[SIMULTANEOUS] += self._relations[SIMULTANEOUS].T
        self._inverse_relations = {name: edges.T.tocsr() for name, edges in self._relations.items()}
        self._concept_intentions = normalize_rows_l1(self._concepts.T.tocsr())
        self._item_concepts = self.serves @ self._concept_intentions.T

    def explain(
        self,
        session_intentions: sparse.csr_array,
        session_rows: np.ndarray | None,
        ranked: RankedLists,
        rows: np.ndarray,
        *,
        concepts: bool,
    ) -> list[Evidence]:
        """Return at most one clause for each of `rows`.

        It cites a common intention, or else two intentions that are linked by a concept (if `concepts`) or a relation.
        """
        # A new session is not a node, so its paths start at the intention that it is linked to.
        session_keys = np.full(len(ranked.queries), NO_NODE)
        if session_rows is not None:
            session_keys = session_rows[ranked.queries] + self._offsets["session"]
        batch = _Recommendations(session_intentions, ranked.queries, ranked.targets, session_keys)
        evidence = [self._cite_same_intention(batch, rows)]
        for relation in [None] if concepts else _RELATION_PHRASES:
            rows = np.setdiff1d(rows, evidence[-1].rows, assume_unique=True)
            if not len(rows):
                break
            evidence.append(self._cite_relation(batch, rows, relation) if relation else self._cite_concept(batch, rows))
        return evidence

    def _cite_same_intention(self, batch: _Recommendations, rows: np.ndarray) -> Evidence:
        common = find_common_neighbors(batch.session_intentions, batch.queries[rows], self.serves, batch.targets[rows])
        rows = rows[common.pair_indices]
        paths = self._build_paths(batch, rows, common.best_neighbors, [], common.best_neighbors)
        template = "suits shoppers who want to {served}, as this shopper seems to"
        return Evidence(rows, template, paths, {"served": Slot(1, _format_intentions)})

    def _cite_relation(self, batch: _Recommendations, rows: np.ndarray, relation: str) -> Evidence:
        edges = self._relations[relation]
        common = find_common_neighbors(
            batch.session_intentions @ edges, batch.queries[rows], self.serves, batch.targets[rows]
        )
        rows = rows[common.pair_indices]
        served = common.best_neighbors
        linked = find_common_neighbors(
            batch.session_intentions, batch.queries[rows], self._inverse_relations[relation], served
        ).best_neighbors
        step = PathStep(relation, served + self._offsets["intention"], get_values(edges, linked, served))
        template = (
            f"suits shoppers who want to {{served}}, which {_RELATION_PHRASES[relation]} "
            "this shopper's likely wish to {linked}"
        )
        slots = {"linked": Slot(1, _format_intentions), "served": Slot(2, _format_intentions)}
        return Evidence(rows, template, self._build_paths(batch, rows, linked, [step], served), slots)

    def _cite_concept(self, batch: _Recommendations, rows: np.ndarray) -> Evidence:
        session_concepts = batch.session_intentions @ self._concepts
        common = find_common_neighbors(session_concepts, batch.queries[rows], self._item_concepts, batch.targets[rows])
        rows = rows[common.pair_indices]
        linked = find_common_neighbors(
            batch.session_intentions, batch.queries[rows], self._concept_intentions, common.best_neighbors
        ).best_neighbors
        served = find_common_neighbors(
            self.serves, batch.targets[rows], self._concept_intentions, common.best_neighbors
        ).best_neighbors
        steps = [
            PathStep("has_concept", common.best_neighbors + self._offsets["concept"]),
            PathStep("has_concept", served + self._offsets["intention"]),
        ]
        template = (
            "suits shoppers who want to {served}, which like this shopper's likely wish to {linked} is about {concept}"
        )
        slots = {"linked": Slot(1, _format_intentions), "concept": Slot(2), "served": Slot(3, _format_intentions)}
        return Evidence(rows, template, self._build_paths(batch, rows, linked, steps, served), slots)

    def _build_paths(
        self, batch: _Recommendations, rows: np.ndarray, linked: np.ndarray, between: list[PathStep], served: np.ndarray
    ) -> PathBatch:
        """Return paths from the session to its `linked` intention, along `between` to `served`, and to the target."""
        targets = batch.targets[rows]
        link_scores = get_values(batch.session_intentions, batch.queries[rows], linked)
        steps = [
            PathStep("has_intention", linked + self._offsets["intention"], link_scores),
            *between,
            PathStep(SERVES, targets, get_values(self.serves, targets, served)),
        ]
        return PathBatch(rows, batch.session_keys[rows], steps)
