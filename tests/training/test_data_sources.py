"""Sparse matrices, data sets and iterables train like the equivalent dense arrays."""

import gc
import threading
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import fastnn as nn
from tiny import (
    CLASS_NAMES,
    assert_same_weights,
    create_fitted_model,
    create_mlp,
    create_tabular_data,
    fit_quietly,
    generate_sequences,
)

X, Y = create_tabular_data(600)


class ArrayDataset:
    def __init__(self, *arrays):
        self.arrays = arrays

    def __len__(self):
        return len(self.arrays[0])

    def __getitem__(self, index):
        return tuple(array[index] for array in self.arrays)


def generate_batches(*arrays, size=50):
    return (
        tuple(array[start : start + size] for array in arrays) for start in range(0, len(arrays[0]), size)
    )


@pytest.mark.parametrize("convert", [sparse.csr_matrix, sparse.csc_array, sparse.coo_matrix])
@pytest.mark.parametrize("density", [0.004, 0.3])
@pytest.mark.parametrize("first_layer", [nn.Dense(8), nn.Normalize()], ids=repr)
def test_sparse_input_trains_like_dense_input(convert, density, first_layer):
    generator = np.random.default_rng(0)
    x = generator.integers(1, 4, (600, 300)) * (generator.random((600, 300)) < density)
    models = [
        nn.Sequential(type(first_layer)(*first_layer._arguments[0]), create_mlp(), seed=0) for _ in "ab"
    ]
    for model, rows in zip(models, (convert(x), x), strict=True):
        fit_quietly(model, rows, Y, optimizer=nn.SGD(0.05), validation=0.1)
    assert_same_weights(*models, 1e-4)
    assert_allclose(models[0].predict(convert(x)), models[1].predict(x), atol=1e-4)
    assert_allclose(models[0].predict(convert(0 * x[:2])), models[1].predict(0 * x[:2]), atol=1e-4)


def test_sparse_input_is_never_densified():
    x = sparse.csr_matrix((np.ones(600), (np.arange(600), np.arange(600) * 300)), (600, 200_000))
    model = nn.Sequential(nn.Dense(3))
    assert "densify" not in [entry.kernel for entry in model.profile(x, Y, loss="cross_entropy")]
    tracemalloc.start()
    try:
        create_fitted_model(x, Y, model).predict(x)
        assert tracemalloc.get_traced_memory()[1] < 600 * 200_000 / 4
    finally:
        tracemalloc.stop()
    x[7, 2100] = np.nan
    with pytest.raises(ValueError, match=r"row 7 has nan at \[2100\]"):
        fit_quietly(model, x, Y)


@pytest.mark.parametrize("convert", [ArrayDataset, lambda *arrays: list(zip(*arrays, strict=True))])
def test_data_set_is_bit_identical_to_arrays(convert):
    order = np.argsort(Y)  # so that its first rows lack some classes
    arrays = X[order], CLASS_NAMES[Y[order]], np.arange(600) % 3
    options = {
        "validation": 0.1,
        "class_weight": "balanced",
        "epochs": 2,
        "batch_size": 50,
        "metrics": ["f1"],
    }
    model, array_model = (nn.Sequential(create_mlp(dropout=0.2), seed=1) for _ in "ab")
    logs = fit_quietly(model, convert(*arrays), None, **options)
    assert_allclose(
        list(logs.values()),
        list(fit_quietly(array_model, *arrays[:2], sample_weight=arrays[2], **options).values()),
    )
    assert_same_weights(model, array_model)
    assert_array_equal(model.predict_classes(convert(*arrays)), array_model.predict_classes(arrays[0]))
    assert model.evaluate(convert(*arrays[:2])) == pytest.approx(array_model.evaluate(*arrays[:2]))


def test_samples_can_be_sequences_with_multiple_inputs():
    class SequenceTagger(nn.Model):
        def __init__(self):
            super().__init__(seed=0)
            self.cell, self.head = nn.GRU(4, return_sequences=True), nn.Dense(3)

        def forward(self, text, table):
            return self.head(self.cell(text, state=table))

    text = generate_sequences([2] * 300 + [3, 5, 1] * 100, 2)
    tags = [np.full(len(row), label) for row, label in zip(text, Y, strict=True)]
    dataset = ArrayDataset([{"text": row, "table": x} for row, x in zip(text, X, strict=True)], tags)
    model, array_model = (
        create_fitted_model(dataset, None, SequenceTagger()),
        create_fitted_model((text, X), tags, SequenceTagger()),
    )
    assert_same_weights(model, array_model, 1e-6)
    assert_allclose(
        np.concatenate(model.predict(dataset)), np.concatenate(array_model.predict((text, X))), atol=1e-5
    )


def test_iterable_is_bit_identical_to_arrays():
    model, array_model = create_mlp(dropout=0.2), create_mlp(dropout=0.2)
    logs = fit_quietly(
        model, lambda: generate_batches(X, Y), None, validation=lambda: generate_batches(X, Y), epochs=2
    )
    assert logs == fit_quietly(array_model, X, Y, batch_size=50, shuffle=False, validation=(X, Y), epochs=2)
    assert_same_weights(
        create_fitted_model(generate_batches(X, Y), None, model),
        create_fitted_model(X, Y, array_model, batch_size=50, shuffle=False),
    )
    assert_array_equal(model.predict(generate_batches(X, Y)), array_model.predict(X))
    assert_array_equal(model.predict(x for (x,) in generate_batches(X)), array_model.predict(X))


def test_data_source_can_reuse_its_buffers():
    row, rows = np.zeros(4), np.zeros((50, 4))

    class BufferReusingDataset(ArrayDataset):
        def __getitem__(self, index):
            row[:] = X[index]
            return row, Y[index]

    def generate_into_buffer():
        for rows[:], y in generate_batches(X, Y):
            yield rows, y

    for source in (BufferReusingDataset(X), generate_into_buffer):
        assert_array_equal(create_mlp().predict(source), create_mlp().predict(X))


def test_loader_thread_exits_after_call():
    create_fitted_model(lambda: generate_batches(X, Y), None, epochs=0)
    gc.collect()
    for thread in threading.enumerate():
        if thread.name == "fastnn loader":
            thread.join(20)
            assert not thread.is_alive()


def test_generator_runs_on_one_thread():
    thread_ids = set()

    def record_thread_ids():
        for batch in generate_batches(X, Y):
            thread_ids.add(threading.get_ident())
            yield batch

    create_fitted_model(record_thread_ids(), None)
    assert len(thread_ids) == 1


def test_list_of_tuples_of_same_shape_arrays_is_one_array():
    assert_array_equal(
        create_mlp().predict([(X[0], X[1]), (X[2], X[3])]), create_mlp().predict(X[:4].reshape(2, 2, 4))
    )


def test_next_batch_is_prefetched_during_step():
    step_started, batch_loaded = threading.Event(), threading.Event()

    def load_batches():
        yield X, Y
        assert step_started.wait(20)
        batch_loaded.set()
        yield X, Y

    def wait_for_prefetch(x):
        step_started.set()
        assert batch_loaded.wait(20)
        return x

    class BlockingLayer(nn.Layer):
        def forward(self, x):
            return nn.custom_op(wait_for_prefetch)(x)

    assert len(fit_quietly(nn.Sequential(BlockingLayer(), create_mlp()), load_batches(), None)["loss"]) == 1


def test_invalid_batch_is_reported_before_its_update():
    y = np.where(np.arange(600) == 512, 9, Y)
    for source, row_count in ((generate_batches(X, y), 500), (ArrayDataset(X, y), 500)):
        model = create_mlp()
        with pytest.raises(ValueError, match="but row 512 has 9"):
            fit_quietly(model, source, None, batch_size=50, shuffle=False)
        assert_same_weights(
            model, create_fitted_model(X[:row_count], Y[:row_count], batch_size=50, shuffle=False)
        )


def test_training_resumes_after_data_set_exception():
    class FlakyDataset(ArrayDataset):
        read_count = 0

        def __getitem__(self, index):
            self.read_count += 1
            if self.read_count == 400:
                raise OSError("unreadable")
            return super().__getitem__(index)

    model, dataset = create_mlp(), FlakyDataset(X, Y)
    with pytest.raises(OSError, match="unreadable"):
        fit_quietly(model, dataset, None)
    assert_same_weights(create_fitted_model(dataset, None, model), create_fitted_model(X, Y))


SHARED_GENERATOR = generate_batches(X, Y)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (generate_batches(X, Y), {"epochs": 2}, "exhausted after one epoch"),
        (lambda: SHARED_GENERATOR, {"epochs": 2}, "no batches in this pass"),
        (generate_batches(X, Y), {"validation": 0.1}, "cannot be held out of an iterable"),
        (generate_batches(X, Y), {"class_weight": "balanced"}, "must count all labels"),
        (
            generate_batches(X, Y),
            {"optimizer": nn.Adam(nn.CosineDecay(0.1, epochs=2))},
            "give the length in steps",
        ),
        (generate_batches(X, Y), {"y": Y}, "must supply its own targets"),
        (generate_batches(X, Y[:-1]), {}, r"in batch 11: y has the shape \(49,\)"),
        (generate_batches(X), {}, "y is missing"),
        (list(generate_batches(X, Y)), {}, "could be samples or batches"),
        (iter([]), {}, "yields no batches"),
        (ArrayDataset(X[:0], Y[:0]), {}, "has no rows"),
        (ArrayDataset(X, Y, Y, Y), {}, "got a tuple of 4"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_unsupported_data_source_use_is_reported(x, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit_quietly(create_mlp(), x, **{"y": None} | options)
