"""Business records in, a knowledge graph, and recommendations with reasons out.

`fit_sessions`, `fit_prospects` and `fit_graph` train a `Recommender`, and `load` opens a saved one.

Example:
    >>> import whynext
    >>> model = whynext.fit_prospects("invoices.csv")
    >>> model.recommend("Alder Dairy", k=5)
    >>> model.save("model")
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from whynext.errors import InputError
from whynext.utils import fork  # noqa: F401  # Registers the fork hooks.

# Dependencies read these when they are imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# By default PyTorch's idle threads busy-wait, which triples a fit's time when another process needs a core.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")
# Huge pages for large tensors, which otherwise spend much of a step on page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

if TYPE_CHECKING:
    from whynext.api.fit import fit_graph, fit_prospects, fit_sessions
    from whynext.api.recommender import Recommender, load
    from whynext.api.standalone import audit_report, inspect, tune_scorer

    __version__: str

__all__ = [
    "InputError",
    "Recommender",
    "audit_report",
    "fit_graph",
    "fit_prospects",
    "fit_sessions",
    "inspect",
    "load",
    "tune_scorer",
]

# Each name is imported on first access, so that `import whynext` and `--help` load no numerical library.
_MODULE_BY_NAME = {
    "Recommender": "whynext.api.recommender",
    "audit_report": "whynext.api.standalone",
    "fit_graph": "whynext.api.fit",
    "fit_prospects": "whynext.api.fit",
    "fit_sessions": "whynext.api.fit",
    "inspect": "whynext.api.standalone",
    "load": "whynext.api.recommender",
    "tune_scorer": "whynext.api.standalone",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        from importlib.metadata import version

        return version("whynext")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'whynext' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    """List the public API, including the names that are not imported yet, and the module's special attributes."""
    special_names = [name for name in globals() if name.startswith("__")]
    return sorted({*__all__, *special_names, "__version__"})
