"""Model-level behaviour: seeds, predictions and summaries."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastnn as nn
from tiny import assert_same_weights, create_fitted_model, create_mlp, create_tabular_data, fit_quietly

X, Y = create_tabular_data()


def test_small_cnn_learns_digits(tmp_path):
    (x, y), (x_test, y_test) = nn.datasets.digits()
    model = nn.Sequential(
        nn.Rescale(1 / 16),
        *(nn.Conv2D(32, 3, padding="same"), nn.ReLU(), nn.MaxPool2D(2)),
        *(nn.Conv2D(64, 3, padding="same"), nn.ReLU(), nn.MaxPool2D(2)),
        *(nn.Flatten(), nn.Dense(128), nn.ReLU(), nn.Dropout(0.3), nn.Dense(10)),
        seed=0,
    )
    options = {"validation": 0.1, "metrics": ["accuracy"], "callbacks": [nn.EarlyStopping(patience=2)]}
    history = fit_quietly(model, x, y, optimizer=nn.Adam(1e-3), epochs=5, batch_size=64, **options)
    assert list(history) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert {len(values) for values in history.values()} == {5}
    scores = model.evaluate(x_test, y_test)
    assert scores["accuracy"] == pytest.approx((model.predict_classes(x_test) == y_test).mean())
    assert scores["accuracy"] > 0.9
    model.save(tmp_path / "cnn.safetensors")
    assert nn.load(tmp_path / "cnn.safetensors").evaluate(x_test, y_test) == scores


def test_generated_seed_is_recorded_and_reproduces_training():
    model = create_fitted_model(X, Y, create_mlp(dropout=0.5, seed=None))
    assert_same_weights(model, create_fitted_model(X, Y, create_mlp(dropout=0.5, seed=model.seed)))
    assert not np.array_equal(create_mlp(seed=None).predict(X), create_mlp(seed=None).predict(X))


@pytest.mark.parametrize("seed", [-1, 2**64, 0.5])
def test_seed_must_fit_in_64_bits(seed):
    with pytest.raises((ValueError, TypeError), match="seed must be"):
        create_mlp(seed=seed)
    assert np.isfinite(fit_quietly(create_mlp(dropout=0.5, seed=2**64 - 1), X, Y)["loss"]).all()


@pytest.mark.parametrize("outer_seed", [None, 1, 7])
def test_nested_model_keeps_its_explicit_seed(outer_seed):
    assert_array_equal(
        nn.Sequential(create_mlp(seed=7), seed=outer_seed).predict(X), create_mlp(seed=7).predict(X)
    )


def test_unseeded_nested_models_derive_distinct_seeds_from_outer_model():
    first, second = (nn.Sequential(*(create_mlp(outputs=4, seed=None) for _ in "ab"), seed=1) for _ in "ab")
    assert_array_equal(first.predict(X), second.predict(X))
    assert not np.array_equal(first[0][0].weight, first[1][0].weight)


def test_reusing_built_layers_keeps_their_weights():
    model = create_mlp()
    model.summary((4,))
    assert_array_equal(nn.Sequential(*model).predict(X), create_mlp().predict(X))


def test_returned_arrays_do_not_alias_internal_buffers():
    model = create_fitted_model(X, Y)
    returned_arrays = [
        model.predict(X),
        model.predict_proba(X),
        model[0].weight.numpy(),
        model.state_dict()["0.bias"],
    ]
    copies = [array.copy() for array in returned_arrays]
    create_fitted_model(X, Y, model).predict(-X)
    for array, copy in zip(returned_arrays, copies, strict=True):
        assert_array_equal(array, copy)
    assert not np.shares_memory(nn.Sequential(nn.Flatten()).predict(X), X)


def test_predict_classes_rejects_nan_output():
    with pytest.raises(ValueError, match="row 1 is NaN"):
        create_fitted_model(X, Y).predict_classes([[0, 0, 0, 0], [0, np.nan, 0, 0]])


def test_summary_lists_shapes_and_parameter_counts(capsys):
    model = nn.Sequential(nn.Conv2D(8, 3), nn.Sequential(nn.Flatten(), nn.Dense(10)))
    model[0].frozen = True
    with pytest.raises(ValueError, match="input_shape is None"):
        model.summary()
    model.summary((8, 8, 1))
    assert capsys.readouterr().out.splitlines() == [
        "layer           output     parameters",
        "--------------  ---------  ----------",
        "input           (8, 8, 1)",
        "0 (Conv2D)      (6, 6, 8)          80",
        "1.0 (Flatten)   (288,)",
        "1.1 (Dense)     (10,)           2,890",
        "1 (Sequential)  (10,)",
        "2,970 parameters, 2,890 of them trainable",
    ]
