import pytest
import torch

from whynext.errors import DivergedError, InputError
from whynext.models.training.loop import train_model
from whynext.settings import TrainingSettings
from whynext.utils.device import resolve_device


def create_epoch_function(model):
    """Return an epoch of one step, which decreases the weight."""
    return lambda: iter([("only", model.weight.sum())])


def test_early_stopping_restores_the_weights_of_the_best_epoch():
    model = torch.nn.Linear(1, 1, bias=False)
    scores = iter([1, 3, 2, 2, 9])
    validated_weights = []

    def validate():
        validated_weights.append(model.weight.item())
        return next(scores)

    settings = TrainingSettings(patience=2)
    best_epoch = train_model(model, create_epoch_function(model), settings, title="", validate=validate)
    assert best_epoch == 2
    assert len(set(validated_weights)) == 4
    assert model.weight.item() == validated_weights[1]


def test_untrained_model_is_selected_only_with_may_skip():
    model = torch.nn.Linear(1, 1, bias=False)
    initial_weight = model.weight.item()
    arguments = {"title": "", "validate": lambda: model.weight.item()}
    assert train_model(model, create_epoch_function(model), TrainingSettings(), may_skip=True, **arguments) == 0
    assert model.weight.item() == initial_weight
    assert train_model(model, create_epoch_function(model), TrainingSettings(), **arguments) == 1


def test_nan_loss_raises_diverged_error():
    model = torch.nn.Linear(1, 1)
    with pytest.raises(DivergedError, match="learning_rate"):
        train_model(model, lambda: iter([("only", model.weight.sum() * torch.nan)]), TrainingSettings(), title="")


@pytest.mark.parametrize("device_name", ["abacus", "cuda:99", "meta"])
def test_unavailable_device_raises_input_error(device_name):
    with pytest.raises(InputError, match="--device"):
        resolve_device(device_name)
