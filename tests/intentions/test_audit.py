import zipfile

import polars as pl
import pytest

import whynext
from whynext import InputError
from whynext.intentions.audit import read_audit_labels, select_relation_labels
from whynext.intentions.audit_sheet import RANDOM_ORIGIN, AuditCase
from whynext.io.writers import write_table
from whynext.metrics.statistics import compute_wilson_interval


@pytest.fixture
def session_model(fitted):
    return fitted("rigrec")


def fill_answers(sheet, is_accepted):
    return sheet.with_columns(
        answer=pl.Series(["yes" if is_accepted(AuditCase.decode(code)) else "no" for code in sheet["code"]])
    )


def test_sheet_hides_origins_and_control_pairs_are_not_edges(session_model):
    sheet = session_model.intentions.draw_audit(edges=8, controls=6)
    assert not any(word in sheet.write_csv() for word in ("random", "linked", "generated", "scored"))
    cases = [AuditCase.decode(code) for code in sheet["code"]]
    assert [case.relation for case in cases] != sorted(case.relation for case in cases)
    query = "SELECT relation, h.id, t.id AS other FROM edges JOIN nodes h ON head = h.key JOIN nodes t ON tail = t.key"
    edges = set(session_model.graph.sql(query).rows())
    assert all(((case.relation, case.head, case.tail) in edges) == (case.origin != RANDOM_ORIGIN) for case in cases)
    assert sheet.equals(session_model.intentions.draw_audit(edges=8, controls=6))


def test_report_separates_edges_from_controls_and_counts_edges(session_model):
    sheet = fill_answers(
        session_model.intentions.draw_audit(edges=10, controls=10), lambda case: case.origin != RANDOM_ORIGIN
    )
    report = whynext.audit_report(sheet)
    assert report["acceptance"].to_list() == (report["origin"] != RANDOM_ORIGIN).to_list()
    linked = report.filter(question="typical", origin="linked").row(0, named=True)
    assert linked["edges"] == len(session_model.graph.edges.filter(origin="linked"))
    assert (linked["rated"], linked["low"], linked["high"], linked["alpha"]) == (10, 0.7225, 1, None)


def test_agreement_and_alpha_match_analytic_values():
    codes = [AuditCase("right", "has_concept", "generated", 9, "a", str(number)).encode() for number in range(4)]
    sheets = [pl.DataFrame({"code": codes, "answer": list(answers)}) for answers in ("yyny", "ynny")]
    # Observed disagreement is 1 / 4. With 5 of 8 labels positive, expected disagreement is 2 * 5 * 3 / (8 * 7).
    expected = (0.625, 0.75, round(1 - 0.25 / (30 / 56), 4))
    assert whynext.audit_report(sheets).select("acceptance", "agreement", "alpha").row(0) == expected


def test_cli_round_trip_removes_edges_rejected_by_majority(run, session_model):
    session_model.save("m")
    run("audit", "draw", "m", "--out", "audit.xlsx", "--edges", "5")
    assert b"somewhat plausible" in zipfile.ZipFile("audit.xlsx").read("xl/worksheets/sheet1.xml")
    assert "may hold a rater's answers" in run("audit", "draw", "m", "--out", "audit.xlsx", status=2).err
    assert "has no answers" in run("audit", "report", "audit.xlsx", status=2).err

    sheet = pl.read_excel("audit.xlsx")
    strict_sheet = fill_answers(sheet, lambda case: case.relation != "has_concept" and case.question != "typical")
    write_table(strict_sheet.reverse(), "one.xlsx")
    write_table(strict_sheet, "two.csv")
    write_table(fill_answers(sheet, lambda case: case.relation != "serves"), "three.csv")
    assert "has_concept,right,generated" in run("audit", "report", "one.xlsx", "two.csv", "three.csv").out
    assert "Removed 5." in run("audit", "apply", "m", "one.xlsx", "two.csv", "three.csv").err
    removed_edges = session_model.graph.edges.join(
        whynext.load("m").graph.edges, on=["relation", "head", "tail"], how="anti"
    )
    assert removed_edges["relation"].to_list() == ["has_concept"] * 5
    assert "Removed 0. The other 5" in run("audit", "apply", "m", "two.csv").err
    assert "exactly once" in run("audit", "report", "two.csv", "./two.csv", status=2).err


def test_wilson_interval_is_symmetric_for_tied_labels():
    low, high = compute_wilson_interval(0.5, 1)
    assert low == pytest.approx(1 - high)


def test_model_explains_recommendations_after_all_audited_edges_are_removed(session_model):
    rejecting_sheet = fill_answers(session_model.intentions.draw_audit(edges=10**6), lambda case: False)
    pruned_model = session_model.intentions.without_rejected(rejecting_sheet)
    assert set(pruned_model.graph.edges["relation"]) == {"in_session", "similar_to", "in_category"}
    assert not pruned_model.recommend_all(3)["reason"].str.contains("want to").any()
    assert pruned_model.intentions.session(items=["P049"]).is_empty()


def test_rejected_edges_persist_across_update_and_forget_erases_their_session_id(session_model, chat, tmp_path):
    rejecting_sheet = fill_answers(session_model.intentions.draw_audit(edges=10**6), lambda case: False)
    session_model.intentions.without_rejected(rejecting_sheet).save(tmp_path / "m")
    session_key = session_model.graph.edges.filter(relation="has_intention", origin="generated")["head"][0]
    session = session_model.graph.nodes["id"][session_key]
    new_events = pl.DataFrame({"session": "new", "item": ["P049", "P050"]})
    updated_model = whynext.load(tmp_path / "m").update(new_events, llm_sessions=0)
    assert not {"has_intention", "has_concept"} & set(updated_model.graph.edges["relation"])
    assert session in updated_model.artifact.decisions.list_session_ids()
    assert session not in updated_model.forget(session=session).artifact.decisions.list_session_ids()


def test_relation_answers_convert_to_labels(session_model):
    sheet = fill_answers(
        session_model.intentions.draw_audit(edges=4, controls=3), lambda case: case.origin != RANDOM_ORIGIN
    )
    labels = select_relation_labels(read_audit_labels(sheet))
    assert set(labels["relation"]) == {"before", "simultaneous", "causes"}
    assert (~labels["accepted"]).sum() == 9


@pytest.mark.parametrize("corrupt_code", [lambda code: code[:-9], lambda code: "A" + code[1:], lambda code: "한글"])
def test_corrupt_code_raises_input_error(corrupt_code):
    code = corrupt_code(AuditCase("right", "has_concept", "generated", 9, "a", "b").encode())
    with pytest.raises(InputError, match="is damaged"):
        whynext.audit_report(pl.DataFrame({"code": [code], "answer": ["yes"]}))
