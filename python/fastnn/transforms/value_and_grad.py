"""Automatic differentiation of the user's functions."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from ..base.arguments import validate_integer
from ..base.trees import get_leaves, unflatten_tree
from ..graph.differentiate import compute_gradients, open_differentiation_scope
from ..graph.eager import run_eagerly
from ..graph.nodes import Value
from ..graph.parameter import Parameter
from ..graph.sizes import count_elements
from ..graph.trace import Trace, TraceOptions, get_active_trace, require_trace
from ..objectives.augmentation import reject_unmixed_targets
from ..ops.calling import convert_to_value
from ..ops.elementwise import ALIAS
from ..ops.reduction import create_filled
from .step_scope import open_step_scope


def value_and_grad(
    function: Callable[..., Any], *, training: bool | None = None, seed: int | None = None
) -> Callable[..., Any]:
    """Return a function that computes the scalar value of `function` and the gradient of its first argument.

    The first argument is an array, a parameter, or a tuple or dict of them, and the gradient has the
    same structure. If `function` returns a tuple, its first item is the scalar, and all of it is the value.
    A parameter of a frozen layer gets None. Arrays that `function` captures are read anew at each call.

    With `training`, layers act as in `fit`: dropout is active, and batch norm updates its running statistics.
    Each call draws other random numbers, which are derived from `seed` if it is given.

    The result can be called inside another differentiated function, a `forward` or a loss, to any depth. It
    then takes its random numbers from the enclosing call and, by default, also `training`.

    >>> import numpy as np, fastnn as nn
    >>> nn.value_and_grad(lambda x: nn.ops.sum(x * x))(np.array([1.0, 2.0]))
    (array(5., dtype=float32), array([2., 4.], dtype=float32))
    """
    return _create_differentiator("value_and_grad", function, training, seed)


def grad(
    function: Callable[..., Any], *, training: bool | None = None, seed: int | None = None
) -> Callable[..., Any]:
    """Like `value_and_grad`, but the returned function computes only the gradient.

    >>> import fastnn as nn
    >>> nn.grad(nn.grad(lambda x: x**3))(2.0)
    array(12., dtype=float32)
    """
    compute_value_and_grad = _create_differentiator("grad", function, training, seed)
    return lambda first, *args, **kwargs: compute_value_and_grad(first, *args, **kwargs)[1]


def _create_differentiator(
    name: str, function: Callable[..., Any], training: bool | None, seed: int | None
) -> Callable[..., Any]:
    """`name` labels errors."""
    if not callable(function):
        raise TypeError(f"{name}: function must be callable, got {function!r:.80}")
    training = None if training is None else bool(training)
    seed = None if seed is None else validate_integer("seed", seed, 0, 2**64)
    call_indices, is_created_in_trace = itertools.count(), get_active_trace() is not None

    def compute_value_and_grad(first: Any, *args: Any, **kwargs: Any) -> Any:
        if (trace := get_active_trace()) is not None:
            call_function = partial(function, first, *args, **kwargs)
            scope = open_step_scope(call_function, first, seed, None if is_created_in_trace else call_indices)
            with trace.override_training(training), scope:
                call = _TracedCall(name, function, first, args, kwargs)
            return call.result, call.unflatten_gradients(call.compute_gradients())
        with Trace(TraceOptions(training=bool(training), seed=seed, is_eager=True)) as trace:
            call = _TracedCall(name, function, first, args, kwargs)
            outputs = [convert_to_value(leaf) for leaf in get_leaves(call.result)]
        leaf_indices = {leaf: index for index, leaf in enumerate(trace.leaves)}
        key = (*map(leaf_indices.get, call.arguments), *call.needs_gradient)
        arrays = run_eagerly(trace, outputs, next(call_indices), call.compute_gradients, key)
        return unflatten_tree(call.result, arrays), call.unflatten_gradients(arrays[len(outputs) :])

    return compute_value_and_grad


def _convert_argument(leaf: Any) -> Value:
    """Return a value that only the function's argument refers to, or a parameter, which layers refer to."""
    value = convert_to_value(leaf, "the first argument")
    if value is not leaf or require_trace().is_parameter(value):
        return value
    return ALIAS.apply(value.shape, {"x": value})


class _CallCounter:
    """Counts the differentiated calls of one trace."""

    count = 0


class _TracedCall:
    """One traced call of the user's function."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        first: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        self._name, self._structure, leaves = name, first, get_leaves(first)
        if not leaves:
            raise ValueError(
                f"{name}: the first argument is empty: {first!r}. A model has its parameters only "
                "after its first use, such as predict or summary(input_shape)"
            )
        self.arguments = list(map(_convert_argument, leaves))
        counter = require_trace().get_context(_CallCounter)
        call_count = counter.count = counter.count + 1
        with open_differentiation_scope() as self._first_serial:
            self.result = result = function(unflatten_tree(first, self.arguments), *args, **kwargs)
        self._scalar = convert_to_value(
            result[0] if isinstance(result, tuple) else result, "the function's result"
        )
        if count_elements(self._scalar.shape) != 1:
            raise ValueError(f"{name}: the function must return a scalar, got {self._scalar.shape}")
        reject_unmixed_targets(self._scalar)
        # A gradient may well be constant, whereas a constant function is most likely a mistake.
        self._is_higher_order = counter.count > call_count
        frozen = require_trace().frozen
        self.needs_gradient = [not (isinstance(leaf, Parameter) and leaf in frozen) for leaf in leaves]

    def compute_gradients(self) -> list[Value]:
        """Return the gradients of the arguments that need one."""
        gradients = compute_gradients(self._scalar, self.arguments, self._first_serial)
        if all(gradient is None for gradient in gradients) and not self._is_higher_order:
            raise ValueError(
                f"{self._name}: the result does not depend on the first argument, a "
                f"{type(self._structure).__name__}. To differentiate a model, call model(x) and not predict, "
                "and pass its parameters and not its state_dict"
            )
        pairs = itertools.compress(zip(self.arguments, gradients, strict=True), self.needs_gradient)
        return [
            create_filled(value.shape, 0.0) if gradient is None else gradient for value, gradient in pairs
        ]

    def unflatten_gradients(self, gradients: Iterable[object]) -> Any:
        remaining = iter(gradients)
        leaves = [next(remaining) if needs_gradient else None for needs_gradient in self.needs_gradient]
        return unflatten_tree(self._structure, leaves)
