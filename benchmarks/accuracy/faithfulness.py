"""Measures the faithfulness of reasons by a leave-one-out test.

A case passes if removing the item or customer that the reason cites lowers the target's score more than removing
a random other one.
"""

import numpy as np
from datasets import build_parser, load_task

import whynext
from whynext.data.vocabulary import Vocabulary
from whynext.utils.progress import suppress_logging

CASE_COUNT = 200
K = 10
MIN_HISTORY_SIZE = 3
NAME_PREFIX_LENGTH = 40


def get_history_ids(model: whynext.Recommender, query_row: int) -> list[str]:
    """Return the IDs of the items or customers of the fitted query at `query_row`."""
    extractor = model.engine.create_extractor(np.array([query_row]))
    if model.query_type == "session":
        _, item_rows = extractor.sessions.to_events()
    else:
        item_rows = extractor.user_items.indices
    return model.graph.vocabularies[model.target_type].ids.gather(item_rows).to_list()


def find_first_cited_id(reason: str, history_ids: list[str], targets: Vocabulary) -> str | None:
    """Return the ID whose name occurs first in `reason`, or None. Among names at one offset, the longest wins."""
    names = targets.names.gather(targets.find(history_ids))
    citations = []
    for history_id, name in zip(history_ids, names, strict=True):
        offset = reason.find(name[:NAME_PREFIX_LENGTH])
        if offset >= 0:
            citations.append((offset, -len(name), history_id))
    if not citations:
        return None
    _, _, cited_id = min(citations)
    return cited_id


def measure_faithfulness(model: whynext.Recommender, rng: np.random.Generator) -> float:
    """Return the fraction of `CASE_COUNT` random cases that pass.

    Each case submits a fitted query's history as a new query, so that one ID can be removed from it.
    """
    history_keyword = "customers" if model.query_type == "supplier" else "items"
    query_count = len(model.graph.vocabularies[model.query_type])
    targets = model.graph.vocabularies[model.target_type]

    def score_without(history_ids: list[str], removed_id: str, target_id: str) -> float:
        remaining_ids = [history_id for history_id in history_ids if history_id != removed_id]
        extractor = model.engine.resolve_query(None, **{history_keyword: remaining_ids}).extractor
        features = extractor.extract_features(targets.find([target_id])[None])
        return model.engine.ranker.reranker.score(features)[0, 0]

    outcomes = []
    while len(outcomes) < CASE_COUNT:
        history_ids = get_history_ids(model, rng.integers(query_count))
        if len(set(history_ids)) < MIN_HISTORY_SIZE:
            continue
        recommendations = model.recommend(k=K, **{history_keyword: history_ids})
        recommendation = recommendations.row(int(rng.integers(K)), named=True)
        cited_id = find_first_cited_id(recommendation["reason"], history_ids, targets)
        if cited_id is None:
            continue
        control_id = rng.choice(sorted(set(history_ids) - {cited_id}))
        score_without_cited = score_without(history_ids, cited_id, recommendation["target"])
        score_without_control = score_without(history_ids, control_id, recommendation["target"])
        outcomes.append(score_without_cited < score_without_control)
    return float(np.mean(outcomes))


def main() -> None:
    options = build_parser(__doc__, ["beauty", "iowa", "ml-100k"]).parse_args()
    for name in options.names:
        with suppress_logging():
            model = load_task(options.data, name).fit()
            pass_rate = measure_faithfulness(model, np.random.default_rng(0))
        print(name, f"{pass_rate:.1%} of {CASE_COUNT}", flush=True)


if __name__ == "__main__":
    main()
