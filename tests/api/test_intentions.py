"""The queries and evaluation of `model.intentions`."""

import io

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import whynext
from whynext import InputError


@pytest.fixture
def rigrec_model(fitted, chat):
    return fitted("rigrec")


def test_top_matches_session_counts_of_has_intention_edges(rigrec_model):
    expected = rigrec_model.graph.sql(
        "SELECT name AS intention, count(*) AS sessions FROM edges JOIN nodes ON tail = key "
        "WHERE relation = 'has_intention' GROUP BY key, name ORDER BY sessions DESC, key LIMIT 7"
    )
    top = rigrec_model.intentions.top(7)
    assert top.select(expected.columns).rows() == expected.rows()
    assert (top["products"] != "").all()


def test_related_labels_each_relation_from_head_and_tail(rigrec_model):
    labels_by_relation = {
        "before": ("comes after it", "comes before it"),
        "simultaneous": ("goes with it", "goes with it"),
        "causes": ("happens because of it", "is a reason for it"),
    }
    for relation, (tail_label, head_label) in labels_by_relation.items():
        edge = rigrec_model.graph.edges.filter(relation=relation).row(0, named=True)
        head, tail = rigrec_model.graph.nodes["name"].gather([edge["head"], edge["tail"]])
        assert (head, tail_label, tail) in rigrec_model.intentions.related(head.upper(), k=99)[:, :3].rows()
        assert (tail, head_label, head) in rigrec_model.intentions.related(f"To {tail}.", k=99)[:, :3].rows()


def test_free_text_resolves_to_the_nearest_intention_or_raises(rigrec_model):
    name = rigrec_model.intentions.top(1)["intention"][0]
    assert set(rigrec_model.intentions.related(f"{name} today")["intention"]) == {name}
    with pytest.raises(InputError, match="no intention like"):
        rigrec_model.intentions.related("juggle flaming torches")
    for text in ("", " ? ", "word " * 500, None):
        with pytest.raises(InputError, match="Give an intention"):
            rigrec_model.intentions.products(text)


def test_products_and_concepts_are_ranked_for_unseen_text(rigrec_model):
    assert rigrec_model.intentions.products("use my espresso tamper", k=1)["name"].to_list() == ["Espresso tamper"]
    assert {"espresso", "tamper"} & set(rigrec_model.intentions.concepts("use my espresso tamper", k=3)["concept"])
    assert "espresso" in " ".join(rigrec_model.intentions.served("P049")["intention"])


def test_evaluate_uses_only_generated_edges(rigrec_model):
    table = rigrec_model.intentions.evaluate()
    assert table["task"].to_list() == ["session"] * 2 + ["concepts"] * 2 + ["products"] * 2
    assert table["edges"][0] == len(rigrec_model.graph.edges.filter(relation="has_intention", origin="generated"))
    assert table["candidates"].gather([0, 4]).to_list() == [30, 11]
    assert (table["mrr"] > 0.4).all()
    assert (table["hit@1"] <= table["mrr"]).all()


@pytest.mark.parametrize(
    ("command", "call_api"),
    [
        ("top m -k 3", lambda intentions: intentions.top(3)),
        ("served m P049", lambda intentions: intentions.served("P049")),
        ("session m --item P049 --item P050", lambda intentions: intentions.session(items=["P049", "P050"])),
        ("session m --for S0003", lambda intentions: intentions.session("S0003")),
        ("concepts m espresso", lambda intentions: intentions.concepts("espresso")),
        ("products m espresso", lambda intentions: intentions.products("espresso")),
    ],
)
def test_cli_output_matches_the_python_api(run, rigrec_model, command, call_api):
    rigrec_model.save("m")
    output = run("intentions", *command.split()).out
    assert_frame_equal(pl.read_csv(io.StringIO(output)), call_api(rigrec_model.intentions), check_dtypes=False)


def test_model_without_intention_graph_raises_with_the_reason(run, fitted):
    fitted("bpr").save("trade")
    assert "fit sessions" in run("intentions", "top", "trade", status=2).err
    untitled_model = whynext.fit_sessions(pl.DataFrame({"session": [1, 1], "item": ["a", "b"]}))
    with pytest.raises(InputError, match="No item has a title"):
        untitled_model.intentions.top()


def test_stats_include_edge_totals_and_diversity(rigrec_model):
    stats = rigrec_model.graph.stats()
    totals = dict(stats.filter(kind="total").select("name", "count").rows())
    assert totals["edges"] == stats.filter(kind="edges")["count"].sum()
    assert (
        totals["intention-intention edges"]
        == rigrec_model.graph.edges["relation"].is_in(["before", "simultaneous", "causes"]).sum()
    )
    diversity = stats.filter(kind="diversity")["share"]
    assert len(diversity) == 5
    assert 0 < diversity[0] < diversity[-1] <= 1
