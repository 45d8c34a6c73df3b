"""Times RecBole's KGAT through its own data loader and training loop."""

import common
import dgl
import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.model.knowledge_aware_recommender.kgat import KGAT
from recbole.trainer import Trainer
from recbole.utils import KGDataLoaderState, init_seed

# RecBole passes `preserve_nodes`, which DGL has replaced with `relabel_nodes`.
edge_subgraph = dgl.edge_subgraph
dgl.edge_subgraph = lambda graph, edges, preserve_nodes: edge_subgraph(graph, edges, relabel_nodes=not preserve_nodes)

settings = {
    "data_path": ".",
    "use_gpu": False,
    "kg_reverse_r": True,
    "eval_args": {"split": {"RS": [1, 0, 0]}},
    "embedding_size": common.EMBEDDING_DIM,
    "kg_embedding_size": common.EMBEDDING_DIM,
    "layers": list(common.KGAT_LAYERS),
    "mess_dropout": common.KGAT_DROPOUT,
    "train_batch_size": common.KGAT_BATCH_SIZE * common.KGAT_NEGATIVES,  # RecBole counts each negative as a row.
    "train_neg_sample_args": {"distribution": "uniform", "sample_num": common.KGAT_NEGATIVES},
}
config = Config("KGAT", str(common.RECBOLE_DATASET), config_dict=settings)
init_seed(0, reproducibility=False)
batches = data_preparation(config, create_dataset(config))[0]
batches.set_mode(KGDataLoaderState.RS)
model = KGAT(config, batches._dataset)

# Refreshing first leaves the attention matrix coalesced, as it is in every epoch after the first.
with torch.no_grad():
    refresh_seconds = common.measure_seconds(model.update_attentive_A, common.TIMED_REFRESHES)
step_timer = common.StepTimer()
Trainer(config, model)._train_epoch(step_timer.time_batches(batches), 0)  # The ranking phase of KGATTrainer.
common.write_result(
    step=step_timer.compute_median_seconds(),
    refresh=refresh_seconds,
    steps=len(batches.general_dataloader),
    edges=len(model.all_hs),
)
