"""The validated settings of one call of `fit` or `train_on_batch`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..base.arrays import Array
from ..base.trees import Path
from ..data.array_source import ArraySource
from ..data.keys import ColumnKey
from ..data.schema import Schema
from ..data.sources import DataSource
from ..execution.evaluation import Evaluator
from ..execution.model_functions import ModelSpecialization
from ..graph.program import Feed
from ..graph.trace import InputKey
from ..objectives.reducers import MEAN, Reducer
from ..objectives.weights import WeightTotal, sum_weights
from ..optimizers.schedules import Schedule
from .update_plan import StepConfig, UpdatePlan


class FitConfig(NamedTuple):
    step: StepConfig
    source: DataSource
    schema: Schema
    batch_size: int
    shuffle: bool
    first_step: ModelSpecialization  # for a full batch, before any callback has changed the model
    first_plan: UpdatePlan  # outdated if its config is no longer `step`
    validation: Evaluator | None = None
    class_weights: Mapping[Path, Array] = {}
    weight_totals: Mapping[Path, WeightTotal] | None = None  # of all rows, if they can be read in advance

    @property
    def log_names(self) -> list[str]:
        """The names of the values that each epoch logs."""
        names = self.first_step.info.layout.names
        if self.validation is not None:
            names += [f"val_{name}" for name in self.validation.specialization.info.layout.names]
        return [*names, "learning_rate"] if isinstance(self.step.optimizer.learning_rate, Schedule) else names

    @property
    def directions(self) -> dict[str, bool | None]:
        """Whether higher is better, by logged name. It is None for a metric that does not say."""
        layouts = {"": self.first_step.info.layout}
        if self.validation is not None:
            layouts["val_"] = self.validation.specialization.info.layout

        def get_direction(name: str, reducer: Reducer) -> bool | None:
            """Of the values that a model's own `train_step` returns, only losses have a known direction."""
            is_unknown = self.step.objective.is_custom and reducer is MEAN and not name.endswith("loss")
            return None if is_unknown else reducer.higher_is_better

        return {
            prefix + name: get_direction(name, reducer)
            for prefix, layout in layouts.items()
            for name, (reducer, _) in layout.entries.items()
        }

    @property
    def weighted_paths(self) -> list[Path]:
        """The outputs that have sample or class weights."""
        sample = self.source.get_sample()
        return [
            path for path in sample.target_paths if path in self.class_weights or sample.find_weight_key(path)
        ]

    def get_output_shape(self, path: Path) -> tuple[int | Array, ...]:
        variables = [self.batch_size, *self.source.get_sample().symbolic_sizes]
        return self.first_step.info.get_output_shape(path, variables)

    def sum_weights(self, data: ArraySource) -> dict[Path, WeightTotal]:
        """Return the total of the sample and class weights in `data`, for each output that has any."""
        return {
            path: sum_weights(
                data,
                path,
                self.step.objective.get_output_spec(path),
                self.class_weights.get(path),
                has_labels=path in self.first_step.info.label_paths,
            )
            for path in self.weighted_paths
        }

    def create_weight_feeds(self, weight_totals: Mapping[Path, WeightTotal]) -> dict[InputKey, Feed]:
        """Return the inputs that hold the class weights and the reciprocals of the mean weights."""
        feeds: dict[InputKey, Feed] = {
            ColumnKey("class_weight", path): (table[:, None], None)
            for path, table in self.class_weights.items()
        }
        for path, total in weight_totals.items():
            per_target, per_row = total.inverse_means
            feeds[ColumnKey("inverse_target_weight", path)] = np.array([per_target]), None
            feeds[ColumnKey("inverse_row_weight", path)] = np.array([per_row]), None
        return feeds


def require_logged(owner_name: str, monitor: str, log_names: Sequence[str]) -> None:
    if monitor not in log_names:
        raise ValueError(
            f"{owner_name} monitors {monitor!r}, but this fit logs only {list(log_names)}. "
            "Pass validation or metrics to fit, or monitor one of these. A value that a callback adds to the "
            "logs of every epoch needs mode='min' or mode='max'"
        )
