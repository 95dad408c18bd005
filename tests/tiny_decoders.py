"""Tiny GPT-2 and Llama checkpoints with random weights, and their logits in float64."""

import json

import numpy as np
from safetensors.numpy import save_file

from tiny_checkpoints import BYTE_SYMBOLS, create_byte_pair_definition, write_json

END_TOKEN, VOCABULARY_SIZE, WIDTH, CONTEXT_LENGTH = 256, 257, 16, 48
_SHARED_CONFIG = {"vocab_size": VOCABULARY_SIZE, "bos_token_id": END_TOKEN, "eos_token_id": END_TOKEN}
CONFIGS = {
    "gpt2": {"n_embd": WIDTH, "n_head": 4, "n_layer": 2, "n_positions": CONTEXT_LENGTH}
    | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
    "llama": {
        "hidden_size": WIDTH,
        "intermediate_size": 24,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_hidden_layers": 2,
        "max_position_embeddings": CONTEXT_LENGTH,
    },
}
_GPT2_MATRICES = {
    "attn.c_attn": (16, 48),
    "attn.c_proj": (16, 16),
    "mlp.c_fc": (16, 64),
    "mlp.c_proj": (64, 16),
}
_LLAMA_SHAPES = {
    **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (16,)),
    **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (16, 16)),
    **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (8, 16)),
    **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (24, 16)),
    "mlp.down_proj": (16, 24),
}


def create_tensors(family):
    table_shape = (VOCABULARY_SIZE, WIDTH)
    if family == "gpt2":
        modules = _GPT2_MATRICES | dict.fromkeys(("ln_1", "ln_2"), (WIDTH,))
        modules = {f"h.{i}.{name}": shape for i in (0, 1) for name, shape in modules.items()} | {
            "ln_f": (WIDTH,)
        }
        shapes = {f"{name}.weight": shape for name, shape in modules.items()}
        shapes |= {f"{name}.bias": shape[-1:] for name, shape in modules.items()}
        shapes |= {"wte.weight": table_shape, "wpe.weight": (CONTEXT_LENGTH, WIDTH)}
    else:
        shapes = {f"model.layers.{i}.{name}.weight": s for i in (0, 1) for name, s in _LLAMA_SHAPES.items()}
        shapes |= dict.fromkeys(("model.embed_tokens.weight", "lm_head.weight"), table_shape)
        shapes["model.norm.weight"] = (WIDTH,)
    generator = np.random.default_rng(0)
    return {
        name: generator.normal(float(len(shape) == 1 and name.endswith("weight")), 0.3, shape).astype(
            np.float32
        )
        for name, shape in shapes.items()
    }


def write_checkpoint(directory, family, tensors=None, *, has_tokenizer=True, **config):
    """The tokenizer has a token for each byte, so random tokens split characters and give invalid UTF-8."""
    config = {"model_type": family, **_SHARED_CONFIG, **CONFIGS[family], **config}
    (directory / "config.json").write_text(json.dumps(config))
    save_file(tensors or create_tensors(family), directory / "model.safetensors")
    if has_tokenizer:
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        definition = create_byte_pair_definition(
            BYTE_SYMBOLS,
            [],
            added_tokens=[{"id": END_TOKEN, "content": "<|endoftext|>", "special": True, **flags}],
            pre_tokenizer=byte_level,
            decoder=byte_level,
        )
        write_json(directory / "tokenizer.json", definition)
        (directory / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    return directory


def _compute_attention(query, key, value):
    key, value = (np.repeat(x, query.shape[1] // x.shape[1], axis=1) for x in (key, value))
    weights = np.tril(np.exp(np.einsum("qhd,khd->hqk", query, key) / np.sqrt(query.shape[-1])))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), value).reshape(len(query), -1)


def compute_gpt2_logits(tensors, tokens):
    def apply_module(name, x):
        weight, bias = tensors[f"{name}.weight"], tensors[f"{name}.bias"]
        if weight.ndim == 2:
            return x @ weight + bias
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * weight + bias

    x = tensors["wte.weight"][tokens].astype(np.float64) + tensors["wpe.weight"][: len(tokens)]
    for block in ("h.0", "h.1"):
        projections = apply_module(f"{block}.attn.c_attn", apply_module(f"{block}.ln_1", x))
        heads = _compute_attention(*projections.reshape(-1, 3, 4, 4).swapaxes(0, 1))
        x = x + apply_module(f"{block}.attn.c_proj", heads)
        h = apply_module(f"{block}.mlp.c_fc", apply_module(f"{block}.ln_2", x))
        h = h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
        x = x + apply_module(f"{block}.mlp.c_proj", h)
    return apply_module("ln_f", x) @ tensors["wte.weight"].T


def compute_llama_logits(tensors, tokens, frequencies=(1, 0.01)):
    def apply_module(name, x):
        weight = tensors[f"model.{name}.weight"]
        return (
            x @ weight.T if weight.ndim == 2 else x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * weight
        )

    def rotate_heads(x):
        rotated = (x[..., :2] + 1j * x[..., 2:]) * np.exp(1j * np.arange(len(x))[:, None, None] * frequencies)
        return np.concatenate([rotated.real, rotated.imag], -1)

    x = tensors["model.embed_tokens.weight"][tokens].astype(np.float64)
    for block in ("layers.0", "layers.1"):
        h = apply_module(f"{block}.input_layernorm", x)
        query, key, value = (
            apply_module(f"{block}.self_attn.{n}_proj", h).reshape(len(x), -1, 4) for n in "qkv"
        )
        heads = _compute_attention(rotate_heads(query), rotate_heads(key), value)
        x = x + apply_module(f"{block}.self_attn.o_proj", heads)
        h = apply_module(f"{block}.post_attention_layernorm", x)
        gate, up = (apply_module(f"{block}.mlp.{name}_proj", h) for name in ("gate", "up"))
        x = x + apply_module(f"{block}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
    return apply_module("norm", x) @ tensors["lm_head.weight"].T


def compute_logits(family, tokens):
    compute = compute_gpt2_logits if family == "gpt2" else compute_llama_logits
    return compute(create_tensors(family), np.asarray(tokens))
