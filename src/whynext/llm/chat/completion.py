"""Generates completions with a chat model: caches them, parses them and retries malformed ones."""

import json
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field, fields

from tqdm import tqdm

from whynext.llm.cache import CallCache
from whynext.llm.chat.base import ChatModel, Prompt, is_server_identity

MAX_ATTEMPT_COUNT = 3

type Parser[T] = Callable[[str, str], T | None]
"""Maps a request and its completion to a value, or to None if the completion is malformed."""


@dataclass(frozen=True)
class CompletionResults[T]:
    """Parsed completions, with call and token counts."""

    values: list[T | None] = field(default_factory=list)
    """One for each request, in order. None where the request was blank or every completion was malformed."""
    call_count: int = 0
    """Completions that the model generated in this run, retries included."""
    cached_count: int = 0
    """Completions that were read from the cache, retries included."""
    retried_count: int = 0
    """Distinct requests whose first completion was malformed."""
    malformed: int = 0
    """Requests left without a value because every completion was malformed."""
    input_token_count: int = 0
    output_token_count: int = 0

    def __add__(self, other: CompletionResults[T]) -> CompletionResults[T]:
        """Concatenate the values, and sum the counts."""
        names = [result_field.name for result_field in fields(self)]
        return CompletionResults(*(getattr(self, name) + getattr(other, name) for name in names))

    def summarize(self, verb: str, plural_noun: str) -> str:
        """Return a message of the form "`verb` 9 of 10 `plural_noun`: ...", followed by the counts."""
        parsed_count = sum(value is not None for value in self.values)
        token_summary = ""
        if self.input_token_count:
            token_summary = f" ({self.input_token_count:,} tokens read, {self.output_token_count:,} written)"
        return (
            f"{verb} {parsed_count:,} of {len(self.values):,} {plural_noun}: "
            f"{self.call_count:,} language model calls{token_summary}, {self.cached_count:,} cached replies, "
            f"{self.retried_count:,} retried, {self.malformed:,} left out as malformed."
        )


def _build_namespace(chat: ChatModel, prompt: Prompt, attempt: int) -> str:
    return json.dumps(["chat", chat.identity, chat.precision, astuple(prompt), attempt])


def _build_legacy_namespace(identity: str, prompt: Prompt, attempt: int) -> str:
    return json.dumps(["chat", identity, astuple(prompt), attempt])


def delete_legacy_completions(prompt: Prompt, requests: Sequence[str], identity: str, cache: CallCache) -> None:
    """Delete what whynext 0.1.0 cached for these requests, at every attempt."""
    for attempt in range(MAX_ATTEMPT_COUNT):
        cache.delete_legacy_values(_build_legacy_namespace(identity, prompt, attempt), requests)


def _migrate_legacy_completions(
    prompt: Prompt, requests: list[str], parse: Parser, chat: ChatModel, cache: CallCache, redact: Callable[[str], str]
) -> None:
    """Move the completions that whynext 0.1.0 cached to their current keys.

    That version cached a server's outage as a malformed completion, so a server's request with no well-formed
    completion is dropped, and is therefore sent again.
    """
    completions_by_attempt = []
    for attempt in range(MAX_ATTEMPT_COUNT):
        values = cache.get_legacy_values(_build_legacy_namespace(chat.legacy_identity, prompt, attempt), requests)
        completions_by_attempt.append(_decode_completions(requests, values))
        requests = list(completions_by_attempt[0])  # Only a request with a first attempt can have later ones.
        if not requests:
            return
    trusted_requests = {
        request
        for completions in completions_by_attempt
        for request, completion in completions.items()
        if not is_server_identity(chat.identity) or parse(request, completion) is not None
    }
    for attempt, completions in enumerate(completions_by_attempt):
        migrated = [request for request in completions if request in trusted_requests]
        encoded = [redact(completions[request]).encode() for request in migrated]
        cache.put_many(_build_namespace(chat, prompt, attempt), migrated, encoded)
    delete_legacy_completions(prompt, requests, chat.legacy_identity, cache)


def _decode_completions(requests: list[str], values: list[bytes | None]) -> dict[str, str]:
    return {request: value.decode() for request, value in zip(requests, values, strict=True) if value is not None}


def generate_completions[T](
    prompt: Prompt,
    requests: Sequence[str],
    parse: Parser[T],
    chat: ChatModel,
    cache: CallCache,
    progress_bar: tqdm,
    *,
    redact: Callable[[str], str] = str,
) -> CompletionResults[T]:
    """Get each request's value from the cache or the model. Malformed completions are cached too, and resampled.

    Args:
        prompt: The part of the conversation that the requests share.
        requests: The last user message of each conversation. Blank ones are skipped.
        parse: Converts a request and its completion to a value, or to None if the completion is malformed.
        chat: The model.
        cache: Receives each completion as it arrives.
        progress_bar: Starts with a total of `len(requests)`, and ends up counting model calls only.
        redact: Reduces a completion to the text that may be cached. The default keeps all of it.

    Returns:
        The values, in the order of `requests`, with call and token counts.

    Raises:
        InputError: The model or the cache cannot be used.
    """
    values: dict[str, T | None] = {}
    pending_requests = [request for request in dict.fromkeys(requests) if request]
    call_count = 0
    cached_count = 0
    retried_count = 0
    initial_input_count = chat.tokens.input_count
    initial_output_count = chat.tokens.output_count
    if pending_requests:
        _migrate_legacy_completions(prompt, pending_requests, parse, chat, cache, redact)
    for attempt in range(MAX_ATTEMPT_COUNT):
        if not pending_requests:
            break
        namespace = _build_namespace(chat, prompt, attempt)
        completions = _decode_completions(pending_requests, cache.get_many(namespace, pending_requests))
        uncached_requests = [request for request in pending_requests if request not in completions]
        progress_bar.total = (progress_bar.total or 0) + len(uncached_requests)
        if attempt == 0:
            progress_bar.total -= len(requests)
        if uncached_requests:
            for index, completion in chat.complete(prompt, uncached_requests, attempt):
                request = uncached_requests[index]
                encoded_completion = redact(completion).encode(errors="replace")
                cache.put_many(namespace, [request], [encoded_completion])
                completions[request] = encoded_completion.decode()
                progress_bar.update()
        call_count += len(uncached_requests)
        cached_count += len(pending_requests) - len(uncached_requests)
        for request in pending_requests:
            values[request] = parse(request, completions[request])
        pending_requests = [request for request in pending_requests if values[request] is None]
        retried_count = max(retried_count, len(pending_requests))
    malformed_count = sum(values[request] is None for request in requests if request)
    return CompletionResults(
        [values.get(request) for request in requests],
        call_count,
        cached_count,
        retried_count,
        malformed_count,
        input_token_count=chat.tokens.input_count - initial_input_count,
        output_token_count=chat.tokens.output_count - initial_output_count,
    )
