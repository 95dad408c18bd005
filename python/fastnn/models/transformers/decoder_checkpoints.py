"""Builds a `TransformerDecoder` from a GPT-2 or Llama checkpoint."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...base.arguments import validate_float, validate_integer
from ...execution.summary import trace_shapes
from ...layers.base import Layer
from ...layers.dense import Dense
from ...layers.embedding import Embedding
from ...layers.normalization import LayerNorm, RMSNorm
from ...layers.positions import PositionalEmbedding, RotaryEmbedding
from ...layers.transformer import TransformerBlock
from .checkpoint import Checkpoint
from .config import MAX_BLOCK_COUNT, Config
from .decoder import TransformerDecoder
from .weights import TensorTarget, Weights, create_targets

_HEAD_NAME = "lm_head.weight"
_EXAMPLE_LENGTH = 16  # the token count that `summary` shows
# Causal masks and rotary frequencies, which older versions of the Transformers library saved.
_BUFFER_PATTERN = r"h\.\d+\.attn\.(masked_)?bias|(.*\.)?rotary_emb\.inv_freq"


def _create_gpt2(config: Config, block_count: int, head: Dense | None) -> TransformerDecoder:
    width = config.get_integer("hidden_size", config.get_integer("n_embd", 768))
    head_count = config.get_integer("num_attention_heads", config.get_integer("n_head", 12))
    scale = math.sqrt(head_count / width) if config.get_boolean("scale_attn_weights", True) else 1.0
    is_scaled_by_depth = config.get_boolean("scale_attn_by_inverse_layer_idx", False)
    epsilon = config.get_float("layer_norm_epsilon", 1e-5)
    blocks = [
        TransformerBlock(
            head_count,
            config.get_integer("n_inner", 4 * width),
            causal=True,
            dropout=config.get_dropout_rate("resid_pdrop", 0.1),
            attention_dropout=config.get_dropout_rate("attn_pdrop", 0.1),
            epsilon=epsilon,
            activation=config.get_activation("activation_function", "gelu_new"),
            scale=scale / (index + 1) if is_scaled_by_depth else scale,
        )
        for index in range(block_count)
    ]
    return TransformerDecoder(
        Embedding(config.get_integer("vocab_size"), width),
        blocks,
        LayerNorm(epsilon=epsilon),
        positions=PositionalEmbedding(config.get_integer("n_positions")),
        head=head,
        dropout=config.get_dropout_rate("embd_pdrop", 0.1),
    )


def _map_gpt2_block(block: TransformerBlock) -> dict[str, TensorTarget]:
    """GPT-2 stores its matrices as (inputs, outputs), and the three projections of attention as one."""
    attention = block.attention
    modules: dict[str, list[Layer]] = {
        "ln_1": [block.attention_norm],
        "attn.c_attn": [attention.query, attention.key, attention.value],
        "attn.c_proj": [attention.output],
        "ln_2": [block.feed_forward_norm],
        "mlp.c_fc": [block.feed_forward.hidden],
        "mlp.c_proj": [block.feed_forward.output],
    }
    return {
        f"{module_name}.{name}": TensorTarget([layer.parameters()[name] for layer in layers])
        for module_name, layers in modules.items()
        for name in ("weight", "bias")
    }


def _create_llama(config: Config, block_count: int, head: Dense | None) -> TransformerDecoder:
    config.require_values(rope_interleaved=False)
    width, head_count = config.get_integer("hidden_size", 4096), config.get_integer("num_attention_heads", 32)
    head_size = config.get_integer("head_dim", width // head_count, limit=2**16)
    epsilon, rotary = config.get_float("rms_norm_eps", 1e-6), _create_rotary(config, head_size)
    blocks = [
        TransformerBlock(
            head_count,
            config.get_integer("intermediate_size", 11008),
            causal=True,
            attention_dropout=config.get_dropout_rate("attention_dropout", 0.0),
            norm="rms",
            epsilon=epsilon,
            activation=config.get_activation("hidden_act", "silu"),
            gated=True,
            bias=config.get_boolean("attention_bias", False),
            key_value_head_count=config.get_integer("num_key_value_heads", head_count),
            head_size=head_size,
            rotary=rotary,
        )
        for _ in range(block_count)
    ]
    for block in blocks:
        block.feed_forward.has_bias = config.get_boolean("mlp_bias", False)
    size = config.get_integer("vocab_size")
    has_padding = config.get_value("pad_token_id") is not None
    return TransformerDecoder(
        Embedding(size, width),
        blocks,
        RMSNorm(epsilon=epsilon),
        head=head,
        padding_token=config.get_integer("pad_token_id", minimum=-size) % size if has_padding else None,
    )


def _create_rotary(config: Config, head_size: int) -> RotaryEmbedding:
    """Read `rope_parameters`, or the `rope_scaling` and `rope_theta` of earlier files."""
    rope = config.get_section("rope_scaling" if config.get_value("rope_scaling") else "rope_parameters")
    for section in (config, rope):
        section.require_values(partial_rotary_factor=1.0)
    base = rope.get_float("rope_theta", config.get_float("rope_theta", 10000.0))
    type_key = "rope_type" if "rope_type" in rope.values else "type"
    rope_type = rope.get_choice(type_key, ("default", "linear", "llama3"), "default")
    if rope_type == "default":
        return RotaryEmbedding(base=base)
    frequencies = base ** (-np.arange(0, head_size, 2) / head_size)
    unscaled_fraction = np.zeros_like(frequencies)
    if rope_type == "llama3":  # by the number of turns in the original context
        key, default_length = "original_max_position_embeddings", config.get_value("max_position_embeddings")
        length = validate_integer(
            rope.format_key(key), config.get_value(key, rope.get_value(key, default_length))
        )
        bounds = [rope.get_float("low_freq_factor"), rope.get_float("high_freq_factor")]
        unscaled_fraction = np.interp(length * frequencies / (2 * np.pi), bounds, [0, 1])
    factor = validate_float(rope.format_key("factor"), rope.get_value("factor"), 1e-6)
    return RotaryEmbedding(frequencies=frequencies * (unscaled_fraction + (1 - unscaled_fraction) / factor))


def _map_llama_block(block: TransformerBlock) -> dict[str, TensorTarget]:
    attention, feed_forward = block.attention, block.feed_forward
    return create_targets(
        {
            "input_layernorm": block.attention_norm,
            "self_attn.q_proj": attention.query,
            "self_attn.k_proj": attention.key,
            "self_attn.v_proj": attention.value,
            "self_attn.o_proj": attention.output,
            "post_attention_layernorm": block.feed_forward_norm,
            "mlp.gate_proj": feed_forward.gate,
            "mlp.up_proj": feed_forward.hidden,
            "mlp.down_proj": feed_forward.output,
        }
    )


@dataclass(frozen=True)
class _Architecture:
    """How to build a family, the names of its modules, and the keys and defaults of its config.json."""

    create_decoder: Callable[[Config, int, Dense | None], TransformerDecoder]
    map_block: Callable[[TransformerBlock], dict[str, TensorTarget]]
    prefix: str
    embedding_name: str
    blocks_name: str
    norm_name: str
    block_count_key: str
    context_length_key: str
    defaults: dict[str, object]


_ARCHITECTURES = {
    "gpt2": _Architecture(
        _create_gpt2,
        _map_gpt2_block,
        prefix="transformer.",
        embedding_name="wte.weight",
        blocks_name="h",
        norm_name="ln_f",
        block_count_key="n_layer",
        context_length_key="n_positions",
        defaults={"n_layer": 12, "n_positions": 1024, "vocab_size": 50257, "tie_word_embeddings": True},
    ),
    "llama": _Architecture(
        _create_llama,
        _map_llama_block,
        prefix="model.",
        embedding_name="embed_tokens.weight",
        blocks_name="layers",
        norm_name="norm",
        block_count_key="num_hidden_layers",
        context_length_key="max_position_embeddings",
        defaults={"num_hidden_layers": 32, "max_position_embeddings": 2048, "vocab_size": 32000},
    ),
}


def load_decoder(checkpoint: Checkpoint) -> tuple[TransformerDecoder, int]:
    """Return the network with its weights, and its context length."""
    architecture = _ARCHITECTURES[checkpoint.config.get_model_type(_ARCHITECTURES)]
    config = Config({**architecture.defaults, **checkpoint.config.values}, checkpoint.config.source)
    # The Transformers library applies these to any decoder, the last two in its KV cache.
    config.require_values(is_causal=True, sliding_window=None, attention_chunk_size=None)
    weights = Weights(checkpoint, architecture.prefix)
    is_tied = config.get_boolean("tie_word_embeddings", False)
    # A tied matrix may be stored under either name, or under both.
    stored_names = [name for name in (architecture.embedding_name, _HEAD_NAME) if name in weights.shapes]
    has_head = not is_tied or len(stored_names) == 2
    head = Dense(config.get_integer("vocab_size"), bias=False) if has_head else None
    block_count = config.get_integer(architecture.block_count_key, limit=MAX_BLOCK_COUNT)
    decoder = architecture.create_decoder(config, block_count, head)
    context_length = config.get_integer(architecture.context_length_key)
    trace_shapes(decoder, (min(context_length, _EXAMPLE_LENGTH),))
    modules = {architecture.norm_name: decoder.norm, "wpe": decoder.positions, "lm_head": head}
    targets = create_targets({name: layer for name, layer in modules.items() if layer is not None})
    embedding_name = _HEAD_NAME if is_tied and stored_names == [_HEAD_NAME] else architecture.embedding_name
    targets[embedding_name] = TensorTarget([decoder.embedding.weight])
    for index, block in enumerate(decoder.blocks):
        assert isinstance(block, TransformerBlock)
        for name, target in architecture.map_block(block).items():
            targets[f"{architecture.blocks_name}.{index}.{name}"] = target
    weights.load_parameters(targets, _BUFFER_PATTERN)
    if is_tied and head is not None and np.array_equal(head.weight.memory.T, decoder.embedding.weight.memory):
        arguments, options = decoder._arguments
        options["head"] = None
        decoder = TransformerDecoder(*arguments, **options)
    return decoder, context_length
