"""A Wasserstein GAN with a gradient penalty (Gulrajani and others 2017) on MNIST (LeCun and Cortes)."""

import argparse

import numpy as np

import fastnn as nn
from fastnn import ops

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "data", nargs="?", help="the directory with the IDX files; if omitted, they are downloaded"
)
parser.add_argument("--steps", type=int, default=3000, help="generator updates (default: 3000)")
options = parser.parse_args()

BATCH_SIZE, NOISE_SIZE, CRITIC_STEP_COUNT = 64, 64, 5
(images, _), _ = nn.datasets.mnist(options.data)
strided = {"stride": 2, "padding": 1}
generator = nn.Sequential(
    *(nn.Dense(7 * 7 * 64), nn.ReLU(), nn.Reshape((7, 7, 64))),
    *(nn.ConvTranspose2D(32, 4, **strided), nn.ReLU(), nn.ConvTranspose2D(1, 4, **strided), nn.Sigmoid()),
    seed=0,
)
critic = nn.Sequential(
    *(nn.Conv2D(32, 4, **strided), nn.LeakyReLU(0.2), nn.Conv2D(64, 4, **strided), nn.LeakyReLU(0.2)),
    *(nn.Flatten(), nn.Dense(1)),
    seed=1,
)
generator.summary((NOISE_SIZE,))
critic.summary((28, 28, 1))
generator_optimizer, critic_optimizer = (nn.Adam(5e-4, beta1=0.5, beta2=0.9) for _ in range(2))


def generate_images():
    return generator(ops.random_normal((BATCH_SIZE, NOISE_SIZE)))


def compute_critic_loss(parameters, real):
    fake = generate_images()
    mixed = fake + ops.random_uniform((BATCH_SIZE, 1, 1, 1)) * (real - fake)
    slopes = nn.grad(lambda x: ops.sum(critic(x)))(mixed)
    penalty = ops.mean((ops.sqrt(ops.sum(slopes**2, (1, 2, 3))) - 1) ** 2)
    distance = ops.mean(critic(real)) - ops.mean(critic(fake))
    return 10 * penalty - distance, distance


differentiate_critic = nn.value_and_grad(compute_critic_loss, seed=0)
differentiate_generator = nn.grad(lambda parameters: -ops.mean(critic(generate_images())), seed=1)


@nn.jit
def train_critic(pixels):
    parameters = critic.trainable_parameters()
    (_, distance), gradients = differentiate_critic(parameters, pixels / 255)
    critic_optimizer.step(parameters, gradients)
    return distance


@nn.jit
def train_generator():
    parameters = generator.trainable_parameters()
    generator_optimizer.step(parameters, differentiate_generator(parameters))


random, distances = np.random.default_rng(0), []
for step in range(1, options.steps + 1):
    for indices in random.integers(len(images), size=(CRITIC_STEP_COUNT, BATCH_SIZE)):
        distances.append(train_critic(images[indices]))
    train_generator()
    if step % 100 == 0 or step == options.steps:
        print(f"step {step}: Wasserstein distance {np.mean(distances[-100:]):.2f}")

nn.plot.images(generator.predict(random.standard_normal((64, NOISE_SIZE)))).figure.savefig("wgan.png")
