# ruff: noqa: PLW0108  (each lambda is the user code under test)
import argparse
import array
import collections
import contextlib
import contextvars
import dataclasses
import functools
import gc
import itertools
import logging
import multiprocessing
import operator
import os
import re
import sys
import threading
import tracemalloc
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastnn as nn
from fastnn import _native
from fastnn.execution.mutation_guard import MutationGuard
from fastnn.graph.trace import Trace
from guarded import Apply, X, is_detected, record_layer


@dataclasses.dataclass
class Config:
    scale: object = 1.0
    unused: object = 0

    @property
    def doubled(self):
        return 2 * self.scale

    def get_scale(self):
        return self.scale


@dataclasses.dataclass(slots=True)
class SlottedConfig:
    scale: float = 1.0


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


class Proxy:
    def __init__(self, target):
        self._target = target

    def __getattr__(self, name):
        return getattr(self._target, name)


def create_local():
    local = threading.local()
    local.scale = 1.0
    return local


def create_module():
    module = types.ModuleType("user_settings")
    module.scale = 1.0
    return module


def create_function():
    def function():
        pass

    function.scale = 1.0
    return function


def create_script(source, **variables):
    """Return the globals of a script that defines the function `read`."""
    namespace = {"__name__": "user_script", "np": np, "nn": nn, **variables}
    exec(source, namespace)
    return namespace


@pytest.mark.parametrize(
    "create",
    [
        Config,
        SlottedConfig,
        create_local,
        create_module,
        create_function,
        lambda: types.SimpleNamespace(scale=1.0),
        lambda: argparse.Namespace(scale=1.0),
        lambda: type("Settings", (), {"scale": 1.0}),
        lambda: type("Settings", (), {"scale": 1.0})(),
        lambda: Proxy(Config(scale=1.0)),
    ],
)
@pytest.mark.parametrize(
    "expression", ["config.scale", "getattr(config, 'scale', 0)", "getattr(config, name)"]
)
def test_attribute_change_is_detected(create, expression):
    config = create()
    script = create_script(f"read = lambda: {expression}", config=config, name="scale")
    assert is_detected(Apply(script["read"]), lambda: setattr(config, "scale", 2.0))


@pytest.mark.parametrize(
    "expression",
    [
        "config.doubled",
        "config.get_scale()",
        "method()",
        "vars(config)[name]",
        "config.__dict__[name]",
        "dataclasses.asdict(nested)[name][name]",
        "dataclasses.astuple(config)[0]",
        "operator.attrgetter('scale.scale')(nested)",
        "operator.attrgetter(f'{name}.{name}')(nested)",
        "functools.reduce(getattr, [name, name], nested)",
        "sum(item.scale for item in [config])",
        "reference().scale",
        "proxy.scale",
        "cached().scale",
        "float(config == other)",
        "globals()['config'].scale",
        "eval('config.scale')",
    ],
)
def test_indirect_read_is_detected(expression):
    config = Config()
    cached = functools.cache(functools.partial(operator.getitem, [config], 0))
    cached.__module__ = "user_script"
    cached()
    variables = {"config": config, "nested": Config(config), "other": Config(), "name": "scale"}
    variables |= {
        "method": config.get_scale,
        "reference": weakref.ref(config),
        "proxy": weakref.proxy(config),
    }
    variables |= {"cached": cached, "dataclasses": dataclasses, "operator": operator, "functools": functools}
    script = create_script(f"read = lambda: {expression}", **variables)
    assert is_detected(Apply(script["read"]), lambda: setattr(config, "scale", 2.0))


@pytest.mark.parametrize(
    ("setup", "expression", "mutation"),
    [
        ("value = 1.0", "value", "value = 2.0"),
        ("value = 0.0", "value", "value = -0.0"),
        ("value = 1.0", "value", "del value"),
        ("", "abs(-1.0)", "abs = float"),
        ("def helper(): return 1.0", "helper()", "def helper(): return 2.0"),
        ("def helper(): return 1.0", "helper()", "helper.__code__ = (lambda: 2.0).__code__"),
        ("def helper(a=1.0): return a", "helper()", "helper.__defaults__ = (2.0,)"),
        ("value = [1.0]\ndef helper(*, a=value): return a[0]", "helper()", "value[0] = 2.0"),
        ("value = [1.0]; helper = functools.partial(sum, value)", "helper()", "value.append(1.0)"),
        ("value = {'a': {'b': [1.0]}}", "value['a']['b'][0]", "value['a']['b'][0] = 2.0"),
        ("value = {}", "value.get('a', 1.0)", "value['a'] = 2.0"),
        ("value = {'a': 1.0}", "sum(value.values())", "value['b'] = 2.0"),
        ("value = ([1.0],)", "value[0][0]", "value[0][0] = 2.0"),
        ("value = {1}", "len(value)", "value.add(2)"),
        ("value = collections.deque([1.0])", "value[-1]", "value.append(2.0)"),
        ("value = collections.OrderedDict(a=1, b=2)", "[*value.values()][0]", "value.move_to_end('a')"),
        ("value = collections.defaultdict(float)", "value['a']", "value['a'] = 2.0"),
        ("value = collections.ChainMap({'a': 1.0})", "value['a']", "value['a'] = 2.0"),
        ("value = collections.UserDict(a=1.0)", "value['a']", "value['a'] = 2.0"),
        ("value = AttributeDict(a=1.0)", "value.a", "value['a'] = 2.0"),
        ("base = {'a': 1.0}; value = types.MappingProxyType(base)", "value['a']", "base['a'] = 2.0"),
        ("value = bytearray(1)", "value[0]", "value[0] = 2"),
        ("value = array.array('d', [1.0])", "value[0]", "value[0] = 2.0"),
        ("value = multiprocessing.Value('d', 1.0)", "value.value", "value.value = 2.0"),
        ("value = multiprocessing.Array('d', [1.0])", "value[0]", "value[0] = 2.0"),
        ("helper = functools.lru_cache(lambda size: np.ones(size))", "helper(2)", "helper.cache_clear()"),
        ("helper = functools.lru_cache(lambda size: np.ones(size))", "helper(2)", "helper(2)[0] = 2.0"),
        (
            "def helper():\n match value:\n  case Config(a): return a\nvalue = Config()",
            "helper()",
            "value.scale = 2.0",
        ),
        ("value = threading.Event()", "float(value.is_set())", "value.set()"),
        ("value = contextvars.ContextVar('value', default=1.0)", "value.get()", "value.set(2.0)"),
        ("value = np.ones(4)", "value[0]", "value[0] = 2.0"),
        ("value = np.ones(4000)", "value[-1]", "value[-1] = 2.0"),
        ("value = np.ones(4000)", "value[:2]", "value[1] = 2.0"),
        ("value = np.ones(4000)", "value.sum()", "value[7] = 2.0"),
        ("value = np.ones(4000)", "np.sum(value)", "value[7] = 2.0"),
        ("value = np.ones(4000)", "nn.ops.sum(value * 2)", "value[7] = 2.0"),
        ("value = np.ones(4000)", "nn.ops.sum(value) * np.max(value)", "value[7] = 2.0"),
        ("value = np.ones(4000)", "nn.ops.sum(value)", "value = np.ones(4000)"),
        ("value = np.ones(4000)", "value.shape[0]", "value.resize((2, 2000), refcheck=False)"),
        ("base = np.ones((4, 4)); value = base[::2, ::-2]", "value.sum()", "base[2, 1] = 2.0"),
        ("value = np.ones((4, 3)).T", "value.sum()", "value[2, 1] = 2.0"),
        ("value = np.array([Config()])", "value[0].scale", "value[0].scale = 2.0"),
        ("value = np.ma.array([1.0, 2.0], mask=[0, 0])", "value.sum()", "value[0] = np.ma.masked"),
        ("value = Config()", "float(hasattr(value, 'extra'))", "value.extra = 1"),
        ("value = Config()", "value.scale", "value.__dict__ = {'scale': 2.0}"),
        ("value = nn.Dense(2)", "value(np.ones((1, 2)))", "value.frozen = True"),
        ("value = nn.Sequential(nn.Dropout(0.1))", "value(np.ones((1, 2)))", "value.layers[0].rate = 0.2"),
        ("value = [1.0]", "len(value)", "value.append(1.0)"),
        ("value = nn.Parameter((2,))", "value", "value.trainable = False"),
    ],
)
def test_global_change_is_detected(setup, expression, mutation):
    modules = (array, collections, contextvars, functools, multiprocessing, threading, types)
    variables = {module.__name__: module for module in modules}
    source = f"{setup}\nread = lambda: {expression}"
    script = create_script(source, Config=Config, AttributeDict=AttributeDict, **variables)
    assert is_detected(Apply(script["read"]), lambda: exec(mutation, script))


@pytest.mark.parametrize(
    ("setup", "expression", "mutation"),
    [
        ("value = 1.0", "value", "epoch = 3"),
        ("value = 1.5", "value", "value = float('1.5')"),
        ("value = [1.0]", "sum(value)", "value = [1.0]"),
        ("value = Config()", "value.scale", "value.unused = 3"),
        ("value = Config()", "getattr(value, 'scale', None)", "value.unused = 3"),
        ("value = {'a': 1.0}", "value['a']", "value['step'] = 3"),
        ("value = np.ones(4000)", "value.shape[0]", "value[7] = 2.0"),
        ("value = np.ones(4000)", "len(value)", "value[7] = 2.0"),
        ("value = [1.0]", "len(value)", "value[0] = 2.0"),
        ("value = np.ones(4000)", "nn.ops.sum(value)", "value[7] = 2.0"),
    ],
)
def test_irrelevant_change_keeps_guard_valid(setup, expression, mutation):
    script = create_script(f"{setup}\nread = lambda: {expression}", Config=Config)
    assert not is_detected(Apply(script["read"]), lambda: exec(mutation, script))


@pytest.mark.parametrize(
    "read", [lambda: os.environ.get("FASTNN_TEST", "1"), lambda: os.getenv("FASTNN_TEST", "1")]
)
def test_environment_change_is_detected(read, monkeypatch):
    assert is_detected(Apply(lambda: float(read())), lambda: monkeypatch.setenv("FASTNN_TEST", "2"))


def test_data_frame_change_is_detected():
    frame = pytest.importorskip("pandas").DataFrame({"scale": [1.0, 2.0]})
    assert is_detected(Apply(lambda: frame["scale"].sum()), lambda: operator.setitem(frame.iloc, (0, 0), 3.0))


def test_change_in_module_imported_by_forward_is_detected(monkeypatch):
    monkeypatch.setitem(sys.modules, "user_settings", module := create_module())
    script = create_script("def read():\n from user_settings import scale\n return scale")
    assert is_detected(Apply(script["read"]), lambda: setattr(module, "scale", 2.0))


@pytest.mark.parametrize(
    "mutate",
    [
        lambda layer, base: setattr(base, "scale", 2.0),
        lambda layer, base: setattr(type(layer), "scale", 2.0),
        lambda layer, base: setattr(layer, "scale", 2.0),
        lambda layer, base: setattr(base, "forward", lambda self, x: x),
        lambda layer, base: setattr(type(layer), "forward", lambda self, x: x),
        lambda layer, base: setattr(layer, "__class__", base),
    ],
)
def test_class_change_is_detected(mutate):
    class Base(nn.Layer):
        scale = 1.0

        def forward(self, x):
            return x * self.scale

    class Derived(Base):
        def forward(self, x):
            return super().forward(x) + 1

    layer = Derived()
    assert is_detected(nn.Sequential(layer), lambda: mutate(layer, Base))


@pytest.mark.parametrize("is_class", [False, True])
def test_closure_of_loss_is_covered_with_earlier_recordings(is_class):
    scale, config = 1.0, Config()

    class ScaledLoss(nn.Loss):
        def forward(self, outputs, targets):
            return (outputs - targets) * scale

    def compute_loss(outputs, targets):
        return (outputs - targets) * scale

    layer, loss = Apply(lambda: config.scale), ScaledLoss() if is_class else compute_loss
    guard = record_layer(layer)
    with guard.record_reads():
        loss(X, X)
    scale = 2.0
    assert not guard.is_valid()
    scale = 1.0
    assert guard.is_valid()
    config.scale = 2.0
    assert not guard.is_valid()


def test_builtin_model_is_valid_after_equal_or_untraced_assignment():
    model = nn.Sequential(nn.Dense(2), nn.Dropout(0.5))
    guard = record_layer(model)
    model.layers, model._drawn_seed = type(model.layers)(model.layers), model._drawn_seed + 1
    assert guard.is_valid()
    assert _native.is_unchanged(guard.snapshot + guard.snapshot)
    model.layers[1].rate = 0.25
    assert not guard.is_valid()


@pytest.mark.parametrize(
    ("layer", "callees", "expected"),
    [
        (nn.Dense(2), (), False),
        (nn.Dense(2), ({"y": nn.Huber()},), False),
        (nn.Dense(2), None, True),
        (nn.Dense(2), ({"y": lambda outputs, targets: outputs},), True),
        (Apply(float), (), True),
    ],
)
def test_trace_is_monitored_only_if_it_may_run_user_code(layer, callees, expected):
    model = nn.Sequential(nn.Dense(2))
    guard = MutationGuard(model)
    model.layers = type(model.layers)([layer])
    with guard.record_reads(callees=callees):
        tool_ids = [index for index in range(6) if sys.monitoring.get_tool(index) == "fastnn"]
        assert any(map(sys.monitoring.get_events, tool_ids)) == expected
    assert guard.is_valid()


def test_attribute_copied_to_layer_under_same_name_is_covered():
    config = types.SimpleNamespace(rate=0.1)

    class Scheduled(nn.Dropout):
        def forward(self, x):
            self.rate = config.rate * 2
            return super().forward(x)

    assert is_detected(Scheduled(0.1), lambda: setattr(config, "rate", 0.2))


class StateReader(nn.Model):
    """Adds `read(self)` to its outputs and to its loss."""

    def __init__(self, read):
        self.dense, self.read = nn.Dense(2), read

    def forward(self, x):
        self.add_loss(nn.ops.mean(0 * x) + self.read(self))
        return 0 * self.dense(x) + self.read(self)


def test_epochs_trained_is_current_in_each_epoch():
    model = StateReader(lambda model: model.epochs_trained)
    assert model.fit(X, X, loss="mse", epochs=3, verbose=False)["penalty"] == [0, 1, 2]


def test_optimizer_setting_read_by_forward_is_current():
    model = StateReader(lambda model: model.optimizer.learning_rate if model.optimizer else 0)
    assert model.fit(X, X, loss="mse", optimizer=nn.SGD(0.5), verbose=False)["penalty"] == [0.5]
    assert model.predict(X)[0, 0] == 0.5
    model.optimizer.learning_rate = 0.25
    assert model.predict(X)[0, 0] == 0.25


def test_classes_read_by_forward_are_covered():
    model = StateReader(lambda model: float(model.classes[0]))
    model.classes = [3, 4]
    assert is_detected(model, lambda: setattr(model, "classes", [5, 6]))


@pytest.mark.parametrize(
    ("expression", "is_aliased"),
    [
        ("table[0, : x.shape[0]]", True),
        ("table[0, [0] * x.shape[1], 0]", False),
        ("table[0, x.shape[1] - 2, 0]", False),
        ("table[0, : x.shape[0]] * 1", False),
        ("table[0, : x.shape[0]].copy()", False),
    ],
)
def test_sliced_table_is_current_and_compared_only_if_copied(expression, is_aliased):
    source = f"class Encoder(nn.Model):\n def forward(self, x):\n  calls.append(1)\n  return x + {expression}"
    script = create_script(source, calls=[])
    table = script["table"] = np.ones((1000, 2), np.float32)[None]
    model = script["Encoder"]()
    for _ in range(3):
        model.predict(X)
    script["calls"].clear()
    table[0, 0] = 5
    assert model.predict(X).tolist() == [[6, 6]]
    assert bool(script["calls"]) != is_aliased


def test_opaque_object_makes_guard_invalid():
    scales = (float(number) for number in itertools.count())
    guard = MutationGuard(layer := Apply(lambda: next(scales)))
    with guard.record_reads():
        layer(X)
    assert not guard.is_valid()
    assert not _native.is_unchanged(guard.snapshot + MutationGuard(layer).snapshot)


def test_counters_and_logs_keep_every_guard_valid():
    calls, counts, total = [], {"forward": 0}, 0
    logger, lock, pattern = logging.getLogger("test"), threading.Lock(), re.compile("a")

    class Counting(nn.Dense):
        class_count = 0

        def __init__(self):
            super().__init__(2)
            self.call_count, self.shapes = 0, []

        def forward(self, x):
            nonlocal total
            total += 1
            counts["forward"] += 1
            Counting.class_count += 1
            self.call_count = self.call_count + 1
            self.shapes.append(len(x.shape))
            self.last_input = x
            with lock, contextlib.nullcontext():
                calls.append(1)
            logger.warning("traced %s", pattern.match("a"))
            print("traced", file=sys.stderr)
            return super().forward(x)

    layer = Counting()
    guards = [record_layer(layer), record_layer(layer)]
    calls.clear()
    logger.warning("outside a trace")
    assert all(guard.is_valid() for guard in guards)


def test_unnamed_data_is_neither_copied_nor_kept_alive():
    script = create_script("read = lambda: value", value=1.0, images=np.ones(10**6))
    layer = Apply(script["read"])
    layer.images, layer.rows = np.ones(10**6), [[float(row)] for row in range(10**4)]
    layer(X)
    tracemalloc.start()
    try:
        guard = record_layer(layer)
        allocated_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert allocated_bytes < 200_000
    assert len(guard.snapshot) < 50
    reference = weakref.ref(script.pop("images"))
    assert reference() is None


def test_large_list_attribute_is_covered_if_read():
    class Lookup(nn.Layer):
        def forward(self, x):
            return x * self.table[500]

    layer = Lookup()
    layer.table = [1.0] * 1000
    assert is_detected(layer, lambda: operator.setitem(layer.table, 500, 2.0))


def test_guard_does_not_keep_root_alive():
    class Nested(nn.Layer):
        scale = 2.0

        def forward(self, x):
            return sum(self.apply_scale(item) for item in [x]) * script["read"]()

        def apply_scale(self, x):
            return Apply(lambda: self.scale)(x)

    script = create_script("read = lambda: model.scale", model=Nested())
    guard, reference = MutationGuard(script["model"]), weakref.ref(script["model"])
    with guard.record_reads(), Trace():
        script["model"](X)
    gc.collect()  # the graph has cycles
    gc.disable()
    try:
        del script["model"]
        assert reference() is None
    finally:
        gc.enable()
    assert not guard.is_valid()


def test_reads_of_other_threads_are_not_recorded():
    config = Config()
    thread = threading.Thread(target=lambda: config.scale)
    guard = MutationGuard(layer := Apply(lambda: 1.0))
    with guard.record_reads():
        thread.start()
        thread.join()
        layer(X)
    config.scale = 2.0
    assert guard.is_valid()


def test_concurrent_recordings_cover_their_own_reads():
    barrier = threading.Barrier(3)

    def check_detection(_):
        config = Config()

        def read_scale():
            barrier.wait(timeout=60)
            return config.scale

        return is_detected(Apply(read_scale), lambda: setattr(config, "scale", 2.0))

    with ThreadPoolExecutor(3) as executor:
        assert all(executor.map(check_detection, range(3)))


def test_recording_coexists_with_profiler_and_turns_monitoring_off():
    config, events, previous = Config(), [], sys.getprofile()
    sys.setprofile(lambda frame, event, _: events.append(frame.f_code.co_name))
    try:
        assert is_detected(Apply(lambda: config.scale), lambda: setattr(config, "scale", 2.0))
    finally:
        sys.setprofile(previous)
    assert "forward" in events
    (tool_id,) = (index for index in range(6) if sys.monitoring.get_tool(index) == "fastnn")
    assert sys.monitoring.get_events(tool_id) == 0
    assert sys.monitoring.get_local_events(tool_id, Apply.forward.__code__) == 0


def test_reads_of_garbage_collector_callbacks_are_not_recorded():
    script = create_script("def count_collection(*_):\n    global count\n    count = abs(count) + 1", count=0)
    layer = Apply(lambda: len([[] for _ in range(10 * gc.get_threshold()[0])]))
    gc.callbacks.append(script["count_collection"])
    try:
        guard = MutationGuard(layer)
        with guard.record_reads():
            layer(X)
        assert gc.isenabled()
        gc.collect()
    finally:
        gc.callbacks.remove(script["count_collection"])
    assert script["count"] > 0
    assert guard.is_valid()
