import shutil

import numpy as np
import polars as pl
import pytest
from fakes import save_tiny_t5
from transformers import T5EncoderModel, T5ForConditionalGeneration

import whynext
from whynext.intentions.templates import build_statements
from whynext.io.readers.labels import read_labels
from whynext.llm.cache import CallCache
from whynext.llm.factory import create_plausibility_model

# A pair is accepted if and only if its head contains "good".
SYNTHETIC_LABELS = pl.DataFrame(
    [(f"do a {word} thing {n}", "before", f"rest {n}", word == "good") for n in range(200) for word in ("good", "bad")],
    schema=["head", "relation", "tail", "label"],
    orient="row",
)


@pytest.mark.parametrize("model_class", [T5ForConditionalGeneration, T5EncoderModel])
def test_tuning_learns_a_synthetic_rule_and_the_saved_scorer_applies_it(run, tmp_path, model_class):
    save_tiny_t5(tmp_path / "base", model_class)
    SYNTHETIC_LABELS.write_csv("labels.csv")
    output = run("scorer", "tune", "labels.csv", "--scorer", "base", "--epochs", "12", "--out", "tuned").out
    accuracy, thresholds = (pl.read_csv(csv_text.encode()) for csv_text in output.split("\n\n"))
    assert accuracy.filter(relation="all", scorer="tuned")["f1"].item() == 1
    assert thresholds["edges"].is_sorted(descending=True)
    assert thresholds.filter("chosen")["acceptance"].item() == 1

    scorer = create_plausibility_model("tuned", None, CallCache(), "cpu")
    positive_scores = scorer.score(build_statements("before", "do a good thing 7", "rest 7"))
    negative_scores = scorer.score(build_statements("before", "do a bad thing 7", "rest 7"))
    assert positive_scores.mean() >= scorer.threshold > negative_scores.mean()
    use_statements = ['"good thing" is used to rest.']
    base_scorer = create_plausibility_model("base", None, CallCache(), "cpu")
    assert scorer.accepts_uses(use_statements) == base_scorer.accepts_uses(use_statements)

    assert "already tuned" in run("scorer", "tune", "labels.csv", "--scorer", "tuned", "--out", "more", status=2).err
    assert "not a whynext scorer" in run("scorer", "tune", "labels.csv", "--out", "base", status=2).err
    (tmp_path / "base").rename("original")
    shutil.copytree("original", "base", copy_function=shutil.copyfile)
    assert create_plausibility_model("tuned", None, CallCache(), "cpu").identity == scorer.identity
    (tmp_path / "base" / "added_tokens.json").write_text("{}")
    with pytest.raises(whynext.InputError, match="was tuned on"):
        create_plausibility_model("tuned", None, CallCache(), "cpu")


def test_label_and_relation_variants_are_normalized():
    rows = [("a", "Is After", "b", "Somewhat plausible"), ("a", "BECAUSE", "b", "N/A"), ("a", "causes", "b", " Yes ")]
    table = pl.DataFrame(rows, schema=["Head", "Relation", "Tail", "Label"], orient="row")
    expected = [("before", "b", "a", True), ("causes", "b", "a", False), ("causes", "a", "b", True)]
    assert read_labels(table).frame.rows() == expected
    assert read_labels(table.with_columns(Label=np.array([1.0, 0, 1]))).frame.rows() == expected


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (None, "Give a file"),
        (SYNTHETIC_LABELS.with_columns(label=pl.lit("maybe")), "'maybe' is not understood"),
        (SYNTHETIC_LABELS.with_columns(label=pl.lit(-1)), "'-1' is not understood"),
        (SYNTHETIC_LABELS.with_columns(relation=pl.lit("cause")), "before, after"),
        (SYNTHETIC_LABELS.filter("label"), "Only 0 of the pairs are rejected"),
        (SYNTHETIC_LABELS.with_columns(head=pl.lit("a"), tail=pl.lit("b")), "too few different pairs"),
    ],
)
def test_invalid_labels_raise_input_error_with_the_reason(labels, message):
    with pytest.raises(whynext.InputError, match=message):
        whynext.tune_scorer(labels)
