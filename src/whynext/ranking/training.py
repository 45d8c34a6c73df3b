"""Trains the reranker on held-out labels, and falls back to a simpler model where one validates better."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from whynext.features.base import CANDIDATE_COUNT, Feature, FeatureExtractor
from whynext.models.training.loop import train_model
from whynext.ranking.dataset import RankingDataset
from whynext.ranking.reranker import REFERENCE_KEY, Reranker
from whynext.settings import RerankerTrainingSettings
from whynext.utils.randomness import Linear, get_generator, seed_everything

_MIN_TRAINING_QUERIES = 50
_MIN_VALIDATION_QUERIES = 20
_MAX_STANDARDIZATION_QUERIES = 2000
_CONSTANT_FEATURE_STD = 1e-6
_MIN_FEATURE_STD = 0.02
_ALWAYS_SAMPLED_RANKS = 20
"""A negative at retrieval rank r is sampled with the probability min(1, this / r)."""
_BATCHES_PER_EPOCH = 32
_MIN_BATCH_SIZE = 4
_MAX_BATCH_SIZE = 64
_VALIDATION_BATCH_SIZE = 128
_UNTRAINED_FEATURE_STRIDE = 16
"""One training query in this many is inspected to find the features that are always 0."""
_MAX_BLEND_ITERATIONS = 12
_BLEND_FRACTIONS = (0.25, 0.5, 0.75, 1.0)
_MIN_STANDARD_ERRORS = 2


def _compute_softmax_loss(scores: Tensor, is_positive: Tensor, is_negative: Tensor, relevant_counts: Tensor) -> Tensor:
    """Return the cross-entropy of each positive against the query's negatives, for `scores` (queries, candidates).

    As in recall, each positive has the weight 1 / `relevant_counts` of its query.
    """
    negative_logsumexp = scores.masked_fill(~is_negative, -torch.inf).logsumexp(dim=1, keepdim=True)
    positive_losses = functional.softplus(negative_logsumexp - scores) * is_positive
    return (positive_losses.sum(dim=1) / relevant_counts).mean()


class _RerankerMlp(nn.Module):
    """The trainable form of `Reranker`, on standardized features.

    It is initialized to the prior blend, and weight decay shrinks it toward that blend.
    """

    def __init__(
        self, training_set: RankingDataset, prior_weights: np.ndarray, settings: RerankerTrainingSettings
    ) -> None:
        super().__init__()
        feature_count = len(prior_weights)
        stride = len(training_set) // _MAX_STANDARDIZATION_QUERIES + 1
        sample = training_set.features[::stride].reshape(-1, feature_count).astype(np.float64)
        std = sample.std(axis=0)
        # A feature that is constant in training must not affect the score when it varies later.
        scale = np.where(std > _CONSTANT_FEATURE_STD, 1 / np.maximum(std, _MIN_FEATURE_STD), 0)
        self.scale = torch.tensor(scale, dtype=torch.float32)
        self.mean = torch.tensor(sample.mean(axis=0), dtype=torch.float32)
        self.prior_weights = torch.tensor(prior_weights * std, dtype=torch.float32)
        self.residual_weights = nn.Parameter(torch.zeros(feature_count))
        self.first_layer = Linear(feature_count, settings.width)
        self.second_layer = Linear(settings.width, settings.width // 2)
        self.output_weights = nn.Parameter(torch.zeros(settings.width // 2))

    def forward(self, features: Tensor) -> Tensor:
        standardized = torch.addcmul(-self.mean * self.scale, features.float(), self.scale)
        linear_scores = standardized @ (self.prior_weights + self.residual_weights)
        hidden = self.second_layer(self.first_layer(standardized).relu_()).relu_()
        return linear_scores + hidden @ self.output_weights

    @torch.no_grad()
    def to_reranker(self, reference: np.ndarray) -> Reranker:
        """Fold the standardization into the weights. The scores are equal up to a constant."""

        def to_array(tensor: Tensor) -> np.ndarray:
            return tensor.detach().numpy().copy()

        first_weights = self.first_layer.weight * self.scale
        return Reranker(
            reference=reference,
            linear_weights=to_array((self.prior_weights + self.residual_weights) * self.scale),
            first_weights=to_array(first_weights.T),
            first_bias=to_array(self.first_layer.bias - first_weights @ self.mean),
            second_weights=to_array(self.second_layer.weight.T),
            second_bias=to_array(self.second_layer.bias),
            output_weights=to_array(self.output_weights),
        )


def _get_label_tensors(dataset: RankingDataset) -> list[Tensor]:
    return [torch.from_numpy(array) for array in (dataset.is_positive, dataset.is_negative, dataset.relevant_counts)]


def _create_sampled_loss(model: _RerankerMlp, dataset: RankingDataset) -> Callable[[Tensor, torch.Generator], Tensor]:
    """Return a function that computes the sampled softmax loss of a batch of query rows.

    Negatives of low retrieval rank are subsampled, and the logQ correction makes them stand for the others.
    """
    flat_features = torch.from_numpy(dataset.features).flatten(0, 1)
    is_positive, is_negative, relevant_counts = _get_label_tensors(dataset)
    candidate_count = is_positive.shape[1]
    probabilities = (_ALWAYS_SAMPLED_RANKS / torch.arange(1, candidate_count + 1)).clamp(max=1)
    is_first_negative = is_negative & (is_negative.cumsum(dim=1) == 1)

    def compute_loss(rows: Tensor, generator: torch.Generator) -> Tensor:
        is_sampled = torch.rand(len(rows), candidate_count, generator=generator) < probabilities
        # Every query needs at least one negative.
        is_sampled_negative = (is_sampled & is_negative[rows]) | is_first_negative[rows]
        queries, columns = (is_sampled_negative | is_positive[rows]).nonzero(as_tuple=True)
        sampled_scores = model(flat_features.index_select(0, rows[queries] * candidate_count + columns))
        scores = torch.zeros(is_sampled_negative.shape).index_put((queries, columns), sampled_scores)
        scores = scores - is_sampled_negative * probabilities.log()
        return _compute_softmax_loss(scores, is_positive[rows], is_sampled_negative, relevant_counts[rows])

    return compute_loss


def _train_mlp(
    training_set: RankingDataset,
    validation_set: RankingDataset,
    prior: Reranker,
    settings: RerankerTrainingSettings,
    seed: int,
) -> Reranker:
    """Train from the linear blend `prior`, with early stopping on the validation loss."""
    seed_everything(seed)
    model = _RerankerMlp(training_set, prior.linear_weights, settings)
    compute_training_loss = _create_sampled_loss(model, training_set)
    compute_validation_loss = _create_sampled_loss(model, validation_set)
    batch_size = int(np.clip(len(training_set) // _BATCHES_PER_EPOCH, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE))

    def iterate_epoch_losses() -> Iterator[tuple[str, Tensor]]:
        for rows in torch.randperm(len(training_set), generator=get_generator()).split(batch_size):
            yield "order", compute_training_loss(rows, get_generator())

    @torch.no_grad()
    def compute_validation_score() -> float:
        generator = torch.Generator().manual_seed(0)  # Every epoch is validated on the same negatives.
        batches = torch.arange(len(validation_set)).split(_VALIDATION_BATCH_SIZE)
        total_loss = sum(compute_validation_loss(rows, generator).item() * len(rows) for rows in batches)
        return -total_loss / len(validation_set)

    train_model(model, iterate_epoch_losses, settings, title="Training the ranker", validate=compute_validation_score)
    return model.to_reranker(prior.reference)


def build_prior_reranker(features: Sequence[Feature]) -> Reranker:
    """Return the linear blend of the features' prior weights. Its reference candidate is all zeros."""
    prior_weights = np.array([feature.prior_weight for feature in features])
    return Reranker.from_weights(prior_weights, np.zeros(len(features), np.float32))


def add_reference_candidate(
    reranker_arrays: dict[str, np.ndarray], create_extractor: Callable[[], FeatureExtractor]
) -> dict[str, np.ndarray]:
    """If there was no validation set to take a reference candidate from, use the extractor's mean candidate."""
    if reranker_arrays[REFERENCE_KEY].any():
        return reranker_arrays
    extractor = create_extractor()
    candidates, scores = extractor.generate_candidates(CANDIDATE_COUNT)
    is_valid = scores > -np.inf
    reference = extractor.extract_features(candidates)[is_valid].sum(axis=0) / max(int(is_valid.sum()), 1)
    return reranker_arrays | {REFERENCE_KEY: reference}


def fit_reranker(
    features: Sequence[Feature],
    training_set: RankingDataset,
    validation_set: RankingDataset,
    settings: RerankerTrainingSettings,
    seed: int,
) -> tuple[Reranker, str]:
    """Return the selected reranker, and a description of it for the fit log.

    `validation_set` is used for early stopping, and to select among the prior blend, the MLP, and their blends with
    each standalone feature.
    """
    reranker = build_prior_reranker(features)
    description = "a fixed blend of the signals"
    if len(validation_set) < _MIN_VALIDATION_QUERIES:
        return reranker, f"{description}, as there is too little data to learn one"
    validation_features = validation_set.features.astype(np.float32)
    reference = validation_features[validation_set.is_negative].mean(axis=0, dtype=np.float64)
    reranker = replace(reranker, reference=reference)
    if len(training_set) >= _MIN_TRAINING_QUERIES:
        trained = _train_mlp(training_set, validation_set, reranker, settings, seed)
        prior_ndcg = validation_set.compute_ndcg(reranker.score(validation_features))
        trained_ndcg = validation_set.compute_ndcg(trained.score(validation_features))
        if not _is_significantly_better(prior_ndcg, trained_ndcg):
            reranker = trained
            description = f"a ranker learned from {training_set.is_positive.sum():,} held-out answers"
        is_untrained = np.count_nonzero(training_set.features[::_UNTRAINED_FEATURE_STRIDE], axis=(0, 1)) == 0
        reranker = _blend_untrained_features(reranker, validation_set, validation_features, is_untrained)
    return _blend_best_standalone_feature(reranker, description, features, validation_set, validation_features)


def _blend_untrained_features(
    reranker: Reranker, validation_set: RankingDataset, validation_features: np.ndarray, is_untrained: np.ndarray
) -> Reranker:
    """Fit nonnegative weights for the reranker's score and the features that only the validation set has.

    KGAT's score is such a feature, because KGAT is too costly to train for each training fold.
    """
    is_blended = is_untrained & validation_features.any(axis=(0, 1))
    if not is_blended.any():
        return reranker
    from scipy import optimize  # Slow to import, and a fit without a model never gets here.

    inputs = torch.from_numpy(np.dstack([reranker.score(validation_features), validation_features[..., is_blended]]))
    inputs = inputs.double()
    labels = _get_label_tensors(validation_set)

    def compute_loss(weights: np.ndarray) -> float:
        return _compute_softmax_loss(inputs @ torch.from_numpy(weights), *labels).item()

    initial_weights = np.append(1.0, np.zeros(is_blended.sum()))
    bounds = [(0, None)] * len(initial_weights)
    result = optimize.minimize(compute_loss, initial_weights, bounds=bounds, options={"maxiter": _MAX_BLEND_ITERATIONS})
    reranker_weight, *feature_weights = result.x
    blend_weights = np.zeros(len(is_blended))
    blend_weights[is_blended] = feature_weights
    return reranker.mix_with_blend(float(reranker_weight), blend_weights)


def _blend_best_standalone_feature(
    reranker: Reranker,
    description: str,
    features: Sequence[Feature],
    validation_set: RankingDataset,
    validation_features: np.ndarray,
) -> tuple[Reranker, str]:
    """Return the best blend of `reranker` with one standalone feature, if any is significantly better than it alone."""
    scores = reranker.score(validation_features)
    baseline_ndcg = validation_set.compute_ndcg(scores)
    best_mean_ndcg = baseline_ndcg.mean()
    best_reranker = reranker
    best_description = description
    for index, feature in enumerate(features):
        if not feature.is_standalone:
            continue
        feature_values = validation_features[..., index].copy()
        feature_std = feature_values.std(axis=1).mean()
        if not feature_std:
            continue
        # Scale the feature to the standard deviation of the reranker's scores.
        weights = (np.arange(len(features)) == index) * scores.std(axis=1).mean() / feature_std
        for fraction in _BLEND_FRACTIONS:
            ndcg = validation_set.compute_ndcg(
                (1 - fraction) * scores + fraction * np.float32(weights[index]) * feature_values
            )
            if ndcg.mean() > best_mean_ndcg and _is_significantly_better(ndcg, baseline_ndcg):
                best_mean_ndcg = ndcg.mean()
                best_reranker = reranker.mix_with_blend(1 - fraction, fraction * weights)
                if fraction == 1:
                    best_description = f"{feature.name} alone"
                else:
                    best_description = f"a blend: {fraction:.0%} {feature.name}, and {description}"
    return best_reranker, best_description


def _is_significantly_better(metrics: np.ndarray, baseline_metrics: np.ndarray) -> bool:
    """Compare paired per-query metrics. A margin is required because the best of many trials leads by chance alone."""
    differences = metrics - baseline_metrics
    return bool(differences.mean() > _MIN_STANDARD_ERRORS * differences.std() / np.sqrt(len(differences)))
