"""Shared fixtures: fake language models, fitted sample models and a command-line runner."""

import numpy as np
import polars as pl
import pytest
from fakes import use_fakes
from hypothesis import settings

import whynext
from whynext.cli.main import main
from whynext.data.samples import generate_invoices, generate_shop

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")

SESSION_MODELS = ["rigrec", "rig-gru", "sasrec", "gru"]
RERANKED_MODELS = ["sessions", "sessions none", "ids only", "prospects", "prospects none", "graph"]
ALL_MODELS = [*RERANKED_MODELS, *SESSION_MODELS, "kgat", "bpr", "graph kgat"]
_SHORT_TRAINING = {"training": {"max_epochs": 12}, "ranker_training": {"max_epochs": 6}}


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WHYNEXT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def chat(monkeypatch):
    """Replaces every pretrained model with a fake, and returns the chat model."""
    return use_fakes(monkeypatch)


@pytest.fixture(scope="session")
def films():
    """Interactions, triples and links. User n likes films of genre n % 4, and film n has that genre too."""
    rng = np.random.default_rng(0)
    interactions = [(f"u{user}", f"f{4 * film + user % 4}") for user in range(80) for film in rng.permutation(15)[:7]]
    triples = [(f"e{film}", "film.genre", f"genre {film % 4}") for film in range(60)]
    triples += [(f"e{film}", "sequel_of", f"e{film + 4}") for film in range(20)]
    return (
        pl.DataFrame(interactions, schema=["user", "item"], orient="row"),
        pl.DataFrame(triples, schema=["head", "relation", "tail"], orient="row"),
        pl.DataFrame({"item": [f"f{film}" for film in range(60)], "entity": [f"e{film}" for film in range(60)]}),
    )


@pytest.fixture(scope="session")
def fitted(films, tmp_path_factory):
    """Returns a function from a name in ALL_MODELS to its cached model. Only RERANKED_MODELS have a reranker."""
    models = {}

    def fit_model(name):
        options = _SHORT_TRAINING | {"ranker": name in RERANKED_MODELS}
        words = name.split()
        if words[-1] in ("none", "kgat", "bpr", *SESSION_MODELS):
            options["model"] = words[-1]
        if words[0] in ("prospects", "kgat", "bpr"):
            return whynext.fit_prospects(generate_invoices(), attributes=["region"], **options)
        if name.startswith("graph"):
            return whynext.fit_graph(*films, **options)
        events, catalog = generate_shop(500)
        if name == "ids only":
            return whynext.fit_sessions(events, **options)
        return whynext.fit_sessions(events, catalog, llm_sessions=40, relation_paths=2, **options)

    def get_model(name):
        if name not in models:
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("WHYNEXT_CACHE", str(tmp_path_factory.mktemp("cache")))
                use_fakes(patch)
                models[name] = fit_model(name)
        return models[name]

    return get_model


@pytest.fixture(params=ALL_MODELS)
def model(request, fitted):
    return fitted(request.param)


@pytest.fixture(params=SESSION_MODELS)
def session_model(request, fitted):
    return fitted(request.param)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Returns a function that runs a command in `tmp_path`, asserts its exit `status` and returns its output."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main(list(arguments))
        captured = capsys.readouterr()
        assert exit_info.value.code == status, captured.err
        return captured

    return run_command
