"""Tunes one RecBole model's learning rate and epoch count within a time budget, then trains it on all pairs.

baselines.py runs it in RecBole's environment. It reads data/ and users.npy, and writes scores.npy.
"""

import sys
import time
import warnings

import numpy as np
import torch
from recbole.config import Config
from recbole.data import create_dataset
from recbole.data.dataloader import TrainDataLoader
from recbole.data.interaction import Interaction
from recbole.sampler import Sampler
from recbole.trainer import Trainer
from recbole.utils import get_model, init_seed

warnings.simplefilter("ignore")
MODEL_NAME, BUDGET_SECONDS, SEED = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
LEARNING_RATES, EARLY_STOPPING_EPOCHS, VALIDATION_USER_COUNT, K = (0.003, 0.01), 5, 150, 20
# "held" is 1 for a validation pair, and "facts" lists an item's attributes.
COLUMNS = {"inter": ["user_id", "item_id", "held"], "item": ["item_id", "facts"]}
if MODEL_NAME == "KGCN":
    COLUMNS = {"inter": COLUMNS["inter"], "kg": ["head_id", "relation_id", "tail_id"], "link": ["item_id", "entity_id"]}
# The embedding size, negative count, AutoInt layer count and KGCN depth are the paper's.
SETTINGS = {
    "data_path": ".",
    "use_gpu": False,
    "load_col": COLUMNS,
    "embedding_size": 64,
    "n_layers": 3,
    "n_iter": 1,
    "train_batch_size": 4096,
    "train_neg_sample_args": {"distribution": "uniform", "sample_num": 4},
    "eval_args": {"mode": "full"},
    "metrics": ["Recall"],
    "valid_metric": "Recall@10",
}
config = Config(MODEL_NAME, "data", config_dict=SETTINGS)
dataset = create_dataset(config)
dataset._change_feat_format()
users, items, is_validation = (dataset.inter_feat[column].numpy() for column in ("user_id", "item_id", "held"))
ALL_ITEMS = torch.arange(dataset.item_num)


def train_epochs(rows: np.ndarray, learning_rate: float):
    """Train a new model on the interactions at `rows`, and yield it after each epoch."""
    init_seed(SEED, reproducibility=False)
    config["learning_rate"] = learning_rate
    subset = dataset.copy(dataset.inter_feat[rows])
    model = get_model(MODEL_NAME)(config, subset)
    batches = TrainDataLoader(config, subset, Sampler("train", subset).set_phase("train"), shuffle=True)
    trainer = Trainer(config, model)
    while True:
        trainer._train_epoch(batches, 0)
        yield model.eval()


@torch.no_grad()
def score_users(model, user_ids: np.ndarray) -> np.ndarray:
    """Return scores with the shape (users, items), indexed by RecBole's item IDs."""
    batches = (Interaction({"user_id": torch.full_like(ALL_ITEMS, user), "item_id": ALL_ITEMS}) for user in user_ids)
    return np.stack([model.predict(dataset.join(batch)).numpy() for batch in batches])


# 1 marks a training pair or RecBole's padding item, which are excluded from ranking. 2 marks a validation pair.
labels = np.zeros((dataset.user_num, dataset.item_num), dtype=np.int8)
labels[users, items], labels[:, 0] = 1 + is_validation, 1
queries = np.random.default_rng(0).permutation(np.unique(users[is_validation > 0]))[:VALIDATION_USER_COUNT]
trials = []
for learning_rate in LEARNING_RATES:
    start_time, recalls = time.perf_counter(), []
    for model in train_epochs(np.flatnonzero(is_validation == 0), learning_rate):
        top_items = np.argsort(np.where(labels[queries] == 1, np.inf, -score_users(model, queries)), axis=1)[:, :K]
        recalls.append(
            np.mean((np.take_along_axis(labels[queries], top_items, 1) == 2).sum(1) / (labels[queries] == 2).sum(1))
        )
        stopped_early = len(recalls) - np.argmax(recalls) > EARLY_STOPPING_EPOCHS
        if stopped_early or time.perf_counter() - start_time > BUDGET_SECONDS / len(LEARNING_RATES):
            break
    trials.append((max(recalls), learning_rate, int(np.argmax(recalls)) + 1, len(recalls), stopped_early))
best_recall, learning_rate, best_epoch, epoch_count, stopped_early = max(trials)
print(
    f"  {MODEL_NAME}: rate {learning_rate}, epoch {best_epoch} of {epoch_count}, "
    f"{'stopped early' if stopped_early else 'out of time'}",
    flush=True,
)
model = next(
    epoch_model
    for epoch, epoch_model in enumerate(train_epochs(np.arange(len(users)), learning_rate), 1)
    if epoch == best_epoch
)
# Maps whynext's item rows to RecBole's item IDs.
item_ids = dataset.token2id("item_id", np.arange(dataset.item_num - 1).astype(str))
np.save("scores.npy", score_users(model, dataset.token2id("user_id", np.load("users.npy").astype(str)))[:, item_ids])
