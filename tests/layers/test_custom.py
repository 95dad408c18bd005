"""User-defined layers and models."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from tiny import (
    assert_same_weights,
    create_fitted_model,
    create_mlp,
    create_tabular_data,
    fit_quietly,
    generate_normal,
)

X, Y = create_tabular_data()


def initialize_normal(generator, shape):
    return generator.standard_normal(shape)


class Gain(nn.Layer):
    def build(self, input_shape):
        self.gain = nn.Parameter(input_shape[-1:], initialize_normal)
        self.factor = 1.0

    def forward(self, x):
        return x * self.gain * self.factor


class SkipModel(nn.Model):
    """Has a parameter from `__init__`, layers in containers and from `build`, and a shared layer."""

    def __init__(self, widths, *, seed=None):
        super().__init__(seed=seed)
        self.offset = nn.Parameter((3,), initialize_normal)
        self.parts = {"in/out": nn.Dense(widths.pop()), "gain": Gain()}
        self.heads = []

    def build(self, input_shape):
        self.heads.append(nn.Dense(3))

    def forward(self, x):
        gain = self.parts["gain"]
        hidden = nn.ops.relu(self.parts["in/out"](x))
        return self.heads[0](gain(gain(hidden)) + hidden) + self.offset


def test_subclass_trains_every_parameter():
    model = SkipModel([6], seed=0)
    model.predict(X)
    before = model.state_dict()
    names = ["offset", "parts.in/out.weight", "parts.in/out.bias", "parts.gain.gain", "heads.0.weight"]
    assert list(before) == [*names, "heads.0.bias"]
    fit_quietly(model, X, Y)
    assert not any(np.array_equal(before[name], values) for name, values in model.state_dict().items())


@pytest.mark.parametrize("is_fitted", [False, True])
def test_subclass_loads_with_custom_classes(is_fitted, tmp_path):
    model = SkipModel([6])
    if is_fitted:
        fit_quietly(model, X, Y)
        model.parts["gain"].factor = 0.5
    model = nn.Sequential(Gain(), model, seed=1)
    model.save(path := tmp_path / "model")
    with pytest.raises(ValueError, match=r"fastnn.load\(path, custom=\[Gain, SkipModel\]\)"):
        nn.load(path, custom=[Gain])
    loaded = nn.load(path, custom=[Gain, SkipModel])
    assert_same_weights(create_fitted_model(X, Y, loaded), create_fitted_model(X, Y, model))


def test_initial_weights_depend_only_on_the_seed():
    unused_model, inspected_model, failed_model = (SkipModel([6], seed=5) for _ in range(3))
    assert list(inspected_model.state_dict()) == ["offset"]
    with pytest.raises(ValueError, match="labels"):
        fit_quietly(failed_model, generate_normal(40, 9), np.arange(40))
    for model in (inspected_model, failed_model):
        assert_same_weights(
            create_fitted_model(X, Y, model), create_fitted_model(X, Y, SkipModel([6], seed=5))
        )
    assert_array_equal(unused_model(X), SkipModel([6], seed=5).predict(X))


def test_layer_unused_by_forward_is_saved(tmp_path):
    model = create_fitted_model(X, Y)
    model.unused_layer = nn.Dense(2)
    expected = model.unused_layer(X)
    model.save(tmp_path / "model")
    assert_array_equal(nn.load(tmp_path / "model").unused_layer(X), expected)


def test_save_rejects_sharing_that_the_constructor_does_not_create(tmp_path):
    model = SkipModel([4])
    model.alias = model.parts["gain"]
    with pytest.raises(ValueError, match=r"cannot save SkipModel\.parts\.gain"):
        model.save(tmp_path / "model")


def test_layer_created_in_forward_is_rejected():
    class LayerInForward(nn.Model):
        def forward(self, x):
            return nn.Dense(3)(x)

    with pytest.raises(ValueError, match="neither trained nor saved"):
        LayerInForward().predict(X)


def test_shared_layer_sums_the_gradients_of_both_calls(tmp_path):
    shared = nn.Dense(4, bias=False)
    model = nn.Sequential(shared, shared, seed=0)
    model.predict(X)
    model.save(tmp_path / "model")
    weight, ops = shared.weight.numpy(), nn.ops
    _, gradient = nn.value_and_grad(lambda w: ops.mse(ops.dense(ops.dense(X, w), w), X))(weight)
    for instance in (model, nn.load(tmp_path / "model")):
        fit_quietly(instance, X, X, loss="mse", optimizer=nn.SGD(0.1), batch_size=40)
        assert_allclose(instance[1].weight, weight - 0.1 * gradient, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("weight", np.ones((4, 8)), "assign"), ("units", 9, "cannot change"), ("trainable", False, "frozen")],
)
def test_ineffective_attribute_assignment_is_rejected(name, value, message):
    with pytest.raises(AttributeError, match=message):
        setattr(create_fitted_model(X, Y)[0], name, value)


def test_invalid_state_dict_changes_no_parameter():
    model = create_fitted_model(X, Y)
    before = model.state_dict()
    zeros = {name: np.zeros_like(values) for name, values in before.items()}
    for invalid_entry in ({"3.bias": np.zeros(4)}, {"3.bias": np.full(3, np.nan)}, {"3.gain": np.zeros(3)}):
        with pytest.raises(ValueError, match=r"'3\.(bias|gain)'"):
            model.load_state_dict(zeros | invalid_entry)
    assert_same_weights(model, before)
    with pytest.raises(ValueError, match="no weights yet"):
        create_mlp().state_dict()


def test_signature_shows_the_constructor_parameters():
    assert list(inspect.signature(nn.Dense).parameters) == ["units", "bias", "initializer", "penalty"]
    assert not inspect.signature(nn.ReLU).parameters
