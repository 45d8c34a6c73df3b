"""Fine-tunes a plausibility model's LoRA adapters on labeled statements."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from whynext.llm.scorers.lora import LoraAdapters
from whynext.llm.scorers.t5 import T5Scorer
from whynext.models.training.loop import train_model
from whynext.settings import TrainingSettings
from whynext.utils.progress import create_progress_bar

_BATCH_SIZE = 16
_BUCKET_SIZE = 8 * _BATCH_SIZE


def train_adapters(
    scorer: T5Scorer,
    paraphrase_groups: Sequence[Sequence[str]],
    labels: np.ndarray,
    validate: Callable[[], float],
    max_epochs: int,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """Attach adapters to `scorer.model`, and train them with binary cross-entropy and early stopping.

    Args:
        scorer: The untuned scorer.
        paraphrase_groups: One or more statements for each example. Each epoch samples one of them.
        labels: Whether each example is accepted, of shape (len(paraphrase_groups),).
        validate: Returns the validation score of the current weights. Higher is better.
        max_epochs: The maximum number of epochs.
        rng: Samples the paraphrases and the batch order.

    Returns:
        The best epoch's adapter weights, or an empty dictionary if the untuned model has the best validation score.
    """
    adapters = LoraAdapters(scorer.model)
    targets = torch.tensor(labels, dtype=torch.float32)

    def iterate_losses() -> Iterator[tuple[str, Tensor]]:
        statements = [group[int(rng.integers(len(group)))] for group in paraphrase_groups]
        batches = _sample_bucketed_batches(statements, rng)
        with create_progress_bar("This epoch", len(statements), "pairs") as progress_bar:
            for batch_index in rng.permutation(len(batches)):
                rows = batches[batch_index].tolist()
                log_odds = scorer.compute_log_odds([statements[row] for row in rows])
                yield "label", functional.binary_cross_entropy_with_logits(log_odds, targets[rows].to(log_odds))
                progress_bar.update(len(rows))

    settings = TrainingSettings(learning_rate=1e-3, averaging=0.95, max_epochs=max_epochs, patience=2)
    best_epoch = train_model(
        adapters, iterate_losses, settings, title="Tuning the scorer", validate=validate, may_skip=True
    )
    return adapters.to_arrays() if best_epoch else {}


def _sample_bucketed_batches(statements: list[str], rng: np.random.Generator) -> list[np.ndarray]:
    """Return batches of indices into `statements`: shuffled, then sorted by length within buckets to reduce padding."""
    order = rng.permutation(len(statements))
    lengths = np.array(list(map(len, statements)))
    bucket_ids = np.arange(len(order)) // _BUCKET_SIZE
    order = order[np.lexsort([lengths[order], bucket_ids])]
    return np.split(order, range(_BATCH_SIZE, len(order), _BATCH_SIZE))
