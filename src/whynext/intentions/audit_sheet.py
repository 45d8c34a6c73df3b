"""Samples a blind audit sheet of edges and control pairs, with the questions of the intention paper's section 4.1."""

import base64
import json
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl

from whynext.errors import InputError
from whynext.graph.schema import SERVES
from whynext.graph.store import Graph
from whynext.intentions.templates import TEMPLATES, build_statements, to_verb_phrase

RANDOM_ORIGIN = "random pair"
TYPICAL_QUESTION = "typical"
RELATION_NODE_TYPES = {
    "has_intention": ("session", "intention"),
    SERVES: ("item", "intention"),
    "has_concept": ("intention", "concept"),
    **dict.fromkeys(TEMPLATES, ("intention", "intention")),
}
"""The head and tail node types of each model-generated relation."""

_YES_NO = "yes, no"
_SCALE = "plausible, somewhat plausible, not plausible, not applicable"
# The text and the answer choices of each question. The keys are saved in the sheet's codes.
_QUESTIONS = {
    "plausible": ("Could one or more of these products really be bought for this?", _YES_NO),
    TYPICAL_QUESTION: ("Is this a specific and usual reason to buy them, and not a vague or far-fetched one?", _YES_NO),
    "right": ("Is this a right concept for the intention?", _YES_NO),
    "accepted": ("How plausible is this, with its order or cause?", _SCALE),
}
_QUESTIONS_BY_RELATION = {
    "has_intention": ["plausible", TYPICAL_QUESTION],
    SERVES: ["plausible"],
    "has_concept": ["right"],
    **{relation: ["accepted"] for relation in TEMPLATES},
}
_SHEET_SCHEMA = dict.fromkeys(["products", "statement", "question", "choices", "answer", "code"], pl.String)
_MAX_DISPLAYED_PRODUCTS = 8
_MAX_TITLE_LENGTH = 90
_MAX_DECOMPRESSED_BYTES = 100_000
_PADDING_MODULUS = 16
_BASE32_BLOCK_LENGTH = 8
_CONTROL_OVERSAMPLING = 4  # Sampled pairs that are duplicates or edges are discarded.


class AuditCase(NamedTuple):
    """The metadata of one sheet row. It is encoded in the column `code`, so that raters cannot read it.

    The code depends on the class name and on the names and order of the fields.
    """

    question: str
    relation: str
    origin: str
    edge_count: int | None
    head: str
    tail: str

    def encode(self) -> str:
        # The checksum and the padding keep codes of one origin from sharing a prefix or a length.
        checksum = zlib.crc32(repr(self).encode())
        padding = " " * (zlib.crc32(self.head.encode()) % _PADDING_MODULUS)
        payload = json.dumps([checksum, *self, padding])
        return base64.b32encode(zlib.compress(payload.encode())).decode().rstrip("=")

    @classmethod
    def decode(cls, code: str) -> AuditCase:
        """Invert `encode`. Raises `InputError` if `code` is corrupt."""
        try:
            compressed = base64.b32decode(code + "=" * (-len(code) % _BASE32_BLOCK_LENGTH), casefold=True)
            decompressor = zlib.decompressobj()
            payload = json.loads(decompressor.decompress(compressed, _MAX_DECOMPRESSED_BYTES))
            case = cls(*payload[1:-1])
            if decompressor.eof and case.relation in RELATION_NODE_TYPES and case.question in _QUESTIONS:
                return case
        except ValueError, TypeError, KeyError, zlib.error:
            pass
        raise InputError(
            f"The code {code[:20]!r}... is damaged. Copy that column again from the sheet as it was drawn."
        )


def sample_audit_sheet(
    graph: Graph,
    item_embeddings: np.ndarray,
    intention_embeddings: np.ndarray,
    *,
    edges: int,
    controls: int,
    seed: int,
) -> pl.DataFrame:
    """Return a shuffled sheet of up to `edges` edges per relation and origin and `controls` random pairs per relation.

    The questions about one edge or pair are in consecutive rows.
    """
    rng = np.random.default_rng(seed)
    session_items = graph.to_matrix("item", "in_session", "session").T.tocsr()

    def format_products(items: np.ndarray, intention: int) -> str:
        """List the titles of the `items` most similar to `intention`. Edges and control pairs are truncated alike."""
        order = np.argsort(-item_embeddings[items] @ intention_embeddings[intention], kind="stable")
        displayed_items = np.sort(items[order[:_MAX_DISPLAYED_PRODUCTS]])
        lines = graph.vocabularies["item"].names.gather(displayed_items).str.head(_MAX_TITLE_LENGTH).to_list()
        if len(items) > len(displayed_items):
            lines.append(f"(and {len(items) - len(displayed_items)} more)")
        return "\n".join(lines)

    def format_pair(relation: str, head: int, tail: int) -> tuple[str, str]:
        """Return the values of the columns `products` and `statement`."""
        head_type, tail_type = RELATION_NODE_TYPES[relation]
        head_name = graph.vocabularies[head_type].names[head]
        tail_name = graph.vocabularies[tail_type].names[tail]
        if relation in TEMPLATES:
            return "", build_statements(relation, head_name, tail_name)[0]
        if relation == "has_concept":
            return "", f"Wanting to {to_verb_phrase(head_name)} is about \u201c{tail_name}\u201d."
        items = np.array([head]) if relation == SERVES else session_items[[head]].indices
        return format_products(items, tail), f"The shopper wants to {to_verb_phrase(tail_name)}."

    row_groups = []
    for relation, origin, edge_count, head, tail in _sample_pairs(graph, edges, controls, rng):
        head_type, tail_type = RELATION_NODE_TYPES[relation]
        head_id = graph.vocabularies[head_type].ids[head]
        tail_id = graph.vocabularies[tail_type].ids[tail]
        products, statement = format_pair(relation, head, tail)
        pair_rows = []
        for question in _QUESTIONS_BY_RELATION[relation]:
            code = AuditCase(question, relation, origin, edge_count, head_id, tail_id).encode()
            pair_rows.append((products, statement, *_QUESTIONS[question], None, code))
        row_groups.append(pair_rows)
    rows = [row for index in rng.permutation(len(row_groups)) for row in row_groups[index]]
    return pl.DataFrame(rows, schema=_SHEET_SCHEMA, orient="row")


def _sample_pairs(
    graph: Graph, max_edges: int, max_controls: int, rng: np.random.Generator
) -> Iterator[tuple[str, str, int | None, int, int]]:
    """Yield `(relation, origin, edge_count, head_index, tail_index)`. `edge_count` is None for a control pair."""
    for relation, (head_type, tail_type) in RELATION_NODE_TYPES.items():
        edges = graph.edges.filter(relation=relation).with_columns(
            pl.col("head") - graph.offsets[head_type], pl.col("tail") - graph.offsets[tail_type]
        )
        for (origin,), group in edges.group_by("origin", maintain_order=True):
            sampled_edges = group[rng.permutation(len(group))[:max_edges]]
            for head, tail in sampled_edges.select("head", "tail").iter_rows():
                yield relation, str(origin), len(group), head, tail
        if len(edges):
            for head, tail in _sample_control_pairs(graph, relation, edges, max_controls, rng).iter_rows():
                yield relation, RANDOM_ORIGIN, None, head, tail


def _sample_control_pairs(
    graph: Graph, relation: str, edges: pl.DataFrame, max_count: int, rng: np.random.Generator
) -> pl.DataFrame:
    """Return up to `max_count` distinct random `head, tail` pairs that are not in `edges`."""
    head_type, tail_type = RELATION_NODE_TYPES[relation]
    sample_size = _CONTROL_OVERSAMPLING * max_count
    heads = rng.integers(len(graph.vocabularies[head_type]), size=sample_size)
    tails = rng.integers(len(graph.vocabularies[tail_type]), size=sample_size)
    pairs = pl.DataFrame({"head": heads, "tail": tails}).cast(pl.Int32).unique(maintain_order=True)
    if relation in TEMPLATES:
        pairs = pairs.filter(pl.col("head") != pl.col("tail"))
        reversed_edges = edges.select(head="tail", tail="head")
        pairs = pairs.join(reversed_edges, on=pairs.columns, how="anti", maintain_order="left")
    return pairs.join(edges, on=pairs.columns, how="anti", maintain_order="left").head(max_count)
