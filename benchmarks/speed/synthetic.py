"""Generates seeded synthetic data with the size and skew of the real datasets, but no learnable structure."""

import itertools
import string

import numpy as np
import polars as pl

SUPPLIER_COUNT = 6_677
BUYER_COUNT = 15_279
PAIR_COUNT = 347_000
KEYWORD_COUNT = 20_000
KEYWORD_LENGTH = 5
KEYWORDS_PER_LINE = 5
INDUSTRY_COUNT = 400

SESSION_COUNT = 22_363
ITEM_COUNT = 12_101
EVENT_COUNT = 176_000
MIN_SESSION_LENGTH = 4


def _sample_skewed(rng: np.random.Generator, value_count: int, size: int, sigma: float = 1.0) -> np.ndarray:
    """Sample `size` of `range(value_count)` with log-normal popularity. Each value occurs if `size` permits."""
    weights = rng.lognormal(sigma=sigma, size=value_count)
    samples = rng.choice(value_count, size, p=weights / weights.sum())
    samples[:value_count] = np.arange(min(value_count, size))
    return samples


def generate_invoices(scale: float) -> pl.DataFrame:
    """Return one invoice line per supplier-buyer pair. At `scale` 1 the graph is as large as the B2B paper's."""
    rng = np.random.default_rng(0)
    supplier_count = round(SUPPLIER_COUNT * scale)
    buyer_count = round(BUYER_COUNT * scale)
    pair_count = round(PAIR_COUNT * scale)
    keyword_count = round(KEYWORD_COUNT * scale)
    sample_count = 2 * pair_count  # Oversampled, because duplicate pairs are dropped.
    pairs = pl.DataFrame(
        {
            "supplier": _sample_skewed(rng, supplier_count, sample_count),
            "buyer": _sample_skewed(rng, buyer_count, sample_count, sigma=0.7),
        }
    )
    pairs = pairs.unique(maintain_order=True).head(pair_count)
    letter_tuples = itertools.product(string.ascii_lowercase, repeat=KEYWORD_LENGTH)
    keywords = np.array(["".join(letters) for letters in itertools.islice(letter_tuples, keyword_count)])
    keyword_indices = _sample_skewed(rng, keyword_count, len(pairs) * KEYWORDS_PER_LINE, sigma=2.1)
    line_keywords = keywords[keyword_indices].reshape(len(pairs), -1)
    return pairs.select(
        supplier=pl.format("S{}", "supplier"),
        buyer=pl.format("B{}", "buyer"),
        item=pl.Series(map(" ".join, line_keywords.tolist())),
        supplier_industry=_sample_skewed(rng, INDUSTRY_COUNT, supplier_count)[pairs["supplier"]],
        buyer_industry=_sample_skewed(rng, INDUSTRY_COUNT, buyer_count)[pairs["buyer"]],
    )


def generate_events(scale: float) -> pl.DataFrame:
    """Return sessions with long-tailed lengths. At `scale` 1 they have the size and shape of Amazon Beauty."""
    rng = np.random.default_rng(0)
    session_count = round(SESSION_COUNT * scale)
    item_count = round(ITEM_COUNT * scale)
    event_count = round(EVENT_COUNT * scale)
    weights = rng.lognormal(sigma=1.3, size=session_count)
    extra_event_count = event_count - MIN_SESSION_LENGTH * session_count
    lengths = MIN_SESSION_LENGTH + rng.multinomial(extra_event_count, weights / weights.sum())
    session_indices = np.repeat(np.arange(session_count), lengths)
    return pl.DataFrame({"session": session_indices, "item": _sample_skewed(rng, item_count, event_count)})
