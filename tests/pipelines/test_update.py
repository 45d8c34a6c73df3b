"""`update` adds rows to a model, and `forget` removes rows permanently."""

import sqlite3

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from model_files import read_all_text

import whynext
from whynext import InputError
from whynext.data.samples import generate_invoices, generate_shop
from whynext.llm.cache import CallCache
from whynext.pipelines.fit_reader import append_without_duplicates
from whynext.utils.progress import FitLog

FAST_OPTIONS = {"training": {"max_epochs": 2}, "ranker_training": {"max_epochs": 1}}
file_rows = st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from(["x", "y", None])), min_size=1, max_size=8)


@given(st.lists(file_rows, min_size=1, max_size=3))
def test_append_keeps_each_row_at_its_maximum_count_per_file(files):
    files = [[*file, ("a", "x")] for file in files]
    source_rows = [(*row, source) for source, file in enumerate(files) for row in file]
    combined = append_without_duplicates(
        None, pl.DataFrame(source_rows, schema=["one", "two", "source"], orient="row"), FitLog(silent=True)
    ).rows()
    assert all(combined.count(row) == max(file.count(row) for file in files) for file in files for row in file)


@pytest.mark.parametrize("name", ["prospects", "prospects none", "kgat", "bpr"])
def test_update_adds_suppliers_and_buyers_and_deduplicates_overlap(fitted, name, tmp_path):
    invoices = generate_invoices()
    couriers = invoices.filter(supplier="Alder Motor Parts")
    new_invoices = pl.concat(
        [
            couriers.head(4).with_columns(supplier=pl.lit("Fresh Tyres")),
            *[couriers[:1].with_columns(buyer=pl.lit("Zed Vans"))] * 2,
        ]
    )
    fitted(name).save(tmp_path / "m")
    model = whynext.load(tmp_path / "m").update([pl.concat([invoices.tail(50), new_invoices]), new_invoices])
    assert model.graph.edges.filter(relation="sells_to")["support"].sum() == len(invoices) + 6
    assert model.recommend("Fresh Tyres", 4)["name"].str.contains("Couriers|Vans").all()
    assert "Zed Vans" in model.recommend("Birch Motor Parts", 40)["target"]
    before, after = (set(version.recommend("Alder Glass")["target"]) for version in (fitted(name), model))
    assert len(before & after) >= 6
    assert model.update(new_invoices) is model


def test_update_adds_users_and_triples_to_a_graph_model(fitted):
    interactions = pl.DataFrame({"user": ["new"] * 4 + ["u0"], "item": ["f0", "f4", "f8", "f12", "f99"]})
    triples = pl.DataFrame({"head": ["e99"], "relation": ["remake_of"], "tail": ["e0"]})
    model = fitted("graph").update(
        interactions, triples=triples, links=pl.DataFrame({"item": ["f99"], "entity": ["e99"]})
    )
    assert all(int(film[1:]) % 4 == 0 for film in model.recommend("new", 3, exclude=["f99"])["target"])
    assert "remake_of" in model.graph.edges["relation"]
    with pytest.raises(InputError, match="takes no 'companies'"):
        model.update(interactions, companies=interactions)


def test_update_annotates_only_uncovered_sessions_and_retrieves_unsold_item_by_text(chat):
    events, catalog = generate_shop(400)
    model = whynext.fit_sessions(events, catalog, llm_sessions=100, **FAST_OPTIONS)
    covered = model.graph.sql("SELECT DISTINCT id FROM edges JOIN nodes ON head = key WHERE relation = 'has_intention'")
    repeated_events = events.filter(pl.col("session").is_in(covered["id"].sort().head(30).implode()))
    repeated_events = repeated_events.with_columns(session="again " + pl.col("session"))
    new_items = pl.DataFrame(
        [
            ("N1", "Trout fishing rod", "Angling"),
            ("N2", "Trout fishing reel", "Angling"),
            ("N3", "Steel espresso tamper", "Coffee"),
        ],
        schema=catalog.columns,
        orient="row",
    )
    chat.requests = []
    updated = model.update(
        pl.concat([repeated_events, pl.DataFrame({"session": "angler", "item": ["N1", "N2"]})]), items=new_items
    )
    assert len(chat.requests) == 1
    assert "fishing" in updated.intentions.session("angler")["intention"][0]
    assert "N3" in updated.recommend(items=["P049", "P051"], k=20)["target"]
    relation_count_query = "SELECT count(*) FROM edges WHERE relation IN ('before', 'causes', 'simultaneous')"
    assert updated.graph.sql(relation_count_query).item() >= model.graph.sql(relation_count_query).item() > 0
    assert len(updated.evaluate(pl.DataFrame({"query": ["angler"], "target": ["N3"]}), quick=True))


def test_item_graph_setting_persists_across_update_and_forget(chat):
    events, catalog = generate_shop(60)
    model = whynext.fit_sessions(events[20:], catalog, llm_sessions=0, item_graph="titles", **FAST_OPTIONS)
    changed = model.update(events[:20]).forget(session=events["session"][-1])
    assert list(changed.artifact.manifest["item_graph"]) == ["titles"]


def test_saved_settings_are_independent_of_gpu_and_working_directory(chat, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model_directory = tmp_path / "own"
    model_directory.mkdir()
    settings = whynext.fit_sessions(
        *generate_shop(60), llm="own", scorer="own", llm_sessions=5, **FAST_OPTIONS
    ).settings
    assert settings.llm == settings.scorer == str(model_directory.resolve())
    saved = [settings.with_changes({"device": name}).model_dump(mode="json")["device"] for name in ("cuda:3", "cpu")]
    assert saved == ["auto", "cpu"]


def test_update_rejoins_a_session_split_across_exports():
    times = [f"2025-01-01 09:{minute:02}" for minute in (0, 10, 20)]
    events = pl.DataFrame({"user": "ann", "time": times, "item": ["a", "b", "c"]})
    model = whynext.fit_sessions(events[:2], **FAST_OPTIONS).update(events[1:])
    assert model.graph.vocabularies["session"].ids.to_list() == ["ann@2025-01-01T09:00:00"]
    assert model.graph.edges.filter(relation="in_session")["support"].to_list() == [1, 1, 1]


def test_edge_origin_is_the_strongest_event_type():
    item_events = [("a", "view"), ("a", "add_to_cart"), ("a", "purchase"), ("b", "view"), ("c", "cart")]
    model = whynext.fit_sessions(
        pl.DataFrame(item_events, ["item", "event"], orient="row").with_columns(session=1), **FAST_OPTIONS
    )
    edges = model.graph.sql("SELECT id, origin FROM edges JOIN nodes ON head = key ORDER BY id")
    assert edges.rows() == [("a", "purchase"), ("b", "view"), ("c", "cart")]
    assert not model.engine.allows_repeats


def test_forgotten_company_is_in_no_file_even_after_update(run, tmp_path):
    invoices = generate_invoices()[:300]
    pl.concat(
        [invoices, invoices[:3].with_columns(buyer=pl.Series(["Secret Ltd", "Secret Ltd", "SECRET LIMITED"]))]
    ).write_csv("lines.csv")
    for _ in range(2):
        run("fit", "prospects", "lines.csv", "--model", "none", "--merge", "auto", "--out", "m")
    assert "secret" in read_all_text(tmp_path / "m").lower()
    assert "Only a new fit" in run("forget", "m", "--firm", "Secret Ltd").err
    assert "secret" not in read_all_text(tmp_path / "m").lower()
    assert "told to forget" in run("update", "m", "lines.csv").err
    assert "secret" not in read_all_text(tmp_path / "m").lower()
    run("forget", "m", "--firm", "Secret Ltd")
    assert "holds no firm 'Nobody'" in run("forget", "m", "--firm", "Nobody", status=2).err
    assert "forgets by --firm" in run("forget", "m", "--user", "x", status=2).err


@pytest.mark.parametrize("forget_options", [{"user": "hidden-person"}, {"session": "hidden-visit"}])
def test_forgotten_user_is_removed_from_graph_and_cache(chat, tmp_path, forget_options):
    events, catalog = generate_shop(60)
    user_events = pl.DataFrame(
        {
            "session": "hidden-visit",
            "item": ["X1", "X2", "X1"],
            "user": "hidden-person",
            "title": ["Rare zither", "Rare lute", "Rare zither"],
        }
    )
    events = pl.concat([events.with_columns(user="u" + pl.col("session")), user_events], how="diagonal")
    model = whynext.fit_sessions(events, catalog, llm_sessions="all", **FAST_OPTIONS)
    model.save(tmp_path / "m")

    def read_cached_completions():
        return b"".join(
            completion for (completion,) in sqlite3.connect(CallCache().path).execute("SELECT answer FROM calls")
        )

    assert b"zither" in read_cached_completions()
    assert "zither" in read_all_text(tmp_path / "m")
    chat.requests = []
    model.forget(**forget_options).save(tmp_path / "m")
    assert chat.requests == []
    assert b"zither" not in CallCache().path.read_bytes()
    assert not any(word in read_all_text(tmp_path / "m").lower() for word in ("hidden-", "zither"))
    assert len(whynext.load(tmp_path / "m").recommend("S0001")) == 10


def test_fit_and_update_write_dropped_rows(run, tmp_path):
    (tmp_path / "lines.csv").write_text("supplier,buyer,amount\nA,X,5\nB,Y,5\nA,Y,-5\n")
    for command in ("fit prospects lines.csv --model none --out m", "update m lines.csv"):
        run(*command.split(), "--left-out", "left.csv")
        assert pl.read_csv("left.csv").select("cause", "amount").rows() == [("return or credit note", -5)]
        (tmp_path / "left.csv").unlink()


def test_merged_companies_keep_canonical_ids_and_tombstones_match_name_variants():
    def build_invoices(*pairs):
        return pl.DataFrame(pairs, ["supplier", "buyer"], orient="row")

    model = whynext.fit_prospects(
        build_invoices(("Alder Ltd", "X"), ("Birch Mills", "Y"), ("Cedar", "Y")), merge="auto", model="none"
    )
    model = model.forget(firm="Birch Mills").update(
        build_invoices(*[("ALDER LIMITED", "Z")] * 3, ("BIRCH MILLS LTD", "Z"))
    )
    assert model.graph.vocabularies["supplier"].ids.to_list() == ["Alder Ltd", "Cedar"]


def test_update_does_not_restore_a_forgotten_derived_session():
    events = pl.DataFrame(
        {"user": list("aabbbb"), "date": ["2025-01-01"] * 4 + ["2025-01-02"] * 2, "item": list("xyxzyz")}
    )
    model = whynext.fit_sessions(events, **FAST_OPTIONS).forget(session="b@2025-01-01")
    assert model.graph.vocabularies["session"].ids.to_list() == ["a@2025-01-01", "b@2025-01-02"]
    assert model.update(events) is model


def test_update_without_user_column_does_not_restore_a_forgotten_users_sessions():
    events = pl.DataFrame({"session": list("112233"), "user": list("aabbbc"), "item": list("xyxzyz")})
    model = (
        whynext.fit_sessions(events, **FAST_OPTIONS).forget(user="b").update(events.drop("user").filter(session="2"))
    )
    assert model.graph.vocabularies["session"].ids.to_list() == ["1", "3"]


def test_forget_reports_similar_company_ids(run):
    pl.DataFrame({"supplier": ["Alder Ltd", "ALDER LIMITED", "Cedar"], "buyer": list("XYY")}).write_csv("lines.csv")
    run("fit", "prospects", "lines.csv", "--model", "none", "--out", "m")
    assert "too: 'ALDER LIMITED'" in run("forget", "m", "--firm", "Alder Ltd").err


def test_second_of_two_concurrent_writers_is_rejected(fitted, tmp_path):
    fitted("prospects none").save(tmp_path / "m")
    invoices = generate_invoices()[:1]
    first, second = (whynext.load(tmp_path / "m").update(invoices.with_columns(buyer=pl.lit(name))) for name in "AB")
    first.save(tmp_path / "m")
    with pytest.raises(InputError, match="has changed since it was loaded"):
        second.save(tmp_path / "m")
    assert "A" in whynext.load(tmp_path / "m").graph.vocabularies["buyer"].ids
