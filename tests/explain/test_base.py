import numpy as np
import polars as pl
import pytest

from whynext.data.vocabulary import Vocabulary
from whynext.explain.base import ANCHOR, Evidence, Explanations, Providers, Slot
from whynext.graph.paths import PathBatch, PathStep, encode_count_nodes
from whynext.graph.store import Graph
from whynext.ranking.two_stage import ScoreAttribution

GRAPH = Graph({"item": Vocabulary(pl.Series(["a", "b", "t"]), pl.Series(["Same {name}", "Same {name}", "Target"]))})
TARGET_KEY = 2


def make_provider(verb, anchor_key):
    def provide_evidence(rows):
        counts = encode_count_nodes("session", np.full(len(rows), 1200))
        steps = [PathStep("in_session", counts), PathStep(verb, np.full(len(rows), TARGET_KEY))]
        paths = PathBatch(rows, np.full(len(rows), anchor_key), steps)
        yield Evidence(rows, f"{verb} {{anchor}} in {{count}}", paths, {ANCHOR: Slot(0), "count": Slot(1)})

    return provide_evidence


def explain_row(contributions, direct, general=None, indirect=None):
    attribution = ScoreAttribution(list(contributions), np.zeros(1), np.array([list(contributions.values())]))
    explanations = Explanations(GRAPH, attribution, ("that item", "those items"))
    explanations.add_clauses(Providers(direct, general or {}, indirect or {}))
    return pl.DataFrame(explanations.build_columns()).row(0, named=True)


@pytest.mark.parametrize(("second_key", "expected"), [(0, "that item"), (1, "Same {name}")])
def test_pronoun_replaces_a_repeated_anchor_by_key_and_not_by_name(second_key, expected):
    row = explain_row({"x": 1.0, "y": 2.0}, {"x": make_provider("meets", second_key), "y": make_provider("follows", 0)})
    assert row["reason"] == f"Follows Same {{name}} in 1,200 sessions; meets {expected} in 1,200 sessions."
    assert len(row["paths"]) == 2
    assert row["paths"][0]["nodes"][1] == {"type": "session_count", "id": "", "name": "1,200 sessions"}


def test_duplicate_evidence_of_two_groups_yields_one_clause_and_one_path():
    row = explain_row({"x": 1.0, "y": 2.0}, dict.fromkeys("xy", make_provider("follows", 0)))
    assert row["reason"] == "Follows Same {name} in 1,200 sessions."
    assert len(row["paths"]) == 1


@pytest.mark.parametrize(
    ("contributions", "expected"),
    [
        ({"direct": 1.0, "general": 0.1, "indirect": 1.0}, "Follows Same {name} in 1,200 sessions."),
        ({"direct": 0.1, "general": 1.0, "indirect": 1.0}, "Is popular; follows Same {name} in 1,200 sessions."),
        ({"direct": -1.0, "general": 1.0, "indirect": 2.0}, "Meets Same {name} in 1,200 sessions; is popular."),
        ({"direct": -1.0, "other": 1.0}, "Is ranked mainly on its other score, with no specific evidence to show."),
        ({"direct": 0.001, "general": -1.0, "not shortlisted": 1.0}, "Is a long shot: no part raised its score."),
    ],
)
def test_only_groups_with_a_positive_contribution_are_cited(contributions, expected):
    general = {"general": lambda rows: [Evidence(rows, "is popular")]}
    row = explain_row(
        contributions, {"direct": make_provider("follows", 0)}, general, {"indirect": make_provider("meets", 1)}
    )
    assert row["reason"] == expected
    assert bool(row["paths"]) == ("Same" in expected)
