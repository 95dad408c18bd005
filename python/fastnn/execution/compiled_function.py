"""Compiles a Python function once for each signature, and reuses the result until it is stale."""

import operator
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

from ..base.arrays import Array
from ..base.locks import Lock
from ..base.lru_cache import LRUCache
from ..graph.evaluation import SizeValue
from ..graph.nodes import Value
from ..graph.program import Program
from ..graph.trace import InputKey, Trace, TraceOptions
from ..layers.base import begin_build_transaction
from .mutation_guard import MutationGuard
from .sessions import SessionCache
from .specialization import Specialization
from .step_tracing import TracedCall, trace_repeatable_step

_DEFAULT_OPTIONS = TraceOptions()


class GuardScope:
    """The mutation guard and the lock that all compiled functions of one object share.

    With a guard for each, a `forward` that sets an attribute would make every trace invalidate the others.
    """

    def __init__(self, root: object) -> None:
        self.lock = Lock()  # tracing builds layers, so one thread traces at a time
        self.is_tracing = False
        self.guard: MutationGuard | None = None
        # A guard holds the attributes of `root`, and so this scope. The callback breaks that cycle.
        self._root = weakref.ref(root, self._release_functions)
        self._clear_callbacks: list[Callable[[], None]] = []

    def add_clear_callback(self, callback: Callable[[], None]) -> None:
        self._clear_callbacks.append(callback)

    def validate_guard(self) -> MutationGuard:
        """Return a valid guard. If anything has changed, it is a new one, and all Programs are discarded."""
        if self.guard is None or not (self.is_tracing or self.guard.is_valid()):
            self._discard_programs()
            self.guard = MutationGuard(self._root())
        return self.guard

    @contextmanager
    def record_trace(self, callees: object) -> Iterator[None]:
        """Enclose a trace, whose own changes to the object do not invalidate the guard."""
        guard, was_tracing = self.validate_guard(), self.is_tracing
        self.is_tracing = True
        try:
            with guard.record_reads(callees=callees):
                yield
        finally:
            self.is_tracing = was_tracing

    def _discard_programs(self) -> None:
        self.guard = None
        for callback in self._clear_callbacks:
            callback()

    def _release_functions(self, _: object) -> None:
        self._discard_programs()
        self._clear_callbacks.clear()


class CompiledFunction[Info]:
    """The specializations of one function, and its native fast path.

    A specialization is reused for an equal key and for sizes that pass its guards, as long as nothing that
    its trace has read has changed. A function without a `scope` must read nothing but its key.
    """

    def __init__(
        self, scope: GuardScope | None = None, *, capacity: int = 8, draw_seed: Callable[[], int] = int
    ) -> None:
        """`draw_seed` returns the seed of each call on the fast path that has random ops."""
        self.compile_count = 0
        self._scope = scope
        self._lock = Lock() if scope is None else scope.lock
        self._cache: LRUCache[Specialization[Info]] = LRUCache(capacity)
        self._sessions: SessionCache[Info] = SessionCache(draw_seed)
        # Repeats a call that `create_session` has seen. It is bound here, since a wrapper would be
        # measurable.
        self.run_session = self._sessions.run_session
        if scope is not None:
            scope.add_clear_callback(self._clear_caches)

    def specialize(
        self,
        key: object,
        sizes: Sequence[SizeValue],
        trace_function: Callable[[], tuple[Sequence[Value], Info]],
        options: TraceOptions = _DEFAULT_OPTIONS,
        callees: object = None,
    ) -> Specialization[Info]:
        """Return the specialization for `key`, `options` and `sizes`. `trace_function` runs if there is none.

        `callees` lists what it calls besides the scope's object, as `MutationGuard.record_reads` takes it.
        """

        def trace_once() -> TracedCall[Info]:
            with (
                nullcontext() if self._scope is None else self._scope.record_trace(callees),
                Trace(options) as trace,
            ):
                outputs, info = trace_function()
            return TracedCall(trace, outputs, info, None if self._scope is None else self._scope.guard)

        def compile_function() -> Specialization[Info]:
            self._sessions.clear()  # which would retain Programs that the cache evicts
            with begin_build_transaction():
                trace, outputs, info, _ = (
                    trace_repeatable_step(trace_once) if options.is_step else trace_once()
                )
                program = Program.from_trace(trace, outputs)
            self.compile_count += 1
            return Specialization(program, info, trace.preconditions)

        def is_match(item: Specialization[Info]) -> bool:
            # A function without `sizes` has only those of arrays that it has captured.
            is_accepted = not sizes or item.program.compiled.accepts_sizes(sizes)
            return is_accepted and all(map(operator.call, item.preconditions))

        with self._lock.current:
            if self._scope is not None:
                self._scope.validate_guard()
            return self._cache.get_or_create((key, options), compile_function, is_match)

    def create_session(
        self,
        key: Hashable,
        specialization: Specialization[Info],
        inputs: Mapping[InputKey, Array],
        sizes: Sequence[int],
        *,
        is_batched: bool,
    ) -> None:
        """Let `run_session` repeat a call of `specialization` that has just been made on `inputs`.

        `sizes` are its variables, the batch size first. `is_batched` says whether other numbers of rows are
        split into batches of the default size.
        """
        with self._lock.current:
            guard = None if self._scope is None else self._scope.validate_guard()
            if guard is not None and any(item is specialization for item in self._cache.list_items()):
                self._sessions.add_call(key, specialization, inputs, sizes, guard.snapshot, is_batched)

    def _clear_caches(self) -> None:
        self._cache.clear()
        self._sessions.clear()
