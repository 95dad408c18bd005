"""A ragged batch gives the same results as each of its sequences separately."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from checking import expect_kernels, run_on_each_thread_count
from fastnn import ops
from tiny import (
    CLASS_NAMES,
    LambdaLayer,
    assert_same_weights,
    create_fitted_model,
    fit_quietly,
    generate_normal,
    generate_sequences,
)

LAYERS = [
    nn.Dense(5),
    *(
        nn.Conv1D(6, size, padding=padding)
        for size in (1, 3, 4)
        for padding in ("valid", "same", "causal", 2)
    ),
    *(nn.Conv1D(4, 3, stride=2, padding=padding, groups=2) for padding in ("valid", "same", "causal")),
    nn.Conv1D(4, 2, dilation=3, stride=3, padding="same"),
    nn.Sequential(nn.Dense(48), nn.Conv1D(48, 5, padding="same"), nn.ReLU(), nn.MaxPool1D(2)),
    *(
        layer_class(3, stride=stride, padding=padding)
        for layer_class in (nn.MaxPool1D, nn.AvgPool1D)
        for stride in (1, 2, 4)
        for padding in ("valid", "same")
    ),
    nn.Sequential(nn.ReLU(), nn.GlobalMaxPool()),
    *(
        nn.Sequential(nn.Conv1D(19, 4, **options), nn.ReLU(), nn.GlobalMaxPool())
        for options in ({}, {"stride": 2, "padding": "same"})
    ),
    nn.GlobalAvgPool(),
    *(
        layer_class(9, return_sequences=return_sequences, bidirectional=True)
        for layer_class in (nn.LSTM, nn.GRU, nn.RNN)
        for return_sequences in (False, True)
    ),
    nn.GRU(70),
    nn.Sequential(nn.LayerNorm(), nn.PReLU(), nn.Highway(), nn.BatchNorm(), nn.Softmax()),
    nn.Reshape((-1, 2)),
]
FUNCTIONS = {
    "last": lambda x: x[:, -1],
    "ends": lambda x: x[:, -3:] + x[:, :3],
    "difference": lambda x: x[:, 1:] - x[:, :-1],
    "reversed": lambda x: x[:, ::-2, 1:3],
    "clipped": lambda x: x[:, :7],
    "joined": lambda x: ops.concatenate([x, x[:, :2], x * 2], 1),
    "widened": lambda x: ops.concatenate([x, ops.broadcast_to(x[:, :1], x.shape)]),
    "padded": lambda x: ops.pad(x, [(0, 0), (1, 2), (0, 1)], value=3),
    "centred": lambda x: x - ops.mean(x, 1, keepdims=True),
    "attention": lambda x: ops.sum(x * ops.softmax(x[..., 0])[..., None], 1),
    "reduced": lambda x: ops.min(x, (1, 2)) + ops.var(x, (1, 2)),
    "upsampled": lambda x: ops.upsample(x, 2),
    "matrix": lambda x: x @ np.ones((4, 2)),
}


def compute_outputs_and_gradients(layer, x, weights):
    """Return the outputs, and the input and parameter gradients of a row-weighted loss."""

    def compute_loss(arguments):
        y = layer(arguments[0])
        return ops.sum(ops.sum(ops.tanh(y), range(1, y.ndim)) * weights), y

    (_, y), (inputs, parameters) = nn.value_and_grad(compute_loss)((x, layer.trainable_parameters()))
    return [*y, *inputs, *parameters.values()]


@pytest.mark.parametrize(
    "layer", [*LAYERS, *map(LambdaLayer, FUNCTIONS.values())], ids=[*map(repr, LAYERS), *FUNCTIONS]
)
@settings(max_examples=3)
@given(lengths=st.lists(st.integers(4, 30), max_size=12))
def test_ragged_outputs_and_gradients_match_separate_sequences(layer, lengths):
    x = generate_sequences([9, *lengths, 4], 4)
    weights, row_count = generate_normal(len(x)), len(x)
    layer(x)
    batched_results = run_on_each_thread_count(lambda: compute_outputs_and_gradients(layer, x, weights))
    separate_results = [
        compute_outputs_and_gradients(layer, row[None], weights[index : index + 1])
        for index, row in enumerate(x)
    ]
    expected = [
        *(row_results[0] for row_results in separate_results),
        *(row_results[1] for row_results in separate_results),
        *map(sum, zip(*(row_results[2:] for row_results in separate_results), strict=True)),
    ]
    for actual, expected_array in zip(batched_results, expected, strict=True):
        assert np.shape(actual) == np.shape(expected_array)
        assert_allclose(actual, expected_array, atol=3e-5 * max(np.abs(expected_array).max(), 1))
    for actual, expected_array in zip(
        nn.Sequential(layer).predict(x, batch_size=3), expected[:row_count], strict=True
    ):
        assert_allclose(actual, expected_array, atol=1e-4)


def create_tagger():
    return nn.Sequential(
        nn.Embedding(7, 6),
        nn.Conv1D(6, 3, padding="same"),
        nn.LSTM(5, return_sequences=True, bidirectional=True),
        nn.Dense(3),
        seed=0,
    )


TOKENS = [(np.abs(row) * 9).astype(int) % 7 for row in generate_sequences([3, 8, 1, 5, 12, 2, 6])]
TAGS = [row % 3 for row in TOKENS]


@pytest.mark.parametrize("has_step_weights", [False, True])
def test_losses_and_metrics_count_only_unpadded_steps(has_step_weights):
    model = create_tagger()
    step_weights = [
        np.abs(generate_normal(len(row), seed=index)) if has_step_weights else np.full(len(row), index)
        for index, row in enumerate(TOKENS)
    ]
    weights = step_weights if has_step_weights else np.arange(7)
    options = {"loss": "cross_entropy", "metrics": ["accuracy", "f1", "roc_auc"]}
    scores = model.evaluate(TOKENS, TAGS, sample_weight=weights, batch_size=3, **options)
    logits = np.concatenate([model.predict(row[None])[0] for row in TOKENS])
    expected_scores = nn.Sequential(nn.Flatten()).evaluate(
        logits, np.concatenate(TAGS), sample_weight=np.concatenate(step_weights), **options
    )
    assert scores == pytest.approx(expected_scores, rel=1e-5)


def test_update_weights_each_sequence_gradient_by_its_length():
    model = create_tagger()
    model.predict(TOKENS)
    before, parameters = model.state_dict(), model.trainable_parameters()
    compute_gradients = nn.value_and_grad(lambda _, x, y: ops.cross_entropy(model(x[None]), y[None]) * len(x))
    gradients = [compute_gradients(parameters, *pair)[1] for pair in zip(TOKENS, TAGS, strict=True)]
    fit_quietly(model, TOKENS, TAGS, optimizer=nn.SGD(1.0))
    step_count = sum(map(len, TOKENS))
    assert_same_weights(
        model,
        {
            name: before[name]
            - sum(sequence_gradients[name] for sequence_gradients in gradients) / step_count
            for name in before
        },
        1e-5,
    )


@pytest.mark.parametrize(
    "convert", [lambda rows: [row.tolist() for row in rows], lambda rows: np.array(rows, object)]
)
def test_lists_and_object_arrays_train_with_string_labels(convert):
    options = {"batch_size": 2, "epochs": 2, "validation": 0.3, "class_weight": "balanced"}
    model, reference = (
        create_fitted_model(
            convert(TOKENS), convert([CLASS_NAMES[row] for row in TAGS]), create_tagger(), **options
        ),
        create_fitted_model(TOKENS, TAGS, create_tagger(), **options),
    )
    assert_same_weights(model, reference)
    for names, probabilities in zip(
        model.predict_classes(TOKENS), reference.predict_proba(TOKENS), strict=True
    ):
        assert_array_equal(names, CLASS_NAMES[probabilities.argmax(axis=1)])


def test_scalar_per_time_step_is_a_valid_target():
    x = generate_sequences([3, 8, 5], 2)
    model = create_fitted_model(x, y := [row[:, 0] for row in x], nn.Sequential(nn.Dense(1)), loss="mse")
    errors = np.concatenate(model.predict(x))[:, 0] - np.concatenate(y)
    assert model.evaluate(x, y, metrics=["mae"]) == pytest.approx(
        {"loss": (errors**2).mean(), "mae": np.abs(errors).mean()}
    )


def test_flops_are_proportional_to_unpadded_steps():
    model, x = nn.Sequential(nn.LSTM(8), nn.Dense(3)), generate_sequences([500] + [5] * 31, 4)
    padded = np.zeros((32, 500, 4))
    flops = [
        sum(kernel.flops for kernel in model.profile(rows, np.zeros(32), loss="cross_entropy"))
        for rows in (x, padded)
    ]
    assert flops[0] / flops[1] == pytest.approx(655 / 16000, rel=0.05)


def test_global_max_pool_uses_argmax_gradient_kernels():
    layer, x = (
        nn.Sequential(nn.Conv1D(20, 3), nn.ReLU(), nn.GlobalMaxPool()),
        generate_sequences([30, 50], 16),
    )
    with expect_kernels("argmax_weight_gradient", "argmax_input_gradient"):
        assert nn.check_gradients(layer, x) < 0.01


def test_nan_does_not_propagate_to_other_sequences():
    model = nn.Sequential(nn.Conv1D(64, 3, padding="same"), nn.Conv1D(64, 5), nn.GlobalAvgPool())
    x = generate_sequences(range(20, 52), 64)
    for row in x[::2]:
        row[[0, -1]] = np.nan
    assert np.isnan(model.predict(x)).any(axis=1).tolist() == [True, False] * 16


def test_batch_norm_statistics_cover_only_unpadded_steps():
    x = generate_sequences([3, 8, 1], 2)
    model = create_fitted_model(x, x, nn.Sequential(nn.BatchNorm()), loss="mse")
    assert_allclose(model[0].running_mean, np.concatenate(x).mean(axis=0), atol=1e-6)
    assert np.isfinite(fit_quietly(model, x, x, batch_size=1)["loss"]).all()


@pytest.mark.parametrize(
    ("layers", "x", "y", "message"),
    [
        (
            [nn.Flatten(), nn.Dense(3)],
            generate_sequences([2, 5], 4),
            [0, 1],
            r"layer 1 \(Dense\).*needs one length.*GlobalMaxPool",
        ),
        (
            [nn.Conv1D(3, 3), nn.GlobalMaxPool()],
            generate_sequences([5, 2, 4], 4),
            [0, 1, 2],
            "spans 3 does not fit.*row 1 is the shortest",
        ),
        (
            [LambdaLayer(lambda x: x[:, 3])],
            generate_sequences([5, 2], 3),
            [0, 1],
            "index 3 is out of range.*row 1 is the shortest",
        ),
        (
            [LambdaLayer(lambda x: ops.mean(x, 0))],
            generate_sequences([5, 2], 3),
            [0, 1],
            "cannot be split or combined across rows",
        ),
        (
            [LambdaLayer(lambda x: x if x.shape[1] > 3 else -x)],
            generate_sequences([5, 2], 3),
            [0, 1],
            "differs from sequence to sequence",
        ),
        ([nn.Dense(3)], generate_sequences([2, 3], 4), [[0, 1], [0]], "row 1 has 1 steps against 3"),
        ([nn.Dense(3)], generate_sequences([2, 3], 4), [[0, 1], [2, 1, 7]], r"row 1 has 7 at \[2\]"),
        (
            [nn.GRU(3)],
            [generate_normal(2, 4), generate_normal(3, 4) * [1, 1, np.nan, 1]],
            [0, 1],
            r"row 1 has nan at \[0, 2\]",
        ),
        (
            [nn.GRU(3)],
            [generate_normal(2, 4), generate_normal(0, 4)],
            [0, 1],
            "row 1 of x is an empty sequence",
        ),
        (
            [nn.GRU(3)],
            [generate_normal(2, 4), generate_normal(3, 5)],
            [0, 1],
            r"in more than their length.*row 1 has \(3, 5\)",
        ),
        (
            [nn.Dense(1), LambdaLayer(lambda x: x[..., 0])],
            generate_sequences([2, 3], 4),
            [[0, 1], [0, 1, 1]],
            "keep a last axis",
        ),
        ([nn.Conv2D(3, 1)], generate_sequences([2, 3], 4, 1), [0, 1], "images must have one size"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_invalid_ragged_input_raises_a_descriptive_error(layers, x, y, message):
    with pytest.raises(ValueError, match=message):
        fit_quietly(nn.Sequential(*layers), x, y)
