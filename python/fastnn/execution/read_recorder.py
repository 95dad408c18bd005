"""Observes, through `sys.monitoring`, the user code that runs during a trace and its random draws."""

import copy
import dataclasses
import gc
import operator
import os
import pickle
import queue
import random
import sys
import threading
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from functools import cache, partial, reduce
from pathlib import Path
from types import (
    BuiltinMethodType,
    CodeType,
    FrameType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from ..base.config import Configured, is_fastnn_class
from ..base.locks import Lock
from ..graph.nodes import Operand, current_owners
from ..graph.parameter import Parameter
from ..graph.program import Program
from ..graph.trace import Trace, get_active_trace
from ..layers.base import Layer
from .bytecode import Access, Argument, Use, analyze_code


class Origin(Enum):
    """The category of a module."""

    USER = auto()  # includes third-party packages, such as configuration libraries
    FASTNN = auto()
    LIBRARY = auto()  # its results depend only on its arguments
    NUMERIC = auto()  # a library that may also draw random numbers for its caller
    IGNORED = auto()  # output, synchronization and imports, whose state does not affect a graph


_ORIGINS = {
    "fastnn": Origin.FASTNN,
    "numpy": Origin.LIBRARY,
    **dict.fromkeys(("scipy", "pandas", "sklearn", "polars", "narwhals"), Origin.NUMERIC),
    **dict.fromkeys(("importlib", "_frozen_importlib", "_thread", "_multiprocessing"), Origin.IGNORED),
    **dict.fromkeys(
        ("logging", "loguru", "structlog", "rich", "tqdm", "ipykernel", "_pytest"), Origin.IGNORED
    ),
}
_PACKAGE_DIRECTORY = f"{Path(__file__).parents[1]}{os.sep}"
_STDLIB_DIRECTORY = f"{Path(os.__file__).parent}{os.sep}"

# A fresh trace does not repeat these, so what they read and draw is irrelevant.
_UNTRACED_CODE = (
    Layer._build_for_shape.__code__,
    vars(Parameter)["memory"].fget.__code__,
    Program.run.__code__,
)
_CONSTRUCTOR_CODE = type(Configured).__call__.__code__
_CONVERSION_CODE = Trace.convert_to_value.__code__
_ENTROPY_CODE = random.SystemRandom.getrandbits.__code__  # NumPy calls it for the seed None

_GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
RANDOM_TYPES = (*_GENERATOR_TYPES, np.random.SeedSequence)
_NUMPY_GENERATOR = vars(np.random.mtrand)["_rand"]
_GLOBAL_GENERATORS = (_NUMPY_GENERATOR, vars(random)["_inst"])
_SINK_TYPES = (list, dict, set, deque, defaultdict, Counter, np.ndarray, queue.Queue, queue.SimpleQueue)
# Functions and methods that change their object, even where their result is used.
_MUTATING_NAMES = frozenset(
    {"next", "append", "extend", "insert", "setdefault", "fill"}
    | {"pop", "popleft", "popitem", "remove", "discard", "clear"}
)
# Functions that read all attributes of their argument, by id.
_DYNAMIC_READERS = {
    id(function): access
    for access, functions in {
        Access.CONTENTS: (vars, dir, copy.copy, copy.replace, dataclasses.replace, object.__getattribute__),
        Access.RECURSIVE: (dataclasses.asdict, dataclasses.astuple, copy.deepcopy, pickle.dumps, repr, str),
    }.items()
    for function in functions
}

_monitoring = sys.monitoring
_events = _monitoring.events


@cache
def classify_module(name: object) -> Origin:
    package = str(name).partition(".")[0]
    if package not in sys.stdlib_module_names:
        return _ORIGINS.get(package, Origin.USER)
    path = getattr(sys.modules.get(package), "__file__", None) or _STDLIB_DIRECTORY
    # A user's module may have the name of one in the standard library.
    return _ORIGINS.get(package, Origin.LIBRARY) if path.startswith(_STDLIB_DIRECTORY) else Origin.USER


def get_lookup_scope(item: object) -> object:
    """Return the key of `item` in `Reads.dynamic_scopes`: a class or module itself, or else its class."""
    return item if issubclass(type(item), type | ModuleType) else type(item)


def get_buffer_id(array: np.ndarray[Any, Any]) -> int:
    """Return the id of the object that owns the memory of `array`."""
    return id(array if array.base is None else array.base)


def is_builtin_attribute(owner: object, name: object) -> bool:
    """Whether a fastnn base class of `owner` defines `name`, so that unrecorded code may read it."""
    bases = (owner if isinstance(owner, type) else type(owner)).__mro__
    namespaces = (vars(base) for base in bases if is_fastnn_class(base))
    return any(name in namespace or name in namespace["__static_attributes__"] for namespace in namespaces)


class Reads:
    """The names that user code has read in any recording, and the objects from which they are reached."""

    def __init__(self) -> None:
        self.codes: dict[int, CodeType] = {}
        self.namespaces: dict[int, tuple[dict[str, Any], set[str]]] = {}  # globals, and the names read
        self.attribute_names = {"forward", "frozen", "__call__"}  # `Layer.__call__` reads these
        self.optional_names: set[str] = set()
        self.uses: defaultdict[object, set[Use]] = defaultdict(set)
        # Where attributes were read under computed names.
        self.dynamic_scopes: weakref.WeakKeyDictionary[Any, Access] = weakref.WeakKeyDictionary()
        self.leaf_arguments: set[tuple[Argument, int]] = set()  # with the `get_buffer_id` of a leaf
        self.length_arguments: set[Argument] = set()  # of `len`
        # What a step's own code may change. Unlike a counter in `forward`, it is covered even if not read.
        self.step_written_names: set[object] = set()
        self.has_step_writes = False
        self.is_complete = True
        self._weak_roots: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._strong_roots: dict[int, object] = {}

    def get_roots(self) -> list[object]:
        return [*self._weak_roots.values(), *self._strong_roots.values()]

    def add_root(self, item: object) -> None:
        """Add an object that fastnn called, or passed to user code."""
        cls = type(item)
        if cls is MethodType:
            self.add_root(item.__self__)  # type: ignore[attr-defined]
            self.add_root(item.__func__)  # type: ignore[attr-defined]
        elif cls.__weakrefoffset__ and not issubclass(cls, np.ndarray | Operand | Trace):
            self._weak_roots[id(item)] = item
        elif cls is SimpleNamespace or (
            classify_module(cls.__module__) is Origin.USER and not issubclass(cls, tuple | np.ndarray)
        ):
            self._strong_roots[id(item)] = item

    def add_frame(self, frame: FrameType) -> None:
        code, reads = frame.f_code, analyze_code(frame.f_code)
        self.codes[id(code)] = code
        self.get_global_names(frame).update(reads.global_names)
        self.attribute_names |= reads.attribute_names | {code.co_name}
        self.optional_names |= reads.optional_names
        for name, uses in reads.uses.items():
            self.uses[name] |= uses
        package = frame.f_globals.get("__package__")
        for name in reads.module_names:
            for candidate in (name, name.partition(".")[0], f"{package}.{name}".rstrip(".")):
                self.add_root(sys.modules.get(candidate))

    def add_step_writes(self, frame: FrameType) -> None:
        code = frame.f_code
        names = {
            name
            for name, uses in analyze_code(code).uses.items()
            if Access.APPEND in uses or (Access.STORE in uses and name not in code.co_cellvars)
        }
        self.step_written_names |= names
        identifiers = {name for name in code.co_names if name in names}
        self.attribute_names |= identifiers
        self.get_global_names(frame).update(identifiers)
        self.has_step_writes |= bool(names) or not _MUTATING_NAMES.isdisjoint(code.co_names)

    def get_global_names(self, frame: FrameType) -> set[str]:
        return self.namespaces.setdefault(id(frame.f_globals), (frame.f_globals, set()))[1]

    def is_write_only(self, name: object, value: object, owner: object = None) -> bool:
        """Whether user code only assigns, increments or appends to `value`, which `owner` has as `name`."""
        uses = self.uses.get(name)
        writes = {Access.STORE, Access.APPEND} if type(value) in _SINK_TYPES else {Access.STORE}
        if not uses or not uses <= writes or name in self.step_written_names:
            return False
        return get_lookup_scope(owner) not in self.dynamic_scopes and not is_builtin_attribute(owner, name)


class Recording:
    """The events of one thread during one trace."""

    def __init__(self, reads: Reads) -> None:
        self.reads = reads
        self.outer_frames = set(_iter_frames(sys._getframe(1)))
        self._started: set[tuple[int, int]] = set()  # ids of code objects and their globals
        self._draws: dict[int, tuple[object, str]] = {}  # generators, each with its first draw
        self._reseeded: list[object] = []
        self._is_reseeding = False
        self._has_seeded_generator = self._has_unseeded_generator = False

    def handle_start(self, frame: FrameType, origin: Origin) -> None:
        caller = self._find_caller(frame)
        is_entry = caller is None or _classify_frame(caller) is Origin.FASTNN
        key = id(frame.f_code), id(frame.f_globals)
        if (key in self._started and not is_entry) or not self._is_traced(frame):
            return
        if key not in self._started:
            self._started.add(key)
            _monitor.watch_code(frame.f_code, _events.CALL)
            _monitor.watch_code(_CONVERSION_CODE, _events.PY_RETURN)
            _monitor.watch_code(_ENTROPY_CODE, _events.PY_RETURN)
            if origin is Origin.USER:
                self.reads.add_frame(frame)
                trace = get_active_trace()
                if trace is not None and trace.options.is_step and current_owners.get()[-1] is None:
                    self.reads.add_step_writes(frame)
        if is_entry and origin is Origin.USER:
            # A frame does not expose its function, which is found through the variables of its caller.
            variables = caller.f_locals.items() if caller else ()
            callees = [
                item
                for name, item in variables
                if callable(item) or (name == "self" and isinstance(item, Configured))
            ]
            for item in (*frame.f_locals.values(), *callees):
                self.reads.add_root(item)

    def handle_call(self, frame: FrameType, offset: int, function: Any, argument: object) -> None:
        self._is_reseeding = False
        while issubclass(type(function), partial):
            function, argument = function.func, (*function.args, *function.keywords.values(), argument)[0]
        if function is getattr or function is hasattr:
            if offset not in analyze_code(frame.f_code).constant_lookups:
                self._add_dynamic_scope(frame, argument, Access.CONTENTS)
        elif id(function) in _DYNAMIC_READERS:
            self._add_dynamic_scope(frame, argument, _DYNAMIC_READERS[id(function)])
        elif type(function) is operator.attrgetter:
            self._add_dynamic_scope(frame, argument, Access.RECURSIVE)
        elif function is reduce and argument is getattr and _classify_frame(frame) is Origin.USER:
            self.reads.attribute_names.add("__dict__")  # the event does not expose the object
        elif function is len:
            self.reads.length_arguments.add(Argument(frame.f_code, offset))
        elif function is globals and _classify_frame(frame) is Origin.USER:
            self.reads.get_global_names(frame).update(name for name in frame.f_globals if name[:1] != "_")
        elif function is os.getenv and _classify_frame(frame) is Origin.USER:
            self.reads.add_root(os.environ)
        elif function is np.random.default_rng or (
            isinstance(function, type) and issubclass(function, RANDOM_TYPES)
        ):
            if argument is not None and argument is not _monitoring.MISSING:
                self._has_seeded_generator = True
            elif self._is_traced(frame, _CONSTRUCTOR_CODE):
                self._has_unseeded_generator = True
        # A method of a generator may also be passed to code that is not monitored, such as `map`.
        elif method := _find_random_method(function, argument) or _find_random_method(argument, None):
            self._add_draw(frame, offset, *method)

    def handle_return(self, frame: FrameType, result: Any) -> None:
        if frame.f_code is _ENTROPY_CODE:
            if self._is_reseeding:
                self._reseeded.pop()
                self._is_reseeding, self._has_unseeded_generator = False, True
        elif (trace := get_active_trace()) and type(source := trace.leaves.get(result)) is np.ndarray:
            for caller in _iter_frames(frame):
                if _classify_frame(caller) is not Origin.FASTNN:
                    argument = Argument(caller.f_code, caller.f_lasti)
                    self.reads.leaf_arguments.add((argument, get_buffer_id(source)))
                    break

    def validate_draws(self, reachable: dict[int, object]) -> None:
        """Raise unless each generator drawn from was seeded in the trace. `reachable` ones outlive it."""
        for generator, description in self._draws.values():
            is_local = id(generator) not in reachable and generator not in _GLOBAL_GENERATORS
            is_seeded = self._has_seeded_generator and not self._has_unseeded_generator
            if not (is_local and is_seeded) or isinstance(generator, random.SystemRandom):
                raise RuntimeError(
                    f"{description} while it is traced, so every step and call would reuse the same random "
                    "numbers. Use fastnn's random ops (ops.random_normal, ops.bernoulli, ops.dropout), or "
                    "draw constants in __init__ or build"
                )

    def add_closures(self, reachable: dict[int, object]) -> bool:
        """Add the closures that ran but are not `reachable` as roots, and return whether there are any."""
        codes = self.reads.codes
        known = {id(item.__code__) for item in reachable.values() if type(item) is FunctionType}
        known.update(id(constant) for code in codes.values() for constant in code.co_consts)
        started = [codes[key] for key, _ in self._started if key in codes and key not in known]
        missing = [code for code in started if set(code.co_freevars) - {"__class__"}]
        referrers = gc.get_referrers(*missing) if missing else []  # a scan of the heap, so the last resort
        functions = [item for item in referrers if type(item) is FunctionType]
        for function in functions:
            self.reads.add_root(function)
        return bool(functions)

    def _add_dynamic_scope(self, frame: FrameType, item: object, access: Access) -> None:
        scope = get_lookup_scope(item)
        if _classify_frame(frame) is Origin.USER and scope is not type(None) and self._is_traced(frame):
            is_recursive = self.reads.dynamic_scopes.get(scope) is Access.RECURSIVE
            self.reads.dynamic_scopes[scope] = Access.RECURSIVE if is_recursive else access

    def _add_draw(self, frame: FrameType, offset: int, generator: object, method: str) -> None:
        if method in ("get_state", "getstate") or not self._is_traced(frame, _CONSTRUCTOR_CODE):
            return
        if method in ("seed", "set_state", "setstate"):
            if offset not in analyze_code(frame.f_code).empty_calls:
                self._reseeded.append(generator)
                self._is_reseeding = True
        elif generator not in self._reseeded or isinstance(generator, random.SystemRandom):
            user = next((item for item in _iter_frames(frame) if _classify_frame(item) is Origin.USER), frame)
            owner = type(generator).__name__
            if generator in _GLOBAL_GENERATORS:
                owner = "numpy.random" if generator is _NUMPY_GENERATOR else "random"
            location = f"{user.f_code.co_qualname} ({user.f_code.co_filename}, line {user.f_lineno})"
            self._draws.setdefault(id(generator), (generator, f"{location} calls {owner}.{method}"))

    def _find_caller(self, frame: FrameType) -> FrameType | None:
        """Return the nearest calling frame that is not of a library."""
        callers = _iter_frames(frame.f_back)
        caller = next((item for item in callers if _classify_frame(item) is not Origin.LIBRARY), None)
        return None if caller in self.outer_frames else caller

    def _is_traced(self, frame: FrameType, *excluded: CodeType) -> bool:
        """Whether `frame` can affect the graph, and is not called from any of the `excluded` code."""
        excluded_ids = {*map(id, (*_UNTRACED_CODE, *excluded))}
        for caller in _iter_frames(frame):
            if caller in self.outer_frames:
                break
            if id(caller.f_code) in excluded_ids or _classify_frame(caller) is Origin.IGNORED:
                return False
        return True


def _iter_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _classify_frame(frame: FrameType) -> Origin:
    return classify_module(frame.f_globals.get("__name__"))


def _find_random_method(function: Any, argument: object) -> tuple[object, str] | None:
    """Return the generator and the method's name, if `function(argument, ...)` calls a method of one."""
    if function is np.random.seed or function is np.random.ranf or function is np.random.sample:
        return _NUMPY_GENERATOR, function.__name__
    if type(function) in (MethodType, BuiltinMethodType):
        argument = function.__self__
        function = getattr(function, "__func__", function)
    if not issubclass(type(argument), RANDOM_TYPES):
        return None
    name = getattr(function, "__name__", "__")
    is_method = type(function) is BuiltinMethodType and function.__self__ is argument
    is_method = is_method or getattr(type(argument), name, None) is function
    return (argument, name) if is_method and not name.startswith("__") else None


class _Monitor:
    """Dispatches events to the recordings of the current thread. Events are on only while there are any."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._tool_id: int | None = None
        self._recordings: dict[int, tuple[Recording, ...]] = {}  # by thread
        self._watched: dict[int, CodeType] = {}
        self._has_disabled_gc = False

    def add_recording(self, recording: Recording) -> None:
        with self._lock.current:
            if self._tool_id is None:
                self._tool_id = self._acquire_tool_id()
            self._set_recordings((*self._get_recordings(), recording))
            recording.reads.is_complete &= self._tool_id is not None

    def remove_recording(self, recording: Recording) -> None:
        with self._lock.current:
            self._set_recordings(tuple(item for item in self._get_recordings() if item is not recording))

    def remove_other_threads(self) -> None:
        recordings, self._recordings = self._get_recordings(), {}
        self._set_recordings(recordings)

    def watch_code(self, code: CodeType, events: int) -> None:
        if id(code) not in self._watched and self._tool_id is not None:
            _monitoring.set_local_events(self._tool_id, code, events)
            self._watched[id(code)] = code

    def _get_recordings(self) -> tuple[Recording, ...]:
        return self._recordings.get(threading.get_ident(), ())

    def _set_recordings(self, recordings: tuple[Recording, ...]) -> None:
        self._recordings[threading.get_ident()] = recordings
        if not recordings:
            del self._recordings[threading.get_ident()]
        self._update_gc()
        if self._tool_id is not None:
            _monitoring.set_events(
                self._tool_id, _events.PY_START | _events.PY_RESUME if self._recordings else 0
            )
            while self._watched and not self._recordings:
                _monitoring.set_local_events(self._tool_id, self._watched.popitem()[1], 0)

    def _update_gc(self) -> None:
        """Suspend the garbage collector, whose callbacks and finalizers would be recorded as user code."""
        if self._recordings and gc.isenabled():
            self._has_disabled_gc = True
            gc.disable()
        elif not self._recordings and self._has_disabled_gc:
            self._has_disabled_gc = False
            gc.enable()

    def _acquire_tool_id(self) -> int | None:
        """Prefer the ids that are not reserved for debuggers, coverage, profilers and optimizers."""
        for tool_id in (4, 3, 5, 2, 1, 0):
            if _monitoring.get_tool(tool_id) is None:
                _monitoring.use_tool_id(tool_id, "fastnn")
                _monitoring.register_callback(tool_id, _events.PY_START, self._handle_start)
                _monitoring.register_callback(tool_id, _events.PY_RESUME, self._handle_start)
                _monitoring.register_callback(tool_id, _events.CALL, self._handle_call)
                _monitoring.register_callback(tool_id, _events.PY_RETURN, self._handle_return)
                return tool_id
        return None

    def _handle_start(self, code: CodeType, _: int) -> object:
        if code.co_filename.startswith(_PACKAGE_DIRECTORY):
            return _monitoring.DISABLE
        frame = sys._getframe(1)
        if (origin := _classify_frame(frame)) not in (Origin.USER, Origin.NUMERIC):
            return _monitoring.DISABLE
        for recording in self._get_recordings():
            recording.handle_start(frame, origin)
        return None

    def _handle_call(self, _: CodeType, offset: int, function: object, argument: object) -> None:
        for recording in self._get_recordings():
            recording.handle_call(sys._getframe(1), offset, function, argument)

    def _handle_return(self, _: CodeType, __: int, result: object) -> None:
        for recording in self._get_recordings():
            recording.handle_return(sys._getframe(1), result)


_monitor = _Monitor()
os.register_at_fork(after_in_child=_monitor.remove_other_threads)


@contextmanager
def record_user_code(reads: Reads) -> Iterator[Recording]:
    """Add to `reads` what user code reads on this thread inside the block."""
    recording = Recording(reads)
    try:
        _monitor.add_recording(recording)
        yield recording
    finally:
        _monitor.remove_recording(recording)
        recording.outer_frames.clear()  # their variables include the model and the recording itself
