"""The relevant targets of each test query."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import sparse

from whynext.data.vocabulary import UNKNOWN, Vocabulary
from whynext.errors import InputError
from whynext.linalg.sparse import count_pairs
from whynext.utils.progress import log


@dataclass(frozen=True)
class GroundTruth:
    """The test queries and their relevant targets."""

    relevant_items: sparse.csr_array
    """Shape (queries, targets). The columns after the model's own are the targets that it does not know."""
    rows: np.ndarray
    """Shape (queries,). Each query's row in the model, or UNKNOWN."""

    @classmethod
    def from_pairs(cls, pairs: pl.DataFrame, queries: Vocabulary, targets: Vocabulary) -> GroundTruth:
        """Encode the columns query and target of `pairs`. An id that the model's vocabularies lack counts as a miss."""
        test_queries = Vocabulary.from_columns(pairs["query"])
        query_rows = queries.encode(test_queries.ids)
        is_unknown_query = query_rows == UNKNOWN
        if is_unknown_query.all():
            raise InputError(
                f"The model knows no query of the test file, such as {test_queries.ids[0]!r}. "
                f"Queries are ids of the fitted data, such as {queries.ids[0]!r}."
            )
        unknown_targets = pairs["target"].filter(targets.encode(pairs["target"]) == UNKNOWN).unique()
        if is_unknown_query.any() or len(unknown_targets):
            log.info(
                f"The model does not know {is_unknown_query.sum():,} of the queries and "
                f"{len(unknown_targets):,} of the targets. They count as misses."
            )
        all_targets = Vocabulary(pl.concat([targets.ids, unknown_targets]))
        shape = (len(test_queries), len(all_targets))
        relevant_items = count_pairs(test_queries.encode(pairs["query"]), all_targets.encode(pairs["target"]), shape)
        return cls(relevant_items, query_rows)

    @classmethod
    def from_holdout(cls, holdout: sparse.csr_array) -> GroundTruth:
        """Select the non-empty rows of `holdout`, which has a row for each of the model's queries."""
        query_rows = np.flatnonzero(np.diff(holdout.indptr))
        return cls(holdout[query_rows], query_rows)
