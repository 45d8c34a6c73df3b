"""A call into whynext leaves its caller's process-wide state unchanged."""

import logging
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

import matplotlib
import numpy as np
import optuna
import pytest
import torch
from threadpoolctl import OpenBLASController, ThreadpoolController, threadpool_info
from torch import nn
from torch.nn import functional

import whynext
from whynext.data.samples import generate_invoices, generate_shop
from whynext.llm.quiet_loading import suppress_transformers_output
from whynext.models.nn.dropout import apply_dropout
from whynext.utils import randomness, threads
from whynext.utils.entry_points import entry_point
from whynext.utils.global_settings import suppress_warnings

TIMEOUT_SECONDS = 60
QUICK_OPTIONS = {"training": {"max_epochs": 1}, "ranker_training": {"max_epochs": 1}}


def get_thread_counts():
    return {library["filepath"]: library["num_threads"] for library in threadpool_info()}


def get_process_state():
    numpy_state = np.random.get_state()
    return {
        "torch threads": torch.get_num_threads(),
        "torch random": torch.get_rng_state().tolist(),
        "torch flags": (torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_float32_matmul_precision()),
        "numpy random": (numpy_state[1].tolist(), numpy_state[2]),
        "numpy errors": np.geterr(),
        "python random": random.getstate(),
        "log levels": [logging.getLogger(name).level for name in ("whynext", "optuna", "")],
        "warning filters": list(warnings.filters),
        "matplotlib": {name: matplotlib.rcParams[name] for name in matplotlib.rcParams if name != "backend"},
    }


@contextmanager
def assert_state_unchanged():
    expected_state = get_process_state()
    expected_thread_counts = get_thread_counts()
    yield
    assert get_thread_counts().items() >= expected_thread_counts.items()
    assert get_process_state() == expected_state


@pytest.fixture
def two_threads(monkeypatch):
    """Set thread counts above 1, so that a leaked limit is visible."""
    monkeypatch.setattr(threads, "get_core_count", lambda: 2)
    torch.get_num_threads()  # The first call sets the OpenMP count.
    limiter = ThreadpoolController().limit(limits=2)
    OpenBLASController.clear_controlling_thread()
    yield
    limiter.restore_original_limits()
    OpenBLASController.clear_controlling_thread()


def test_prospect_calls_leave_state_unchanged(fitted, two_threads, tmp_path):
    invoices = generate_invoices()
    # Libraries add warning filters when they are first imported.
    fitted("prospects").evaluate(quick=True, report=tmp_path / "report.html")
    optuna.logging.set_verbosity(optuna.logging.INFO)
    with assert_state_unchanged():
        model = whynext.fit_prospects(invoices[:300], **QUICK_OPTIONS)
        model.evaluate(quick=True, report=tmp_path / "report.html")
        model.tune(minutes=1e-6)
        model.update(invoices[300:320]).forget(firm=invoices["buyer"][0])


@pytest.mark.parametrize("name", ["rigrec", "gru"])
def test_loading_and_querying_sessions_leave_state_unchanged(fitted, tmp_path, name):
    fitted(name).save(tmp_path / "model")
    with assert_state_unchanged():
        model = whynext.load(tmp_path / "model")
        model.recommend(items=model.graph.vocabularies["item"].ids[:2].to_list())


def test_session_fit_ignores_and_preserves_the_global_seed():
    events, _ = generate_shop(60)
    results = []
    for global_seed in (1, 2):
        expected_state = torch.manual_seed(global_seed).get_state()
        results.append(whynext.fit_sessions(events, model="gru", **QUICK_OPTIONS).recommend_all(reasons=False))
        assert torch.equal(torch.get_rng_state(), expected_state)
    assert results[0].equals(results[1])


def test_concurrent_failed_and_suspended_queries_leave_state_unchanged(fitted, two_threads):
    model = fitted("prospects")
    supplier_ids = model.graph.vocabularies["supplier"].ids[:24]
    model.recommend(supplier_ids[0])
    with assert_state_unchanged(), ThreadPoolExecutor(4) as pool:
        list(pool.map(model.recommend, supplier_ids))
    with assert_state_unchanged(), pytest.raises(whynext.InputError):
        model.recommend(supplier_ids[0], k=-1)
    with assert_state_unchanged():
        tables = model.recommend_all_in_parts(reasons=False)
        next(tables)


def test_thread_limit_lasts_until_the_last_of_overlapping_callers_leaves(two_threads):
    first_limit = threads.limit_to_one_thread()
    second_limit = threads.limit_to_one_thread()
    with assert_state_unchanged(), ThreadPoolExecutor(1) as other_thread:
        first_limit.__enter__()
        other_thread.submit(second_limit.__enter__).result()
        first_limit.__exit__(None, None, None)
        assert set(other_thread.submit(get_thread_counts).result().values()) == {1}
        other_thread.submit(second_limit.__exit__, None, None, None).result()


def test_suspended_thread_map_holds_no_limit(two_threads):
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)

    def get_counts_in_worker(_task):
        barrier.wait()
        return set(get_thread_counts().values())

    with assert_state_unchanged():
        results = threads.map_in_threads(get_counts_in_worker, range(2))
        assert [next(results), next(results)] == [{1}, {1}]


def test_suspended_public_generator_keeps_its_context_variables_private():
    client = ContextVar("client", default=None)

    @entry_point
    def generate_values():
        token = client.set("cluster")
        try:
            yield client.get()
            yield client.get()
        finally:
            client.reset(token)

    values = generate_values()
    assert next(values) == "cluster"
    assert client.get() is None
    assert next(values) == "cluster"
    values.close()


def test_warning_suppression_in_several_threads_restores_the_filters():
    def suppress_briefly(_task):
        with suppress_warnings():
            threading.Event().wait(0.001)

    with assert_state_unchanged(), ThreadPoolExecutor(4) as pool:
        list(pool.map(suppress_briefly, range(40)))


def test_transformers_output_is_hidden_only_while_loading(capsys):
    from transformers.utils import logging as transformers_logging

    expected_verbosity = transformers_logging.get_verbosity()
    with pytest.raises(OSError, match="no weights"), suppress_transformers_output():
        list(transformers_logging.tqdm(range(2), desc="Loading weights"))
        assert transformers_logging.get_verbosity() == logging.ERROR
        raise OSError("no weights")
    assert "Loading weights" not in capsys.readouterr().err
    assert transformers_logging.get_verbosity() == expected_verbosity
    assert transformers_logging.set_tqdm_hook(None) is None


def test_private_generator_gives_the_values_of_the_seeded_global_one():
    def sample_values(layers, sample_normal, dropout):
        weights = [*layers.Linear(5, 3).parameters(), *layers.GRU(4, 4, 2).parameters()]
        return [*weights, sample_normal(7, 9), dropout(torch.ones(6, 6), 0.3, True)]

    torch.manual_seed(3)
    expected_values = sample_values(nn, torch.randn, functional.dropout)
    randomness.seed_everything(3)
    with assert_state_unchanged():
        actual_values = sample_values(randomness, randomness.sample_normal, apply_dropout)
    torch.testing.assert_close(actual_values, expected_values, rtol=0, atol=0)
