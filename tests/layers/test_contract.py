"""The contract of every exported layer."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from every_layer import CASES, create_gradient_probe
from tiny import assert_same_weights, create_fitted_model, fit_quietly, generate_normal


def create_targets(layer, row_count, input_shape, output_shape):
    """Return random targets. A crop takes targets of its input size, and crops them too."""
    return generate_normal(
        row_count,
        *(input_shape if isinstance(layer, nn.RandomCrop | nn.RandomResizedCrop) else output_shape),
        seed=1,
    )


def test_every_exported_layer_has_a_case():
    exported = {item for item in map(vars(nn).get, nn.__all__) if isinstance(item, type)}
    layers = {layer_class for layer_class in exported if issubclass(layer_class, nn.Layer)} - {
        nn.Layer,
        nn.Model,
        nn.TableEncoder,
    }
    # tests/classic covers the classic models.
    layers = {layer_class for layer_class in layers if ".classic." not in layer_class.__module__}
    assert layers == {type(case[0]) for case in CASES}


@pytest.mark.parametrize(
    ("layer", "input_shape", "output_shape", "shapes"), CASES, ids=[repr(case[0]) for case in CASES]
)
def test_layer_predicts_trains_summarizes_and_serializes(
    layer, input_shape, output_shape, shapes, tmp_path, capsys
):
    x, model = create_gradient_probe(layer, generate_normal(9, *input_shape))
    y, layer = create_targets(layer, 9, input_shape, output_shape), model[1]

    model.summary(input_shape)
    assert f" {output_shape}" in next(
        line for line in capsys.readouterr().out.splitlines() if line[:3] == "1 ("
    )
    assert shapes in (None, {name: parameter.shape for name, parameter in layer.parameters().items()})
    outputs = model.predict(x)
    assert (outputs.shape, outputs.dtype) == ((9, *output_shape), np.float32)
    assert_allclose(layer(model[0](x)), outputs, atol=1e-5)
    is_stateful = getattr(layer, "stateful", False)
    assert np.allclose(model.predict(x, batch_size=2), outputs, atol=1e-5) != is_stateful
    assert nn.check_gradients(layer, x if x.dtype.kind == "i" else model[0](x), sample_count=4) < 0.01
    options = {"batch_size": 4, "shuffle": not is_stateful}

    before = model.state_dict()
    fit_quietly(model, x, y, loss="mse", **options)
    assert not any(np.array_equal(before[name], values) for name, values in model.parameters().items())

    model.save(tmp_path / "model")
    copies = nn.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)
    outputs = model.predict(x)
    fit_quietly(model, x, y, **options)
    for clone in copies:
        assert repr(clone) == repr(model)
        assert_array_equal(clone.predict(x), outputs)
        assert_same_weights(create_fitted_model(x, y, clone, **options), model)


@pytest.mark.parametrize("layer", [nn.MaxPool1D(4), nn.GlobalMaxPool()], ids=repr)
@pytest.mark.parametrize("channels", [1, 19])
def test_max_pooling_selects_the_first_tie_and_propagates_nan(layer, channels):
    x = np.array([[1, 3, 3, 2], [-np.inf] * 4, [1, np.nan, 5, 2]], np.float32)[..., None].repeat(channels, 2)
    assert_array_equal(layer(x).reshape(3, -1).T, [[3, -np.inf, np.nan]] * channels)
    _, gradient = nn.value_and_grad(lambda x: nn.ops.sum(layer(x)))(x[:2])
    assert_array_equal(gradient.transpose(2, 0, 1), [[[0, 1, 0, 0], [1, 0, 0, 0]]] * channels)


def test_nan_propagates_through_fused_convolution_relu_and_pooling():
    x = generate_normal(2, 4, 4, 3)
    x[1, 3, 3, 0] = np.nan
    outputs = nn.Sequential(nn.Conv2D(19, 1), nn.ReLU(), nn.MaxPool2D(2)).predict(x)
    assert np.isnan(outputs[1, 1, 1]).all()
    assert np.isnan(outputs).sum() == 19


@pytest.mark.parametrize(
    ("layer", "input_shape", "output_shape", "_"), CASES, ids=[repr(case[0]) for case in CASES]
)
def test_training_is_bit_identical_across_thread_counts(layer, input_shape, output_shape, _):
    def train_with_threads(thread_count, force_parallel):
        nn._native.set_threading(thread_count, force_parallel)
        x, model = create_gradient_probe(layer, generate_normal(1501, *input_shape))
        options = {"loss": "mse", "batch_size": 1000, "shuffle": False}
        return create_fitted_model(
            x, create_targets(layer, 1501, input_shape, output_shape), model, **options
        ).state_dict()

    expected = train_with_threads(1, False)
    for thread_count, force_parallel in ((2, False), (3, False), (8, False), (2, True), (8, True)):
        assert_same_weights(train_with_threads(thread_count, force_parallel), expected)
