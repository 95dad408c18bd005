"""Trains with `LBFGS`, whose step evaluates the training Program many times on all rows."""

import math
from collections.abc import Callable

from ..base.arrays import FloatArray
from ..data.sources import DataSource
from ..execution.runs import Run
from ..graph.parameter import Parameter
from ..objectives.reducers import MetricAccumulator
from ..optimizers.lbfgs import LBFGS
from .update_plan import FitContext, StepConfig

# The statistics of a step, and a number unless it is finite.
type StepResult = tuple[list[FloatArray], int | None]


def check_full_batch_step(step: StepConfig, source: DataSource, *, is_stateful: bool) -> None:
    """Raise unless `LBFGS` can take `step` on `source`."""
    for is_invalid, expected, actual in (
        (not source.row_count, "arrays or a data set of known length as x", "an iterable of batches"),
        (is_stateful, "independent rows", "a stateful layer"),
        (step.group.size > 1, "comm=None", f"{step.group.size} ranks"),
        (step.ema_decay is not None, "ema_decay=None", step.ema_decay),
        (
            step.objective.learning_rule is not None,
            "a loss to minimize",
            "a model with its own learning rule",
        ),
    ):
        if is_invalid:
            raise ValueError(f"optimizer={step.optimizer!r} needs {expected}, got {actual}")


def minimize_run(
    optimizer: LBFGS,
    context: FitContext,
    run: Run,
    execute_step: Callable[[], StepResult],
) -> StepResult:
    """Take the one step of `run`, and return the result of its first evaluation.

    `execute_step` stores the gradients in the first slots. It draws the same random numbers at each call.
    """
    info = run.specialization.info
    written = {*info.updated_parameters, *run.specialization.program.written}
    # In the model's order, which fixes that of the sums.
    updated = [
        parameter for parameter in context.functions.get_structure().parameters if parameter in written
    ]
    parameters = [parameter for parameter in updated if parameter.trainable]
    state, layout = context.state.optimizer_state, info.layout.exclude_row_metrics()
    gradients = [state.reserve_slots(parameter, 1)[0].memory for parameter in parameters]

    def evaluate_step() -> StepResult:
        # A step multiplies the previous gradient by zero, which leaves NaN, and may skip the rows of a table.
        for gradient in gradients:
            gradient.fill(0)
        return execute_step()

    pending = [first_result := evaluate_step()]
    if first_result[1] is not None:
        return first_result
    min_loss = math.inf
    statistics: dict[Parameter, FloatArray] = {}

    def compute_loss() -> tuple[float, list[FloatArray]]:
        nonlocal min_loss, statistics
        results, diverged_step = pending.pop() if pending else evaluate_step()
        if diverged_step is None:
            accumulator = MetricAccumulator(layout)
            accumulator.add_results(layout, results)
            loss = accumulator.compute_logs()["loss"]
        else:
            loss = math.inf
        # Running statistics keep only the updates from the points that lower the loss.
        if loss < min_loss:
            min_loss, statistics = loss, {item: item.memory.copy() for item in updated if not item.trainable}
        else:
            for parameter, values in statistics.items():
                parameter.assign(values)
        return loss, gradients

    optimizer._minimize_loss(state, parameters, compute_loss)
    return first_result
