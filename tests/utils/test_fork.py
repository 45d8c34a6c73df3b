"""Each scenario runs in a new interpreter, since pytest's own has already started Polars' threads."""

import inspect
import os
import signal
import subprocess
import sys
import textwrap

import pytest

import whynext
from whynext.utils import fork

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Forking with threads is only usable on Linux.")

CHILD_TIMEOUT_SECONDS = 120
PRELUDE = f"""
import os, signal, sys

def run_in_child(function):
    if (child_id := os.fork()) == 0:
        signal.alarm({CHILD_TIMEOUT_SECONDS})
        try:
            print(function(), flush=True)
        except Exception as error:
            print(type(error).__name__, error, flush=True)
        os._exit(0)
    print("exit", os.waitstatus_to_exitcode(os.waitpid(child_id, 0)[1]), flush=True)

def load_and_recommend():
    import whynext
    model = whynext.load(sys.argv[1])
    return len(model.recommend(model.graph.vocabularies[model.query_type].ids[0], k=3))
"""
FORK_ERROR = "InputError This process was created by fork"


def run_scenario(script, *arguments):
    """Return the line that each child printed."""
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "2"})
    assert result.returncode == 0, result.stderr
    assert f"exit {-signal.SIGALRM}" not in result.stdout, "A child hung."
    return [line for line in result.stdout.splitlines() if line != "exit 0"]


@pytest.fixture(scope="module")
def model_directory(fitted, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fork") / "model"
    fitted("prospects").save(directory)
    return directory


def test_child_recommends_until_the_parent_loads_and_then_raises(model_directory):
    script = """
        import whynext
        from whynext import Recommender, load
        run_in_child(load_and_recommend)
        model = load(sys.argv[1])
        supplier_id = model.graph.vocabularies["supplier"].ids[0]
        tables = model.recommend_all_in_parts(reasons=False)
        next(tables)
        run_in_child(lambda: model.recommend(supplier_id))
        run_in_child(lambda: next(tables))
        run_in_child(load_and_recommend)
        print(len(model.recommend(supplier_id, k=3)))
    """
    first_child, *later_children, parent = run_scenario(script, model_directory)
    assert first_child == parent == "3"
    assert [line.startswith(FORK_ERROR) for line in later_children] == [True] * 3


def test_child_raises_when_the_parent_used_polars_itself(model_directory):
    script = """
        import polars as pl
        pl.LazyFrame({"value": [2, 1]}).sort("value").collect()

        def import_and_load():
            import whynext.utils.fork
            whynext.utils.fork._PROBE_TIMEOUT_SECONDS = 0.2
            return load_and_recommend()

        run_in_child(import_and_load)
        import whynext
        run_in_child(import_and_load)
    """
    assert [line.startswith(FORK_ERROR) for line in run_scenario(script, model_directory)] == [True] * 2


def test_child_can_use_pytorch_after_the_parent_started_openmp_threads():
    script = """
        import torch, whynext
        torch.set_num_threads(2)

        def sum_in_parallel():
            return int(torch.ones(1_000_000).sum())

        sum_in_parallel()
        run_in_child(sum_in_parallel)
        print(sum_in_parallel(), torch.get_num_threads())
    """
    assert run_scenario(script) == ["1000000", "1000000 2"]


def test_every_public_entry_point_checks_for_fork(fitted, monkeypatch):
    prospects = fitted("prospects")
    sessions = fitted("rigrec")
    functions = [getattr(whynext, name) for name in whynext.__all__ if name.islower()]
    functions += [prospects.graph.stats, prospects.graph.sql, prospects.graph.export]
    for instance in (prospects.trade, sessions.intentions):
        functions += [getattr(instance, name) for name in get_public_method_names(type(instance))]
    for model in (prospects, sessions):
        method_names = set(get_public_method_names(whynext.Recommender))
        functions += [getattr(model, name) for name in method_names]
    monkeypatch.setattr(fork, "_state", fork._PolarsState(is_started=True, is_inherited=True))
    for function in functions:
        if not inspect.isgeneratorfunction(function):
            with pytest.raises(whynext.InputError, match="fork"):
                function()


def get_public_method_names(cls):
    return [name for name, _ in inspect.getmembers(cls, inspect.isfunction) if not name.startswith("_")]
