"""The URL of an OpenAI-compatible server, and the credentials that may be sent to it."""

import base64
import os
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, unquote, urlsplit

from whynext.errors import InputError

if TYPE_CHECKING:
    import httpx2
    import openai

_OPENAI_HOST = "api.openai.com"
_HTTPS_PORT = 443
_CONNECT_TIMEOUT_SECONDS = 10
_PLACEHOLDER_KEY = "none"  # The client requires a key, and local servers ignore it.
_MAX_DETAIL_LENGTH = 300


def _is_openai_origin(scheme: str, host: str, port: int | None) -> bool:
    """Return whether this is OpenAI's API over HTTPS. Regional endpoints are subdomains, such as eu.api.openai.com."""
    is_openai_host = host == _OPENAI_HOST or host.endswith(f".{_OPENAI_HOST}")
    return is_openai_host and scheme == "https" and port in (None, _HTTPS_PORT)


class Endpoint:
    """A parsed `--llm-url`. `base_url` has neither credentials nor a query, so it may be shown and stored."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise InputError("--llm-url is not a web address. Give one like http://127.0.0.1:8080/v1.")
        userinfo, _, authority = parts.netloc.rpartition("@")
        self.base_url = f"{parts.scheme}://{authority}{parts.path.rstrip('/').removesuffix('/chat/completions')}"
        self._query = dict(parse_qsl(parts.query))

        is_openai = _is_openai_origin(parts.scheme, parts.hostname or "", parts.port)
        self.key_hint = "Set WHYNEXT_LLM_KEY to a key that may use this model."
        if os.environ.get("OPENAI_API_KEY") and not is_openai:
            self.key_hint += f" OPENAI_API_KEY is sent only to https://{_OPENAI_HOST}."
        key = os.environ.get("WHYNEXT_LLM_KEY", "").strip()
        if is_openai and not key:
            key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"The server's key holds a character that cannot be sent. {self.key_hint}")
        basic_credentials = base64.b64encode(unquote(userinfo).encode()).decode()
        self._authorization = f"Basic {basic_credentials}" if userinfo else f"Bearer {key or _PLACEHOLDER_KEY}"
        self._secrets = [key, basic_credentials, unquote(parts.password or userinfo), *self._query.values()]

    def create_client(self, timeout: float) -> openai.OpenAI:
        """Return a client that does not retry, and that checks every request, redirected ones included."""
        import httpx2
        import openai

        try:
            httpx2.URL(self.base_url)
        except httpx2.InvalidURL as error:
            raise InputError(f"--llm-url is not a web address ({error}). Correct it.") from None
        return openai.OpenAI(
            base_url=self.base_url,
            api_key=_PLACEHOLDER_KEY,
            default_query=self._query,
            timeout=openai.Timeout(timeout, connect=min(timeout, _CONNECT_TIMEOUT_SECONDS)),
            max_retries=0,
            http_client=openai.DefaultHttpxClient(event_hooks={"request": [self._check_origin, self._set_headers]}),
        )

    def _check_origin(self, request: httpx2.Request) -> None:
        """Allow a redirect only within the origin that the user named, or from HTTP to HTTPS on its host."""
        import httpx2

        named_url = httpx2.URL(self.base_url)
        allowed_origins = {(named_url.scheme, named_url.netloc)}
        if named_url.port is None:
            allowed_origins.add(("https", named_url.netloc))
        if (request.url.scheme, request.url.netloc) not in allowed_origins:
            origin = f"{request.url.scheme}://{request.url.netloc.decode()}"
            hint = "If that server may receive your products' text, give it as --llm-url."
            raise InputError(self.format_error("redirects to another server", origin, hint))

    def _set_headers(self, request: httpx2.Request) -> None:
        """Replace the headers for any server but OpenAI's: the client fills them from OPENAI_* variables."""
        if not _is_openai_origin(request.url.scheme, request.url.host, request.url.port):
            content = request.read()
            request.headers.clear()
            request.headers["Host"] = request.url.netloc.decode()
            request.headers["User-Agent"] = "whynext"
            request.headers["Accept"] = "application/json"
            if content:
                request.headers["Content-Type"] = "application/json"
                request.headers["Content-Length"] = str(len(content))
        request.headers["Authorization"] = self._authorization

    def format_error(self, problem: str, detail: str, hint: str) -> str:
        """Return an error message about this server. Secrets are removed from `detail`, which the server wrote."""
        for secret in filter(None, self._secrets):
            detail = detail.replace(secret, "***")
        printable = "".join(character if character.isprintable() else " " for character in detail)
        detail = " ".join(printable.split())[:_MAX_DETAIL_LENGTH]
        suffix = f" ({detail})" if detail else ""
        return f"The language model server at {self.base_url} {problem}{suffix}. {hint}"
