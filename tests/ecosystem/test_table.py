"""Data frames, with and without a TableEncoder."""

import datetime
import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from tiny import assert_same_weights, create_fitted_model, create_tabular_data, fit_quietly, save_and_reload

COLUMNS = {"age": [10.0, None, 30.0, 80.0], "town": ["a", "b", None, "b"], "rooms": [1, 1, 1, 1]}
parametrize_libraries = pytest.mark.parametrize(
    "create_frame", [pd.DataFrame, pl.DataFrame], ids=["pandas", "polars"]
)


def fit_and_encode(frame, *other_frames, fit_options=None, **options):
    model = nn.Sequential(nn.TableEncoder(**options), nn.Dense(2), seed=0)
    fit_quietly(model, frame, np.arange(len(frame)) % 2, **fit_options or {})
    return model, *(model.predict(input_frame, layer=0) for input_frame in other_frames or [frame])


@parametrize_libraries
def test_numeric_frame_trains_like_its_array(create_frame):
    x, y = create_tabular_data()
    columns = {"a": x[:, 0], "b": x[:, 1].round().astype(int), "c": x[:, 2] > 0}
    frame_with_labels = create_frame(columns | {"y": y.astype(str)})
    model = create_fitted_model(frame_with_labels[list(columns)], frame_with_labels["y"])
    assert_same_weights(model, create_fitted_model(np.column_stack(list(columns.values())), y))
    assert_array_equal(
        model.predict(frame_with_labels[["c", "a", "b"]]), model.predict(frame_with_labels[list(columns)])
    )


@parametrize_libraries
@pytest.mark.parametrize(("column", "message"), [("age", "row 1 has nan"), ("town", "row 0 has a")])
def test_text_and_missing_values_without_an_encoder_name_the_column_and_remedy(create_frame, column, message):
    with pytest.raises(ValueError, match=f"{message}.*column '{column}'.*TableEncoder"):
        create_fitted_model(create_frame(COLUMNS)[["rooms", column]], [0, 1, 0, 1])


@parametrize_libraries
def test_numbers_are_imputed_and_scaled_and_text_is_one_hot(create_frame, tmp_path):
    new_frame = create_frame(
        {"town": ["z", " b ", ""], "rooms": [None, 3, 1], "age": [37.5, None, 0], "extra": list("xyz")}
    )
    training = create_frame({name: values * 2 for name, values in COLUMNS.items()})
    model, seen, unseen = fit_and_encode(training, create_frame(COLUMNS), new_frame)
    assert model[0].features == [
        "age",
        "age is missing",
        "rooms",
        "town is missing",
        "town is a",
        "town is b",
    ]
    ages = np.array([10, 30, 30, 80])
    assert_allclose(seen[:, 0], (ages - 37.5) / ages.std(), atol=1e-6)
    assert seen[:, 1:].tolist() == [[0, 0, 0, 1, 0], [1, 0, 0, 0, 1], [0, 0, 1, 0, 0], [0, 0, 0, 0, 1]]
    assert unseen[:, 1:].tolist() == [[0, 0, 0, 0, 0], [1, 0, 0, 0, 1], [0, 0, 1, 0, 0]]
    assert_array_equal(save_and_reload(model, tmp_path).predict(new_frame), model.predict(new_frame))


def test_encoder_is_fitted_once_on_training_rows_only():
    frame = pd.DataFrame({"value": [1.0, 3, 1, 3, 1000], "name": list("ababz")})
    model, rows = fit_and_encode(frame, fit_options={"validation": nn.Tail(0.2)})
    assert rows.tolist() == [[-1, 1, 0], [1, 0, 1]] * 2 + [[998, 0, 0]]
    fit_quietly(model, frame[::-1], [0, 1, 0, 1, 0])
    assert_array_equal(model.predict(frame, layer=0), rows)
    identity = pd.DataFrame(np.eye(40))  # A column is constant in training if its row is a validation row.
    model, rows = fit_and_encode(identity, fit_options={"validation": 0.25})
    is_validation_row = rows.diagonal() == 0
    assert is_validation_row.sum() == 10
    history = fit_quietly(model, identity, np.arange(40) % 2, validation=0.25)
    assert history["val_loss"][0] == pytest.approx(
        model.evaluate(identity[is_validation_row], np.arange(40)[is_validation_row] % 2)["loss"]
    )


@pytest.mark.parametrize(
    "read_csv",
    [
        pd.read_csv,
        pl.read_csv,
        lambda file: pd.read_csv(file, dtype=str),
        lambda file: pd.read_csv(file).convert_dtypes(),
    ],
)
def test_encoding_is_independent_of_the_csv_reader(read_csv):
    clean = pd.DataFrame({"age": [10, np.nan, 30], "zip": [7, 8, np.nan], "town": ["a", None, "b"]})
    clean = pd.concat([clean, clean], ignore_index=True)
    saved = read_csv(io.StringIO("age,zip,town\n" + "10,7, a\n?,8, ?\n30,,b\n" * 2))
    options = {"categorical": ["zip"], "missing": ["?"]}
    _, expected, actual = fit_and_encode(clean, clean, saved, **options)
    assert_array_equal(actual, expected)
    assert_array_equal(fit_and_encode(saved, **options)[1], expected)


def test_categories_dates_and_large_numbers_are_encoded():
    frame = pd.DataFrame(
        {
            "day": pd.to_datetime(["2020-01-01", "2020-01-03", None, "2020-01-02"]),
            "id": 10**15 + np.array([0, 2, 0, 2]),
            "kind": pd.Categorical([5, 5, 6, 7]),
        }
    )
    model, rows = fit_and_encode(pd.concat([frame, frame], ignore_index=True), frame, max_categories=2)
    assert model[0].features == ["day", "day is missing", "id", "kind is 5", "kind is 6"]
    assert_allclose(
        rows, [[-(2**0.5), 0, -1, 1, 0], [2**0.5, 0, 1, 1, 0], [0, 1, -1, 0, 1], [0, 0, 1, 0, 0]], atol=1e-6
    )


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (pd.DataFrame(COLUMNS).drop(columns="town"), r"lacks the columns \['town'\]"),
        (
            pd.DataFrame(COLUMNS | {"age": [1, 2, "old", 4]}),
            "'age' of x held numbers in fit, but row 2 has old",
        ),
        (pd.DataFrame(COLUMNS | {"age": [1, np.inf, 3, 4]}), "'age' of x must be finite, but row 1"),
        (np.zeros((4, 4)), "takes a data frame"),
    ],
)
def test_incompatible_frame_raises_a_descriptive_error(x, message):
    with pytest.raises(ValueError, match=message):
        fit_and_encode(pd.DataFrame(COLUMNS), x)


def test_failed_fit_leaves_the_encoder_unfitted():
    model = nn.Sequential(nn.TableEncoder(), nn.Dense(2))
    with pytest.raises(ValueError, match="labels"):
        fit_quietly(model, pd.DataFrame(COLUMNS), [0, 1, 2, 3], validation=0.5)
    with pytest.raises(ValueError, match="TableEncoder is not fitted"):
        model.predict(pd.DataFrame(COLUMNS))


DAYS = [datetime.date(2020, 1, day) for day in (1, 2, 9)]


@parametrize_libraries
@pytest.mark.parametrize(
    ("clean", "saved"),
    [
        ([1, None, 3], ["1", "NA", "3"]),
        (np.array(DAYS, "M8[ms]"), DAYS),
        (np.array(DAYS, "M8[ms]"), list(map(str, DAYS))),
        (["Z\u00fcrich", "a", "b"], ["Zu\u0308rich", "a", "b"]),
    ],
)
def test_equivalent_column_formats_have_the_same_encoding(create_frame, clean, saved):
    clean, saved = (
        create_frame({"a": np.tile(values, 2) if isinstance(values, np.ndarray) else values * 2})
        for values in (clean, saved)
    )
    _, expected, actual = fit_and_encode(clean, clean, saved)
    assert_array_equal(actual, expected)
    assert_array_equal(fit_and_encode(saved)[1], expected)


def test_codes_match_without_leading_zeros_but_stay_distinct():
    codes = pd.DataFrame({"zip": ["012", "07", "7", "K1A"]})
    model, seen, from_integer = fit_and_encode(
        pd.concat([codes, codes], ignore_index=True), codes, pd.DataFrame({"zip": [12]})
    )
    assert_array_equal(seen, np.eye(4))
    assert_array_equal(from_integer, seen[:1])
    with pytest.raises(
        ValueError, match=r"'zip' of x has 7, which matches several categories, \['07', '7'\]"
    ):
        model.predict(pd.DataFrame({"zip": [7]}))


@pytest.mark.parametrize(
    ("values", "validation", "message"),
    [
        ([*map(str, range(200)), "unknown"], None, "and text such as 'unknown'"),
        ([*map(str, range(8)), "a", "b"], nn.Tail(0.2), "held numbers in fit, but row 8 has a"),
        ([[1], [2]], None, "'a' of x must hold scalar values"),
    ],
)
def test_column_of_ambiguous_kind_is_rejected(values, validation, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit_and_encode(pd.DataFrame({"a": values}), fit_options={"validation": validation})


@pytest.mark.parametrize(
    "values",
    [
        ["1,5", "2", "2,25"],
        ["$5", "$1,200", None],
        ["3 %", "4 %", "5 %"],
        ["2024-01-05", "01/02/2024", ""],
        ["2020:01:01 10:00:00", "2020_01_02", "2020. 01. 03."],
        ["01/31", "02/28", "03/31"],
    ],
)
def test_formatted_numbers_and_dates_need_the_categorical_argument(values):
    def fit_features(**options):
        model = nn.Sequential(nn.TableEncoder(**options), nn.Dense(1))
        model.fit(pd.DataFrame({"price": values * 2}), np.zeros(6), loss="mse", epochs=0)
        return model[0].features

    with pytest.raises(ValueError, match="'price' of x has numbers or dates as text"):
        fit_features()
    assert len(fit_features(categorical=["price"])) == 3


def test_record_input_error_suggests_a_data_frame():
    frame = pd.DataFrame({"age": [30, 40], "town": ["a", "b"]})
    model = nn.Sequential(nn.TableEncoder(), nn.Dense(1))
    model.fit(frame, [0, 1], loss="mse", verbose=False)
    for record in (frame.iloc[0], frame.iloc[0].to_dict(), frame.to_dict("records")):
        with pytest.raises(TypeError, match=r"pandas.DataFrame\(\[record\]\)"):
            model.predict(record)
