"""Pictures of training, networks and predictions. Each draws on `ax` or on new axes, and returns them."""

from ..base.optional import import_optional

import_optional("matplotlib", "fastnn.plot")

from .classes import confusion_matrix, decision_boundary, hyperplane  # noqa: E402
from .diagram import network  # noqa: E402
from .grids import feature_maps, filters, images  # noqa: E402
from .training import gradient_norms, learning_curves  # noqa: E402

__all__ = [
    "confusion_matrix",
    "decision_boundary",
    "feature_maps",
    "filters",
    "gradient_norms",
    "hyperplane",
    "images",
    "learning_curves",
    "network",
]
