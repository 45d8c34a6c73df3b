"""Assigns events to sessions, splitting a user's events at an inactivity timeout, and sorts them."""

from datetime import timedelta

import polars as pl

from whynext.errors import InputError
from whynext.io.limits import MAX_SESSION_EVENT_COUNT

SESSION_TIMEOUT_MINUTES = 30

_SESSION_SAMPLING_INTERVAL = 64
_MIN_SAMPLED_SESSION_COUNT = 1000
# Signing in can give one session two user ids.
_MAX_MEAN_USERS_PER_SESSION = 2
_MAX_SESSION_ID_EXCERPT_LENGTH = 60
# Row indices are 32-bit, so two of them fit in one 64-bit sort key.
_ROW_INDEX_RANGE = 2**32


def sessionize_events(events: pl.DataFrame) -> tuple[pl.DataFrame, list[str]]:
    """Return `events` grouped by session and in event order, and messages on how the session ids were derived.

    `events` is the frame of `read_events(..., sessionize=False)`.
    """
    events, qualification_messages = qualify_shared_session_ids(events)
    events, assignment_messages = assign_missing_sessions(events)
    return sort_events(events).drop("position", strict=False), qualification_messages + assignment_messages


def qualify_shared_session_ids(events: pl.DataFrame) -> tuple[pl.DataFrame, list[str]]:
    """Rename sessions to USER/SESSION if their ids are unique only per user, as in 1, 2, 3. Also return messages."""
    if not {"session", "user"} <= set(events.columns):
        return events, []
    all_pairs = events.lazy().select("session", "user").drop_nulls()
    # A large enough sample of the sessions estimates the mean number of users per session.
    sample = all_pairs.filter(pl.col("session").hash() % _SESSION_SAMPLING_INTERVAL == 0).collect()
    is_sample_sufficient = sample["session"].n_unique() > _MIN_SAMPLED_SESSION_COUNT
    pairs = sample.unique() if is_sample_sufficient else all_pairs.collect().unique()
    if pairs.height <= _MAX_MEAN_USERS_PER_SESSION * pairs["session"].n_unique():
        return events, []
    message = "Different users share session ids, so sessions are named USER/SESSION. --column user= keeps them joined."
    qualified_id = pl.col("user") + "/" + pl.col("session")
    return events.with_columns(session=pl.coalesce(qualified_id, "session")), [message]


def assign_missing_sessions(events: pl.DataFrame) -> tuple[pl.DataFrame, list[str]]:
    """Fill each null `session` from `user` and `time`. Also return a message that states the rule."""
    if "session" not in events.columns:
        events = events.select(pl.lit(None, pl.String).alias("session"), pl.all())
    if not events["session"].has_nulls():
        return events, []
    if "time" not in events.columns:
        message = "There is no session column and no usable time, so each user is one session."
        return events.with_columns(pl.col("session").fill_null(pl.col("user"))), [message]

    unassigned = (
        events.with_row_index("row")
        .filter(pl.col("session").is_null())
        .select("row", "user", time=_fill_from_adjacent_rows("time", "user"))
    )
    time = pl.col("time")
    # Distinct dates are at least a day apart, so the same timeout gives one session per user and day.
    has_only_dates = unassigned.select((time == time.dt.truncate("1d")).all()).item()
    if has_only_dates:
        time_format = "%Y-%m-%d"
        rule = "each user's day is one session"
    else:
        time_format = "%Y-%m-%dT%H:%M:%S"
        rule = f"a user's session ends after {SESSION_TIMEOUT_MINUTES} idle minutes"

    is_new_user = pl.col("user") != pl.col("user").shift()
    is_after_timeout = time.diff() > timedelta(minutes=SESSION_TIMEOUT_MINUTES)
    is_session_start = (is_new_user | is_after_timeout).fill_null(True)
    start_index = pl.when(is_session_start).then(pl.int_range(pl.len())).forward_fill()
    start_time = time.gather(start_index).dt.to_string(time_format)
    # An id of the form USER@START_TIME is stable across exports.
    session_id = pl.concat_str("user", start_time, separator="@", ignore_nulls=True)
    assigned = unassigned.sort("user", "time").select("row", session=session_id).sort("row")
    message = f"There is no session column, so {rule}. Sessions are named like {assigned['session'][0]!r}."
    return events.with_columns(events["session"].clone().scatter(assigned["row"], assigned["session"])), [message]


def sort_events(events: pl.DataFrame) -> pl.DataFrame:
    """Sort sessions by first appearance, and each session's events by position, then time, then input order."""
    key_names = [name for name in ("position", "time") if name in events.columns]
    # `first` is the index of the session's first row.
    events = events.with_row_index("row").with_columns(first=pl.col("row").min().over("session"))
    if len(key_names) == 2 and events.select(pl.struct("first", "position").n_unique()).item() < events.height:
        # Positions that repeat within a session are ranks on a page, or restart in each order, so time goes first.
        key_names.reverse()
    sort_keys = [
        _fill_from_adjacent_rows(name, "first") if events[name].has_nulls() else pl.col(name) for name in key_names
    ]
    # Logs are usually written in order, and then only need grouping by session.
    is_in_event_order = all(events.select(key).to_series().is_sorted() for key in sort_keys)
    if not is_in_event_order:
        events = events.rechunk().sort("first", *sort_keys, "row")
    elif not events["first"].is_sorted():
        # Sorting one packed key is much faster than sorting by two columns.
        packed_keys = (events["first"].cast(pl.UInt64) * _ROW_INDEX_RANGE + events["row"]).sort()
        events = events.rechunk()[packed_keys % _ROW_INDEX_RANGE]
    _check_session_lengths(events["session"], events["first"])
    return events.drop("first", "row")


def _check_session_lengths(session_ids: pl.Series, session_keys: pl.Series) -> None:
    """Reject a session with more than `MAX_SESSION_EVENT_COUNT` events.

    `session_keys` is sorted, so a session is too long if its key recurs that many rows later.
    """
    excess_indices = (session_keys == session_keys.shift(MAX_SESSION_EVENT_COUNT)).arg_true()
    if len(excess_indices):
        session_id = session_ids[excess_indices[0]]
        event_count = (session_ids == session_id).sum()
        raise InputError(
            f"Session {session_id[:_MAX_SESSION_ID_EXCERPT_LENGTH]!r} has {event_count:,} events, "
            f"and the limit is {MAX_SESSION_EVENT_COUNT:,}. "
            "If it is a robot or stands for unknown visitors, remove its rows. "
            "Otherwise name the column that groups events with --column session=NAME."
        )


def _fill_from_adjacent_rows(column_name: str, group_name: str) -> pl.Expr:
    """Forward-fill, then backward-fill within each group, so that a null sorts next to its adjacent input row."""
    return pl.col(column_name).forward_fill().backward_fill().over(group_name)
