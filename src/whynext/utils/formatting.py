"""Formats counts and names for messages."""

import re
from collections.abc import Sequence

# Characters that XML forbids, and bidirectional controls, which would reverse the text that follows them.
_INVALID_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_MAX_NAME_LENGTH = 50
_MAX_NAME_COUNT = 60


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, pluralized with "s": "1 row", "1,200 rows"."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def format_names(names: Sequence[str]) -> str:
    """Return `names` quoted and comma-separated. Long names and long lists are truncated."""
    text = ", ".join(repr(name[:_MAX_NAME_LENGTH]) for name in names[:_MAX_NAME_COUNT])
    return f"{text}, ..." if len(names) > _MAX_NAME_COUNT else text


def format_error_reason(error: BaseException) -> str:
    """Return the first line of a library's error message, or the error's type if it has no message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def replace_invalid_xml_characters(text: str) -> str:
    """Replace invalid XML characters and bidirectional controls with U+FFFD."""
    return _INVALID_CHARACTERS.sub("\ufffd", text)
