"""Creates chat and plausibility models by name."""

import json
from pathlib import Path

import numpy as np

from whynext.errors import InputError
from whynext.llm.cache import CallCache
from whynext.llm.chat.base import ChatModel
from whynext.llm.hub import apply_recorded_revision, locate_model, resolve_model_name
from whynext.llm.scorers.base import PlausibilityModel
from whynext.llm.scorers.calibration import TUNING_FILE, CalibratedScorer, ScorerTuning
from whynext.llm.scorers.chat import ChatScorer
from whynext.llm.scorers.t5 import T5Scorer, VeraScorer, YesNoScorer

DEFAULT_CHAT_MODEL = "HuggingFaceTB/SmolLM3-3B"
CHAT_SCORER_NAME = "chat"
_MODEL_ALIASES = {"vera": "liujch1998/vera"}
_SCORER_CLASSES: dict[str, type[YesNoScorer | VeraScorer]] = {
    "T5ForConditionalGeneration": YesNoScorer,
    "T5EncoderModel": VeraScorer,
}


def create_chat_model(name: str | None, url: str | None, *, concurrency: int = 4, timeout: float = 300) -> ChatModel:
    """Return a chat model. It is lazy: this call downloads, loads and sends nothing.

    Args:
        name: The model's name. It defaults to the server's only model, or without `url` to `DEFAULT_CHAT_MODEL`.
        url: The URL of an OpenAI-compatible server, or None to run the model in this process.
        concurrency: The maximum number of concurrent requests to the server.
        timeout: The timeout of one request to the server, in seconds.
    """
    if url:
        from whynext.llm.chat.openai_client import OpenAiChatModel

        return OpenAiChatModel(url, name, concurrency, timeout)
    from whynext.llm.chat.local import LocalChatModel

    return LocalChatModel(name or DEFAULT_CHAT_MODEL)


def resolve_scorer_name(name: str) -> str:
    """Return the form of `name` to save, which does not depend on the working directory."""
    return name if name == CHAT_SCORER_NAME else resolve_model_name(name)


def create_plausibility_model(name: str, chat: ChatModel, cache: CallCache, device: str) -> PlausibilityModel:
    """Return a scorer, without loading its weights.

    Args:
        name: "chat", a T5 model on the hub or in a directory, or a directory that `whynext scorer tune` wrote.
        chat: The model that the "chat" scorer uses.
        cache: Stores the scores.
        device: The PyTorch device of a T5 model.

    Raises:
        InputError: `name` is not a scorer, or was tuned on a different base model than the one that is available.
    """
    directory = Path(name).expanduser()
    if not (directory / TUNING_FILE).is_file():
        return ChatScorer(chat, cache) if name == CHAT_SCORER_NAME else create_t5_scorer(name, cache, device)
    tuning = ScorerTuning.read(directory)
    base_name = apply_recorded_revision(_expand_alias(tuning.base), tuning.base_identity)
    is_chat_scorer = tuning.base == CHAT_SCORER_NAME
    base_scorer = ChatScorer(chat, cache) if is_chat_scorer else create_t5_scorer(base_name, cache, device)
    if tuning.base_identity not in (base_scorer.identity, base_scorer.legacy_identity):
        raise InputError(
            f"{name} was tuned on {tuning.base_identity}, and the model here is {base_scorer.identity}. "
            "Use the same model, or run `whynext scorer tune` again."
        )
    scorer = create_t5_scorer(base_name, cache, device, tuning.adapters) if tuning.adapters else base_scorer
    return CalibratedScorer(scorer, base_scorer, tuning)


def _expand_alias(name: str) -> str:
    repository, separator, revision = name.partition("@")
    return _MODEL_ALIASES.get(repository, repository) + separator + revision


def create_t5_scorer(
    name: str, cache: CallCache, device: str, adapters: dict[str, np.ndarray] | None = None
) -> T5Scorer:
    """Return the scorer for the architecture in the model's config.json, or raise `InputError` if there is none."""
    files = locate_model(_expand_alias(name))
    try:
        config = json.loads((files.directory / "config.json").read_bytes())
        [architecture] = config["architectures"]
        scorer_class = _SCORER_CLASSES[architecture]
    except OSError, ValueError, KeyError, TypeError:
        raise InputError(
            f"{name} cannot score relations. Give --scorer a flan-t5 or Vera model, "
            f"a folder from `whynext scorer tune`, or {CHAT_SCORER_NAME!r}."
        ) from None
    return scorer_class(files, cache, device, adapters or {})
