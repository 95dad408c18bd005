"""Forecast a monthly time series 12 months ahead with an LSTM and a causal CNN, and test on its last 20%.

The default series is CO2 at Mauna Loa (Keeling and Whorf, public domain), which statsmodels includes.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import fastnn as nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", nargs="?", help="a CSV file with a column of dates and one of values")
options = parser.parse_args()

if options.data:
    table = pd.read_csv(options.data, index_col=0, parse_dates=True)
else:
    from statsmodels.datasets import co2

    table = co2.load_pandas().data
series = table.iloc[:, 0].resample("MS").mean()
if series.isna().mean() > 0.05:
    parser.error(
        f"'data' file {options.data} has no value for {series.isna().mean():.0%} of its months, "
        "expected at most 5%: provide monthly data with ISO dates"
    )
series = series.ffill().dropna()

# A trend moves the series outside the training range, so inputs and targets are first differences.
WINDOW_LENGTH, HORIZON = 36, 12
levels, differences, split_index = series.to_numpy()[1:], np.diff(series), len(series) * 4 // 5
train_windows = nn.datasets.windows(
    differences[:split_index], differences[:split_index], length=WINDOW_LENGTH, horizon=HORIZON
)
test_windows = nn.datasets.windows(
    differences[split_index - WINDOW_LENGTH :],
    levels[split_index - WINDOW_LENGTH :],
    length=WINDOW_LENGTH,
    horizon=HORIZON,
)
origins = split_index + test_windows.starts
targets = levels[origins[:, None] + np.arange(HORIZON)]

dilated_blocks = (
    nn.Sequential(nn.Conv1D(16, 3, padding="causal", dilation=2**depth), nn.ReLU()) for depth in range(4)
)
encoders = {"LSTM": nn.LSTM(32), "CNN": nn.Sequential(*dilated_blocks, nn.Flatten())}
forecasts = {"seasonal naive": levels[origins[:, None] + np.arange(HORIZON) - 12]}
forecasts["naive with drift"] = forecasts["seasonal naive"] + 12 * differences[:split_index].mean()
for name, encoder in encoders.items():
    model = nn.Sequential(nn.Normalize(), encoder, nn.Dense(HORIZON), nn.ScaleTargets(), seed=0)
    early_stopping = nn.EarlyStopping(patience=20)
    model.fit(
        train_windows,
        loss="mse",
        optimizer=nn.Adam(3e-3),
        epochs=200,
        validation=0.15,
        callbacks=[early_stopping],
    )
    model.save(f"forecast_{name.lower()}.safetensors")
    forecasts[name] = levels[origins - 1, None] + model.predict(test_windows).cumsum(axis=1)

errors = {name: np.abs(forecast - targets).mean() for name, forecast in forecasts.items()}
print("mean absolute error:", ", ".join(f"{name} {error:.2f}" for name, error in errors.items()))
figure, ax = plt.subplots(figsize=(7, 3.5), layout="constrained")
ax.plot(series[split_index - 12 :], color="black", label="measured")
for name in ("seasonal naive", *encoders):  # one forecast per year
    yearly_forecast = forecasts[name][::HORIZON].ravel()
    ax.plot(series.index[split_index + 1 :][: len(yearly_forecast)], yearly_forecast, label=name, linewidth=1)
ax.legend()
figure.savefig("forecast.png")
