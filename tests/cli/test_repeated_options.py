"""A repeated option either uses all of its values or is rejected."""

import csv
import io
from pathlib import Path

import pytest
import typer

from whynext.cli.main import app


def list_options(command, path=()):
    for parameter in command.params:
        if parameter.param_type_name == "option":
            yield path, parameter
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from list_options(subcommand, (*path, name))


def test_every_single_valued_option_rejects_a_second_value():
    root = typer.main.get_command(app)
    checked_options = []
    for path, option in list_options(root):
        name = option.opts[0]
        if option.multiple or (option.is_flag and not option.secondary_opts):
            continue
        arguments = [name, option.secondary_opts[0]] if option.is_flag else [name, "1", name, "2"]
        with pytest.raises(ValueError, match=f"^{name}.* takes one value"):
            root.make_context("whynext", [*path, *arguments])
        checked_options.append(" ".join([*path, name]))
    assert {"recommend --for", "recommend -k", "fit sessions --repeats", "audit draw --out"} <= set(checked_options)


def test_conflicting_values_exit_with_status_2_and_are_not_printed(run):
    urls = ["--llm-url=http://me:secret@127.0.0.1/v1", "--llm-url", "http://127.0.0.1/v2"]
    message = run("update", "m", *urls, status=2).err
    assert "--llm-url takes one value" in message
    assert "secret" not in message


def test_every_list_file_is_used_and_an_identical_value_may_repeat(run, fitted):
    model = fitted("prospects")
    model.save("m")
    targets = model.recommend("Alder Dairy", 4)["target"].to_list()
    Path("a").write_text(targets[0])
    Path("b").write_text(f"buyer\n{targets[1]}")
    query = ["m", "--for", "Alder Dairy"]
    for option, expected in [("--exclude", targets[2:]), ("--only", targets[:2])]:
        files = [option, "a", option, "b"]
        output = run("recommend", *query, *files, "-k", "2", "-k2").out
        assert [row["target"] for row in csv.DictReader(io.StringIO(output))] == expected
        assert "rank 1," in run("explain", *query, *files, "--target", expected[0]).out
