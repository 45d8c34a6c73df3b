"""Erases from the call cache the completions about given sessions, and the embeddings of their text."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
import polars as pl

from whynext.data.sequences import Sequences
from whynext.data.vocabulary import UNKNOWN
from whynext.intentions.dataset import SessionDataset
from whynext.intentions.deduplication import list_embedded_texts
from whynext.intentions.parsing import parse_concepts, parse_intentions
from whynext.intentions.prompts import CONCEPT_PROMPT, INTENTION_PROMPT, format_basket_request, format_product_line
from whynext.llm.cache import CallCache
from whynext.llm.chat.base import remove_reasoning, sanitize_prompt_text
from whynext.llm.chat.completion import delete_legacy_completions
from whynext.llm.scorers.chat import redact_rating

_ANNOTATION_SCHEMA = pl.Schema(
    {"session": pl.String(), "item_ids": pl.List(pl.String), "intention": pl.String(), "concepts": pl.List(pl.String)}
)


def link_requests(
    dataset: SessionDataset, session_indices: np.ndarray, requests: Sequence[str], cache: CallCache
) -> None:
    """Record the session that each request is about. Call it before the requests are sent."""
    first_items = dataset.sessions.items[dataset.sessions.starts[session_indices]]
    cache.link_sessions(_build_session_keys(dataset, session_indices, first_items), requests)


def erase_sessions(
    dataset: SessionDataset,
    catalog: pl.DataFrame | None,
    annotations: pl.DataFrame | None,
    session_ids: Collection[str],
    chat_identities: Collection[str],
    cache: CallCache,
) -> None:
    """Erase the completions and embeddings that derive from some sessions, whichever model or fit made them.

    Args:
        dataset: The dataset that still contains the sessions.
        catalog: The catalog rows of `dataset`, if any. Embeddings of their items are kept.
        annotations: The model's table of intentions by session id, if it has one.
        session_ids: The sessions to erase. Ids that `dataset` lacks are ignored.
        chat_identities: The chat models under which whynext 0.1.0 may have cached completions.
        cache: The call cache.

    Raises:
        InputError: The cache cannot be written.
    """
    session_indices = np.setdiff1d(dataset.session_ids.find(session_ids), [UNKNOWN])
    if not len(session_indices):
        return
    if annotations is None:
        annotations = pl.DataFrame(schema=_ANNOTATION_SCHEMA)
    annotations = annotations.filter(pl.col("session").is_in(list(session_ids)))
    sessions = dataset.sessions[session_indices]
    event_sessions, event_items = sessions.to_events()
    product_lines = {item: format_product_line(*dataset.products.row(item)) for item in np.unique(event_items).tolist()}

    # Any of a session's items may have been its first when a request was linked.
    session_keys = _build_session_keys(dataset, session_indices[event_sessions], event_items)
    phrases = [*annotations["intention"], *annotations["concepts"].explode().drop_nulls()]
    for value in cache.get_session_values(session_keys):
        phrases += _extract_phrases(value.decode(errors="ignore"))
    derived_texts = list_embedded_texts(phrases)
    concept_requests = list(map(sanitize_prompt_text, annotations["intention"]))
    basket_requests = _list_basket_requests(dataset, sessions, annotations, product_lines)
    item_texts = _list_exclusive_item_texts(dataset, catalog, session_indices)

    for identity in chat_identities:
        delete_legacy_completions(INTENTION_PROMPT, basket_requests, identity, cache)
        delete_legacy_completions(CONCEPT_PROMPT, concept_requests, identity, cache)
    cache.rewrite_legacy_values(_LegacyValueFilter(annotations, list(product_lines.values())).rewrite_value)
    cache.erase(session_keys, [*derived_texts, *concept_requests, *item_texts])


def _build_session_keys(dataset: SessionDataset, session_indices: np.ndarray, item_indices: np.ndarray) -> list[str]:
    """Pair each session id with an item id, because shops that share a cache reuse session ids such as "1"."""
    pairs = zip(dataset.session_ids.ids.gather(session_indices), dataset.items.ids.gather(item_indices), strict=True)
    return [f"{session_id}\0{item_id}" for session_id, item_id in pairs]


def _extract_phrases(completion: str) -> list[str]:
    """Return the intentions and concepts in a completion of either prompt."""
    phrases = parse_concepts("", completion) or []
    for intention, concepts in parse_intentions("", completion) or []:
        phrases += [intention, *concepts]
    return phrases


def _list_basket_requests(
    dataset: SessionDataset, sessions: Sequences, annotations: pl.DataFrame, product_lines: dict[int, str]
) -> list[str]:
    """Return the requests that the annotations record, and those that short sessions without one would make."""
    baskets = [dataset.items.find(item_ids) for item_ids in annotations["item_ids"].drop_nulls().unique()]
    for start, end in zip(sessions.starts, sessions.ends, strict=True):
        # A validation session is annotated without its last item.
        baskets += [sessions.items[start:end], sessions.items[start : end - 1]]
    requests = {format_basket_request([product_lines.get(item, "") for item in basket.tolist()]) for basket in baskets}
    return list(requests)


def _list_exclusive_item_texts(
    dataset: SessionDataset, catalog: pl.DataFrame | None, session_indices: np.ndarray
) -> list[str]:
    """Return the texts of the items that only these sessions name."""
    event_sessions, event_items = dataset.sessions.to_events()
    is_exclusive = np.ones(len(dataset.items), dtype=bool)
    is_exclusive[event_items[~np.isin(event_sessions, session_indices)]] = False
    if catalog is not None:
        is_exclusive[dataset.items.encode(catalog["item"])] = False
    return dataset.get_item_texts().filter(is_exclusive).drop_nulls().to_list()


def _split_words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", text.lower()))


class _LegacyValueFilter:
    """Decides by content which values of whynext 0.1.0 may stay.

    Their keys cannot be recomputed after the catalog or the server has changed, and they have no session links.
    """

    def __init__(self, annotations: pl.DataFrame, product_lines: list[str]) -> None:
        self._product_text = "\n".join(product_lines)
        self._product_words = set(_split_words(self._product_text))
        self._concept_lists = {tuple(concepts) for concepts in annotations["concepts"].drop_nulls()}
        # Each session's set of intentions, indexed by one of them.
        self._intention_sets: dict[tuple[str, ...], list[set[tuple[str, ...]]]] = defaultdict(list)
        for intentions in annotations.group_by("session").agg("intention")["intention"]:
            self._intention_sets[_split_words(intentions[0])].append(set(map(_split_words, intentions)))

    def rewrite_value(self, value: bytes) -> bytes | None:
        """Keep only well-formed completions about other sessions. Vectors and scores are never read again."""
        try:
            completion = value.decode()
        except UnicodeDecodeError:
            return None
        if intentions := parse_intentions("", completion):
            phrases = {_split_words(intention) for intention, _ in intentions}
            is_about_sessions = self._matches_annotation(phrases) or self._repeats_products(phrases, completion)
            return None if is_about_sessions else value
        if rating := redact_rating(completion):
            return rating.encode()
        has_concept_label = CONCEPT_PROMPT.opening.lower() in remove_reasoning(completion).lower()
        concepts = parse_concepts("", completion) if has_concept_label else None
        return value if concepts and tuple(concepts) not in self._concept_lists else None

    def _matches_annotation(self, phrases: set[tuple[str, ...]]) -> bool:
        return any(expected <= phrases for phrase in phrases for expected in self._intention_sets.get(phrase, []))

    def _repeats_products(self, phrases: set[tuple[str, ...]], completion: str) -> bool:
        """A completion that only repeats product names is malformed, so no annotation records it."""
        if not all(phrase[-1] in self._product_words for phrase in phrases):
            return False
        return parse_intentions(self._product_text, completion) is None
