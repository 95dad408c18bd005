"""Models that override `train_step`."""

import fastnn as nn
from fastnn import ops


class GAN(nn.Model):
    """Its `forward` takes noise of another size than the data, and no layer is built before training."""

    def __init__(self, *, seed=0):
        super().__init__(seed=seed)
        self.generator = nn.Sequential(nn.Dense(8), nn.BatchNorm(), nn.ReLU(), nn.Dense(5))
        self.critic = nn.Sequential(nn.Dense(8), nn.Dropout(0.2), nn.Tanh(), nn.Dense(1))
        self.optimizers = {"generator": nn.Adam(nn.CosineDecay(0.01, epochs=6)), "critic": nn.RMSprop(0.01)}

    def forward(self, noise):
        return self.generator(noise)

    def train_step(self, real):
        noise = ops.random_normal((real.shape[0], 3))
        functions = {
            "critic": lambda _: ops.mean(
                ops.softplus(self.critic(self(noise))) + ops.softplus(-self.critic(real))
            ),
            "generator": lambda _: ops.mean(ops.softplus(-self.critic(self(noise)))),
        }
        logs = {}
        for name, function in functions.items():
            parameters = getattr(self, name).trainable_parameters()
            logs[f"{name}_loss"], gradients = nn.value_and_grad(function, training=True)(parameters)
            self.optimizers[name].step(parameters, gradients)
        return logs


class SupervisedNetwork(nn.Model):
    """Its step is the built-in one for a cross-entropy, and also averages the head's bias."""

    def __init__(self, optimizer, *layers):
        super().__init__(seed=0)
        self.layers = [nn.Dense(8), *layers, nn.Tanh(), nn.Dense(3)]
        self.average = nn.Parameter((3,), trainable=False)
        self.optimizer = optimizer

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    def train_step(self, x, y, sample_weight=None):
        parameters = self.trainable_parameters()
        loss, gradients = nn.value_and_grad(
            lambda _: ops.cross_entropy(self(x), y, sample_weight), training=True
        )(parameters)
        self.optimizer.step(parameters, gradients)
        self.average.assign(0.5 * (self.average + self.layers[-1].bias))
        return loss
