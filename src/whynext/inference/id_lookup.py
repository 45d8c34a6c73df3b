"""Validates the ids and counts in a request, resolves ids to rows, and suggests corrections for unknown ids."""

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
from rapidfuzz import fuzz, process

from whynext.data.vocabulary import UNKNOWN, Vocabulary
from whynext.errors import InputError
from whynext.graph.store import Graph
from whynext.io.parsing.values import normalize_id
from whynext.utils.progress import log

Id = str | int

MAX_FUZZY_CANDIDATES = 50_000
MIN_FUZZY_RATIO = 75  # On the scale of `fuzz.ratio`, 0 to 100.
_MAX_SUGGESTIONS = 3
_MAX_SEARCH_LENGTH = 200
_MIN_SUBSTRING_LENGTH = 3


def to_id(key: object) -> str:
    """Normalize `key` as the file readers normalize ids. An integral float such as 7.0 gives "7"."""
    if isinstance(key, numbers.Real) and not isinstance(key, numbers.Integral) and float(key).is_integer():
        key = int(float(key))
    if not isinstance(key, str | numbers.Real):
        raise InputError(f"An id is text or a number, not {type(key).__name__}. Give a new session as items=[...].")
    return normalize_id(replace_surrogates(str(key)))


def to_ids(keys: Any) -> list[str]:
    """Apply `to_id` to one id or to an iterable of ids."""
    if isinstance(keys, str) or not isinstance(keys, Iterable):
        return [to_id(keys)]
    return [to_id(key) for key in keys]


def replace_surrogates(text: str) -> str:
    """Replace lone surrogates, which Polars cannot encode as UTF-8, with "?"."""
    return text.encode(errors="replace").decode()


def validate_count(count: int, name: str = "k", minimum: int = 1) -> int:
    """Return `count` if it is an integer of at least `minimum`. `name` is the parameter that the error names."""
    if not isinstance(count, numbers.Integral) or count < minimum:
        raise InputError(f"{name} is {count!r}. Give a whole number, {minimum} or more.")
    return count


def resolve_row(graph: Graph, node_type: str, key: Id | None, target_type: str) -> int:
    """Return the index of `key` in the vocabulary of `node_type`.

    Raises:
        InputError: If `key` is unknown. The message suggests similar ids, or says that `key` is of `target_type`.
    """
    node_id = to_id(key)
    row = int(graph.find_rows(node_type, [node_id])[0])
    if row != UNKNOWN:
        return row
    if graph.find_rows(target_type, [node_id])[0] == UNKNOWN:
        hint = build_id_hint(graph.vocabularies[node_type], node_type, node_id)
    else:
        hint = f"That is the id of one of its {target_type}s."
        if node_type == "session":
            hint += " Give a new session with --item, or items=[...]."
    raise InputError(f"There is no {node_type} {node_id!r} in this model. {hint}")


def resolve_known_rows(graph: Graph, node_type: str, keys: Any, label: str) -> np.ndarray:
    """Return the rows of the `keys` that are in the graph, and log the others. `label` names `keys` in messages.

    Raises:
        InputError: If `keys` is empty or none of them is in the graph.
    """
    ids = to_ids(keys)
    if not ids:
        raise InputError(f"The list of {label} is empty. Give at least one.")
    rows = graph.find_rows(node_type, ids)
    unknown_ids = [node_id for node_id, row in zip(ids, rows, strict=True) if row == UNKNOWN]
    if len(unknown_ids) == len(ids):
        hint = build_id_hint(graph.vocabularies[node_type], node_type, ids[0])
        raise InputError(f"This model knows none of the {label}, such as {ids[0]!r}. {hint}")
    if unknown_ids:
        log.info(
            f"The model does not know {len(unknown_ids)} of the {label}, such as {unknown_ids[0]!r}, "
            "and uses the others."
        )
    return rows[rows != UNKNOWN]


def build_id_hint(vocabulary: Vocabulary, node_type: str, unknown_id: str) -> str:
    """Return a hint for an error message: ids similar to `unknown_id`, or else how to list the valid ids."""
    if not len(vocabulary):
        return f"It has no {node_type}."
    if suggestion := suggest_similar_ids(vocabulary, unknown_id):
        return suggestion
    sql_query = f"SELECT id, name FROM nodes WHERE type = '{node_type}'"
    return f'Ids look like {vocabulary.ids[0]!r}. To list them: whynext graph sql DIR "{sql_query}"'


def suggest_similar_ids(vocabulary: Vocabulary, text: str) -> str:
    """Return "Did you mean ...?" for the ids or names that contain `text` or else fuzzily match it, or "" if none."""
    ids = vocabulary.ids.head(MAX_FUZZY_CANDIDATES).to_list()
    names = vocabulary.names.head(MAX_FUZZY_CANDIDATES).to_list()
    ids_by_label = {label.lower(): node_id for label, node_id in zip(names + ids, ids + ids, strict=True)}
    search_text = text.lower()[:_MAX_SEARCH_LENGTH]
    matches: list[str] = []
    if len(search_text) >= _MIN_SUBSTRING_LENGTH:
        matches = [label for label in ids_by_label if search_text in label][:_MAX_SUGGESTIONS]
    if not matches:
        fuzzy_matches = process.extract(
            search_text, list(ids_by_label), scorer=fuzz.ratio, limit=_MAX_SUGGESTIONS, score_cutoff=MIN_FUZZY_RATIO
        )
        matches = [label for label, _, _ in fuzzy_matches]
    if not matches:
        return ""
    suggestions = dict.fromkeys(repr(ids_by_label[label]) for label in matches)
    return f"Did you mean {' or '.join(suggestions)}?"
