"""Detects the header row below any title lines, and makes its names unique."""

from collections.abc import Callable, Sequence
from statistics import median_high

type HeaderScorer = Callable[[Sequence[str]], int]
"""Returns how many of a row's values are recognized as the header of a field."""

MAX_HEADER_SEARCH_ROWS = 60
_MAX_EXCERPT_LENGTH = 40


def find_header(rows: Sequence[Sequence[str]], score_header: HeaderScorer) -> int:
    """Return the index of the first row with the highest `score_header`.

    A row that scores below 2 ranks last, unless it has more than half the median count of non-blank values.
    """
    value_counts = [sum(bool(value.strip()) for value in row) for row in rows]
    median_count = median_high([count for count in value_counts if count] or [0])

    def score_row(index: int) -> int:
        score = score_header(rows[index])
        return score if score > 1 or 2 * value_counts[index] > median_count else -1

    return max(range(len(rows)), key=score_row)


def describe_skipped_lines(skipped_rows: Sequence[Sequence[str]]) -> list[str]:
    """Return one message about the rows above the header, or none if they are all blank."""
    for row in skipped_rows:
        if line := " ".join(row).strip():
            return [f"Skipped the text above the header, which begins {line[:_MAX_EXCERPT_LENGTH]!r}."]
    return []


def deduplicate_headers(headers: Sequence[str]) -> list[str]:
    """Return `headers` with "(column N)" appended to each blank or duplicate one.

    Alias matching ignores the parenthesized suffix, so a duplicate still matches and is reported as ambiguous.
    """
    names: dict[str, None] = {}
    for column_number, header in enumerate(headers, 1):
        name = " ".join(header.split()) or f"(column {column_number})"
        while name in names:
            name += f" (column {column_number})"
        names[name] = None
    return list(names)
