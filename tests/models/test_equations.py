"""Compares each model's forward pass and gradients with a dense reference implementation of its paper's equations.

In the reference implementations, single letters are the symbols of those equations.
"""

import numpy as np
import pytest
import torch
from scipy import sparse
from torch.nn import functional

from whynext.data.sequences import Sequences
from whynext.models.bpr import Bpr, PairBatch
from whynext.models.intention_predictor import IntentionPredictor
from whynext.models.kgat import Kgat, TripleIndex
from whynext.models.nn import checkpointing
from whynext.models.nn.dropout import Dropout
from whynext.models.rigrec import NextItemModel, encode_sessions
from whynext.settings import KgTrainingSettings, SequenceTrainingSettings
from whynext.utils.randomness import seed_everything

CPU = torch.device("cpu")
# Users 0-1, items 2-4, attributes 5-6, and the isolated node 7. Two relations connect item 2 to attribute 5.
EDGES = [(0, 0, 2), (0, 0, 3), (1, 0, 3), (1, 0, 4), (2, 1, 5), (2, 2, 5), (3, 1, 5), (4, 1, 6), (4, 2, 2)]
EDGES_WITH_INVERSES = EDGES + [(tail, relation + 3, head) for head, relation, tail in EDGES]
KG_SETTINGS = KgTrainingSettings(width=6, layers=(5, 4, 3), dropout=0, l2=0.01)
BATCH = PairBatch(
    users=torch.tensor([0, 1]),
    items=torch.tensor([[2, 4, 3], [4, 2, 2]]),
    negative_mask=torch.tensor([[True, False], [True, True]]),
)
SESSIONS = [[0, 1, 2, 3], [4, 2], [5, 1, 1]]


@pytest.fixture(autouse=True)
def seed_generators():
    torch.manual_seed(0)
    seed_everything(0)


def assert_loss_and_gradients_close(model, actual_loss, expected_loss):
    torch.testing.assert_close(actual_loss, expected_loss, rtol=1e-4, atol=1e-5)
    parameters = list(model.parameters())
    actual_gradients = torch.autograd.grad(actual_loss, parameters, materialize_grads=True)
    expected_gradients = torch.autograd.grad(expected_loss, parameters, materialize_grads=True)
    assert sum(gradient.abs().sum() for gradient in expected_gradients) > 0.01
    torch.testing.assert_close(actual_gradients, expected_gradients, rtol=1e-3, atol=1e-5)


def create_kgat():
    model = Kgat(torch.randn(8, 6), TripleIndex(np.array(EDGES), 8, 3, CPU), KG_SETTINGS)
    model.update_attention()
    return model


def compute_reference_attention(model):
    """Return the attention weight of each edge (equations 3 and 4)."""
    e = model.embedding.detach()
    e_r = model.relation_embedding.detach()
    w = model.projections.detach()
    exp_logits = {(h, r, t): (w[r] @ e[t] @ torch.tanh(w[r] @ e[h] + e_r[r])).exp() for h, r, t in EDGES_WITH_INVERSES}
    head_sums = torch.zeros(len(e))
    for (head, _, _), exp_logit in exp_logits.items():
        head_sums[head] += exp_logit
    return {edge: exp_logit / head_sums[edge[0]] for edge, exp_logit in exp_logits.items()}


def compute_reference_kgat_vectors(model):
    """Return the vectors of all nodes (equations 2, 5 and 6)."""
    attention = torch.zeros(8, 8)
    for (head, _, tail), weight in compute_reference_attention(model).items():
        attention[head, tail] += weight
    e = model.embedding
    layer_outputs = [e]
    for layer in model.layers:
        neighbors = attention @ e
        w1 = layer.of_sum.weight
        w2 = layer.of_product.weight
        e = functional.leaky_relu((e + neighbors) @ w1.T) + functional.leaky_relu((e * neighbors) @ w2.T)
        layer_outputs.append(e / e.norm(dim=1, keepdim=True))
    return torch.cat(layer_outputs, dim=1)


def compute_reference_ranking_loss(vectors, e):
    """Return the loss of `BATCH` (equations 7 and 8)."""
    total_loss = 0
    for u, (i, *negatives), negative_mask in zip(BATCH.users, BATCH.items, BATCH.negative_mask, strict=True):
        for j, is_negative in zip(negatives, negative_mask, strict=True):
            total_loss += -torch.sigmoid(vectors[u] @ vectors[i] - vectors[u] @ vectors[j]).log() * is_negative
            total_loss += KG_SETTINGS.l2 * (e[u] @ e[u] + e[i] @ e[i] + e[j] @ e[j])
    return total_loss / BATCH.negative_mask.numel()


def test_kgat_attention_matches_reference():
    model = create_kgat()
    attention_by_edge = compute_reference_attention(model)
    expected = np.array([attention_by_edge[edge] for edge in EDGES_WITH_INVERSES]).reshape(2, -1)
    np.testing.assert_allclose(model.graph.get_attention_by_triple(), expected, rtol=1e-4)


def test_kgat_vectors_and_ranking_loss_match_reference():
    model = create_kgat()
    expected_vectors = compute_reference_kgat_vectors(model)
    torch.testing.assert_close(model(torch.arange(5)), expected_vectors[:5])
    expected_loss = compute_reference_ranking_loss(expected_vectors, model.embedding)
    assert_loss_and_gradients_close(model, model.compute_ranking_loss(BATCH), expected_loss)


def test_kgat_transr_loss_matches_reference():
    """Equations 1 and 8."""
    model = create_kgat()
    samples = [(2, 1, 5, 6), (0, 0, 2, 4), (5, 4, 3, 1), (3, 1, 5, 0)]
    e = model.embedding
    e_r = model.relation_embedding
    w = model.projections
    total_loss = 0
    for h, r, t, corrupted_tail in samples:
        positive_distance = (w[r] @ e[h] + e_r[r] - w[r] @ e[t]).square().sum()
        negative_distance = (w[r] @ e[h] + e_r[r] - w[r] @ e[corrupted_tail]).square().sum()
        l2_penalty = KG_SETTINGS.l2 * e[[h, t, corrupted_tail]].square().sum()
        total_loss += -functional.logsigmoid(negative_distance - positive_distance) + l2_penalty
    batch = torch.tensor(samples)
    actual_loss = model.compute_transr_loss(batch[:, 1], batch[:, [0, 2, 3]])
    assert_loss_and_gradients_close(model, actual_loss, total_loss / len(samples))


def test_kgat_epoch_yields_graph_loss_before_ranking_loss():
    user_items = sparse.csr_array(np.array([[1, 1, 0], [0, 1, 1]], dtype=np.float32))
    losses = create_kgat().iterate_epoch_losses(user_items, np.random.default_rng(0))
    assert [objective for objective, _ in losses] == ["graph", "ranking"]


def test_uniform_attention_changes_kgat_scores():
    model = create_kgat()

    def compute_scores():
        vectors = model(torch.arange(5))
        return vectors[:2] @ vectors[2:5].T

    original_scores = compute_scores()
    model.graph.attention.set_weights(1 / model.graph.degrees[model.graph.heads])
    assert (compute_scores() - original_scores).abs().max() > 0.05


def test_bpr_loss_matches_reference():
    model = Bpr(torch.randn(5, 6), KG_SETTINGS)
    expected_loss = compute_reference_ranking_loss(model.embedding, model.embedding)
    assert_loss_and_gradients_close(model, model.compute_ranking_loss(BATCH), expected_loss)


def apply_layer_norm(layer, x):
    return (x - x.mean()) / (x.var(correction=0) + layer.eps).sqrt() * layer.weight + layer.bias


def compute_reference_sasrec_state(encoder, inputs):
    """Return the state at the last position of `inputs`, computed one position at a time."""
    input_norm, _, *blocks, output_norm = encoder.layers
    states = [apply_layer_norm(input_norm, x + encoder.positions[position]) for position, x in enumerate(inputs)]
    for block in blocks:
        projections = torch.stack([block.query_key_value(apply_layer_norm(block.attention_norm, x)) for x in states])
        query, key, value = projections.chunk(3, dim=1)
        hidden_layer, _, output_layer = block.feed_forward
        for position in range(len(states)):
            weights = (key[: position + 1] @ query[position] / len(query[position]) ** 0.5).softmax(0)
            x = states[position] + block.output(weights @ value[: position + 1])
            hidden = hidden_layer(apply_layer_norm(block.feed_forward_norm, x)).clamp(min=0)
            states[position] = x + output_layer(hidden)
    return apply_layer_norm(output_norm, states[-1])


def compute_reference_gru_state(encoder, inputs):
    """Return the state at the last position of `inputs`, computed one position at a time."""
    normalized_inputs = [apply_layer_norm(encoder.before[0], x) for x in inputs]
    states = normalized_inputs
    for w_input, w_hidden, b_input, b_hidden in encoder.gru.all_weights:
        layer_inputs = states
        states = []
        h = torch.zeros(len(inputs[0]))
        for x in layer_inputs:
            x_reset, x_update, x_new = (w_input @ x + b_input).chunk(3)
            h_reset, h_update, h_new = (w_hidden @ h + b_hidden).chunk(3)
            reset_gate = torch.sigmoid(x_reset + h_reset)
            update_gate = torch.sigmoid(x_update + h_update)
            h = (1 - update_gate) * torch.tanh(x_new + reset_gate * h_new) + update_gate * h
            states.append(h)
    return apply_layer_norm(encoder.after, normalized_inputs[-1] + states[-1])


def create_sequences(sessions):
    session_rows = np.repeat(np.arange(len(sessions)), [len(session) for session in sessions])
    return Sequences.from_events(session_rows, np.concatenate(sessions), len(sessions))


@pytest.mark.parametrize("model_name", ["rigrec", "rig-gru", "sasrec", "gru"])
def test_next_item_model_matches_reference(model_name):
    rng = np.random.default_rng(0)
    item_text = rng.normal(size=(6, 3)).astype(np.float32)
    source_count = 2 if model_name.startswith("rig") else 0
    sources = [rng.random((6, 6), np.float32) * (rng.random((6, 6)) < 0.4) for _ in range(source_count)]
    model = NextItemModel(model_name, item_text, source_count, SequenceTrainingSettings(width=8, blocks=2, dropout=0))
    torch.nn.init.normal_(model.ids)
    model.source_weights *= torch.arange(1, source_count + 1)
    model.set_item_graph([sparse.csr_array(source) for source in sources])
    negatives = torch.tensor([1, 3, 3, 5])
    log_probabilities = torch.randn(6).log_softmax(0)

    base_embeddings = model.ids + torch.tensor(item_text) @ model.text_projection
    item_embeddings = base_embeddings + sum(
        weight * torch.tensor(source) @ base_embeddings
        for weight, source in zip(model.source_weights, sources, strict=True)
    )
    compute_state = compute_reference_gru_state if model_name.endswith("gru") else compute_reference_sasrec_state
    losses = []
    for session in SESSIONS:
        for position in range(1, len(session)):
            state = compute_state(model.encoder, item_embeddings[session[:position]])
            logits = item_embeddings @ state - log_probabilities
            losses.append(-logits[[session[position], *negatives.tolist()]].log_softmax(0)[0])

    sessions = create_sequences(SESSIONS)
    expected_states = torch.stack([compute_state(model.encoder, item_embeddings[session]) for session in SESSIONS])
    actual_states = encode_sessions(model.encoder, item_embeddings.detach(), sessions, 50)
    np.testing.assert_allclose(actual_states, expected_states.detach(), atol=1e-5)
    np.testing.assert_allclose(sum(model.compute_embedding_components()), item_embeddings.detach(), atol=1e-5)
    actual_loss = model.compute_loss(sessions, negatives.numpy(), log_probabilities)
    assert_loss_and_gradients_close(model, actual_loss, torch.stack(losses).mean())


def test_intention_predictor_loss_matches_reference():
    item_text = functional.normalize(torch.randn(6, 7))
    intention_text = functional.normalize(torch.randn(4, 7))
    model = IntentionPredictor(item_text.numpy(), intention_text.numpy()).eval()
    torch.nn.init.normal_(model.widen)
    torch.nn.init.normal_(model.item_tuning)
    positives = np.array([0, 1, 2])
    negatives = np.array([[1, 2], [3, 1], [0, 3]])
    losses = []
    for session, positive, session_negatives in zip(SESSIONS, positives, negatives, strict=True):
        inputs = model.narrow(item_text[session]) + model.item_tuning[session] / 8
        state = compute_reference_sasrec_state(model.encoder, inputs)
        mean_text = item_text[session].mean(0)
        anchor = mean_text / mean_text.norm() + state @ model.widen / 8
        for negative in session_negatives:
            triplet = (anchor / anchor.norm(), intention_text[positive], intention_text[negative])
            losses.append(torch.nn.TripletMarginLoss(margin=0.1)(*triplet) * (negative != positive))
    actual_loss = model.compute_loss(create_sequences(SESSIONS), positives, negatives, negatives != positives[:, None])
    assert_loss_and_gradients_close(model, actual_loss, torch.stack(losses).mean())


def test_checkpointing_preserves_kgat_loss_and_gradients(monkeypatch):
    model = create_kgat()
    expected_loss = model.compute_ranking_loss(BATCH)
    monkeypatch.setattr(checkpointing, "_MIN_CHECKPOINTED_ROWS", 0)
    monkeypatch.setattr(checkpointing, "_ROWS_PER_BLOCK", 3)
    assert_loss_and_gradients_close(model, model.compute_ranking_loss(BATCH), expected_loss)


def test_dropout_zeroes_the_configured_fraction_and_preserves_the_mean():
    output = Dropout(0.3)(torch.ones(501, 399))
    assert (output == 0).float().mean().item() == pytest.approx(0.3, abs=0.005)
    assert output.mean().item() == pytest.approx(1, abs=0.01)
