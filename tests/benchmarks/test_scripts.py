"""The benchmark scripts still import, parse their options and, where synthetic data suffices, run."""

import ast
import pkgutil
import runpy
import sys
from pathlib import Path

import pytest

BENCHMARK_DIRECTORY = Path(__file__).parents[2] / "benchmarks"
PEER_LIBRARIES = {"implicit", "recbole", "rectools"}


def list_import_statements(script):
    return [node for node in ast.parse(script.read_text()).body if isinstance(node, ast.Import | ast.ImportFrom)]


def needs_peer_environment(script):
    modules = [getattr(node, "module", None) or node.names[0].name for node in list_import_statements(script)]
    return any(module.partition(".")[0] in PEER_LIBRARIES for module in modules)


SCRIPTS = [script for script in sorted(BENCHMARK_DIRECTORY.glob("[a-z]*/*.py")) if not needs_peer_environment(script)]


def get_script_id(script):
    return script.relative_to(BENCHMARK_DIRECTORY).as_posix()


@pytest.fixture
def enter_script_directory(monkeypatch):
    """Returns a function that makes a script's sibling modules importable, for this test only."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    previous_modules = dict(sys.modules)
    sibling_names = []

    def enter(script):
        sys.path.insert(0, str(script.parent))
        sibling_names.extend(sibling.stem for sibling in script.parent.glob("*.py"))
        for name in sibling_names:
            sys.modules.pop(name, None)

    yield enter
    for name in sibling_names:
        sys.modules.pop(name, None)
        if name in previous_modules:
            sys.modules[name] = previous_modules[name]


@pytest.fixture
def run_script(enter_script_directory, monkeypatch, capsys):
    """Returns a function that runs a script in this process, checks its exit status, and returns its output."""

    def run(script, *arguments):
        enter_script_directory(script)
        monkeypatch.setattr(sys, "argv", [str(script), *map(str, arguments)])
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as exit_request:
            assert not exit_request.code
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("script", SCRIPTS, ids=get_script_id)
def test_script_imports_and_prints_its_usage(script, enter_script_directory, run_script):
    if "parse_args(" in script.read_text():
        assert "usage:" in run_script(script, "--help")
        return
    enter_script_directory(script)
    statements = list_import_statements(script)
    namespace = {}
    exec(compile(ast.Module(statements, []), script, "exec"), namespace)
    imported_names = {(alias.asname or alias.name).partition(".")[0] for node in statements for alias in node.names}
    assert imported_names <= namespace.keys()


@pytest.mark.parametrize("name", ["market", "sessions"])
def test_functions_that_a_scale_benchmark_times_exist(name):
    tree = ast.parse((BENCHMARK_DIRECTORY / "scale" / f"{name}.py").read_text())
    constants = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    dotted_names = [value for value in constants if str(value).startswith("whynext.")]
    assert dotted_names
    for dotted_name in dotted_names:
        assert callable(pkgutil.resolve_name(dotted_name))


def test_reading_benchmark_runs_on_a_small_file(run_script):
    output = run_script(BENCHMARK_DIRECTORY / "speed" / "reading.py", "--rows", 2000, "--repeats", 1)
    assert "invoices.parquet" in output


def test_explanation_benchmark_runs_on_a_saved_model(run_script, fitted, tmp_path):
    fitted("prospects none").save(tmp_path / "model")
    assert "rows" in run_script(BENCHMARK_DIRECTORY / "accuracy" / "explanations.py", tmp_path / "model")
