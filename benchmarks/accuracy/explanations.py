"""Count the rows that violate each invariant of explanations, over all top-k lists of saved models.

The checks are the test suite's, and use the model's training rows. The exit status is 1 if any row violates one.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

import polars as pl

import whynext
from whynext.io.sessionization import sessionize_events
from whynext.utils.progress import suppress_logging

sys.path.append(str(Path(__file__).parents[2] / "tests"))

from explanation_checks.base import FALLBACKS, GENERAL_CLAUSES, INVARIANTS, get_names, list_edges
from explanation_checks.network import GraphChecker, ProspectChecker
from explanation_checks.sessions import SessionChecker


def build_checker(model: whynext.Recommender):
    tables = model.artifact.load_training_tables()
    names = get_names(model)
    if model.query_type == "supplier":
        return ProspectChecker(tables["lines"], names, list_edges(model))
    if model.query_type == "user":
        links = tables.get("links", pl.DataFrame(schema=["item", "entity"]))
        return GraphChecker(tables["lines"], tables["triples"], links, names)
    events, _ = sessionize_events(tables["events"])
    return SessionChecker(events, tables.get("catalogue"), names, list_edges(model))


def count_violations(directory: str, k: int, picture_interval: int) -> int:
    """Print the counts for one model, and return the total number of violations."""
    model = whynext.load(directory)
    checker = build_checker(model)
    violation_counts = Counter()
    clause_counts = Counter()
    examples = {}
    row_count = general_count = fallback_count = 0
    for table in model.recommend_all_in_parts(k):
        for row in table.iter_rows(named=True):
            violations, clause_types = checker.check(row, picture=row_count % picture_interval == 0)
            violation_counts.update(violations)
            clause_counts.update(clause_types)
            examples |= dict.fromkeys(violations, f"{row['query']}, {row['target']}: {row['reason']}")
            row_count += 1
            general_count += GENERAL_CLAUSES.issuperset(clause_types)
            fallback_count += clause_types[0] in FALLBACKS
    print(f"{directory}: {row_count:,} rows")
    for name, description in INVARIANTS.items():
        print(f"{violation_counts[name]:>9,}  {description}")
        if name in examples:
            print(f"{'':11}for example {examples[name]}")
    print(f"{general_count / row_count:>9.2%}  of rows are generic: no clause ties the target to the query")
    print(f"{fallback_count / row_count:>9.2%}  of rows cite no evidence at all")
    print("Clauses:", ", ".join(f"{name} {count:,}" for name, count in clause_counts.most_common()), flush=True)
    return violation_counts.total()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", help="saved models")
    parser.add_argument("-k", type=int, default=20)
    parser.add_argument("--picture-interval", type=int, default=1, help="draw and check every nth row's picture")
    options = parser.parse_args()
    with suppress_logging():
        totals = [count_violations(directory, options.k, options.picture_interval) for directory in options.directories]
    sys.exit(1 if any(totals) else 0)
