"""`Callback.on_step_end`, and the `TensorBoard` callback."""

import pickle
import struct
import sys
import threading

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import fastnn as nn
from tiny import (
    EpochCallback,
    assert_same_weights,
    create_fitted_model,
    create_mlp,
    create_tabular_data,
    fit_quietly,
)

X, Y = create_tabular_data(43)
OPTIONS = {"batch_size": 10, "shuffle": False}


class StepCallback(nn.Callback):
    def __init__(self, action, step_interval=1):
        self.action, self.step_interval = action, step_interval

    def on_step_end(self, model, step, logs):
        return self.action(model, step, logs)


def generate_batches():
    return ((X[start : start + 10], Y[start : start + 10]) for start in range(0, 43, 10))


def create_optimizer():
    return nn.Adam(nn.CosineDecay(0.05, steps=20))


@pytest.mark.parametrize("data", [(X, Y), (generate_batches, None)], ids=["arrays", "iterable"])
@pytest.mark.parametrize("micro_batch_size", [None, 4])
def test_hooks_get_the_logs_of_their_steps(data, micro_batch_size):
    reference, optimizer, expected = create_mlp(), create_optimizer(), {}
    for step, batch in enumerate([*generate_batches()] * 3, 1):
        logs = reference.train_on_batch(*batch, loss="cross_entropy", optimizer=optimizer, metrics="accuracy")
        expected[step] = pytest.approx(logs | {"learning_rate": optimizer.learning_rate(step - 1)}, rel=1e-4)
    calls = {2: {}, 5: {}}
    callbacks = [StepCallback(lambda _, step, logs, n=n: calls[n].update({step: logs}), n) for n in calls]
    options = {
        "metrics": ["accuracy", lambda *_: 0],
        "micro_batch_size": micro_batch_size,
        "callbacks": callbacks,
    }
    model = create_fitted_model(*data, optimizer=create_optimizer(), **options, **OPTIONS)
    fit_quietly(model, *data, epochs=2, **options, **OPTIONS)
    assert calls == {n: {step: expected[step] for step in range(n, 16, n)} for n in calls}


@pytest.mark.parametrize("ema_decay", [None, 0.8])
def test_hook_that_predicts_changes_no_result(ema_decay):
    callback, models = StepCallback(lambda model, *_: model.predict(X) is None, 3), []
    for callbacks in [], [callback]:
        model = create_mlp(nn.BatchNorm(), dropout=0.2)
        history = fit_quietly(model, X, Y, epochs=3, batch_size=10, ema_decay=ema_decay, callbacks=callbacks)
        models.append((model, history))
    assert_same_weights(models[0][0], models[1][0])
    assert models[0][1] == models[1][1]


def test_changes_apply_from_the_next_step():
    def change_model(model, step, _=None):
        model.optimizer.learning_rate *= 0.5
        model[0].frozen = step in (2, 3)
        model[3].bias.assign(np.full(3, step / 10))

    reference, optimizer = create_mlp(), nn.Adam(0.1)
    for step, batch in enumerate(generate_batches(), 1):
        reference.train_on_batch(*batch, loss="cross_entropy", optimizer=optimizer)
        change_model(reference, step)
    model = create_fitted_model(
        X, Y, optimizer=nn.Adam(0.1), callbacks=[StepCallback(change_model)], **OPTIONS
    )
    assert_same_weights(model, reference)


@pytest.mark.parametrize("data", [(X, Y), (generate_batches, None)], ids=["arrays", "iterable"])
def test_hook_stops_training_within_an_epoch(data):
    model, callbacks = create_mlp(), [StepCallback(lambda *_: True, 7)]
    history = fit_quietly(model, *data, epochs=9, validation=(X, Y), callbacks=callbacks, **OPTIONS)
    reference = create_fitted_model(X, Y, **OPTIONS)
    expected = fit_quietly(reference, X[:20], Y[:20], validation=(X, Y), **OPTIONS)
    assert_same_weights(model, reference)
    assert {name: values[1:] for name, values in history.items()} == expected
    assert len(fit_quietly(model, X, Y, epochs=2)["loss"]) == 2


@pytest.mark.parametrize("step", [3, 5, 7])
def test_model_saved_by_a_hook_resumes_bit_identically(step, tmp_path):
    def train_model(model):
        options = {"batch_size": 10, "micro_batch_size": 6, "ema_decay": 0.8, "optimizer": create_optimizer()}
        options |= {"callbacks": [StepCallback(lambda model, step, _: model.save(tmp_path / str(step)))]}
        metrics = [lambda targets, outputs: np.median(outputs[targets == 1])]
        return fit_quietly(model, X, Y, epochs=3 - model.epochs_trained, metrics=metrics, **options), model

    history, expected = train_model(create_mlp(dropout=0.2))
    resumed_history, model = train_model(nn.load(tmp_path / str(step)))
    assert resumed_history == {name: values[(step - 1) // 5 :] for name, values in history.items()}
    assert_same_weights(model, expected)


@pytest.mark.parametrize("interval", [0, 1.5, "epoch"])
def test_invalid_interval_is_rejected(interval):
    with pytest.raises((TypeError, ValueError), match=r"StepCallback\.step_interval must be"):
        fit_quietly(create_mlp(), X, Y, callbacks=[StepCallback(print, interval)])
    with pytest.raises((TypeError, ValueError), match="step_interval must be"):
        nn.TensorBoard("runs", step_interval=interval)


def read_events(directory):
    """A record has a 64-bit length, a checksum, an event and another checksum."""
    for path in sorted(directory.iterdir()):
        data = path.read_bytes()
        while data:
            (length,) = struct.unpack_from("<Q", data)
            yield Event.FromString(data[12 : 12 + length])
            data = data[16 + length :]


def read_scalars(directory, tag):
    events = read_events(directory)
    return {
        event.step: item.simple_value for event in events for item in event.summary.value if item.tag == tag
    }


def test_tensorboard_writes_epochs_and_steps_of_successive_fits(tmp_path):
    class Notes(nn.Callback):
        def on_epoch_end(self, model, epoch, logs):
            logs |= {"score": np.float32(epoch), "remark": "text", "array": np.array(epoch / 2)}

    directory, model, losses, step_losses = tmp_path / "runs" / "first", create_mlp(), [], {}
    recorder = StepCallback(lambda _, step, logs: step_losses.update({step: logs["loss"]}), 4)
    callback = nn.TensorBoard(directory, step_interval=4)
    losses += fit_quietly(model, X, Y, epochs=2, callbacks=[callback, Notes(), recorder], **OPTIONS)["loss"]
    losses += fit_quietly(model, X, Y, callbacks=[pickle.loads(pickle.dumps(callback))], **OPTIONS)["loss"]
    assert read_scalars(directory, "epoch/loss") == pytest.approx(dict(zip((5, 10, 15), losses, strict=True)))
    assert read_scalars(directory, "epoch/score") == {5: 1, 10: 2}
    assert read_scalars(directory, "epoch/array") == {5: 0.5, 10: 1}
    steps = read_scalars(directory, "step/loss")
    assert (list(steps), [steps[4], steps[8]]) == ([4, 8, 12], pytest.approx(list(step_losses.values())))
    assert [event.step for event in read_events(directory) if event.HasField("session_log")] == [1, 11]


def test_tensorboard_closes_its_file_after_an_exception(tmp_path):
    callbacks = [nn.TensorBoard(tmp_path), EpochCallback(lambda _, epoch: 1 / (epoch - 2) > 0)]
    with pytest.raises(ZeroDivisionError):
        fit_quietly(create_mlp(), X, Y, epochs=3, callbacks=callbacks, **OPTIONS)
    assert list(read_scalars(tmp_path, "epoch/loss")) == [5]
    assert not [thread for thread in threading.enumerate() if "tensorboardX" in type(thread).__module__]


def test_tensorboard_fails_before_training(tmp_path, monkeypatch):
    model = create_fitted_model(X, Y)
    (tmp_path / "file").touch()
    with pytest.raises(FileExistsError):
        fit_quietly(model, X, Y, callbacks=[nn.TensorBoard(tmp_path / "file")])
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(ModuleNotFoundError, match="pip install tensorboardX"):
        fit_quietly(model, X, Y, callbacks=[nn.TensorBoard(tmp_path)])
    assert_same_weights(model, create_fitted_model(X, Y))
