"""Parses intentions and concepts from a chat model's completion, and drops malformed ones."""

import re

from whynext.intentions.prompts import (
    CONCEPT_PROMPT,
    EXAMPLE_INTENTIONS,
    MAX_CONCEPTS_PER_INTENTION,
    MAX_INTENTIONS_PER_SESSION,
)
from whynext.llm.chat.base import remove_reasoning

type Intention = tuple[str, list[str]]
"""An intention's text and its concepts."""

_INTENTION_WORD_COUNTS = range(2, 15)
_CONCEPT_WORD_COUNTS = range(1, 5)
_MAX_EXAMPLE_WORD_DIFFERENCE = 1
_MIN_SHARED_PRODUCT_WORDS = 2
_MIN_UNLABELED_CONCEPTS = 2  # A single phrase without the label is as likely to be a remark as a concept.
_BULLET_PREFIX = re.compile(r"^(?:[-+*•#>|\s]|\d+[.):])+")
_INTENTION_PREFIX = re.compile(
    r"(?i)^(?:(?:intention|purpose)[ \d]*:\s*)?(?:(?:they |(?:the )?shoppers? )?wants? )?(?:to\b:?\s*)?"
)
_CONCEPT_LABEL = re.compile(r"(?i)^(?:[\w' ]* )?concepts?\b[^:]*:")
_CONCEPT_SEPARATOR = re.compile(r"(?i)\||[-\u2013\u2014(;,]?\s*\bconcepts?:")
_PHRASE_PATTERN = re.compile(r"\w[\w '\u2019,&/+%-]*(?:\.\w[\w '\u2019,&/+%-]*)*")
# The first words of prose, refusals and noun phrases. No verb phrase starts with them.
_PROSE_PREFIX = re.compile(
    r"(?i)(?:i|we|you|they|he|she|it|the|an?|this|these|that|there|here|as|sorry|sure|certainly|unfortunately|"
    r"unable|cannot|please|okay|no|none|not|n/a|use as)(?:$|[ ,'\u2019])"
)
_TRUNCATED_SUFFIX = re.compile(r"(?i)\b(?:a|an|the|their|and|or|of|to|with|for)$")
_PURCHASE_PREFIX = re.compile(r"^(?:buy|purchase|order|get|have|use) (?:(?:an?|the|some) )?")


def _split_lines(completion: str) -> list[str]:
    """Return the non-empty lines of `completion`, without reasoning, Markdown, quotes and bullets."""
    text = re.sub(r'\*\*|__|[`"“”]', "", remove_reasoning(completion))
    lines = (_BULLET_PREFIX.sub("", line).replace("*", "").strip(" |\t") for line in text.splitlines())
    return [" ".join(line.split()) for line in lines if line]


def _normalize_text(text: str) -> str:
    """Return the lowercase words of `text`, separated by single spaces."""
    return " ".join(re.findall(r"\w+", text.lower()))


def _is_phrase(text: str, word_counts: range) -> bool:
    return len(text.split()) in word_counts and bool(_PHRASE_PATTERN.fullmatch(text)) and not _PROSE_PREFIX.match(text)


def _parse_concept_list(text: str) -> list[str]:
    """Return up to `MAX_CONCEPTS_PER_INTENTION` distinct concepts, or none if `text` starts as prose."""
    unlabeled_text = _CONCEPT_LABEL.sub("", text.strip())
    phrases = [phrase.strip(" .()").lower() for phrase in re.split(r"[,;|]", unlabeled_text)]
    if _PROSE_PREFIX.match(phrases[0]):
        return []
    concepts = (
        phrase.removeprefix("and ")
        for phrase in phrases
        if _is_phrase(phrase, _CONCEPT_WORD_COUNTS) and phrase != "concept"
    )
    return list(dict.fromkeys(concepts))[:MAX_CONCEPTS_PER_INTENTION]


def _normalize_intention(text: str) -> str:
    """Convert `text` to a third-person verb phrase that can follow "Shoppers want to"."""
    text = _INTENTION_PREFIX.sub("", text).strip(" .:")
    text = text.lower() if text.isupper() or text.istitle() else text[:1].lower() + text[1:]
    text = re.sub(r"\b(?:my|your|his or her|his|one's)\b", "their", text)
    text = re.sub(r"\b(?:my|your|one)self\b", "themselves", text)
    return re.sub(r"\b(\w+) and \1\b", r"\1", text)


def _copies_example(intention: str, request: str) -> bool:
    """Return whether `intention` nearly equals a few-shot example whose products differ from those in `request`."""
    intention_words = set(_normalize_text(intention).split())
    request_words = set(re.findall(r"[a-z]{3,}", request.lower()))
    for example_intention, example_products in EXAMPLE_INTENTIONS.items():
        if len(intention_words ^ set(example_intention.split())) > _MAX_EXAMPLE_WORD_DIFFERENCE:
            continue
        shared_words = request_words & set(_normalize_text(example_products).split())
        if len(shared_words) < _MIN_SHARED_PRODUCT_WORDS:
            return True
    return False


def _copies_product_name(intention: str, request: str) -> bool:
    """Return whether `intention`, without a leading purchase verb, occurs verbatim in `request`."""
    product_name = _PURCHASE_PREFIX.sub("", _normalize_text(intention))
    return f" {product_name} " in f" {_normalize_text(request)} "


def _is_valid_intention(intention: str, request: str) -> bool:
    return (
        _is_phrase(intention, _INTENTION_WORD_COUNTS)
        and not _TRUNCATED_SUFFIX.search(intention)
        and not _copies_example(intention, request)
        and not _copies_product_name(intention, request)
    )


def parse_intentions(request: str, completion: str) -> list[Intention] | None:
    """Return up to `MAX_INTENTIONS_PER_SESSION` distinct intentions that have concepts, or None if there is none."""
    intentions: dict[str, Intention] = {}
    for line in _split_lines(completion):
        raw_intention, *raw_concepts = _CONCEPT_SEPARATOR.split(line, maxsplit=1)
        intention = _normalize_intention(raw_intention)
        concepts = _parse_concept_list("".join(raw_concepts))
        if concepts and _is_valid_intention(intention, request):
            intentions.setdefault(_normalize_text(intention), (intention, concepts))
    return list(intentions.values())[:MAX_INTENTIONS_PER_SESSION] or None


def parse_concepts(request: str, completion: str) -> list[str] | None:
    """Return the concepts of the intention `request`, or None if `completion` is malformed or copies an example."""
    lines = _split_lines(completion)
    label_indices = [index for index, line in enumerate(lines) if _CONCEPT_LABEL.match(line)]
    if label_indices:
        # The concepts follow the last label, on its line or as a list below it.
        label_index = label_indices[-1]
        inline_text = _CONCEPT_LABEL.sub("", lines[label_index]).strip()
        lines = [inline_text] if inline_text else lines[label_index + 1 :]
    text = ", ".join(line for line in lines if not line.endswith(":"))
    normalized_request = _normalize_text(request)
    concepts = [concept for concept in _parse_concept_list(text) if _normalize_text(concept) != normalized_request]
    copies_example = any(
        concepts == _parse_concept_list(example_completion) and request != example_request
        for example_request, example_completion in CONCEPT_PROMPT.examples
    )
    min_count = 1 if label_indices else _MIN_UNLABELED_CONCEPTS
    if len(concepts) < min_count or copies_example:
        return None
    return concepts
