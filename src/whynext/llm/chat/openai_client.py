"""A chat model behind an OpenAI-compatible server."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from whynext.errors import InputError
from whynext.llm.chat.base import Prompt, TokenCount, drop_unfinished_line, get_temperature
from whynext.llm.chat.endpoint import Endpoint
from whynext.llm.chat.retry import RetryPolicy, ServerError, parse_retry_after

if TYPE_CHECKING:
    import httpx2

# Large models write a preamble. Small ones may never stop, so the margin stays low.
_TOKEN_MARGIN = 100
_REASONING_TOKEN_LIMIT = 4096
# In order of preference. Hosted reasoning models reject `max_tokens`, and most of them `temperature` too.
_PARAMETER_SETS = (
    ("max_tokens", "temperature"),
    ("max_completion_tokens", "temperature"),
    ("max_completion_tokens",),
    ("max_tokens",),
    ("temperature",),
    (),
)
_INVALID_REQUEST_STATUSES = (400, 422)
_REJECTION_STATUSES = (*_INVALID_REQUEST_STATUSES, 403, 413, 451)
_TRANSIENT_STATUSES = (408, 409, 429, *range(500, 600))
_FAILED_FINISH_REASONS = ("error", "abort", "insufficient_system_resource")
_URL_HINT = "Check --llm-url, which usually ends in /v1"
_LOG_HINT = "See the server's log, then run again."


class OpenAiChatModel:
    """A `ChatModel` that sends up to `max_concurrency` requests at a time, and retries transient failures."""

    precision = "server"  # The API does not report one.

    def __init__(self, url: str, name: str | None, max_concurrency: int, timeout: float) -> None:
        self._endpoint = Endpoint(url)
        self._name = name
        self._max_concurrency = max_concurrency
        self._timeout = timeout
        self.tokens = TokenCount()
        self._uses_reasoning = False
        self._parameter_index = 0
        self._probe_lock = threading.Lock()

    @cached_property
    def _client(self) -> Any:
        return self._endpoint.create_client(self._timeout)

    @cached_property
    def _model_name(self) -> str:
        if self._name:
            return self._name
        names = RetryPolicy().call(self._list_models)
        if len(names) != 1:
            hint = "Name the one to use with --llm."
            raise self._build_error(f"lists {len(names)} models", ", ".join(names), hint)
        return names[0]

    @property
    def identity(self) -> str:
        return f"{self._model_name}@{self._endpoint.base_url}"

    @property
    def legacy_identity(self) -> str:
        return self.identity

    def close(self) -> None:
        if client := self.__dict__.pop("_client", None):
            client.close()

    def complete(self, prompt: Prompt, requests: Sequence[str], attempt: int) -> Iterator[tuple[int, str]]:
        """After a failure nothing more is sent, but completions already in flight are still delivered."""
        unsent_requests = enumerate(requests)
        request_indices: dict[Future[str], int] = {}
        failure = None
        self._prepare_requests()
        retry_policy = RetryPolicy()
        pool = ThreadPoolExecutor(self._max_concurrency)
        try:
            while True:
                free_slot_count = 0 if failure else self._max_concurrency - len(request_indices)
                for index, request in islice(unsent_requests, free_slot_count):
                    task = partial(self._complete_request, prompt, request, attempt)
                    request_indices[pool.submit(retry_policy.call, task)] = index
                if not request_indices:
                    break
                for future in wait(request_indices, return_when=FIRST_COMPLETED).done:
                    index = request_indices.pop(future)
                    if future.exception():
                        failure = failure or future.exception()
                        retry_policy.cancel()
                    else:
                        yield index, future.result()
        finally:
            retry_policy.cancel()
            pool.shutdown(wait=False)
        if failure:
            raise failure

    def _prepare_requests(self) -> None:
        """Resolve the cached properties now, so that threads do not race to create them."""
        _ = self._client, self._model_name

    def _list_models(self) -> list[str]:
        import httpx2

        with self._translate_errors():
            body = self._read_body(self._client.get("/models", cast_to=httpx2.Response))
            return sorted({str(model["id"]) for model in body["data"]})

    def _complete_request(self, prompt: Prompt, request: str, attempt: int) -> str:
        """Return the completion's finished lines, or "" if the server rejects this request but not all requests."""
        while True:
            parameter_index = self._parameter_index
            try:
                return self._request_completion(prompt, request, attempt, parameter_index)
            except ServerError as error:
                if not error.is_rejection:
                    raise
            with self._probe_lock:
                if self._parameter_index == parameter_index:
                    self._parameter_index = self._probe_parameters(prompt, attempt)
                if self._parameter_index == parameter_index:
                    return ""

    def _probe_parameters(self, prompt: Prompt, attempt: int) -> int:
        """Return the index of the first parameter set, from the current one, with which a harmless request succeeds.

        Providers report a refused prompt, an unsupported parameter and a forbidden key with the same statuses, and
        share no error codes. Sending one of the prompt's own examples tells these causes apart.
        """
        example_request = prompt.examples[0][0]
        errors = []
        for parameter_index in range(self._parameter_index, len(_PARAMETER_SETS)):
            try:
                self._request_completion(prompt, example_request, attempt, parameter_index)
            except ServerError as error:
                if error.status not in _INVALID_REQUEST_STATUSES:
                    raise
                errors.append(error)
            else:
                return parameter_index
        raise errors[-1]  # The last request had no optional parameter, so its error names the real cause.

    def _request_completion(self, prompt: Prompt, request: str, attempt: int, parameter_index: int) -> str:
        import httpx2

        uses_reasoning = self._uses_reasoning  # Read once, since another thread may set it.
        token_limit = _REASONING_TOKEN_LIMIT if uses_reasoning else (prompt.tokens + _TOKEN_MARGIN) * 2**attempt
        parameter_values = {
            "temperature": get_temperature(attempt),
            "max_tokens": token_limit,
            "max_completion_tokens": token_limit,
        }
        parameters = {name: parameter_values[name] for name in _PARAMETER_SETS[parameter_index]}
        body = {"model": self._model_name, "messages": prompt.build_messages(request), **parameters}
        with self._translate_errors():
            response = self._client.post("/chat/completions", body=body, cast_to=httpx2.Response)
            text, is_truncated = self._read_completion(response)
        if is_truncated and not uses_reasoning and (not text or text.startswith("<think")):
            self._uses_reasoning = True
            return self._request_completion(prompt, request, attempt, parameter_index)
        if not text:
            hint = "Give --llm a chat model, and turn long thinking off."
            raise self._build_error("gives empty answers", "", hint, is_rejection=True, is_transient=not is_truncated)
        return drop_unfinished_line(text) if is_truncated else text

    def _read_body(self, response: httpx2.Response) -> dict[str, Any]:
        """Gateways send status 200 before the provider has answered, and then report its failure in the body."""
        body = response.json()
        if body.get("error") or body.get("object") == "error":
            raise self._build_body_error(response, body.get("error") or body)
        return body

    def _read_completion(self, response: httpx2.Response) -> tuple[str, bool]:
        """Return the completion's text, and whether the token limit truncated it."""
        body = self._read_body(response)
        if usage := body.get("usage"):
            self.tokens.add(usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0)
        choice = body["choices"][0]
        finish_reason = choice.get("finish_reason")
        if choice.get("error") or finish_reason in _FAILED_FINISH_REASONS:
            raise self._build_body_error(response, choice.get("error") or f"finish_reason is {finish_reason!r}")
        if finish_reason == "content_filter" or choice["message"].get("refusal"):
            hint = "Relax its content filter, or choose another model with --llm."
            raise self._build_error("refuses even the prompt's own example", "", hint, is_rejection=True)
        return (choice["message"].get("content") or "").lstrip(), finish_reason == "length"

    def _build_body_error(self, response: httpx2.Response, error: object) -> ServerError:
        """An error's numeric `code` is the provider's status. Without one, it may be an outage or a refusal."""
        code = str(error.get("code")) if isinstance(error, dict) else ""
        if code.isdecimal() and 400 <= int(code) < 600:
            return self._build_status_error(int(code), str(error), response)
        is_rejection = code in ("invalid_prompt", "content_filter", "content_policy_violation")
        return self._build_error(
            "reported an error",
            str(error),
            _LOG_HINT,
            is_rejection=is_rejection,
            is_transient=not is_rejection,
            retry_after=parse_retry_after(response.headers),
        )

    def _build_status_error(self, status: int, detail: str, response: httpx2.Response) -> ServerError:
        hints = {
            401: self._endpoint.key_hint,
            403: self._endpoint.key_hint,
            404: f"{_URL_HINT}, and the model's name in --llm.",
            429: "Wait, or raise the account's limit, then run again.",
        }
        return self._build_error(
            f"answered with status {status}",
            detail,
            hints.get(status, _LOG_HINT),
            status=status,
            is_rejection=status in _REJECTION_STATUSES,
            is_transient=status in _TRANSIENT_STATUSES,
            retry_after=parse_retry_after(response.headers),
        )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """The client's own errors are not chained, since they can quote the key."""
        import openai

        try:
            yield
        except InputError:
            raise
        except openai.APIStatusError as error:
            raise self._build_status_error(error.status_code, error.response.text, error.response) from None
        except openai.APITimeoutError:
            problem = f"did not answer within {self._timeout:g} s"
            hint = "Check the server, or raise llm_timeout or lower llm_concurrency in --config, then run again."
            raise self._build_error(problem, "", hint, is_transient=True) from None
        except openai.APIConnectionError as error:
            if isinstance(error.__cause__, InputError):  # Some client versions wrap what a request hook raises.
                raise error.__cause__ from None
            hint = "Start the server or correct --llm-url, then run again."
            raise self._build_error("did not answer", str(error.__cause__ or error), hint, is_transient=True) from None
        except openai.APIError, ValueError, TypeError, AttributeError, LookupError:
            # Bodies are not validated, so a web page or unrelated JSON fails only when it is read.
            raise self._build_error("did not answer in the OpenAI API's format", "", f"{_URL_HINT}.") from None

    def _build_error(self, problem: str, detail: str, hint: str, **classification: Any) -> ServerError:
        return ServerError(self._endpoint.format_error(problem, detail, hint), **classification)
