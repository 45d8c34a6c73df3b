"""A Dask scheduler and two worker processes on loopback produce the same results as a single process."""

import operator
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from distributed import Client
from fakes import save_tiny_t5
from polars.testing import assert_frame_equal
from transformers import T5ForConditionalGeneration

import whynext
from whynext import InputError
from whynext.inference import batch
from whynext.intentions.annotation import annotate_sessions
from whynext.llm.cache import CallCache
from whynext.llm.chat import local
from whynext.llm.embedder import ENGLISH_EMBEDDER, SentenceEmbedder
from whynext.llm.factory import create_chat_model, create_t5_scorer
from whynext.utils.cluster import connect_cluster, map_on_workers


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Yield the scheduler's URL. Dask restarts a worker that is killed."""
    directory = tmp_path_factory.mktemp("cluster")
    common_options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    common_options += ["--scheduler-file", directory / "scheduler.json"]
    worker_options = ["--nworkers", "2", "--nthreads", "1", "--memory-limit", "0", "--local-directory", directory]
    environment = os.environ | {"WHYNEXT_CACHE": str(directory / "cache")}
    with ExitStack() as stack:
        scheduler_command = ["scheduler", "--port", "0", *common_options]
        worker_command = ["worker", *common_options, *worker_options]
        for command in (scheduler_command, worker_command):
            process = subprocess.Popen(
                [sys.executable, "-m", "dask", *command],
                env=environment,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            stack.callback(process.wait)
            stack.callback(os.killpg, process.pid, signal.SIGKILL)
        with Client(scheduler_file=directory / "scheduler.json", timeout=60, set_as_default=False) as client:
            client.wait_for_workers(2, 60)
            scheduler_url = client.scheduler.address
        yield scheduler_url


def test_workers_apply_per_query_exclusions(cluster, fitted, tmp_path):
    fitted("prospects").save(tmp_path / "model")
    model = whynext.load(tmp_path / "model")
    top_two = model.recommend_all(2, reasons=False)
    actual = model.recommend_all(1, reasons=False, cluster=cluster, exclude=top_two.filter(rank=1))
    assert actual.select("query", "target").equals(top_two.filter(rank=2).select("query", "target"))


def test_recommendations_match_local_ones_after_a_worker_is_killed(cluster, fitted, tmp_path, monkeypatch):
    monkeypatch.setattr(batch, "_BLOCKS_PER_SHARD", 1)
    monkeypatch.setattr(batch, "split_query_blocks", lambda rows, _: np.array_split(rows, 50))
    fitted("sessions").save(tmp_path / "model")
    model = whynext.load(f"file://{tmp_path}/model")
    with Client(cluster, set_as_default=False) as client:
        initial_pids = set(client.run(os.getpid).values())

        def kill_busy_worker():
            while not (busy_workers := [worker for worker, tasks in client.processing().items() if tasks]):
                time.sleep(0.01)
            [worker_pid] = client.run(os.getpid, workers=busy_workers[:1]).values()
            os.kill(worker_pid, signal.SIGKILL)

        kill_thread = threading.Thread(target=kill_busy_worker, daemon=True)
        kill_thread.start()
        actual = model.recommend_all(5, cluster=cluster, exclude=["P001"])
        kill_thread.join(10)
        assert len(initial_pids - set(client.run(os.getpid).values())) == 1
    assert_frame_equal(actual, model.recommend_all(5, exclude=["P001"]), abs_tol=1e-4)


def test_cli_output_is_identical_with_and_without_a_cluster(cluster, fitted, run, tmp_path):
    fitted("prospects").save("m")
    run("recommend", "m", "--all", "--out", "local.csv")
    run("recommend", f"file://{tmp_path}/m", "--all", "--cluster", cluster, "--out", f"file://{tmp_path}/remote.csv")
    assert Path("local.csv").read_bytes() == Path("remote.csv").read_bytes()


def test_overwritten_or_unsaved_model_is_rejected(cluster, fitted, tmp_path):
    fitted("kgat").save(tmp_path / "model")
    model = whynext.load(tmp_path / "model")
    fitted("bpr").save(tmp_path / "model")
    with pytest.raises(InputError, match="another version"):
        model.recommend_all(cluster=cluster)
    with pytest.raises(InputError, match="Save it"):
        fitted("kgat").recommend_all(cluster=cluster)


def test_tasks_run_on_workers_and_results_are_ordered(cluster):
    with connect_cluster(cluster):
        assert list(map_on_workers(abs, range(-40, 0))) == list(range(40, 0, -1))
        assert os.getpid() not in set(map_on_workers(operator.call, [os.getpid] * 4))


def test_invalid_scheduler_url_raises_input_error():
    with pytest.raises(InputError, match="cannot be used"), connect_cluster("nonsense://"):
        pass


@pytest.mark.real_model
def test_real_model_outputs_on_workers_match_local_ones(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(local, "_BATCH_SIZE", 1)
    t5_directory = str(save_tiny_t5(tmp_path / "t5", T5ForConditionalGeneration))

    def run_models(cache_name):
        cache = CallCache(tmp_path / cache_name)
        chat = create_chat_model("HuggingFaceTB/SmolLM2-135M-Instruct", None)
        annotations = annotate_sessions([["Ground coffee", "Coffee maker"], ["Cake tin", "Flour"]], chat, cache)
        vectors = SentenceEmbedder(ENGLISH_EMBEDDER, cache, "auto").embed([f"lamp {number}" for number in range(600)])
        scores = create_t5_scorer(t5_directory, cache, "auto").score(
            [f"People {'good ' * count}" for count in range(60)]
        )
        return annotations, vectors, scores, chat._generator

    with connect_cluster(cluster):
        annotations, vectors, scores, local_generator = run_models("remote")
    assert local_generator is None
    assert annotations.output_token_count > 0
    expected_annotations, expected_vectors, expected_scores, _ = run_models("local")
    assert annotations.values == expected_annotations.values
    np.testing.assert_allclose(vectors, expected_vectors, atol=1e-5)
    np.testing.assert_allclose(scores, expected_scores, atol=1e-3)


def test_suspended_generator_does_not_send_other_work_to_its_cluster(cluster, fitted, tmp_path):
    fitted("prospects").save(tmp_path / "model")
    tables = whynext.load(tmp_path / "model").recommend_all_in_parts(reasons=False, cluster=cluster)
    next(tables)
    assert list(map_on_workers(operator.call, [os.getpid])) == [os.getpid()]
    tables.close()
