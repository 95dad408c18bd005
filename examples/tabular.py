"""Predict whether income exceeds $50,000 on the Adult census dataset.

The data is by Becker and Kohavi: https://archive.ics.uci.edu/dataset/2.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import RocCurveDisplay
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

import fastnn as nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the directory with adult.data and adult.test")
options = parser.parse_args()

COLUMNS = "age work weight education years marriage job family race sex gain loss hours country income"


def load_split(name: str) -> tuple[pd.DataFrame, pd.Series]:
    """Return features and labels from file `name`. adult.test has a comment, and labels ending in '.'."""
    table = pd.read_csv(options.data / name, names=COLUMNS.split(), comment="|", skipinitialspace=True)
    return table.drop(columns="income"), table["income"].str.rstrip(".")


(x, y), (x_test, y_test) = load_split("adult.data"), load_split("adult.test")
model = nn.Sequential(
    nn.TableEncoder(missing=["?"]), nn.Dense(128), nn.ReLU(), nn.Dropout(0.3), nn.Dense(1), seed=0
)
model.fit(
    x,
    y,
    loss="binary_cross_entropy",
    class_weight="balanced",
    epochs=50,
    batch_size=128,
    validation=0.1,
    metrics=["roc_auc", "balanced_accuracy"],
    callbacks=[nn.EarlyStopping(monitor="val_roc_auc")],
)
model.save("tabular.safetensors")

figure, ax = plt.subplots()
probabilities = model.predict_proba(x_test)[:, 1]
curves = {"fastnn": RocCurveDisplay.from_predictions(y_test == ">50K", probabilities, name="fastnn", ax=ax)}
x_encoded, x_test_encoded = (model.predict(table, layer=0) for table in (x, x_test))
baselines = {
    "scikit-learn's MLP": MLPClassifier(early_stopping=True, random_state=0),
    "SVM": SVC(class_weight="balanced"),
    "gradient boosting": HistGradientBoostingClassifier(random_state=0),
}
for name, baseline in baselines.items():
    curves[name] = RocCurveDisplay.from_estimator(
        baseline.fit(x_encoded, y == ">50K"), x_test_encoded, y_test == ">50K", name=name, ax=ax
    )
roc_aucs = {name: curve.roc_auc for name, curve in curves.items()}
print("test ROC AUC:", ", ".join(f"{name} {roc_auc:.3f}" for name, roc_auc in roc_aucs.items()))
figure.savefig("tabular.png")
