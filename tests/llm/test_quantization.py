import pytest
import torch
from torch import nn

from whynext.llm import quantization
from whynext.llm.precision import has_fast_int8

pytestmark = pytest.mark.skipif(not has_fast_int8(), reason="needs an x86 CPU")


def compute_max_relative_error(actual, expected):
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@pytest.mark.parametrize("column_count", [384, 512])
def test_outputs_and_gradients_match_float32_despite_outlier_inputs(column_count):
    torch.manual_seed(0)
    float_layer = nn.Linear(column_count, 64, bias=False)
    inputs = torch.randn(3, 5, column_count)
    output_gradient = torch.randn(3, 5, 64)
    # The outlier column has no weight, so the output depends only on the precision of the other columns.
    float_layer.weight.data[:, 7] = 0
    inputs[..., 7] *= 40
    inputs[0] *= 1e4
    results = []
    for layer in (quantization.Int8Linear(float_layer), float_layer):
        outputs = layer(inputs.requires_grad_())
        [input_gradient] = torch.autograd.grad(outputs, inputs, output_gradient)
        results.append((outputs, input_gradient))
    for actual, expected in zip(*results, strict=True):
        assert compute_max_relative_error(actual, expected) < 0.08


def test_row_output_is_independent_of_the_other_rows():
    layer = quantization.Int8Linear(nn.Linear(128, 8, bias=False))
    inputs = torch.randn(4, 128)
    inputs[1] *= 1000
    inputs[2] = 0
    torch.testing.assert_close(layer(inputs)[:1], layer(inputs[:1]))
    assert not layer(inputs)[2].any()
