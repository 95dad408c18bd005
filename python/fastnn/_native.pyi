import enum
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

# The identities and the versions of the states that preparation calls read, in the order of `states`.
type _WeightVersions = tuple[Sequence[int], Sequence[int]]

# The structs of cpp/core/call_descriptor.h and cpp/runtime/program_descriptor.h, field by field.
# Their integers are indices into the tables of tensors and sizes.
type _TensorDescriptor = tuple[Storage, int, Sequence[int], int, DType]
type _UpdateDescriptor = tuple[str, int, Sequence[int], int, int | None, tuple[float, float, float]]
type _FusedWork = tuple[
    tuple[int | None, bool, int | None],  # epilogue
    Mapping[str, tuple[int, int, bool]],  # broadcast_inputs
    Mapping[str, tuple[int, int, int]],  # sliced_inputs
    tuple[Sequence[int], Sequence[int]] | None,  # pool
    Mapping[str, _UpdateDescriptor],
    Precision,
]
type _CallDescriptor = tuple[
    str, Mapping[str, int], Mapping[str, int], Mapping[str, list[int] | float | str], _FusedWork | None
]

isa: str
lanes: int
has_bfloat16: bool
has_fast_bfloat16: bool
max_tensor_size: int
is_sanitized: bool

class SizeKind(enum.Enum):
    constant = 0
    variable = 1
    add = 2
    subtract = 3
    multiply = 4
    divide = 5
    maximum = 6
    total = 7

class Storage(enum.Enum):
    arena = 0
    cached = 1
    state = 2
    result = 3

class DType(enum.Enum):
    float32 = 0
    int32 = 1
    int8 = 2
    bfloat16 = 3

class Precision(enum.Enum):
    float32 = 0
    bfloat16 = 1

class Program:
    def __init__(
        self,
        sizes: Sequence[tuple[SizeKind, int, int]],
        tensors: Sequence[_TensorDescriptor],
        feeds: Sequence[int],
        calls: Sequence[_CallDescriptor],
        preparation_call_count: int,
        /,
    ) -> None: ...
    def run(
        self,
        variables: Sequence[Sequence[int]],
        states: Sequence[NDArray[Any]],
        feeds: Sequence[tuple[NDArray[Any], NDArray[Any] | None, bool]],
        results: Sequence[NDArray[Any]],
        step_count: int,
        steps_are_independent: bool,
        seed: int,
        first_step: int,
        weights: _WeightVersions,
        should_profile: bool,
        callback: Callable[..., Any],
        /,
    ) -> tuple[int, bool, list[tuple[float, float, int, list[tuple[int, int, float]]]]]: ...

class Session:
    def __init__(
        self,
        program: Program,
        step_count: int,
        variables: Sequence[Sequence[int]],
        states: Sequence[int | NDArray[Any]],
        weights: tuple[Sequence[int], Sequence[list[int]]],
        feeds: Sequence[tuple[int | NDArray[Any], bool]],
        constraints: Sequence[tuple[int | NDArray[Any], int, int]],
        argument_shapes: Sequence[Sequence[int]],
        result_shapes: Sequence[Sequence[int]],
        /,
    ) -> None: ...
    def run(
        self, snapshot: tuple[object, ...], arguments: tuple[object, ...], seed: int = 0
    ) -> tuple[NDArray[Any], ...] | None: ...

class StepSession:
    def __init__(
        self,
        session: Session,
        written_stamps: Sequence[list[int]],
        versions: Iterator[int],
        random_sources: Sequence[tuple[int, Iterator[int]] | None],
        random_source_indices: Sequence[int],
        callback: Callable[..., Any] | None,
        /,
    ) -> None: ...
    def set_coefficients(
        self,
        tables: Sequence[NDArray[Any]],
        row_count: int,
        counters: Sequence[tuple[dict[Any, Any], object, int]],
        settings: tuple[object, ...],
        /,
    ) -> None: ...
    def has_coefficients(self) -> bool: ...
    def get_used_row_count(self) -> int: ...
    def run(
        self, snapshot: tuple[object, ...], arguments: tuple[object, ...], is_locked: bool, /
    ) -> tuple[tuple[NDArray[Any], ...], bool] | None: ...

def allocate_result_array(shape: Sequence[int], /) -> NDArray[Any]: ...
def is_unchanged(snapshot: tuple[object, ...], /) -> bool: ...
def wait_for_sessions() -> None: ...
def release_cached_weight(identity: int, /) -> None: ...
def get_weight_cache_bytes() -> int: ...
def get_weight_cache_computed_bytes() -> int: ...
def find_invalid(array: NDArray[Any], limit: int, ignored_value: int, /) -> int: ...
def count_packed_columns(column_count: int, /) -> int: ...
def list_kernel_names() -> list[str]: ...
def list_supported_isas() -> list[str]: ...
def get_thread_count() -> int: ...
def get_bound_cores() -> set[int]: ...
def set_threading(thread_count: int, force_parallel: bool, /) -> None: ...
def limit_default_threads(thread_count: int, /) -> None: ...
def limit_memory(byte_count: int, /) -> None: ...
def require_memory(float_count: int, purpose: str, /) -> None: ...
def get_memory_limit() -> int: ...
