"""Every saved model here must load, reproduce its scores and accept an update. Never rewrite a released format's.

Run this file as a script to save the models of a new format.
"""

import shutil
from pathlib import Path

import polars as pl
import pytest
from fakes import use_fakes
from polars.testing import assert_frame_equal

import whynext
from whynext.data.samples import generate_invoices, generate_shop
from whynext.persistence.version_files import FORMAT

FIXTURE_DIRECTORY = Path(__file__).parent
TINY_MODEL_OPTIONS = {"training": {"width": 8, "max_epochs": 2}, "ranker_training": {"width": 4}}
NEW_ROWS = {
    "sessions": pl.DataFrame({"session": "new", "item": ["P001", "P002"]}),
    "prospects": generate_invoices()[-1:].with_columns(supplier=pl.lit("new")),
    "graph": pl.DataFrame({"user": ["new"], "item": ["f1"]}),
}
FORMAT_NUMBERS = sorted(path.name for path in FIXTURE_DIRECTORY.glob("[0-9]*"))


def copy_fixture(name, tmp_path):
    return shutil.copytree(FIXTURE_DIRECTORY / name, tmp_path / "model")


def generate_events_with_users():
    events, catalog = generate_shop(30)
    return events.with_columns(user="user " + pl.col("session")), catalog


@pytest.mark.parametrize(
    "fixture", sorted(FIXTURE_DIRECTORY.glob("[0-9]*/*/")), ids=lambda path: f"{path.parent.name} {path.name}"
)
def test_saved_model_gives_its_recorded_scores_and_updates(fixture, chat, tmp_path):
    model = whynext.load(shutil.copytree(fixture, tmp_path / "model"))
    expected = pl.read_csv(fixture.with_suffix(".csv"))
    all_lists = model.recommend_all(100, reasons=False)
    # Another processor may order equal scores differently, so each rank and each target is checked by its score.
    for key in ("rank", "target"):
        actual = expected.select("query", key).join(all_lists, on=["query", key], maintain_order="left")
        assert_frame_equal(actual.select("score"), expected.select("score"), abs_tol=1e-3)
    model.update(NEW_ROWS[model.artifact.manifest["job"]]).save(tmp_path / "model")
    assert len(whynext.load(tmp_path / "model").recommend("new", 3)) == 3


def test_current_format_has_a_fixture_for_each_job():
    assert {path.name.partition("-")[0] for path in FIXTURE_DIRECTORY.glob(f"{FORMAT}/*/")} == set(NEW_ROWS)


@pytest.mark.parametrize("format_number", FORMAT_NUMBERS)
def test_new_fit_keeps_saved_prospects_decisions(format_number, tmp_path):
    directory = copy_fixture(f"{format_number}/prospects-with-decisions", tmp_path)
    graph = whynext.fit_prospects(generate_invoices()[:40], model="none", earlier=directory).graph
    assert not {"Willow Couriers", "Iris Packaging", "labels"} & set(graph.nodes["id"])
    assert graph.aliases["alias"].to_list() == ["Iris Packaging"]


@pytest.mark.parametrize("format_number", FORMAT_NUMBERS)
def test_new_fit_keeps_saved_sessions_decisions(format_number, chat, tmp_path):
    directory = copy_fixture(f"{format_number}/sessions-with-decisions", tmp_path)
    rejected_edges = whynext.load(directory).artifact.decisions.rejected_edges
    assert len(rejected_edges) > 5
    graph = whynext.fit_sessions(*generate_events_with_users(), llm_sessions=8, model="none", earlier=directory).graph
    assert "S0002" not in graph.nodes["id"]
    query = (
        "SELECT relation, h.id, t.id AS tail_id FROM edges JOIN nodes h ON head = h.key JOIN nodes t ON tail = t.key"
    )
    assert not set(graph.sql(query).rows()) & set(rejected_edges)


@pytest.mark.parametrize(
    ("job", "table", "column"),
    [("sessions", "events", "item"), ("prospects", "lines", "buyer"), ("graph", "lines", "item")],
)
def test_format_1_rows_are_verified_against_the_graph(job, table, column, chat, tmp_path):
    directory = copy_fixture(f"1/{job}", tmp_path)
    file = directory / "whynext-versions" / "1" / "rows" / f"{table}.parquet"
    rows = pl.read_parquet(file.read_bytes())
    rows[0, column] = "corrupt"
    rows.write_parquet(file)
    with pytest.raises(whynext.InputError, match="training rows do not match the graph"):
        whynext.load(directory).update(NEW_ROWS[job])


def fit_fixture_models():
    interactions = pl.DataFrame([(f"u{n % 9}", f"f{n * n % 17}") for n in range(40)], ["user", "item"], orient="row")
    triples = pl.DataFrame(
        [(f"f{n}", "genre", f"g{n % 3}") for n in range(17)], ["head", "relation", "tail"], orient="row"
    )
    sessions_model = whynext.fit_sessions(*generate_events_with_users(), llm_sessions=8, **TINY_MODEL_OPTIONS)
    sheet = sessions_model.intentions.draw_audit(edges=2, controls=0).with_columns(answer=pl.lit("no"))
    prospects_model = whynext.fit_prospects(
        generate_invoices()[:40],
        attributes=["region"],
        words=pl.DataFrame({"word": ["labels"], "keep": ["no"]}),
        merge=pl.DataFrame({"id": ["Iris Packaging"], "same_as": ["Alder Packaging"]}),
        **TINY_MODEL_OPTIONS,
    )
    return {
        "sessions-with-decisions": sessions_model.intentions.without_rejected(sheet).forget(user="user S0002"),
        "prospects-with-decisions": prospects_model.forget(firm="Willow Couriers"),
        "graph": whynext.fit_graph(interactions, triples, **TINY_MODEL_OPTIONS),
    }


if __name__ == "__main__":
    use_fakes(pytest.MonkeyPatch())
    for name, model in fit_fixture_models().items():
        directory = FIXTURE_DIRECTORY / str(FORMAT) / name
        model.save(directory)
        (directory / "whynext.lock").unlink(missing_ok=True)
        lists = model.recommend_all(3).head(30)
        lists.select("query", "rank", "target", "score").write_csv(directory.with_suffix(".csv"))
