"""LoRA adapters: what they compute, what they freeze, and how they merge and persist."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import fastnn as nn
from fastnn import ops

X = np.random.default_rng(0).normal(size=(24, 6)).astype(np.float32)
Y = np.random.default_rng(1).normal(size=(24, 3)).astype(np.float32)


class CustomModel(nn.Model):
    def __init__(self):
        super().__init__(seed=0)
        self.blocks = [nn.Sequential(nn.Dense(6), nn.Tanh()) for _ in range(2)]
        self.output = nn.Dense(3, bias=False)
        self.gain = nn.Parameter((3,), 1.5)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return self.output(x) * self.gain


def create_sequential():
    return nn.Sequential(nn.Dense(8), nn.BatchNorm(), nn.ReLU(), nn.LayerNorm(), nn.Dense(3), seed=0)


def build_model(create_model=create_sequential):
    model = create_model()
    model.predict(X)
    return model


def train_model(model, **options):
    return model.fit(X, Y, loss="mse", batch_size=8, epochs=3, verbose=False, **options)["loss"]


def reload_file(model, directory):
    model.save(directory / "model")
    return nn.load(directory / "model", custom=[CustomModel])


RELOADERS = [
    reload_file,
    lambda model, _: pickle.loads(pickle.dumps(model)),
    lambda model, _: copy.deepcopy(model),
]


def test_adapter_adds_scaled_low_rank_product():
    model = build_model(lambda: nn.Sequential(nn.Dense(3)))
    base_outputs = model.predict(X)
    model.add_lora(rank=2, alpha=5)
    assert_array_equal(model.predict(X), base_outputs)
    adapter = model[0].adapter
    adapter.up.assign(Y[:2])
    assert_allclose(model.predict(X), base_outputs + 2.5 * X @ adapter.down.numpy() @ Y[:2], atol=1e-5)


@pytest.mark.parametrize("create_model", [create_sequential, CustomModel])
def test_training_changes_only_adapters_and_merging_preserves_outputs(create_model):
    model = build_model(create_model)
    base_state, trainable_names = model.state_dict(), list(model.trainable_parameters())
    model.add_lora(rank=2, dropout=0.1)
    losses = train_model(model, optimizer=nn.AdamW(0.02))
    assert losses[-1] < losses[0]
    assert_equal({name: model.state_dict()[name] for name in base_state}, dict(base_state))
    outputs = model.predict(X)
    model.merge_lora()
    assert_allclose(model.predict(X), outputs, atol=1e-5)
    assert model.state_dict().keys() == base_state.keys()
    assert list(model.trainable_parameters()) == trainable_names
    plain_model = build_model(create_model)
    plain_model.load_state_dict(model.state_dict())
    assert_array_equal(plain_model.predict(X), model.predict(X))
    assert train_model(model)[-1] < losses[0]


def test_frozen_weights_have_no_optimizer_slots_or_snapshot():
    model = build_model(CustomModel)
    train_model(model)
    model.add_lora(rank=2)
    assert model.optimizer is None
    model.train_on_batch(X, Y)
    adapter_parameters = {p for name, p in model.parameters().items() if ".adapter." in name}
    assert len(adapter_parameters) == 6
    assert set(model._training.optimizer_state.slots) == adapter_parameters
    assert set(model._weight_snapshot._copies) & set(model.parameters().values()) == adapter_parameters


def test_adapter_gradients_match_finite_differences():
    model = build_model(CustomModel)
    model.add_lora(rank=2)
    train_model(model, optimizer=nn.Adam(0.05))
    parameter = model.blocks[0][0].adapter.down
    _, gradient = nn.value_and_grad(lambda _: ops.mse(model(X), Y))(parameter)
    values, direction, losses = parameter.numpy(), X[:6, :2], []
    for step in (1e-3, -1e-3):
        parameter.assign(values + step * direction)
        losses.append(model.evaluate(X, Y)["loss"])
    assert_allclose((gradient * direction).sum(), (losses[0] - losses[1]) / 2e-3, rtol=1e-2)


@pytest.mark.parametrize("reload_model", RELOADERS)
@pytest.mark.parametrize("create_model", [create_sequential, CustomModel])
def test_adapted_and_merged_models_persist(create_model, reload_model, tmp_path):
    model = build_model(create_model)
    model.add_lora(rank=2)
    train_model(model)
    for _ in ("adapted", "merged"):
        loaded = reload_model(model, tmp_path)
        assert loaded.trainable_parameters().keys() == model.trainable_parameters().keys()
        assert train_model(loaded) == train_model(model)
        if any("adapter" in name for name in model.parameters()):
            loaded.merge_lora()
            model.merge_lora()
        assert loaded.trainable_parameters().keys() == model.trainable_parameters().keys()
        assert_array_equal(loaded.predict(X), model.predict(X))


def test_merging_keeps_earlier_freezing():
    model = build_model()
    model[1].frozen, model[3].bias.trainable = True, False
    expected_names = list(model.trainable_parameters())
    model.add_lora()
    model.merge_lora()
    assert list(model.trainable_parameters()) == expected_names


@pytest.mark.parametrize(
    ("select_layers", "expected_names"),
    [
        (lambda _: "output", ["output"]),
        (lambda _: "blocks.*", ["blocks.0.0", "blocks.1.0"]),
        (lambda model: model.blocks[1], ["blocks.1.0"]),
        (lambda model: [model.output, "blocks.0"], ["blocks.0.0", "output"]),
    ],
)
def test_layers_argument_selects_by_name_or_object(select_layers, expected_names):
    model = build_model(CustomModel)
    model.add_lora(layers=select_layers(model))
    expected = [f"{name}.adapter.{matrix}" for name in expected_names for matrix in ("down", "up")]
    assert list(model.trainable_parameters()) == expected


def test_classifier_head_is_trained_in_full_by_default():
    model = build_model(lambda: nn.Classifier(nn.Dense(4), nn.Dense(3)))
    model.add_lora()
    assert list(model.trainable_parameters()) == ["0.adapter.down", "0.adapter.up", "1.weight", "1.bias"]
    model.merge_lora()
    model.add_lora(trainable=[])
    assert all(".adapter." in name for name in model.trainable_parameters())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rank": 0}, ValueError, "rank must be at least 1, got 0"),
        ({"alpha": 0}, ValueError, "alpha must be in"),
        ({"dropout": 1}, ValueError, "dropout must be in"),
        ({"layers": ["0", "query"]}, ValueError, "layers has 'query', which matches no layer"),
        ({"layers": "3"}, ValueError, "layers='3' selects no Dense"),
        ({"layers": 0}, TypeError, "layers must hold layers or layer names, got 0"),
        ({"trainable": nn.Dense(1)}, ValueError, r"trainable has Dense\(1\), which matches no layer"),
    ],
)
def test_invalid_argument_changes_nothing(options, error, message):
    model = build_model()
    expected_names = list(model.trainable_parameters())
    with pytest.raises(error, match=message):
        model.add_lora(**options)
    assert list(model.trainable_parameters()) == expected_names


def test_invalid_model_state_raises():
    with pytest.raises(ValueError, match="'0' has no weights to adapt yet"):
        create_sequential().add_lora()
    model = build_model(CustomModel)
    with pytest.raises(ValueError, match="no LoRA adapters to merge"):
        model.merge_lora()
    model.blocks[1].frozen = True
    with pytest.raises(ValueError, match=r"'blocks\.1\.0' or a layer that contains it has frozen=True"):
        model.add_lora()
    model.blocks[1].frozen, model.blocks[1][0].weight = False, model.blocks[0][0].weight
    with pytest.raises(ValueError, match=r"'blocks\.0\.0' shares its weight"):
        model.add_lora()
    model.add_lora(layers="output")
    with pytest.raises(ValueError, match="already has LoRA adapters on 1 layers"):
        model.add_lora()
