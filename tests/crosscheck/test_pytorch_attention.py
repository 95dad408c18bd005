"""`ops.attention` has the values and gradients of PyTorch's `scaled_dot_product_attention`."""

import numpy as np
import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

import fastnn as nn
from checking import assert_close, generate_normal_arrays

MASK = np.random.default_rng(0).random((2, 1, 70, 300)) < 0.5
MASK[0, 0, 3] = False  # a query without keys
CASES = {
    "cross": (300, {}, {}),
    "scale": (70, {"scale": 0.5}, {"scale": 0.5}),
    "causal": (70, {"causal": True}, {"is_causal": True}),
    "causal with more keys": (300, {"causal": True}, {"attn_mask": causal_lower_right(70, 300)}),
    "mask": (300, {"mask": MASK}, {"attn_mask": torch.tensor(MASK)}),
    "padding mask": (300, {"mask": MASK[:, 0, 0]}, {"attn_mask": torch.tensor(MASK[:, :, :1])}),
}


@pytest.mark.parametrize("key_head_count", [6, 2])
@pytest.mark.parametrize(("key_length", "options", "torch_options"), CASES.values(), ids=CASES)
def test_output_and_gradients_match(key_length, options, torch_options, key_head_count):
    key_shape = (2, key_length, key_head_count)
    *operands, upstream = generate_normal_arrays(
        (2, 70, 6, 32), (*key_shape, 32), (*key_shape, 20), (2, 70, 6, 20)
    )
    tensors = [torch.tensor(operand, requires_grad=True) for operand in operands]
    expected = scaled_dot_product_attention(
        *(tensor.transpose(1, 2) for tensor in tensors), enable_gqa=True, **torch_options
    ).transpose(1, 2)
    expected.backward(torch.tensor(upstream))

    assert_close(nn.ops.attention(*operands, **options), expected.detach().numpy())
    differentiate = nn.value_and_grad(
        lambda values: nn.ops.sum(nn.ops.attention(*values, **options) * upstream)
    )
    for gradient, tensor in zip(differentiate(tuple(operands))[1], tensors, strict=True):
        assert_close(gradient, tensor.grad.numpy())
