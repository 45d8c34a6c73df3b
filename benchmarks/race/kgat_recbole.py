"""Trains RecBole's KGAT, with the original paper's layers and RecBole's defaults, to its early stop."""

import itertools

import dgl
import numpy as np
import torch
from course import RECBOLE_DATASET, RaceMonitor
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.data.interaction import Interaction
from recbole.model.knowledge_aware_recommender.kgat import KGAT
from recbole.trainer import KGATTrainer
from recbole.utils import init_seed

# RecBole passes `preserve_nodes`, which DGL has replaced with `relabel_nodes`.
edge_subgraph = dgl.edge_subgraph
dgl.edge_subgraph = lambda graph, edges, preserve_nodes: edge_subgraph(graph, edges, relabel_nodes=not preserve_nodes)

settings = {"data_path": ".", "use_gpu": False, "kg_reverse_r": True, "eval_args": {"split": {"RS": [1, 0, 0]}}}
config = Config("KGAT", str(RECBOLE_DATASET), config_dict=settings | {"layers": [64, 32, 16]})
init_seed(0, reproducibility=False)
batches = data_preparation(config, dataset := create_dataset(config))[0]
monitor = RaceMonitor(k=20)
model = KGAT(config, batches._dataset)
trainer = KGATTrainer(config, model)


@torch.no_grad()
def compute_scores() -> np.ndarray:
    users = Interaction({"user_id": torch.tensor(dataset.token2id("user_id", monitor.validation_users.astype(str)))})
    scores = np.full((len(monitor.validation_users), monitor.item_count), -np.inf)
    peer_scores = model.eval().full_sort_predict(users).view(len(users), -1).numpy()
    scores[:, dataset.field2id_token["item_id"][1:].astype(int)] = peer_scores[:, 1:]
    return scores


for epoch in itertools.count():
    trainer._train_epoch(batches, epoch)
    if monitor.record_epoch(compute_scores):
        break
