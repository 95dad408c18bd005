"""Time the training steps of examples/pinn.py and examples/wgan.py against PyTorch and JAX.

python bench/higher_order.py [pinn] [wgan]

All frameworks start from the same weights, and take the same fixed inputs in place of random ones.
"""

import argparse
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np

from interleaving import run_interleaved
from worker import FrameworkConfig, PreparedTask

type Step = Callable[[], Any]  # updates the weights, and returns the earlier loss

VARIANTS = [("fastnn", "jit"), ("pytorch", "eager"), ("pytorch", "compile"), ("jax", "step")]
LEARNING_RATE, VISCOSITY, BATCH_SIZE, NOISE_SIZE, CRITIC_STEP_COUNT = 1e-4, 0.1, 64, 64, 5

_random = np.random.default_rng(0)


def _create_weights(*shapes: tuple[int, ...], is_transposed: bool = False) -> list[np.ndarray]:
    """Return a weight of each shape, each followed by its bias."""
    arrays = []
    for shape in shapes:
        bias_size = shape[2 if is_transposed and len(shape) == 4 else -1]
        arrays += [_random.normal(0, (np.prod(shape) / bias_size) ** -0.5, shape), np.zeros(bias_size)]
    return list(map(np.float32, arrays))


PINN_WEIGHTS = _create_weights((2, 32), (32, 32), (32, 32), (32, 1))
CRITIC_WEIGHTS = _create_weights((4, 4, 1, 32), (4, 4, 32, 64), (3136, 1))
GENERATOR_WEIGHTS = _create_weights((NOISE_SIZE, 3136), (4, 4, 32, 64), (4, 4, 1, 32), is_transposed=True)
# The interior points, the boundary points and their values.
PINN_INPUTS = [_random.random(shape, np.float32) for shape in ((1024, 2), (193, 2), (193, 1))]
# The real images, the noise, and the fractions with which real and generated images are mixed.
WGAN_INPUTS = [
    _random.random((BATCH_SIZE, *shape), np.float32) for shape in ((28, 28, 1), (NOISE_SIZE,), (1, 1, 1))
]


@dataclass(frozen=True)
class Backend:
    """The functions of one framework in which the models are written. Images are channels-last."""

    ops: Any  # has `tanh`, `sum`, `mean` and `sqrt`
    activations: Any  # has `relu`, `leaky_relu` and `sigmoid`
    dense: Callable[..., Any]
    convolve: Callable[..., Any]
    convolve_transposed: Callable[..., Any]
    # Returns `function(x)`, a tuple that begins with a scalar, and the gradient of that.
    differentiate: Callable[[Callable[..., Any], Any], Any]
    convert_weights: Callable[[list[np.ndarray]], Any]
    # Takes a loss function, the weights that it trains, the other weights and the inputs.
    create_step: Callable[..., Step]


def compute_pinn_loss(
    backend: Backend, weights: Any, _: Any, interior: Any, boundary: Any, values: Any
) -> Any:
    ops = backend.ops

    def apply_network(x: Any) -> Any:
        x = x * 2 - 1
        for index in (0, 2, 4):
            x = ops.tanh(backend.dense(x, *weights[index : index + 2]))
        return backend.dense(x, *weights[6:])

    def sum_outputs(points: Any) -> Any:
        return ops.sum(u := apply_network(points)), u

    def sum_slopes(points: Any) -> Any:
        (_, u), slopes = backend.differentiate(sum_outputs, points)
        return ops.sum(slopes[:, 0]), (u, slopes)

    (_, (u, slopes)), curvatures = backend.differentiate(sum_slopes, interior)
    residuals = slopes[:, 1] + u[:, 0] * slopes[:, 0] - VISCOSITY * curvatures[:, 0]
    return ops.mean(residuals**2) + 10 * ops.mean((apply_network(boundary) - values) ** 2)


def _generate_images(backend: Backend, weights: Any, noise: Any) -> Any:
    relu = backend.activations.relu
    x = backend.ops.reshape(relu(backend.dense(noise, *weights[:2])), (BATCH_SIZE, 7, 7, 64))
    x = relu(backend.convolve_transposed(x, *weights[2:4]))
    return backend.activations.sigmoid(backend.convolve_transposed(x, *weights[4:]))


def _score_images(backend: Backend, weights: Any, x: Any) -> Any:
    for index in (0, 2):
        x = backend.activations.leaky_relu(backend.convolve(x, *weights[index : index + 2]), 0.2)
    return backend.ops.sum(backend.dense(backend.ops.reshape(x, (BATCH_SIZE, 3136)), *weights[4:]))


def compute_critic_loss(
    backend: Backend, critic: Any, generator: Any, real: Any, noise: Any, fraction: Any
) -> Any:
    ops, fake = backend.ops, _generate_images(backend, generator, noise)
    mixed = fake + fraction * (real - fake)
    _, slopes = backend.differentiate(lambda x: (_score_images(backend, critic, x), x), mixed)
    penalty = ops.mean((ops.sqrt(ops.sum(slopes**2, (1, 2, 3))) - 1) ** 2)
    return (
        10 * penalty
        + (_score_images(backend, critic, fake) - _score_images(backend, critic, real)) / BATCH_SIZE
    )


def compute_generator_loss(backend: Backend, generator: Any, critic: Any, noise: Any) -> Any:
    return -_score_images(backend, critic, _generate_images(backend, generator, noise)) / BATCH_SIZE


def create_fastnn_backend(_: str) -> Backend:
    import fastnn as nn

    def create_step(compute_loss: Callable[..., Any], weights: Any, others: Any, inputs: Any) -> Step:
        optimizer = nn.Adam(LEARNING_RATE)

        @nn.jit
        def update_weights(*inputs: Any) -> Any:
            loss, gradients = nn.value_and_grad(compute_loss)(weights, others, *inputs)
            optimizer.step(weights, gradients)
            return loss

        return lambda: update_weights(*inputs)

    return Backend(
        nn.ops,
        nn.ops,
        nn.ops.dense,
        lambda *operands: nn.ops.convolution(*operands, stride=2, padding=1),
        lambda *operands: nn.ops.conv_transpose(*operands, stride=2, padding=1),
        lambda function, x: nn.value_and_grad(function)(x),
        lambda arrays: tuple(nn.Parameter(array.shape, array) for array in arrays),
        create_step,
    )


def create_pytorch_backend(variant: str) -> Backend:
    """`torch.compile` has no double backward, so that variant differentiates with `torch.func`."""
    import torch
    from torch.nn import functional

    def convert_weight(array: np.ndarray) -> Any:
        weight = torch.tensor(array)
        is_filter = weight.ndim == 4
        return (
            weight.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last) if is_filter else weight
        )

    def differentiate(function: Callable[..., Any], x: Any) -> Any:
        if variant == "compile":
            gradient, result = torch.func.grad_and_value(function, has_aux=True)(x)
            return result, gradient
        result = function(x := x if x.requires_grad else x.detach().requires_grad_())
        return result, torch.autograd.grad(result[0], x, create_graph=True)[0]

    def create_step(compute_loss: Callable[..., Any], weights: Any, others: Any, inputs: Any) -> Step:
        optimizer, tensors = (
            torch.optim.Adam(weights, LEARNING_RATE, fused=True),
            list(map(torch.tensor, inputs)),
        )
        compute_gradients = torch.compile(torch.func.grad_and_value(compute_loss))

        def update_weights() -> Any:
            if variant == "compile":
                gradients, loss = compute_gradients(weights, others, *tensors)
            else:
                leaves = [weight.detach().requires_grad_() for weight in weights]
                loss = compute_loss(leaves, others, *tensors)
                gradients = torch.autograd.grad(loss, leaves)
            for weight, gradient in zip(weights, gradients, strict=True):
                has_layout = gradient.stride() == weight.stride()  # which the fused update requires
                weight.grad = gradient if has_layout else torch.empty_like(weight).copy_(gradient)
            optimizer.step()
            return loss.detach()

        return update_weights

    def bind_convolution(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda x, *weights: function(x.permute(0, 3, 1, 2), *weights, 2, 1).permute(0, 2, 3, 1)

    return Backend(
        torch,
        functional,
        lambda x, weight, bias: torch.addmm(bias, x, weight),
        bind_convolution(functional.conv2d),
        bind_convolution(functional.conv_transpose2d),
        differentiate,
        lambda arrays: list(map(convert_weight, arrays)),
        create_step,
    )


def create_jax_backend(_: str) -> Backend:
    import jax
    import optax

    layout = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}

    def create_step(compute_loss: Callable[..., Any], weights: Any, others: Any, inputs: Any) -> Step:
        optimizer, arrays = optax.adam(LEARNING_RATE), list(map(jax.numpy.asarray, inputs))
        state = optimizer.init(weights)

        @jax.jit(donate_argnums=(0, 1))
        def compute_update(weights: Any, state: Any, others: Any, arrays: Any) -> Any:
            loss, gradients = jax.value_and_grad(compute_loss)(weights, others, *arrays)
            updates, state = optimizer.update(gradients, state)
            return optax.apply_updates(weights, updates), state, loss

        def update_weights() -> Any:
            nonlocal state
            weights[:], state, loss = compute_update(weights, state, others, arrays)
            return loss

        return update_weights

    return Backend(
        jax.numpy,
        jax.nn,
        lambda x, weight, bias: x @ weight + bias,
        lambda x, weight, bias: jax.lax.conv_general_dilated(x, weight, (2, 2), "SAME", **layout) + bias,
        lambda x, weight, bias: (
            jax.lax.conv_transpose(x, weight, (2, 2), "SAME", **layout, transpose_kernel=True) + bias
        ),
        lambda function, x: jax.value_and_grad(function, has_aux=True)(x),
        lambda arrays: list(map(jax.numpy.asarray, arrays)),
        create_step,
    )


BACKENDS = {"fastnn": create_fastnn_backend, "pytorch": create_pytorch_backend, "jax": create_jax_backend}


@dataclass(frozen=True)
class HigherOrderTask:
    """A step of "wgan" is five updates of the critic and one of the generator."""

    name: str

    def prepare_functions(self, config: FrameworkConfig) -> PreparedTask:
        backend = BACKENDS[config.framework](config.variant)

        def create_step(compute_loss: Callable[..., Any], *arguments: Any) -> Step:
            return backend.create_step(lambda *operands: compute_loss(backend, *operands), *arguments)

        if self.name == "pinn":
            updates = [
                create_step(compute_pinn_loss, backend.convert_weights(PINN_WEIGHTS), None, PINN_INPUTS)
            ]
        else:
            critic, generator = map(backend.convert_weights, (CRITIC_WEIGHTS, GENERATOR_WEIGHTS))
            updates = [create_step(compute_critic_loss, critic, generator, WGAN_INPUTS)] * CRITIC_STEP_COUNT
            updates.append(create_step(compute_generator_loss, generator, critic, WGAN_INPUTS[1:2]))

        def train_steps(step_count: int) -> float:
            """Return the first loss of the last step. Converting the last loss waits for JAX."""
            for _ in range(step_count):
                losses = [update_weights() for update_weights in updates]
            return [float(loss) for loss in losses][0]  # noqa: RUF015

        return version(config.framework.removeprefix("py")), 1, train_steps, train_steps


def main() -> None:
    import higher_order  # workers unpickle the task's class by this module's name

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", choices=["pinn", "wgan"], help="default: both")
    parser.add_argument("--rounds", type=int, default=5, help="timing rounds per configuration (default: 5)")
    options = parser.parse_args()
    configs = [FrameworkConfig(*variant, len(os.sched_getaffinity(0))) for variant in VARIANTS]
    print(
        f"| Step, ms | {' | '.join(map(str, configs))} | Speedup |\n| --- |{' ---: |' * (len(configs) + 1)}"
    )
    for name in options.names or ["pinn", "wgan"]:
        results = run_interleaved(
            higher_order.HigherOrderTask(name), configs, options.rounds, round_seconds=0.3
        )
        times = [result.median_milliseconds for result in results]
        print(
            f"| {name} | {' | '.join(f'{time:.3g}' for time in times)} | {min(times[1:]) / times[0]:.2f}x |"
        )


if __name__ == "__main__":
    main()
