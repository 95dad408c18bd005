"""Transformer layers match those of PyTorch and transformers, in values and gradients."""

import numpy as np
import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

import fastnn as nn
from checking import assert_close
from fastnn import ops
from tiny import generate_normal


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize(("activation", "causal"), [("gelu", True), ("relu", False)])
def test_block_matches_transformer_encoder_layer(norm_first, activation, causal):
    torch.manual_seed(0)
    options = {"activation": activation, "norm_first": norm_first, "dropout": 0.0}
    module = torch.nn.TransformerEncoderLayer(24, 3, 40, batch_first=True, **options)
    block, (x, upstream) = nn.TransformerBlock(3, 40, causal=causal, **options), generate_normal(2, 4, 19, 24)
    block(x)

    def convert_tensors(get_tensor):
        tensors = {}
        for kind in ("weight", "bias"):
            projections = get_tensor(getattr(module.self_attn, f"in_proj_{kind}")).chunk(3)
            for role, tensor in zip(("query", "key", "value"), projections, strict=True):
                tensors[f"attention.{role}.{kind}"] = tensor
            for name, sublayer in {
                "attention.output": module.self_attn.out_proj,
                "attention_norm": module.norm1,
                "feed_forward.hidden": module.linear1,
                "feed_forward.output": module.linear2,
                "feed_forward_norm": module.norm2,
            }.items():
                tensors[f"{name}.{kind}"] = get_tensor(getattr(sublayer, kind))
        return {name: tensor.detach().numpy().T for name, tensor in tensors.items()}

    block.load_state_dict(convert_tensors(lambda parameter: parameter))
    mask = torch.nn.Transformer.generate_square_subsequent_mask(19) if causal else None
    expected = module(torch.from_numpy(x), mask)
    expected.backward(torch.from_numpy(upstream))
    assert_close(block(x), expected.detach().numpy())
    _, gradients = nn.value_and_grad(lambda _: ops.sum(block(x) * upstream))(block.parameters())
    for name, expected_gradient in convert_tensors(lambda parameter: parameter.grad).items():
        assert_close(gradients[name], expected_gradient, term_norm=1)


def test_rotary_matches_llama():
    """transformers rounds its angles to float32, which is an error of 1e-4 from about position 2,000 on."""
    x = generate_normal(1, 1024, 2, 64)
    tensor = torch.from_numpy(x)
    module = LlamaRotaryEmbedding(LlamaConfig(hidden_size=128, num_attention_heads=2))
    expected, _ = apply_rotary_pos_emb(
        tensor, tensor, *module(tensor, torch.arange(1024)[None]), unsqueeze_dim=2
    )
    assert_close(nn.RotaryEmbedding()(x), np.asarray(expected), 1e-4)
