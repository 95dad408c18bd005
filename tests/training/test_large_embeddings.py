"""Updates of only those rows of a table that a step has looked up."""

import copy
import pickle
from functools import partial
from unittest import mock

import numpy as np
import pytest
import scipy.sparse

import fastnn as nn
from checking import run_on_each_thread_count
from fastnn import ops
from fastnn.execution.evaluation import Evaluator
from fastnn.graph import compile as graph_compile
from fastnn.optimizers import row_selection
from fastnn.passes import lookup_products
from fastnn.training import step_runner
from fastnn.training.snapshot import WeightSnapshot
from output_layers import TokenModel
from tiny import (
    EpochCallback,
    assert_same_weights,
    fit_quietly,
    generate_sequences,
    save_and_reload,
)
from two_towers import TwoTowers, compute_table_gradients, create_two_towers, generate_triples

ROW_COUNT, SIZE = 8000, 9  # above the size from which SGD and Adagrad update single rows
EXACT_OPTIMIZERS = [
    partial(nn.SGD, 0.5),
    partial(nn.SGD, 0.5, clip_norm=0.05),
    partial(nn.SGD, 0.5, clip_value=0.01),
    partial(nn.Adagrad, 0.1, epsilon=1e-3),
    partial(nn.Adagrad, 0.1, epsilon=1e-3, clip_norm=0.05),
]


def update_all_rows():
    return mock.patch.object(row_selection, "_MIN_TABLE_SIZE", 2**62)


def get_kernel_names(model, x, y):
    return " ".join(time.kernel for time in model.profile(x, y))


def fit_two_towers(optimizer, *, sparse=False, **options):
    model = create_two_towers(ROW_COUNT, SIZE, sparse=sparse)
    history = fit_quietly(
        model, *generate_triples(ROW_COUNT, 150), loss="mse", optimizer=optimizer, **options
    )
    return model, history


@pytest.mark.parametrize("create_optimizer", EXACT_OPTIMIZERS)
def test_exact_row_updates_equal_dense_updates(create_optimizer):
    model, _ = fit_two_towers(create_optimizer(), epochs=2)
    assert "embedding_gradient" not in get_kernel_names(model, *generate_triples(ROW_COUNT, 32))
    with update_all_rows():
        expected, _ = fit_two_towers(create_optimizer(), epochs=2)
        assert "update_rows" not in get_kernel_names(expected, *generate_triples(ROW_COUNT, 32))
    assert_same_weights(model, expected, 2e-6)


@pytest.mark.parametrize(
    "optimizer",
    [nn.SGD(0.1, momentum=0.9), nn.SGD(0.1, weight_decay=0.1), nn.Adagrad(weight_decay=0.1), nn.RMSprop()],
)
def test_other_optimizers_update_all_rows_by_default(optimizer):
    model, _ = fit_two_towers(optimizer)
    assert "update_rows" not in get_kernel_names(model, *generate_triples(ROW_COUNT, 32))


def test_penalty_decays_rows_that_are_not_looked_up():
    model = nn.Sequential(nn.Embedding(ROW_COUNT, SIZE, penalty=nn.L2(0.25)), seed=0)
    expected = model.predict([5]) / 2
    model.train_on_batch([0], [0], loss="cross_entropy", optimizer=nn.SGD(1.0))
    np.testing.assert_allclose(model.predict([5]), expected, rtol=1e-6)


def apply_sparse_adam(table, gradient, slots, step, *, decay=0.0):
    slots[0] += 0.1 * (gradient - slots[0])
    slots[1] += 0.001 * (gradient**2 - slots[1])
    rate = 0.05 * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
    return table * (1 - 0.05 * decay) - rate * slots[0] / (np.sqrt(slots[1]) + 1e-3)


def apply_momentum(table, gradient, slots, step):
    slots[0] = 0.9 * slots[0] + gradient + 0.1 * table
    return table - 0.05 * slots[0]


def apply_rmsprop(table, gradient, slots, step):
    slots[0] = 0.99 * slots[0] + 0.01 * gradient**2
    return table - 0.005 * gradient / (np.sqrt(slots[0]) + 1e-3)


@pytest.mark.parametrize(("row_count", "size", "batch_size"), [(1, 1, 1), (50, 37, 9), (3000, 16, 700)])
@pytest.mark.parametrize(
    ("create_optimizer", "apply_rule"),
    [
        (partial(nn.Adam, 0.05, epsilon=1e-3), apply_sparse_adam),
        (partial(nn.AdamW, 0.05, epsilon=1e-3, weight_decay=0.5), partial(apply_sparse_adam, decay=0.5)),
        (partial(nn.SGD, 0.05, momentum=0.9, weight_decay=0.1), apply_momentum),
        (partial(nn.RMSprop, 0.005, epsilon=1e-3), apply_rmsprop),
    ],
)
def test_sparse_tables_change_only_looked_up_rows(create_optimizer, apply_rule, row_count, size, batch_size):
    model, optimizer = create_two_towers(row_count, size, sparse=True), create_optimizer()
    tables = [table.astype(float) for table in model.state_dict().values()]
    slots = np.zeros((2, 2, row_count, size))
    for step in range(1, 5):
        x, y = generate_triples(row_count, batch_size, seed=step)
        model.train_on_batch(x, y, loss="mse", optimizer=optimizer)
        gradients = compute_table_gradients(*tables, x, y)
        for table, gradient, table_slots, indices in zip(
            tables, gradients, slots, (x[:, 0], x[:, 1:]), strict=True
        ):
            rows = np.unique(indices)
            row_slots = table_slots[:, rows]
            table[rows] = apply_rule(table[rows], gradient[rows], row_slots, step)
            table_slots[:, rows] = row_slots
    assert_same_weights(model, dict(zip(model.state_dict(), tables, strict=True)), 1e-5)


def test_results_are_bit_identical_on_any_thread_count():
    def train_model():
        model = create_two_towers(ROW_COUNT, SIZE, sparse=True)
        optimizer = nn.Adam(0.1, clip_norm=0.01)
        fit_quietly(
            model, *generate_triples(ROW_COUNT, 3000), loss="mse", optimizer=optimizer, batch_size=900
        )
        return list(model.state_dict().values())

    run_on_each_thread_count(train_model)


def create_ragged_case():
    rng = np.random.default_rng(0)
    sequences = [rng.zipf(1.3, length) % ROW_COUNT for length in rng.integers(1, 40, 50)]
    return nn.Sequential(nn.Embedding(ROW_COUNT, SIZE), nn.Tanh(), nn.GlobalAvgPool(), seed=0), sequences


def create_sparse_matrix_case():
    matrix = scipy.sparse.random(50, ROW_COUNT, 0.004, "csr", random_state=0)
    return nn.Sequential(nn.Dense(SIZE), seed=0), matrix


@pytest.mark.parametrize("create_case", [create_ragged_case, create_sparse_matrix_case])
@pytest.mark.parametrize("create_optimizer", EXACT_OPTIMIZERS[:2])
def test_ragged_batches_and_sparse_matrices(create_case, create_optimizer):
    def train_model():
        model, x = create_case()
        fit_quietly(model, x, np.arange(50) % SIZE, optimizer=create_optimizer(), batch_size=16)
        return model, x

    model, x = train_model()
    assert "update_rows" in get_kernel_names(model, x, np.arange(50) % SIZE)
    weights = run_on_each_thread_count(lambda: list(train_model()[0].state_dict().values()))
    with update_all_rows():
        assert_same_weights(dict(zip(model.state_dict(), weights, strict=True)), train_model()[0], 1e-6)


class Scorer(nn.Model):
    """Scores a query against candidates from the same table, as word2vec does with two tables."""

    def __init__(self, sparse):
        super().__init__(seed=0)
        self.table = nn.Embedding(40, SIZE, sparse=sparse)

    def forward(self, x):
        queries, candidates = x
        return ops.sum(self.table(queries)[:, None] * self.table(candidates), axis=-1, keepdims=True)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("lengths", [[4] * 20, range(1, 21)])
def test_dot_products_with_rows_are_fused(lengths, sparse):
    rng = np.random.default_rng(0)
    x = rng.integers(40, size=20), [rng.integers(40, size=length) for length in lengths]
    y = generate_sequences(lengths, 1)
    model, expected = Scorer(sparse), Scorer(sparse)
    options = {"loss": "mse", "optimizer": nn.SGD(0.5, momentum=0.9, clip_norm=0.5), "batch_size": 8}
    fit_quietly(model, x, y, **options)
    with mock.patch.object(lookup_products, "_find_repeat", return_value=None):
        fit_quietly(expected, x, y, **options)
    assert_same_weights(model, expected, 1e-6)
    kernels = get_kernel_names(model, x, y).split()
    assert {"embedding_dots", "embedding_sums"} <= set(kernels)
    assert not {"multiply", "repeat"} & set(kernels)


def test_valid_token_columns_need_no_evaluation_before_training():
    with mock.patch.object(Evaluator, "compute_logs", side_effect=AssertionError):
        fit_two_towers(nn.SGD(0.5))


@pytest.mark.parametrize("column", range(3))
@pytest.mark.parametrize("is_validation", [False, True])
def test_invalid_token_column_is_rejected_before_any_update(column, is_validation):
    model, valid_data, (x, y) = create_two_towers(50, 2), *(generate_triples(50, 100) for _ in range(2))
    expected, x[-1, column] = model.state_dict(), 50
    data, validation = (valid_data, (x, y)) if is_validation else ((x, y), None)
    with pytest.raises(ValueError, match=r"index 50, expected an integer in \[0, 50\)"):
        fit_quietly(model, *data, loss="mse", validation=validation, shuffle=False)
    assert_same_weights(model, expected)


def test_parameter_group_without_decay_updates_single_rows():
    optimizer = nn.SGD(0.5, weight_decay=0.1, groups=[nn.ParameterGroup("items", weight_decay=0.0)])
    kernels = get_kernel_names(fit_two_towers(optimizer)[0], *generate_triples(ROW_COUNT, 32)).split()
    assert kernels.count("update_rows") == kernels.count("embedding_gradient") == 1


def test_muon_updates_sparse_tables_by_adamw():
    model, _ = fit_two_towers(nn.Muon(0.1), sparse=True)
    assert_same_weights(model, fit_two_towers(nn.AdamW(0.1, weight_decay=0.1), sparse=True)[0])
    with pytest.raises(ValueError, match="cannot orthogonalize the table of an Embedding with sparse=True"):
        fit_two_towers(nn.Muon(groups=[nn.ParameterGroup("items", orthogonalize=True)]), sparse=True)


def test_logged_gradient_norms_equal_those_of_dense_gradients():
    _, history = fit_two_towers(nn.SGD(0.5), callbacks=[nn.GradientNorms()])
    with update_all_rows():
        _, expected = fit_two_towers(nn.SGD(0.5), callbacks=[nn.GradientNorms()])
    assert len(expected) == 3
    np.testing.assert_allclose(list(history.values()), list(expected.values()), rtol=1e-5)


def test_clipping_handles_squares_that_overflow():
    model = nn.Sequential(nn.Embedding(4, 1, sparse=True), nn.Rescale(1e22), seed=0)
    before = model.predict([2])
    model.train_on_batch([2], 2 * abs(before), loss="mae", optimizer=nn.SGD(1.0, clip_norm=0.25))
    np.testing.assert_allclose(model.predict([2]) - before, 0.25e22, rtol=1e-5)


def test_accumulation_also_updates_rows_whose_gradient_is_zero():
    model, expected = (create_two_towers(60, 5, sparse=True) for _ in range(2))
    options = {"loss": "mse", "batch_size": 12, "sample_weight": np.arange(48) % 4 != 1, "shuffle": False}
    for item, size in ((model, 4), (expected, None)):
        optimizer = nn.SGD(0.1, momentum=0.9)
        fit_quietly(item, *generate_triples(60, 48), optimizer=optimizer, micro_batch_size=size, **options)
    assert_same_weights(model, expected, 1e-6)


def test_dense_layer_after_a_small_sparse_table_keeps_the_row_update():
    model, tokens = (
        nn.Sequential(nn.Embedding(5, 8, sparse=True), nn.Dense(5), seed=0),
        np.ones((32, 20), int),
    )
    fit_quietly(model, tokens, tokens)
    assert "update_rows" in get_kernel_names(model, tokens, tokens)


def test_tied_sparse_table_updates_all_rows():
    tokens = np.arange(12).reshape(4, 3)
    models = [TokenModel(37, 6, is_tied=True, seed=0) for _ in range(2)]
    models[0].embedding.sparse = True
    for model in models:
        fit_quietly(model, tokens, tokens, optimizer=nn.SGD(0.1, momentum=0.9), epochs=3)
    assert "update_nonzero_rows" in get_kernel_names(models[0], tokens, tokens)
    assert_same_weights(*models, 1e-7)


def test_step_with_gradient_arrays_skips_rows_of_zeros():
    model, expected = (create_two_towers(50, SIZE, sparse=True) for _ in range(2))
    optimizer, parameters = nn.Adam(0.05, epsilon=1e-3), model.trainable_parameters()
    for step in range(3):
        x, y = generate_triples(25, 8, seed=step)
        x[:, 2] += 25  # equal items would be looked up with a gradient of zero
        _, gradients = nn.value_and_grad(lambda _, x, y: ops.mean((model(x) - y) ** 2))(parameters, x, y)
        optimizer.step(parameters, gradients)
        expected.train_on_batch(x, y, loss="mse", optimizer=optimizer)
    assert_same_weights(model, expected, 1e-6)


@pytest.mark.parametrize(
    ("create_optimizer", "sparse"),
    [(partial(nn.Adam, 0.05, epsilon=1e-3, clip_norm=0.1), True), (EXACT_OPTIMIZERS[3], False)],
)
def test_compiled_steps_update_single_rows(create_optimizer, sparse):
    model, expected = (create_two_towers(ROW_COUNT, SIZE, sparse=sparse) for _ in range(2))
    optimizer, parameters = create_optimizer(), model.trainable_parameters()
    differentiate = nn.value_and_grad(lambda _, x, y: ops.mean((model(x) - y) ** 2))

    @nn.jit
    def train_twice(x, y):
        for index in range(2):
            loss, gradients = differentiate(parameters, x[index], y[index])
            optimizer.step(parameters, {name: gradient / 2 * 2 for name, gradient in gradients.items()})
        return loss

    x, y = generate_triples(ROW_COUNT, 6 * 32)
    with mock.patch.object(
        graph_compile, "describe_call", wraps=graph_compile.describe_call
    ) as describe_call:
        for step, epsilon in enumerate((1e-3, 1e-3, 0.1)):
            optimizer.epsilon = epsilon
            train_twice(x.reshape(3, 2, 32, 3)[step], y.reshape(3, 2, 32)[step])
    kernels = {call.args[0].op.kernel for call in describe_call.call_args_list}
    assert "update_rows" in kernels
    assert "embedding_gradient" not in kernels
    for step, epsilon in enumerate((1e-3, 1e-3, 0.1)):
        optimizer.epsilon, rows = epsilon, slice(64 * step, 64 * (step + 1))
        fit_quietly(expected, x[rows], y[rows], loss="mse", optimizer=optimizer, shuffle=False)
    assert_same_weights(model, expected, 1e-6)


def test_penalty_on_sparse_table_is_rejected():
    with pytest.raises(ValueError, match=r"penalty=L2\(0.1\) changes every row .* sparse=True"):
        nn.Sequential(nn.Embedding(5, 2, sparse=True, penalty=nn.L2(0.1))).predict([0])


def test_changed_epsilon_applies_to_the_next_step():
    model, _ = fit_two_towers(nn.Adam(0.1), sparse=True)
    before, model.optimizer.epsilon = model.state_dict(), 1e20
    model.train_on_batch(*generate_triples(ROW_COUNT, 32))
    assert_same_weights(model, before, 1e-15)


def test_saved_and_copied_models_resume_bit_for_bit(tmp_path):
    model, _ = fit_two_towers(nn.Adam(0.1), sparse=True)
    copies = [
        save_and_reload(model, tmp_path, TwoTowers),
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model),
    ]
    for item in (model, *copies):
        fit_quietly(item, *generate_triples(ROW_COUNT, 100, seed=1))
    for item in copies:
        assert_same_weights(item, model)


def generate_diverging_batches(step_count):
    """Return batches of which the last has a loss that overflows."""
    batches = [generate_triples(ROW_COUNT, 200, seed=step) for step in range(step_count)]
    return [*batches[:-1], (batches[-1][0], np.full(200, 3e38, np.float32))]


@pytest.mark.parametrize("step_count", [3, 11])
def test_divergence_restores_the_rows_of_the_last_snapshot(step_count, monkeypatch):
    monkeypatch.setattr(step_runner, "SNAPSHOT_STEPS", 4)
    batches = generate_diverging_batches(step_count)

    def train_model():
        model, expected = (create_two_towers(ROW_COUNT, SIZE, sparse=True) for _ in range(2))
        with pytest.raises(nn.DivergenceError):
            fit_quietly(model, iter(batches), None, loss="mse", optimizer=nn.Adam(0.1))
        for x, y in batches[: step_count // 4 * 4]:
            expected.train_on_batch(x, y, loss="mse", optimizer=model.optimizer)
        assert_same_weights(model, expected)
        return list(model.state_dict().values())

    run_on_each_thread_count(train_model)


def test_divergence_in_train_on_batch_undoes_that_step():
    model, (first, second) = fit_two_towers(nn.SGD(0.5))[0], generate_diverging_batches(2)
    model.train_on_batch(*first)
    expected = model.state_dict()
    with pytest.raises(nn.DivergenceError):
        model.train_on_batch(*second)
    assert_same_weights(model, expected)


@pytest.mark.parametrize("momenta", [(0.0, 0.5), (0.5, 0.0)])
def test_divergence_undoes_a_mix_of_row_updates_and_dense_updates(momenta):
    def change_optimizer(model, epoch):
        model.optimizer.momentum = momenta[1]
        model.optimizer.learning_rate = 1e30

    model = create_two_towers(ROW_COUNT, SIZE)
    expected, optimizer = model.state_dict(), nn.SGD(0.5, momentum=momenta[0])
    options = {"optimizer": optimizer, "epochs": 2, "callbacks": [EpochCallback(change_optimizer)]}
    with pytest.raises(nn.DivergenceError, match="epoch 2"):
        fit_quietly(model, *generate_triples(ROW_COUNT, 150), loss="mse", **options)
    assert_same_weights(model, expected)


class CustomTowers(TwoTowers):
    def __init__(self):
        super().__init__(ROW_COUNT, SIZE, sparse=True)
        self.table_optimizer = nn.Adam(0.1)

    def train_step(self, x, y):
        parameters = self.trainable_parameters()
        loss, gradients = nn.value_and_grad(lambda _: ops.mean((self(x) - y) ** 2))(parameters)
        self.table_optimizer.step(parameters, gradients)
        self.users.weight.assign(self.users.weight * 0.5)  # which no journal logs
        return {"loss": loss}


def test_divergence_in_a_custom_step_undoes_row_updates_and_assignments():
    model, batches = CustomTowers(), generate_diverging_batches(3)
    model.predict(batches[0][0])
    expected = model.state_dict()
    with pytest.raises(nn.DivergenceError):
        model.fit(iter(batches), verbose=False)
    assert_same_weights(model, expected)


def test_snapshots_copy_no_table_that_is_updated_by_rows():
    with mock.patch.object(WeightSnapshot, "_copy_parameter") as copy_parameter:
        model, _ = fit_two_towers(nn.SGD(0.1), epochs=2, validation=0.2)
        model.train_on_batch(*generate_triples(ROW_COUNT, 32))
        copy_parameter.assert_not_called()
        model.train_on_batch(*generate_triples(ROW_COUNT, 32), optimizer=nn.Adam())
    assert copy_parameter.call_count == 2
