"""Scores relations between intentions, combining the plausibility model with the order observed in sessions."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from scipy import special

from whynext.graph.schema import BEFORE, CAUSES, SIMULTANEOUS
from whynext.graph.store import EDGE_SCHEMA
from whynext.intentions.distillation import UNDECIDED, Student, Teacher, score_with_distillation
from whynext.intentions.templates import TEMPLATES, build_statements
from whynext.llm.scorers.base import PlausibilityModel
from whynext.llm.scorers.calibration import to_log_odds

MARGIN = 0.3
"""The log-odds by which a directed edge must exceed its reverse."""
DIRECTED_THRESHOLD_OFFSET = 0.6
"""The log-odds that are added to the threshold for a directed edge."""
_MARGIN_WITH_OBSERVED_ORDER = 0.05  # Replaces `MARGIN` if sessions show the same order.
_SCREENING_BUDGET_FRACTION = 0.35
_VETO_Z_SCORE = 2


def create_teacher(scorer: PlausibilityModel, relation: str, texts: Sequence[str]) -> Teacher:
    """Return a `Teacher` that scores `relation` for pairs of indices into `texts`."""
    direction_steps = [1] if relation == SIMULTANEOUS else [1, -1]

    def score_pairs(pairs: np.ndarray) -> np.ndarray:
        directed_pairs = [pair[::step] for pair in pairs.tolist() for step in direction_steps]
        statements = [
            statement
            for head, tail in directed_pairs
            for statement in build_statements(relation, texts[head], texts[tail])
        ]
        shape = (len(pairs), len(direction_steps), len(TEMPLATES[relation]))
        log_odds = to_log_odds(scorer.score(statements)).reshape(shape)
        # A direction is penalized only by its smallest deficit over the templates.
        deficits = (log_odds[:, ::-1] - log_odds).min(axis=2).clip(0)
        return log_odds.mean(axis=2).max(axis=1, keepdims=True) - deficits

    return score_pairs


def score_relations(
    texts: Sequence[str],
    embeddings: np.ndarray,
    candidates: pl.DataFrame,
    scorer: PlausibilityModel,
    threshold: float,
    budget: int,
) -> pl.DataFrame:
    """Return the `before`, `simultaneous` and `causes` edges among `candidates`, scoring at most `budget` statements.

    Pairs are first screened as `simultaneous` against the probability `threshold`. Those that pass, or that have an
    observed order, are then scored for the directed relations. A directed edge replaces the `simultaneous` edge.
    """
    if candidates.is_empty() or not budget:
        return pl.DataFrame(schema=EDGE_SCHEMA)
    logit_threshold = special.logit(threshold)
    student = Student(embeddings)
    screening_budget = min(len(candidates), int(np.ceil(_SCREENING_BUDGET_FRACTION * budget)))
    log_odds, origins = score_with_distillation(
        candidates.select("head", "tail").to_numpy(),
        create_teacher(scorer, SIMULTANEOUS, texts),
        lambda _, pair_log_odds: pair_log_odds[:, 0] - logit_threshold,
        student,
        screening_budget,
    )
    pairs = candidates.with_columns(score=special.expit(log_odds[:, 0]), origin=origins)
    is_related = (origins != UNDECIDED) & (log_odds[:, 0] >= logit_threshold)
    has_direction = pairs["direction"].to_numpy() != 0

    directed_candidates = pairs.filter(is_related | has_direction).sort(pl.col("direction") == 0, maintain_order=True)
    directed_threshold = logit_threshold + DIRECTED_THRESHOLD_OFFSET
    directed_budget = (budget - screening_budget) // 2

    def score_directed(relation: str) -> pl.DataFrame:
        teacher = create_teacher(scorer, relation, texts)
        return _select_directed_edges(
            relation, directed_candidates, teacher, directed_threshold, student, directed_budget
        )

    before_edges = score_directed(BEFORE)
    # A cause cannot follow its effect.
    causes_edges = score_directed(CAUSES).join(
        before_edges, left_on=["head", "tail"], right_on=["tail", "head"], how="anti"
    )
    directed_pairs = pl.concat([before_edges, causes_edges]).select(
        head=pl.min_horizontal("head", "tail"), tail=pl.max_horizontal("head", "tail")
    )
    simultaneous_edges = (
        pairs.filter(is_related)
        .join(directed_pairs, on=["head", "tail"], how="anti")
        .with_columns(relation=pl.lit(SIMULTANEOUS), support="together")
        .select(EDGE_SCHEMA.names())
    )
    edge_tables = [edges.cast(EDGE_SCHEMA) for edges in (before_edges, causes_edges, simultaneous_edges)]
    return pl.concat(edge_tables).sort("relation", "head", "tail")


def _select_directed_edges(
    relation: str,
    candidates: pl.DataFrame,
    teacher: Teacher,
    logit_threshold: float,
    student: Student,
    statement_budget: int,
) -> pl.DataFrame:
    """Return the edges that reach `logit_threshold`, outscore their reverse, and are not contradicted by sessions."""
    pairs = candidates.select("head", "tail").to_numpy()
    # These arrays have the shape (pairs, 2): from head to tail, and from tail to head.
    session_counts = candidates.select("forward", "backward").to_numpy()
    is_observed = candidates["direction"].to_numpy()[:, None] == [1, -1]
    required_gaps = np.where(is_observed, _MARGIN_WITH_OBSERVED_ORDER, MARGIN)
    if relation == CAUSES:
        required_gaps[:] = MARGIN  # Temporal order does not imply causation.
    # A veto needs less evidence than an edge: one pair's sign test, without a multiple testing correction.
    count_std = np.sqrt(session_counts.sum(axis=1, keepdims=True))
    required_gaps[session_counts[:, ::-1] - session_counts > _VETO_Z_SCORE * count_std] = np.inf

    def compute_direction_margins(rows: np.ndarray, log_odds: np.ndarray) -> np.ndarray:
        return np.minimum(log_odds - logit_threshold, log_odds - log_odds[:, ::-1] - required_gaps[rows])

    def compute_pair_margins(rows: np.ndarray, log_odds: np.ndarray) -> np.ndarray:
        return compute_direction_margins(rows, log_odds).max(axis=1)

    pair_budget = statement_budget // (2 * len(TEMPLATES[relation]))
    log_odds, origins = score_with_distillation(pairs, teacher, compute_pair_margins, student, pair_budget)
    is_accepted = compute_direction_margins(np.arange(len(pairs)), log_odds) >= 0
    rows, directions = np.nonzero(is_accepted & (origins != UNDECIDED)[:, None])
    edges = pl.DataFrame(
        {
            "head": pairs[rows, directions],
            "tail": pairs[rows, 1 - directions],
            "score": special.expit(log_odds[rows, directions]),
            "origin": origins[rows],
            "support": session_counts[rows, directions],
        }
    )
    return edges.with_columns(relation=pl.lit(relation)).select(EDGE_SCHEMA.names()).cast(EDGE_SCHEMA)
