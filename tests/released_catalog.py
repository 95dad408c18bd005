"""The cases behind tests/files/catalog_0.2.0.pickle.xz. They run on fastnn 0.2.0 too, and never change."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from PIL import Image

import fastnn as nn
from fastnn.sklearn import BernoulliRBM, MLPClassifier, MLPRegressor, NetworkClassifier, NetworkRegressor

ROW_COUNT = 12


def create_values(*shape):
    return np.sin(np.arange(ROW_COUNT * np.prod(shape)) ** 1.5).reshape(ROW_COUNT, *shape).astype(np.float32)


X, SEQUENCES, IMAGES = create_values(3), create_values(6, 2), create_values(6, 6, 1)
LABELS = np.arange(ROW_COUNT) % 3
NAMES = np.array(["ant", "bee", "cow"])[LABELS]
BITS = (X > 0).astype(np.float32)
FRAME = pd.DataFrame({"size": np.where(LABELS, X[:, 0], np.nan), "name": NAMES})


def initialize_ramp(generator, shape):
    return np.linspace(-1, 1, np.prod(shape)).reshape(shape)


def compute_quartic_loss(outputs, targets):
    return (outputs - targets) ** 4


class ScaledError(nn.Loss):
    def __init__(self, scale):
        self.scale = scale

    def forward(self, outputs, targets):
        return self.scale * (outputs - targets) ** 2


class TwoHeads(nn.Model):
    """Has private state, a shared layer, an op as an attribute, and two inputs and outputs."""

    def __init__(self):
        super().__init__(seed=0)
        self.shared, self.join, self.heads = nn.Dense(2), nn.Concatenate(), [nn.Dense(3), nn.Dense(1)]
        self.activation, self._scale = nn.ops.tanh, 0.5

    def forward(self, left, right):
        hidden = self.activation(self.join((self.shared(left), self.shared(right)))) * self._scale
        return {"name": self.heads[0](hidden), "size": self.heads[1](hidden)}


class CustomSetState(nn.Model):
    """Its `__setstate__` calls no base class, since 0.2.0 had none to call."""

    def __init__(self):
        super().__init__(seed=0)
        self.dense = nn.Dense(3)

    def __setstate__(self, state):
        vars(self).update(state)

    def forward(self, x):
        return self.dense(x)


def create_lenet():
    """Periodic, frozen weights keep the compressed catalog small."""
    model = nn.models.lenet5(classes=3, seed=0)
    model.summary((28, 28, 1))
    for parameter in model.parameters().values():
        parameter.assign(np.resize(np.float32([0.1, -0.1, 0.05, -0.04, 0.02, 0.0, -0.02]), parameter.shape))
    for layer in list(model)[:-1]:
        layer.frozen = True
    return model


def create_belief_network(is_persistent):
    model = nn.DeepBeliefNetwork([3, 2], persistent=is_persistent, chains=2, seed=0)
    model.fit(BITS, NAMES, epochs=1, verbose=False)
    model.up_down(BITS, NAMES, epochs=1, verbose=False)
    return model


@dataclass
class Case:
    create_model: Callable
    x: object
    y: object = None
    create_options: Callable = dict  # for the first `fit`
    stages: tuple = ("unbuilt", "built", "trained", "interrupted")


def create_sequential(*layers):
    return nn.Sequential(*layers, seed=0)


CLASS_METRICS = [
    "accuracy",
    "balanced_accuracy",
    "roc_auc",
    "average_precision",
    "top_2_accuracy",
    "macro_f1",
]
INITIALIZERS = ["he", "glorot", "lecun", "orthogonal", "small", "tiny", initialize_ramp, np.eye(3)]

MODELS = {
    "dense": Case(
        lambda: create_sequential(
            *(nn.Normalize(), nn.GaussianNoise(0.1), nn.Dense(3, penalty=nn.L1(0.01)), nn.BatchNorm()),
            *(nn.PReLU(), nn.Dropout(0.2), nn.DropConnect(3, 0.2, penalty=nn.L2(0.01)), nn.LayerNorm()),
            nn.Highway(activation=nn.Tanh(), penalty=nn.Penalty(l1=0.01, l2=0.01)),
            nn.Residual(nn.Dense(3), nn.ELU(), shortcut=nn.Dense(3, bias=False)),
            *(nn.GELU(), nn.SiLU(), nn.LeakyReLU(0.2), nn.ActivityPenalty(l2=0.01), nn.Softmax()),
        ),
        X,
        NAMES,
        lambda: {
            "loss": nn.CrossEntropy(label_smoothing=0.1),
            "optimizer": nn.SGD(nn.StepDecay(0.05, steps=2, factor=0.8), momentum=0.9, nesterov=True),
            "metrics": [*CLASS_METRICS, nn.Precision(average="micro"), nn.Recall(average="macro")],
        },
    ),
    "initializers": Case(
        lambda: create_sequential(*(nn.Dense(3, initializer=item) for item in INITIALIZERS)),
        X,
        X,
        lambda: {"loss": compute_quartic_loss, "optimizer": nn.SGD(0.1)},
        ("unbuilt", "summarized", "built", "trained"),
    ),
    "images": Case(
        lambda: create_sequential(
            *(nn.Rescale(0.5, offset=0.1), nn.RandomFlip(), nn.RandomCrop(padding=1), nn.Conv2D(2, 2)),
            *(nn.ReLU(), nn.MaxPool2D(2), nn.ConvTranspose2D(2, 2), nn.LocallyConnected2D(1, 2)),
            *(nn.UpSample2D(), nn.AvgPool2D(2), nn.Flatten(), nn.Dense(3), nn.Sigmoid()),
            nn.SparsityPenalty(0.01),
        ),
        IMAGES,
        BITS,
        lambda: {
            "loss": nn.BinaryCrossEntropy(),
            "optimizer": nn.RMSprop(nn.CosineDecay(0.01, steps=20), momentum=0.5),
            "metrics": [nn.Accuracy(threshold=0.4), nn.F1(average="micro"), nn.IoU(average="macro")],
        },
        ("unbuilt", "summarized", "built", "trained", "interrupted"),
    ),
    "sequences": Case(
        lambda: create_sequential(
            *(nn.Conv1D(2, 2, padding="causal"), nn.Softplus(), nn.MaxPool1D(2), nn.AvgPool1D(2, stride=1)),
            *(nn.LSTM(1, return_sequences=True, bidirectional=True), nn.RNN(2, return_sequences=True)),
            *(nn.GlobalAvgPool(), nn.Dense(3), nn.ScaleTargets()),
        ),
        SEQUENCES,
        X * 5,
        lambda: {
            "loss": nn.Huber(delta=0.5),
            "optimizer": nn.AdamW(nn.OneCycle(0.01, steps=20), clip_norm=1.0),
            "metrics": ["mae", "mse", "rmse", "r2"],
        },
    ),
    "stateful": Case(
        lambda: create_sequential(nn.GRU(3, stateful=True)),
        SEQUENCES,
        X,
        lambda: {
            "loss": nn.MeanAbsoluteError(),
            "optimizer": nn.Adagrad(nn.ReduceOnPlateau(0.05, monitor="loss", patience=0, min_delta=9.0)),
        },
    ),
    "ctc": Case(
        lambda: create_sequential(nn.Reshape((4, 3)), nn.Dense(4)),
        SEQUENCES,
        [[0], [1, 2], [2]] * 4,
        lambda: {"loss": nn.CTC(), "optimizer": nn.Adam(nn.WarmUp(nn.CosineDecay(0.01, steps=20), steps=5))},
    ),
    "text": Case(
        lambda: create_sequential(nn.Vocabulary(["a", "b", "c"]), nn.Embedding(4, 3), nn.GlobalMaxPool()),
        ["a b", "b c c", "a"] * 4,
        X,
        lambda: {"loss": nn.MeanSquaredError()},
    ),
    "table": Case(
        lambda: nn.Classifier(nn.Sequential(nn.TableEncoder(), nn.Dense(2)), nn.Dense(3), seed=0),
        FRAME,
        NAMES,
        lambda: {"loss": "cross_entropy"},
        ("unbuilt", "trained"),
    ),
    "two heads": Case(
        TwoHeads,
        (X, -X),
        {"name": NAMES, "size": X[:, :1]},
        lambda: {"loss": {"name": "cross_entropy", "size": ScaledError(2.0)}, "loss_weights": {"size": 0.5}},
    ),
    "custom setstate": Case(CustomSetState, X, NAMES, lambda: {"loss": "cross_entropy"}, ("trained",)),
    "lenet": Case(
        create_lenet, create_values(28, 28, 1), LABELS, lambda: {"loss": "cross_entropy"}, ("trained",)
    ),
    "resnet": Case(
        partial(nn.models.cifar_resnet, 8, classes=3, seed=0),
        create_values(8, 8, 3),
        LABELS,
        lambda: {"loss": "cross_entropy", "optimizer": nn.SGD(0.001)},
        ("unbuilt",),
    ),
    "autoencoder": Case(partial(nn.Autoencoder, 2, sparsity=0.2, corruption=0.1, seed=0), BITS),
    "rbm": Case(partial(nn.RBM, 2, visible_units="gaussian", persistent=True, chains=2, seed=0), X),
    "hebbian": Case(partial(nn.Hebbian, seed=0), X),
    "perceptron": Case(partial(nn.Perceptron, class_count=3, seed=0), X, LABELS),
    "stack": Case(
        lambda: nn.Stack(nn.RBM(2), nn.Autoencoder(2), seed=0), BITS, stages=("unbuilt", "built", "trained")
    ),
    "unbuilt belief network": Case(partial(nn.DeepBeliefNetwork, [3, 2], seed=0), BITS, stages=("unbuilt",)),
    "belief network": Case(partial(create_belief_network, False), BITS, NAMES, stages=("built",)),
    "persistent belief network": Case(partial(create_belief_network, True), BITS, NAMES, stages=("built",)),
    "neuron": Case(partial(nn.McCullochPitts, [1, 1, -1], 1), BITS, stages=("unbuilt", "built")),
}


def train_model(model, case, **options):
    if isinstance(model, nn.McCullochPitts):  # it has no learning rule
        return {}
    if isinstance(model, nn.DeepBeliefNetwork) and case.y is not None:
        return model.up_down(case.x, case.y, epochs=1, batch_size=4, verbose=False)
    first_options = case.create_options()
    if model.optimizer is None:
        options |= first_options
    elif first_options.get("loss") is compute_quartic_loss:  # a model file cannot store a function
        options["loss"] = compute_quartic_loss
    return model.fit(case.x, case.y, epochs=2, batch_size=4, shuffle=False, verbose=False, **options)


def create_model(case, stage):
    """The writer of the catalog interrupts the training of the stage "interrupted" in its second epoch."""
    model = case.create_model()
    if stage == "built":
        model.predict(case.x)
    elif stage == "summarized":  # its parameters exist, and still hold their initializers
        model.summary(case.x.shape[1:])
    elif stage != "unbuilt":
        train_model(model, case)
    return model


def compute_model_results(model, case):
    """Return the predictions, then the logs and each parameter's first values after further training."""
    results = {}
    if case.x is not FRAME or model.optimizer is not None:  # a `TableEncoder` must be fitted first
        outputs = model.predict(case.x)
        for name, values in outputs.items() if isinstance(outputs, dict) else [("", outputs)]:
            results[f"prediction {name}"] = np.ravel(values)[:12].tolist()
    results |= {f"log {name}": values for name, values in train_model(model, case).items()}
    return results | {name: item.numpy().ravel()[:6].tolist() for name, item in model.parameters().items()}


MLP_OPTIONS = {"hidden_layer_sizes": 2, "max_iter": 2, "batch_size": 4, "shuffle": False, "random_state": 0}
ESTIMATORS = {
    "adam": (partial(MLPClassifier, **MLP_OPTIONS), NAMES),
    "sgd": (partial(MLPRegressor, "poisson", solver="sgd", **MLP_OPTIONS), LABELS),
    "lbfgs": (partial(MLPRegressor, solver="lbfgs", warm_start=True, **MLP_OPTIONS), X[:, 0]),
    "rbm": (partial(BernoulliRBM, 2, n_iter=2, batch_size=4, random_state=0), None),
    "classifier": (
        lambda: NetworkClassifier(
            create_sequential(nn.Dense(3)),
            optimizer=nn.SGD(0.1),
            callbacks=[nn.EarlyStopping(monitor="loss")],
            epochs=2,
            random_state=0,
        ),
        NAMES,
    ),
    "regressor": (
        lambda: NetworkRegressor(create_sequential(nn.Dense(1)), epochs=2, random_state=0),
        X[:, 0],
    ),
}


def create_estimator(name, stage):
    constructor, y = ESTIMATORS[name]
    return constructor().fit(X, y) if stage == "trained" else constructor()


def compute_estimator_results(estimator, name, stage):
    """Return the outputs before and after further training."""
    method = next(item for item in ("predict_proba", "predict", "transform") if hasattr(estimator, item))
    results = {"before": getattr(estimator, method)(X).ravel().tolist()} if stage == "trained" else {}
    is_partial = stage == "trained" and hasattr(estimator, "partial_fit")
    (estimator.partial_fit if is_partial else estimator.fit)(X, ESTIMATORS[name][1])
    return results | {"after": getattr(estimator, method)(X).ravel().tolist()}


def apply_optimizer_steps(model, optimizer):
    parameters = model.trainable_parameters()
    for _ in range(2):
        _, gradients = nn.value_and_grad(lambda _: nn.ops.mse(model(X), X))(parameters)
        optimizer.step(parameters, gradients)
    return model.predict(X).ravel().tolist()


def create_callbacks():
    return [
        nn.Callback(),
        nn.EarlyStopping(monitor="loss"),
        nn.Checkpoint("checkpoint", monitor="loss"),
        nn.CSVLog("log.csv"),
        nn.GradientNorms(),
    ]


def create_other_objects(directory):
    """Return what else a user may pickle. `directory` must be the working directory, and gets some files."""
    for index, name in enumerate(["ant", "bee"]):
        (directory / "images" / name).mkdir(parents=True)
        Image.new("L", (2, 2), 100 * index).save(directory / "images" / name / "0.png")
    images, callbacks = nn.datasets.ImageFolder("images", size=2, channels=1), create_callbacks()
    image_model = create_sequential(nn.Flatten(), nn.Dense(2))
    history = image_model.fit(images, loss="cross_entropy", callbacks=callbacks, verbose=False)
    loop_model, optimizer = create_sequential(nn.Dense(3)), nn.Adam(nn.StepDecay(0.1, steps=3))
    loop_model.predict(X)
    apply_optimizer_steps(loop_model, optimizer)
    return {
        "unused callbacks": create_callbacks(),
        "callbacks": callbacks,
        "history": history,
        "images": images,
        "image model": image_model,
        "windows": nn.datasets.windows(X, LABELS, length=3),
        "tail": nn.Tail(0.25, gap=1),
        "custom loop": (loop_model, optimizer),
        "restarts": nn.random_restarts(
            lambda seed: nn.Sequential(nn.Dense(3), seed=seed), X, X, loss="mse", restarts=1, verbose=False
        ),
    }
