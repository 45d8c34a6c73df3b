"""Exact session counts for explanations. They come from the saved sessions, so they need no training rows."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import sparse

from whynext.data.sequences import Sequences
from whynext.data.sessions import SessionMetadata
from whynext.graph.paths import NO_NODE
from whynext.linalg.sparse import count_pairs, expand_counts, get_entry_rows, split_row_blocks

TREND_DAYS = 30
_ARRAYS_PER_BLOCK = 8


class PairCounts(NamedTuple):
    """For pairs of items: the sessions that contain both, and those with the second after the first, or before it."""

    together: np.ndarray
    after: np.ndarray
    before: np.ndarray


class SessionCounts:
    """Counts the fitted sessions that contain an item, a pair of items, or a step from one item to the next."""

    def __init__(self, sessions: Sequences, metadata: SessionMetadata, item_count: int) -> None:
        self._sessions = sessions
        self._metadata = metadata
        session_rows, items = sessions.to_events()
        # Each row lists an item's events in order, so the events of one session are consecutive.
        item_events = count_pairs(items, np.arange(len(items)), (item_count, len(items)))
        events = item_events.indices
        event_keys = get_entry_rows(item_events) * len(sessions) + session_rows[events]
        is_first = np.diff(event_keys, prepend=-1) != 0
        self._keys = event_keys[is_first]
        """One sorted entry for each item in each session: item * number of sessions + session."""
        self._first_events = events[is_first]
        self._last_events = events[np.roll(is_first, -1)]
        self.item_totals = np.bincount(items[self._first_events], minlength=item_count)
        """Shape (items,): the number of sessions that contain each."""
        self._item_starts = np.cumsum(self.item_totals) - self.item_totals

    def _find_entries(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a mask of the `keys` that are in `_keys`, and their indices there."""
        entries = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        is_found = self._keys[entries] == keys
        return is_found, entries[is_found]

    def count_pair_sessions(self, items: np.ndarray, other_items: np.ndarray) -> PairCounts:
        """Count the sessions that contain both `items[n]` and `other_items[n]`, for each pair n."""
        # Only the rarer item's sessions are listed, so that a popular item costs no more than any other item.
        is_swapped = self.item_totals[other_items] < self.item_totals[items]
        rare_items = np.where(is_swapped, other_items, items)
        key_offsets = (np.where(is_swapped, items, other_items) - rare_items).astype(np.int64) * len(self._sessions)
        lengths = self.item_totals[rare_items]
        together, rare_first, rare_last = np.zeros((3, len(items)), dtype=np.int64)
        for block in split_row_blocks(len(items), _ARRAYS_PER_BLOCK * int(lengths.sum()) // max(len(items), 1)):
            pairs, offsets = expand_counts(lengths[block])
            pairs += block.start
            rare_entries = self._item_starts[rare_items[pairs]] + offsets
            is_common, other_entries = self._find_entries(self._keys[rare_entries] + key_offsets[pairs])
            pairs = pairs[is_common]
            rare_entries = rare_entries[is_common]
            np.add.at(together, pairs, 1)
            np.add.at(rare_first, pairs[self._first_events[rare_entries] < self._last_events[other_entries]], 1)
            np.add.at(rare_last, pairs[self._last_events[rare_entries] > self._first_events[other_entries]], 1)
        after = np.where(is_swapped, rare_last, rare_first)
        before = np.where(is_swapped, rare_first, rare_last)
        return PairCounts(together, after, before)

    def count_transitions(self, item_labels: np.ndarray) -> sparse.csr_array:
        """Return shape (labels, labels): the number of sessions in which the column directly follows a different row.

        `item_labels` has shape (items,). An item with the label `NO_NODE` takes part in no transition.
        """
        session_rows, items = self._sessions.to_events()
        labels = item_labels[items]
        is_step = (session_rows[:-1] == session_rows[1:]) & (labels[:-1] != labels[1:])
        is_step &= (labels[:-1] != NO_NODE) & (labels[1:] != NO_NODE)
        columns = {"session": session_rows[1:][is_step], "from": labels[:-1][is_step], "to": labels[1:][is_step]}
        steps = pl.DataFrame(columns).unique()
        label_count = max(item_labels.max() + 1, 1)
        return count_pairs(steps["from"].to_numpy(), steps["to"].to_numpy(), (label_count, label_count))

    def count_previous_sessions(self, session_rows: np.ndarray, items: np.ndarray) -> np.ndarray:
        """For each pair, count the same user's sessions that began before the session and contain the item."""
        users = self._metadata.users[session_rows]
        with_user = np.flatnonzero(users >= 0)
        user_sessions = self._user_sessions[users[with_user]]
        pairs = with_user[get_entry_rows(user_sessions)]
        is_earlier = self._metadata.times[user_sessions.indices] < self._metadata.times[session_rows[pairs]]
        has_item, _ = self._find_entries(items[pairs].astype(np.int64) * len(self._sessions) + user_sessions.indices)
        return np.bincount(pairs[is_earlier & has_item], minlength=len(items))

    def count_recent(self, items: np.ndarray, end_times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Count the sessions that began in the `TREND_DAYS` days up to each of `end_times`, in days.

        Returns:
            For each pair, the number of these sessions that contain the item, and the mean number over all items.
        """
        sorted_times, cumulative_sizes, time_keys = self._time_index
        first_ranks = np.searchsorted(sorted_times, end_times - TREND_DAYS, side="right")
        end_ranks = np.searchsorted(sorted_times, end_times, side="right")
        offsets = items.astype(np.int64) * len(sorted_times)
        counts = np.searchsorted(time_keys, offsets + end_ranks) - np.searchsorted(time_keys, offsets + first_ranks)
        return counts, (cumulative_sizes[end_ranks] - cumulative_sizes[first_ranks]) / len(self.item_totals)

    @cached_property
    def last_time(self) -> float:
        """When the latest session began, in days. It is minus infinity if no session has a time."""
        return float(np.nanmax(self._metadata.times, initial=-np.inf))

    @cached_property
    def _user_sessions(self) -> sparse.csr_array:
        users = self._metadata.users
        with_user = np.flatnonzero(users >= 0)
        return count_pairs(users[with_user], with_user, (max(users.max() + 1, 1), len(users)))

    @cached_property
    def _time_index(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The sorted session times, their cumulative item counts, and sorted keys of item * sessions + time rank."""
        order = np.argsort(self._metadata.times)  # NaN sorts last, outside every window.
        items, session_rows = np.divmod(self._keys, len(order))
        time_ranks = np.argsort(order)[session_rows]
        cumulative_sizes = np.append(0, np.cumsum(np.bincount(time_ranks, minlength=len(order))))
        time_keys = np.sort(items * len(order) + time_ranks)
        return self._metadata.times[order], cumulative_sizes, time_keys
