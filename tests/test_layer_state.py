"""For any state in a layer, either the loaded model predicts identically or `save` raises."""

import copy
import logging
import pickle
import random
import threading
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import fastnn as nn
from tiny import CLASS_NAMES, create_fitted_model, create_tabular_data

X, Y = create_tabular_data()


class Stateful(nn.Layer):
    """Has random state from its constructor and `build`, and a private attribute that changes later."""

    def __init__(self):
        self.matrix = np.random.default_rng().normal(size=(4, 4))
        self.rescale = nn.Rescale(random.random())
        self._shifts = {"input": np.float32(random.random())}
        self._temperature = 1.0
        self.width = None

    def build(self, input_shape):
        if self.width is None:
            self.width = input_shape[-1]
            self.gain = nn.Parameter((self.width,), 1.0)
        self._mask = np.random.default_rng().random(self.width)

    def forward(self, x):
        return (
            self.rescale(x @ self.matrix + self._shifts["input"].item())
            * self.gain
            * self._mask
            / self._temperature
        )


def test_plain_attributes_survive_repeated_saves(tmp_path):
    model = nn.Sequential(Stateful(), seed=0)
    model.predict(X)
    model[0]._temperature = 4.0
    model[0].matrix[0, 0] = 9
    expected = model.predict(X)
    for _ in range(2):
        model.save(tmp_path / "model")
        model = pickle.loads(pickle.dumps(nn.load(tmp_path / "model", custom=[Stateful])))
        assert_array_equal(model.predict(X), expected)


class Opaque(nn.Layer):
    def __init__(self, scenario):
        scale = random.random() if scenario == "closure" else 1.0
        self.function = lambda x: x * scale
        self.settings = SimpleNamespace(offset=0.0)
        self._unused = np.random.default_rng(), threading.Lock(), logging.getLogger("test")

    def forward(self, x):
        self._last_input = x
        return self.function(x) + self.settings.offset


@pytest.mark.parametrize(("scenario", "name"), [("closure", "'function'"), ("mutated", "'settings'")])
def test_save_error_names_the_unsupported_attribute(scenario, name, tmp_path):
    model = nn.Sequential(Opaque(scenario))
    model[0].settings.offset = float(scenario == "mutated")
    model.predict(X)
    with pytest.raises(ValueError, match=f"cannot save .*{name} of Opaque"):
        model.save(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_objects_that_do_not_affect_the_graph_do_not_prevent_saving(tmp_path):
    model = nn.Sequential(Opaque("constant"))
    expected = model.predict(X)
    model.save(tmp_path / "model")
    assert_array_equal(nn.load(tmp_path / "model", custom=[Opaque]).predict(X), expected)


def test_save_preserves_the_global_random_state(tmp_path):
    model = nn.Sequential(Stateful())
    random_state = random.getstate()
    model.save(tmp_path / "model")
    assert random.getstate() == random_state


def test_parameter_added_after_construction_prevents_saving(tmp_path):
    model = nn.Sequential(Stateful())
    model[0]._extra = nn.Parameter((2,))
    with pytest.raises(ValueError, match=r"loading it would fail.*_extra"):
        model.save(tmp_path / "model")


def copy_by_safetensors(state):
    return safetensors.numpy.load(safetensors.numpy.save(state))


def test_state_dict_includes_arrays_and_changed_attributes():
    class Projection(nn.Layer):
        def __init__(self):
            self._matrix, self._scale = np.random.default_rng().normal(size=(4, 2)), 1.0

        def forward(self, x):
            return x @ self._matrix * self._scale

    source, target = (nn.Sequential(Projection(), nn.Dense(2)) for _ in range(2))
    source[0]._scale = 3.0
    expected = source.predict(X)
    target.predict(X)
    target.load_state_dict(copy_by_safetensors(source.state_dict()))
    assert_array_equal(target.predict(X), expected)


def test_state_dict_includes_the_fitted_table_encoder():
    frames = [
        pd.DataFrame({"town": towns[Y], "size": X[:, 0] + offset})
        for towns, offset in ((CLASS_NAMES, 0), (CLASS_NAMES[::-1] + "s", 9))
    ]
    source, target = (
        create_fitted_model(frame, Y, nn.Sequential(nn.TableEncoder(), nn.Dense(3))) for frame in frames
    )
    target.predict(frames[1])
    target.load_state_dict(copy_by_safetensors(source.state_dict()))
    assert_array_equal(target.predict(frames[0]), source.predict(frames[0]))


def test_state_dict_includes_classes_and_column_order():
    frame = pd.DataFrame(X, columns=list("abcd"))
    source, target = (
        create_fitted_model(frame, CLASS_NAMES[Y]),
        create_fitted_model(frame[list("dcba")], Y + 1),
    )
    target.load_state_dict(pickle.loads(pickle.dumps(source.state_dict())))
    assert_array_equal(target.predict_classes(frame), source.predict_classes(frame))
    assert source.state_dict().keys() == source.parameters().keys()


def test_state_dict_of_another_vocabulary_is_rejected_atomically():
    source, target = (
        nn.Sequential(nn.Vocabulary(tokens), nn.Embedding(3, 2)) for tokens in (["a", "b"], ["b", "a"])
    )
    source.predict("a")
    expected = target.predict("a")
    with pytest.raises(ValueError, match="another vocabulary"):
        target.load_state_dict(source.state_dict())
    assert_array_equal(target.predict("a"), expected)


class Shuffled(nn.Layer):
    __slots__ = ("gain",)

    def __init__(self, offset):
        self.order, self.shift, self.gain = random.sample(range(4), 4), offset + random.random(), 1.0

    def forward(self, x):
        return x @ np.eye(4)[self.order] * self.gain + self.shift


def test_state_dict_transfers_random_constants_between_equal_constructor_calls():
    source, target, other = (nn.Sequential(Shuffled(offset), nn.Dense(2)) for offset in (0, 0, 5))
    expected, _, _ = (model.predict(X) for model in (source, target, other))
    for model in (target, other):
        model.load_state_dict(source.state_dict())
    assert_array_equal(target.predict(X), expected)
    assert other[0].shift >= 5


def test_slots_are_saved_and_copied(tmp_path):
    model = nn.Sequential(Shuffled(0))
    model[0].gain = 3.0
    model.save(tmp_path / "model")
    for other in (
        nn.load(tmp_path / "model", custom=[Shuffled]),
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model),
    ):
        assert_array_equal(other.predict(X), model.predict(X))
