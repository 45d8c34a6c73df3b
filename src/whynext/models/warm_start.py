"""Transfers the weights of a trained BPR or KGAT model to a graph with different nodes and relations."""

from dataclasses import dataclass

import numpy as np
import torch

from whynext.data.vocabulary import UNKNOWN, Vocabulary
from whynext.graph.store import Graph
from whynext.linalg.sparse import count_pairs, normalize_rows_l1, scale_columns
from whynext.models.kgat import Kgat

_POPULARITY_COLUMN = 0  # See `compute_spectral_embedding`.
_NEW_NODE_POPULARITY_QUANTILE = 0.25


@dataclass(frozen=True)
class WarmStartState:
    """The previous model's graph and its state dict."""

    graph: Graph
    weights: dict[str, np.ndarray]


def transfer_embedding(warm_start: WarmStartState, graph: Graph) -> torch.Tensor:
    """Return initial embeddings for `graph`, of shape (nodes, embedding_dim).

    A known node keeps its embedding. A new node gets the mean embedding of its known neighbors, and the lower quartile
    of the popularity of its node type.
    """
    previous_embedding = warm_start.weights["embedding"]
    previous_keys = np.full(graph.node_count, UNKNOWN)
    for node_type in graph.vocabularies.keys() & warm_start.graph.vocabularies.keys():
        node_ids = graph.vocabularies[node_type].ids
        previous_keys[graph.key_ranges[node_type]] = warm_start.graph.find_keys(node_type, node_ids)
    # BPR has embeddings for users and items only.
    is_known = (previous_keys != UNKNOWN) & (previous_keys < len(previous_embedding))
    embedding = previous_embedding[previous_keys * is_known] * is_known[:, None]

    shape = (graph.node_count, graph.node_count)
    adjacency = count_pairs(graph.edges["head"].to_numpy(), graph.edges["tail"].to_numpy(), shape)
    known_neighbors = scale_columns((adjacency + adjacency.T)[~is_known], is_known)
    embedding[~is_known] = normalize_rows_l1(known_neighbors) @ embedding

    for key_range in graph.key_ranges.values():
        type_keys = slice(key_range.start, key_range.stop)
        popularity = embedding[type_keys, _POPULARITY_COLUMN]  # A view, so writes go to `embedding`.
        known_mask = is_known[type_keys]
        if known_mask.any():
            popularity[~known_mask] = np.quantile(popularity[known_mask], _NEW_NODE_POPULARITY_QUANTILE)
        else:
            popularity[:] = 0
    return torch.from_numpy(embedding)


@torch.no_grad()
def transfer_layers(warm_start: WarmStartState, kgat: Kgat, relations: Vocabulary) -> None:
    """Copy the propagation layers into `kgat`, and the parameters of those `relations` that the previous model has."""
    previous_relations = Vocabulary.from_columns(warm_start.graph.edges["relation"])
    forward_ids = previous_relations.encode(relations.ids)
    # The second half of a per-relation parameter belongs to the inverse relations.
    previous_ids = np.append(forward_ids, forward_ids + len(previous_relations))
    is_known = np.tile(forward_ids != UNKNOWN, 2)
    for name, parameter in kgat.named_parameters():
        if name.startswith("layers"):
            parameter.copy_(torch.tensor(warm_start.weights[name]))
        elif name != "embedding":
            parameter[is_known] = torch.tensor(warm_start.weights[name][previous_ids[is_known]])
