"""Expands glob patterns, with the same rules for local paths and URLs."""

import re
from collections.abc import Callable, Iterable
from pathlib import PurePath

WILDCARD = re.compile(r"[*?[]")
_EXCEL_LOCK_PREFIX = "~$"


def expand_pattern(pattern: str, glob_files: Callable[[str], Iterable[str]]) -> list[str]:
    """Return the sorted paths that `glob_files` yields for `pattern`, without Excel's lock files.

    Brackets are literal if that matches a file, as in "exports [old]/*.csv", and otherwise a character class.
    """
    for candidate in dict.fromkeys([pattern.replace("[", "[[]"), pattern]):
        paths = [path for path in glob_files(candidate) if not PurePath(path).name.startswith(_EXCEL_LOCK_PREFIX)]
        if paths:
            return sorted(paths)
    return []
