"""The `ChatModel` protocol, its prompts, and text processing that all backends share."""

import html
import re
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

# Either tag may be absent: some chat templates open the block themselves, and a truncated completion never closes it.
_REASONING_BLOCK = re.compile(r"(?is)\A.*</think(?:ing)?>|<think(?:ing)?>.*")
# HTML tags, control tokens such as <|im_end|>, and the brackets and bars that control tokens consist of.
_MARKUP = re.compile(r"</?[a-zA-Z]\w*\s*/?>|<[|\uff5c][^<>]*>|[<>\[\]|]")
_RETRY_TEMPERATURE = 0.7


@dataclass(frozen=True)
class Prompt:
    """The part of a conversation that many requests share.

    The field order is saved: cache keys include `astuple(prompt)`.
    """

    instructions: str
    """The system message."""
    examples: tuple[tuple[str, str], ...]
    """Few-shot examples, as (request, completion) pairs."""
    opening: str
    """The prefix of every completion. A backend that supports prefilling writes it for the model."""
    lines: int
    """The maximum number of lines in a well-formed completion."""
    tokens: int
    """The maximum number of tokens in a well-formed completion."""

    def build_messages(self, request: str) -> list[dict[str, str]]:
        """Return the conversation that ends with `request`, in the OpenAI message format."""
        messages = [{"role": "system", "content": self.instructions}]
        for example_request, example_completion in self.examples:
            messages.append({"role": "user", "content": example_request})
            messages.append({"role": "assistant", "content": example_completion})
        messages.append({"role": "user", "content": request})
        return messages


class TokenCount:
    """A thread-safe counter of a model's input and output tokens."""

    def __init__(self) -> None:
        self.input_count = 0
        self.output_count = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple:
        """Unpickle as a new counter, since each worker counts its own tokens."""
        return TokenCount, ()

    def add(self, input_count: int, output_count: int) -> None:
        with self._lock:
            self.input_count += input_count
            self.output_count += output_count


class ChatModel(Protocol):
    """A backend that generates chat completions."""

    tokens: TokenCount
    precision: str
    """The numeric precision of the weights, for cache keys."""

    @property
    def identity(self) -> str:
        """The model's identifier in cache keys and manifests. It contains no credentials."""

    @property
    def legacy_identity(self) -> str:
        """The identity under which whynext 0.1.0 cached this model's completions."""

    def complete(self, prompt: Prompt, requests: Sequence[str], attempt: int) -> Iterator[tuple[int, str]]:
        """Yield each request's index and completion as it finishes. Attempt 0 is greedy, and later ones sample."""

    def close(self) -> None:
        """Release memory and connections. The model can still be used afterwards."""


def is_server_identity(identity: str) -> bool:
    """Return whether `identity` is a server's `model@url` and not an embedded model's `name@revision`."""
    return "://" in identity


def sanitize_prompt_text(text: str, max_length: int = 200) -> str:
    """Return `text` as one printable line of at most `max_length` characters, without markup or control tokens."""
    text = _MARKUP.sub(" ", html.unescape(text))
    text = "".join(character if character.isprintable() else " " for character in text)
    return " ".join(text.split())[:max_length]


def remove_reasoning(completion: str) -> str:
    """Return `completion` without a reasoning model's <think> block."""
    return _REASONING_BLOCK.sub("", completion)


def get_temperature(attempt: int) -> float:
    """Return the sampling temperature, which is 0 (greedy decoding) for attempt 0."""
    return _RETRY_TEMPERATURE if attempt else 0.0


def drop_unfinished_line(truncated_completion: str) -> str:
    """Return the text before the last line break, or "" if there is none."""
    return truncated_completion.rpartition("\n")[0]
