"""The validation set, training timer and stopping rules that whynext and the peers share in a time-to-accuracy race.

The peer environments import this module, so its only dependency is NumPy.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

# These paths are relative: each script runs in the directory of the prepared data.
INTERACTIONS_PATH = Path("rows.npz")
STOPPING_RULES_PATH = Path("rules.json")
LEARNING_CURVE_PATH = Path("curve.jsonl")
# The directory and the file stem of RecBole's atomic files.
RECBOLE_DATASET = Path("atomic")

# The label of a user-item pair. 0 means no interaction.
_TRAIN_LABEL = 1
_VALIDATION_LABEL = 2


class RaceMonitor:
    """Records Recall@`k` and the cumulative training time after each epoch. The timer starts at construction.

    Users and items are indexed from 0. `train_users` and `train_items` have one entry per interaction, in time order.
    """

    def __init__(self, k: int) -> None:
        arrays = np.load(INTERACTIONS_PATH)
        users = arrays["users"]
        items = arrays["items"]
        is_validation = arrays["is_validation"]
        self.train_users = users[~is_validation]
        self.train_items = items[~is_validation]
        self.user_count = users.max() + 1
        self.item_count = items.max() + 1
        self.validation_users = np.unique(users[is_validation])
        self.recalls: list[float] = []

        self._labels = np.zeros((len(self.validation_users), self.item_count), dtype=np.int8)
        mask = np.isin(users, self.validation_users)
        label_rows = np.searchsorted(self.validation_users, users[mask])
        self._labels[label_rows, items[mask]] = np.where(is_validation[mask], _VALIDATION_LABEL, _TRAIN_LABEL)
        self._k = k
        self._stopping_rules = json.loads(STOPPING_RULES_PATH.read_text())
        self._training_seconds = 0.0
        self._epoch_start = time.perf_counter()
        LEARNING_CURVE_PATH.write_text("")

    def list_recent_items(self, peer_item_ids: np.ndarray, max_length: int) -> list[np.ndarray]:
        """Return the last `max_length` training items of each validation user, as the peer's ids.

        `peer_item_ids` has shape (items,). It is 0 for the items that the peer does not know, which are skipped.
        """
        histories = (peer_item_ids[self.train_items[self.train_users == user]] for user in self.validation_users)
        return [history[history > 0][-max_length:] for history in histories]

    def record_epoch(self, compute_scores: Callable[[], np.ndarray]) -> bool:
        """Validate with the timer paused, append to the learning curve, and return whether training should stop.

        `compute_scores` returns an array of shape (validation users, items).
        """
        self._training_seconds += time.perf_counter() - self._epoch_start
        recall = self._compute_recall(compute_scores())
        self.recalls.append(recall)
        stop_reason = self._find_stop_reason()
        with LEARNING_CURVE_PATH.open("a") as file:
            print(json.dumps({"seconds": self._training_seconds, "recall": recall, "end": stop_reason}), file=file)
        print(f"  {len(self.recalls)}: {recall:.4f} at {self._training_seconds:.1f} s", file=sys.stderr)
        self._epoch_start = time.perf_counter()
        return stop_reason is not None

    def _compute_recall(self, scores: np.ndarray) -> float:
        """Return the mean Recall@k of `scores`, with each user's training items excluded."""
        sort_keys = np.where(self._labels == _TRAIN_LABEL, np.inf, -scores)
        top_items = np.argpartition(sort_keys, self._k, axis=1)[:, : self._k]
        hit_counts = (np.take_along_axis(self._labels, top_items, 1) == _VALIDATION_LABEL).sum(axis=1)
        relevant_counts = (self._labels == _VALIDATION_LABEL).sum(axis=1)
        return float(np.mean(hit_counts / relevant_counts))

    def _find_stop_reason(self) -> str | None:
        if self.recalls[-1] >= self._stopping_rules["goal"]:
            return "reached the goal"
        if len(self.recalls) - np.argmax(self.recalls) > self._stopping_rules["patience"]:
            return "stopped early"
        if self._training_seconds >= self._stopping_rules["seconds"]:
            return "ran out of time"
        return None
