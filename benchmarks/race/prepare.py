"""Encodes the training rows of one dataset, and holds out the validation rows that whynext and the peers share.

prepare.py DATA/ml-100k|DATA/beauty
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl
from course import INTERACTIONS_PATH, RECBOLE_DATASET

from whynext.data.vocabulary import Vocabulary
from whynext.io.readers.events import read_events
from whynext.io.readers.interactions import read_interactions, read_links, read_triples

VALIDATION_PAIR_FRACTION = 0.1
VALIDATION_SESSION_COUNT = 4000


def encode_ids(ids: pl.Series) -> np.ndarray:
    return Vocabulary.from_columns(ids).encode(ids)


def add_recbole_type(column: str) -> str:
    return f"{column}:token" if column.endswith("_id") else f"{column}:float"


def write_atomic_files(**tables: pl.DataFrame) -> None:
    """Write `tables` in RecBole's input format. Each keyword is a file extension."""
    RECBOLE_DATASET.mkdir()
    for suffix, table in tables.items():
        table.rename(add_recbole_type).write_csv(RECBOLE_DATASET / f"{RECBOLE_DATASET}.{suffix}", separator="\t")


def prepare_movielens(data_directory: Path, rng: np.random.Generator) -> None:
    """Hold out a random VALIDATION_PAIR_FRACTION of the user-item pairs."""
    pairs = read_interactions(data_directory / "train.inter").frame
    item_vocabulary = Vocabulary.from_columns(pairs["item"])
    users = encode_ids(pairs["user"])
    items = item_vocabulary.encode(pairs["item"])
    is_validation = rng.random(len(pairs)) < VALIDATION_PAIR_FRACTION
    np.savez(INTERACTIONS_PATH, users=users, items=items, is_validation=is_validation)
    links = read_links(data_directory / "ml-100k.link").frame
    links = links.select(item_id=item_vocabulary.encode(links["item"]), entity_id="entity")
    triples = read_triples(data_directory / "ml-100k.kg").frame
    write_atomic_files(
        inter=pl.DataFrame({"user_id": users[~is_validation], "item_id": items[~is_validation]}),
        link=links.filter(pl.col("item_id").is_in(items[~is_validation])),
        kg=triples.select(head_id="head", relation_id="relation", tail_id="tail"),
    )


def prepare_beauty(data_directory: Path, rng: np.random.Generator) -> None:
    """Hold out the last item of VALIDATION_SESSION_COUNT random sessions."""
    events = read_events(data_directory / "train.parquet").frame
    users = encode_ids(events["session"])
    items = encode_ids(events["item"])
    validation_users = rng.permutation(users.max() + 1)[:VALIDATION_SESSION_COUNT]
    is_validation = np.isin(users, validation_users) & events["session"].is_last_distinct().to_numpy()
    np.savez(INTERACTIONS_PATH, users=users, items=items, is_validation=is_validation)
    train_events = pl.DataFrame({"user_id": users[~is_validation], "item_id": items[~is_validation]})
    write_atomic_files(inter=train_events.with_row_index("timestamp"))


def main() -> None:
    data_directory = Path(sys.argv[1])
    prepare_dataset = {"ml-100k": prepare_movielens, "beauty": prepare_beauty}[data_directory.name]
    prepare_dataset(data_directory, np.random.default_rng(0))


if __name__ == "__main__":
    main()
