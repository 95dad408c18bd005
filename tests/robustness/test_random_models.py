"""Fused and unfused Programs of random models agree with the float64 reference."""

import copy
from functools import partial

import numpy as np
import pytest

import fastnn as nn
from checking import record_calls
from fastnn import _native
from fastnn.graph import compile, eager, program
from fastnn.passes.output_layer import DENSE_CROSS_ENTROPY
from output_layers import select_for_all_sizes
from random_models import RandomModelCase

SHARD_COUNT = 20
TOLERANCE = 2e-4


def flatten_rows(rows):
    return np.concatenate([np.ravel(row) for row in rows])


def check_random_model(seed, monkeypatch):
    case = RandomModelCase(seed)
    x, y = case.convert_to_user_format(case.values[0]), case.convert_to_user_format(case.targets)
    outputs, (loss, gradients) = flatten_rows(case.compute_predictions()), case.compute_loss_and_gradients()
    learning_rate = 1 / max(1e-3, *(np.abs(gradient).max() for gradient in gradients.values()))
    state_dicts = []
    for fused, thread_count in ((True, 1), (True, case.choose_option(2, 3, 8)), (False, 2)):
        monkeypatch.setattr(program, "compile_trace", partial(compile.compile_trace, fused=fused))
        _native.set_threading(thread_count, True)
        model = copy.deepcopy(case.create_model())
        assert np.abs(flatten_rows(model.predict(x)) - outputs).max() <= TOLERANCE * max(
            np.abs(outputs).max(), 1
        )
        logs = model.train_on_batch(x, y, loss=case.loss, optimizer=nn.SGD(learning_rate))
        assert logs["loss"] == pytest.approx(loss, rel=TOLERANCE, abs=1e-6)
        state_dicts.append(model.state_dict())
        for name, parameter in case.create_model().parameters().items():
            if parameter.trainable:
                expected = parameter.numpy() - learning_rate * gradients[parameter]
                assert np.abs(state_dicts[-1][name] - expected).max() <= TOLERANCE, (name, fused)
    np.testing.assert_equal(state_dicts[0], state_dicts[1])


@select_for_all_sizes()
def test_output_layers_fused_into_the_loss_match_reference(select_count, monkeypatch):
    with record_calls() as calls:
        for seed in range(select_count(30, 1000)):
            print("seed", seed)
            check_random_model(seed, monkeypatch)
    assert DENSE_CROSS_ENTROPY in dict(calls)


@pytest.mark.parametrize("shard_index", range(SHARD_COUNT))
def test_predictions_and_sgd_step_match_reference(shard_index, select_count, monkeypatch):
    for seed in range(shard_index, select_count(200, 10_000), SHARD_COUNT):
        print("seed", seed)
        check_random_model(seed, monkeypatch)


def compute_hessian_product(case, vectors):
    model, x = case.create_model(), case.convert_to_user_format(case.values[0])
    y = case.convert_to_user_format(case.targets)

    def project_gradients(parameters):
        gradients = nn.grad(lambda _: getattr(nn.ops, case.loss)(model(x), y))(parameters)
        return sum(nn.ops.sum(gradients[name] * vector) for name, vector in vectors.items())

    eager._eager_cache.clear()
    products = nn.grad(project_gradients, training=True, seed=0)(model.trainable_parameters())
    return flatten_rows(products.values())


@pytest.mark.parametrize("shard_index", range(4))
def test_hessian_is_symmetric_and_independent_of_fusion(shard_index, select_count, monkeypatch):
    for seed in range(shard_index, select_count(60, 2000), 4):
        print("seed", seed)
        case = RandomModelCase(seed)
        model = case.create_model()
        if any(isinstance(layer, nn.LSTM | nn.GRU | nn.RNN) for layer in model.named_members().values()):
            continue
        left, right = (
            {
                name: case.random.normal(size=parameter.shape)
                for name, parameter in model.trainable_parameters().items()
            }
            for _ in range(2)
        )
        monkeypatch.setattr(eager, "compile_trace", partial(compile.compile_trace, fused=False))
        expected = compute_hessian_product(case, left)
        monkeypatch.undo()
        products = [compute_hessian_product(case, vectors) for vectors in (left, right)]
        assert np.abs(products[0] - expected).max() <= TOLERANCE * np.abs(expected).max()
        asymmetry = products[0] @ flatten_rows(right.values()) - products[1] @ flatten_rows(left.values())
        assert abs(asymmetry) <= TOLERANCE * np.linalg.norm(products)
