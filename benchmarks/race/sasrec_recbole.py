"""Trains RecBole's SASRec with its defaults, which have width 64 and the full softmax, to its early stop."""

import numpy as np
import torch
from course import RECBOLE_DATASET, RaceMonitor
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.model.sequential_recommender.sasrec import SASRec
from recbole.trainer import Trainer
from recbole.utils import init_seed
from torch.nn.utils.rnn import pad_sequence

settings = {
    "data_path": ".",
    "use_gpu": False,
    "load_col": {"inter": ["user_id", "item_id", "timestamp"]},
    "train_neg_sample_args": None,
    "eval_args": {"split": {"RS": [1, 0, 0]}, "order": "TO"},
}
config = Config("SASRec", str(RECBOLE_DATASET), config_dict=settings)
init_seed(0, reproducibility=False)
batches = data_preparation(config, dataset := create_dataset(config))[0]
monitor = RaceMonitor(k=10)
model = SASRec(config, batches._dataset)
trainer = Trainer(config, model)


@torch.no_grad()
def compute_scores() -> np.ndarray:
    item_indices = dataset.field2id_token["item_id"][1:].astype(int)
    peer_item_ids = np.zeros(monitor.item_count, dtype=int)
    peer_item_ids[item_indices] = np.arange(1, len(item_indices) + 1)
    histories = list(map(torch.from_numpy, monitor.list_recent_items(peer_item_ids, config["MAX_ITEM_LIST_LENGTH"])))
    batch = {
        "item_id_list": pad_sequence(histories, batch_first=True),
        "item_length": torch.tensor([*map(len, histories)]),
    }
    scores = np.full((len(histories), monitor.item_count), -np.inf, dtype=np.float32)
    scores[:, item_indices] = model.eval().full_sort_predict(batch)[:, 1:]
    return scores


trainer._train_epoch(batches, 0)
while not monitor.record_epoch(compute_scores):
    trainer._train_epoch(batches, 0)
