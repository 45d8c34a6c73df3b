import pytest

from whynext.intentions.parsing import parse_concepts, parse_intentions
from whynext.intentions.prompts import INTENTION_PROMPT

REQUEST = "- Acme glass teapot with infuser\n- Green tea"


@pytest.mark.parametrize(
    "completion",
    [
        "To brew their own tea | tea, hot drinks",
        "Sure! Here are the intentions:\n\n1. **To brew their own tea** | Tea, Hot drinks.\n\nLet me know!",
        "<think>\nTo guess wildly | maybe\n</think>\n* Brew your own tea | *tea*; hot drinks",
        "To guess wildly | maybe</think>- They want to brew their own tea. (Concepts: tea, hot drinks)",
        "```\nTO BREW THEIR OWN TEA | TEA, HOT DRINKS, TEA\n```",
        "| Purpose | Concepts |\n|---|---|\n| To brew their own tea | tea, hot drinks |",
        "To brew and brew their own tea | tea, hot drinks\nTo brew their own tea | again\nTo serve a",
    ],
)
def test_intentions_are_parsed_from_varied_formats(completion):
    assert parse_intentions(REQUEST, completion) == [("brew their own tea", ["tea", "hot drinks"])]


def test_proper_nouns_keep_case_and_excess_intentions_are_dropped():
    completion = "\n".join(f"To toast the {day} guests | parties" for day in ("Christmas", "Easter", "Diwali", "Eid"))
    texts = [text for text, _ in parse_intentions(REQUEST, completion)]
    assert texts == ["toast the Christmas guests", "toast the Easter guests", "toast the Diwali guests"]


@pytest.mark.parametrize(
    "completion",
    [
        "",
        "I'm sorry, but I can't help with that.",
        "I cannot say | unknown",
        "The shopper likes tea | tea",
        "To brew tea. It is a popular drink | tea",
        "To brew tea",
        "To brew tea |",
        "To brew a pot of | tea",
        "To <purpose> | <concept>, <concept>",
        "<think>To brew tea | tea",
        "Acme glass teapot with infuser | tea",
        "To buy a glass teapot | tea",
        "To keep their old guitar in tune | music",
        *(completion for _, completion in INTENTION_PROMPT.examples),
    ],
)
def test_malformed_intention_completion_returns_none(completion):
    assert parse_intentions(REQUEST, completion) is None


@pytest.mark.parametrize(
    "completion",
    [
        "Concepts: tea, hot drinks",
        "Tea, and hot drinks.",
        "Sure!\n**Concepts:** Tea; hot drinks; brew tea\nHope that helps",
        "<think>a, b</think>Here are two concepts:\n1. Tea\n2. **Hot drinks**",
    ],
)
def test_concepts_are_parsed_from_varied_formats(completion):
    assert parse_concepts("brew tea", completion) == ["tea", "hot drinks"]


@pytest.mark.parametrize(
    "completion",
    ["", "Concepts:", "Concepts: none", "Sorry, no idea, friend", "Request denied", "Concepts: bike repair, cycling"],
)
def test_malformed_concept_completion_returns_none(completion):
    assert parse_concepts("brew tea", completion) is None
