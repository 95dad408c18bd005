"""Loading, scoring, training and saving GPT-2 and Llama models."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from fastnn.models import LanguageModel
from processes import evaluate_script
from tiny_decoders import (
    CONFIGS,
    CONTEXT_LENGTH,
    END_TOKEN,
    compute_llama_logits,
    compute_logits,
    create_tensors,
    write_checkpoint,
)

TOKENS = np.random.default_rng(0).integers(0, 256, 120)
SEQUENCES = [TOKENS[:9], TOKENS[9:11], TOKENS[11:40]]
TEXTS = ["the cat sat", "on the mat", "é"]


@pytest.fixture(params=CONFIGS)
def family(request):
    return request.param


@pytest.fixture
def model(family, tmp_path):
    return LanguageModel.from_pretrained(write_checkpoint(tmp_path, family), seed=0)


@pytest.fixture
def gpt2(tmp_path):
    return LanguageModel.from_pretrained(write_checkpoint(tmp_path, "gpt2"), seed=0)


def compute_losses(tokens, family="gpt2"):
    logits = compute_logits(family, tokens[:-1])
    return np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(logits)), tokens[1:]]


def test_logits_and_loss_match_reference(model, family):
    for logits, tokens in zip(model.predict(SEQUENCES), SEQUENCES, strict=True):
        assert_allclose(logits, compute_logits(family, tokens), atol=1e-4)
    expected = np.concatenate([compute_losses(tokens, family) for tokens in SEQUENCES]).mean()
    assert_allclose(model.evaluate(SEQUENCES)["loss"], expected, rtol=1e-5)
    assert_array_equal(model.predict(["cat"]), model.predict([model.tokenizer.encode("cat")]))


LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}


@pytest.mark.parametrize(
    ("config", "frequencies"),
    [
        ({"rope_theta": 100}, (1, 0.1)),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 100}}, (1, 0.1)),
        ({"rope_theta": 100, "rope_scaling": {"type": "linear", "factor": 2}}, (0.5, 0.05)),
        ({"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}}, (1, 0.01 / 8)),
    ],
)
def test_rope_settings_determine_frequencies(config, frequencies, tmp_path):
    model = LanguageModel.from_pretrained(write_checkpoint(tmp_path, "llama", **config))
    expected = compute_llama_logits(create_tensors("llama"), TOKENS[:30], frequencies)
    assert_allclose(model.predict([TOKENS[:30]])[0], expected, atol=1e-4)


@pytest.mark.parametrize("omitted_name", [None, "lm_head.weight", "model.embed_tokens.weight"])
def test_tied_matrix_loads_as_one_parameter(omitted_name, tmp_path):
    tensors = create_tensors("llama")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    stored = {name: tensor for name, tensor in tensors.items() if name != omitted_name}
    model = LanguageModel.from_pretrained(
        write_checkpoint(tmp_path, "llama", stored, tie_word_embeddings=True)
    )
    assert "network.head.weight" not in model.parameters()
    assert_allclose(model.predict([TOKENS[:9]])[0], compute_llama_logits(tensors, TOKENS[:9]), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "config", "message"),
    [
        ("llama", {"model_type": "mistral"}, "model_type in .* got 'mistral'"),
        (
            "llama",
            {"rope_scaling": {"type": "dynamic", "factor": 2}},
            "type in rope_scaling .* got 'dynamic'",
        ),
        ("llama", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type in rope_parameters .* got 'yarn'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("llama", {"hidden_act": "mish"}, "hidden_act in .* got 'mish'"),
        ("llama", {"mlp_bias": True}, "missing tensors.*down_proj.bias"),
        ("llama", {"num_hidden_layers": 1}, "unexpected tensors.*layers.1"),
        ("llama", {"sliding_window": 4}, "sliding_window=4"),
        ("llama", {"attention_chunk_size": 4}, "attention_chunk_size=4"),
        ("gpt2", {"is_causal": False}, "is_causal=False"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention=True"),
        ("gpt2", {"n_layer": 10**9}, "n_layer in .* must be below"),
        ("gpt2", {"tie_word_embeddings": False}, "missing tensors.*lm_head.weight"),
    ],
)
def test_unsupported_or_inconsistent_config_raises(family, config, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        LanguageModel.from_pretrained(write_checkpoint(tmp_path, family, **config))


def test_checkpoint_without_tokenizer_takes_only_tokens(tmp_path):
    model = LanguageModel.from_pretrained(write_checkpoint(tmp_path, "gpt2", has_tokenizer=False))
    assert np.isfinite(model.evaluate(SEQUENCES)["loss"])
    with pytest.raises(TypeError, match=r"x\[0\] must be a token array, since the model has no tokenizer"):
        model.evaluate(TEXTS)


@pytest.mark.parametrize("max_length", [None, 7])
def test_long_text_has_each_token_as_one_target(gpt2, max_length):
    length = max_length or CONTEXT_LENGTH
    losses = [compute_losses(TOKENS[start : start + length + 1]) for start in range(0, 119, length)]
    assert sum(map(len, losses)) == 119
    assert_allclose(gpt2.evaluate(TOKENS, max_length=max_length)["loss"], np.concatenate(losses).mean(), 1e-5)


def test_string_is_followed_by_one_end_token(gpt2):
    sequences = gpt2.tokenizer.encode([*TEXTS, "a"])
    expected = gpt2.evaluate([[*tokens, END_TOKEN] for tokens in sequences])
    assert gpt2.evaluate([*TEXTS, "a"]) == gpt2.evaluate(np.array([*TEXTS, "a<|endoftext|>"])) == expected
    assert gpt2.evaluate(TEXTS, append_end_token=False) == gpt2.evaluate(sequences[:3])


def test_pair_scores_only_its_completion(gpt2):
    expected = compute_losses([*gpt2.tokenizer.encode("the cat"), END_TOKEN])[2:].mean()
    for arguments in ([[{"prompt": "the", "completion": " cat"}]], [[("the", " cat")]], [["the"], [" cat"]]):
        assert_allclose(gpt2.evaluate(*arguments)["loss"], expected, rtol=1e-5)
    loss = gpt2.evaluate([{"prompt": [], "completion": TOKENS[:5]}])["loss"]
    assert_allclose(loss, compute_losses(np.append(END_TOKEN, TOKENS[:5])).mean(), rtol=1e-5)


def test_explicit_cross_entropy_ignores_prompts(gpt2):
    pairs = [{"prompt": "the", "completion": " cat"}]
    assert gpt2.evaluate(pairs, loss="cross_entropy") == gpt2.evaluate(pairs)
    expected = gpt2.evaluate(pairs, loss=nn.CrossEntropy(label_smoothing=0.1, ignore_label=-100))
    assert gpt2.evaluate(pairs, loss=nn.CrossEntropy(label_smoothing=0.1)) == expected != gpt2.evaluate(pairs)


def test_numeric_y_holds_ordinary_targets(gpt2):
    rows = TOKENS.reshape(6, 20)
    assert gpt2.evaluate(rows[:, :-1], rows[:, 1:]) == gpt2.evaluate(rows) == gpt2.evaluate(rows.tolist())


def test_unshifted_targets_raise(gpt2):
    rows = TOKENS.reshape(6, 20)
    for x, y in ((rows, rows), (rows, np.where(np.arange(20) < 5, -100, rows)), (SEQUENCES, SEQUENCES)):
        with pytest.raises(ValueError, match="the targets of x equal its tokens"):
            gpt2.fit(x, y, verbose=False)
    assert gpt2.evaluate([[7, 7, 7]], [[7, 7, 7]]) == gpt2.evaluate([[7, 7, 7, 7]])


def test_sample_weight_applies_to_all_windows_of_a_text(gpt2):
    loss = gpt2.evaluate([TOKENS[:5], TOKENS], sample_weight=[0, 2])["loss"]
    assert_allclose(loss, gpt2.evaluate([TOKENS])["loss"], rtol=1e-5)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        ([], {}, ValueError, "x has no rows"),
        (["ab", ""], {}, ValueError, r"x\[1\] has 1 tokens, expected at least 2"),
        ([[1, 2], [3]], {}, ValueError, r"x\[1\] has 1 tokens, expected at least 2"),
        ([[1, 257]], {}, ValueError, r"x\[0\] has the token 257, expected an integer in \[0, 257\)"),
        (["ab", 1.5], {}, TypeError, r"x\[1\] must be a string or a sequence of integer tokens, got 1.5"),
        ([{"text": "ab"}], {}, ValueError, r"x\[0\] has the keys \['text'\]"),
        ([("a" * 40, "b" * 9)], {}, ValueError, "49 input tokens, expected at most max_length=48"),
        ([{"prompt": [1], "completion": []}], {}, ValueError, r"completion of x\[0\] has no tokens"),
        (["ab"], {"y": ["c", "d"]}, ValueError, "y has 2 completions, but x has 1 prompts"),
        (["ab"], {"max_length": 49}, ValueError, "max_length must be below 49, got 49"),
        (["ab"], {"sample_weight": [1, 2]}, ValueError, "one value for each of the 1 texts"),
        (["ab"], {"validation": ["ab", ""]}, ValueError, r"validation\[1\] has 1 tokens"),
    ],
)
def test_invalid_text_raises(gpt2, x, options, error, message):
    with pytest.raises(error, match=message):
        gpt2.fit(x, verbose=False, **options)


@pytest.mark.parametrize("validation", [TEXTS[:2], (TEXTS[:2],), (["the"], [" cat"])])
def test_validation_texts_are_scored_like_evaluate(gpt2, validation):
    history = gpt2.fit(TEXTS, validation=validation, verbose=False)
    expected = gpt2.evaluate(*validation) if isinstance(validation, tuple) else gpt2.evaluate(validation)
    assert_allclose(history["val_loss"], [expected["loss"]], rtol=1e-5)


def test_default_learning_rate_is_low_and_follows_lora(model):
    learning_rates = []
    for change_model in (lambda: None, model.add_lora, model.merge_lora):
        change_model()
        loss = model.train_on_batch(TEXTS)["loss"]
        assert model.evaluate(TEXTS)["loss"] < loss
        learning_rates.append(model.optimizer.learning_rate)
    assert learning_rates == pytest.approx([2e-5, 2e-4, 2e-5])


@pytest.mark.parametrize("has_lora", [False, True])
def test_saved_pickled_and_copied_models_continue_training(model, has_lora, tmp_path):
    if has_lora:
        model.add_lora(rank=2, layers=["query", "value"])
    model.fit(TEXTS, batch_size=2, verbose=False)
    model.save(tmp_path / "saved")
    replicas = [nn.load(tmp_path / "saved"), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)]
    expected = model.fit(TEXTS, batch_size=2, epochs=2, verbose=False)["loss"]
    for replica in replicas:
        assert replica.fit(TEXTS, batch_size=2, epochs=2, verbose=False)["loss"] == expected
        assert (replica.end_tokens, replica.context_length) == ((END_TOKEN,), CONTEXT_LENGTH)


def test_new_process_loads_model_without_torch(gpt2, tmp_path):
    gpt2.save(tmp_path / "saved")
    script = """
import sys, fastnn as nn
loss = nn.load(sys.argv[1]).evaluate(["the cat"])["loss"]
print((loss, {"torch", "transformers"}.isdisjoint(sys.modules)))
"""
    assert evaluate_script(script, tmp_path / "saved") == (gpt2.evaluate(["the cat"])["loss"], True)


def test_summary_and_profile_need_no_targets(gpt2, capsys):
    gpt2.summary()
    assert (
        f"{sum(tensor.size for tensor in create_tensors('gpt2').values()):,} parameters"
        in capsys.readouterr().out
    )
    assert gpt2.profile(TEXTS)


def test_onnx_export_takes_any_length(model, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model.add_lora(rank=2)
    model.train_on_batch(TEXTS, optimizer=nn.Adam(0.01))
    nn.export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for rows in (TOKENS.reshape(3, 40), TOKENS[None, :1]):
        assert_allclose(session.run(None, {"input": rows})[0], model.predict(rows), atol=1e-4)


def test_non_causal_block_raises():
    network = nn.Sequential(nn.Embedding(4, 8), nn.TransformerBlock(2, 8), nn.Dense(4))
    with pytest.raises(ValueError, match="TransformerBlock '1' of network has causal=False"):
        LanguageModel(network)
