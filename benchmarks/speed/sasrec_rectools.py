"""Times one epoch of RecTools' SASRecModel, without the data preparation that its `fit` begins with."""

import time

import common
import numpy as np
import pandas as pd
from pytorch_lightning import Callback, Trainer, seed_everything
from rectools import Columns
from rectools.dataset import Dataset
from rectools.models import SASRecModel
from rectools.models.nn.item_net import IdEmbeddingsItemNet


class EpochTimer(Callback):
    def on_train_epoch_start(self, *_: object) -> None:
        self.start, self.target_count = time.perf_counter(), 0

    def on_train_batch_start(self, _trainer: Trainer, _module: object, batch: dict, _batch_index: int) -> None:
        self.target_count += int(batch["y"].count_nonzero())

    def on_train_epoch_end(self, *_: object) -> None:
        common.write_result(epoch=time.perf_counter() - self.start, targets=self.target_count)


def create_quiet_trainer() -> Trainer:
    disabled = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return Trainer(accelerator="cpu", devices=1, max_epochs=1, callbacks=[EpochTimer()], **disabled)


def time_epoch(events: pd.DataFrame) -> None:
    SASRecModel(
        n_factors=common.EMBEDDING_DIM,
        n_blocks=common.SASREC_BLOCKS,
        n_heads=1,
        session_max_len=common.SASREC_MAX_LENGTH,
        dropout_rate=common.SASREC_DROPOUT,
        loss="sampled_softmax",
        n_negatives=common.SASREC_NEGATIVES,
        batch_size=common.SASREC_BATCH_SIZE,
        item_net_block_types=(IdEmbeddingsItemNet,),
        get_trainer_func=create_quiet_trainer,
    ).fit(Dataset.construct(events))


seed_everything(0)
data = np.load(common.SESSIONS_PATH)
events = pd.DataFrame({Columns.User: data["session"], Columns.Item: data["item"], Columns.Weight: 1.0})
events[Columns.Datetime] = pd.to_datetime(events.index, unit="s")
time_epoch(events[events[Columns.User] < common.WARM_UP_SESSIONS])
time_epoch(events)
