"""Measures the default scorer's AUC on the test split of CSKB Population, before and after tuning on its dev split.

FILE is the evaluation set of Fang et al. (2021), whose labels are crowd workers' votes.
"""

import argparse
import tempfile

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score

import whynext
from whynext.intentions.templates import build_statements
from whynext.io.readers.labels import read_labels
from whynext.llm.cache import CallCache
from whynext.llm.factory import create_plausibility_model
from whynext.llm.scorers.base import compute_mean_scores
from whynext.settings import TuningSettings

# Both map CSKB's relation names to whynext's. The auxiliary relations are near-synonyms, used only for tuning.
EVALUATED_RELATIONS = {"isBefore": "before", "isAfter": "after", "Causes": "causes"}
AUXILIARY_RELATIONS = {"xEffect": "causes", "oEffect": "causes", "general Effect": "causes", "xNeed": "after"}
SUBJECT_PREFIX = "PersonX "
EPOCH_COUNT = 2


def convert_event_to_intention(event: pl.Expr) -> pl.Expr:
    """Rewrite a CSKB `event` as a verb phrase, which the statement templates require."""
    verb_phrase = (
        pl.when(event.str.starts_with(SUBJECT_PREFIX))
        .then(event.str.slice(len(SUBJECT_PREFIX)))
        .otherwise("find that " + event)
    )
    return verb_phrase.str.replace_all("PersonX", "them").str.replace_all("Person[YZ]|PeopleX", "someone")


def select_labeled_pairs(rows: pl.DataFrame, relation_names: dict[str, str]) -> pl.DataFrame:
    """Return the `rows` whose relation is a key of `relation_names`, in whynext's label format."""
    return rows.filter(pl.col("relation").is_in(list(relation_names))).select(
        convert_event_to_intention(pl.col("head")).alias("head"),
        pl.col("relation").replace(relation_names),
        convert_event_to_intention(pl.col("tail")).alias("tail"),
        "label",
    )


def report_auc(title: str, scorer_name: str, test_pairs: pl.DataFrame) -> None:
    """Print the AUC of each evaluated relation, and their mean."""
    scorer = create_plausibility_model(scorer_name, None, CallCache(), "cpu")
    aucs = {}
    for cskb_relation, relation in EVALUATED_RELATIONS.items():
        pairs = read_labels(test_pairs.filter(relation=relation)).frame
        paraphrase_groups = [build_statements(*row) for row in pairs.select("relation", "head", "tail").rows()]
        scores = compute_mean_scores(scorer.score, paraphrase_groups)
        aucs[f"{cskb_relation} ({len(pairs):,})"] = roc_auc_score(pairs["accepted"], scores)
    aucs["mean"] = np.mean(list(aucs.values()))
    print(f"{title:<9}" + "  ".join(f"{name} {auc:.3f}" for name, auc in aucs.items()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--scorer", default=TuningSettings().scorer)
    options = parser.parse_args()
    dataset = pl.read_csv(options.file)
    test_pairs = select_labeled_pairs(dataset.filter(split="tst"), EVALUATED_RELATIONS)
    report_auc("untuned", options.scorer, test_pairs)

    train_pairs = select_labeled_pairs(dataset.filter(split="dev"), EVALUATED_RELATIONS | AUXILIARY_RELATIONS)
    tuned_scorer = whynext.tune_scorer(train_pairs, test=test_pairs, scorer=options.scorer, epochs=EPOCH_COUNT)
    with tempfile.TemporaryDirectory() as scorer_directory:
        tuned_scorer.save(scorer_directory)
        report_auc("tuned", scorer_directory, test_pairs)
    print(tuned_scorer.accuracy.write_csv(), tuned_scorer.thresholds.write_csv(), sep="\n")


if __name__ == "__main__":
    main()
