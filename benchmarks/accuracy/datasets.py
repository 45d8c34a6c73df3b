"""Loads each public dataset of docs/benchmarks.md as a fit function and its test pairs."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import polars as pl

import whynext

PAIR_COLUMNS = ["supplier", "buyer"]
IOWA_ATTRIBUTES = ["category", "buyer_city"]
IOWA_TEST_START_MONTH = "2022-09"
TEST_PAIR_FRACTION = 0.1
TEST_SESSION_DIVISOR = 10


@dataclass(frozen=True)
class Task:
    """A fit function bound to its training data, the `query` and `target` test pairs, and the metric cutoff."""

    fit: partial[whynext.Recommender]
    test_pairs: pl.DataFrame
    k: int = 20


def read_string_csv(path: Path, **options) -> pl.DataFrame:
    """Read a CSV file with every column as a string."""
    return pl.read_csv(path, infer_schema=False, **options)


def _select_test_pairs(pairs: pl.DataFrame, train: pl.DataFrame) -> pl.DataFrame:
    """Return the `pairs` whose supplier and buyer both occur in `train`, as `query` and `target`."""
    is_in_train = [pl.col(column).is_in(train[column].unique().implode()) for column in PAIR_COLUMNS]
    return pairs.filter(*is_in_train).select(query="supplier", target="buyer")


def _load_beauty(directory: Path) -> Task:
    fit = partial(
        whynext.fit_sessions,
        directory / "train.parquet",
        directory / "items.parquet",
        intentions=directory / "intentions.jsonl",
    )
    return Task(fit, read_string_csv(directory / "test.csv"), k=10)


def _load_iowa(directory: Path) -> Task:
    fit = partial(whynext.fit_prospects, directory / "train.parquet", attributes=IOWA_ATTRIBUTES)
    return Task(fit, read_string_csv(directory / "test.csv"))


def _load_iowa_september(directory: Path) -> Task:
    """Temporal split: the test pairs are those that first occur in or after `IOWA_TEST_START_MONTH`."""
    invoices = pl.read_parquet(directory / "train.parquet")
    train = invoices.filter(pl.col("date").cast(pl.String) < IOWA_TEST_START_MONTH)
    new_pairs = invoices.select(PAIR_COLUMNS).unique().join(train, on=PAIR_COLUMNS, how="anti")
    fit = partial(whynext.fit_prospects, train, attributes=IOWA_ATTRIBUTES)
    return Task(fit, _select_test_pairs(new_pairs, train))


def _load_korea(directory: Path) -> Task:
    fit = partial(whynext.fit_prospects, directory / "train.csv", attributes=["product_class"])
    return Task(fit, read_string_csv(directory / "test.csv"))


def _load_transactions(directory: Path) -> Task:
    """Random split: hold out `TEST_PAIR_FRACTION` of the distinct (supplier, buyer) pairs."""
    transactions = read_string_csv(directory / "transactions.csv.gz")
    pairs = transactions.select(PAIR_COLUMNS).unique().sort(PAIR_COLUMNS)
    holdout = pairs.sample(fraction=TEST_PAIR_FRACTION, seed=0)
    train = transactions.join(holdout, on=PAIR_COLUMNS, how="anti")
    return Task(partial(whynext.fit_prospects, train), _select_test_pairs(holdout, train))


def _load_online_retail(directory: Path) -> Task:
    """Hold out the last event of each of the latest sessions, unless it is the session's only event."""
    events = pl.read_parquet(directory / "events.parquet").sort("timestamp", "session_id", "position")
    session_ids = events["session_id"].unique(maintain_order=True)
    test_session_ids = session_ids.tail(len(session_ids) // TEST_SESSION_DIVISOR)
    is_holdout = (
        pl.col("session_id").is_in(test_session_ids.implode())
        & pl.col("session_id").is_last_distinct()
        & (pl.len().over("session_id") > 1)
    )
    fit = partial(whynext.fit_sessions, events.filter(~is_holdout), directory / "items.parquet")
    return Task(fit, events.filter(is_holdout).select(query="session_id", target="item_id"))


def _load_ml_100k(directory: Path) -> Task:
    fit = partial(whynext.fit_graph, directory / "train.inter", directory / "ml-100k.kg", directory / "ml-100k.link")
    return Task(fit, read_string_csv(directory / "test.csv"))


def _read_adjacency_lists(*paths: Path) -> pl.DataFrame:
    """Read `user` and `item` pairs from files in KGAT's format: each line is a user, then that user's items."""
    rows = [line.split() for path in paths for line in path.read_text().splitlines()]
    pairs = [(user, item) for user, *items in rows for item in items]
    return pl.DataFrame(pairs, ["user", "item"], orient="row")


def _load_ml_1m(directory: Path) -> Task:
    triples = read_string_csv(
        directory / "kg_final.txt", separator=" ", has_header=False, new_columns=["head", "relation", "tail"]
    )
    train = _read_adjacency_lists(directory / "train.txt", directory / "valid.txt")
    test = _read_adjacency_lists(directory / "test.txt")
    return Task(partial(whynext.fit_graph, train, triples), test.select(query="user", target="item"))


_LOADERS: dict[str, Callable[[Path], Task]] = {
    "beauty": _load_beauty,
    "iowa": _load_iowa,
    "iowa-september": _load_iowa_september,
    "korea": _load_korea,
    "ml-100k": _load_ml_100k,
    "ml-1m": _load_ml_1m,
    "nhs": _load_transactions,
    "online-retail": _load_online_retail,
    "us-subawards": _load_transactions,
}


def load_task(data_directory: Path, name: str) -> Task:
    """Load the dataset `name` from its subdirectory of `data_directory`. "iowa-september" uses that of "iowa"."""
    return _LOADERS[name](data_directory / name.removesuffix("-september"))


def build_parser(description: str, default_names: list[str]) -> argparse.ArgumentParser:
    """Return a parser with the arguments that the accuracy scripts share: DATA, NAME and --seeds."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, metavar="DATA", help="a folder with a folder for each data set")
    parser.add_argument(
        "names", nargs="*", default=default_names, metavar="NAME", help=f"default: {' '.join(default_names)}"
    )
    parser.add_argument("--seeds", type=int, default=3)
    return parser


def format_metric(name: str, k: int, values: pl.Series) -> str:
    """Format the mean and standard deviation of `values`, which holds one value per seed."""
    return f"{name}@{k} {values.mean():.4f} ± {values.std() or 0:.4f}"
