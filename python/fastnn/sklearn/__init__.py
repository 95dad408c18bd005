"""Estimators for scikit-learn: replacements for its own networks, and wrappers for any fastnn model."""

from ..base.optional import import_optional

import_optional("sklearn", "fastnn.sklearn")

from .mlp import MLPClassifier, MLPRegressor  # noqa: E402
from .rbm import BernoulliRBM  # noqa: E402
from .wrappers import NetworkClassifier, NetworkRegressor  # noqa: E402

__all__ = ["BernoulliRBM", "MLPClassifier", "MLPRegressor", "NetworkClassifier", "NetworkRegressor"]

# A pickle names its class by `__module__`, which must not depend on the file that defines the class.
for _name in __all__:
    globals()[_name].__module__ = __name__
