"""The arguments and results of a function under `jit`, and its errors."""

import copy
import operator
import pickle
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastnn as nn
from compiled_steps import Learner, X, Y, assert_same_weights, create_mlp, keep_eager
from fastnn import ops


class Pair(NamedTuple):
    left: object
    right: object


@dataclass(frozen=True)
class Settings:
    power: int


@nn.jit
def double_values(x):
    """Return twice `x`."""
    return 2 * x


def test_trees_of_arrays_and_numbers_keep_their_structure():
    @nn.jit
    def combine(pair, options, *others, offset=0.0):
        total = pair.left * options["scale"] + pair.right[0] + others[0] + offset
        return {"pair": Pair(total, [pair.right[1], None]), "label": options["label"], "size": len(total)}

    for scale in (2, 3.5, np.float32(4), np.array(5)):
        result = combine(
            Pair(np.arange(2), [np.ones(2), 7]), {"scale": scale, "label": "a"}, [1, 2], offset=1
        )
        assert_array_equal(result["pair"].left, np.float32([3, scale + 4]), strict=True)
        assert result["pair"].right == [7, None]
        assert (result["label"], result["size"]) == ("a", 2)
    assert combine.compile_count == 1


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f8", "i1", "u8", "?", "O"])
def test_every_numeric_dtype_and_layout_shares_one_program(dtype):
    function, x = nn.jit(lambda x: x + 1), np.eye(4, 6).astype(dtype)
    for array in (np.ones((4, 3), np.float32), x[:, ::2], np.asfortranarray(x[:, :3])):
        assert_array_equal(function(array), array.astype(np.float32) + 1, strict=True)
    assert function.compile_count == 1


def test_dataclass_of_arrays_is_traced_and_returned():
    @dataclass(frozen=True, slots=True)
    class Batch:
        x: object
        scale: float

    function = nn.jit(lambda batch: Batch(batch.x * batch.scale, 1.0))
    for scale in (2.0, 3.0):
        result = function(Batch(X + scale, scale))
        assert_array_equal(result.x, (X + scale) * scale)
        assert result.scale == 1
    assert function.compile_count == 1


def test_results_are_new_arrays():
    function = nn.jit(lambda x: (x, x))
    first, second = function(X), function(X + 1)
    assert not np.shares_memory(*first)
    assert_array_equal([*first, *second], [X, X, X + 1, X + 1])


def test_static_arguments_select_a_program_by_value():
    @nn.jit(static_argnames="count")
    def repeat(x, count, *, negates=False, settings=None):
        for _ in range(count):
            x = x * 2
        return (-x if negates else x) ** (settings.power if settings else 1)

    for _ in range(2):
        assert [repeat(1.0, 1), repeat(1.0, 3), repeat(1.0, count=2), repeat(1.0, 1, negates=True)] == [
            2,
            8,
            4,
            -2,
        ]
        assert [repeat(1.0, 1, settings=Settings(power)) for power in (2, 3)] == [4, 8]
    assert repeat.compile_count == 6


def test_models_optimizers_and_parameters_may_be_arguments():
    @nn.jit
    def take_step(models, parameters, optimizer, x, y):
        optimizer.step(
            parameters, nn.value_and_grad(lambda _: ops.cross_entropy(models[0](x), y))(parameters)[1]
        )

    learners, expected = [Learner(keep_eager) for _ in range(2)], Learner(keep_eager)
    for step_index in range(4):
        for learner in (*learners, expected):
            learner.model[0].frozen = step_index > 1
        expected.train(1)
        for learner in learners:
            take_step([learner.model], learner.model.parameters(), learner.optimizer, X, Y)
            assert_same_weights(learner.model, expected.model)
    assert take_step.compile_count == 4


def test_decorated_function_keeps_its_name_and_can_be_pickled():
    assert (double_values.__name__, double_values.__doc__) == ("double_values", "Return twice `x`.")
    assert pickle.loads(pickle.dumps(double_values)) is double_values
    model = create_mlp()
    assert_array_equal(pickle.loads(pickle.dumps(nn.jit(model)))(X), model(X))


@pytest.mark.parametrize("warm_up_count", [0, 3])
@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (X, Y + 1, ValueError, "labels in y must be integers from 0 to 2"),
        (X, Y + 0.5, ValueError, "labels in y must be integers"),
        (np.where(X > 1, np.nan, X), Y, ValueError, "values in x must be finite"),
        (X.astype(str), Y, TypeError, "x must hold real numbers"),
        (X[:0], Y[:0], ValueError, "x has no rows"),
        (X[:, :4], Y, ValueError, r"\(12, 4\)"),
    ],
)
def test_invalid_argument_changes_neither_weights_nor_optimizer(warm_up_count, x, y, error, message):
    compiled, eager = (Learner(transform, nn.Dropout(0.5)) for transform in (nn.jit, keep_eager))
    compiled.train(warm_up_count)
    with pytest.raises(error, match=message):
        compiled.step(x, y)
    compiled.train(2)
    eager.train(warm_up_count + 2)
    assert_same_weights(compiled.model, eager.model)


def test_function_that_updates_nothing_accepts_infinite_arguments():
    assert double_values(-np.inf) == -np.inf


def test_divergence_is_reported():
    learner = Learner(nn.jit, optimizer=nn.SGD(1e30))
    with pytest.raises(nn.DivergenceError, match="take_step has diverged"):
        learner.train(5)


@pytest.mark.parametrize(
    "function",
    [float, np.asarray, range, lambda x: 1 if x > 0 else 0, lambda x: f"{x:.2f}", lambda x: x.item()],
)
def test_reading_a_traced_value_explains_the_alternatives(function):
    with pytest.raises((TypeError, AttributeError), match=r"ops\.where in place of if.*static_argnames"):
        nn.jit(lambda x: function(2 * x))(1.0)


def test_python_side_effects_are_rejected_by_name():
    losses, step_count, batches, learner = [], 0, [1.0, 2.0, 3.0], Learner(keep_eager)

    def count_step(x):
        nonlocal step_count
        step_count += 1

    def store_loss(x):
        learner.last_loss = learner.take_step(X, Y)

    for function, name in [
        (lambda x: losses.append(x * 2) or x, "losses"),
        (lambda x: x * batches.pop(), "batches"),
        (count_step, "step_count"),
        (store_loss, "last_loss"),
    ]:
        with pytest.raises(RuntimeError, match=f"changes '{name}', but its Python code runs only while"):
            nn.jit(function)(1.0)
    assert_same_weights(learner.model, create_mlp())


def test_misuse_in_a_step_is_rejected():
    model, weight, optimizer = create_mlp(), nn.Parameter((2,)), nn.SGD(0.1)
    for function, error, message in [
        (lambda: setattr(optimizer, "learning_rate", 0.5), RuntimeError, "cannot set learning_rate=0.5"),
        (lambda: nn.Adam().step(weight, weight * 1), RuntimeError, "creates a new Adam at every call"),
        (lambda: nn.Dense(2)(X), RuntimeError, "creates a new Dense at every call"),
        (lambda: weight * np.random.default_rng().normal(), RuntimeError, "same random numbers"),
        (
            lambda: optimizer.step(weight, ops.sum(weight)),
            ValueError,
            r"gradients must have the shape \(2,\)",
        ),
        (lambda: weight.assign(ops.sum(weight)), ValueError, r"values must have the shape \(2,\), got \(\)"),
        (lambda: model.predict(X), TypeError, "cannot predict"),
        (lambda: model.fit(X, Y, loss="cross_entropy"), TypeError, "cannot fit"),
        (
            lambda: SimpleNamespace(loss=weight * 2),
            TypeError,
            "result is a SimpleNamespace that holds traced values",
        ),
        (
            lambda: nn.value_and_grad(lambda w: optimizer.step(weight, w))(weight),
            RuntimeError,
            "after value_and",
        ),
    ]:
        with pytest.raises(error, match=message):
            nn.jit(function)()
    with pytest.raises(RuntimeError, match="changes its argument logs, a dict"):
        nn.jit(lambda logs: logs.update(loss=weight * 2))({})
    assert not weight.numpy().any()


def test_invalid_options_are_rejected():
    with pytest.raises(TypeError, match="function must be callable, got 3"):
        nn.jit(3)
    with pytest.raises(TypeError, match="static_argnames must be names of parameters, got 0"):
        nn.jit(static_argnames=0)
    with pytest.raises(ValueError, match=r"static_argnames has 'y', but .* takes \['x'\]"):
        nn.jit(lambda x: x, static_argnames=["y"])
    with pytest.raises(
        TypeError, match=r"x must be a Python value or a layer, got an array of shape \(12, 5\)"
    ):
        nn.jit(lambda x: x, static_argnames=["x"])(X)


@pytest.mark.parametrize("contains", [lambda key: key in {1, 2}, {1: True}.get])
def test_traced_number_is_rejected_as_a_key(contains):
    def scale_rows(x, key):
        return x * 2 if contains(key) else x

    with pytest.raises(TypeError, match=r"(?s)key of a set or dict.*static_argnames"):
        nn.jit(scale_rows)(np.ones(2), 1)
    assert_array_equal(nn.jit(scale_rows, static_argnames="key")(np.ones(2), 1), [2, 2])


@pytest.mark.parametrize("apply_operator", [operator.iadd, operator.isub, operator.imul, operator.itruediv])
def test_augmented_assignment_to_a_parameter_is_rejected_in_a_step(apply_operator):
    weight = nn.Parameter((), 3.0)
    with pytest.raises(TypeError, match=r"would not update Parameter.*assign"):
        nn.jit(lambda x: apply_operator(weight, x))(2.0)
    value, _ = nn.jit(nn.value_and_grad(lambda x: apply_operator(weight, x)))(2.0)
    assert value == apply_operator(3.0, 2.0)


def draw_samples(x):
    return ops.random_uniform((8,)), nn.grad(lambda x: ops.sum(ops.dropout(x, 0.5)), training=True, seed=1)(x)


@pytest.mark.parametrize("copy_object", [copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))])
def test_copy_continues_the_random_sequences(copy_object):
    function, x = nn.jit(draw_samples, seed=0), np.ones(64)
    for _ in range(3):
        function(x)
    clone = copy_object(function)
    for actual, expected in zip(clone(x), function(x), strict=True):
        assert_array_equal(actual, expected)
