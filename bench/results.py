"""A measured metric, with its published value and its pass thresholds."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class MetricResult:
    label: str
    measured: float
    published: float | None = None
    min_value: float = -math.inf
    max_value: float = math.inf

    @property
    def is_within_thresholds(self) -> bool:
        return bool(self.min_value <= self.measured <= self.max_value)

    def __str__(self) -> str:
        references = {"published": self.published, "minimum": self.min_value, "maximum": self.max_value}
        notes = [
            f"{name} {value:g}"
            for name, value in references.items()
            if value is not None and math.isfinite(value)
        ]
        status = "" if self.is_within_thresholds else ": FAILED"
        return ", ".join([f"{self.label}: {self.measured:.4g}", *notes]) + status
