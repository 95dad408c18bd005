"""A physics-informed network solves Burgers' equation u_t + u u_x = 0.1 u_xx for x and t in [0, 1].

It sees only the equation and the values at t = 0, x = 0 and x = 1, and is compared with the exact solution.
"""

import numpy as np

import fastnn as nn
from fastnn import ops

VISCOSITY = 0.1


def compute_exact_solution(points):
    angle, decay = np.pi * points[:, :1], np.exp(-VISCOSITY * np.pi**2 * points[:, 1:])
    return 2 * VISCOSITY * np.pi * decay * np.sin(angle) / (1.5 + decay * np.cos(angle))


def create_grid(side):
    """Return `side ** 2` points with the columns x and t."""
    return np.indices((side, side)).reshape(2, -1).T / (side - 1)


interior, grid = create_grid(32), create_grid(65)
boundary = grid[(grid[:, 0] % 1 == 0) | (grid[:, 1] == 0)]
boundary_values = compute_exact_solution(boundary)

hidden_layers = [layer for _ in range(3) for layer in (nn.Dense(32, initializer="glorot"), nn.Tanh())]
model = nn.Sequential(nn.Rescale(2, offset=-1), *hidden_layers, nn.Dense(1, initializer="glorot"), seed=0)
model.summary((2,))
parameters = model.trainable_parameters()

# Each output depends only on its own row, so the gradient of their sum holds the derivatives at all points.
compute_slopes = nn.grad(lambda points: ops.sum(model(points)))
compute_curvatures = nn.grad(lambda points: ops.sum(compute_slopes(points)[:, 0]))


def compute_loss(parameters):
    u, slopes, u_xx = model(interior)[:, 0], compute_slopes(interior), compute_curvatures(interior)[:, 0]
    residuals = slopes[:, 1] + u * slopes[:, 0] - VISCOSITY * u_xx
    return ops.mean(residuals**2) + 10 * ops.mse(model(boundary), boundary_values)


adam = nn.Adam(3e-3)


@nn.jit
def train_step():
    loss, gradients = nn.value_and_grad(compute_loss)(parameters)
    adam.step(parameters, gradients)
    return loss


for _ in range(1000):
    loss = train_step()
print(f"loss after Adam: {loss:.2e}")

lbfgs = nn.LBFGS(max_iterations=1500, history_size=50)
loss = lbfgs.step(parameters, nn.jit(nn.value_and_grad(compute_loss)))
print(f"loss after L-BFGS: {loss:.2e}")

error = abs(model.predict(grid) - compute_exact_solution(grid)).max()
print(f"maximum error: {error:.6f}")
