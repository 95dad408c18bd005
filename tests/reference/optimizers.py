"""One optimizer step, as PyTorch defines it. State starts at zero."""

import numpy as np

from .precision import cast_arguments_to_float64


@cast_arguments_to_float64
def sgd(parameter, gradient, velocity, *, learning_rate, momentum=0.0):
    """Return the new (parameter, velocity)."""
    velocity = momentum * velocity + gradient
    return parameter - learning_rate * velocity, velocity


@cast_arguments_to_float64
def adam(
    parameter, gradient, first_moment, second_moment, *, step, learning_rate, betas=(0.9, 0.999), epsilon=1e-8
):
    """Return the new (parameter, first_moment, second_moment). `step` counts from 1."""
    first_moment = betas[0] * first_moment + (1 - betas[0]) * gradient
    second_moment = betas[1] * second_moment + (1 - betas[1]) * gradient**2
    corrected_first_moment = first_moment / (1 - betas[0] ** step)
    corrected_second_moment = second_moment / (1 - betas[1] ** step)
    direction = corrected_first_moment / (np.sqrt(corrected_second_moment) + epsilon)
    return parameter - learning_rate * direction, first_moment, second_moment
