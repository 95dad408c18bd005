"""`LanguageModel.generate`, for checkpoints and for users' own networks."""

import copy
import gc
import json
import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import fastnn as nn
from fastnn.models import LanguageModel
from tiny_decoders import CONFIGS, END_TOKEN, compute_logits, write_checkpoint

TOKENS = np.random.default_rng(0).integers(0, 256, 700)
PROMPTS = [TOKENS[:7], TOKENS[7:8], TOKENS[8:28], TOKENS[28:35]]
GREEDY = {"temperature": 0, "max_new_tokens": 12}


@pytest.fixture(scope="module", params=CONFIGS)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def model(family, tmp_path_factory):
    return LanguageModel.from_pretrained(write_checkpoint(tmp_path_factory.mktemp(family), family), seed=0)


def generate_without_cache(compute, prompt, token_count, context_length=np.inf):
    context, tokens = list(prompt)[-int(min(context_length, len(prompt))) :], []
    for _ in range(token_count):
        if len(context) > context_length:
            context = context[-(context_length // 2) :]
        tokens.append(int(compute(np.array(context))[-1].argmax()))
        context.append(tokens[-1])
    return tokens


def test_greedy_tokens_match_reference_alone_and_in_a_batch(model, family):
    expected = [generate_without_cache(lambda x: compute_logits(family, x), prompt, 12) for prompt in PROMPTS]
    assert [model.generate(prompt, **GREEDY).tolist() for prompt in PROMPTS] == expected
    assert [tokens.tolist() for tokens in model.generate(PROMPTS, **GREEDY)] == expected


def test_result_has_the_type_of_the_prompt(model):
    tokens = model.generate(model.tokenizer.encode("the cat"), **GREEDY)
    text = model.tokenizer.decode(tokens)
    assert tokens.dtype.kind == "i"
    assert model.generate("the cat", **GREEDY) == text
    assert model.generate(["the cat"], **GREEDY) == model.generate(np.array(["the cat"]), **GREEDY) == [text]
    assert_equal(model.generate(model.tokenizer.encode("the cat").tolist(), **GREEDY), tokens)
    assert_equal(
        model.generate(np.stack([PROMPTS[0], PROMPTS[3]]), **GREEDY), model.generate(PROMPTS[::3], **GREEDY)
    )
    assert model.generate([]) == []
    assert_equal(model.generate(["a", [1]], max_new_tokens=0), ["", np.zeros(0, np.int32)])


def test_empty_prompt_starts_from_start_token(model):
    assert model.generate("", **GREEDY) == model.tokenizer.decode(model.generate([END_TOKEN], **GREEDY))


def test_end_token_stops_only_its_row(model):
    options = {"max_new_tokens": 12, "seed": 1}
    full_rows = model.generate(PROMPTS, end_tokens=(), **options)
    end_tokens = [full_rows[0][2], full_rows[2][7]]
    expected = [row[: np.append(np.flatnonzero(np.isin(row, end_tokens)), 12)[0] + 1] for row in full_rows]
    assert_equal(model.generate(PROMPTS, end_tokens=end_tokens, **options), expected)
    tokens = model.generate(model.tokenizer.encode("a"), end_tokens=(), **options)
    assert model.generate("a", end_tokens=tokens[3], **options) == model.tokenizer.decode(tokens[:3])


def test_generation_config_replaces_end_tokens_of_config(tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(257))}))
    model = LanguageModel.from_pretrained(write_checkpoint(tmp_path, "llama"))
    assert len(model.generate(PROMPTS[0], **GREEDY)) == 1
    with pytest.raises(ValueError, match="prompt has no tokens and the model's start_token is None"):
        model.generate("", **GREEDY)


def test_repetition_penalty_of_checkpoint_matches_reference(tmp_path):
    def compute_penalized_logits(context):
        logits = compute_logits("gpt2", context)
        for token in set(context):
            logits[-1, token] *= 1 / 3 if logits[-1, token] > 0 else 3
        return logits

    (tmp_path / "generation_config.json").write_text(json.dumps({"repetition_penalty": 3}))
    LanguageModel.from_pretrained(write_checkpoint(tmp_path, "gpt2")).save(tmp_path / "saved")
    model = nn.load(tmp_path / "saved")
    expected = [generate_without_cache(compute_penalized_logits, prompt, 12) for prompt in PROMPTS]
    unpenalized = [generate_without_cache(lambda x: compute_logits("gpt2", x), row, 12) for row in PROMPTS]
    assert expected != unpenalized
    assert_equal(model.generate(PROMPTS, **GREEDY), expected)
    assert_equal(model.generate(PROMPTS, max_new_tokens=12, temperature=1e-9), expected)
    assert_equal(model.generate(PROMPTS, repetition_penalty=1, **GREEDY), unpenalized)
    with pytest.raises(ValueError, match=r"repetition_penalty must be in .*, got 0"):
        model.generate("a", repetition_penalty=0)


@pytest.mark.parametrize(("key", "value"), [("no_repeat_ngram_size", 2), ("suppress_tokens", [3])])
def test_unsupported_generation_option_raises(key, value, tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({key: value}))
    with pytest.raises(ValueError, match=f"generation_config.json has {key}="):
        LanguageModel.from_pretrained(write_checkpoint(tmp_path, "gpt2"))


def test_seeded_sample_does_not_depend_on_other_prompts(model):
    options = {"max_new_tokens": 12, "temperature": 1.5, "top_k": 50, "top_p": 0.9}
    rows = model.generate([*PROMPTS, PROMPTS[0]], seed=3, **options)
    assert_equal([model.generate(prompt, seed=3, **options) for prompt in PROMPTS], rows[:-1])
    others = [rows[-1], *(model.generate(PROMPTS[0], seed=seed, **options) for seed in (4, None, None))]
    assert len({tuple(row) for row in [rows[0], *others]}) == 5
    assert_array_equal(
        model.generate(PROMPTS[0], max_new_tokens=12, top_p=1e-6), model.generate(PROMPTS[0], **GREEDY)
    )


@pytest.mark.parametrize("seed", range(4))
def test_streamed_text_joins_to_decoded_tokens(model, seed):
    options = {"max_new_tokens": 40, "seed": seed, "temperature": 5, "end_tokens": ()}
    expected = model.tokenizer.decode(model.generate(model.tokenizer.encode("é"), **options))
    chunks = list(model.generate("é", stream=True, **options))
    assert len(chunks) > 5
    assert all(chunks)
    assert "".join(chunks) == model.generate("é", **options) == expected


def test_streams_of_batches_and_of_tokens_can_be_interleaved(model):
    streams = [model.generate(prompt, stream=True, **GREEDY) for prompt in (PROMPTS[0], PROMPTS[3])]
    first_chunks, second_chunks = zip(*zip(*streams, strict=True), strict=True)
    assert_equal(
        [np.concatenate(first_chunks), np.concatenate(second_chunks)], model.generate(PROMPTS[::3], **GREEDY)
    )
    chunks = model.generate(["a", "the cat"], stream=True, **GREEDY)
    assert list(map("".join, zip(*chunks, strict=True))) == model.generate(["a", "the cat"], **GREEDY)


def test_sliding_window_continues_beyond_context(model, family):
    prompts = [TOKENS[:60], TOKENS[:40], TOKENS[:3]]
    rows = model.generate(prompts, max_new_tokens=40, temperature=0, sliding_window=True, end_tokens=())
    for prompt, row in zip(prompts, rows, strict=True):
        assert row.tolist() == generate_without_cache(lambda x: compute_logits(family, x), prompt, 40, 48)


def test_last_generated_token_needs_no_position(model):
    assert len(model.generate(TOKENS[:40], max_new_tokens=9, end_tokens=())) == 9


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        (
            TOKENS[:40],
            {"max_new_tokens": 10},
            ValueError,
            "prompt has 40 tokens and max_new_tokens is 10.* 48",
        ),
        (["a", "a" * 60], {}, ValueError, r"prompt\[1\] has 60 tokens"),
        ([1, 300], {}, ValueError, r"prompt has the token 300, expected an integer in \[0, 257\)"),
        (np.ones(3), {}, TypeError, "prompt must be a string or a sequence of integer tokens"),
        (None, {}, TypeError, "prompt must"),
        ([{"role": "user"}], {}, TypeError, r"prompt\[0\] must be a string.*Chat templates"),
        ("a", {"max_new_tokens": -1}, ValueError, "max_new_tokens must be at least 0, got -1"),
        ("a", {"temperature": -1}, ValueError, "temperature must be in"),
        ("a", {"top_k": 0}, ValueError, "top_k must be at least 1, got 0"),
        ("a", {"top_p": 0}, ValueError, r"top_p must be in \(0, 1\], got 0"),
        ("a", {"seed": -1}, ValueError, "seed must be at least 0, got -1"),
        ("a", {"end_tokens": "."}, TypeError, "end_tokens must be an integer, got '.'"),
        ("a", {"precision": "half"}, ValueError, "precision must be one of"),
    ],
)
def test_invalid_request_raises_before_streaming(model, prompt, options, error, message):
    with pytest.raises(error, match=message):
        model.generate(prompt, stream=True, **{"max_new_tokens": 2} | options)


def test_long_prompts_and_large_batches_match_predict(tmp_path):
    model = LanguageModel.from_pretrained(write_checkpoint(tmp_path, "llama", max_position_embeddings=1024))
    prompts = [TOKENS, TOKENS[:300], *np.split(TOKENS[:140], 70)]
    rows = model.generate(prompts, max_new_tokens=3, temperature=0, end_tokens=())
    logits = model.predict([np.append(prompt, row[:-1]) for prompt, row in zip(prompts, rows, strict=True)])
    assert_array_equal(rows, [row[-3:].argmax(-1) for row in logits])


def test_generation_follows_training_lora_and_persistence(family, tmp_path):
    model = LanguageModel.from_pretrained(write_checkpoint(tmp_path, family), seed=0)
    assert model.generate("in", **GREEDY) != " out"
    model.add_lora()
    model.fit([{"prompt": "in", "completion": " out"}], optimizer=nn.Adam(0.01), epochs=100, verbose=False)
    assert model.generate("in", **GREEDY) == " out"
    model.merge_lora()
    assert model.generate("in", **GREEDY) == " out"
    model.save(tmp_path / "saved")
    for replica in (nn.load(tmp_path / "saved"), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert replica.generate("in", **GREEDY) == " out"
    gc.disable()
    try:
        reference = weakref.ref(model)
        del model
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "create_layers",
    [
        lambda: [nn.PositionalEmbedding(64), nn.TransformerBlock(2, 16, causal=True), nn.Dense(9)],
        lambda: [
            nn.SinusoidalEmbedding(),
            nn.TransformerBlock(2, 16, causal=True),
            nn.Dense(9),
            nn.Softmax(),
        ],
        lambda: [nn.LSTM(8, return_sequences=True), nn.Dense(9)],
    ],
    ids=["learned positions", "final softmax", "lstm"],
)
def test_user_network_generates_like_predict(create_layers):
    words = nn.Vocabulary.of_words(["a b c d e f g h"])
    network = nn.Sequential(words, nn.Embedding(9, 8), *create_layers(), seed=0)
    model, prompts = LanguageModel(network), [prompt % 9 for prompt in PROMPTS]
    rows = model.generate(prompts, **GREEDY)
    for prompt, row in zip(prompts, rows, strict=True):
        assert row.tolist() == generate_without_cache(lambda x: network.predict(x[None])[0], prompt, 12)
    assert_equal(model.generate(prompts, max_new_tokens=12, temperature=1e-5), rows)
    assert model.generate("a b", **GREEDY) == " " + words.decode(
        model.generate(words.encode("a b"), **GREEDY)
    )


def test_non_causal_network_raises():
    model = LanguageModel(nn.Sequential(nn.Embedding(9, 8), nn.MultiHeadAttention(2), nn.Dense(9)))
    with pytest.raises(ValueError, match="cannot run the model incrementally"):
        model.generate([1, 2])
