"""Installs each peer library in its own virtual environment, because their requirements conflict with whynext's."""

import os
import subprocess
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

PEERS_DIRECTORY = Path(__file__).resolve().parents[1] / ".peers"
CORE_COUNT = os.process_cpu_count()
# Retaining freed memory avoids page faults in the peers' large temporary tensors, and halves some of their times.
ALLOCATOR_VARIABLES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 * 2**30), "THP_MEM_ALLOC_ENABLE": "0"}
_LIBRARY_VARIABLES = {"CUDA_VISIBLE_DEVICES": "", "DGLBACKEND": "pytorch", "ORT_DISABLE_TELEMETRY": "1"}
# RecBole's and RecTools' requirements have no builds for whynext's Python version.
_PEER_PYTHON = os.environ.get("PEER_PYTHON", "python3.11")
_TORCH_REQUIREMENT = f"torch=={version('torch').partition('+')[0]}"
# Each string holds the arguments of one `pip install`. They run in order.
PIP_ARGUMENTS = {
    "recbole": [
        _TORCH_REQUIREMENT,
        "recbole==1.2.1 numpy==1.26.4 pandas==2.3.3 setuptools==80.9.0",
        "--no-deps dgl==1.0.0",
    ],
    "rectools": [_TORCH_REQUIREMENT, "rectools[torch]==0.19.0"],
    "implicit": ["implicit==0.7.3 pandas==3.1.2"],
}


def build_environment(thread_count: int) -> dict[str, str]:
    """Return the environment variables of a timed process, which are the same for whynext and the peers."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    thread_variables = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(thread_count))
    return inherited | ALLOCATOR_VARIABLES | _LIBRARY_VARIABLES | thread_variables


def _run_command(_title: str, *command: object) -> None:
    subprocess.run(command, check=True)


def install(peer: str, run_command: Callable[..., None] = _run_command) -> Path:
    """Install `peer` if necessary, and return the path of its Python executable.

    An environment is recreated if its installation was interrupted or used other requirements. `run_command` takes a
    progress title, followed by the command's arguments.
    """
    venv_directory = PEERS_DIRECTORY / peer
    python = venv_directory / "bin" / "python"
    marker_file = venv_directory / "installed.txt"
    requirements = "\n".join(PIP_ARGUMENTS[peer])
    if python.exists() and marker_file.exists() and marker_file.read_text() == requirements:
        return python
    run_command(f"Creating an environment for {peer}", _PEER_PYTHON, "-m", "venv", "--clear", venv_directory)
    for arguments in PIP_ARGUMENTS[peer]:
        run_command(f"Installing {arguments}", python, "-m", "pip", "install", *arguments.split())
    marker_file.write_text(requirements)
    return python
