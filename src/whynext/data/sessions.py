"""The start time, user and event types of each session."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from whynext.data.vocabulary import UNKNOWN, Vocabulary

EVENT_TYPES = ("view", "cart", "purchase")
_SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class SessionMetadata:
    times: np.ndarray
    """The start time of each session in days since the Unix epoch, or NaN."""
    users: np.ndarray
    """The user index of each session, or `UNKNOWN`."""
    event_types: np.ndarray
    """Each event's index in `EVENT_TYPES`, aligned with `Sequences.items`. All are 0 if the log has only one type."""

    @classmethod
    def from_events(cls, events: pl.DataFrame, session_ids: Vocabulary) -> SessionMetadata:
        """Take each session's first non-null `time` and `user`. The column `kind` holds the event type indices."""
        times = np.full(len(session_ids), np.nan)
        users = np.full(len(session_ids), UNKNOWN)
        if "time" in events.columns:
            first_events = events.drop_nulls("time").unique("session", keep="first")
            start_seconds = first_events["time"].dt.epoch("s").to_numpy()
            times[session_ids.encode(first_events["session"])] = start_seconds / _SECONDS_PER_DAY
        if "user" in events.columns:
            first_events = events.drop_nulls("user").unique("session", keep="first")
            user_indices = Vocabulary.from_columns(first_events["user"]).encode(first_events["user"])
            users[session_ids.encode(first_events["session"])] = user_indices
        event_order = np.argsort(session_ids.encode(events["session"]), kind="stable")
        return cls(times, users, events["kind"].to_numpy()[event_order])

    @cached_property
    def _predecessors(self) -> np.ndarray:
        """The same user's preceding session for each session, or -1. An extra last entry maps -1 to -1."""
        valid_sessions = np.flatnonzero((self.users >= 0) & np.isfinite(self.times))
        order = valid_sessions[np.lexsort([self.times[valid_sessions], self.users[valid_sessions]])]
        same_user_positions = np.flatnonzero(np.diff(self.users[order]) == 0)
        predecessors = np.full(len(self.users) + 1, -1)
        predecessors[order[same_user_positions + 1]] = order[same_user_positions]
        return predecessors

    def find_previous_sessions(
        self, session_indices: np.ndarray, max_count: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Find up to `max_count` strictly earlier sessions of the same user for each of `session_indices`.

        Returns:
            Three arrays with one entry per match: the position in `session_indices`, the index of the previous
            session, and its lag, which is 0 for the immediately preceding session.
        """
        sessions_by_lag = [self._predecessors[session_indices]]
        while len(sessions_by_lag) < max_count and (sessions_by_lag[-1] >= 0).any():
            sessions_by_lag.append(self._predecessors[sessions_by_lag[-1]])
        previous_sessions = np.column_stack(sessions_by_lag)
        is_earlier = self.times[previous_sessions] < self.times[session_indices, None]
        positions, lags = np.nonzero((previous_sessions >= 0) & is_earlier)
        return positions, previous_sessions[positions, lags], lags
