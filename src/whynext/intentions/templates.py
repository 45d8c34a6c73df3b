"""Templates that verbalize edges for the scorer: the paper's five for three intention relations, and `serves`."""

from whynext.graph.schema import BEFORE, CAUSES, SIMULTANEOUS

# The two templates of a directed relation state one claim in opposite word orders, so a scorer's word order bias
# cancels in their mean.
TEMPLATES = {
    BEFORE: {
        "precedence": "People {head} usually before they {tail}.",
        "succession": "People {tail} usually after they {head}.",
    },
    SIMULTANEOUS: {"simultaneity": "People {head}, and simultaneously, they {tail}."},
    CAUSES: {
        "cause": "People {tail} because they {head}.",
        "result": "People {head}, as a result, they {tail}.",
    },
}


def to_verb_phrase(intention: str) -> str:
    """Convert `intention` to a phrase that can follow "People": "To make tea." becomes "make tea"."""
    words = intention.strip().rstrip(".!").split()
    if len(words) > 1 and words[0].lower() == "to":
        del words[0]
    if words and words[0][1:].islower():
        words[0] = words[0].lower()
    return " ".join(words)


def build_statements(relation: str, head: str, tail: str) -> list[str]:
    """Return one statement per template of `relation`, asserting the edge from `head` to `tail`."""
    return [
        template.format(head=to_verb_phrase(head), tail=to_verb_phrase(tail))
        for template in TEMPLATES[relation].values()
    ]


def build_use_statement(product: str, intention: str) -> str:
    """Return the statement that asserts a `serves` edge from `product` to `intention`."""
    return f'"{product}" is used to {to_verb_phrase(intention)}.'
