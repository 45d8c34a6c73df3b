"""Splits fsspec URLs, and redacts their credentials.

`urllib.parse` is unsuitable: outside HTTP, "?" is usually a wildcard, and "#" is part of a name.
"""

import re
from dataclasses import dataclass
from urllib.parse import unquote

HTTP_PROTOCOLS = frozenset({"http", "https"})

# The second alternative is a password with an unescaped "/" or "?", which differs from a port by its non-digits.
_USERINFO = re.compile(r"[^/?]*@|[^/?:]*:(?!\d*[/?]|:)[^@]*@")
_HTTP_QUERY = re.compile(r"[?#]")
_QUERY = re.compile(r"\?[^/?*[]*=")
_URL_IN_TEXT = re.compile(r"[a-zA-Z][\w+.-]+://\S+")
_CHAIN_SEPARATOR = "::"


@dataclass(frozen=True)
class Url:
    """The components of a URL. Each but `protocol` includes its delimiter, and is empty if absent."""

    protocol: str
    userinfo: str
    path: str
    """Includes the host or bucket."""
    query: str
    chain: str
    """The URL of the enclosing file, as in "zip://a.csv::s3://bucket/a.zip"."""

    @classmethod
    def from_text(cls, text: str) -> Url:
        protocol, _, remainder = text.partition("://")
        userinfo_match = _USERINFO.match(remainder)
        userinfo = userinfo_match[0] if userinfo_match else ""
        location, separator, chained_url = remainder.removeprefix(userinfo).partition(_CHAIN_SEPARATOR)
        query_pattern = _HTTP_QUERY if protocol.lower() in HTTP_PROTOCOLS else _QUERY
        query_match = query_pattern.search(location)
        path_end = query_match.start() if query_match else len(location)
        return cls(protocol, userinfo, location[:path_end], location[path_end:], separator + chained_url)

    def replace_path(self, path: str) -> str:
        """Return the full URL, credentials included, with `path` instead of its own."""
        return f"{self.protocol}://{self.userinfo}{path}{self.query}{self.chain}"


def redact_url(text: str) -> str:
    """Return the URL without user name, password and query string."""
    if "://" not in text:
        return text
    url = Url.from_text(text)
    redacted = f"{url.protocol}://{url.path}"
    if url.chain and not url.query:  # After a query string, "::" may be part of a secret.
        return redacted + _CHAIN_SEPARATOR + redact_url(url.chain.removeprefix(_CHAIN_SEPARATOR))
    return redacted


def redact_message(message: str, url_text: str) -> str:
    """Return a library's error `message` without the secrets of `url_text` or of any URL that it quotes."""
    url = Url.from_text(url_text)
    message = message.replace(url_text, redact_url(url_text))
    message = _URL_IN_TEXT.sub(lambda match: redact_url(match[0]), message)
    password = url.userinfo.removesuffix("@").partition(":")[2]
    for secret in filter(None, [url.query[1:], password]):
        message = message.replace(secret, "***").replace(unquote(secret), "***")
    return message
