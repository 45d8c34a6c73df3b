"""Defines and validates the settings of a fit, whether from command-line options, keywords or a --config file.

The field names are public and saved in each model's manifest. docs/settings.md describes them.
"""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, ValidationError, model_validator

from whynext.errors import InputError
from whynext.io.column_options import merge_config_columns, merge_saved_columns


def _convert_path_to_string(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


PositiveInt = Annotated[int, Field(ge=1)]
Dimension = Annotated[int, Field(ge=1, le=4096)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
PositiveFloat = Annotated[float, Field(gt=0)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
Name = Annotated[str, Field(min_length=1, max_length=250), BeforeValidator(_convert_path_to_string)]
# A saved model may go to a machine without that GPU.
Device = Annotated[str, PlainSerializer(lambda name: name if name == "cpu" else "auto", when_used="json")]

ColumnValues = str | Annotated[tuple[str, ...], Field(min_length=1)]

ItemGraphSource = Literal["concepts", "relations", "titles", "co-occurrence"]


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class TrainingSettings(_StrictModel):
    """The hyperparameters of every training loop. `width` is the embedding dimension, `averaging` the EMA decay."""

    width: Dimension = 64
    learning_rate: PositiveFloat = 0.008
    weight_decay: NonNegativeFloat = 0.0
    averaging: Fraction = 0.99
    max_epochs: PositiveInt = 60
    patience: PositiveInt = 5


class SequenceTrainingSettings(TrainingSettings):
    """The `[training]` table of the sessions job."""

    blocks: Annotated[int, Field(ge=1, le=32)] = 1
    max_length: Dimension = 50
    dropout: Fraction = 0.5
    negatives: PositiveInt = 1024
    batch_tokens: PositiveInt | None = None
    source_weight: PositiveFloat = 0.7


class KgTrainingSettings(TrainingSettings):
    """The `[training]` table of the prospects and graph jobs."""

    layers: Annotated[tuple[Dimension, ...], Field(min_length=1)] = (64, 32, 16)
    learning_rate: PositiveFloat = 0.01
    max_epochs: PositiveInt = 100
    patience: PositiveInt = 10
    dropout: Fraction = 0.1
    l2: NonNegativeFloat = 0.004
    anchor: NonNegativeFloat = 0.7
    facts: PositiveInt = 10
    negatives: PositiveInt = 4
    user_balance: Annotated[float, Field(ge=0, le=1)] = 0.75
    batch_size: PositiveInt | None = None


class RerankerTrainingSettings(TrainingSettings):
    """The `[ranker_training]` table."""

    width: Annotated[int, Field(ge=2, le=4096)] = 64
    learning_rate: PositiveFloat = 0.004
    weight_decay: NonNegativeFloat = 1.0
    max_epochs: PositiveInt = 30
    patience: PositiveInt = 3


class _BaseSettings(_StrictModel):
    encoding: str | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    device: Device = "auto"

    @classmethod
    def resolve(cls, config: str | os.PathLike[str] | None, options: dict[str, Any]) -> Self:
        """Return the defaults, overridden by the TOML file `config`, then by the `options` that are not None."""
        return cls._merge_and_validate(_read_config(config), options)

    @classmethod
    def _merge_and_validate(cls, values: dict[str, Any], options: dict[str, Any]) -> Self:
        """Override `values` with `options`, merging nested tables by key. Raise InputError for an invalid value."""
        values = dict(values)
        for name, value in options.items():
            if isinstance(value, dict) and isinstance(values.get(name), dict):
                values[name] = values[name] | value
            elif value is not None:
                values[name] = value
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(cls._format_validation_error(error)) from None

    @classmethod
    def _format_validation_error(cls, error: ValidationError) -> str:
        details = error.errors()[0]
        original_error = details.get("ctx", {}).get("error")
        if isinstance(original_error, InputError):
            return str(original_error)
        location = details["loc"]
        # Pydantic's location also has sequence indices and the names of union members.
        key_path = [key for key in location if isinstance(key, str) and key.isidentifier() and key != "str"]
        if details["type"] == "extra_forbidden":
            settings_class: Any = cls.model_fields[key_path[0]].annotation if len(location) > 1 else cls
            return f"There is no setting {location[-1]!r}. Choose from: {', '.join(settings_class.model_fields)}."
        return f"The setting {'.'.join(key_path)} cannot be {details['input']!r}. {details['msg']}."


class Settings(_BaseSettings):
    """The settings that every job has."""

    model: str
    columns: dict[str, ColumnValues] = {}
    ranker: bool = True
    ranker_training: RerankerTrainingSettings = RerankerTrainingSettings()
    validation_share: Annotated[float, Field(gt=0, le=0.5)] = 0.1

    @model_validator(mode="after")
    def _validate_has_score(self) -> Self:
        if self.model == "none" and not self.ranker:
            raise InputError("--model none has no score of its own for --no-ranker to rank by. Give only one of them.")
        return self

    @classmethod
    def resolve(cls, config: str | os.PathLike[str] | None, options: dict[str, Any]) -> Self:
        """Like the base method, but `options` overrides a field's headers and its constant separately."""
        values = _read_config(config)
        settings = cls._merge_and_validate(values, options)
        configured = cls._validate_columns(values.get("columns"))
        provided = cls._validate_columns(options.get("columns"))
        return settings.model_copy(update={"columns": merge_config_columns(configured, provided)})

    def with_changes(self, changes: dict[str, Any]) -> Self:
        """Return these settings with `changes`. The current `columns` remain as a fallback for the new ones."""
        settings = self._merge_and_validate(self.model_dump(), changes)
        provided = self._validate_columns(changes.get("columns"))
        return settings.model_copy(update={"columns": merge_saved_columns(self.columns, provided)})

    @classmethod
    def _validate_columns(cls, columns: object) -> dict[str, ColumnValues]:
        return cls._merge_and_validate({}, {"columns": columns}).columns


class _LanguageModelSettings(_BaseSettings):
    llm: str | None = None
    llm_url: Annotated[str | None, Field(exclude=True)] = None  # Never saved: a URL may contain a password.
    scorer: Name = "google/flan-t5-large"


class TuningSettings(_LanguageModelSettings):
    """The settings for fine-tuning the plausibility scorer."""

    epochs: Annotated[int, Field(ge=0)] = 3


def _split_commas(value: object) -> object:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


def _wrap_string_in_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _parse_count(value: object) -> object:
    return int(value) if isinstance(value, str) and value.isdecimal() else value


class SessionSettings(Settings, _LanguageModelSettings):
    """The settings of the sessions job."""

    model: Literal["rigrec", "rig-gru", "sasrec", "gru", "none"] = "rigrec"
    llm_concurrency: Annotated[int, Field(ge=1, le=256)] = 4
    llm_timeout: Annotated[float, Field(gt=0, le=86_400)] = 300
    llm_sessions: Annotated[Annotated[int, Field(ge=0)] | Literal["all"] | None, BeforeValidator(_parse_count)] = None
    cluster: Annotated[str | None, Field(exclude=True)] = None
    embedder: Name | None = None
    item_graph: Annotated[tuple[ItemGraphSource, ...] | None, BeforeValidator(_split_commas)] = None
    repeats: bool | None = None
    locale: Name | None = None
    drop_intentions: bool = True
    link_calls: Annotated[int, Field(ge=0)] = 1000
    relation_calls: Annotated[int, Field(ge=0)] = 2400
    relation_threshold: Annotated[float, Field(gt=0, lt=1)] | None = None
    relation_paths: PositiveInt = 6
    training: SequenceTrainingSettings = SequenceTrainingSettings()


class KgSettings(Settings):
    """The settings of the graph job."""

    model: Literal["kgat", "bpr", "none"] = "kgat"
    core: PositiveInt = 1
    relations: Annotated[tuple[str, ...] | None, BeforeValidator(_split_commas)] = None
    training: KgTrainingSettings = KgTrainingSettings()


class ProspectSettings(KgSettings):
    """The settings of the prospects job."""

    attributes: Annotated[tuple[str, ...], BeforeValidator(_wrap_string_in_list)] = ()
    ledger_of: Name | None = None
    new_words: bool = True
    merge_certain: bool = False


def read_device_setting(config: str | None, option: str | None) -> str:
    """Return `option`, or else the device in the TOML file `config`, without validating any setting."""
    return option or str(_read_config(config).get("device", "auto"))


def _read_config(config: str | os.PathLike[str] | None) -> dict[str, Any]:
    if not config:
        return {}
    path = Path(config)
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"The config file {path} cannot be read ({error}). Give a TOML file in UTF-8.") from None
