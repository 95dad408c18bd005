"""The built-in metrics by name."""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

from ..base.trees import Path, is_container, is_mapping
from .class_metrics import CLASS_METRICS, Accuracy
from .losses import Loss
from .metrics import Metric, _FunctionMetric
from .ranking_metrics import RANKING_METRICS
from .regression_metrics import REGRESSION_METRICS

METRICS = {metric.name: metric for metric in (*CLASS_METRICS, *RANKING_METRICS, *REGRESSION_METRICS)}
# One wrapper for each function, so that a repeated call reuses its Program.
_function_metrics: WeakValueDictionary[tuple[int, int], Metric] = WeakValueDictionary()


@cache
def _get_metric(name: str) -> Metric:
    if match := re.fullmatch(r"top_(\d+)_accuracy", name):
        return Accuracy(top=int(match[1]))
    if name not in METRICS:
        base_names = [other for other in METRICS if not other.startswith(("macro", "micro", "weighted"))]
        raise ValueError(
            f"metrics must be among {[*base_names, 'top_5_accuracy']}, a name such as 'macro_f1', Metric "
            f"objects or functions, got {name!r}"
        )
    return METRICS[name]


def _convert_to_metric(item: object) -> Metric:
    if isinstance(item, Metric):
        return item
    if isinstance(item, type):
        raise TypeError(f"metrics must hold objects, not classes: pass {item.__name__}()")
    if isinstance(item, Loss) or not callable(item):
        return _get_metric(str(item))
    key = id(getattr(item, "__self__", None)), id(getattr(item, "__func__", item))
    return _function_metrics.setdefault(key, _FunctionMetric(item))


def convert_to_metrics(metrics: Any) -> dict[Path, tuple[Metric, ...]]:
    """Convert one metric, a list of them, or a tuple or dict with such a list for each output."""
    if is_mapping(metrics) or (isinstance(metrics, tuple | list) and any(map(is_container, metrics))):
        items = metrics.items() if is_mapping(metrics) else enumerate(metrics)
        return {
            (key, *path): output_metrics
            for key, item in items
            if item is not None
            for path, output_metrics in convert_to_metrics(item).items()
        }
    entries = metrics if isinstance(metrics, Iterable) and not isinstance(metrics, str) else [metrics]
    distinct = dict.fromkeys(map(_convert_to_metric, entries))
    if len({metric.name for metric in distinct}) < len(distinct):
        raise ValueError(f"two of the metrics {[metric.name for metric in distinct]} have one name")
    return {(): tuple(distinct)}


def find_builtin_metric(log_name: str) -> Metric | None:
    """Return the built-in metric that a name such as "val_accuracy" refers to, in a custom loop's logs."""
    return next((metric for name, metric in METRICS.items() if f"_{log_name}".endswith(f"_{name}")), None)
