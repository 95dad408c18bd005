"""Time each layer and loss against PyTorch's, forward and backward, and print a Markdown table.

python bench/layers.py                  # all layers and losses
python bench/layers.py GELU ctc

fastnn's times are those of a layer's kernels in `profile`, where the backward pass includes an SGD update.
Its losses compute their gradient in the forward pass. PyTorch's are those of an eager call and of
`torch.autograd.grad`, inside a step of the same form. Each framework runs in its own process, in
interleaved rounds. A cell shows fastnn's microseconds and, in parentheses, its speedup.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import numpy as np

from layer_cases import CASES, LayerCase
from worker import FrameworkConfig

ROUND_SECONDS = 0.04


def _generate_data(name: str, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.integers(5000, size=shape) if name == "Embedding" else rng.standard_normal(shape, np.float32)
    if CASES[name].target_type == "values":
        return x, rng.random(shape, np.float32)
    size = (shape[0], shape[1] // 4) if CASES[name].target_type == "ctc" else shape[:1]
    return x, rng.integers(shape[-1] - 1, size=size)


def time_fastnn(name: str, shape: tuple[int, ...]) -> tuple[float, float]:
    import fastnn as nn

    class Gain(nn.Layer):
        """A trainable scale that requires the next layer's input gradient, and is not fused with it."""

        def build(self, input_shape: tuple[int, ...]) -> None:
            self.gain = nn.Parameter((), 1.0)

        def forward(self, x: Any) -> Any:
            return x * self.gain

    case, (x, y) = CASES[name], _generate_data(name, shape)
    timed_layer = case.create_fastnn(nn, shape[-1])
    input_layer = nn.Rescale(1) if name == "Embedding" else Gain()
    model = nn.Sequential(input_layer, *([] if case.target_type else [timed_layer]))
    y = y if case.target_type else model.predict(x) + 1
    model.fit(x, y, loss=timed_layer if case.target_type else "mse", optimizer=nn.SGD(0.0), epochs=0)
    if name == "ScaleTargets":  # in training it scales the targets instead, so time it inside a model
        model = nn.Sequential(input_layer, timed_layer, nn.Rescale(2))
        model.fit(x, y, loss="mse", optimizer=nn.SGD(0.0), epochs=0)
    with (
        contextlib.redirect_stdout(io.StringIO()),
        mock.patch("fastnn.training.profile._PROFILE_SECONDS", ROUND_SECONDS),
    ):
        kernels = model.profile(x, y, batch_size=len(x))
    if case.target_type:
        return sum(kernel.seconds for kernel in kernels if kernel.layer == "loss"), 0.0
    loss_index = next(index for index, kernel in enumerate(kernels) if kernel.layer.endswith("loss"))
    forward, backward = (
        [kernel.seconds for kernel in pass_kernels if kernel.layer.startswith("1")]
        for pass_kernels in (kernels[:loss_index], kernels[loss_index:])
    )
    return sum(forward), sum(backward)


def time_pytorch(name: str, shape: tuple[int, ...]) -> tuple[float, float]:
    import torch

    torch.set_flush_denormal(True)
    case: LayerCase = CASES[name]
    x, y = map(torch.tensor, _generate_data(name, shape))
    function = case.create_torch(torch, shape)
    if case.is_channels_first and x.ndim == 4:
        x, function = x.permute(0, 3, 1, 2), function.to(memory_format=torch.channels_last)
    elif case.is_channels_first:
        x = x.transpose(1, 2).contiguous()
    weights = list(getattr(function, "parameters", list)())
    target, times, start_time = None, [], time.perf_counter()
    # Run the same step as fastnn, so that the CPU caches are in a comparable state.
    while len(times) < 4 or time.perf_counter() - start_time < 2 * ROUND_SECONDS:
        inputs = (x * 1.0).requires_grad_() if x.is_floating_point() else x.clone()
        call_start_time = time.perf_counter()
        output = function(inputs, y) if case.target_type else function(inputs)
        forward = time.perf_counter() - call_start_time
        output = output[0] if isinstance(output, tuple) else output
        target = torch.randn_like(output) if target is None else target
        upstream = output.detach() - target
        call_start_time = time.perf_counter()
        gradients = torch.autograd.grad(
            output, [inputs, *weights] if inputs.requires_grad else weights, upstream
        )
        times.append((forward, time.perf_counter() - call_start_time))
        if inputs.requires_grad:
            (gradients[0] * x).sum()
    forward, backward = np.mean(times[1:], axis=0)
    return (forward + backward, 0.0) if case.target_type else (forward, backward)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    os.environ.update(FrameworkConfig("pytorch", "eager", options.threads, None).create_environment())
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(2)]
    print(
        "| Layer or loss | Small, forward | Small, backward | Large, forward | Large, backward |\n| --- |"
        + " ---: |" * 4
    )
    for name in options.names or CASES:
        columns = []
        for shape in CASES[name].shapes:
            rounds = [
                [
                    pool.submit(timer, name, shape).result()
                    for pool, timer in zip(pools, (time_fastnn, time_pytorch), strict=True)
                ]
                for _ in range(options.rounds)
            ]
            for pass_index in (0, 1):
                fastnn_seconds, torch_seconds = (
                    statistics.median(timings[framework_index][pass_index] for timings in rounds)
                    for framework_index in (0, 1)
                )
                decimals = int(fastnn_seconds < 1e-4)
                columns.append(
                    f"{fastnn_seconds * 1e6:.{decimals}f} ({torch_seconds / fastnn_seconds:.1f}x)"
                    if fastnn_seconds
                    else ""
                )
        print(f"| {name} | {' | '.join(columns)} |", flush=True)


if __name__ == "__main__":
    main()
