"""Times RecTools' SASRec on one new session at a time. Latency is independent of the weights, so it trains one step."""

import itertools
import json
import logging
import sys
import time
import warnings
from pathlib import Path

import pandas as pd
from pytorch_lightning import Trainer
from rectools import Columns
from rectools.dataset import Dataset
from rectools.models import SASRecModel
from rectools.models.nn.item_net import IdEmbeddingsItemNet

MAX_LENGTH = 50
WARM_UP_QUERY_COUNT = 20


def build_dataset(sessions: list[list[int]]) -> Dataset:
    rows = [(user, item) for user, items in enumerate(sessions) for item in items]
    events = pd.DataFrame(rows, columns=[Columns.User, Columns.Item])
    return Dataset.construct(events.assign(**{Columns.Weight: 1.0, Columns.Datetime: pd.to_datetime(events.index)}))


def create_one_step_trainer() -> Trainer:
    return Trainer(accelerator="cpu", max_steps=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)


def time_query(items: list[int]) -> float:
    """Return the seconds to recommend for a new session of `items`, including the Dataset that RecTools requires."""
    start = time.perf_counter()
    model.recommend(users=[0], dataset=build_dataset([items]), k=10, filter_viewed=True)
    return time.perf_counter() - start


warnings.simplefilter("ignore")
logging.disable(logging.INFO)
exchange_path = Path(sys.argv[1])
request = json.loads(exchange_path.read_text())
model = SASRecModel(
    n_factors=64,
    n_blocks=2,
    n_heads=1,
    session_max_len=MAX_LENGTH,
    loss="sampled_softmax",
    item_net_block_types=(IdEmbeddingsItemNet,),
    get_trainer_func=create_one_step_trainer,
)
# These sessions contain every item, so RecTools ranks as many items as whynext does.
model.fit(build_dataset([[item, (item + 1) % request["items"]] for item in range(request["items"])]))
for items in request["sessions"][-WARM_UP_QUERY_COUNT:]:
    time_query(items)
latencies = []
query_cycle = itertools.cycle(request["sessions"])
deadline = time.perf_counter() + request["seconds"]
while time.perf_counter() < deadline:
    latencies.append(time_query(next(query_cycle)))
exchange_path.write_text(json.dumps(latencies))
