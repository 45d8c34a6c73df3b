"""A chat model that runs in this process, on the CPU, with ONNX Runtime."""

import json
import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from whynext.errors import InputError
from whynext.llm.chat.base import Prompt, TokenCount, drop_unfinished_line, get_temperature
from whynext.llm.hub import ModelFiles, locate_model
from whynext.llm.onnx.constants import TOKEN_CAPACITY
from whynext.llm.precision import INT8
from whynext.utils.cluster import map_on_workers
from whynext.utils.formatting import format_error_reason

if TYPE_CHECKING:
    from whynext.llm.onnx.decoder import Decoder

# A larger batch would amortize each pass over the weights further, but attention would cost more than that saves.
_BATCH_SIZE = 16
_SAMPLING_TOP_K = 20
# Some chat templates insert today's date, which must not change a completion.
_FIXED_DATE_MACRO = "{% macro strftime_now(form) %}01 July 2025{% endmacro -%}"


class _BatchResult(NamedTuple):
    completions: list[tuple[int, str]]
    """Each request's index within the batch, and its completion."""
    input_token_count: int
    output_token_count: int


class LocalChatModel:
    """A `ChatModel` that is loaded on first use, in this process or on a cluster's workers."""

    precision = INT8

    def __init__(self, name: str) -> None:
        self._name = name
        self.tokens = TokenCount()
        self._generator: _TextGenerator | None = None

    @cached_property
    def _files(self) -> ModelFiles:
        return locate_model(self._name)

    @property
    def identity(self) -> str:
        return self._files.identity

    @property
    def legacy_identity(self) -> str:
        return self._files.legacy_identity

    def complete(self, prompt: Prompt, requests: Sequence[str], attempt: int) -> Iterator[tuple[int, str]]:
        batch_starts = range(0, len(requests), _BATCH_SIZE)
        tasks = ((prompt, requests[start : start + _BATCH_SIZE], attempt) for start in batch_starts)
        for result, start in zip(map_on_workers(self._complete_batch, tasks), batch_starts, strict=True):
            self.tokens.add(result.input_token_count, result.output_token_count)
            for index, completion in result.completions:
                yield start + index, completion

    def _complete_batch(self, task: tuple[Prompt, Sequence[str], int]) -> _BatchResult:
        """Complete one batch. This may run on a worker, so it returns its token counts and leaves `tokens` as is."""
        prompt, requests, attempt = task
        if self._generator is None:
            self._generator = _load_generator(self._files)
        token_count = TokenCount()
        completions = list(self._generator.generate_completions(prompt, requests, attempt, token_count))
        return _BatchResult(completions, token_count.input_count, token_count.output_count)

    def close(self) -> None:
        self._generator = None


def _load_generator(files: ModelFiles) -> _TextGenerator:
    from transformers import AutoTokenizer

    from whynext.llm.onnx.conversion import convert_to_onnx
    from whynext.llm.onnx.decoder import Decoder

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(files.directory, trust_remote_code=False)
        if not tokenizer.chat_template:
            raise ValueError("it has no chat template")
        tokenizer.chat_template = _FIXED_DATE_MACRO + tokenizer.get_chat_template()
        config_path = files.directory / "generation_config.json"
        generation_config = json.loads(config_path.read_text()) if config_path.is_file() else {}
        configured_eos_ids = generation_config.get("eos_token_id", [])  # One ID or a list.
        decoder = Decoder(convert_to_onnx(files))
    except Exception as error:  # The libraries that read a model's files have no narrower common exception type.
        reason = format_error_reason(error)
        raise InputError(
            f"{files.name} cannot run as the embedded model ({reason}). Give --llm an instruction-tuned SmolLM, "
            "Llama, Mistral or Qwen model, or use a server with --llm-url. For damaged files or a full disk, "
            "set WHYNEXT_CACHE to another folder."
        ) from error
    eos_token_ids = {tokenizer.eos_token_id, *np.ravel(configured_eos_ids).tolist()}
    return _TextGenerator(tokenizer, decoder, eos_token_ids)


class _TextGenerator:
    """Batched autoregressive decoding with prefix caching."""

    def __init__(self, tokenizer: Any, decoder: Decoder, eos_token_ids: set[int]) -> None:
        self._tokenizer = tokenizer
        self._decoder = decoder
        self._eos_token_ids = eos_token_ids
        self._cached_prefix: Sequence[int] = []

    def _tokenize(self, prompt: Prompt, request: str) -> list[int]:
        text = self._tokenizer.apply_chat_template(
            prompt.build_messages(request), tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        return self._tokenizer.encode(text + prompt.opening, add_special_tokens=False)

    def generate_completions(
        self, prompt: Prompt, requests: Sequence[str], attempt: int, token_count: TokenCount
    ) -> Iterator[tuple[int, str]]:
        """Yield each request's index and completion, and add the processed tokens to `token_count`.

        Requests are decoded in batches that fit in the KV cache. One that does not fit alone has the completion "".
        """
        # The last common token is not part of the prefix, since it may merge with a request's first token.
        prefix = commonprefix([self._tokenize(prompt, "a"), self._tokenize(prompt, "b")])[:-1]  # noqa: RUF071
        if prefix != self._cached_prefix:
            self._decoder.load_prefix(prefix)
            self._cached_prefix = prefix
            token_count.add(len(prefix), 0)
        token_budget = TOKEN_CAPACITY - len(prefix)
        batch: dict[int, list[int]] = {}
        reserved_count = 0
        for index, request in enumerate(requests):
            request_tokens = self._tokenize(prompt, request)[len(prefix) :]
            required_count = len(request_tokens) + prompt.tokens
            if required_count > token_budget:
                yield index, ""
                continue
            if reserved_count + required_count > token_budget:
                yield from self._decode_batch(prompt, batch, attempt, token_count)
                batch = {}
                reserved_count = 0
            batch[index] = request_tokens
            reserved_count += required_count
        yield from self._decode_batch(prompt, batch, attempt, token_count)

    def _decode_batch(
        self, prompt: Prompt, batch: dict[int, list[int]], attempt: int, token_count: TokenCount
    ) -> Iterator[tuple[int, str]]:
        """Generate one token of every unfinished completion per step. `batch` maps request indices to their tokens."""
        self._decoder.reset_to_prefix()
        # Seeded by the request's tokens, so that a completion does not depend on where an interrupted run resumed.
        rngs = {index: np.random.default_rng([attempt, zlib.crc32(str(batch[index]).encode())]) for index in batch}
        logits_by_request = {index: self._decoder.extend({index: tokens})[0] for index, tokens in batch.items()}
        generated_tokens: dict[int, list[int]] = {index: [] for index in batch}
        token_count.add(sum(map(len, batch.values())), 0)
        while logits_by_request:
            next_tokens = {}
            token_count.add(0, len(logits_by_request))
            for index, logits in logits_by_request.items():
                token = _sample_token(logits, get_temperature(attempt), rngs[index])
                generated_tokens[index].append(token)
                text = prompt.opening + self._tokenizer.decode(
                    generated_tokens[index], skip_special_tokens=True, clean_up_tokenization_spaces=False
                )
                if token in self._eos_token_ids:
                    yield index, text
                elif text.count("\n") >= prompt.lines or len(generated_tokens[index]) == prompt.tokens:
                    yield index, drop_unfinished_line(text)
                else:
                    next_tokens[index] = [token]
            if not next_tokens:
                break
            logits_by_request = dict(zip(next_tokens, self._decoder.extend(next_tokens), strict=True))


def _sample_token(logits: np.ndarray, temperature: float, rng: np.random.Generator) -> int:
    """Return a token ID by top-k sampling with the Gumbel-max trick, or greedily if `temperature` is 0."""
    if not temperature:
        return int(logits.argmax())
    top_tokens = np.argpartition(logits, -_SAMPLING_TOP_K)[-_SAMPLING_TOP_K:]
    perturbed_logits = logits[top_tokens] / temperature + rng.gumbel(size=_SAMPLING_TOP_K)
    return int(top_tokens[perturbed_logits.argmax()])
