"""The API as `help()`, `dir()`, `repr()` and editors see it."""

import annotationlib
import ast
import doctest
import inspect
import re
import subprocess
import sys
import tomllib
from functools import cached_property
from pathlib import Path
from typing import Unpack, get_args, get_origin, get_type_hints

import pytest

import whynext
from whynext import settings
from whynext.api import options
from whynext.api.intentions import Intentions
from whynext.api.trade import Trade

PUBLIC_CLASSES = [whynext.Recommender, Intentions, Trade]
PUBLIC_FUNCTIONS = [
    *(getattr(whynext, name) for name in whynext.__all__ if name.islower()),
    *(
        method
        for cls in PUBLIC_CLASSES
        for name, method in inspect.getmembers(cls, inspect.isfunction)
        if not name.startswith("_")
    ),
]


def get_signature(function):
    # Some annotations name classes that are imported only for type checking.
    return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)


def get_keyword_names(function):
    """Return the names of the parameters, with `**kwargs` replaced by the keys of its TypedDict."""
    names = []
    for name, parameter in get_signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            assert get_origin(parameter.annotation) is Unpack
            names += get_type_hints(get_args(parameter.annotation)[0])
        elif name != "self":
            names.append(name)
    return names


def parse_example_calls(docstring):
    examples = doctest.DocTestParser().get_examples(docstring)
    return [node for example in examples for node in ast.walk(ast.parse(example.source)) if isinstance(node, ast.Call)]


@pytest.mark.parametrize("function", PUBLIC_FUNCTIONS, ids=lambda function: function.__qualname__)
def test_docstring_has_all_sections_and_documents_every_keyword(function):
    docstring = inspect.getdoc(function)
    keyword_names = get_keyword_names(function)
    expected_sections = {"Example"}
    if keyword_names:
        expected_sections |= {"Args", "Raises"}
    if get_signature(function).return_annotation is not None:
        expected_sections.add("Returns")
    assert expected_sections <= set(re.findall(r"(?m)^(\w+):$", docstring))
    for name in keyword_names:
        assert re.search(rf"(?m)^    {name}: |^    \*\*\w+: .*`{name}`", docstring), name


@pytest.mark.parametrize("function", PUBLIC_FUNCTIONS, ids=lambda function: function.__qualname__)
def test_docstring_example_calls_the_function_with_valid_keywords(function):
    calls = parse_example_calls(inspect.getdoc(function))
    own_calls = [call for call in calls if getattr(call.func, "attr", None) == function.__name__]
    assert own_calls
    assert {keyword.arg for call in own_calls for keyword in call.keywords} <= set(get_keyword_names(function))


def test_public_properties_have_examples():
    properties = inspect.getmembers(whynext.Recommender, lambda member: isinstance(member, property | cached_property))
    assert properties
    for name, member in properties:
        assert f">>> model.{name}" in member.__doc__


@pytest.mark.parametrize(
    ("options_class", "settings_class"),
    [
        (options.SessionOptions, settings.SessionSettings),
        (options.ProspectOptions, settings.ProspectSettings),
        (options.GraphOptions, settings.KgSettings),
        (options.TuningOptions, settings.TuningSettings),
        (options.SequenceTrainingOptions, settings.SequenceTrainingSettings),
        (options.KgTrainingOptions, settings.KgTrainingSettings),
        (options.TrainingOptions, settings.RerankerTrainingSettings),
    ],
)
def test_typed_dict_and_settings_class_have_the_same_keys(options_class, settings_class):
    assert options_class.__optional_keys__ == settings_class.model_fields.keys()
    assert not options_class.__required_keys__


def test_update_options_are_the_keys_that_some_job_accepts(fitted):
    accepted_keys = set()
    for name in ("ids only", "prospects none", "graph kgat"):
        with pytest.raises(whynext.InputError) as error_info:
            fitted(name).update(unknown_option=1)
        # The message ends with a colon and the job's options.
        accepted_keys.update(re.findall(r"\w+", str(error_info.value).rpartition(":")[2]))
    assert options.UpdateOptions.__optional_keys__ == accepted_keys


def test_dir_lists_exactly_the_public_api():
    assert [name for name in dir(whynext) if not name.startswith("__")] == sorted(whynext.__all__)
    assert all(hasattr(whynext, name) for name in dir(whynext))


def test_version_matches_pyproject(run):
    pyproject = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))
    expected = pyproject["project"]["version"]
    assert whynext.__version__ == expected
    assert run("--version").out == f"whynext {expected}\n"


@pytest.mark.parametrize(
    "statement",
    ["dir(whynext)", "whynext.__version__", "main(['--help'])", "main(['--version'])"],
)
def test_startup_imports_no_numerical_library(statement):
    program = f"import whynext; from whynext.cli.main import main; {statement}"
    command = [sys.executable, "-X", "importtime", "-c", program]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    module_names = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert "typer" in module_names
    assert module_names.isdisjoint({"numpy", "polars", "pydantic", "torch"})


@pytest.mark.parametrize(
    ("name", "expected_fields"),
    [
        ("prospects none", r"job='prospects' model='none' ranker=True suppliers=\d+ buyers=120"),
        ("graph kgat", r"job='graph' model='kgat' ranker=False users=80 items=60"),
        ("ids only", r"job='sessions' model='rigrec' ranker=True sessions=500 items=\d+"),
    ],
)
def test_repr_shows_the_job_model_and_sizes(fitted, name, expected_fields):
    model = fitted(name)
    assert re.fullmatch(f"<Recommender {expected_fields} edges={len(model.graph.edges)}>", repr(model))
