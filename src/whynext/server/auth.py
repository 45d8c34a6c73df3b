"""Authentication: the accepted Host header values, and the bearer tokens."""

import hashlib
import hmac
import ipaddress
import os
import re
import secrets
import socket
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from whynext.errors import InputError
from whynext.inference.id_lookup import to_id

TOKEN_VARIABLE = "WHYNEXT_TOKEN"
_ALL_SUPPLIERS = "*"
_TOKEN_PATTERN = re.compile(r"[!-~]{16,}")
_TOKEN_HINT = 'Make one with: python -c "import secrets; print(secrets.token_urlsafe())"'
_LOOPBACK_NAMES = frozenset({"localhost", "127.0.0.1", "::1"})


@dataclass(frozen=True)
class Grant:
    """What one token allows.

    Attributes:
        digest: The token's SHA-256 digest.
        supplier: The one supplier that the token is limited to, or None for full access.
        source: Where the token was configured, for messages.
    """

    digest: bytes = field(repr=False)
    supplier: str | None
    source: str


@dataclass(frozen=True)
class AccessPolicy:
    """The server's access configuration.

    Attributes:
        hosts: The accepted values of the Host header, without ports.
        grants: One for each valid token.
        allows_anonymous: Whether item-only requests are answered without a token.
        generated_token: The full-access token that was generated because none was configured.
    """

    hosts: frozenset[str]
    grants: tuple[Grant, ...]
    allows_anonymous: bool = False
    generated_token: str | None = field(default=None, repr=False)

    @classmethod
    def from_address(cls, host: str, other_names: Iterable[str] = (), token_file: Path | None = None) -> AccessPolicy:
        """Read the tokens from the environment and `token_file`, or generate one if there are none.

        A reverse proxy makes remote requests look local, so loopback opens only item-only requests, and only if the
        user has configured neither a token nor another host name.

        Args:
            host: The address that the server listens on.
            other_names: Further host names to accept.
            token_file: A file with a token and a supplier's id, or *, on each line.

        Raises:
            InputError: If a token is malformed or repeated, or the file cannot be read.
        """
        grants = _read_environment_grants()
        if token_file:
            grants += _read_file_grants(token_file)
        if len({grant.digest for grant in grants}) < len(grants):
            raise InputError("One token is given twice. Give each its own.")
        extra_hosts = set(map(parse_host_name, other_names))
        if not _is_loopback(host):
            extra_hosts.add(socket.gethostname().lower())
        hosts = _LOOPBACK_NAMES | extra_hosts | {host.lower()}
        if grants:
            return cls(hosts, tuple(grants))
        token = secrets.token_urlsafe()
        grant = _create_grant(token, _ALL_SUPPLIERS, "the printed URL")
        return cls(hosts, (grant,), allows_anonymous=not extra_hosts, generated_token=token)

    def find_grant(self, authorization: str) -> Grant | None:
        """Return the grant of an Authorization header. Every digest is compared, so that timing reveals no token."""
        scheme, _, token = authorization.partition(" ")
        digest = _hash_token(token.strip())
        matches = [grant for grant in self.grants if hmac.compare_digest(grant.digest, digest)]
        return matches[0] if matches and scheme.lower() == "bearer" else None


def parse_host_name(header: str) -> str:
    """Return a Host header in lower case, without its port and without the brackets of an IPv6 address."""
    match = re.fullmatch(r"(?:\[(?P<ipv6>.+)\]|(?P<name>[^:]+))(?::\d*)?", header)
    if match is None:
        return header.lower()
    return (match["ipv6"] or match["name"]).lower()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _hash_token(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


def _create_grant(token: str, supplier: str, source: str) -> Grant:
    if not _TOKEN_PATTERN.fullmatch(token):
        raise InputError(f"The token in {source} must be 16 or more ASCII characters, with no space. {_TOKEN_HINT}")
    return Grant(_hash_token(token), None if supplier == _ALL_SUPPLIERS else to_id(supplier), source)


def _read_environment_grants() -> list[Grant]:
    token = os.environ.get(TOKEN_VARIABLE)
    return [] if token is None else [_create_grant(token.strip(), _ALL_SUPPLIERS, TOKEN_VARIABLE)]


def _read_file_grants(path: Path) -> list[Grant]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", "it is not UTF-8 text")
        raise InputError(f"The token file cannot be read: {reason}. Give --tokens the path of a text file.") from None
    grants = []
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and not line.startswith("#"):
            fields = line.split(maxsplit=1)
            # A line without a supplier must not grant full access.
            if len(fields) < 2:
                raise InputError(f"Line {number} of {path} needs a token, a space, and a supplier's id or * for all.")
            grants.append(_create_grant(fields[0], fields[1], f"line {number} of {path}"))
    if not grants:
        raise InputError(f"{path} holds no token. Write one a line, then a space, and a supplier's id or * for all.")
    return grants
