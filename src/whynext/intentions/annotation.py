"""Chat model calls that generate the intentions of sessions and the concepts of intentions."""

from collections.abc import Sequence
from contextlib import nullcontext

from tqdm import tqdm

from whynext.intentions.parsing import Intention, parse_concepts, parse_intentions
from whynext.intentions.prompts import CONCEPT_PROMPT, INTENTION_PROMPT, format_basket_request
from whynext.llm.cache import CallCache
from whynext.llm.chat.base import ChatModel, sanitize_prompt_text
from whynext.llm.chat.completion import CompletionResults, generate_completions
from whynext.utils.progress import create_progress_bar

_PROGRESS_WARMUP_SESSIONS = 16


def create_annotation_progress_bar(session_count: int) -> tqdm:
    warmup_count = min(session_count, _PROGRESS_WARMUP_SESSIONS)
    return create_progress_bar("Describing sessions", session_count, "sessions", min_count_for_estimate=warmup_count)


def annotate_sessions(
    baskets: Sequence[Sequence[str]], chat: ChatModel, cache: CallCache, progress_bar: tqdm | None = None
) -> CompletionResults[list[Intention]]:
    """Generate the intentions of each basket, with their concepts.

    A basket is a list of up to `MAX_PROMPT_PRODUCTS` product lines. A provided `progress_bar` is left open.
    """
    progress = create_annotation_progress_bar(len(baskets)) if progress_bar is None else nullcontext(progress_bar)
    with progress as active_bar:
        requests = [format_basket_request(basket) for basket in baskets]
        return generate_completions(INTENTION_PROMPT, requests, parse_intentions, chat, cache, active_bar)


def generate_concepts(intentions: Sequence[str], chat: ChatModel, cache: CallCache) -> CompletionResults[list[str]]:
    """Generate the concepts of `intentions`, for those that were provided without any."""
    with create_progress_bar("Finding concepts", len(intentions), "intentions") as progress_bar:
        requests = [sanitize_prompt_text(intention) for intention in intentions]
        return generate_completions(CONCEPT_PROMPT, requests, parse_concepts, chat, cache, progress_bar)
