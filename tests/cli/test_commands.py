"""End-to-end tests of the commands, their exit statuses and their imports."""

import csv
import io
import json
import subprocess
import sys
from importlib.util import find_spec

import polars as pl
import pytest

import whynext
from whynext.data.samples import generate_invoices, generate_shop


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_prospects_commands_run_from_csv_input_to_every_output_format(run, tmp_path):
    generate_invoices().rename({"buyer": "Who"}).write_csv("invoices.csv")
    (tmp_path / "quick.toml").write_text("[training]\nmax_epochs = 2")
    options = ["--column", "buyer=Who", "--attribute", "region", "--no-ranker", "--config", "quick.toml"]
    fit_result = run("fit", "prospects", "invoices.csv", "--out", "m", *options)
    assert fit_result.out == ""
    assert "Saved the model" in fit_result.err

    result_rows = parse_csv(run("recommend", "m", "--for", "Alder Dairy", "-k", "3").out)
    assert list(result_rows[0]) == [
        "query",
        "rank",
        "target",
        "name",
        "score",
        "reason",
        "shared_keywords",
        "similar_customers",
    ]
    assert [row["target"] for row in result_rows] == whynext.load("m").recommend("Alder Dairy", 3)["target"].to_list()
    for extension in ("csv", "jsonl", "parquet", "xlsx"):
        run("recommend", "m", "--all", "-k", "3", "--out", f"all.{extension}")
    assert pl.read_csv("all.csv")["reason"].equals(pl.read_excel("all.xlsx")["reason"])
    assert pl.read_parquet("all.parquet").to_dicts() == list(map(json.loads, (tmp_path / "all.jsonl").open()))

    explanation = run("explain", "m", "--for", "Alder Dairy", "--target", result_rows[1]["target"]).out
    assert all(text in explanation for text in ("rank 2", result_rows[1]["reason"], "graph model", "-- sells_to"))
    assert float(parse_csv(run("evaluate", "m", "all.csv", "--quick").out)[0]["recall"]) == 1
    assert "nodes,region,,3" in run("graph", "stats", "m").out
    assert run("graph", "sql", "m", "SELECT count(*) AS n FROM nodes WHERE type = 'buyer'").out == "n\n120\n"


def test_sessions_and_graph_jobs_fit_and_recommend(run, chat, films):
    file_names = ["events", "items", "interactions", "kg", "links"]
    for name, table in zip(file_names, [*generate_shop(60), *films], strict=True):
        table.write_csv(f"{name}.csv")
    run("fit", "sessions", "events.csv", "--items", "items.csv", "--llm-sessions", "5", "--repeats", "--out", "s")
    result = run("recommend", "s", "--item", "P001", "--item", "nothing", "-k", "100")
    assert len(parse_csv(result.out)) == 72
    assert "does not know 1 of the session's items" in result.err
    run(
        "fit",
        "graph",
        "interactions.csv",
        "--triples",
        "kg.csv",
        "--links",
        "links.csv",
        "--model",
        "bpr",
        "--out",
        "g",
    )
    assert len(parse_csv(run("recommend", "g", "--all", "--no-reasons").out)) == 800


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit prospects empty.csv --out m", "empty"),
        ("fit prospects missing.csv --out m", "missing.csv"),
        ("fit prospects half.csv --out m", "--column buyer=NAME"),
        ("fit sessions half.csv --out m", "--column item=NAME"),
        ("fit prospects half.csv --column other --out m", "ROLE=NAME"),
        ("fit prospects half.csv --model sasrec --out m", "'kgat', 'bpr' or 'none'"),
        ("fit prospects half.csv --out .", "not a whynext model"),
        ("recommend m --for Nobody", "no supplier 'Nobody'"),
        ("recommend m --all --for x", "just one of"),
        ("recommend m --all --out list.doc", ".xlsx"),
        ("recommend elsewhere --all", "not a whynext model"),
        ("explain m --target x", "--for KEY"),
        ("evaluate m half.csv", "no query column"),
        ("fit prospects half.csv --model none --no-ranker --out m", "only one of them"),
        ("recommend m --all --where region=Nort", "Did you mean 'North'"),
        ("recommend m --all --exclude half.csv", "knows nothing that half.csv lists"),
        ("evaluate m --report plots.png", ".html"),
        ("tune m --out best.txt", ".toml"),
        ("graph sql m oops", "query failed"),
    ],
)
def test_invalid_input_exits_with_status_2_and_modifies_no_file(run, fitted, tmp_path, arguments, message):
    fitted("bpr").save("m")
    (tmp_path / "empty.csv").touch()
    (tmp_path / "half.csv").write_text("supplier,other\nA,B\n")
    files_before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    result = run(*arguments.split(), status=2)
    assert message in result.err
    assert result.out == ""
    assert {file: file.read_bytes() for file in tmp_path.rglob("*.*")} == files_before


def test_formulas_markup_and_escape_sequences_in_data_are_escaped(run, monkeypatch):
    buyers = ["=1+1", "[red]x[/red]\x1b[2J{}"]
    whynext.fit_prospects(pl.DataFrame({"supplier": ["A", "B", "B"], "buyer": ["X", *buyers]})).save("m")
    assert "'=1+1" in [row["target"] for row in parse_csv(run("recommend", "m", "--for", "A").out)]
    assert "\x1b" not in run("explain", "m", "--for", "A", "--target", buyers[1]).out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "200")
    assert "[red]x[/red]\ufffd[2J{}" in run("recommend", "m", "--for", "A").out


def test_exit_prints_no_leak_report_when_triton_is_imported():
    if not find_spec("triton"):
        pytest.skip("triton is installed only with PyTorch's CUDA build.")
    program = "import gc, triton; from whynext.cli.main import main; gc.freeze(); main(['--help'])"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stderr == ""


def test_help_and_prospects_inference_do_not_import_pytorch(fitted, tmp_path):
    fitted("prospects").save(tmp_path / "m")
    for arguments in (["--help"], ["recommend", tmp_path / "m", "--for", "Alder Dairy"]):
        command = [sys.executable, "-X", "importtime", "-m", "whynext", *arguments]
        import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        assert " typer\n" in import_log
        assert " torch\n" not in import_log


@pytest.mark.real_model
def test_demo_runs_with_pretrained_models(run):
    output = run("demo", "--llm", "HuggingFaceTB/SmolLM2-360M-Instruct", "--scorer", "google/flan-t5-base").out
    assert "made up" in output
    assert "as your customer" in " ".join(output.split())
    model = whynext.load("whynext-demo/sessions")
    assert {"has_intention", "has_concept", "serves", "simultaneous"} < set(model.graph.edges["relation"])
    assert "coffee" in " ".join(model.intentions.session(items=["P049", "P050", "P052"])["intention"]).lower()
    assert model.intentions.products("prepare for a newborn", k=1)["item"][0] in {f"P{n:03}" for n in range(13, 25)}


def test_unmatched_sells_text_returns_a_list_and_logs_a_message(run, fitted):
    fitted("prospects").save("m")
    result = run("recommend", "m", "--sells", "unobtainium", "-k", "3")
    assert "No invoice has any word" in result.err
    assert len(result.out.splitlines()) == 4
    assert "unobtainium" not in result.out
