"""The knowledge graph attention network, KGAT (Wang et al., 2019).

Equation numbers refer to section 4 of the B2B paper (see docs/prospects.md).
"""

from collections.abc import Iterator
from itertools import pairwise, starmap

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn import functional

from whynext.models.bpr import Bpr, compute_batch_sizes
from whynext.models.nn.checkpointing import apply_checkpointed
from whynext.models.nn.distributed import shard_batch
from whynext.models.nn.dropout import Dropout
from whynext.models.nn.sparse import SparseMatrix
from whynext.settings import KgTrainingSettings
from whynext.utils.global_settings import suppress_warnings
from whynext.utils.randomness import Linear, get_generator, sample_normal

_GROUPS_PER_CHUNK = 16_384
_RELATION_INIT_STD = 0.05
_CONSTANT_COLUMN_VALUE = 0.5


class TripleIndex:
    """The collaborative knowledge graph with the inverse of every edge, indexed for attention and propagation.

    Edges are sorted by head, relation and tail. An edge group is the edges that share a head and a relation.

    Attributes:
        heads, relation_ids, tails: Shape (edges,).
        group_heads, group_relation_ids: Shape (groups,).
        group_tails: A binary CSR tensor of shape (groups, nodes), with one entry per edge.
        relation_count: The number of relations, including the inverses.
        degrees: The number of edges of each head, of shape (nodes,).
        attention: The propagation matrix of shape (nodes, nodes), with one weight per edge.
    """

    def __init__(self, triples: np.ndarray, node_count: int, relation_count: int, device: torch.device) -> None:
        """`triples` has distinct rows (head, relation, tail). The inverse of relation r is r + `relation_count`."""
        heads, relation_ids, tails = (column.astype(np.int32) for column in triples.T)
        heads, tails = np.append(heads, tails), np.append(tails, heads)
        relation_ids = np.append(relation_ids, relation_ids + relation_count)
        self.relation_count = 2 * relation_count

        sort_keys = (heads.astype(np.int64) * self.relation_count + relation_ids) * node_count + tails
        self._sort_order = np.argsort(sort_keys).astype(np.int32)
        del sort_keys
        self.heads = heads[self._sort_order]
        self.relation_ids = relation_ids[self._sort_order]
        self.tails = tails[self._sort_order]

        is_group_start = (np.diff(self.heads, prepend=-1) | np.diff(self.relation_ids, prepend=-1)) != 0
        # group * node_count + tail, which is sorted and so supports binary search.
        self._edge_keys = (np.cumsum(is_group_start) - 1) * node_count + self.tails
        self.group_heads = torch.as_tensor(self.heads[is_group_start], device=device)
        self.group_relation_ids = torch.as_tensor(self.relation_ids[is_group_start], device=device)
        self.degrees = torch.as_tensor(np.bincount(heads, minlength=node_count), device=device)
        self.attention = SparseMatrix(self.heads, self.tails, node_count, device)

        edge_count = len(self.heads)
        indptr = np.append(np.flatnonzero(is_group_start), edge_count).astype(np.int32)
        shape = (len(indptr) - 1, node_count)
        csr_arguments: tuple = (indptr, self.tails, np.ones(edge_count, dtype=np.float32), shape)
        with suppress_warnings():  # PyTorch warns that CSR tensors are in beta.
            self.group_tails = torch.sparse_csr_tensor(*csr_arguments, device=device, check_invariants=False)

    def is_existing_edge(self, edge_indices: np.ndarray, new_tails: np.ndarray) -> np.ndarray:
        """Return whether each edge at `edge_indices` is in the graph after `new_tails` replaces its tail."""
        keys = self._edge_keys[edge_indices] - self.tails[edge_indices] + new_tails
        return self._edge_keys.take(np.searchsorted(self._edge_keys, keys), mode="clip") == keys

    def get_attention_by_triple(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the attention weights from head to tail and from tail to head, in the order of `triples`."""
        weights = np.empty(len(self._sort_order), dtype=np.float32)
        weights[self._sort_order] = self.attention.weights.cpu().numpy()
        head_to_tail, tail_to_head = weights.reshape(2, -1)
        return head_to_tail, tail_to_head


class BiInteraction(nn.Module):
    """KGAT's bi-interaction aggregator (equation 5): LeakyReLU(W1 (e + n)) + LeakyReLU(W2 (e * n))."""

    def __init__(self, input_dim: int, output_dim: int) -> None:
        super().__init__()
        # These attribute names are saved state-dict keys: `of_sum` is W1 and `of_product` is W2.
        self.of_sum = Linear(input_dim, output_dim, bias=False)
        self.of_product = Linear(input_dim, output_dim, bias=False)

    def forward(self, node_vectors: Tensor, neighbor_vectors: Tensor) -> Tensor:
        sum_term = self.of_sum(node_vectors + neighbor_vectors)
        product_term = self.of_product(node_vectors * neighbor_vectors)
        return functional.leaky_relu(sum_term, inplace=True) + functional.leaky_relu(product_term, inplace=True)


class Kgat(Bpr):
    """KGAT (Wang et al., 2019): y(u, i) = (e_u^0 | ... | e_u^L) . (e_i^0 | ... | e_i^L).

    e^0 is a node's embedding, e^l is its output of propagation layer l, and | is concatenation.
    """

    def __init__(self, initial_embedding: Tensor, graph: TripleIndex, settings: KgTrainingSettings) -> None:
        super().__init__(initial_embedding, settings)
        self.graph = graph
        embedding_dim = settings.width
        layer_dims = (embedding_dim, *settings.layers)
        # These attribute names are saved state-dict keys: `relation_embedding` is e_r and `projections` is W_r.
        self.relation_embedding = nn.Parameter(sample_normal(graph.relation_count, embedding_dim) * _RELATION_INIT_STD)
        self.projections = nn.Parameter(
            sample_normal(graph.relation_count, embedding_dim, embedding_dim) / embedding_dim**0.5
        )
        self.layers = nn.ModuleList(starmap(BiInteraction, pairwise(layer_dims)))
        self.dropout = Dropout(settings.dropout)

    @torch.no_grad()
    def initialize_layers(self) -> None:
        """Make the layer outputs nearly equal for all nodes, so that the embeddings alone set the initial ranking.

        The normalized outputs of random layers are high-variance noise, which training then overfits. Here the last
        embedding column becomes a constant, and the first layer gets large weights on it.
        """
        self.embedding[:, -1] = _CONSTANT_COLUMN_VALUE
        self.initial_embedding[:, -1] = _CONSTANT_COLUMN_VALUE
        self.get_parameter("layers.0.of_sum.weight")[:, -1].uniform_(generator=get_generator())

    def forward(self, node_keys: Tensor) -> Tensor:
        """Return e^0 | ... | e^L for each key in `node_keys` (equations 2, 5 and 6).

        A layer's output is L2-normalized in the result, but not as the input of the next layer.
        """
        all_vectors: Tensor = self.embedding
        batch_vectors = all_vectors.index_select(0, node_keys)
        layer_outputs = [batch_vectors]
        for layer in self.layers[:-1]:
            all_vectors = self.dropout(apply_checkpointed(layer, all_vectors, self.graph.attention @ all_vectors))
            batch_vectors = all_vectors.index_select(0, node_keys)
            layer_outputs.append(functional.normalize(batch_vectors, dim=1))
        # The last layer's output is not propagated, so only `node_keys` need it.
        last_output = apply_checkpointed(
            self.layers[-1], batch_vectors, (self.graph.attention @ all_vectors).index_select(0, node_keys)
        )
        layer_outputs.append(functional.normalize(self.dropout(last_output), dim=1))
        return torch.cat(layer_outputs, dim=1)

    @torch.no_grad()
    def update_attention(self) -> None:
        """Set the attention weights to the softmax of pi over each head's edges (equations 3 and 4).

        pi(h, r, t) = e_t . W_r' tanh(W_r e_h + e_r), so an edge group needs one query vector, and an edge needs one
        dot product.
        """
        graph = self.graph
        query_vectors = self.embedding.new_empty(len(graph.group_heads), self.settings.width)
        for relation_id, group_indices in _group_by_relation(graph.group_relation_ids):
            projection = self.projections[relation_id]
            translation = self.relation_embedding[relation_id]
            for chunk in group_indices.split(_GROUPS_PER_CHUNK):
                translated_heads = self.embedding[graph.group_heads[chunk]] @ projection.T + translation
                query_vectors[chunk] = torch.tanh(translated_heads) @ projection
        logits = torch.sparse.sampled_addmm(graph.group_tails, query_vectors, self.embedding.T, beta=0).values()

        def reduce_by_head(edge_values: Tensor, reduction: str) -> Tensor:
            head_values = torch.segment_reduce(edge_values, reduction, lengths=graph.degrees)
            return head_values.repeat_interleave(graph.degrees)

        exp_logits = (logits - reduce_by_head(logits, "max")).exp()
        graph.attention.set_weights(exp_logits / reduce_by_head(exp_logits, "sum"))

    def compute_transr_loss(self, relation_ids: Tensor, node_keys: Tensor) -> Tensor:
        """Return the mean TransR loss (equation 1) plus the L2 penalty (equation 8).

        `relation_ids` has shape (batch,). `node_keys` has shape (batch, 3): head, tail and corrupted tail.
        """
        rows_by_relation = _group_by_relation(relation_ids)
        sort_order = torch.cat([rows for _, rows in rows_by_relation])
        vectors = functional.embedding(node_keys[sort_order], self.embedding)
        differences = (vectors[:, :1] - vectors[:, 1:]).split([len(rows) for _, rows in rows_by_relation])
        projections = self.projections.unbind()
        translations = self.relation_embedding.unbind()
        residuals = [
            difference @ projections[relation_id].T + translations[relation_id]
            for (relation_id, _), difference in zip(rows_by_relation, differences, strict=True)
        ]
        distances = torch.cat(residuals).square().sum(dim=2)
        l2_penalty = vectors.square().sum() / len(node_keys)
        return functional.softplus(distances[:, 0] - distances[:, 1]).mean() + self.settings.l2 * l2_penalty

    def iterate_epoch_losses(
        self, user_items: sparse.csr_array, rng: np.random.Generator
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield an epoch of TransR losses, update the attention, then yield an epoch of ranking losses."""
        graph = self.graph
        device = self.embedding.device
        for batch_size in compute_batch_sizes(user_items.nnz, self.settings):
            edge_indices = rng.integers(len(graph.heads), size=batch_size)
            corrupted_tails = rng.integers(len(self.embedding), size=batch_size)
            is_negative = ~graph.is_existing_edge(edge_indices, corrupted_tails)
            if not is_negative.any():
                continue
            shard = shard_batch(np.flatnonzero(is_negative))
            node_keys = np.column_stack([graph.heads[edge_indices], graph.tails[edge_indices], corrupted_tails])[shard]
            relation_ids = torch.as_tensor(graph.relation_ids[edge_indices][shard], device=device)
            yield "graph", self.compute_transr_loss(relation_ids, torch.as_tensor(node_keys, device=device))
        self.update_attention()
        yield from super().iterate_epoch_losses(user_items, rng)


def _group_by_relation(relation_ids: Tensor) -> list[tuple[int, Tensor]]:
    """Return `(relation_id, indices)` for each distinct value in `relation_ids`, in ascending order."""
    sorted_ids, sort_order = relation_ids.sort(stable=True)
    unique_ids, counts = sorted_ids.unique_consecutive(return_counts=True)
    return list(zip(unique_ids.tolist(), sort_order.split(counts.tolist()), strict=True))
