"""The reader for externally generated intentions: JSON Lines with one session annotation on each line."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, StringConstraints, ValidationError, field_validator

from whynext.errors import InputError
from whynext.io.encoding import decode_text
from whynext.io.files import find_files, read_bytes
from whynext.io.parsing.values import normalize_id
from whynext.io.remote import RemotePath

_EXAMPLE_LINE = '{"session_id": "s1", "intentions": [{"text": "go camping", "concepts": ["outdoors"]}]}'


def _coerce_to_text(value: object) -> object:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return normalize_id(str(value)) if type(value) in (str, int, float) else value


_Text = Annotated[str, StringConstraints(min_length=1), BeforeValidator(_coerce_to_text)]


class Intention(BaseModel):
    text: _Text
    concepts: list[_Text] = []

    @field_validator("concepts", mode="before")
    @classmethod
    def _drop_blank_concepts(cls, concepts: object) -> object:
        if isinstance(concepts, list):
            return [concept for concept in concepts if concept is not None and str(concept).strip()]
        return [] if concepts is None else concepts


class SessionAnnotation(BaseModel):
    """A session's intentions. `item_ids` are the items that they were generated from, if provided."""

    session_id: _Text
    item_ids: list[_Text] | None = None
    intentions: list[Intention]


def read_annotations(path: str | os.PathLike[str], *, encoding: str | None = None) -> list[SessionAnnotation]:
    """Return the annotations in the file at `path`, or in the files that it matches as a glob, in order."""
    return [annotation for file in find_files(path) for annotation in _read_file(file, encoding)]


def _read_file(path: Path | RemotePath, encoding: str | None) -> list[SessionAnnotation]:
    annotations = []
    text, _ = decode_text(read_bytes(path), str(path), encoding)
    # Not splitlines(): it also splits at U+2028 and other characters that a JSON string may contain.
    for line_number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                annotations.append(SessionAnnotation.model_validate_json(line))
        except ValidationError as error:
            first_error = error.errors()[0]
            location = ".".join(map(str, first_error["loc"]))
            reason = ": ".join(filter(None, [location, first_error["msg"]]))
            raise InputError(
                f"Line {line_number} of {path} cannot be used ({reason}). Write each like {_EXAMPLE_LINE}"
            ) from None
    return annotations
