"""Trains RecTools' SASRec, with sampled softmax and otherwise its defaults at width 64, to its early stop."""

import numpy as np
import pandas as pd
import torch
from course import RaceMonitor
from pytorch_lightning import Callback, LightningModule, Trainer, seed_everything
from rectools import Columns
from rectools.dataset import Dataset
from rectools.models import SASRecModel
from rectools.models.nn.item_net import IdEmbeddingsItemNet

MAX_LENGTH = 50


class ValidationCallback(Callback):
    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.should_stop = monitor.record_epoch(lambda: compute_scores(module.torch_model.eval()))
        module.train()


@torch.no_grad()
def compute_scores(backbone: torch.nn.Module) -> np.ndarray:
    item_id_map = model.data_preparator.item_id_map
    # RecTools' item 0 is padding.
    item_indices = item_id_map.external_ids[1:].astype(int)
    peer_item_ids = np.zeros(monitor.item_count, dtype=int)
    peer_item_ids[item_indices] = np.arange(1, item_id_map.size)
    padded = np.zeros((len(monitor.validation_users), MAX_LENGTH), dtype=np.int64)
    for row, history in zip(padded, monitor.list_recent_items(peer_item_ids, MAX_LENGTH), strict=True):
        row[MAX_LENGTH - len(history) :] = history
    item_embeddings = backbone.item_model.get_all_embeddings()
    scores = np.full((len(padded), monitor.item_count), -np.inf, dtype=np.float32)
    scores[:, item_indices] = (
        backbone.encode_sessions({"x": torch.from_numpy(padded)}, item_embeddings)[:, -1] @ item_embeddings[1:].T
    )
    return scores


def create_quiet_trainer() -> Trainer:
    disabled = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return Trainer(accelerator="cpu", devices=1, max_epochs=-1, callbacks=[ValidationCallback()], **disabled)


seed_everything(0)
monitor = RaceMonitor(k=10)
events = pd.DataFrame({Columns.User: monitor.train_users, Columns.Item: monitor.train_items, Columns.Weight: 1.0})
events[Columns.Datetime] = pd.to_datetime(events.index, unit="s")
model = SASRecModel(
    n_factors=64,
    n_blocks=2,
    n_heads=1,
    session_max_len=MAX_LENGTH,
    loss="sampled_softmax",
    n_negatives=128,
    item_net_block_types=(IdEmbeddingsItemNet,),
    get_trainer_func=create_quiet_trainer,
)
model.fit(Dataset.construct(events))
