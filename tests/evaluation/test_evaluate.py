"""Evaluation against baselines and ablations, hyperparameter tuning, and the features of the reranker."""

import polars as pl
import pytest

import whynext
from whynext.data.samples import generate_invoices, generate_shop
from whynext.settings import ProspectSettings

FAST_OPTIONS = {"training": {"max_epochs": 2}, "ranker_training": {"max_epochs": 2}}


def test_sessions_evaluation_includes_all_baselines_and_ablations(chat, tmp_path):
    model = whynext.fit_sessions(*generate_shop(300), llm_sessions=20, **FAST_OPTIONS)
    chat.requests = []
    metrics = model.evaluate(report=tmp_path / "report.html").filter(k=10)
    methods = metrics["method"].str.replace(r" \(.*", "").to_list()
    assert methods[:5] == ["whynext", "popularity", "best simple signal", "model alone", "without its graph"]
    assert methods[5:] == ["without intentions", "shuffled intentions", "without concepts", "without relations"]
    assert metrics["recall"][0] > metrics["recall"][1] + metrics["recall_margin"][1]
    assert metrics["ndcg"].n_unique() > 6
    assert chat.requests == []
    assert "whynext against popularity: a clear gain" in (tmp_path / "report.html").read_text()


def test_saved_kg_model_is_evaluated_on_a_new_holdout(tmp_path):
    whynext.fit_prospects(generate_invoices(), **FAST_OPTIONS).save(tmp_path / "m")
    metrics = whynext.load(tmp_path / "m").evaluate().filter(k=20)
    assert metrics["method"].to_list()[3:] == ["model alone", "without its graph"]
    assert 0.5 < metrics["recall"][0] <= 1
    assert metrics["coverage"][1] < metrics["coverage"][0]


def test_temporal_holdout_is_reported_only_for_dated_invoices(fitted):
    assert any("latest new customers" in note for note in fitted("prospects").notes)
    undated = whynext.fit_prospects(generate_invoices().drop("date"), model="none", **FAST_OPTIONS)
    assert not any("latest" in note for note in undated.notes)


def test_tune_writes_a_config_that_reproduces_the_best_trial(run, films):
    whynext.fit_graph(*films, model="bpr", ranker=False, **FAST_OPTIONS).save("m")
    trials = pl.read_csv(run("tune", "m", "--minutes", "0.03", "--out", "best.toml").out.encode())
    assert len(trials) > 2
    refit_metrics = whynext.fit_graph(*films, config="best.toml").evaluate(quick=True).filter(k=100)
    assert refit_metrics["ndcg"][0] == pytest.approx(trials["ndcg@100"].max())


def test_tuned_config_keeps_the_other_settings(tmp_path):
    invoices = generate_invoices().rename({"buyer": "손님"})
    options = {"model": "none", "attributes": ["region"]}
    whynext.fit_prospects(invoices, columns={"buyer": "손님"}, **options).tune(0.001, out=tmp_path / "best.toml")
    settings = ProspectSettings.resolve(tmp_path / "best.toml", {})
    assert (settings.model, settings.attributes, settings.columns) == ("none", ("region",), {"buyer": "손님"})


def test_contributions_are_centered_with_the_prior_reranker():
    invoices = pl.DataFrame({"supplier": list("ABCCD"), "buyer": list("wxyzw")})
    events = pl.DataFrame({"session": list("112233"), "item": list("abbcad")})
    for model in (whynext.fit_prospects(invoices), whynext.fit_sessions(events, model="none")):
        assert any("ordered by a fixed blend" in note for note in model.notes)
        contributions = model.recommend_all(10)["parts"].explode().struct.unnest()
        assert contributions.group_by("signal").mean()["value"].abs().max() < 1e-3


def test_previous_sessions_of_a_user_determine_rank_and_reason():
    rows = [
        (user, f"{user}-{day}", f"2025-01-{day:02}", item)
        for user in range(60)
        for day in range(1, 6)
        for item in (f"any {(user * 7 + day * 13) % 40}", f"usual {user}")
    ]
    events = pl.DataFrame(rows, schema=["user", "session", "date", "item"], orient="row")
    top_row = whynext.fit_sessions(events.head(-1), model="none").recommend("59-5", k=1).row(0, named=True)
    assert top_row["target"] == "usual 59"
    assert "by this shopper on 4 earlier visits" in top_row["reason"]


def test_scores_are_independent_of_item_id_text():
    events = generate_shop(300)[0]
    renamed = events.with_columns(item="same words " + pl.col("item"))
    scores = [
        whynext.fit_sessions(variant, model="none", **FAST_OPTIONS).recommend_all(3)["score"]
        for variant in (events, renamed)
    ]
    assert scores[0].equals(scores[1])
