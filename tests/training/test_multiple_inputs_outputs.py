"""Models with multiple inputs and outputs, and custom training loops."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from fastnn import ops
from tiny import (
    CLASS_NAMES,
    assert_same_weights,
    create_fitted_model,
    create_mlp,
    create_tabular_data,
    fit_quietly,
    generate_normal,
    generate_sequences,
    save_and_reload,
)

X, Y = create_tabular_data()
TEXT, PRICE = generate_sequences(np.arange(40) % 5 + 1, 2), generate_normal(40, seed=3)


class MultiTaskModel(nn.Model):
    def __init__(self, *, named=True, seed=0):
        super().__init__(seed=seed)
        self.named, self.encoder, self.backbone = named, nn.GRU(3), nn.Dense(6)
        self.kind, self.price = nn.Dense(3), nn.Dense(1)

    def forward(self, table, text):
        hidden = ops.tanh(self.backbone(ops.concatenate([table, self.encoder(text)])))
        kind, price = self.kind(hidden), self.price(hidden)
        return {"kind": kind, "price": price} if self.named else (kind, price)


INPUTS, TARGETS = {"text": TEXT, "table": X}, {"price": PRICE, "kind": Y}
LOSSES = {"kind": "cross_entropy", "price": "mse"}


def test_update_uses_weighted_sum_of_losses():
    model, reference_model = MultiTaskModel(), MultiTaskModel()
    reference_model.predict(INPUTS)
    weights, parameters = np.arange(40) % 3, reference_model.trainable_parameters()

    def compute_loss(_):
        outputs = reference_model(X, TEXT)
        output_losses = (
            ops.cross_entropy(outputs["kind"], Y, np.where(Y == 1, 4, 1)),
            ops.mse(outputs["price"], PRICE, weights),
        )
        return output_losses[0] + 0.3 * output_losses[1], output_losses

    (total, output_losses), gradients = nn.value_and_grad(compute_loss)(parameters)
    nn.SGD(0.5).step(parameters, gradients)
    options = {
        "loss_weights": {"price": 0.3},
        "sample_weight": {"price": weights},
        "class_weight": {"kind": {1: 4}},
    }
    logs = model.train_on_batch(INPUTS, TARGETS, loss=LOSSES, optimizer=nn.SGD(0.5), **options)
    assert_allclose(
        [logs[name] for name in ("loss", "kind_loss", "price_loss")], [total, *output_losses], rtol=1e-6
    )
    assert_same_weights(model, reference_model, 1e-6)


def test_tuples_and_dicts_train_identically_and_resume_from_file(tmp_path):
    options = {"validation": 0.2, "batch_size": 8}
    dict_model, tuple_model = MultiTaskModel(), MultiTaskModel(named=False)
    metrics = {"kind": ["accuracy", nn.F1(average="weighted")], "price": ["r2"]}
    logs = fit_quietly(
        dict_model,
        INPUTS,
        TARGETS | {"kind": CLASS_NAMES[Y]},
        loss=LOSSES,
        loss_weights={"price": 2},
        metrics=metrics,
        **options,
    )
    assert list(logs)[:6] == [
        "loss",
        "kind_loss",
        "kind_accuracy",
        "kind_weighted_f1",
        "price_loss",
        "price_r2",
    ]
    tuple_logs = fit_quietly(
        tuple_model,
        (X, TEXT),
        (Y, PRICE),
        loss=("cross_entropy", "mse"),
        loss_weights=(1, 2),
        metrics=tuple(metrics.values()),
        **options,
    )
    assert list(tuple_logs.values()) == list(logs.values())
    assert "val_output_1_r2" in tuple_logs

    loaded = save_and_reload(dict_model, tmp_path, MultiTaskModel)
    assert fit_quietly(loaded, INPUTS, TARGETS, **options) == fit_quietly(
        dict_model, INPUTS, TARGETS, **options
    )
    assert_array_equal(loaded.classes["kind"], CLASS_NAMES)
    outputs, probabilities, classes = (
        call(INPUTS) for call in (loaded.predict, loaded.predict_proba, loaded.predict_classes)
    )
    assert_allclose(probabilities["kind"], ops.softmax(outputs["kind"]))
    assert_array_equal(classes["kind"], CLASS_NAMES[outputs["kind"].argmax(axis=1)])
    assert_array_equal(classes["price"], outputs["price"])


def test_function_loss_does_not_prevent_saving_other_losses(tmp_path):
    model = create_fitted_model(
        INPUTS,
        TARGETS | {"kind": CLASS_NAMES[Y]},
        MultiTaskModel(),
        loss=LOSSES | {"price": lambda y, t: abs(y - t)},
    )
    np.testing.assert_equal(
        save_and_reload(model, tmp_path, MultiTaskModel).predict_classes(INPUTS),
        model.predict_classes(INPUTS),
    )


def test_output_without_loss_is_not_trained():
    model = MultiTaskModel(named=False)
    model.predict((X, TEXT))
    before = model.price.state_dict()
    fit_quietly(model, (X, TEXT), (Y, None), loss=("cross_entropy", None))
    assert_same_weights(model.price, before)


def test_inputs_can_be_one_argument_and_build_receives_their_shapes(tmp_path, capsys):
    class ConcatenatingModel(nn.Model):
        def build(self, input_shape):
            self.weight = nn.Parameter((sum(shape[0] for shape in input_shape.values()), 3), 0.1)

        def forward(self, x):
            return nn.Concatenate()(x) @ self.weight

    frame = pd.DataFrame(X[:, 1:], columns=list("abc"))
    model = save_and_reload(
        create_fitted_model({"rest": frame, "first": X[:, :1]}, Y, ConcatenatingModel()),
        tmp_path,
        ConcatenatingModel,
    )
    assert_allclose(
        model.predict({"first": X[:, :1], "rest": frame[list("cab")]}), X @ model.weight.numpy(), atol=1e-6
    )
    model.summary()
    assert "{'first': (1,), 'rest': (3,)}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"x": {"table": X, "words": TEXT}},
            r"forward takes \['table', 'text'\], but got the inputs \['table', 'words'\]",
        ),
        ({"x": X}, "x is one input. Pass several as a tuple"),
        ({"x": (X, TEXT[1:])}, r"x\[1\] has 39 rows, but x\[0\] has 40"),
        ({"x": (X * np.nan, TEXT)}, r"in x\[0\] must be finite"),
        ({"y": Y}, r"need the targets y\['kind'\], y\['price'\], got y$"),
        ({"y": {"kind": Y}, "loss": "mse"}, "need the targets"),
        ({"y": TARGETS | {"kind": Y + 0.5}}, r"labels in y\['kind'\] must be"),
        ({"y": TARGETS | {"price": X}}, r"for y\['price'\]: .*targets must have"),
        ({"loss": LOSSES | {"size": "mse"}}, r"loss\['size'\] is for no output"),
        ({"loss_weights": {"prize": 1}}, r"loss_weights\['prize'\] is for no output"),
        ({"metrics": {"kinds": ["accuracy"]}}, r"metrics\['kinds'\] is for no output"),
        ({"metrics": ["accuracy"]}, "'accuracy' needs classes"),
        ({"sample_weight": {"size": np.ones(40)}}, "has no matching targets"),
        ({"class_weight": {1: 2.0}}, "class_weight has an entry for each output"),
        ({"class_weight": {"price": "balanced"}}, "class_weight needs a cross-entropy"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_arguments_that_mismatch_graph_are_reported(overrides, message):
    with pytest.raises(ValueError, match=message):
        fit_quietly(MultiTaskModel(), **{"x": INPUTS, "y": TARGETS, "loss": LOSSES} | overrides)


def test_single_input_layer_error_suggests_concatenate():
    with pytest.raises(ValueError, match=r"layer 0 \(Dense\): expected one input.*Concatenate"):
        create_mlp().predict((X, X))
    assert_array_equal(
        nn.Sequential(nn.Concatenate(), create_mlp()).predict((X[:, :1], X[:, 1:])), create_mlp().predict(X)
    )


class TiedAutoencoder(nn.Model):
    def __init__(self):
        super().__init__(seed=0)
        self.encode = nn.Dense(2, bias=False)

    def forward(self, x):
        return self.encode(x) @ self.encode.weight.T


def test_tied_weight_accumulates_both_gradients_and_is_saved_once(tmp_path):
    model = TiedAutoencoder()
    error, weight = (model.predict(X) - X) * 2 / X.size, model.encode.weight.numpy()
    model = create_fitted_model(
        X,
        X,
        save_and_reload(model, tmp_path, TiedAutoencoder),
        loss="mse",
        optimizer=nn.SGD(0.1),
        batch_size=40,
    )
    assert_same_weights(model, {"encode.weight": weight - 0.1 * (X.T @ error + error.T @ X) @ weight}, 1e-5)


def test_predict_returns_output_of_any_layer():
    model = nn.Sequential(nn.Dense(5), nn.ReLU(), create_mlp())
    outputs = model.predict(X, layer={"before": 0, "after": model[1], "inner": "2.1", "last": -1})
    assert_array_equal(outputs["before"], model[0](X))
    assert_array_equal(outputs["after"], outputs["before"].clip(min=0))
    assert_allclose(outputs["inner"], np.tanh(model[2][0](outputs["after"])), atol=1e-6)
    assert_array_equal(outputs["last"], model.predict(X))
    for layer, message in (("7", "no layer '7'"), (nn.ReLU(), "does not call")):
        with pytest.raises(ValueError, match=message):
            model.predict(X, layer=layer)


def test_frozen_layers_skip_gradient_kernels():
    model = nn.Sequential(nn.Dense(5), nn.Dense(5), nn.Dense(5), nn.Dense(3))
    model[0].frozen = model[2].frozen = True
    kernels = [(entry.layer[:1], entry.kernel) for entry in model.profile(X, Y, loss="cross_entropy")]
    assert [layer for layer, kernel in kernels if "weight_gradient" in kernel] == ["3", "1"]
    assert [layer for layer, kernel in kernels if kernel.startswith("dense (transposed)")] == ["3", "2"]


def create_batch_norm_model():
    return nn.Sequential(
        nn.Dense(6, bias=False, penalty=nn.L2(0.01)), nn.BatchNorm(), nn.ReLU(), nn.Dense(3), seed=0
    )


def test_custom_loop_and_train_on_batch_match_fit():
    def create_optimizer():
        return nn.AdamW(nn.CosineDecay(0.05, steps=5), clip_norm=0.5)

    custom_loop_model, online_model, loop_optimizer = (
        create_batch_norm_model(),
        create_batch_norm_model(),
        create_optimizer(),
    )
    custom_loop_model.summary((4,))
    compute_gradients = nn.value_and_grad(
        lambda _, x, y: ops.cross_entropy(custom_loop_model(x), y) + custom_loop_model.penalties(),
        training=True,
    )
    for x, y in zip(np.split(X, 5), np.split(Y, 5), strict=True):
        loss, gradients = compute_gradients(custom_loop_model.trainable_parameters(), x, y)
        loop_optimizer.step(custom_loop_model.trainable_parameters(), gradients)
        logs = online_model.train_on_batch(
            x, y, loss="cross_entropy", optimizer=online_model.optimizer or create_optimizer()
        )
        assert logs["loss"] == pytest.approx(loss, rel=1e-5)
    model = create_fitted_model(
        X, Y, create_batch_norm_model(), optimizer=create_optimizer(), batch_size=8, shuffle=False
    )
    assert_same_weights(model, custom_loop_model, 1e-5)
    assert_same_weights(model, online_model)


def test_non_finite_gradient_or_divergent_batch_leaves_weights_unchanged():
    model = create_fitted_model(X, X[:, :3], loss="mse")
    before, parameters = model.state_dict(), model.parameters()
    with pytest.raises(ValueError, match=r"gradients\['3.bias'\] must be finite"):
        nn.SGD(1).step(parameters, before | {"3.bias": np.full(3, np.inf)})
    with pytest.raises(nn.DivergenceError):
        model.train_on_batch(X, X[:, :3] * 1e30)
    assert_same_weights(model, before)
    with pytest.raises(ValueError, match="only after its first use"):
        nn.value_and_grad(lambda _: 0.0)(create_mlp().parameters())


def test_train_on_batch_requires_classes_to_be_set():
    model = create_mlp()
    with pytest.raises(ValueError, match=r"set model\.classes first"):
        model.train_on_batch(X[:1], ["bee"], loss="cross_entropy")
    with pytest.raises(ValueError, match="distinct and sorted"):
        model.classes = CLASS_NAMES[::-1]
    model.classes = CLASS_NAMES
    assert model.train_on_batch(X[:1], ["bee"], loss="cross_entropy") == create_mlp().train_on_batch(
        X[:1], [1], loss="cross_entropy"
    )
    model.layers[3], model.classes = nn.Dense(2), None
    assert_array_equal(create_fitted_model(X, np.where(Y, "p", "q"), model).classes, ["p", "q"])


class VariationalAutoencoder(nn.Model):
    def __init__(self):
        super().__init__(seed=0)
        self.encode, self.decode = nn.Dense(2), nn.Dense(4)

    def forward(self, x, training=False):
        latent = self.encode(x)
        self.add_loss(ops.mse(self.decode(latent + training * ops.random_normal(latent.shape)), x))
        return latent


def test_add_loss_can_be_only_loss_and_forward_receives_training_flag():
    model = VariationalAutoencoder()
    logs = model.fit(np.tile(X, (500, 1)), optimizer=nn.SGD(0), validation=(X,), verbose=False)
    assert logs["val_loss"][0] == pytest.approx(((model.decode(model.predict(X)) - X) ** 2).mean())
    noise_loss = (model.decode.weight.numpy() ** 2).sum() / 4
    assert logs["loss"][0] - logs["val_loss"][0] == pytest.approx(noise_loss, rel=0.1)
    for other, y in ((model, X), (create_mlp(), None)):
        with pytest.raises(ValueError, match="no loss yet"):
            other.fit(X, y)


def test_frozen_layers_are_unchanged_in_custom_loop():
    model = create_fitted_model(X, Y)
    parameters, before = model.parameters(), model[0].state_dict()
    model[0].frozen = True
    _, gradients = nn.value_and_grad(lambda _: ops.cross_entropy(model(X), Y))(parameters)
    nn.AdamW().step(parameters, gradients)
    assert [name for name, gradient in gradients.items() if gradient is None] == ["0.weight", "0.bias"]
    assert_same_weights(model[0], before)
    with pytest.raises(ValueError, match="does not depend on"):
        nn.value_and_grad(lambda _: ops.cross_entropy(model(X), Y))(model.state_dict())


def test_loss_ops_use_logits_of_final_activation():
    activation_model, logit_model = create_mlp(nn.Sigmoid(), outputs=1), create_mlp(outputs=1)
    losses = [
        nn.value_and_grad(lambda x, m=m: ops.binary_cross_entropy(m(x), Y % 2))(X)
        for m in (activation_model, logit_model)
    ]
    np.testing.assert_equal(*losses)


class ParameterizedLoss(nn.Loss):
    def __init__(self):
        self.scale = nn.Parameter((), 1.0)

    def forward(self, outputs, targets):
        return self.scale * (outputs - targets) ** 2


class NumpyLayer(nn.Layer):
    def build(self, input_shape):
        self.weight = nn.Parameter(input_shape, 1.0)

    def forward(self, x):
        return x * np.exp(self.weight)


@pytest.mark.parametrize(
    ("first_layer", "loss", "message"),
    [
        (nn.ReLU(), lambda y, t: (y[:, 0] - t) ** 2, "pair each row with every other"),
        (nn.ReLU(), ParameterizedLoss(), "neither trained nor saved"),
        (NumpyLayer(), "mse", r"Compute with fastnn\.ops"),
        (nn.Concatenate(), "mse", "expected a tuple or dict"),
    ],
)
def test_silently_incorrect_configurations_are_rejected(first_layer, loss, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit_quietly(nn.Sequential(first_layer, nn.Dense(1)), X, X[:, 0], loss=loss)


def test_columns_are_matched_by_name_in_dict_and_tuple_inputs():
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = create_fitted_model({"table": frame, "text": TEXT}, TARGETS, MultiTaskModel(), loss=LOSSES)
    np.testing.assert_equal(model.predict((frame[list("dcba")], TEXT)), model.predict(INPUTS))
