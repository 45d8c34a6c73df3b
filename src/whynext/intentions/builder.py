"""Builds the intention graph from filtered annotations: links items and sessions, then scores relations."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy import sparse

from whynext.data.sequences import Sequences
from whynext.data.vocabulary import UNKNOWN
from whynext.graph.schema import SERVES
from whynext.graph.store import Graph
from whynext.intentions.concepts import Concepts
from whynext.intentions.dataset import SessionDataset
from whynext.intentions.filtering import FilteredIntentions
from whynext.intentions.linking import add_session_links
from whynext.intentions.relation_candidates import select_candidate_pairs
from whynext.intentions.relations import score_relations
from whynext.intentions.templates import TEMPLATES
from whynext.intentions.verification import select_serves_edges
from whynext.linalg.sparse import binarize, count_pairs, get_entry_rows
from whynext.llm.scorers.base import PlausibilityModel
from whynext.models.intention_predictor import IntentionPredictor, fit_predictor
from whynext.settings import SessionSettings
from whynext.utils.device import resolve_device

_LOW_COVERAGE_THRESHOLD = 0.9


@dataclass(frozen=True)
class IntentionGraph:
    graph: Graph
    """All nodes, and all edges that are incident to an intention."""
    predictor: IntentionPredictor


def summarize_intention_graph(graph: Graph) -> list[str]:
    """Return log messages with the node counts, relation counts and session coverage of `graph`."""
    vocabularies = graph.vocabularies
    session_count = len(vocabularies["session"])
    covered_count = graph.edges.filter(relation="has_intention")["head"].n_unique()
    relation_counts = ", ".join(f"{(graph.edges['relation'] == name).sum():,} {name}" for name in TEMPLATES)
    hint = " Raise --llm-sessions to cover more." if covered_count < _LOW_COVERAGE_THRESHOLD * session_count else ""
    return [
        f"The graph has {len(vocabularies['intention']):,} intentions and {len(vocabularies['concept']):,} concepts. "
        f"Relations: {relation_counts}.",
        f"{covered_count:,} of the {session_count:,} sessions ({covered_count / session_count:.1%}) "
        f"have an intention that fits.{hint}",
    ]


def build_intention_graph(
    dataset: SessionDataset,
    sessions: Sequences,
    item_embeddings: np.ndarray,
    filtered: FilteredIntentions,
    concepts: Concepts,
    scorer: PlausibilityModel,
    settings: SessionSettings,
    previous_graph: Graph | None,
) -> IntentionGraph:
    """Build the intention graph and fit its session-to-intention predictor.

    `sessions` holds the training events of `dataset`. No other events are read.

    The edges of `previous_graph` are kept. `scorer` is then called only for pairs with a new item or intention, and
    its budgets are scaled by the fraction of intentions that are new.
    """
    intention_names = filtered.intentions.nodes.names
    graph = _build_annotation_graph(dataset, len(sessions), filtered, concepts)

    popularity = binarize(sessions.to_count_matrix(len(dataset.items))).sum(axis=0)
    is_new_item = _find_new_nodes(graph, previous_graph, "item")
    is_new_intention = _find_new_nodes(graph, previous_graph, "intention")
    new_fraction = is_new_intention.mean()
    serves_candidates = filtered.serves.copy()
    serves_candidates.data *= (
        is_new_item[get_entry_rows(serves_candidates)] | is_new_intention[serves_candidates.indices]
    )
    serves_candidates.eliminate_zeros()
    link_budget = round(new_fraction * settings.link_calls)
    serves_edges = select_serves_edges(dataset, serves_candidates, intention_names, popularity, scorer, link_budget)
    _copy_previous_edges(previous_graph, graph, "item", [SERVES])
    graph.add_edges("item", serves_edges.with_columns(relation=pl.lit(SERVES)), "intention")
    serves = graph.to_matrix("item", SERVES, "intention", "score")

    annotated_links = graph.to_matrix("session", "has_intention", "intention")
    is_annotated = np.diff(annotated_links.indptr) > 0
    device = resolve_device(settings.device)
    predictor = fit_predictor(
        item_embeddings, filtered.embeddings, sessions[is_annotated], annotated_links[is_annotated], device
    )
    graph = add_session_links(graph, predictor, sessions)

    session_intentions = binarize(graph.to_matrix("session", "has_intention", "intention"))
    intention_concepts = binarize(graph.to_matrix("intention", "has_concept", "concept"))
    pairs = select_candidate_pairs(
        filtered.embeddings,
        intention_concepts,
        (session_intentions.T @ session_intentions).tocsr(),
        _count_precedence(dataset, sessions, serves),
    )
    pairs = pairs.filter(is_new_intention[pairs["head"].to_numpy()] | is_new_intention[pairs["tail"].to_numpy()])
    threshold = settings.relation_threshold or scorer.threshold
    relation_budget = round(new_fraction * settings.relation_calls)
    relations = score_relations(
        intention_names.to_list(), filtered.embeddings, pairs, scorer, threshold, relation_budget
    )
    _copy_previous_edges(previous_graph, graph, "intention", list(TEMPLATES))
    graph.add_edges("intention", relations, "intention")
    return IntentionGraph(graph, predictor)


def _build_annotation_graph(
    dataset: SessionDataset, session_count: int, filtered: FilteredIntentions, concepts: Concepts
) -> Graph:
    """Return all nodes and aliases, with the `has_intention` and `has_concept` edges that the annotations state."""
    graph = Graph(
        {
            "item": dataset.items,
            "session": dataset.session_ids,
            "intention": filtered.intentions.nodes,
            "concept": concepts.merged.nodes,
        }
    )
    graph.add_aliases("intention", filtered.intentions.aliases)
    graph.add_aliases("concept", concepts.merged.aliases)
    shape = (session_count, len(filtered.intentions.nodes))
    for (origin,), group in filtered.accepted_annotations.group_by("origin", maintain_order=True):
        pair_counts = count_pairs(group["session"].to_numpy(), group["row"].to_numpy(), shape)
        graph.add_matrix_edges("session", "has_intention", "intention", binarize(pair_counts), str(origin))
    graph.add_edges("intention", concepts.edges, "concept")
    return graph


def _find_new_nodes(graph: Graph, previous_graph: Graph | None, node_type: str) -> np.ndarray:
    """Return a mask of the nodes of `node_type` that `previous_graph` lacks."""
    node_count = len(graph.vocabularies[node_type])
    if previous_graph is None:
        return np.ones(node_count, dtype=bool)
    existing_rows = graph.find_rows(node_type, previous_graph.vocabularies[node_type].ids)
    return ~np.isin(np.arange(node_count), existing_rows)


def _copy_previous_edges(previous_graph: Graph | None, graph: Graph, head_type: str, relations: list[str]) -> None:
    """Add to `graph` the previous edges of `relations` whose endpoints still exist, as nodes or as aliases."""
    if previous_graph is None:
        return
    edges = previous_graph.edges.filter(pl.col("relation").is_in(relations))
    heads = graph.find_rows(head_type, previous_graph.nodes["id"].gather(edges["head"]))
    tails = graph.find_rows("intention", previous_graph.nodes["id"].gather(edges["tail"]))
    keep_mask = (heads != UNKNOWN) & (tails != UNKNOWN)
    if head_type != "item":
        keep_mask &= heads != tails  # An edge between two merged intentions would be a self-loop.
    remapped_edges = (
        edges.with_columns(head=heads, tail=tails)
        .filter(keep_mask)
        .unique(["relation", "head", "tail"], keep="first", maintain_order=True)
    )
    graph.add_edges(head_type, remapped_edges, "intention")


def _count_precedence(dataset: SessionDataset, sessions: Sequences, serves: sparse.csr_array) -> sparse.csr_array:
    """Count how often the row's intention is served before the column's. The shape is (intentions, intentions).

    The two halves of each session are compared, and so are consecutive sessions of one user.
    """

    def find_served_intentions(sequences: Sequences) -> sparse.csr_array:
        return binarize(sequences.to_count_matrix(serves.shape[0]) @ serves)

    def stack_served_intentions(halves: Sequences, session_indices: np.ndarray) -> sparse.csr_array:
        blocks = [find_served_intentions(halves), find_served_intentions(sessions[session_indices])]
        return sparse.vstack(blocks, format="csr")

    next_sessions, previous_sessions, _ = dataset.session_metadata.find_previous_sessions(np.arange(len(sessions)), 1)
    first_halves, second_halves = sessions.split_halves()
    served_before = stack_served_intentions(first_halves, previous_sessions)
    served_after = stack_served_intentions(second_halves, next_sessions)
    # An intention that is served both before and after is no evidence of order.
    served_in_both = served_before.multiply(served_after)
    return ((served_before - served_in_both).T @ (served_after - served_in_both)).tocsr()
