"""Time indexes, missing values and the zero horizon in `windows`."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import fastnn as nn
from fastnn.datasets import text_windows, windows
from tiny import create_fitted_model

STEPS = np.arange(20)
DATES = pd.date_range("2023-12-25", periods=20)
SHUFFLED = np.random.default_rng(0).permutation(20)
SERIES = pd.Series(STEPS, DATES)
INDEXES = {
    "datetime": DATES,
    "time zone": DATES.tz_localize("Asia/Tokyo"),
    "period": DATES.to_period(),
    "timedelta": DATES - DATES[0],
    "date objects": pd.Index(DATES.date),
    "ISO text": DATES.strftime("%Y-%m-%d"),
    "US text": DATES.strftime("%m/%d/%Y"),
    "year": pd.Index(2000 + STEPS, name="Year"),
    "level": pd.MultiIndex.from_product([["a"], DATES]),
    "two levels": pd.MultiIndex.from_arrays([DATES.year, DATES], names=["year", "day"]),
}


def list_steps(data):
    return [np.append(window, target).tolist() for window, target in data]


EXPECTED = list_steps(windows(STEPS, STEPS, length=3))


@pytest.mark.parametrize("rows", [STEPS[::-1], SHUFFLED], ids=["descending", "shuffled"])
@pytest.mark.parametrize("name", INDEXES)
def test_rows_are_sorted_by_the_time_index(name, rows):
    ordered = pd.Series(STEPS, INDEXES[name])
    series = ordered.iloc[rows]
    for x, y in [
        (series, series),
        (series.to_frame(), rows),
        (rows, series),
        (ordered, series),
        (series, ordered),
    ]:
        assert list_steps(windows(x, y, length=3)) == EXPECTED


@pytest.mark.parametrize("frame_type", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("time_zone", [None, "Europe/Paris"])
def test_rows_are_sorted_by_the_only_datetime_column(frame_type, time_zone):
    frame = frame_type({"time": list(DATES.tz_localize(time_zone)[SHUFFLED]), "value": SHUFFLED})
    assert list_steps(windows(frame, frame["value"], length=3)) == EXPECTED


def test_each_group_is_sorted_separately():
    frame = pd.DataFrame(
        {"value": np.append(SHUFFLED, STEPS[::-1] + 100), "store": np.repeat(["b", "a"], 20)}
    )
    frame.index = DATES[frame["value"] % 100]
    actual = list_steps(windows(frame[["value"]], frame["value"], length=3, groups=frame["store"]))
    assert actual == EXPECTED + (np.array(EXPECTED) + 100).tolist()
    with pytest.raises(ValueError, match=r"ambiguous.*groups="):
        windows(frame["value"], frame["value"], length=3)


def test_groups_are_aligned_by_the_time_index():
    groups = (SERIES >= 5)[::-1]
    assert windows(SERIES, SERIES, length=3, groups=groups).starts.tolist() == [0, 1, *range(5, 17)]


@pytest.mark.parametrize("index", [SHUFFLED, DATES, DATES[STEPS // 2]], ids=["labels", "dates", "repeats"])
def test_ordered_rows_remain_views(index):
    series = pd.Series(STEPS, index)
    data = windows(series, series, length=3)
    assert list_steps(data) == EXPECTED
    assert np.shares_memory(data[0][0], series.to_numpy())


def test_targets_may_be_ahead_of_inputs_but_not_behind():
    assert list_steps(windows(SERIES[:-4], SERIES[4:], length=2))[0] == [0, 1, 6]
    with pytest.raises(ValueError, match="different time indexes"):
        windows(SERIES[4:], SERIES[:-4], length=2)


def test_permuted_row_labels_are_rejected():
    series = pd.Series(STEPS)
    with pytest.raises(ValueError, match="index of y has the labels of x in another order"):
        windows(series, series.iloc[SHUFFLED], length=3)


def test_missing_time_is_rejected():
    with pytest.raises(ValueError, match="x has a missing time in row 2"):
        windows(SERIES.set_axis(DATES.where(STEPS != 2)), STEPS, length=3)


@pytest.mark.parametrize("argument", ["x", "y", "groups"])
@pytest.mark.parametrize(
    "values",
    [
        [1, 1, 1, None],
        ["a", "a", "a", np.nan],
        pd.Series([1, 1, 1, None], dtype="Int64"),
        pd.Series([True, True, True, None], dtype="boolean"),
        pd.Series(["a", "a", "a", None], dtype="string"),
        pd.Series(["a", "a", "a", None], dtype="category"),
        pl.Series(["a", "a", "a", None]),
        np.array([1, 1, 1, "NaT"], "m8[s]"),
        np.ma.array([1, 1, 1, 1], mask=[0, 0, 0, 1]),
    ],
)
def test_missing_values_are_rejected(argument, values):
    with pytest.raises((TypeError, ValueError), match=rf"\b{argument} (must|cannot|has)"):
        windows(**{"x": STEPS[:4], "y": STEPS[:4], argument: values}, length=1)


def test_missing_tokens_are_rejected():
    with pytest.raises(ValueError, match="row 2 has nan"):
        text_windows([1, 2, np.nan, 3], length=2)


def test_64_bit_values_are_not_rounded():
    series = (SERIES + 1.7e9 + 0.001)[::-1]
    assert_array_equal(windows(series, series, length=2)[0][0][:, 0], STEPS[:2] + 1.7e9 + 0.001, strict=True)


def test_zero_horizon_pairs_a_window_with_its_last_label():
    labels = np.where(STEPS % 2, "odd", "even")
    data = windows(STEPS, labels, length=3, horizon=0, groups=STEPS // 10)
    last_steps = [*range(2, 10), *range(12, 20)]
    assert [(window[-1, 0], label) for window, label in data] == [(step, labels[step]) for step in last_steps]
    training_rows, validation_rows = data._split_validation(0.25)
    assert data.starts[training_rows].tolist() == [0, 1, 2, 3, 10, 11, 12, 13]
    assert data.starts[validation_rows].tolist() == [6, 7, 16, 17]
    assert create_fitted_model(data, None, nn.Sequential(nn.GRU(2), nn.Dense(2))).classes.tolist() == [
        "even",
        "odd",
    ]
