"""Pickles use the versioned model format, and those of release 0.2.0 still load."""

import copy
import io
import json
import pickle
import threading
from pathlib import Path

import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from every_layer import CASES, create_gradient_probe
from released_models import INPUTS, Scaled, continue_training
from tiny import (
    CLASS_NAMES,
    assert_same_weights,
    create_fitted_model,
    create_mlp,
    create_tabular_data,
    fit_quietly,
    generate_normal,
)

X, Y = create_tabular_data()
RELEASED_PATH = Path(__file__).with_name("files") / "models_0.2.0.pickle"


def copy_by_pickle(item):
    """Return an unpickled copy of `item`. Fail if the pickle names a submodule of fastnn."""

    class PublicUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith("fastnn."), (module, name)
            return super().find_class(module, name)

    return PublicUnpickler(io.BytesIO(pickle.dumps(item))).load()


@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize("route", ["direct", "pickle", "file"])
def test_released_pickles_predict_and_continue_training(name, route, tmp_path):
    """Never regenerate either file."""
    expected = json.loads(RELEASED_PATH.with_suffix(".json").read_text())[name]
    model = pickle.loads(RELEASED_PATH.read_bytes())[name]
    if route == "pickle":
        model = copy_by_pickle(model)
    if route == "file":
        model.save(tmp_path / "model")
        model = nn.load(tmp_path / "model", custom=[Scaled])
    assert_allclose(model.predict_proba(INPUTS[name])[:4], expected["before"], atol=1e-5)
    assert_allclose(continue_training(name, model)[:4], expected["after"], atol=1e-4)


@pytest.mark.parametrize(
    ("layer", "sample_shape"), [case[:2] for case in CASES], ids=[repr(case[0]) for case in CASES]
)
def test_every_layer_pickles_before_and_after_it_is_built(layer, sample_shape):
    x, model = create_gradient_probe(layer, generate_normal(2, *sample_shape))
    unbuilt = copy_by_pickle(model)
    model.summary(sample_shape)
    for other in (unbuilt, copy_by_pickle(model), nn.Sequential(*map(copy_by_pickle, model))):
        assert_array_equal(other(x), model(x))


@pytest.mark.parametrize(
    "create_model",
    [
        nn.Hebbian,
        lambda: nn.RBM(3),
        lambda: nn.Autoencoder(3),
        lambda: nn.DeepBeliefNetwork([3, 2]),
        nn.Perceptron,
    ],
)
def test_classic_models_continue_training_after_unpickling(create_model):
    model, x = create_model(), X > 0
    model.fit(x, Y, epochs=1, verbose=False)
    models = model, copy_by_pickle(model)
    for model in models:
        model.fit(x, Y, epochs=1, verbose=False)
    assert_same_weights(*models)


def test_training_objects_pickle_by_public_name():
    callbacks = [nn.EarlyStopping(patience=1), nn.GradientNorms(), nn.Checkpoint("model"), nn.CSVLog("log")]
    model, metrics = create_mlp(), ["balanced_accuracy", "top_2_accuracy", nn.F1(average="micro")]
    history = fit_quietly(
        model, X, CLASS_NAMES[Y], validation=nn.Tail(0.2), callbacks=callbacks[:2], metrics=metrics
    )
    loaded, loaded_history, (stopping, *_), tail = copy_by_pickle(
        (model, history, callbacks, nn.Tail(0.2, gap=1))
    )
    assert (loaded_history, stopping.best, tail.gap) == (history, callbacks[0].best, 1)
    assert loaded.evaluate(X, CLASS_NAMES[Y]) == model.evaluate(X, CLASS_NAMES[Y])


def compute_squared_errors(outputs, targets):
    return (outputs - targets) ** 2


def test_pickle_stores_a_loss_function():
    model = create_fitted_model(X, X[:, :3], loss=compute_squared_errors)
    assert copy_by_pickle(model).evaluate(X, X[:, :3]) == model.evaluate(X, X[:, :3])


def test_objects_stay_shared_within_one_pickle():
    model = create_fitted_model(X, Y, nn.Sequential(nn.Dense(4), nn.Dense(4), nn.Dense(3)))
    model[1].weight = model[0].weight
    model, body, optimizer = copy_by_pickle((model, nn.Sequential(model[0]), model.optimizer))
    assert (body[0], model[1].weight, optimizer) == (model[0], model[0].weight, model.optimizer)


class WithLock(nn.Layer):
    def __init__(self, parent=None):
        self.parent, self.lock, self.dense = parent, threading.Lock(), nn.Dense(2)

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "lock"}

    def __setstate__(self, state):
        vars(self).update(state, lock="restored")

    def forward(self, x):
        return self.dense(x)


def test_subclass_getstate_and_setstate_are_applied():
    model = nn.Sequential(WithLock())
    model[0].parent, expected = model, model.predict(X)
    for loaded in (copy_by_pickle(model), copy_by_pickle(model[0]).parent, copy.deepcopy(model)):
        assert (loaded[0].lock, loaded[0].parent) == ("restored", loaded)
        assert_array_equal(loaded.predict(X), expected)


def apply_optimizer_steps(model, optimizer):
    parameters = model.trainable_parameters()
    for _ in range(3):
        optimizer.step(
            parameters, nn.value_and_grad(lambda _: nn.ops.cross_entropy(model(X), Y))(parameters)[1]
        )
    return model


@pytest.mark.parametrize(
    "copy_pair",
    [copy_by_pickle, lambda pair: map(copy_by_pickle, pair), lambda pair: map(copy.deepcopy, pair)],
    ids=["one pickle", "separate pickles", "deepcopy"],
)
def test_copied_optimizer_matches_its_moments_to_the_parameters(copy_pair):
    pair = create_fitted_model(X, Y), nn.Adam(0.05)
    apply_optimizer_steps(*pair)
    assert_same_weights(apply_optimizer_steps(*copy_pair(pair)), apply_optimizer_steps(*pair))


def test_unpickled_optimizer_rejects_other_weights():
    apply_optimizer_steps(create_fitted_model(X, Y), optimizer := nn.Adam(0.05))
    with pytest.raises(ValueError, match="after the same step"):
        apply_optimizer_steps(create_fitted_model(X, Y), copy_by_pickle(optimizer))


class SetsWeightsWhilePickled:
    """Simulates another thread that calls `load_state_dict` between two layers."""

    def __init__(self, model, state):
        self.model, self.state = model, state

    def __reduce__(self):
        self.model.load_state_dict(self.state)
        return str, ()


def test_pickle_stores_consistent_weights_under_a_concurrent_write():
    model = create_fitted_model(X, Y)
    state = {name: values + 1 for name, values in model.state_dict().items()}
    model[1].hook = SetsWeightsWhilePickled(model, state)
    assert_same_weights(copy_by_pickle(model), state)


def test_deepcopy_blocks_concurrent_writers():
    model = create_fitted_model(X, Y)
    expected = model.state_dict()
    thread = threading.Thread(
        target=model.load_state_dict, args=({name: 0 * v for name, v in expected.items()},)
    )

    class StartsThread:
        def __deepcopy__(self, memo):
            thread.start()
            thread.join(timeout=0.1)

    model[1].hook = StartsThread()
    assert_same_weights(copy.deepcopy(model), expected)
    thread.join()


def test_newer_pickle_version_is_rejected(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(nn.pickling, "FORMAT_VERSION", 99)
        data = pickle.dumps(create_mlp())
    with pytest.raises(ValueError, match="version 99, and needs a newer fastnn"):
        pickle.loads(data)
