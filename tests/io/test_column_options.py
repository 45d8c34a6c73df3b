"""Several `--column` values for one field, on synthetic files that name their buyer in different ways."""

from pathlib import Path

import pytest

import whynext
from whynext import InputError
from whynext.io.readers.invoices import read_invoices
from whynext.settings import ProspectSettings

FILES = {
    "alias.csv": "Entity,Supplier\nNorth,S1\nNorth,S2\n",
    "typo.csv": "Entuty,Supplier\nSouth,S2\nSouth,S3\n",
    "ledger.csv": "Note,Supplier\nx,S3\nx,S4\n",
    "site.csv": "Site,Region,Supplier\nEast,R1,S4\nEast,R1,S5\n",
}
EXPECTED_PAIRS = {("S1", "North"), ("S2", "North"), ("S2", "South"), ("S3", "South"), ("S3", "West"), ("S4", "West")}
FIT_ARGUMENTS = [
    "fit",
    "prospects",
    "alias.csv",
    "typo.csv",
    "ledger.csv",
    "--model",
    "bpr",
    "--no-ranker",
    "--out",
    "m",
]


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)


def get_saved_pairs():
    return set(whynext.load("m").artifact.load_training_tables()["lines"].select("supplier", "buyer").rows())


@pytest.mark.parametrize("values", [["Entuty", "=West"], ["=West", "Entuty"]])
def test_each_file_gets_the_value_that_applies_to_it(values):
    frame = read_invoices(["alias.csv", "typo.csv", "ledger.csv"], columns={"buyer": values}).frame
    assert set(frame.select("supplier", "buyer").rows()) == EXPECTED_PAIRS


def test_blank_value_applies_to_files_that_match_no_preceding_value():
    Path("a.csv").write_text("buyer,supplier,Cost\nB,S1,5\n")
    Path("b.csv").write_text("buyer,supplier,amount\nB,S2,-7\n")
    assert read_invoices(["a.csv", "b.csv"], columns={"amount": ["Cost", ""]}).frame["amount"].to_list() == [5, None]


@pytest.mark.parametrize(
    ("files", "values", "message"),
    [
        (["ledger.csv"], ["=West", "=East"], "which file gets which"),
        (["typo.csv", "ledger.csv"], ["Entuti", "=West"], "no column 'Entuti'"),
        (["typo.csv", "ledger.csv"], ["=West"], "--column buyer=Entuty"),
        (["site.csv"], ["Site", "Region"], "buyer=Region would have no effect"),
        (["ledger.csv"], ["= "], "blank name"),
    ],
)
def test_unused_or_ambiguous_values_are_rejected(files, values, message):
    with pytest.raises(InputError, match=message):
        read_invoices(files, columns={"buyer": values})


def test_inspect_uses_every_value(run):
    output = run("inspect", *FILES, "--column", "buyer=Entuty", "--column", "buyer=Site", "--column", "buyer==West").out
    assert "Read 8 rows and used 8" in output
    assert output.count("Every line's buyer is 'West'") == 1


def test_values_from_the_config_file_and_options_are_saved_for_updates(run):
    Path("settings.toml").write_text('[columns]\nbuyer = "Entuty"\n[training]\nmax_epochs = 1')
    run(*FIT_ARGUMENTS, "--config", "settings.toml", "--column", "buyer==West")
    assert get_saved_pairs() == EXPECTED_PAIRS

    for name, text in {"a.csv": "Entity,Supplier\nNorth,S6", "b.csv": "Entuty,Supplier\nSouth,S6"}.items():
        Path(name).write_text(text)
        run("update", "m", name)
    Path("misspelled.csv").write_text("Custommer,Supplier\nOther,S7\n")
    assert "--column buyer=Custommer" in run("update", "m", "misspelled.csv", status=2).err

    Path("c.csv").write_text("Note,Supplier\nx,S8\n")
    run("update", "m", "c.csv", "typo.csv", "--column", "buyer==Central")
    assert get_saved_pairs() == EXPECTED_PAIRS | {("S6", "North"), ("S6", "South"), ("S8", "Central")}
    assert "'Central', 'West'" in run("update", "m", "ledger.csv", status=2).err


def test_option_overrides_config_headers_and_constants_separately():
    Path("settings.toml").write_text('[columns]\nbuyer = ["Entuty", "=West"]')
    for provided, expected in [("Site", ("Site", "=West")), ("=East", ("=East", "Entuty"))]:
        assert ProspectSettings.resolve("settings.toml", {"columns": {"buyer": provided}}).columns["buyer"] == expected
