"""Readers for binary labels: labeled intention pairs and completed audit sheets."""

import os
from collections.abc import Collection
from dataclasses import replace

import polars as pl

from whynext.errors import InputError
from whynext.io.reader import ReadResult, read_fields
from whynext.io.schema import AUDIT_ANSWER_FIELDS, LABEL_FIELDS, normalize_header
from whynext.io.source import Source, Sources

_POSITIVE_LABELS = {"yes", "y", "true", "1", "plausible", "somewhatplausible", "somewhat"}
_NEGATIVE_LABELS = {"no", "n", "false", "0", "notplausible", "implausible", "notapplicable", "na"}
_PLAUSIBILITY_COLUMNS = ("label", "answer")
_FORWARD_RELATIONS = {"before": "before", "isbefore": "before", "simultaneous": "simultaneous", "causes": "causes"}
_INVERSE_RELATIONS = {"after": "before", "isafter": "before", "because": "causes"}
_RELATIONS = _FORWARD_RELATIONS | _INVERSE_RELATIONS
_MAX_DISPLAYED_VALUE_LENGTH = 60


def _normalize_choices(values: pl.Series, choices: Collection[str], hint: str) -> pl.Series:
    """Map each of `values` to one of `choices`, ignoring case and spacing, or raise an InputError with `hint`."""
    # A number is not normalized, because that would remove its sign: -1 is not 1.
    normalized = {
        value: value if any(map(str.isdigit, value)) else normalize_header(value) for value in values.unique().sort()
    }
    for value, choice in normalized.items():
        if choice not in choices:
            displayed_value = value[:_MAX_DISPLAYED_VALUE_LENGTH]
            raise InputError(f"The {values.name} {displayed_value!r} is not understood. Write {hint}.")
    return values.replace_strict(normalized)


def parse_labels(values: pl.Series) -> pl.Series:
    """Return the Boolean column `accepted` for yes/no or plausibility labels."""
    hint = "yes or no"
    if values.name in _PLAUSIBILITY_COLUMNS:
        hint += ", or plausible, somewhat plausible, not plausible or not applicable"
    labels = _normalize_choices(values, _POSITIVE_LABELS | _NEGATIVE_LABELS, hint)
    return labels.is_in(_POSITIVE_LABELS).alias("accepted")


def read_labels(sources: Sources, *, encoding: str | None = None) -> ReadResult:
    """Read `relation`, `head`, `tail` and `accepted`. "after" and "because" are inverted to "before" and "causes"."""
    read_result = read_fields(sources, LABEL_FIELDS, None, encoding)
    frame = read_result.frame
    relations = _normalize_choices(frame["relation"], _RELATIONS, "before, after, simultaneous, causes or because")
    is_inverse = relations.is_in(list(_INVERSE_RELATIONS))
    pairs = pl.DataFrame(
        {
            "relation": relations.replace_strict(_RELATIONS),
            "head": frame["tail"].zip_with(is_inverse, frame["head"]),
            "tail": frame["head"].zip_with(is_inverse, frame["tail"]),
        }
    )
    return replace(read_result, frame=pairs.with_columns(parse_labels(frame["label"])))


def read_audit_answers(source: Source, *, encoding: str | None = None) -> ReadResult:
    """Read `code` and `accepted` for the rows of one rater's audit sheet whose `answer` is not blank."""
    read_result = read_fields(source, AUDIT_ANSWER_FIELDS, None, encoding)
    if "answer" in read_result.frame.columns:
        read_result = read_result.drop_rows(pl.col("answer").is_null(), "no answer")
    frame = read_result.frame
    if "answer" not in frame.columns or frame.is_empty():
        name = source if isinstance(source, str | os.PathLike) else "The table"
        raise InputError(f"{name} has no answers. Fill in its column 'answer', and save it.")
    return replace(read_result, frame=frame.select("code", parse_labels(frame["answer"])))
