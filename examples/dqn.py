"""Solve Gymnasium's CartPole with a double deep Q-network, whose whole update is one compiled step."""

import argparse
import time

import gymnasium
import numpy as np

import fastnn as nn
from fastnn import ops

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--max-steps", type=int, default=100_000)
arguments = parser.parse_args()

online, target = (
    nn.Sequential(nn.Dense(64), nn.ReLU(), nn.Dense(64), nn.ReLU(), nn.Dense(2), seed=arguments.seed)
    for _ in range(2)
)
optimizer = nn.Adam(1e-3)


@nn.jit
def choose_action(state):
    return ops.argmax(online(state[None]))[0]


@nn.jit
def update_networks(transitions):
    states, next_states = transitions[:, :4], transitions[:, 4:8]
    actions, rewards, discounts = transitions[:, 8:9], transitions[:, 9:10], transitions[:, 10:]
    next_actions = ops.argmax(online(next_states))[:, None]
    returns = rewards + discounts * ops.take_along_axis(target(next_states), next_actions, 1)

    def compute_loss(_):
        return ops.mse(ops.take_along_axis(online(states), actions, 1), returns)

    parameters = online.parameters()
    optimizer.step(parameters, nn.grad(compute_loss)(parameters))
    for old, new in zip(target.parameters().values(), parameters.values(), strict=True):
        old.assign(old + 0.01 * (new - old))


def play_episode(environment):
    """Return the total reward of the greedy policy in one episode."""
    state, total_reward, is_over = environment.reset()[0], 0.0, False
    while not is_over:
        state, reward, has_failed, is_truncated, _ = environment.step(int(choose_action(state)))
        total_reward, is_over = total_reward + reward, has_failed or is_truncated
    return total_reward


environment, test_environment = gymnasium.make("CartPole-v1"), gymnasium.make("CartPole-v1")
test_environment.reset(seed=arguments.seed + 1000)
state, _ = environment.reset(seed=arguments.seed)
generator, start_time = np.random.default_rng(arguments.seed), time.perf_counter()
replay_buffer = np.empty((arguments.max_steps, 11), np.float32)
for step in range(arguments.max_steps):
    is_exploring = generator.random() < max(0.05, 1 - step / 5000)
    action = int(generator.integers(2) if is_exploring else choose_action(state))
    next_state, reward, has_failed, is_truncated, _ = environment.step(action)
    replay_buffer[step] = *state, *next_state, action, reward, 0.0 if has_failed else 0.99
    state = environment.reset()[0] if has_failed or is_truncated else next_state
    if step >= 1000:
        update_networks(replay_buffer[generator.integers(step + 1, size=64)])
    if step % 1000 == 999 and all(play_episode(test_environment) == 500 for _ in range(30)):
        break
seconds = time.perf_counter() - start_time
mean_reward = np.mean([play_episode(test_environment) for _ in range(100)])
print(f"trained for {step + 1:,} steps in {seconds:.1f} s")
print(f"mean reward in 100 new episodes: {mean_reward:.1f} (475 solves the task)")
