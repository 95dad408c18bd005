"""Time the Q-learning of examples/dqn.py against eager PyTorch and `jax.jit`: one update, and the whole loop.

python bench/q_learning.py [keyword ...]     # only the rows whose label contains a keyword
"""

import copy
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

from call_pairs import Comparison, run_comparisons
from gallery import run_example

LEARNING_RATE, TARGET_RATE, BATCH_SIZE = 1e-3, 0.01, 64
LOOP_STEP_COUNT = 500


class Agent(NamedTuple):
    choose_action: Callable[[np.ndarray], Any]
    update_networks: Callable[[np.ndarray], Any]
    get_last_weight: Callable[[], np.ndarray]  # of the target network; it waits for any pending update


def create_fastnn_agent() -> tuple[Agent, list[np.ndarray]]:
    """Return the example's own functions, and its initial weights."""
    example = run_example("dqn", "--max-steps", 1)
    weights = list(example["online"].state_dict().values())
    example["target"](np.zeros((1, 4)))
    return Agent(
        example["choose_action"], example["update_networks"], example["target"][-1].weight.numpy
    ), weights


def create_torch_agent(weights: list[np.ndarray]) -> Agent:
    layers: list[torch.nn.Module] = []
    for weight, bias in zip(weights[::2], weights[1::2], strict=True):
        layers += (linear := torch.nn.Linear(*weight.shape)), torch.nn.ReLU()
        linear.load_state_dict({"weight": torch.tensor(weight.T), "bias": torch.tensor(bias)})
    online = torch.nn.Sequential(*layers[:-1])
    target, optimizer = (
        copy.deepcopy(online),
        torch.optim.Adam(online.parameters(), LEARNING_RATE, fused=True),
    )
    online_parameters, target_parameters = list(online.parameters()), list(target.parameters())

    @torch.inference_mode()
    def choose_action(state: np.ndarray) -> torch.Tensor:
        return online(torch.from_numpy(state)).argmax()

    def update_networks(transitions: np.ndarray) -> None:
        states, next_states, actions, rewards, discounts = torch.from_numpy(transitions).split(
            [4, 4, 1, 1, 1], 1
        )
        with torch.no_grad():
            next_actions = online(next_states).argmax(1, keepdim=True)
            returns = rewards + discounts * target(next_states).gather(1, next_actions)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(online(states).gather(1, actions.long()), returns).backward()
        optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(target_parameters, online_parameters, TARGET_RATE)

    return Agent(choose_action, update_networks, lambda: target[-1].weight.detach().numpy().T)


def create_jax_agent(weights: list[np.ndarray]) -> Agent:
    optimizer = optax.adam(LEARNING_RATE)
    state = (online := list(map(jnp.array, weights))), list(map(jnp.array, weights)), optimizer.init(online)

    def compute_values(parameters: list[jax.Array], x: jax.Array) -> jax.Array:
        for weight, bias in zip(parameters[:-2:2], parameters[1:-2:2], strict=True):
            x = jax.nn.relu(x @ weight + bias)
        return x @ parameters[-2] + parameters[-1]

    @partial(jax.jit, donate_argnums=0)
    def take_step(state: Any, transitions: jax.Array) -> Any:
        online, target, optimizer_state = state
        states, next_states, actions, rewards, discounts = jnp.split(transitions, [4, 8, 9, 10], 1)
        next_actions = compute_values(online, next_states).argmax(1, keepdims=True)
        returns = rewards + discounts * jnp.take_along_axis(
            compute_values(target, next_states), next_actions, 1
        )

        def compute_loss(parameters: list[jax.Array]) -> jax.Array:
            values = jnp.take_along_axis(compute_values(parameters, states), actions.astype(int), 1)
            return jnp.mean((values - returns) ** 2)

        updates, optimizer_state = optimizer.update(jax.grad(compute_loss)(online), optimizer_state)
        online = optax.apply_updates(online, updates)
        return online, optax.incremental_update(online, target, TARGET_RATE), optimizer_state

    find_best_action = jax.jit(lambda parameters, x: compute_values(parameters, x).argmax())

    def update_networks(transitions: np.ndarray) -> None:
        nonlocal state
        state = take_step(state, transitions)

    return Agent(lambda x: find_best_action(state[0], x), update_networks, lambda: np.array(state[1][-2]))


def run_loop(
    agent: Agent, environment: gymnasium.Env, replay_buffer: np.ndarray, is_random: bool = False
) -> None:
    """Take steps of the example's loop. With `is_random`, only fill `replay_buffer`."""
    generator, state = np.random.default_rng(0), environment.reset(seed=0)[0]
    for step in range(len(replay_buffer) if is_random else LOOP_STEP_COUNT):
        is_exploring = is_random or generator.random() < 0.05
        action = int(generator.integers(2) if is_exploring else agent.choose_action(state))
        next_state, reward, has_failed, is_truncated, _ = environment.step(action)
        replay_buffer[step] = *state, *next_state, action, reward, 0.0 if has_failed else 0.99
        state = environment.reset()[0] if has_failed or is_truncated else next_state
        if not is_random:
            agent.update_networks(replay_buffer[generator.integers(len(replay_buffer), size=BATCH_SIZE)])
    agent.get_last_weight()


def run_updates(agent: Agent, batches: np.ndarray) -> None:
    for batch in batches:
        agent.update_networks(batch)
    agent.get_last_weight()


def create_comparisons() -> Iterator[Comparison]:
    agent, weights = create_fastnn_agent()
    baselines = {"PyTorch": create_torch_agent(weights), "jax.jit": create_jax_agent(weights)}
    environment, replay_buffer = gymnasium.make("CartPole-v1"), np.empty((100 * BATCH_SIZE, 11), np.float32)
    run_loop(agent, environment, replay_buffer, is_random=True)
    batches = replay_buffer.reshape(100, BATCH_SIZE, -1).copy()
    for item in (agent, *baselines.values()):
        run_updates(item, batches[:10])
        item.choose_action(batches[0, 0, :4])
        np.testing.assert_allclose(item.get_last_weight(), agent.get_last_weight(), atol=1e-5)
    for name, baseline in baselines.items():
        yield "100 updates", name, *(partial(run_updates, item, batches) for item in (agent, baseline))
    for name, baseline in baselines.items():
        calls = (partial(run_loop, item, environment, replay_buffer) for item in (agent, baseline))
        yield f"{LOOP_STEP_COUNT} steps of the CartPole loop", name, *calls


if __name__ == "__main__":
    run_comparisons(create_comparisons(), sys.argv[1:])
