"""The result of compiling a function for one signature."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from ..graph.program import Program


@dataclass(frozen=True, eq=False)
class Specialization[Info]:
    program: Program
    info: Info  # what the trace has shown about the function
    preconditions: Sequence[Callable[[], bool]] = ()  # of the trace
    step_seconds: dict[Hashable, float] = field(default_factory=dict)  # as measured, for recent sizes
