"""Every input format matches its float32 copy, and invalid data leaves the model unchanged."""

import collections
import copy
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import fastnn as nn
from tiny import (
    CLASS_NAMES,
    assert_same_weights,
    create_fitted_model,
    create_mlp,
    create_tabular_data,
    fit_quietly,
    generate_normal,
)

X, Y = create_tabular_data()
BINARY_X = (X > 0).astype(np.float32)  # exactly representable in every dtype
FRAME = pd.DataFrame(X, columns=list("abcd"))


def create_memory_map(array, directory):
    np.save(path := directory / f"{array.ndim}.npy", array)
    return np.load(path, mmap_mode="r")


def create_frame_converter(dtype):
    return lambda a, _: pd.DataFrame(a.astype(int)).astype(dtype)


CONVERTERS = {
    "reversed": lambda a, _: np.flip(np.flip(a).copy()),
    "strided": lambda a, _: np.repeat(a, 2, axis=-1)[..., ::2],
    "fortran": lambda a, _: np.asfortranarray(a),
    "read-only": lambda a, _: np.broadcast_to(a, a.shape),
    "unaligned": lambda a, _: np.frombuffer(bytearray(b"\0" + a.tobytes()), a.dtype, -1, 1).reshape(a.shape),
    "big-endian": lambda a, _: a.astype(a.dtype.newbyteorder(">")),
    "mapped": create_memory_map,
    "list": lambda a, _: a.tolist(),
    "unmasked": lambda a, _: np.ma.array(a, mask=False),
    **{
        f"frame of {t}": create_frame_converter(t)
        for t in ("float64", "Int64", "Float32", "boolean", "category")
    },
    **{t: lambda a, _, t=t: a.astype(t) for t in ("bool", "uint8", "int64", "f2", "f8", "g", "object")},
}


@pytest.mark.parametrize("convert", CONVERTERS.values(), ids=CONVERTERS)
def test_every_input_format_matches_its_float32_copy(convert, tmp_path):
    labels = BINARY_X[:, 0].copy()
    x, y = convert(BINARY_X, tmp_path), convert(labels, tmp_path)
    model, reference_model = (
        create_fitted_model(x, y, validation=0.2),
        create_fitted_model(BINARY_X, labels, validation=0.2),
    )
    assert_same_weights(model, reference_model)
    assert_array_equal(model.predict(x), reference_model.predict(BINARY_X))
    assert model.evaluate(x, y) == reference_model.evaluate(BINARY_X, labels)
    assert_array_equal(np.asarray(x, np.float32), BINARY_X)


def test_data_set_is_not_copied_to_float32():
    x, y = np.ones((4000, 500), np.uint8), np.zeros(4000, int)
    model = create_fitted_model(x[:64], y[:64])
    tracemalloc.start()
    try:
        fit_quietly(model, x, y, validation=0.1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 2


def replace_element(array, index, value, dtype=None):
    array = array.astype(dtype or array.dtype)
    array[index] = value
    return array


INVALID_ARGUMENTS = {
    r"in x must be finite.*row 37 has nan at \[2\]": {"x": replace_element(X, (37, 2), np.nan)},
    r"in x must be finite.*row 5 has -inf": {"x": replace_element(X, 5, -np.inf)},
    r"finite in float32.*row 5 has 1e\+300": {"x": replace_element(X, 5, 1e300, float)},
    r"labels in y must be integers from 0 to 2.*row 39 has 3": {"y": replace_element(Y, 39, 3)},
    r"labels in y.*row 1 has -1": {"y": replace_element(Y, 1, -1)},
    r"labels in y.*row 1 has 0.5": {"y": replace_element(Y, 1, 0.5, float)},
    r"x has no rows": {"x": X[:0], "y": Y[:0]},
    r"y has the shape \(39,\), but x has 40 rows": {"y": Y[1:]},
    r"y is missing": {"y": None},
    r"layer 0 \(Dense\).*shape \(3,\).*built for \(4,\)": {"x": X[:, :3]},
    r"rows of x differ in shape": {"x": [[1.0] * 4] * 39 + [[1.0]]},
    r"x has masked values": {"x": np.ma.masked_greater(X, 1)},
    r"row 3 has 1.5 at \[1\], which is a str": {"x": replace_element(X, (3, 1), "1.5", object)},
    r"row 3 has None": {"x": replace_element(X, (3, 1), None, object)},
    r"row 0 has ant.*column 'b'": {"x": FRAME.assign(b=pd.Categorical(["ant"] * 40))},
    r"row 39 has <NA>.*column 'c'": {"x": FRAME.assign(c=pd.array([1] * 39 + [None], "Int64"))},
    r"mixes strings.*row 39 has nan": {"y": [*CLASS_NAMES[Y[1:]].tolist(), float("nan")]},
    r"mixes strings.*row 0 has": {"y": pd.Categorical([None, *CLASS_NAMES[Y[1:]]])},
    r"2 classes.*3 outputs": {"y": CLASS_NAMES[Y % 2]},
    r"must sum to 1": {"y": np.ones((40, 3))},
    r"sample_weight cannot be negative.*row 2": {"sample_weight": replace_element(np.ones(40), 2, -1)},
    r"weight of zero": {"sample_weight": np.zeros(40)},
    r"largest weight in sample_weight is 1e\+38": {"sample_weight": np.full(40, 1e38)},
    r"largest weight in sample_weight is 1e-42": {"sample_weight": np.full(40, 1e-42)},
    r"class_weight names 7": {"class_weight": {7: 1.0}},
    r"in validation x must be finite": {"validation": (replace_element(X, 0, np.nan), Y)},
    r"in validation y must be integers": {"validation": (X, Y + 1)},
    r"in the validation data: layer 0": {"validation": (X[:, :3], Y)},
    r"validation must be in": {"validation": 1.5},
    r"loss must be one of": {"loss": "crossentropy"},
    r"metrics must be among": {"metrics": ["acc"]},
    r"batch_size must be at least 1": {"batch_size": 0},
    r"monitors 'val_loss'": {"callbacks": [nn.EarlyStopping()]},
}


@pytest.mark.parametrize("message", INVALID_ARGUMENTS)
def test_invalid_input_is_reported_and_leaves_training_state_unchanged(message):
    model = create_fitted_model(X, Y)
    with pytest.raises(ValueError, match=message):
        fit_quietly(model, **{"x": X, "y": Y, "optimizer": nn.SGD(1.0), **INVALID_ARGUMENTS[message]})
    assert_same_weights(create_fitted_model(X, Y, model), create_fitted_model(X, Y, epochs=2))


@pytest.mark.parametrize(
    "call",
    [
        lambda model: fit_quietly(model, generate_normal(40, 9), np.arange(40)),
        lambda model: fit_quietly(model, FRAME.assign(e=1), CLASS_NAMES[Y], callbacks=[nn.EarlyStopping()]),
        lambda model: model.evaluate(generate_normal(40, 9), Y + 1, loss="cross_entropy"),
        lambda model: model.predict(generate_normal(4)),
    ],
)
def test_failed_first_call_leaves_model_unbuilt(call):
    model = create_mlp()
    with pytest.raises(ValueError, match=r"labels|monitors|reshape"):
        call(model)
    assert (model.parameters(), model.classes, model.optimizer) == ({}, None, None)
    assert_same_weights(create_fitted_model(FRAME, Y, model), create_fitted_model(X, Y))


@pytest.mark.parametrize("token", [-1, 5, 1.5, np.nan])
def test_out_of_vocabulary_token_is_reported(token):
    model = create_fitted_model(BINARY_X, Y, nn.Sequential(nn.Embedding(5, 2), nn.Flatten(), nn.Dense(3)))
    x, before = replace_element(BINARY_X, (38, 2), token), model.state_dict()
    for call in (fit_quietly, nn.Model.evaluate, lambda model, x, _: model.predict(x)):
        with pytest.raises(
            ValueError, match=r"tokens in x must be .* from 0 to 4, but row 38 has .* at \[2\]"
        ):
            call(model, x, Y)
    assert_same_weights(model, before)


@pytest.mark.parametrize("padding", ["valid", "same"])
def test_channels_first_error_suggests_transpose(padding):
    model = nn.Sequential(nn.Conv2D(2, 3, padding=padding), nn.Flatten(), nn.Dense(3))
    images = generate_normal(4, 1, 28, 28)
    with pytest.raises(ValueError, match=r"channels-first, pass x.transpose\(0, 2, 3, 1\)"):
        fit_quietly(model, images, Y[:4])
    fit_quietly(model, images.transpose(0, 2, 3, 1), Y[:4])


@pytest.mark.parametrize("columns", [list("abcd"), [0, 1, 2, 3], ["a", 1.5, "c", 3]])
def test_columns_are_matched_by_name(columns):
    x, y = pd.DataFrame(X, columns=columns), FRAME[["a", "b", "c"]]
    model = create_fitted_model(x, y, loss="mse")
    assert_array_equal(model.predict(x[columns[::-1]]), model.predict(X))
    assert model.evaluate(x, y[["c", "a", "b"]]) == model.evaluate(X, X[:, :3])
    with pytest.raises(ValueError, match=r"has the columns .*'z'.* expected the training columns"):
        model.predict(x.rename(columns={columns[0]: "z"}))


@pytest.mark.parametrize("convert", [np.array, list, pd.Series, pd.Categorical, np.char.encode])
def test_string_labels_are_encoded_as_sorted_indices(convert):
    model = create_fitted_model(X, convert(CLASS_NAMES[Y]), class_weight={"bee": 3})
    index_model = create_fitted_model(X, Y, class_weight={1: 3})
    assert_same_weights(model, index_model)
    assert_array_equal(model.classes, CLASS_NAMES)
    assert_array_equal(model.predict_classes(X), CLASS_NAMES[index_model.predict_classes(X)])
    assert model.evaluate(X[Y > 0], CLASS_NAMES[Y[Y > 0]]) == index_model.evaluate(X[Y > 0], Y[Y > 0])
    with pytest.raises(ValueError, match=r"not among the classes.*row 0 has dog"):
        model.evaluate(X[:1], ["dog"])


def test_computed_token_is_validated_before_training():
    model = nn.Sequential(nn.Rescale(1, offset=-1), nn.Embedding(3, 2), nn.Flatten(), nn.Dense(1), seed=0)
    x, y = np.ones((40, 2)), np.ones(40)
    model.predict(x)
    x[39, 1], before = 0, model.state_dict()
    with pytest.raises(ValueError, match=r"'tokens' contains index -1, expected an integer in \[0, 3\)"):
        model.fit(x, y, loss="mse", batch_size=4, shuffle=False, verbose=False)
    np.testing.assert_equal(model.state_dict(), before)


@pytest.mark.parametrize("container", ["frames", "rows", "data set"])
def test_frames_and_their_rows_in_a_list_are_matched_by_name(container):
    frame = pd.DataFrame({"a": [1.0, 2, 3], "b": [0.5, -1, 0]})

    def create_rows(*frames):
        if container == "frames":
            return [source_frame[: 2 + index] for index, source_frame in enumerate(frames)]
        rows = [source_frame.iloc[index] for index, source_frame in enumerate(frames)]
        return rows if container == "rows" else collections.UserList(rows)

    model = nn.Sequential(nn.GRU(2) if container == "frames" else nn.Dense(2), nn.Dense(1), seed=0)
    model.fit(list(create_rows(frame, frame)), [0, 1], loss="mse", verbose=False)
    swapped, expected = frame[["b", "a"]], model.predict(create_rows(frame, frame))
    for inputs in (create_rows(swapped, swapped), create_rows(frame, swapped)):
        np.testing.assert_array_equal(model.predict(inputs), expected)
    with pytest.raises(ValueError, match=r"row 1 of x has the columns \['a', 'c'\]"):
        model.predict(create_rows(frame, frame.rename(columns={"b": "c"})))


def test_missing_batch_axis_error_suggests_adding_it():
    model = nn.Sequential(nn.Conv2D(2, 3))
    model.predict(np.ones((1, 8, 8, 3)))
    with pytest.raises(ValueError, match=r"For one sample, pass x\[None\]"):
        model.predict(np.ones((8, 8, 3)))


def test_rows_of_any_type_are_reordered_to_fitted_columns():
    model = nn.Sequential(nn.Dense(1), seed=0)
    for columns in (["a", "b"], [0, 1]):
        frame = pd.DataFrame([[1.0, 2], [3, 5]], columns=columns)
        (trained_model := copy.deepcopy(model)).fit(frame, [0, 1], loss="mse", verbose=False)
        swapped = frame[columns[::-1]]
        rows = [swapped.iloc[0], swapped.iloc[1]]
        input_variants = [
            rows,
            pd.Series(rows, dtype=object),
            *[list(swapped.itertuples(index=False))] * ("a" in columns),
        ]
        for inputs in input_variants:
            np.testing.assert_array_equal(trained_model.predict(inputs), trained_model.predict(frame))


def test_series_windows_with_string_dates_are_not_treated_as_frame_rows():
    series = pd.Series(np.arange(9.0), [f"2020-01-0{day}" for day in range(1, 10)])
    windows, model = [series.iloc[index : index + 3] for index in range(6)], nn.Sequential(nn.Dense(1))
    model.fit(windows, series.to_numpy()[3:], loss="mse", verbose=False)
    np.testing.assert_array_equal(model.predict(windows), model.predict(np.array(windows)))
