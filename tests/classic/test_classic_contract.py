"""The contract of every model with its own learning rule."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from tiny import CLASS_NAMES, assert_same_weights, generate_normal, save_and_reload

X = (generate_normal(70, 3, 4) > 0.3).astype(np.float32)
Y = CLASS_NAMES[X[:, 0, :3].argmax(axis=1) * (np.arange(70) % 7 > 0)]


def create_pretrained_network(seed):
    network = nn.DeepBeliefNetwork([9, 8, 7], persistent=True, chains=5, seed=seed)
    network.fit(X, Y, verbose=False)
    return network


# For each model: a factory that takes a seed, the name of its training method, and that method's options.
MODELS = {
    "perceptron": (lambda seed: nn.Perceptron(seed=seed), "fit", {}),
    "delta rule": (lambda seed: nn.Perceptron(activation="sigmoid", learning_rate=0.5, seed=seed), "fit", {}),
    "oja": (lambda seed: nn.Hebbian(2, seed=seed), "fit", {}),
    "rbm": (lambda seed: nn.RBM(9, steps=2, sparsity=0.1, penalty=nn.L2(0.01), seed=seed), "fit", {}),
    "persistent": (lambda seed: nn.RBM(9, persistent=True, visible_units="gaussian", seed=seed), "fit", {}),
    "autoencoder": (
        lambda seed: nn.Autoencoder(9, tied=True, corruption=0.3, noise=0.1, seed=seed),
        "fit",
        {},
    ),
    "stack": (lambda seed: nn.Stack(nn.RBM(9), nn.Autoencoder(5), seed=seed), "fit", {"layer": 1}),
    "up-down": (create_pretrained_network, "up_down", {}),
}
parametrize_models = pytest.mark.parametrize("name", MODELS)


def train_model(name, model, x=X, y=Y, **options):
    _, method, default_options = MODELS[name]
    return getattr(model, method)(
        x, y, **{"epochs": 2, "batch_size": 16, "verbose": False, **default_options, **options}
    )


def create_trained_model(name, seed=0, **options):
    train_model(name, model := MODELS[name][0](seed), **options)
    return model


def test_every_exported_model_has_a_case():
    exported = {item for item in map(vars(nn).get, nn.__all__) if isinstance(item, type)}
    model_classes = {model_class for model_class in exported if ".classic." in model_class.__module__} - {
        nn.McCullochPitts
    }
    assert model_classes == {type(create_model(0)) for create_model, *_ in MODELS.values()}


@parametrize_models
def test_weights_depend_on_the_seed_and_not_on_thread_count(name):
    model = create_trained_model(name)
    for thread_count in (1, 3, 8):
        nn._native.set_threading(thread_count, True)
        assert_same_weights(create_trained_model(name), model)
    with pytest.raises(AssertionError):
        assert_same_weights(create_trained_model(name, seed=1), model)


@parametrize_models
def test_copies_predict_and_resume_bit_identically(name, tmp_path):
    model, uninterrupted = create_trained_model(name), create_trained_model(name, epochs=4)
    for clone in (save_and_reload(model, tmp_path), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert_array_equal(clone.predict(X), model.predict(X))
        assert clone.evaluate(X, Y) == model.evaluate(X, Y)
        train_model(name, clone)
        assert_same_weights(clone, uninterrupted)


@parametrize_models
def test_fit_supports_progress_validation_and_checkpoints(name, tmp_path, capsys):
    model = MODELS[name][0](0)
    history = train_model(
        name, model, validation=0.2, verbose=True, callbacks=[nn.Checkpoint(tmp_path / "model")]
    )
    assert {"loss", "val_loss"} <= {key.rpartition("/")[2] for key in history}
    assert all(len(values) == 2 and np.isfinite(values).all() for values in history.values())
    assert "epoch 2/2  loss" in capsys.readouterr().err
    assert_same_weights(nn.load(tmp_path / "model"), model)
    model.summary()
    assert "trainable" in capsys.readouterr().out


@parametrize_models
def test_dataset_trains_like_its_arrays(name):
    assert_same_weights(
        create_trained_model(name, x=list(zip(X, Y, strict=True)), y=None), create_trained_model(name)
    )


@pytest.mark.parametrize("name", [name for name in MODELS if name != "up-down"])
def test_sparse_input_trains_like_dense_input(name):
    assert_same_weights(
        create_trained_model(name, x=scipy.sparse.csr_array(X.reshape(70, -1))),
        create_trained_model(name),
        1e-5,
    )


@parametrize_models
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": np.where(np.arange(70)[:, None, None] == 5, np.nan, X)}, "row 5 has nan"),
        ({"x": X[:, :2]}, r"built for \(3, 4\)"),
        ({"x": X[:, 0, 0]}, "reshape"),
        ({"loss": "mse"}, "takes no loss"),
        ({"sample_weight": np.ones(70)}, "cannot weigh rows: expected sample_weight=None"),
        ({"class_weight": "balanced"}, "cannot weigh"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_invalid_input_raises_and_changes_no_state(name, options, message):
    model = create_trained_model(name)
    with pytest.raises((ValueError, TypeError), match=message):
        train_model(name, model, **options)
    train_model(name, model)
    assert_same_weights(model, create_trained_model(name, epochs=4))


@parametrize_models
def test_training_a_frozen_model_raises(name):
    model = create_trained_model(name)
    model.frozen = True
    with pytest.raises(ValueError, match="nothing to train"):
        train_model(name, model)


@pytest.mark.parametrize("name", ["rbm", "autoencoder", "stack", "oja"])
def test_nested_model_trains_by_backpropagation(name):
    inner = create_trained_model(name)
    before = inner.transform(X)
    model = nn.Sequential(inner, nn.Flatten(), nn.Dense(3), seed=0)
    losses = model.fit(X, Y, loss="cross_entropy", optimizer=nn.Adam(0.03), epochs=20, verbose=False)["loss"]
    assert losses[-1] < losses[0]
    with pytest.raises(AssertionError):
        assert_allclose(inner.transform(X), before, atol=0.01)


def test_several_inputs_are_rejected():
    with pytest.raises(ValueError, match="expected one input"):
        nn.RBM(2).predict((np.ones((2, 3)), np.ones((2, 3))))
