"""The data and classes that tests/files/models_0.2.0.pickle was written with. Never change them."""

import numpy as np
import pandas as pd

import fastnn as nn

X = np.sin(np.arange(120.0)).reshape(30, 4)
Y = np.arange(30) % 3
INPUTS = {
    "dense": X,
    "table": pd.DataFrame({"size": X[:, 0], "town": np.array(["Bern", "Lima", "Oslo"])[Y]}),
    "text": ["a b", "b c c", "a"] * 10,
    "custom": X,
    "perceptron": X,
}


class Scaled(nn.Model):
    def __init__(self, units):
        super().__init__(seed=0)
        self.dense, self._scale = nn.Dense(units), 1.0

    def forward(self, x):
        return self.dense(x) * self._scale


def continue_training(name, model):
    model.fit(INPUTS[name], np.array(["a", "b", "c"])[Y], batch_size=8, verbose=False)
    return model.predict_proba(INPUTS[name])
