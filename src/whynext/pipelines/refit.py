"""The interface for refitting a saved model with other settings, without calling any language model."""

from typing import Any, Protocol

from scipy import sparse

from whynext.inference.engine import Engine

NO_RERANKER_ABLATION = "model alone"
type Ablations = dict[str, tuple[str, dict[str, Any]]]
"""By name of each ablation: the label of the component that it tests, and its changes to the settings."""


class Refitter(Protocol):
    """Fits variants of one model on its own training data."""

    def hold_out(self) -> sparse.csr_array:
        """Exclude some pairs from later calls of `fit`, and return them as a matrix of shape (queries, targets)."""

    def fit(self, changes: dict[str, Any]) -> Engine:
        """Return a model that is fitted with `changes` to the settings."""

    def list_ablations(self) -> Ablations:
        """Return the ablations that apply to the model."""


def disable_reranker(settings: Any, ablations: Ablations) -> Ablations:
    """Return `ablations` with the reranker turned off, preceded by the ablation of the reranker itself, if any."""
    if settings.model == "none":
        return {}
    if settings.ranker:
        ablations = {NO_RERANKER_ABLATION: ("The ranker", {}), **ablations}
    return {name: (component, changes | {"ranker": False}) for name, (component, changes) in ablations.items()}
