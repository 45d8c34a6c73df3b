import zlib

import numpy as np
import polars as pl
import pytest
from scipy import sparse

from whynext.intentions import relation_candidates
from whynext.intentions.relation_candidates import select_candidate_pairs
from whynext.intentions.relations import score_relations
from whynext.intentions.templates import TEMPLATES, build_statements
from whynext.intentions.temporal_order import find_observed_directions


@pytest.fixture(autouse=True)
def disable_min_similarity(monkeypatch):
    """Random vectors rarely reach `MIN_SIMILARITY`."""
    monkeypatch.setattr(relation_candidates, "MIN_SIMILARITY", -2)


class FakeScorer:
    """Returns each statement's entry in `scores`, or `default_score`."""

    identity = "fake"
    threshold = 0.5

    def __init__(self, default_score=0.6, scores=None):
        self.default_score = default_score
        self.scores = scores or {}
        self.scored_statements = []

    def score(self, statements):
        self.scored_statements.extend(statements)
        return np.array([self.scores.get(statement, self.default_score) for statement in statements])


def build_count_matrix(intention_count, entries=None):
    matrix = np.zeros((intention_count, intention_count), dtype=np.int32)
    for position, count in (entries or {}).items():
        matrix[position] = count
    return sparse.csr_array(matrix)


def sample_unit_vectors(intention_count):
    vectors = np.random.default_rng(0).normal(size=(intention_count, 64)).astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def compute_edges(intention_count, scorer, *, co_occurrence=None, precedence=None, vectors=None, budget=1000):
    texts = [f"do {number}" for number in range(intention_count)]
    vectors = sample_unit_vectors(intention_count) if vectors is None else vectors
    co_occurrence = build_count_matrix(intention_count, co_occurrence)
    no_concepts = sparse.csr_array((intention_count, 0))
    pairs = select_candidate_pairs(
        vectors, no_concepts, co_occurrence + co_occurrence.T, build_count_matrix(intention_count, precedence)
    )
    return score_relations(texts, vectors, pairs, scorer, scorer.threshold, budget)


def list_edges(frame):
    return frame.select("relation", "head", "tail", "support").rows()


def test_templates_render_five_statements():
    assert [
        text for relation in TEMPLATES for text in build_statements(relation, "To grind beans.", "Brew {coffee}")
    ] == [
        "People grind beans usually before they brew {coffee}.",
        "People brew {coffee} usually after they grind beans.",
        "People grind beans, and simultaneously, they brew {coffee}.",
        "People brew {coffee} because they grind beans.",
        "People grind beans, as a result, they brew {coffee}.",
    ]


@pytest.mark.parametrize(("intention_count", "default_score", "budget"), [(1, 0.6, 9), (5, 0.1, 99), (5, 0.6, 0)])
def test_empty_result_has_edge_schema(intention_count, default_score, budget):
    actual = compute_edges(
        intention_count,
        FakeScorer(default_score),
        precedence={(0, 1): 30} if intention_count > 1 else None,
        budget=budget,
    )
    assert actual.is_empty()
    assert actual.schema == compute_edges(2, FakeScorer()).schema
    assert actual.dtypes == [pl.String, pl.Int32, pl.Int32, pl.Float32, pl.String, pl.Int32]


def create_directional_scorer(relation, score):
    """Return a scorer that gives `score` to the `relation` statements from intention 1 to intention 0."""
    return FakeScorer(scores=dict.fromkeys(build_statements(relation, "do 1", "do 0"), score))


@pytest.mark.parametrize(
    ("preferred_score", "precedence", "expected"),
    [
        (0.6, {(1, 0): 30}, ("simultaneous", 0, 1, 3)),
        (0.66, {}, ("simultaneous", 0, 1, 3)),
        (0.66, {(1, 0): 3}, ("simultaneous", 0, 1, 3)),
        (0.66, {(1, 0): 105, (0, 1): 95}, ("simultaneous", 0, 1, 3)),
        (0.66, {(1, 0): 30, (0, 1): 4, (0, 0): 900}, ("before", 1, 0, 30)),
        (0.9, {}, ("before", 1, 0, 0)),
        (0.9, {(0, 1): 30, (1, 0): 4}, ("simultaneous", 0, 1, 3)),
    ],
)
def test_before_edge_requires_large_margin_or_small_margin_with_observed_order(preferred_score, precedence, expected):
    assert list_edges(
        compute_edges(
            2, create_directional_scorer("before", preferred_score), co_occurrence={(0, 1): 3}, precedence=precedence
        )
    ) == [expected]


@pytest.mark.parametrize(
    ("preferred_score", "precedence", "expects_edge"),
    [(0.9, {}, True), (0.9, {(0, 1): 9, (1, 0): 1}, False), (0.66, {}, False), (0.66, {(1, 0): 30}, False)],
)
def test_causes_edge_requires_large_margin_and_no_contradicting_order(preferred_score, precedence, expects_edge):
    actual = compute_edges(2, create_directional_scorer("causes", preferred_score), precedence=precedence)
    assert actual.filter(relation="causes").select("head", "tail", "score").rows() == (
        [(1, 0, pytest.approx(preferred_score))] if expects_edge else []
    )
    assert not (expects_edge and "simultaneous" in actual["relation"])


def test_word_order_bias_creates_no_causes_edge():
    biased_statements = ["People do 0 because they do 1.", "People do 0, as a result, they do 1."]
    assert compute_edges(2, FakeScorer(scores=dict.fromkeys(biased_statements, 0.9)))["relation"].to_list() == [
        "simultaneous"
    ]


def test_sign_test_detects_planted_order_in_noise():
    noise = np.random.default_rng(0).poisson(6, (60, 60))
    noise[40, 3] += 40
    actual = find_observed_directions(sparse.csr_array(noise))
    assert actual[3, 40] == -1
    assert actual.count_nonzero() <= 3


def test_paraphrases_get_no_relation():
    vectors = sample_unit_vectors(6)
    vectors[1] = vectors[0]
    pairs = compute_edges(6, FakeScorer(), vectors=vectors, co_occurrence={(0, 1): 9}).select("head", "tail").rows()
    assert len(pairs) == 14
    assert (0, 1) not in pairs
    assert compute_edges(2, FakeScorer(), vectors=vectors[:2]).is_empty()


def test_dissimilar_intentions_are_candidates_only_with_observed_order(monkeypatch):
    monkeypatch.undo()
    vectors = np.eye(4, dtype=np.float32)
    actual = select_candidate_pairs(
        vectors, sparse.csr_array((4, 0)), build_count_matrix(4, {(2, 3): 9}), build_count_matrix(4, {(0, 1): 30})
    )
    assert actual.select("head", "tail").rows() == [(0, 1)]


def test_concepts_co_occurrence_and_precedence_each_add_candidates():
    intention_count = 300
    vectors = sample_unit_vectors(intention_count)
    concepts = sparse.csr_array(([1, 1], ([0, 1], [0, 0])), shape=(intention_count, 1))
    co_occurrence = build_count_matrix(intention_count, {(2, 3): 2, (3, 2): 2})
    precedence = build_count_matrix(intention_count, {(5, 4): 2})
    baseline = select_candidate_pairs(
        vectors,
        sparse.csr_array((intention_count, 0)),
        build_count_matrix(intention_count),
        build_count_matrix(intention_count),
    )
    added = select_candidate_pairs(vectors, concepts, co_occurrence, precedence).join(
        baseline, on=["head", "tail"], how="anti"
    )
    assert sorted(added.select("head", "tail").rows()) == [(0, 1), (2, 3), (4, 5)]


@pytest.mark.parametrize("budget", [1, 7, 2000])
def test_scoring_respects_budget_and_yields_deterministic_consistent_edges(budget):
    class NoisyScorer(FakeScorer):
        def score(self, statements):
            return super().score(statements) + [zlib.crc32(text.encode()) / 2**32 * 0.8 - 0.4 for text in statements]

    precedence = {(number + 1, number): 20 for number in range(0, 160, 2)}
    scorer = NoisyScorer()
    actual = compute_edges(200, scorer, precedence=precedence, budget=budget)
    assert 0 < len(scorer.scored_statements) <= budget
    assert actual.equals(compute_edges(200, NoisyScorer(), precedence=precedence, budget=budget))
    pairs = set(actual.select("head", "tail").rows())
    assert not pairs & {(tail, head) for head, tail in pairs}
    assert actual.filter(pl.col("head") > pl.col("tail"), relation="simultaneous").is_empty()
    if budget == 2000:
        assert set(actual["relation"]) == set(TEMPLATES)
        assert len({endpoint for pair in pairs for endpoint in pair}) > 190
