"""Generates synthetic data of the papers' full sizes, with learnable structure.

made_up.py sessions|market|graph DIRECTORY SCALE

Accuracy on this data does not predict accuracy on real data.
"""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
import polars as pl
from pyarrow import parquet

from whynext.data.vocabulary import Vocabulary
from whynext.graph.store import EDGE_SCHEMA, Graph
from whynext.linalg.sparse import expand_counts

PRODUCT_TYPES = """lamp kettle tent boots brush mirror blanket basket helmet camera candle pillow ladder jacket bottle
speaker notebook wallet hammer guitar puzzle towel umbrella backpack scarf clock knife rug chair shelf gloves cable
printer sponge vase bucket mat stove fan racket""".split()  # noqa: SIM905
USE_CASES = """camping baking travel garden office nursery fishing cycling wedding school kitchen bathroom garage beach
yoga hiking painting sewing gaming party picnic running skiing reading cleaning coffee winter summer dog cat baby
barbecue sailing golf tennis dance chess pottery caravan bedroom balcony studio workshop holiday birthday concert
climbing swimming knitting hunting""".split()  # noqa: SIM905
ADJECTIVES = """red blue green black white grey pink yellow wooden steel cotton leather glass bamboo plastic small large
light heavy soft round square folding portable classic modern vintage waterproof
wireless striped""".split()  # noqa: SIM905
VERBS = ["prepare for", "get better at", "spend a weekend on", "teach a child about", "equip a club for", "take up"]

# Sessions: the size of Amazon M2.
SESSION_COUNT = 1_200_000
ITEM_COUNT = 500_000
ITEMS_PER_CATEGORY = 250
SESSION_END_PROBABILITY = 0.24
RANDOM_CATEGORY_PROBABILITY = 0.15
SEQUENTIAL_ITEM_PROBABILITY = 0.5
ANNOTATION_INTERVAL = 100

# Market: the size of the B2B paper's unfiltered data.
SUPPLIER_COUNT = 70_000
BUYER_COUNT = 950_000
INVOICE_LINE_COUNT = 2_000_000
INDUSTRY_COUNT = 500
SUPPLIER_INDUSTRIES_PER_BUYER = 8
KEYWORDS_PER_INDUSTRY = 120
# Less than KEYWORDS_PER_INDUSTRY, so adjacent industries share keywords.
INDUSTRY_KEYWORD_STRIDE = 37

# Graph: the intention paper's counts of sessions, intentions, concepts and their edges, plus items.
NODE_COUNTS = {"item": 500_000, "session": 1_176_296, "intention": 2_956_195, "concept": 110_741}
# (source node type, relation, target node type, edge count). The edges are spread evenly over the source nodes.
EDGE_TYPES = [
    ("session", "in_session", "item", 6_000_000),
    ("item", "serves", "intention", 1_500_000),
    ("session", "has_intention", "intention", 5_115_587),
    ("intention", "has_concept", "concept", 5_115_212),
    *(("intention", relation, "intention", 341_649_216 // 3) for relation in ("before", "simultaneous", "causes")),
]
NODE_ID_DIGITS = 7
EDGES_PER_CHUNK = 5_000_000
# At scale 1, as a fraction of the number of target nodes.
TARGET_OFFSET_STD = 0.0002

rng = np.random.default_rng(0)


def sample_skewed(value_count: int, size: int, sigma: float = 1.0) -> np.ndarray:
    """Sample `size` of `range(value_count)` with log-normal popularity."""
    weights = rng.lognormal(sigma=sigma, size=value_count)
    return rng.choice(value_count, size, p=weights / weights.sum())


def select_words(words: list[str], indices: np.ndarray) -> pl.Series:
    """Return `words` at `indices`, which wrap around."""
    return pl.Series(words).gather(indices % len(words))


def generate_events(session_categories: np.ndarray, session_lengths: np.ndarray, category_count: int) -> pl.DataFrame:
    """Return `session, item`. Each item is mostly from its session's category, and either sequential or popular."""
    session_indices, positions = expand_counts(session_lengths)
    event_count = len(session_indices)
    has_random_category = rng.random(event_count) < RANDOM_CATEGORY_PROBABILITY
    random_categories = rng.integers(category_count, size=event_count)
    categories = np.where(has_random_category, random_categories, session_categories[session_indices])
    start_offsets = rng.integers(ITEMS_PER_CATEGORY, size=len(session_lengths))
    strides = rng.integers(1, 4, size=event_count)
    sequential_offsets = (start_offsets[session_indices] + positions * strides) % ITEMS_PER_CATEGORY
    is_sequential = rng.random(event_count) < SEQUENTIAL_ITEM_PROBABILITY
    popular_offsets = sample_skewed(ITEMS_PER_CATEGORY, event_count, sigma=1.5)
    items = categories * ITEMS_PER_CATEGORY + np.where(is_sequential, sequential_offsets, popular_offsets)
    return pl.select(session=pl.format("S{}", pl.Series(session_indices)), item=pl.format("P{}", pl.Series(items)))


def write_sessions(output_directory: Path, scale: float) -> None:
    """Write a catalog, events, and intentions for one session in ANNOTATION_INTERVAL."""
    session_count = int(SESSION_COUNT * scale)
    item_count = int(ITEM_COUNT * scale)
    category_count = item_count // ITEMS_PER_CATEGORY
    item_categories = np.arange(item_count) // ITEMS_PER_CATEGORY
    adjectives = [select_words(ADJECTIVES, rng.integers(1000, size=item_count)) for _ in range(3)]
    use_cases = select_words(USE_CASES, item_categories)
    product_types = select_words(PRODUCT_TYPES, item_categories // len(USE_CASES))
    pl.select(
        item=pl.format("P{}", pl.int_range(item_count)),
        title=pl.format("{} {} {} {} for {}", *adjectives, product_types, use_cases),
        category=pl.format("{} > {}", use_cases, product_types),
    ).write_parquet(output_directory / "items.parquet")

    session_lengths = 1 + rng.geometric(SESSION_END_PROBABILITY, session_count)
    session_categories = sample_skewed(category_count, session_count, sigma=0.7)
    events = generate_events(session_categories, session_lengths, category_count)
    events.write_parquet(output_directory / "events.parquet")

    with (output_directory / "intentions.jsonl").open("w") as file:
        for session in range(0, session_count, ANNOTATION_INTERVAL):
            first_item = int(session_categories[session]) * ITEMS_PER_CATEGORY
            use_case = use_cases[first_item]
            product_type = product_types[first_item]
            texts = [
                f"{rng.choice(VERBS)} {use_case} with a {product_type}",
                f"replace an old {product_type} before {use_case}",
            ]
            intentions = [{"text": text, "concepts": [use_case, product_type]} for text in texts]
            print(json.dumps({"session_id": f"S{session}", "intentions": intentions}), file=file)


def write_market(output_directory: Path, scale: float) -> None:
    """Write invoices. Each supplier industry has its own keywords, and sells mostly to a few buyer industries.

    A company's industry is its index modulo INDUSTRY_COUNT. Every supplier and buyer has at least one invoice line.
    """
    supplier_count = int(SUPPLIER_COUNT * scale)
    buyer_count = int(BUYER_COUNT * scale)
    line_count = int(INVOICE_LINE_COUNT * scale)
    buyers = np.append(np.arange(buyer_count), sample_skewed(buyer_count, line_count - buyer_count, sigma=1.5))
    industry_choices = rng.integers(SUPPLIER_INDUSTRIES_PER_BUYER, size=line_count)
    # The multipliers are coprime to INDUSTRY_COUNT, so they permute the industries.
    preferred_industries = (buyers * 7 + industry_choices * 61) % INDUSTRY_COUNT
    indices_in_industry = sample_skewed(supplier_count // INDUSTRY_COUNT, line_count, sigma=1.3)
    suppliers = indices_in_industry * INDUSTRY_COUNT + preferred_industries
    suppliers[rng.permutation(line_count)[:supplier_count]] = np.arange(supplier_count)
    supplier_industries = suppliers % INDUSTRY_COUNT

    letter_tuples = itertools.product("bdfgklmnprstvz", "aeiou", "klmnrst", "aeiou", "dklmnrst")
    keywords = ["".join(letters) for letters in letter_tuples]
    keyword_offsets = supplier_industries * INDUSTRY_KEYWORD_STRIDE
    item_keywords = [
        select_words(keywords, keyword_offsets + sample_skewed(KEYWORDS_PER_INDUSTRY, line_count)) for _ in range(3)
    ]
    pl.select(
        supplier=pl.format("S{}", pl.Series(suppliers)),
        buyer=pl.format("B{}", pl.Series(buyers)),
        supplier_industry=pl.format("X{}", pl.Series(supplier_industries)),
        buyer_industry=pl.format("X{}", pl.Series(buyers % INDUSTRY_COUNT)),
        item=pl.format("{} {} {}", *item_keywords),
    ).write_csv(output_directory / "invoices.csv")


def build_vocabularies(scale: float) -> dict[str, Vocabulary]:
    """Return the vocabulary of each node type of the synthetic graph. The ids are zero-padded row indices."""
    return {
        node_type: Vocabulary(pl.int_range(int(count * scale), eager=True).cast(str).str.zfill(NODE_ID_DIGITS))
        for node_type, count in NODE_COUNTS.items()
    }


def build_edge_table(source_keys: np.ndarray, relation: str, target_keys: np.ndarray) -> pl.DataFrame:
    """Return edges with random scores, in EDGE_SCHEMA."""
    if relation == "in_session":  # These are generated per session, but point from the item to the session.
        endpoints = {"head": target_keys, "tail": source_keys}
    else:
        endpoints = {"head": source_keys, "tail": target_keys}
    edges = pl.DataFrame(endpoints | {"score": rng.integers(50, 100, len(source_keys)) / 100})
    edges = edges.with_columns(relation=pl.lit(relation), origin=pl.lit("synthetic"), support=1)
    return edges.select(EDGE_SCHEMA.names()).cast(EDGE_SCHEMA)


def write_graph(output_directory: Path, scale: float) -> None:
    """Write the edges of EDGE_TYPES to one Parquet file, in chunks."""
    graph = Graph(build_vocabularies(scale))
    arrow_schema = pl.DataFrame(schema=EDGE_SCHEMA).to_arrow().schema
    with parquet.ParquetWriter(output_directory / "edges.parquet", arrow_schema) as writer:
        for source_type, relation, target_type, full_edge_count in EDGE_TYPES:
            edge_count = int(full_edge_count * scale)
            source_count = len(graph.vocabularies[source_type])
            target_count = len(graph.vocabularies[target_type])
            for start in range(0, edge_count, EDGES_PER_CHUNK):
                end = min(start + EDGES_PER_CHUNK, edge_count)
                source_rows = np.arange(start, end) * source_count // edge_count
                # Each target is near its source's relative position, as within a topic. With uniform targets, no
                # meta-path would connect two sessions.
                offsets = rng.normal(0, TARGET_OFFSET_STD / scale * target_count, len(source_rows)).astype(int)
                target_rows = (source_rows * target_count // source_count + offsets) % target_count
                source_keys = source_rows + graph.offsets[source_type]
                target_keys = target_rows + graph.offsets[target_type]
                writer.write_table(build_edge_table(source_keys, relation, target_keys).to_arrow())


def main() -> None:
    write_dataset = {"sessions": write_sessions, "market": write_market, "graph": write_graph}[sys.argv[1]]
    output_directory = Path(sys.argv[2])
    output_directory.mkdir(parents=True, exist_ok=True)
    write_dataset(output_directory, float(sys.argv[3]))


if __name__ == "__main__":
    main()
