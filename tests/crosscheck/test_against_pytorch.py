"""From the same weights, 20 Adam steps give PyTorch's losses."""

import numpy as np
import pytest

import networks as net
from frameworks import fastnn_trainer, pytorch_trainer
from workloads import WORKLOADS


@pytest.mark.parametrize("name", ["mlp", "cnn", "lenet", "lstm"])
def test_training_losses_match_pytorch(name):
    network = WORKLOADS[name]
    weights = net.create_initial_weights(network)
    x, y = (array[: network.batch_size] for array in net.generate_data(network))
    losses = []
    for framework in (fastnn_trainer, pytorch_trainer):
        train_steps = framework.Trainer(network, weights, "eager").bind_data(x, y)
        losses.append([train_steps(1) for _ in range(20)])
    assert losses[1][-1] < 0.95 * losses[1][0]
    np.testing.assert_allclose(*losses, rtol=2e-3, atol=1e-4)
