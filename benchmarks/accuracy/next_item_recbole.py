"""Trains one RecBole session model until early stopping or a CPU time limit, and saves its best epoch's top-k lists.

next_item.py runs it in RecBole's environment. It reads data/ and history.npy, and writes lists.npy.
"""

import sys
import time
import warnings

import numpy as np
import torch
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.trainer import Trainer
from recbole.utils import get_model, init_seed

warnings.simplefilter("ignore")
MODEL_NAME, BUDGET_SECONDS = sys.argv[1], 60 * float(sys.argv[2])
EARLY_STOPPING_EPOCHS, VALIDATION_QUERY_COUNT, K = 5, 4000, 20
SETTINGS = {
    "data_path": ".",
    "use_gpu": False,
    "load_col": {"inter": ["user_id", "item_id", "timestamp"]},
    # Few sequences are longer, and RecBole pads all of them, so its default of 50 would allow far fewer epochs.
    "MAX_ITEM_LIST_LENGTH": 20,
    "train_batch_size": 512,
    "learning_rate": 0.002,
    "eval_batch_size": 1000,
    "train_neg_sample_args": {"distribution": "uniform", "sample_num": 1} if MODEL_NAME == "FPMC" else None,
    "eval_args": {"split": {"LS": "valid_and_test"}, "order": "TO", "group_by": "user", "mode": "full"},
}
config = Config(MODEL_NAME, "data", config_dict=SETTINGS)
init_seed(0, reproducibility=False)
dataset = create_dataset(config)
train_loader, validation_loader, test_loader = data_preparation(config, dataset)
model = get_model(MODEL_NAME)(config, train_loader.dataset)
trainer = Trainer(config, model)
history = np.load("history.npy", allow_pickle=False)
users, items = (dataset.token2id(field, history[row]) for row, field in enumerate(("user_id", "item_id")))
# Item 0 is RecBole's padding item.
in_history = torch.zeros((dataset.user_num, dataset.item_num), dtype=torch.bool)
in_history[users, items], in_history[:, 0] = True, True


@torch.no_grad()
def rank_items(queries, allow_target: bool) -> torch.Tensor:
    """Return item IDs with the shape (queries, K). Items in the history are excluded, as they are for whynext.

    A validation target is in the history, so validation needs `allow_target`.
    """
    top_items = []
    for start in range(0, len(queries), 1000):
        batch = queries[start : start + 1000]
        excluded = in_history[batch["user_id"]]
        if allow_target:
            excluded[torch.arange(len(batch)), batch["item_id"]] = False
        top_items.append(model.eval().full_sort_predict(batch).masked_fill(excluded, -torch.inf).topk(K).indices)
    return torch.cat(top_items)


validation_queries = validation_loader.dataset.inter_feat[
    np.random.default_rng(0).permutation(len(validation_loader.dataset))[:VALIDATION_QUERY_COUNT]
]
start_time, ndcgs, best_state = time.process_time(), [], None
while True:
    trainer._train_epoch(train_loader, 0)
    hit_positions = (rank_items(validation_queries, True) == validation_queries["item_id"][:, None]).nonzero()[:, 1]
    ndcgs.append(float((1 / torch.log2(hit_positions + 2)).sum() / len(validation_queries)))
    cpu_seconds, best_epoch = time.process_time() - start_time, int(np.argmax(ndcgs)) + 1
    print(
        f"  {MODEL_NAME} epoch {len(ndcgs)}: validation NDCG@{K} {ndcgs[-1]:.4f} at {cpu_seconds:.0f} s",
        file=sys.stderr,
    )
    if best_epoch == len(ndcgs):
        best_state = {name: value.clone() for name, value in model.state_dict().items()}
    # The second condition holds if one more epoch of average duration would exceed the budget.
    if (stopped_early := len(ndcgs) - best_epoch >= EARLY_STOPPING_EPOCHS) or (
        cpu_seconds * (1 + 1 / len(ndcgs)) > BUDGET_SECONDS
    ):
        break
model.load_state_dict(best_state)
print(
    f"  {MODEL_NAME}: epoch {best_epoch} of {len(ndcgs)}, "
    f"{'stopped early' if stopped_early else 'out of time'}, {cpu_seconds / 60:.0f} min"
)
test_queries = test_loader.dataset.inter_feat
query_ids, target_ids = (
    dataset.id2token("user_id", test_queries["user_id"]),
    dataset.id2token("item_id", rank_items(test_queries, False)),
)
np.save("lists.npy", np.column_stack([query_ids, target_ids]))
