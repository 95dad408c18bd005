import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import fastnn as nn
from fastnn.datasets import windows
from tiny import assert_same_weights, create_fitted_model, generate_normal

small_sizes = st.integers(1, 4)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=4), small_sizes, small_sizes, small_sizes)
def test_windows_stay_in_their_group_and_validation_shares_no_step_with_training(
    group_lengths, length, horizon, stride
):
    groups = np.repeat(np.arange(len(group_lengths) + 1), [*group_lengths, 40])
    time = np.arange(len(groups))
    data = windows(time, time, length=length, horizon=horizon, stride=stride, groups=groups)
    group_starts = np.searchsorted(groups, groups)
    expected_starts = [
        start
        for start in time[: 1 - length - horizon]
        if groups[start] == groups[start + length + horizon - 1]
        and (start - group_starts[start]) % stride == 0
    ]
    spans = [np.append(*item).tolist() for item in data]
    assert spans == [list(range(start, start + length + horizon)) for start in expected_starts]
    assert np.shares_memory(data[0][0], time)
    training_steps, validation_steps = (
        {step for row in rows for step in spans[row]} for rows in data._split_validation(0.2)
    )
    assert all(
        step < validation_step
        for step in training_steps
        for validation_step in validation_steps
        if groups[step] == groups[validation_step]
    )
    assert (
        set(groups[list(validation_steps)])
        <= set(groups[list(training_steps)])
        == set(groups[expected_starts])
    )
    assert groups[-1] in groups[list(validation_steps)]


@pytest.mark.parametrize("groups", [None, np.arange(60) // 25], ids=["one series", "groups"])
def test_training_on_windows_matches_copies_and_validates_on_the_tail(groups):
    x = pd.DataFrame(generate_normal(60, 2))
    data = windows(x, x[0], length=5, horizon=2, stride=2, groups=groups)
    inputs, targets = map(np.array, zip(*data, strict=True))
    training_rows, validation_rows = data._split_validation(0.25)
    model, reference = (nn.Sequential(nn.Normalize(), nn.GRU(3), nn.Dense(2), seed=0) for _ in "ab")
    history = model.fit(data, loss="mse", validation=0.25, verbose=False)
    create_fitted_model(inputs[training_rows], targets[training_rows], reference, loss="mse")
    assert_same_weights(model, reference)
    assert history["val_loss"] == [
        reference.evaluate(inputs[validation_rows], targets[validation_rows])["loss"]
    ]
    assert_array_equal(model.predict(data), reference.predict(inputs))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 8}, "require 9 steps, but the longest series has 8"),
        ({"groups": list("aabbaabb")}, "'a' at row 4"),
        ({"y": np.arange(7)}, "one entry per time step"),
        ({"x": [0, 1, 2, np.nan, 4, 5, 6, 7]}, "row 3 has nan"),
    ],
)
def test_invalid_series_error_names_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        windows(**{"x": np.arange(8), "y": np.arange(8), "length": 1, **options})


def test_reordered_columns_and_slices_are_rejected():
    frame = pd.DataFrame(generate_normal(20, 2), columns=["a", "b"])
    model = nn.Sequential(nn.GRU(2), nn.Dense(1))
    model.fit(data := windows(frame, frame["a"], length=3), loss="mse", verbose=False)
    with pytest.raises(ValueError, match=r"pass x\[\['a', 'b'\]\]"):
        model.predict(windows(frame[["b", "a"]], frame["a"], length=3))
    with pytest.raises(TypeError, match="slice the series"):
        data[:10]
