"""Times one epoch of whynext's SASRec with RecTools' hyperparameters or, given the argument `defaults`, its own."""

import sys
from functools import partial

import common
import numpy as np

from whynext.data.sequences import Sequences
from whynext.models.rigrec import NextItemModel
from whynext.models.training.loop import train_model
from whynext.settings import SequenceTrainingSettings
from whynext.utils.randomness import seed_everything


def build_rectools_settings(sessions: Sequences) -> SequenceTrainingSettings:
    """Return the settings that match RecTools', including its number of steps per epoch."""
    return SequenceTrainingSettings(
        width=common.EMBEDDING_DIM,
        blocks=common.SASREC_BLOCKS,
        max_length=common.SASREC_MAX_LENGTH,
        dropout=common.SASREC_DROPOUT,
        negatives=common.SASREC_NEGATIVES,
        batch_tokens=round(common.SASREC_BATCH_SIZE * sessions.lengths.mean()),
    )


def time_epoch(
    sessions: Sequences, item_count: int, settings: SequenceTrainingSettings, rng: np.random.Generator
) -> float:
    """Return the seconds of one training epoch of a new model without item text."""
    empty_text_embeddings = np.zeros((item_count, 0), dtype=np.float32)
    model = NextItemModel("sasrec", empty_text_embeddings, 0, settings)
    iterate_losses = partial(model.iterate_epoch_losses, sessions, rng)
    return common.measure_seconds(lambda: train_model(model, iterate_losses, settings, title="SASRec", epochs=1))


def main() -> None:
    rng = seed_everything(0)
    arrays = np.load(common.SESSIONS_PATH)
    sessions = Sequences.from_events(arrays["session"], arrays["item"], arrays["session"].max() + 1)
    item_count = arrays["item"].max() + 1
    settings = SequenceTrainingSettings() if "defaults" in sys.argv else build_rectools_settings(sessions)
    time_epoch(sessions[: common.WARM_UP_SESSIONS], item_count, settings, rng)
    epoch_seconds = time_epoch(sessions, item_count, settings, rng)
    common.write_result(epoch=epoch_seconds, targets=int((sessions.lengths - 1).sum()))


if __name__ == "__main__":
    main()
