"""Arrays that outlive a run: weights, optimizer slots, running statistics."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .. import _native
from ..base.arrays import FloatArray, allocate_aligned, check_values, convert_to_numeric
from ..base.config import copy_object
from ..base.csr import create_deferral, is_called_by_sparse_matmul
from .dtypes import DType
from .nodes import Operand, hides_parameter_values, require_untraced

type Initializer = Callable[[np.random.Generator, tuple[int, ...]], ArrayLike]

versions = itertools.count()


def create_version() -> int:
    """Return a version above that of every parameter, and below that of any parameter modified later."""
    return next(versions)


class Parameter(Operand):
    """A float32 array that training changes. Make it an attribute of a layer, in `build`.

    `initializer` is a constant, an array, or a function of a NumPy generator and the shape. It is
    applied when the values are first needed, with a generator derived from the model's seed.
    """

    dtype: ClassVar[DType] = DType.FLOAT32  # or int32, in a subclass for internal state
    is_sparse = False  # whether optimizers update only the rows that a step has looked up
    # Adds an `assign` to the active trace, and returns whether it has. ops/update.py sets it.
    _trace_assignment: ClassVar[staticmethod[[Parameter, Any, str], bool]]
    # Raises in a step's own code, where `parameter -= x` would only rebind a variable. ops/update.py sets it.
    _reject_augmented_assignment: ClassVar[staticmethod[[Parameter], None]]

    def __init__(
        self,
        shape: Sequence[SupportsIndex],
        initializer: Initializer | ArrayLike = 0.0,
        *,
        trainable: bool = True,
    ) -> None:
        if (isinstance(shape, np.ndarray) and shape.dtype.kind == "f") or isinstance(initializer, str):
            raise TypeError(
                "Parameter takes a shape of integers, and an initializer that is a number, an array, or a "
                f"function of a generator and the shape, got shape={shape!r} and initializer={initializer!r}"
            )
        self.shape = tuple(operator.index(size) for size in shape)
        if min(self.shape, default=1) < 1:
            raise ValueError(f"a parameter cannot have the shape {self.shape}: every size must be at least 1")
        self.trainable = trainable
        self.seed: tuple[int, ...] | None = None
        self.stamp = [next(versions)]  # a list, so that a training step rebinds no attribute
        self._initializer: Initializer | ArrayLike = initializer
        self._memory: FloatArray | None = None

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("requires_grad", "frozen"):
            raise AttributeError(
                f"cannot set {name}={value!r} on a Parameter: to freeze it, set parameter.trainable = False"
            )
        super().__setattr__(name, value)

    def __iadd__(self, other: object) -> Any:
        self._reject_augmented_assignment(self)
        return NotImplemented  # so Python applies the binary operator

    __isub__ = __imul__ = __itruediv__ = __iadd__

    @property
    def is_allocated(self) -> bool:
        return self._memory is not None

    def get_validated_size(self) -> int:
        """Return the element count, or raise if it exceeds the limit of the kernels."""
        if (size := math.prod(self.shape)) > _native.max_tensor_size:
            raise ValueError(f"a parameter of the shape {self.shape} is past the limit of 2**31 - 1 values")
        return size

    @property
    def memory(self) -> FloatArray:
        """The master copy of the values. Call `mark_modified` after writing to it."""
        if self._memory is None:
            _native.require_memory(self.get_validated_size(), f"a parameter of the shape {self.shape}")
            values = self._initializer
            if callable(values):
                values = values(np.random.default_rng(self.seed), self.shape)
                if np.ndim(values):
                    values = self.validate_values(values, "the initializer's result")
            memory = self._allocate_memory()
            memory[...] = values
            self._memory = memory
        return self._memory

    def _allocate_memory(self) -> FloatArray:
        return allocate_aligned(self.shape).view(self.dtype)

    def mark_modified(self) -> None:
        self.stamp[0] = next(versions)

    @property
    def version(self) -> int:
        """A counter that changes whenever the values do."""
        return self.stamp[0]

    def numpy(self) -> FloatArray:
        """Return a read-only copy of the values. Change them with `assign`."""
        require_untraced(f"convert {self!r} to NumPy")
        values = self.memory.copy()
        values.flags.writeable = False
        return values

    def validate_values(self, values: Operand | ArrayLike, name: str = "values") -> FloatArray:
        """Return `values` as an array, or raise if `assign` would reject them."""
        array = convert_to_numeric(name, values)
        if array.shape != self.shape:
            raise ValueError(f"{name} must have the shape {self.shape}, got {array.shape}")
        check_values(name, array)
        return array

    def is_memory(self, array: object) -> bool:
        """Whether `array` is the master copy itself, so that assigning it would change nothing."""
        return array is not None and array is self._memory

    def assign(self, values: Operand | ArrayLike, name: str = "values") -> None:
        """Replace the values by finite ones of the same shape. `name` labels them in errors.

        Under `jit` and in `train_step`, it does so at every call, and `values` may be traced.
        """
        if hides_parameter_values.get() and self._trace_assignment(self, values, name):
            return
        array = self.validate_values(values, name)
        if self._memory is None:
            self._memory = self._allocate_memory()
        self._memory[...] = array
        self.mark_modified()

    def adopt_memory(self, array: FloatArray, name: str = "values") -> None:
        """Like `assign`, but take ownership of `array`, from `allocate_aligned`, if none is allocated."""
        if self._memory is None and array.dtype == self.dtype:
            self._memory = self.validate_values(array, name)
            self.mark_modified()
        else:
            self.assign(array, name)

    def assign_if_changed(self, values: ArrayLike) -> None:
        """Call `assign` only if `values` differ from the current ones, so that cached results stay valid."""
        if self._memory is None or not np.array_equal(self._memory, np.asarray(values, self.dtype)):
            self.assign(values)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> FloatArray:
        if hides_parameter_values.get() and is_called_by_sparse_matmul():
            return create_deferral()
        values = self.numpy().copy() if copy else self.numpy()
        return values if dtype is None else values.astype(dtype, copy=False)

    def __repr__(self) -> str:
        return f"Parameter(shape={self.shape})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_initializer": self._initializer if self._memory is None else 0.0}

    def __copy__(self) -> Self:
        return copy_object(self, None)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if id(self._memory) in memo:
            return copy_object(self, memo)
        memo[id(self._memory)] = self._memory  # `__setstate__` makes the only copy
        try:
            return copy_object(self, memo)
        finally:
            del memo[id(self._memory)]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, stamp=[next(versions)])
        if self._memory is not None:
            self._memory = self._allocate_memory()
            self._memory[...] = state["_memory"]
