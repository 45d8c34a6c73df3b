"""Links sessions to the intentions that their items serve. A session without such an item gets no link."""

from dataclasses import replace

import numpy as np
import polars as pl
from scipy import sparse

from whynext.data.sequences import Sequences
from whynext.graph.schema import SERVES
from whynext.graph.store import Graph
from whynext.linalg.dense import compute_pair_dots
from whynext.linalg.sparse import binarize, get_entry_rows, keep_top_k_per_row, split_row_blocks
from whynext.models.intention_predictor import IntentionPredictor

LINKS_PER_SESSION = 3
_MIN_LINK_SCORE = 1e-6  # A sparse matrix cannot distinguish a zero score from a missing edge.


def link_sessions(predictor: IntentionPredictor, serves: sparse.csr_array, sessions: Sequences) -> sparse.csr_array:
    """Return link scores of shape (sessions, intentions). `serves` has the shape (items, intentions).

    Of the intentions that its items serve, each session keeps the top `LINKS_PER_SESSION` by `predictor` score.
    """
    intention_vectors = predictor.get_intention_vectors()
    link_blocks = []
    for block in split_row_blocks(len(sessions), intention_vectors.shape[1]):
        candidates = binarize(sessions[block].to_count_matrix(serves.shape[0]) @ serves)
        nonempty_rows = np.flatnonzero(np.diff(candidates.indptr))
        session_vectors = predictor.compute_session_vectors(sessions[block][nonempty_rows])
        vector_rows = np.searchsorted(nonempty_rows, get_entry_rows(candidates))
        scores = compute_pair_dots(session_vectors, vector_rows, intention_vectors, candidates.indices)
        candidates.data = scores.clip(_MIN_LINK_SCORE, 1)
        link_blocks.append(keep_top_k_per_row(candidates, LINKS_PER_SESSION))
    return sparse.vstack(link_blocks, format="csr")


def add_session_links(graph: Graph, predictor: IntentionPredictor, sessions: Sequences) -> Graph:
    """Return a copy of `graph` with the links of unannotated sessions recomputed from their items in `sessions`."""
    graph = Graph(graph.vocabularies, graph.edges.filter(pl.col("origin") != "linked"), graph.aliases)
    is_annotated = np.diff(graph.to_matrix("session", "has_intention", "intention").indptr) > 0
    # Annotated sessions become empty, which preserves the indices of the others.
    unannotated = replace(sessions, starts=np.where(is_annotated, sessions.ends, sessions.starts))
    links = link_sessions(predictor, graph.to_matrix("item", SERVES, "intention", "score"), unannotated)
    graph.add_matrix_edges("session", "has_intention", "intention", links, "linked", value="score")
    return graph
