"""Recurrent state: passed in, returned, and carried across batches and `step` calls."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastnn as nn
from fastnn import ops
from tiny import (
    LambdaLayer,
    assert_same_weights,
    create_fitted_model,
    fit_quietly,
    generate_normal,
    generate_sequences,
    save_and_reload,
)


class Translator(nn.Model):
    def __init__(self, *, seed=None):
        super().__init__(seed=seed)
        self.embed = nn.Embedding(6, 16)
        self.encode = nn.LSTM(16, bidirectional=True, return_state=True)
        self.decode, self.head = nn.LSTM(32, return_sequences=True), nn.Dense(6)

    def forward(self, source, decoder_input):
        _, state = self.encode(self.embed(source))
        return self.head(self.decode(self.embed(decoder_input), state=state))


def test_encoder_decoder_learns_to_reverse_sequences(tmp_path):
    generator = np.random.default_rng(0)
    source = [generator.integers(1, 6, generator.integers(1, 5)) for _ in range(600)]
    targets, decoder_input = (
        [np.append(row[::-1], 0) for row in source],
        [np.append(0, row[::-1]) for row in source],
    )
    model = create_fitted_model(
        (source, decoder_input), targets, Translator(seed=0), optimizer=nn.Adam(0.02), epochs=20
    )
    scores = save_and_reload(model, tmp_path, Translator).evaluate(
        (source, decoder_input), targets, metrics=["accuracy"]
    )
    assert scores["accuracy"] > 0.97


@pytest.mark.parametrize("layer_class", [nn.LSTM, nn.GRU, nn.RNN])
def test_bidirectional_state_concatenates_both_directions_and_is_differentiable(layer_class):
    layer, x = (
        layer_class(3, bidirectional=True, return_sequences=True, return_state=True),
        generate_sequences([2, 5, 3], 4),
    )
    outputs, state = layer(x)
    hidden = state[0] if layer_class is nn.LSTM else state
    assert_allclose(hidden, [np.append(row[-1, :3], row[0, 3:]) for row in outputs])
    assert nn.check_gradients(lambda x, state: layer(x, state=state), x, state) < 0.01
    with pytest.raises(ValueError, match=r"state must (be|have the shape)"):
        layer(x, state=generate_normal(3, 3))


def create_recurrent_model(**options):
    return nn.Sequential(
        nn.LSTM(5, return_sequences=True, **options),
        nn.GRU(4, return_sequences=True, **options),
        nn.Dense(2),
        seed=0,
    )


SEQUENCES, TARGETS = generate_normal(3, 20, 4), generate_normal(3, 20, 2, seed=1)
X, Y = (np.concatenate(np.split(array, 5, axis=1)) for array in (SEQUENCES, TARGETS))
OPTIONS = {"loss": "mse", "batch_size": 3, "shuffle": False}


def test_stateful_layers_carry_state_across_batches_and_reset_each_pass():
    model = create_recurrent_model(stateful=True)
    expected = create_recurrent_model().predict(SEQUENCES)
    for _ in range(2):
        assert_allclose(
            np.concatenate(np.split(model.predict(X, batch_size=3), 5), axis=1), expected, atol=1e-6
        )
    assert_allclose(model.predict(X), create_recurrent_model().predict(X), atol=1e-6)
    logs = fit_quietly(model, X, Y, optimizer=nn.SGD(0), epochs=2, validation=(X, Y), **OPTIONS)
    assert_allclose([logs["loss"], logs["val_loss"]], ((expected - TARGETS) ** 2).mean(), rtol=1e-5)


def test_stateful_model_validates_on_complete_tail_batches():
    expected = fit_quietly(
        create_recurrent_model(stateful=True), X[:9], Y[:9], validation=(X[12:], Y[12:]), **OPTIONS
    )
    assert (
        fit_quietly(create_recurrent_model(stateful=True), X, Y, validation=nn.Tail(0.3), **OPTIONS)
        == expected
    )


def test_gradients_are_truncated_between_batches(tmp_path):
    model, reference = create_recurrent_model(stateful=True), create_recurrent_model(return_state=False)
    reference.predict(X)
    first, second, head = reference
    first.return_state = second.return_state = True

    def compute_loss(_, x, y, states):
        hidden, first_state = first(x, state=states[0])
        hidden, second_state = second(hidden, state=states[1])
        return ops.mse(head(hidden), y), (first_state, second_state)

    optimizer, parameters, states = nn.Adam(0.01), reference.trainable_parameters(), (None, None)
    online = create_recurrent_model(stateful=True)
    for x, y in zip(np.split(X, 5), np.split(Y, 5), strict=True):
        (_, states), gradients = nn.value_and_grad(compute_loss)(parameters, x, y, states)
        optimizer.step(parameters, gradients)
        online.train_on_batch(x, y, loss="mse", optimizer=None if online.optimizer else nn.Adam(0.01))
        online = save_and_reload(online, tmp_path)
    assert_same_weights(create_fitted_model(X, Y, model, optimizer=nn.Adam(0.01), **OPTIONS), reference, 1e-5)
    assert_same_weights(online, model)
    online.reset_state()
    assert online.evaluate(X[:3], Y[:3]) == online.train_on_batch(X[:3], Y[:3])


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (create_recurrent_model(stateful=True), {"shuffle": True}, "pass shuffle=False"),
        (create_recurrent_model(stateful=True), {"validation": 0.2}, "pass a Tail"),
        (create_recurrent_model(stateful=True, bidirectional=True), {}, "cannot be bidirectional"),
    ],
)
def test_options_incompatible_with_stateful_layers_are_rejected(model, options, message):
    with pytest.raises(ValueError, match=message):
        fit_quietly(model, X, Y, **OPTIONS | options)


@pytest.mark.parametrize("split_indices", [range(1, 20), [7, 8, 15]])
def test_incremental_steps_match_the_full_sequence(split_indices):
    shared = nn.RNN(4, return_sequences=True)
    model = nn.Sequential(
        nn.Conv1D(4, 3, dilation=2, padding="causal"),
        shared,
        shared,
        nn.Conv1D(4, 1),
        create_recurrent_model(),
    )
    state, outputs = None, []
    for chunk in np.split(SEQUENCES, split_indices, axis=1):
        output, state = model.step(chunk, state)
        outputs.append(output)
    assert_allclose(np.concatenate(outputs, axis=1), model.predict(SEQUENCES), atol=1e-5)
    with pytest.raises(ValueError, match=r"must have the shape \(2, "):
        model.step(SEQUENCES[:2], state)


def test_first_step_uses_the_initial_state_from_forward():
    class Captioner(nn.Model):
        def __init__(self):
            self.cell = nn.GRU(4, return_sequences=True)

        def forward(self, image, words):
            return self.cell(words, state=image)

    model, image = Captioner(), generate_normal(3, 4)
    first_outputs, state = model.step((image, SEQUENCES[:, :5]))
    later_outputs, _ = model.step((image, SEQUENCES[:, 5:]), state)
    assert_allclose(
        np.concatenate([first_outputs, later_outputs], 1), model.predict((image, SEQUENCES)), atol=1e-6
    )


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.GRU(2, bidirectional=True), r"GRU with bidirectional=True.*cannot run it incrementally"),
        (nn.Conv1D(2, 3, padding="same"), r"padding='same' and stride=1.*cannot run it incrementally"),
        (nn.MaxPool1D(2), "cannot run the model incrementally"),
        (nn.GlobalAvgPool(), "cannot run the model incrementally"),
    ],
    ids=["bidirectional", "convolution", "pooling", "global pooling"],
)
def test_step_rejects_non_causal_layers(layer, message):
    with pytest.raises(ValueError, match=message):
        nn.Sequential(create_recurrent_model(), layer).step(SEQUENCES)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.softmax(x @ ops.transpose(x, (0, 2, 1))) @ x,
        lambda x: x - ops.mean(x, axis=1, keepdims=True),
        lambda x: x * ops.softmax(x[..., 0])[..., None],
        lambda x: x + np.arange(x.shape[1])[:, None],
        lambda x: ops.concatenate([x[:, :1] * 0, x], 1),
        lambda x: ops.cumsum(x, 1),
        lambda x: x - ops.tanh(x[:, -1])[:, None],
        lambda x: ops.upsample(x, 2),
        lambda x: ops.batch_norm(x, *np.ones((2, x.shape[-1]))),
        nn.custom_op(lambda x: x.cumsum(1)),
    ],
)
@pytest.mark.parametrize("step_count", [1, 5])
def test_step_rejects_ops_that_mix_time_steps(function, step_count):
    with pytest.raises(ValueError, match="cannot run the model incrementally"):
        nn.Sequential(LambdaLayer(function), create_recurrent_model()).step(SEQUENCES[:, :step_count])


def test_step_supports_per_step_ops_and_selecting_the_last_step():
    model = nn.Sequential(
        create_recurrent_model(),
        nn.LayerNorm(),
        LambdaLayer(lambda x: ops.concatenate([x, x[..., :1] - ops.max(x, -1, keepdims=True)])[:, -1]),
    )
    _, state = model.step(SEQUENCES[:, :1])
    assert_allclose(model.step(SEQUENCES[:, 1:], state)[0], model.predict(SEQUENCES), atol=1e-4)


def test_step_rejects_a_final_state_broadcast_over_time():
    class SubtractFinalState(nn.Model):
        def __init__(self):
            self.summarize = nn.GRU(SEQUENCES.shape[-1])

        def forward(self, x):
            return x - self.summarize(x)[:, None]

    with pytest.raises(ValueError, match="gives each step a value that depends on the last"):
        SubtractFinalState().step(SEQUENCES)


def test_step_rejects_a_model_without_recurrent_state():
    layer = nn.Dense(2)
    with pytest.raises(ValueError, match="cannot run the model incrementally"):
        nn.Sequential(layer).step(SEQUENCES)
