"""Data-parallel training under torchrun, with two processes on the loopback interface."""

import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch

import whynext
from whynext.data.samples import generate_invoices, generate_shop
from whynext.models.nn import distributed


def run_distributed_fit(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
    command += ["--master-port", str(port), "-m", "whynext", "fit", *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


@pytest.mark.skipif(sys.platform != "linux", reason="The loopback interface is named lo only on Linux.")
@pytest.mark.parametrize("job", ["sessions", "prospects"])
def test_two_process_training_approximates_single_process_training_without_dropout(job, tmp_path):
    data_path = tmp_path / "rows.csv"
    interactions = generate_shop(500)[0] if job == "sessions" else generate_invoices()
    interactions.write_csv(data_path)
    config_path = tmp_path / "config.toml"
    config_path.write_text("device = 'cpu'\nranker = false\n[training]\nmax_epochs = 3\ndropout = 0")
    model_directory = tmp_path / "model"

    process = run_distributed_fit(job, data_path, "--config", config_path, "--out", model_directory)
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("Saved the model") == 1

    expected = getattr(whynext, f"fit_{job}")(data_path, config=config_path).artifact
    actual = whynext.load(model_directory).artifact
    expected_vectors = expected.arrays["vectors"].ravel()
    actual_vectors = actual.arrays["vectors"].ravel()
    assert np.corrcoef(expected_vectors, actual_vectors)[0, 1] > 0.97
    assert not np.array_equal(expected_vectors, actual_vectors)
    expected_ndcg = expected.manifest["validation"][-1]["ndcg"]
    assert actual.manifest["validation"][-1]["ndcg"] == pytest.approx(expected_ndcg, rel=0.1)


def test_more_processes_than_gpus_raises_input_error(monkeypatch):
    for name, value in {"WORLD_SIZE": "99", "LOCAL_WORLD_SIZE": "99", "TORCHELASTIC_RUN_ID": "run"}.items():
        monkeypatch.setenv(name, value)
    with (
        pytest.raises(whynext.InputError, match="more processes here than GPUs"),
        distributed.join_process_group(torch.device("cuda")),
    ):
        pass
