"""Compiles a whole function of the user, with its gradients and updates, into one native call."""

import functools
import inspect
import itertools
import sys
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from types import MethodType
from typing import Any, overload

from ..base.arguments import validate_integer
from ..base.arrays import convert_to_numeric
from ..base.config import compute_fingerprint, get_signature
from ..execution.compiled_function import CompiledFunction, GuardScope
from ..execution.mutation_guard import find_changed_names
from ..execution.specialization import Specialization
from ..graph.nodes import Value
from ..graph.program import RandomSource
from ..graph.sizes import has_ragged_rows
from ..graph.trace import TraceOptions, get_active_trace, require_trace
from ..optimizers.traced_steps import TracedSteps
from .compiled_step import CompiledStep, StepInfo
from .signatures import ArgumentTracer, ResultLayout, Signature, get_object_key
from .step_scope import RandomSources

_OPTIONS = TraceOptions(is_eager=True, is_step=True)
# The sets of static objects, such as instances of a method, and the signatures of each that stay compiled.
_MAX_SCOPE_COUNT, _MAX_SIGNATURE_COUNT = 256, 64
# A function that is traced at this many calls in a row gives a warning.
_MAX_CONSECUTIVE_TRACE_COUNT = 32
_POSITIONAL_KINDS = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


@overload
def jit(
    function: Callable[..., Any], *, static_argnames: str | Iterable[str] = (), seed: int | None = None
) -> JitFunction: ...
@overload
def jit(
    function: None = None, *, static_argnames: str | Iterable[str] = (), seed: int | None = None
) -> Callable[[Callable[..., Any]], JitFunction]: ...
def jit(
    function: Callable[..., Any] | None = None,
    *,
    static_argnames: str | Iterable[str] = (),
    seed: int | None = None,
) -> Callable[..., Any]:
    """Compile `function`, with its gradients, optimizer steps and calls of `assign`, into one native call.

    Arrays and numbers, also in tuples, lists and dicts, are traced. The function is traced once for each set
    of their shapes, and again when another argument or anything else that it has read changes. Arguments in
    `static_argnames` stay Python values. Each call draws new random numbers, from `seed` if it is given.

    >>> import numpy as np, fastnn as nn
    >>> weight, optimizer = nn.Parameter((2,)), nn.SGD(0.25)
    >>> @nn.jit
    ... def train_step(target):
    ...     loss, gradient = nn.value_and_grad(lambda w: nn.ops.sum((w - target) ** 2))(weight)
    ...     optimizer.step(weight, gradient)
    ...     return loss
    >>> [float(train_step(np.ones(2))) for _ in range(3)]
    [2.0, 0.5, 0.125]
    """
    is_single = isinstance(static_argnames, str) or not isinstance(static_argnames, Iterable)
    names: tuple[Any, ...] = (static_argnames,) if is_single else tuple(static_argnames)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"static_argnames must be names of parameters, got {static_argnames!r}")
    seed = None if seed is None else validate_integer("seed", seed, 0, 2**64)
    if function is None:
        return partial(JitFunction, static_names=names, seed=seed)
    return JitFunction(function, names, seed)


def _get_next_index(indices: Iterator[int]) -> int:
    """Read an `itertools.count` without advancing it. Only its `repr` exposes its state."""
    return int(repr(indices).removeprefix("count(").removesuffix(")"))


class _StaticObjects(list[object]):
    """The root of a mutation guard. It holds objects weakly where their keys allow that."""


class _Scope:
    """The specializations for one set of static objects. They are discarded when one of those is deleted."""

    def __init__(
        self, objects: Sequence[object], all_steps: dict[Hashable, CompiledStep], remove: Callable[[], object]
    ) -> None:
        def release_scope(_: object) -> None:
            remove()
            self.clear_steps()

        self._objects = _StaticObjects(
            weakref.ref(item, release_scope)
            if type(item).__weakrefoffset__ and get_object_key(item) is not item
            else item
            for item in objects
        )
        self.guard_scope = GuardScope(self._objects)
        self.function: CompiledFunction[StepInfo] = CompiledFunction(
            self.guard_scope, capacity=_MAX_SIGNATURE_COUNT
        )
        self.guard_scope.add_clear_callback(self.clear_steps)
        self._all_steps = all_steps
        self._steps: dict[Hashable, tuple[Specialization[StepInfo], CompiledStep]] = {}

    def get_step(self, key: Hashable, specialization: Specialization[StepInfo], arrays: Any) -> CompiledStep:
        """Return the step of `specialization`, and enter it in the function's fast path."""
        if key not in self._steps or self._steps[key][0] is not specialization:
            if len(self._steps) >= _MAX_SIGNATURE_COUNT:
                self.clear_steps()
            self._steps[key] = (
                specialization,
                CompiledStep(specialization.program, specialization.info, arrays),
            )
        step = self._all_steps[key] = self._steps[key][1]
        assert self.guard_scope.guard is not None
        step.set_snapshot(self.guard_scope.guard.snapshot)
        return step

    def clear_steps(self) -> None:
        while self._steps:
            self._all_steps.pop(self._steps.popitem()[0], None)


class JitFunction:
    """The result of `jit`. `compile_count` is the number of Programs that it has compiled."""

    def __init__(self, function: Callable[..., Any], static_names: tuple[str, ...], seed: int | None) -> None:
        if not callable(function):
            raise TypeError(f"function must be callable, got {function!r:.80}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._static_names, self._seed = function, static_names, seed
        self._name = getattr(function, "__qualname__", type(function).__name__)
        parameters = get_signature(function).parameters
        self._positional_names = [name for name, item in parameters.items() if item.kind in _POSITIONAL_KINDS]
        if not any(item.kind is item.VAR_KEYWORD for item in parameters.values()):
            for name in set(static_names) - parameters.keys():
                raise ValueError(f"static_argnames has {name!r}, but {self._name} takes {list(parameters)}")
        self._random_source: RandomSource = None if seed is None else (seed, itertools.count())
        self._call_indices: dict[int, Iterator[int]] = {}
        self._scopes: dict[tuple[object, ...], _Scope] = {}
        self._steps: dict[Hashable, CompiledStep] = {}  # the fast path, by the key of a signature
        self._max_scope_count = self._consecutive_trace_count = 0
        self.compile_count = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if get_active_trace() is not None:
            function = self._function  # the enclosing trace's guard finds it among the local variables
            return function(*args, **kwargs)
        signature = Signature()
        if kwargs or self._static_names:
            signature.key += len(args), *kwargs
            for name, argument in self._name_arguments(args, kwargs):
                if name in self._static_names:
                    signature.add_static(name, argument)
                else:
                    signature.add_items((argument,))
        else:
            signature.add_items(args)
        step = self._steps.get(tuple(signature.key))
        if step is not None and (result := step.try_call(tuple(signature.arrays))) is not NotImplemented:
            self._consecutive_trace_count = 0
            return result
        return self._compile_and_call(signature, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A decorated function is pickled by its name. Any other is compiled again after loading."""
        module: object = sys.modules.get(self.__module__)
        if (
            functools.reduce(lambda item, name: getattr(item, name, None), self._name.split("."), module)
            is self
        ):
            return self._name
        state = (
            None if self._random_source is None else _get_next_index(self._random_source[1]),
            {seed: _get_next_index(indices) for seed, indices in self._call_indices.items()},
        )
        return JitFunction, (self._function, self._static_names, self._seed), state

    def __setstate__(self, state: tuple[int | None, dict[int, int]]) -> None:
        """Continue the random sequences of the function that was copied."""
        call_index, gradient_call_indices = state
        if self._seed is not None and call_index is not None:
            self._random_source = self._seed, itertools.count(call_index)
        self._call_indices = {seed: itertools.count(index) for seed, index in gradient_call_indices.items()}

    def __repr__(self) -> str:
        return f"jit({self._name})"

    def _name_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[str, Any]]:
        extra_names = (f"args[{index}]" for index in itertools.count())
        return [
            *zip(itertools.chain(self._positional_names, extra_names), args, strict=False),
            *kwargs.items(),
        ]

    def _compile_and_call(self, signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        key, scope = tuple(signature.key), self._get_scope(signature.objects)
        result = NotImplemented
        while result is NotImplemented:  # which another thread's change to an optimizer can cause
            with scope.guard_scope.lock.current:
                guard, compile_count = scope.guard_scope.guard, scope.function.compile_count
                snapshot = guard.snapshot if guard else ()
                specialization = scope.function.specialize(
                    key, (), partial(self._trace_call, signature, args, kwargs), _OPTIONS
                )
                arrays = tuple(
                    map(convert_to_numeric, specialization.info.argument_names, signature.arrays, strict=True)
                )
                step = scope.get_step(key, specialization, arrays)
                if scope.function.compile_count > compile_count:
                    self._count_compilation(snapshot)
            result = step.validate_and_call(arrays)
        return result

    def _get_scope(self, objects: Sequence[object]) -> _Scope:
        key = tuple([(type(item), get_object_key(item)) for item in objects])
        if (scope := self._scopes.get(key)) is None:
            if len(self._scopes) >= _MAX_SCOPE_COUNT:
                self._scopes.pop(next(iter(self._scopes))).clear_steps()
            scope = self._scopes.setdefault(
                key, _Scope(objects, self._steps, partial(self._scopes.pop, key, None))
            )
            if len(self._scopes) > self._max_scope_count:  # objects that stay alive will be passed again
                self._max_scope_count, self._consecutive_trace_count = len(self._scopes), 0
        return scope

    def _count_compilation(self, previous_snapshot: tuple[Any, ...]) -> None:
        self.compile_count += 1
        self._consecutive_trace_count += 1
        if self._consecutive_trace_count == _MAX_CONSECUTIVE_TRACE_COUNT:
            names = ", ".join(map(repr, find_changed_names(previous_snapshot)))
            warnings.warn(
                f"{self._name} was compiled at each of its last {_MAX_CONSECUTIVE_TRACE_COUNT} calls, since "
                f"{names or 'a shape, a static argument or an object that it reads'} changed. Pass changing "
                "values as arrays or numbers of fixed shapes",
                RuntimeWarning,
                stacklevel=4,
            )

    def _trace_call(
        self, signature: Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Value], StepInfo]:
        trace, tracer, function = require_trace(), ArgumentTracer(signature), self._function
        random_sources = trace.get_context(RandomSources)
        random_sources.sources, random_sources.call_indices = [self._random_source], self._call_indices
        names, arguments = [], []
        for name, argument in self._name_arguments(args, kwargs):
            names.append(name)
            arguments.append(
                argument if name in self._static_names else tracer.trace_argument(name, argument)
            )
        fingerprints = [compute_fingerprint(argument, deep=False) for argument in arguments]
        layout = ResultLayout(
            function(*arguments[: len(args)], **dict(zip(kwargs, arguments[len(args) :], strict=True)))
        )
        for name, argument, fingerprint in zip(names, arguments, fingerprints, strict=True):
            if compute_fingerprint(argument, deep=False) != fingerprint:
                raise RuntimeError(
                    f"{self._name} changes its argument {name}, a {type(argument).__name__}, which the "
                    "caller would not see: return the new values"
                )
        outputs = layout.pop_values()
        if any(has_ragged_rows(output.shape) for output in outputs):
            raise ValueError(f"{self._name} returns sequences of different lengths, expected arrays")
        steps = trace.get_context(TracedSteps)
        return outputs, StepInfo(
            self._name,
            tracer.names,
            layout,
            steps,
            random_sources.sources,
            trace.variable_values,
            trace.index_inputs,
        )
