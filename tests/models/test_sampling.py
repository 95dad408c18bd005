"""The distribution of sampled tokens, and incremental decoding of their text."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastnn.models.transformers.sampling import Sampler
from fastnn.models.transformers.token_codec import IncrementalDecoder, TokenCodec
from fastnn.models.transformers.tokenizer import Tokenizer
from tiny_checkpoints import create_byte_pair_definition

LOGITS = np.array([0.3, 2.0, -1.0, 1.2, -np.inf, 0.0, 1.7, -0.4], np.float32)


def compute_probabilities(temperature, top_k, top_p):
    order = np.argsort(-LOGITS)[:top_k]
    weights = np.exp((LOGITS[order].astype(np.float64) - LOGITS.max()) / temperature)
    weights[weights.cumsum() - weights >= (top_p or np.inf) * weights.sum()] = 0
    return np.bincount(order, weights / weights.sum(), len(LOGITS))


@pytest.mark.parametrize(
    "options",
    [
        (1, None, None),
        (2.5, None, None),
        (0.7, 3, None),
        (1, 100, 0.8),
        (3, 5, 0.6),
        (1, None, 1e-9),
        (1e-300, 4, 1),
    ],
)
def test_frequencies_match_truncated_softmax(options):
    sampler, generator = Sampler.create_validated(*options), np.random.default_rng(0)
    frequencies = (
        np.bincount([sampler.draw_token(LOGITS, generator) for _ in range(4000)], minlength=8) / 4000
    )
    expected = compute_probabilities(*options)
    assert_array_equal(frequencies > 0, expected > 0)
    assert_allclose(frequencies, expected, atol=0.025)


def test_frequencies_are_exact_across_blocks_of_a_large_vocabulary():
    logits, tokens = np.full(1000, -np.inf, np.float32), [0, 255, 256, 300, 511, 767, 998, 999]
    logits[tokens] = LOGITS
    sampler, generator = Sampler.create_validated(1, None, 0.9), np.random.default_rng(0)
    counts = np.bincount([sampler.draw_token(logits, generator) for _ in range(4000)], minlength=1000)
    assert counts[tokens].sum() == 4000
    assert_allclose(counts[tokens] / 4000, compute_probabilities(1, None, 0.9), atol=0.025)


def test_equal_logits_are_kept_together():
    sampler, generator = Sampler.create_validated(1, 2, 0.1), np.random.default_rng(0)
    assert {sampler.draw_token(np.float32([1, 0, 1, 1]), generator) for _ in range(50)} == {0, 2, 3}


def test_nan_logit_raises():
    with pytest.raises(ValueError, match="largest logit of the next token is nan"):
        Sampler.create_validated(1, None, None).draw_token(np.float32([0, np.nan]), np.random.default_rng(0))


@pytest.fixture(scope="module")
def tokenizer():
    """Like Llama 2's, it adds a start token and a leading space, and falls back to bytes."""
    tokens = ["<s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    start, first, second = (
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        *({"Sequence": {"id": name, "type_id": 0}} for name in "AB"),
    )
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    definition = create_byte_pair_definition(
        tokens,
        [["▁", "a"]],
        byte_fallback=True,
        pre_tokenizer={"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        post_processor={
            "type": "TemplateProcessing",
            "single": [start, first],
            "pair": [start, first, second],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        decoder={"type": "Sequence", "decoders": decoders},
    )
    return Tokenizer(json.dumps(definition))


@pytest.mark.parametrize("prompt", ["b", "b😀"])
@pytest.mark.parametrize("completion", [" a a", "b  a", "é😀 a", "日本"])
def test_completion_round_trips_in_whole_characters(tokenizer, prompt, completion):
    codec = TokenCodec(tokenizer, len(tokenizer), None)
    tokens = codec.encode_completion("completion", completion, prompt).tolist()
    decoder = IncrementalDecoder(tokenizer, codec.encode_prompt("prompt", prompt).tolist())
    assert "".join(decoder.decode_tokens([token], is_final=False) for token in tokens) == completion
