"""Times the ranking step and the attention update of whynext's KGAT, through its own training loop."""

import common
import numpy as np
import torch

from whynext.linalg.sparse import count_pairs
from whynext.models.kgat import Kgat, TripleIndex
from whynext.models.training.loop import train_model
from whynext.settings import KgTrainingSettings
from whynext.utils.randomness import seed_everything

INITIAL_EMBEDDING_STD = 0.1

settings = KgTrainingSettings(
    width=common.EMBEDDING_DIM,
    layers=common.KGAT_LAYERS,
    batch_size=common.KGAT_BATCH_SIZE,
    dropout=common.KGAT_DROPOUT,
    negatives=common.KGAT_NEGATIVES,
)
rng = seed_everything(0)
arrays = np.load(common.GRAPH_PATH)
triples = arrays["triples"]
node_count = int(arrays["nodes"])
relation_count = int(triples[:, 1].max()) + 1
user_items = count_pairs(*arrays["pairs"].T, tuple(arrays["shape"]))
graph = TripleIndex(triples, node_count, relation_count, torch.device("cpu"))
model = Kgat(torch.randn(node_count, settings.width) * INITIAL_EMBEDDING_STD, graph, settings)

refresh_seconds = common.measure_seconds(model.update_attention, common.TIMED_REFRESHES)
step_timer = common.StepTimer()
ranking_losses = ((name, loss) for name, loss in model.iterate_epoch_losses(user_items, rng) if name == "ranking")
train_model(model, lambda: step_timer.time_batches(ranking_losses), settings, title="KGAT", epochs=1)
common.write_result(step=step_timer.compute_median_seconds(), refresh=refresh_seconds, edges=len(graph.heads))
