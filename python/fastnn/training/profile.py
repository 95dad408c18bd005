"""Measures the time of each kernel in a training step."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import starmap

import numpy as np

from ..base.text_tables import format_table
from ..execution.runs import Run, count_steps_within
from ..execution.tracing import get_layer_names
from .accumulation import create_update_plan
from .fit_config import FitConfig
from .update_plan import FitContext

_PROFILE_SECONDS = 0.3
_MAX_STEPS = 2000
_WARM_UP_RUNS = 2

# One parallel loop of a kernel: its task count, the threads that it requested, and its seconds.
type Phase = tuple[int, int, float]


@dataclass(frozen=True)
class KernelTime:
    """One kernel call of a step. `flops` are those of the direct algorithm, whichever one runs."""

    layer: str
    kernel: str
    seconds: float
    flops: float
    threads: int
    phases: tuple[Phase, ...] = field(default=(), repr=False)


def _average_phases(phases: list[Phase], step_count: int) -> tuple[Phase, ...]:
    per_step = len(phases) // step_count
    return tuple(
        (*phases[index][:2], sum(phase[2] for phase in phases[index::per_step]) / step_count)
        for index in range(per_step)
    )


def time_kernels(context: FitContext, config: FitConfig) -> list[KernelTime]:
    """Return the mean times over some steps. It trains the model, which should be a copy."""
    plan, specialization = create_update_plan(context, config.step), config.first_step
    data, batch_size = config.source.get_sample(), config.batch_size
    for _ in range(_WARM_UP_RUNS + 1):
        step_count = min(count_steps_within(_PROFILE_SECONDS, specialization, data, batch_size), _MAX_STEPS)
        run = Run(
            specialization,
            data.select_rows(np.arange(step_count * batch_size) % len(data)),
            0,
            batch_size,
            step_count,
        )
        # With a learning rate of zero, every step is like the next one of `fit`.
        feeds = plan.create_coefficient_feeds(0.0, step_count) | config.create_weight_feeds(
            config.sum_weights(data)
        )
        feeds |= plan.create_run_feeds(run, step_count)
        result = run.execute_steps(run.allocate_statistics(), feeds, profile=True)
    names = get_layer_names(context.functions.model)
    calls = [("", "gather rows")] + [
        (call.owner if isinstance(call.owner, str) else names.get(call.owner, ""), call.description)
        for call in specialization.program.compiled.calls
    ]
    return [
        KernelTime(
            layer,
            kernel,
            seconds / result.step_count,
            flops,
            threads,
            _average_phases(phases, result.step_count),
        )
        for (layer, kernel), (seconds, flops, threads, phases) in zip(calls, result.profile, strict=True)
    ]


def _sum_times(layer: str, times: Sequence[KernelTime]) -> KernelTime:
    seconds, flops = sum(entry.seconds for entry in times), sum(entry.flops for entry in times)
    return KernelTime(layer, str(len(times)), seconds, flops, max(entry.threads for entry in times))


def _format_times(kernel_heading: str, times: Sequence[KernelTime], total_seconds: float) -> str:
    rows = [("layer", kernel_heading, "ms", "share", "GFLOP/s", "threads")]
    for entry in times:
        throughput = f"{entry.flops / entry.seconds / 1e9:.0f}" if entry.flops and entry.seconds else ""
        share, milliseconds = f"{entry.seconds / total_seconds:.1%}", f"{entry.seconds * 1e3:.4f}"
        rows.append((entry.layer, entry.kernel, milliseconds, share, throughput, str(entry.threads)))
    return format_table(rows, "<<>>>>")


def format_profile(times: list[KernelTime]) -> str:
    """Return a table of the layers, slowest first, and one of the kernels in execution order."""
    by_layer: dict[str, list[KernelTime]] = {}
    for entry in times:
        by_layer.setdefault(entry.layer or "other", []).append(entry)
    layers = sorted(starmap(_sum_times, by_layer.items()), key=lambda entry: -entry.seconds)
    total = _sum_times("step", times)
    layer_table = _format_times("kernels", [*layers, total], total.seconds)
    return f"{layer_table}\n\n{_format_times('kernel', times, total.seconds)}"
