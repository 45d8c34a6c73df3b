"""No fit, update or save into a model directory undoes a user's decision."""

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from model_files import read_all_text

import whynext
from whynext import InputError
from whynext.data.samples import generate_invoices, generate_shop
from whynext.persistence.decisions import Choice, Decisions, Edge
from whynext.persistence.tombstones import Tombstones

FAST_OPTIONS = {"training": {"max_epochs": 1}, "ranker_training": {"max_epochs": 1}}
EDGE_QUERY = (
    "SELECT relation, h.id, t.id AS tail_id FROM edges JOIN nodes h ON head = h.key JOIN nodes t ON tail = t.key"
)


def build_invoices(*pairs):
    return pl.DataFrame(pairs, ["supplier", "buyer"], orient="row")


def fit_invoices(invoices, **options):
    return whynext.fit_prospects(invoices, model="none", **FAST_OPTIONS, **options)


@pytest.fixture
def invoices():
    sample = generate_invoices()[:120]
    return pl.concat([sample, sample[:3].with_columns(buyer=pl.lit("Secret Ltd"))])


@pytest.fixture
def user_log():
    """Sessions are cut from this log, so their ids contain the user id. The first one is quoted in the notes."""
    events, _ = generate_shop(40)
    users = pl.col("session").replace("S0001", "secret@example.com")
    return events.select("item", user=users, date=pl.lit("2025-01-01"))


def test_cli_fit_excludes_a_forgotten_company(run, invoices, tmp_path):
    invoices.write_csv("lines.csv")
    run("fit", "prospects", "lines.csv", "--model", "none", "--out", "m")
    run("forget", "m", "--firm", "Secret Ltd")
    messages = run("fit", "prospects", "lines.csv", "--model", "none", "--out", "m").err
    assert "Left out 3 rows" in messages
    assert "weights" not in messages
    assert "secret" not in read_all_text(tmp_path / "m").lower()


@pytest.mark.parametrize("is_directory_given", [True, False])
def test_python_fit_excludes_a_forgotten_user(user_log, is_directory_given, tmp_path):
    model = whynext.fit_sessions(user_log, **FAST_OPTIONS)
    assert "secret" in str(model.notes)
    model.forget(user="secret@example.com").save(tmp_path / "m")
    refit = whynext.fit_sessions(user_log, earlier=tmp_path / "m" if is_directory_given else None, **FAST_OPTIONS)
    refit.save(tmp_path / "m")
    refit.update(user_log[-2:].with_columns(user=pl.lit("new"))).save(tmp_path / "m")
    assert "secret" not in read_all_text(tmp_path / "m")
    assert len(whynext.load(tmp_path / "m").recommend("new@2025-01-01")) == 10


def test_graph_fit_excludes_a_forgotten_user(films, tmp_path):
    model = whynext.fit_graph(*films, model="none", **FAST_OPTIONS)
    model.forget(user="u7").save(tmp_path / "m")
    assert "u7" not in whynext.fit_graph(*films, model="none", earlier=tmp_path / "m", **FAST_OPTIONS).graph.nodes["id"]


def test_imported_intentions_of_a_forgotten_session_are_dropped(chat, tmp_path):
    events, catalog = generate_shop(30)
    whynext.fit_sessions(events, model="none", **FAST_OPTIONS).forget(session="S0001").save(tmp_path / "m")
    annotations = [{"session_id": name, "intentions": [{"text": "enjoy a desk"}]} for name in ("S0001", "S0002")]
    pl.DataFrame(annotations).write_ndjson(tmp_path / "intentions.jsonl")
    options = {"intentions": tmp_path / "intentions.jsonl", "earlier": tmp_path / "m", "drop_intentions": False}
    whynext.fit_sessions(events, catalog, model="none", **options, **FAST_OPTIONS).save(tmp_path / "m")
    assert "S0001" not in read_all_text(tmp_path / "m")


def test_rejected_edges_persist_across_fits_that_lack_their_nodes(chat, tmp_path):
    events, catalog = generate_shop(40)
    options = {"llm_sessions": 10, "model": "none", **FAST_OPTIONS}
    model = whynext.fit_sessions(events, catalog, **options)
    sheet = model.intentions.draw_audit(edges=3, controls=0).with_columns(answer=pl.lit("no"))
    audited = model.intentions.without_rejected(sheet)
    rejected = set(model.graph.sql(EDGE_QUERY).rows()) - set(audited.graph.sql(EDGE_QUERY).rows())
    assert len(rejected) > 10
    audited.save(tmp_path / "m")
    whynext.fit_sessions(events, model="none", **FAST_OPTIONS).save(tmp_path / "m")
    for previous_directory in (None, tmp_path / "m"):
        whynext.fit_sessions(events, catalog, earlier=previous_directory, **options).save(tmp_path / "m")
        edges = set(whynext.load(tmp_path / "m").graph.sql(EDGE_QUERY).rows())
        assert any(relation == "serves" for relation, _, _ in edges)
        assert not edges & rejected


def test_save_applies_reviewed_words_and_merges(invoices, tmp_path):
    words = pl.DataFrame({"word": ["labels"], "keep": ["no"]})
    merges = pl.DataFrame({"id": ["Iris Packaging"], "same_as": ["Alder Packaging"]})
    fit_invoices(invoices, words=words, merge=merges).save(tmp_path / "m")
    unreviewed = fit_invoices(invoices)
    assert {"labels", "Iris Packaging"} <= set(unreviewed.graph.nodes["id"])
    unreviewed.save(tmp_path / "m")
    assert not {"labels", "Iris Packaging"} & set(whynext.load(tmp_path / "m").graph.nodes["id"])


def test_later_review_overrides_the_stored_one(invoices, tmp_path):
    words = pl.DataFrame({"word": ["labels"], "keep": ["no"]})
    merges = pl.DataFrame({"id": ["Iris Packaging", "Fern Dairy"], "same_as": ["Alder Packaging", "Fern Linen"]})
    first = fit_invoices(invoices, words=words, merge=merges)
    first.save(tmp_path / "m")
    revised_merges = pl.DataFrame(
        {"id": ["Alder Packaging", "Fern Dairy"], "same_as": ["Iris Packaging", "Fern Linen"], "merge": ["yes", "no"]}
    )
    fit_invoices(invoices, words=words.with_columns(keep=pl.lit("yes")), merge=revised_merges).save(tmp_path / "m")
    first.save(tmp_path / "m")
    node_ids = set(whynext.load(tmp_path / "m").graph.nodes["id"])
    assert {"labels", "Iris Packaging", "Fern Dairy"} <= node_ids
    assert "Alder Packaging" not in node_ids


def test_stale_update_undoes_neither_a_fit_nor_a_forget(invoices, tmp_path):
    directory = tmp_path / "m"
    in_memory = fit_invoices(invoices)
    in_memory.save(directory)
    new_rows = invoices[:1].with_columns(buyer=pl.lit("Late Ltd"))
    stale_models = [whynext.load(directory).update(new_rows), in_memory.update(new_rows)]
    fit_invoices(invoices).save(directory)
    whynext.load(directory).forget(firm="Secret Ltd").save(directory)
    (tmp_path / "link").symlink_to(directory)
    for stale in stale_models:
        with pytest.raises(InputError, match="has changed since it was loaded"):
            stale.save(tmp_path / "link")
    assert not {"Secret Ltd", "Late Ltd"} & set(whynext.load(directory).graph.nodes["id"])


def test_forget_then_update_deletes_the_previous_version(invoices, tmp_path):
    fit_invoices(invoices).save(tmp_path / "m")
    new_rows = invoices[:1].with_columns(buyer=pl.lit("Late Ltd"))
    whynext.load(tmp_path / "m").forget(firm="Secret Ltd").update(new_rows).save(tmp_path / "m")
    assert "secret" not in read_all_text(tmp_path / "m").lower()


def test_forget_finds_an_id_that_only_the_previous_version_has(invoices, tmp_path):
    fit_invoices(invoices).save(tmp_path / "m")
    fit_invoices(invoices[:-3]).save(tmp_path / "m")
    whynext.load(tmp_path / "m").forget(firm="Secret Ltd").save(tmp_path / "m")
    assert "secret" not in read_all_text(tmp_path / "m").lower()


def test_forget_removes_events_from_before_the_sign_in():
    log = pl.DataFrame({"session": list("111223"), "user": [None, None, "a", None, "b", None], "item": list("wxyxyx")})
    graph = whynext.fit_sessions(log, model="none", **FAST_OPTIONS).forget(user="a").graph
    assert graph.vocabularies["session"].ids.to_list() == ["2", "3"]
    assert "w" not in graph.nodes["id"]


def test_forget_accepts_a_supplier_with_its_only_buyer():
    model = fit_invoices(build_invoices(("A", "X"), ("B", "Y"), ("C", "Z")))
    assert set(model.forget(firm=["A", "X"]).graph.nodes["id"]) == {"B", "C", "Y", "Z"}


@pytest.fixture(scope="module")
def small_prospects_model():
    """Only company A is in the company table, has an industry and has a region."""
    invoices = build_invoices(("A", "X"), ("B", "X"), ("B", "Y"), ("C", "Y"), ("C", "A"), ("K", "L"))
    only_for_a = pl.when(supplier="A").then
    invoices = invoices.with_columns(
        buyer_industry=only_for_a(pl.lit("25")), region=only_for_a(pl.lit("North")), item=only_for_a(pl.lit("doors"))
    )
    companies = pl.DataFrame({"company": ["A", "M"], "industry": ["10", None]})
    codes = pl.DataFrame({"code": ["25", "10"], "name": ["Metal", "Food"]})
    return whynext.fit_prospects(invoices, companies=companies, codes=codes, attributes=["region"], **FAST_OPTIONS)


@settings(max_examples=12)
@given(st.lists(st.sampled_from("ABCXYM"), min_size=1, unique=True))
def test_forget_succeeds_for_any_companies_if_a_row_remains(small_prospects_model, company_ids):
    model = small_prospects_model.forget(firm=company_ids)
    assert not set(company_ids) & set(model.graph.nodes["id"])
    assert not set(company_ids) & set(model.recommend_all()["target"])


@pytest.mark.parametrize("corrupt_file", ["whynext.json", "*/*/manifest.json", "*/*/arrays.safetensors"])
def test_decisions_persist_when_the_model_is_corrupt(invoices, corrupt_file, tmp_path):
    model = fit_invoices(invoices)
    model.forget(firm="Secret Ltd").save(tmp_path / "m")
    next((tmp_path / "m").glob(corrupt_file)).write_text("x")
    fit_invoices(invoices).save(tmp_path / "m")
    assert "secret" not in read_all_text(tmp_path / "m").lower()


@pytest.mark.parametrize("replacement", ["x", "{}", None])
def test_corrupt_decisions_are_never_silently_replaced(invoices, replacement, tmp_path):
    fit_invoices(invoices).forget(firm="Secret Ltd").save(tmp_path / "m")
    file = next(tmp_path.rglob("decisions.json"))
    file.unlink()
    if replacement is not None:
        file.write_text(replacement)
    with pytest.raises(InputError, match="a new model would undo them"):
        fit_invoices(invoices, earlier=tmp_path / "m")


ids = st.sampled_from("abcd")
decision_times = st.integers(0, 3).map(float)
decision_sets = st.builds(
    Decisions,
    tombstones=st.builds(Tombstones().add, st.sampled_from(["firm", "session"]), st.sets(ids, max_size=2)),
    rejected_edges=st.lists(st.builds(Edge, st.just("has_intention"), ids, ids), max_size=3).map(tuple),
    words=st.dictionaries(ids, st.builds(Choice[bool], value=st.booleans(), decided_at=decision_times)),
    merges=st.dictionaries(ids, st.builds(Choice[str], value=ids, decided_at=decision_times)),
)


@given(decision_sets, decision_sets)
def test_merging_decisions_is_commutative_stable_and_names_no_forgotten_id(first, second):
    merged = first.merge(second)
    assert merged == second.merge(first)
    assert merged == merged.merge(second)
    assert merged == Decisions.model_validate_json(merged.model_dump_json())
    assert merged.tombstones.includes(first.tombstones)
    assert not merged.tombstones.find("session", merged.list_session_ids())
    assert not merged.tombstones.find("firm", merged.merges)
