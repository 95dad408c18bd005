"""Wrote catalog_0.2.0.pickle.xz, with fastnn 0.2.0 and tests/ on PYTHONPATH. Never regenerate the catalog."""

import contextlib
import io
import lzma
import pickle
import signal
import tempfile
from pathlib import Path
from unittest import mock

import joblib

import fastnn as nn
import released_catalog as cases
from fastnn.base.config import Configured
from fastnn.training import runs


def create_interrupted_model(case):
    model, execute = case.create_model(), runs.Run.execute

    def execute_and_interrupt(run, *args, first_step, **kwargs):
        outcome = execute(run, *args, first_step=first_step, **kwargs)
        if first_step == 3:
            signal.raise_signal(signal.SIGINT)
        return outcome

    signal.signal(signal.SIGINT, signal.default_int_handler)
    with (
        mock.patch.object(runs, "RUN_SECONDS", 0),
        mock.patch.object(runs.Run, "execute", execute_and_interrupt),
        contextlib.suppress(KeyboardInterrupt),
    ):
        cases.train_model(model, case)
    assert model._training.position.rows_done
    return model


def create_model_entry(case, stage):
    model = create_interrupted_model(case) if stage == "interrupted" else cases.create_model(case, stage)
    entry = {"pickle": pickle.dumps(model)}
    with contextlib.suppress(TypeError):  # it holds a function
        model.save("model")
        entry["file"] = Path("model").read_bytes()
    return entry | {"results": cases.compute_model_results(pickle.loads(entry["pickle"]), case)}


def create_estimator_entry(name, stage):
    estimator, buffer = cases.create_estimator(name, stage), io.BytesIO()
    joblib.dump(estimator, buffer)
    entry = {"pickle": pickle.dumps(estimator), "joblib": buffer.getvalue()}
    return entry | {"results": cases.compute_estimator_results(estimator, name, stage)}


def create_catalog():
    objects = cases.create_other_objects(Path.cwd())
    packages = (nn, nn.ops, nn.datasets, nn.models, nn.plot, nn.sklearn)
    return {
        "models": {
            (name, stage): create_model_entry(case, stage)
            for name, case in cases.MODELS.items()
            for stage in case.stages
        },
        "estimators": {
            (name, stage): create_estimator_entry(name, stage)
            for name in cases.ESTIMATORS
            for stage in ("unbuilt", "trained")
        },
        "objects": pickle.dumps(objects),
        "profile": pickle.dumps(
            cases.create_sequential(nn.Dense(1)).profile(cases.X, cases.X[:, :1], loss="mse")
        ),
        "custom loop results": cases.apply_optimizer_steps(*objects["custom loop"]),
        "exports": {
            (package.__name__, name): pickle.dumps(getattr(package, name))
            for package in packages
            for name in package.__all__
            if callable(getattr(package, name))
        },
        "class names": sorted(Configured._builtins),
    }


if __name__ == "__main__":
    assert nn.__version__ == "0.2.0"
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        catalog = create_catalog()
    Path(__file__).with_name("catalog_0.2.0.pickle.xz").write_bytes(lzma.compress(pickle.dumps(catalog)))
