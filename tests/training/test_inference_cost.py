"""Inference reuses its Programs, draws new random numbers, and holds only the memory that it needs."""

import copy
import gc
import tracemalloc
import weakref
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from fastnn import ops
from fastnn.execution import predictions
from fastnn.graph.program import Program
from tiny import EpochCallback, LambdaLayer

X = np.random.default_rng(0).normal(size=(24, 4)).astype(np.float32)
Y = np.arange(24) % 3


def create_classifier():
    return nn.Sequential(nn.Dense(8), nn.BatchNorm(), nn.ReLU(), nn.Dense(3), seed=0)


def create_sampler(seed=0):
    noise = LambdaLayer(lambda x: ops.dropout(x, 0.5, training=True))
    return nn.Sequential(nn.GRU(16, return_sequences=True), noise, nn.Dense(2), seed=seed)


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_call_on_arrays_takes_the_native_fast_path():
    model = create_classifier()
    expected = model.predict(X)
    for _ in range(2):
        model(X)
    with mock.patch.object(Program, "run", side_effect=AssertionError("ran through Python")):
        assert_array_equal(model(X), expected)
        assert_array_equal(model(X[:5]), expected[:5])


def test_repeated_prediction_on_a_list_does_not_traverse_the_layers():
    model, tokens = nn.Sequential(nn.Embedding(5, 3), nn.GlobalAvgPool(), seed=0), [[1, 2], [3]]
    expected = model.predict(tokens)
    model.predict(tokens)
    with mock.patch.object(nn.Layer, "_iter_layers", side_effect=AssertionError("traversed the layers")):
        assert_array_equal(model.predict(tokens), expected)


def test_call_takes_all_rows_as_one_batch():
    model, x = nn.Sequential(LambdaLayer(lambda x: x - ops.mean(x, 0))), np.arange(2000.0)[:, None]
    for rows in (x[:9], x[:9], x[:9], x):
        assert_allclose(model(rows), rows - rows.mean(), atol=1e-3)


@pytest.mark.parametrize(
    ("function", "reference"),
    [(ops.sum, np.sum), (lambda x: ops.sum(x[:, None] - x, -1), lambda x: np.sum(x[:, None] - x, -1))],
    ids=["scalar", "pairwise"],
)
def test_call_accepts_a_forward_that_is_no_prediction(function, reference):
    model = nn.Sequential(LambdaLayer(function))
    for x in (X, 2 * X, X[:5]):
        assert_allclose(model(x), reference(x), atol=1e-4)


RANDOM_CALLS = {
    "predict": lambda model, x: model.predict(x),
    "call": lambda model, x: model(x),
    "step": lambda model, x: model.step(x)[0],
    "evaluate": lambda model, x: np.array(model.evaluate(x, x[..., :2], loss="mse")["loss"]),
}


@pytest.mark.parametrize("call", RANDOM_CALLS.values(), ids=RANDOM_CALLS)
def test_random_ops_draw_a_reproducible_sequence_over_calls(call):
    def draw_outputs(model):
        return [call(model, X.reshape(4, 6, 4)).tobytes() for _ in range(6)]

    outputs = draw_outputs(model := create_sampler())
    assert len(set(outputs)) == 6
    assert draw_outputs(create_sampler()) == draw_outputs(copy.deepcopy(model)) == outputs
    model.seed = 1
    assert set(draw_outputs(model)).isdisjoint(outputs)


def test_validation_draws_the_same_random_numbers_in_each_epoch():
    x, y = X.reshape(4, 6, 4), X.reshape(4, 6, 4)[..., :2]
    history = create_sampler().fit(
        x, y, loss="mse", optimizer=nn.SGD(0), epochs=3, validation=(x, y), verbose=False
    )
    assert len(set(history["val_loss"])) == 1


USES = {
    "predict": lambda model: [model.predict(X) for _ in range(3)],
    "call": lambda model: [model(X) for _ in range(3)],
    "eager call": lambda model: model(X.tolist()),
    "layer output": lambda model: model.predict(X, layer=0),
    "classes": lambda model: model.predict_classes(X),
    "evaluate": lambda model: model.evaluate(X, Y, loss="cross_entropy", metrics=["f1"]),
    "batch": lambda model: model.train_on_batch(X, Y, loss="cross_entropy"),
    "fit": lambda model: model.fit(
        X, Y, loss="cross_entropy", epochs=2, validation=0.25, callbacks=[nn.EarlyStopping()], verbose=False
    ),
    "gradient": lambda model: (
        model.predict(X),
        nn.value_and_grad(lambda _: ops.sum(model(X)))(model.trainable_parameters()),
    ),
    "summary": lambda model: model.summary((4,)),
}


@pytest.mark.parametrize("use_model", USES.values(), ids=USES)
def test_deleted_model_is_freed_without_the_cycle_collector(use_model):
    gc.disable()
    try:
        use_model(model := create_classifier())
        references = [weakref.ref(item) for item in (model, model[0], model[0].weight)]
        del model
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_predict_classes_holds_the_logits_of_few_batches():
    model, x = nn.Sequential(nn.Dense(20_000), seed=0), np.tile(X, (80, 1))
    expected = np.tile(model.predict(X).argmax(axis=1), 80)
    with mock.patch.object(predictions, "MAX_CHUNK_VALUES", 2**20):
        assert_array_equal(model.predict_classes(x), expected)
        assert measure_peak_bytes(lambda: model.predict_classes(x)) < 0.1 * len(x) * 20_000 * 4


@pytest.mark.parametrize("loss", ["cross_entropy", "ctc"])
def test_classes_of_sequences_do_not_depend_on_chunk_size(loss):
    model, x = nn.Sequential(nn.Dense(3), seed=0), [X[:length] for length in (5, 5, 9, 7, 4, 4, 8)]
    y = [["a", "b"]] * 7 if loss == "ctc" else [np.array(["a", "b", "c"])[Y[: len(row)]] for row in x]
    model.fit(x, y, loss=loss, verbose=False)
    expected = list(map(list, model.predict_classes(x)))
    with mock.patch.object(predictions, "MAX_CHUNK_VALUES", 1):
        assert list(map(list, model.predict_classes(x, batch_size=2))) == expected
        x[5] = x[5] * np.nan
        with pytest.raises(ValueError, match="row 5 is NaN"):
            model.predict_classes(x, batch_size=2)


@pytest.mark.parametrize("method", ["train_on_batch", "fit"])
def test_training_copies_no_frozen_weights(method):
    model, tokens = nn.Sequential(nn.Embedding(100_000, 10), nn.Flatten(), nn.Dense(3), seed=0), Y[:, None]
    model[0].frozen = True
    options = (
        {"callbacks": [nn.EarlyStopping(monitor="loss")], "epochs": 2, "verbose": False}
        if method == "fit"
        else {}
    )
    model.train_on_batch(tokens, Y, loss="cross_entropy")
    assert measure_peak_bytes(lambda: getattr(model, method)(tokens, Y, **options)) < 400_000


def test_early_stopping_restores_frozen_weights_that_a_callback_sets():
    model = nn.Sequential(nn.Dense(3), nn.Dense(3), seed=0)
    model[0].frozen = True
    set_bias = EpochCallback(lambda model, epoch: model[0].bias.assign(np.full(3, 10.0 * epoch)))
    stopping = nn.EarlyStopping(monitor="loss", patience=9)
    model.fit(X, Y, loss="cross_entropy", epochs=4, callbacks=[stopping, set_bias], verbose=False)
    assert stopping.best_epoch == 1
    assert_array_equal(model[0].bias, 0)


def test_divergence_restores_a_layer_that_was_unfrozen_after_the_snapshot():
    model = nn.Sequential(nn.Dense(3), nn.Dense(1), seed=0)
    model[0].frozen = True
    expected = model.predict(X)

    def unfreeze_layer(model, _):
        model[0].frozen, model.optimizer.learning_rate = False, 1e3

    with pytest.raises(nn.DivergenceError, match="after step 0"):
        model.fit(
            X,
            Y,
            loss="mse",
            optimizer=nn.SGD(0.01),
            epochs=99,
            callbacks=[EpochCallback(unfreeze_layer)],
            verbose=False,
        )
    assert_array_equal(model.predict(X), expected)


class LengthSwitch(nn.Model):
    def __init__(self):
        super().__init__(seed=0)
        self.short, self.long = nn.Dense(1), nn.Dense(1)

    def forward(self, x):
        return (self.short if x.shape[1] < 5 else self.long)(ops.mean(x, 1))


def test_early_stopping_restores_parameters_that_the_first_batch_does_not_update():
    batches = [(X.reshape(-1, length, 4), np.ones(24 // length)) for length in (3, 8)]
    model, stopping = LengthSwitch(), nn.EarlyStopping(monitor="val_loss", patience=9)
    for x, _ in batches:
        model.predict(x)
    validation = [(x, -9 * y) for x, y in batches]
    options = {"validation": lambda: iter(validation), "callbacks": [stopping], "verbose": False}
    model.fit(lambda: iter(batches), loss="mse", optimizer=nn.Adam(0.01), epochs=6, **options)
    assert stopping.best_epoch == 1
    assert model.evaluate(lambda: iter(validation))["loss"] == stopping.best


def test_early_stopping_rejects_a_layer_that_was_added_after_the_best_epoch():
    model = nn.Sequential(nn.Dense(1), seed=0)
    callbacks = [
        nn.EarlyStopping(monitor="loss"),
        EpochCallback(lambda model, _: model.layers.append(nn.Dense(1))),
    ]
    with pytest.raises(ValueError, match=r"1\.bias"):
        model.fit(X, model.predict(X), loss="mse", epochs=2, callbacks=callbacks, verbose=False)


def test_seed_that_a_callback_sets_applies_to_the_next_epoch():
    model, expected = create_classifier(), create_classifier()
    options = {"loss": "cross_entropy", "batch_size": 4, "verbose": False}
    model.fit(
        X, Y, epochs=2, callbacks=[EpochCallback(lambda model, _: setattr(model, "seed", 5))], **options
    )
    expected.fit(X, Y, **options)
    expected.seed = 5
    expected.fit(X, Y, **options)
    assert_array_equal(model.predict(X), expected.predict(X))


def test_deep_copy_allocates_the_weights_once():
    model = nn.Sequential(nn.Dense(1024))
    model.predict(np.ones((1, 1024)))
    tracemalloc.start()
    try:
        duplicate = copy.deepcopy(model)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1.5 * 4 * 1024**2
    assert not np.shares_memory(duplicate[0].weight.memory, model[0].weight.memory)
