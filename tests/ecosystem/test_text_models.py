"""`TextEncoder` and `TextClassifier` on small local checkpoints, against a float64 reference."""

import copy
import pickle
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from dependencies import import_onnxruntime
from fastnn.models import TextClassifier, TextEncoder
from processes import evaluate_script
from tiny_checkpoints import create_random_tensors, update_json, write_json, write_tensors
from tiny_encoders import FAMILIES, POSITION_COUNT, SIZE, TEXTS, write_encoder, write_sentence_modules

PAIRS = [("the film", "good [SEP] film"), ("", ""), ("bad " * 40, "the " * 30), ("cafe", "good " * 60)]
LABELS = {"0": "neutral", "1": "positive", "2": "negative"}
MEAN_POOLING = "Pooling", {"pooling_mode_mean_tokens": True}


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_encoder_returns_mean_of_token_vectors(family, tmp_path):
    reference = write_encoder(tmp_path, family, dropout=0.1)
    model = TextEncoder.from_pretrained(tmp_path)
    rows = model.tokenizer.encode(TEXTS)
    assert max(map(len, rows)) == POSITION_COUNT - 2 * (family == "roberta")
    assert_close(model.predict(TEXTS), reference.compute_means(rows))
    assert_array_equal(model.predict(rows), model.predict(TEXTS))
    assert_close(model.predict(TEXTS[0]), reference.compute_means(rows[:1]))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("x", [TEXTS, TEXTS[:1], PAIRS, PAIRS[:1]])
def test_classifier_permutes_outputs_to_sorted_labels(family, x, tmp_path):
    reference = write_encoder(tmp_path, family, id2label=LABELS)
    model = TextClassifier.from_pretrained(tmp_path)
    logits = reference.compute_logits(model.tokenizer.encode(x))
    assert model.classes.tolist() == ["negative", "neutral", "positive"]
    assert_close(model.predict(x), logits[:, [2, 0, 1]])
    assert model.predict_classes(x).tolist() == [LABELS[str(index)] for index in logits.argmax(1)]


def test_permuted_head_rejects_integer_labels(tmp_path):
    reference = write_encoder(tmp_path, id2label=LABELS)
    model, indices = TextClassifier.from_pretrained(tmp_path), np.arange(len(TEXTS)) % 3
    model.save(tmp_path / "saved")
    for method in (model.fit, model.train_on_batch, model.evaluate, nn.load(tmp_path / "saved").evaluate):
        with pytest.raises(ValueError, match=r"y has numbers, .* \['neutral', 'positive', 'negative'\]"):
            method(TEXTS, indices)
    logits = reference.compute_logits(model.tokenizer.encode(TEXTS))
    expected = np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(TEXTS)), indices])
    names = [model.checkpoint_classes[index] for index in indices]
    assert_close(model.evaluate(TEXTS, names)["loss"], expected)
    model.classes = None
    assert_close(model.evaluate(TEXTS, (indices + 1) % 3)["loss"], expected)


def test_placeholder_labels_stay_indices(tmp_path):
    labels = {str(index): f"LABEL_{index}" for index in range(12)}
    reference = write_encoder(tmp_path, output_count=12, id2label=labels)
    model = TextClassifier.from_pretrained(tmp_path)
    assert model.classes is None
    assert_close(model.predict(TEXTS), reference.compute_logits(model.tokenizer.encode(TEXTS)))


@pytest.mark.parametrize(("output_count", "problem_type"), [(1, None), (3, "regression")])
def test_regression_head_trains_with_squared_error(output_count, problem_type, tmp_path):
    labels = dict(list(LABELS.items())[:output_count])
    reference = write_encoder(tmp_path, output_count=output_count, problem_type=problem_type, id2label=labels)
    model = TextClassifier.from_pretrained(tmp_path)
    targets = np.random.default_rng(0).normal(size=(len(PAIRS), output_count))
    expected = np.mean((reference.compute_logits(model.tokenizer.encode(PAIRS)) - targets) ** 2)
    assert model.classes is None
    assert_close(model.fit(PAIRS, targets, verbose=False)["loss"], [expected])


def test_multi_label_head_has_independent_probabilities(tmp_path):
    reference = write_encoder(tmp_path, problem_type="multi_label_classification", id2label=LABELS)
    model = TextClassifier.from_pretrained(tmp_path)
    logits = reference.compute_logits(model.tokenizer.encode(TEXTS))[:, [2, 0, 1]]
    assert_close(model.predict_proba(TEXTS), 1 / (1 + np.exp(-logits)))
    assert_array_equal(model.predict_classes(TEXTS), logits > 0)
    assert_close(model.fit(TEXTS, logits > 0, verbose=False)["loss"], [np.log1p(np.exp(-abs(logits))).mean()])


@pytest.mark.parametrize("architectures", [["BertForTokenClassification"], ["BertForMultipleChoice"], None])
def test_other_head_needs_classes(architectures, tmp_path):
    write_encoder(tmp_path, architectures=architectures)
    with pytest.raises(ValueError, match="expected one for sequence classification: pass classes="):
        TextClassifier.from_pretrained(tmp_path)
    assert TextClassifier.from_pretrained(tmp_path, classes=4).predict(TEXTS).shape == (len(TEXTS), 4)


def test_new_head_depends_on_seed_and_keeps_pooler(tmp_path):
    reference = write_encoder(tmp_path, id2label=LABELS)
    first, same, other = (
        TextClassifier.from_pretrained(tmp_path, classes=3, seed=seed) for seed in (0, 0, 1)
    )
    assert first.classes is None
    assert_array_equal(first.predict(TEXTS), same.predict(TEXTS))
    assert not np.allclose(first.predict(TEXTS), other.predict(TEXTS))
    assert_array_equal(first.projection[0].weight.numpy().T, reference.tensors["bert.pooler.dense.weight"])
    assert TextClassifier.from_pretrained(tmp_path, classes=["b", "a"]).classes.tolist() == ["a", "b"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"classes": 0}, "classes must be at least 1"),
        ({"classes": ["a", "a"]}, "at least 2 distinct names"),
        ({"pooling": "mean"}, "needs pooling='cls', got 'mean'"),
        ({"pooling": "sum", "classes": 2}, "pooling must be one of"),
    ],
)
def test_invalid_option_raises(options, message, tmp_path):
    write_encoder(tmp_path)
    with pytest.raises(ValueError, match=message):
        TextClassifier.from_pretrained(tmp_path, **options)


@pytest.mark.parametrize(("family", "pooling"), [*((name, "cls") for name in FAMILIES), ("bert", "mean")])
def test_fit_learns_string_labels(family, pooling, tmp_path):
    write_encoder(tmp_path, family, dropout=0.05)
    model = TextClassifier.from_pretrained(tmp_path, classes=2, pooling=pooling, seed=0)
    texts, labels = ["good film", "bad film", "the good", "the bad cafe"], ["yes", "no", "yes", "no"]
    model.fit(texts, labels, optimizer=nn.AdamW(3e-3), epochs=60, verbose=False)
    assert model.predict_classes(texts).tolist() == labels


@pytest.mark.parametrize(
    "key", ["hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout", None]
)
def test_each_dropout_setting_affects_training(key, tmp_path):
    write_encoder(tmp_path, **{key: 0.5} if key else {})
    model, labels = TextClassifier.from_pretrained(tmp_path, seed=0), np.arange(len(TEXTS)) % 3
    loss = model.evaluate(TEXTS, labels)["loss"]
    assert np.isclose(model.train_on_batch(TEXTS, labels)["loss"], loss) == (key is None)


def test_default_optimizer_takes_small_steps_inside_another_model(tmp_path):
    write_encoder(tmp_path)
    encoder = TextEncoder.from_pretrained(tmp_path)
    before = encoder.body.embedding.positions.numpy()
    nn.Sequential(encoder, nn.Dense(2), seed=0).fit(TEXTS[:2], [0, 1], loss="cross_entropy", verbose=False)
    assert_allclose(abs(encoder.body.embedding.positions.numpy() - before).max(), 2e-5, rtol=0.01)


def test_frozen_body_does_not_change_under_replaced_head(tmp_path):
    write_encoder(tmp_path, id2label=LABELS)
    model = TextClassifier.from_pretrained(tmp_path, seed=0)
    model.head, model.body.frozen = nn.Dense(2), True
    before = model.body.state_dict()
    model.fit(TEXTS[:2], ["a", "b"], verbose=False)
    np.testing.assert_equal(model.body.state_dict(), before)
    model.save(tmp_path / "saved")
    for replica in (nn.load(tmp_path / "saved"), pickle.loads(pickle.dumps(model))):
        assert replica.body.frozen
        assert replica.classes.tolist() == ["a", "b"]
        assert_array_equal(replica.predict(TEXTS), model.predict(TEXTS))


@pytest.mark.parametrize("model_class", [TextEncoder, TextClassifier])
def test_copies_take_text_without_checkpoint_and_resume_training(model_class, tmp_path):
    write_encoder(tmp_path / "checkpoint", dropout=0.1, id2label=LABELS)
    model = model_class.from_pretrained(tmp_path / "checkpoint", seed=0)
    shutil.rmtree(tmp_path / "checkpoint")
    model.tokenizer.max_length, y = 9, [LABELS[str(index % 3)] for index in range(len(TEXTS))]
    model.fit(TEXTS, y, verbose=False)
    model.save(tmp_path / "saved")
    (tmp_path / "pickle").write_bytes(pickle.dumps(model))
    for loader in ("nn.load(sys.argv[1] + '/saved')", "pickle.load(open(sys.argv[1] + '/pickle', 'rb'))"):
        script = f"import sys, pickle, fastnn as nn; print({loader}.predict({TEXTS!a}).tolist())"
        assert evaluate_script(script, tmp_path) == model.predict(TEXTS).tolist()
    replicas = [nn.load(tmp_path / "saved"), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)]
    for item in (model, *replicas):
        item.fit(TEXTS, y, verbose=False)
        assert_array_equal(item.predict(TEXTS), model.predict(TEXTS))


def test_summary_counts_all_parameters(tmp_path, capsys):
    reference = write_encoder(tmp_path)
    TextClassifier.from_pretrained(tmp_path).summary()
    assert (
        f"{sum(tensor.size for tensor in reference.tensors.values()):,} parameters" in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("family", "model_class", "x", "input_shape"),
    [
        *((family, TextClassifier, TEXTS, None) for family in FAMILIES),
        ("bert", TextClassifier, PAIRS, (8, 2)),
        ("bert", TextEncoder, TEXTS, None),
    ],
)
def test_onnx_export_takes_tokens_of_any_length(family, model_class, x, input_shape, tmp_path):
    write_encoder(tmp_path, family, dropout=0.1)
    write_sentence_modules(tmp_path, MEAN_POOLING, ("Normalize", None))
    model = model_class.from_pretrained(tmp_path)
    nn.export_onnx(model, tmp_path / "model.onnx", input_shape=input_shape)
    session = import_onnxruntime().InferenceSession(tmp_path / "model.onnx")
    outputs = [
        session.run(None, {"input": row[None].astype(np.int64)})[0] for row in model.tokenizer.encode(x)
    ]
    assert_close(np.concatenate(outputs), model.predict(x))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([np.zeros(POSITION_COUNT + 1, int), np.zeros(2, int)], f"at most {POSITION_COUNT} tokens"),
        ([np.array([2, 999])], "tokens in x must be integers from 0 to"),
        ((TEXTS, TEXTS), r"list\(zip\("),
        (np.zeros((2, 3, 4)), r"tokens of the shape \(rows, steps\)"),
    ],
)
def test_invalid_input_raises(x, message, tmp_path):
    write_encoder(tmp_path)
    with pytest.raises(ValueError, match=message):
        TextClassifier.from_pretrained(tmp_path).predict(x)


POOLING_REFERENCES = {
    "cls_token": lambda x: x[0],
    "max_tokens": lambda x: x.max(0),
    "mean_tokens": lambda x: x.mean(0),
    "mean_sqrt_len_tokens": lambda x: x.sum(0) / np.sqrt(len(x)),
    "weightedmean_tokens": lambda x: np.average(x, 0, np.arange(1, len(x) + 1)),
    "lasttoken": lambda x: x[-1],
}


@pytest.mark.parametrize(
    ("settings", "modes"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, ["cls_token"]),
        ({f"pooling_mode_{mode}": True for mode in reversed(POOLING_REFERENCES)}, list(POOLING_REFERENCES)),
        ({"pooling_mode": ["mean", "cls"]}, ["mean_tokens", "cls_token"]),
    ],
)
def test_pooling_modes_are_concatenated(settings, modes, tmp_path):
    reference = write_encoder(tmp_path)
    write_sentence_modules(tmp_path, ("Pooling", settings))
    model = TextEncoder.from_pretrained(tmp_path)
    vectors = map(reference.compute_vectors, model.tokenizer.encode(TEXTS))
    expected = [np.concatenate([POOLING_REFERENCES[mode](x) for mode in modes]) for x in vectors]
    assert_close(model.predict(TEXTS), expected)


def test_sentence_modules_apply_prompt_truncation_dense_and_normalization(tmp_path):
    reference = write_encoder(tmp_path)
    write_sentence_modules(tmp_path, MEAN_POOLING, ("Dense", {"out_features": 5}), ("Normalize", None))
    dense = create_random_tensors({"linear.weight": (5, SIZE), "linear.bias": (5,)})
    reference.tensors |= write_tensors(tmp_path / "2_Dense", dense)
    write_json(tmp_path / "tokenizer_config.json", {"do_lower_case": False})
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 5, "do_lower_case": True})
    prompts = {"prompts": {"query": "THE "}, "default_prompt_name": "query"}
    write_json(tmp_path / "config_sentence_transformers.json", prompts)
    tokens = np.array([2, 8, 5, 10, 3])  # [CLS] the good café [SEP]
    expected = np.tanh(reference.apply_module("linear", reference.compute_means([tokens])))
    actual = TextEncoder.from_pretrained(tmp_path).predict(["Good Café film"])
    assert_close(actual, expected / np.linalg.norm(expected))


@pytest.mark.parametrize(
    ("filename", "changes", "message"),
    [
        ("config.json", {"model_type": "mpnet"}, "model_type in .* got 'mpnet'"),
        (
            "config.json",
            {"position_embedding_type": "relative_key"},
            "position_embedding_type='relative_key'",
        ),
        ("config.json", {"is_decoder": True}, "is_decoder=True"),
        ("config.json", {"hidden_act": "mish"}, "hidden_act in .* got 'mish'"),
        ("config.json", {"auto_map": {"AutoModel": "code.Model"}}, "auto_map="),
        ("config.json", {"quantization_config": {"bits": 4}}, "quantization_config="),
        ("config.json", {"num_attention_heads": 5}, "num_attention_heads in .* must divide hidden_size=24"),
        ("config.json", {"num_hidden_layers": 10**9}, "num_hidden_layers in .* must be below"),
        ("config.json", {"num_hidden_layers": 1}, "16 unexpected tensors"),
        ("config.json", {"num_hidden_layers": 3}, "16 missing tensors"),
        ("config.json", {"vocab_size": 10**7}, r"word_embeddings.* expected \(10000000, 24\)"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode in .* got 'median'"),
        ("1_Pooling/config.json", {"include_prompt": False}, "include_prompt=False"),
        ("2_Dense/config.json", {"activation_function": "code.Gate"}, "got 'code.Gate'"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual=True"),
        ("sentence_bert_config.json", {"model_args": {"is_decoder": True}}, "model_args="),
        ("config_sentence_transformers.json", {"truncate_dim": 8}, "truncate_dim=8"),
        ("tokenizer_config.json", {"tokenizer_class": "BertJapaneseTokenizer"}, "BertJapaneseTokenizer"),
    ],
)
def test_unsupported_setting_is_named(filename, changes, message, tmp_path):
    write_encoder(tmp_path)
    write_sentence_modules(tmp_path, MEAN_POOLING, ("Dense", {"out_features": 5}))
    write_json(tmp_path / "config_sentence_transformers.json", {"prompts": {"query": "the "}})
    update_json(tmp_path / filename, **changes)
    with pytest.raises(ValueError, match=message):
        TextEncoder.from_pretrained(tmp_path)


def test_unknown_module_is_named(tmp_path):
    write_encoder(tmp_path)
    write_sentence_modules(tmp_path, MEAN_POOLING, ("LayerNorm", {}))
    with pytest.raises(
        ValueError, match=r"\['Transformer', 'Pooling', 'LayerNorm'\], which are not implemented"
    ):
        TextEncoder.from_pretrained(tmp_path)


def test_lora_trains_a_new_head_in_full(tmp_path):
    write_encoder(tmp_path, "distilbert")
    model = TextClassifier.from_pretrained(tmp_path, classes=2)
    model.add_lora(rank=2)
    assert {"head.weight", "projection.0.weight"} <= model.trainable_parameters().keys()


def test_frame_error_names_its_column(tmp_path):
    pandas = pytest.importorskip("pandas")
    write_encoder(tmp_path)
    with pytest.raises(TypeError, match=r"x must be one column, such as frame\['review'\]"):
        TextEncoder.from_pretrained(tmp_path).predict(pandas.DataFrame({"review": TEXTS}))


def test_single_row_matches_batch_on_repeated_calls(tmp_path):
    write_encoder(tmp_path, id2label=LABELS)
    model = TextClassifier.from_pretrained(tmp_path)
    for method in (model.predict, model.predict_proba, model.predict_classes):
        for rows in (TEXTS, PAIRS, model.tokenizer.encode(TEXTS)):
            for _ in range(3):
                actual = np.concatenate([method([row]) for row in rows])
                (assert_array_equal if actual.dtype.kind == "U" else assert_close)(actual, method(rows))
