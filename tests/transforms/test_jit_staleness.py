"""A function under `jit` follows every change to what it reads, and compiles only when it must."""

import gc
import threading
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastnn as nn
from compiled_steps import Learner, X, Y, assert_same_weights, create_mlp, keep_eager
from fastnn import ops

SCALE = 1.0

# Each change, and whether it needs a new Program.
CHANGES = {
    "attribute": (lambda learner: setattr(learner, "loss_scale", 3.0), True),
    "unread attribute": (lambda learner: setattr(learner, "episode_count", 3), False),
    "dropout rate": (lambda learner: setattr(learner.model[1], "rate", 0.7), True),
    "frozen layer": (lambda learner: setattr(learner.model[0], "frozen", True), True),
    "trainable flag": (lambda learner: setattr(learner.model[0].bias, "trainable", False), True),
    "adapters": (lambda learner: learner.model.add_lora(rank=2), True),
    "model": (lambda learner: setattr(learner, "model", create_mlp(seed=5)), True),
    "optimizer": (lambda learner: setattr(learner, "optimizer", nn.SGD(0.1)), True),
    "clipping": (lambda learner: setattr(learner.optimizer, "clip_norm", 0.01), True),
    "weight decay": (lambda learner: setattr(learner.optimizer, "weight_decay", 0.5), True),
    "weights": (
        lambda learner: learner.model.load_state_dict(create_mlp(nn.Tanh(), seed=5).state_dict()),
        False,
    ),
    "fit": (lambda learner: learner.model.fit(X, Y, loss="cross_entropy", verbose=False), False),
    "learning rate": (lambda learner: setattr(learner.optimizer, "learning_rate", 0.5), False),
    "beta": (lambda learner: setattr(learner.optimizer, "beta1", 0.5), False),
    "schedule": (lambda learner: setattr(learner.optimizer, "learning_rate", nn.WarmUp(0.1, steps=4)), False),
    "schedule setting": (lambda learner: setattr(learner.optimizer.learning_rate, "final", 0.5), False),
}


@pytest.mark.parametrize(("apply_change", "needs_compilation"), CHANGES.values(), ids=CHANGES)
def test_change_applies_from_the_next_call(apply_change, needs_compilation):
    learners = [
        Learner(transform, nn.Dropout(0.2), optimizer=nn.Adam(nn.CosineDecay(0.01, steps=20)))
        for transform in (nn.jit, keep_eager)
    ]
    for learner in learners:
        learner.model.fit(X, Y, loss="cross_entropy", verbose=False)
        learner.train(6)
        apply_change(learner)
        learner.train(6)
    assert_same_weights(learners[0].model, learners[1].model)
    assert learners[0].step.compile_count == 1 + needs_compilation


def test_globals_closures_and_captured_arrays_are_read_anew(monkeypatch):
    offset, table, settings = 0.0, np.zeros(1000, np.float32), {"power": 1}
    function = nn.jit(lambda x: (x * SCALE + offset + ops.sum(table)) ** settings["power"])
    assert [function(1.0), function(1.0)] == [1, 1]
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert function(1.0) == 2
    offset = 1.0
    assert function(1.0) == 3
    table[5] = 1
    assert function(1.0) == 4
    settings["power"] = 2
    assert function(1.0) == 16


def test_custom_schedule_is_called_at_every_step():
    rates = {"current": 1.0}

    class ExternalRate(nn.Schedule):
        def __call__(self, step):
            return rates["current"]

    weight, optimizer = nn.Parameter(()), nn.SGD(ExternalRate())
    take_step = nn.jit(lambda: optimizer.step(weight, -1.0))
    for rates["current"] in (1.0, 2.0, 4.0, 8.0):
        take_step()
    assert weight.numpy() == 15
    rates["current"] = -1.0
    with pytest.raises(ValueError, match="negative or not finite"):
        take_step()
    assert weight.numpy() == 15


class Agent(nn.Model):
    def __init__(self, scale):
        self.dense, self.sgd = nn.Dense(1), nn.SGD(0.1)
        self.scale, self.exploration_rate, self.rewards = scale, 1.0, []

    def forward(self, x):
        return self.dense(x)

    @nn.jit
    def learn(self, x):
        parameters = self.parameters()
        self.sgd.step(parameters, nn.value_and_grad(lambda _: ops.mean(self(x) ** 2))(parameters)[1])
        return x * self.scale


def test_method_compiles_once_for_each_instance_and_ignores_its_counters():
    agents, compile_count = [Agent(2.0), Agent(3.0)], Agent.learn.compile_count
    for agent in agents * 3:
        assert_array_equal(agent.learn(X), X * agent.scale)
        agent.exploration_rate *= 0.9
        agent.rewards.append(1.0)
        agent.sgd.learning_rate *= 0.9
    assert Agent.learn.compile_count == compile_count + 2


def test_deleting_an_instance_frees_it_and_its_weights():
    agent = Agent(2.0)
    agent.learn(X)
    references = [weakref.ref(agent), weakref.ref(agent.dense.weight)]
    del agent
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_compilation_at_every_call_gives_a_warning_that_names_the_variable():
    function = nn.jit(lambda x: x * temperature)
    for temperature in range(31):
        assert function(1.0) == temperature
    temperature = 31
    with pytest.warns(RuntimeWarning, match="last 32 calls, since 'temperature' changed"):
        function(1.0)


def test_first_calls_on_many_live_objects_give_no_warning():
    function, weights = nn.jit(lambda weight: weight * 2), [nn.Parameter((), index) for index in range(33)]
    assert list(map(function, weights)) == list(range(0, 66, 2))


def test_step_is_rejected_while_another_thread_trains_the_model():
    learner, errors = Learner(nn.jit), []
    learner.train(3)

    def take_step():
        try:
            learner.train(1)
        except RuntimeError as error:
            errors.append(str(error))

    class StepInThread(nn.Callback):
        def on_epoch_end(self, model, epoch, logs):
            thread = threading.Thread(target=take_step)
            thread.start()
            thread.join()

    learner.model.fit(X, Y, loss="cross_entropy", callbacks=[StepInThread()], verbose=False)
    assert len(errors) == 1
    assert "is being trained by another thread" in errors[0]


def test_concurrent_steps_are_serialized_and_predictions_see_whole_steps():
    model = nn.Sequential(nn.Dense(64))
    model.predict(np.ones((1, 64)))
    for parameter in model.parameters().values():
        parameter.assign(np.zeros(parameter.shape))
    parameters, optimizer = model.parameters(), nn.SGD(1.0)
    gradients = {"0.weight": np.ones((64, 64)), "0.bias": np.full(64, -64.0)}
    take_step = nn.jit(lambda: optimizer.step(parameters, gradients))
    threads = [threading.Thread(target=lambda: [take_step() for _ in range(300)]) for _ in range(2)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        assert not model.predict(np.ones((1, 64))).any()
    assert_array_equal(parameters["0.weight"].numpy(), -600)
