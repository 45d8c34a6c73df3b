"""Detects a file's character encoding, and decodes its bytes."""

from charset_normalizer import from_bytes

from whynext.errors import InputError
from whynext.io.files import build_empty_file_error

# Detection is limited to these. Otherwise Windows-1252 is mistaken for similar code pages, which decode £ as Ł.
_ENCODING_NAMES = {
    "utf_8": "UTF-8",
    "utf_16": "UTF-16",
    "utf_32": "UTF-32",
    "cp949": "CP949",
    "cp1252": "Windows-1252",
}
# Far above charset_normalizer's default, because it scores ids and codes as noise.
_MAX_CHAOS_RATIO = 10
_BYTE_ORDER_MARK = "\ufeff"
_DOS_EOF_MARKER = "\x1a"


def decode_text(data: bytes, name: str, encoding: str | None) -> tuple[str, str]:
    """Return `(text, encoding)`, with line endings normalized to LF. The encoding is detected if it is None.

    Raises:
        InputError: If `data` cannot be decoded, contains NUL characters, or is blank.
    """
    text: str | None
    try:
        if encoding:
            text = data.decode(encoding)
        else:
            text, encoding = _detect_and_decode(data)
    except (LookupError, ValueError) as error:
        raise InputError(f"{name} cannot be read as {encoding} ({error}). Give another --encoding.") from None
    if text is None or "\0" in text:
        raise InputError(
            f"{name} is not text in a usual encoding, or it holds NUL characters. "
            "Save it as UTF-8, or name its encoding with --encoding."
        )
    text = text.lstrip(_BYTE_ORDER_MARK).removesuffix(_DOS_EOF_MARKER)
    if not text or text.isspace():
        raise build_empty_file_error(name)
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text, encoding


def _detect_and_decode(data: bytes) -> tuple[str | None, str]:
    """Return `(text, encoding)`, or `(None, "")` if no supported encoding matches."""
    matches = from_bytes(data, cp_isolation=list(_ENCODING_NAMES), threshold=_MAX_CHAOS_RATIO)
    if not matches:
        return None, ""
    # Prefer UTF-8: charset_normalizer sometimes ranks CP949 above valid UTF-8.
    best_match = min(matches, key=lambda match: match.encoding != "utf_8")
    return str(best_match), _ENCODING_NAMES[best_match.encoding]
