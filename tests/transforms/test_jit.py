"""A step under `jit` computes what the same function computes without it."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastnn as nn
from compiled_steps import Learner, X, Y, assert_same_weights, create_mlp, keep_eager
from fastnn import ops

OPTIMIZERS = {
    "sgd": lambda: nn.SGD(0.1),
    "nesterov": lambda: nn.SGD(0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "adam": lambda: nn.Adam(0.01, clip_norm=0.1),
    "adamw with a schedule": lambda: nn.AdamW(nn.WarmUp(nn.CosineDecay(0.01, steps=20), steps=5)),
    "rmsprop": lambda: nn.RMSprop(0.01, momentum=0.5, clip_value=0.01),
    "adagrad": lambda: nn.Adagrad(0.1),
}


@pytest.mark.parametrize("create_optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_each_optimizer_gives_the_eager_weights(create_optimizer):
    compiled, eager = (Learner(transform, optimizer=create_optimizer()) for transform in (nn.jit, keep_eager))
    assert compiled.train(30) == eager.train(30)
    assert_same_weights(compiled.model, eager.model)
    assert compiled.step.compile_count == 1


def test_dropout_and_batch_statistics_match_the_eager_step_across_batch_sizes():
    compiled, eager = (
        Learner(transform, nn.BatchNorm(), nn.Dropout(0.5)) for transform in (nn.jit, keep_eager)
    )
    for row_count in (12, 12, 7, 12, 7):
        assert compiled.step(X[:row_count], Y[:row_count]) == eager.step(X[:row_count], Y[:row_count])
    assert_same_weights(compiled.model, eager.model)
    assert compiled.step.compile_count == 2


def train_gan(transform):
    generator = create_mlp(nn.BatchNorm(), output_size=5)
    critic = nn.Sequential(nn.Dense(8, penalty=nn.L2(0.01)), nn.Dropout(0.2), nn.Tanh(), nn.Dense(1), seed=1)
    critic.predict(X)
    generator_optimizer, critic_optimizer = nn.SGD(0.1, momentum=0.5), nn.SGD(0.05, momentum=0.9)
    differentiate_critic = nn.value_and_grad(
        lambda _, fake: ops.mean(critic(fake)) - ops.mean(critic(X)) + critic.penalties(),
        training=True,
        seed=1,
    )
    differentiate_generator = nn.value_and_grad(
        lambda _: critic.penalties() - ops.mean(critic(generator(ops.random_normal(X.shape)))),
        training=True,
        seed=2,
    )

    @transform
    def take_step(noise):
        for _ in range(2):
            critic_loss, gradients = differentiate_critic(critic.parameters(), generator(noise))
            critic_optimizer.step(critic.parameters(), gradients)
        critic.frozen = True
        generator_loss, gradients = differentiate_generator(generator.trainable_parameters())
        critic.frozen = False
        generator_optimizer.step(generator.trainable_parameters(), gradients)
        return critic_loss, generator_loss, generator(noise)

    return [take_step(X[::-1] * scale) for scale in range(1, 7)], generator, critic


def test_gan_step_reads_each_update_and_matches_the_eager_step():
    (actual, *actual_models), (expected, *expected_models) = train_gan(nn.jit), train_gan(keep_eager)
    for actual_results, expected_results in zip(actual, expected, strict=True):
        for actual_result, expected_result in zip(actual_results, expected_results, strict=True):
            assert_allclose(actual_result, expected_result, atol=1e-5, strict=True)
    for actual_model, expected_model in zip(actual_models, expected_models, strict=True):
        for name, values in expected_model.state_dict().items():
            assert_allclose(actual_model.state_dict()[name], values, atol=1e-5)


def train_q_network(transform):
    online, target, optimizer = create_mlp(), create_mlp(seed=1), nn.Adam(0.01)

    @transform
    def take_step(states, actions, rate):
        # These depend on the online network, and are nevertheless constants of the loss.
        returns = ops.max(online(-states) + target(states), axis=1)
        loss, gradients = nn.value_and_grad(
            lambda _: ops.mse(ops.sum(online(states) * (actions[:, None] == np.arange(3)), axis=1), returns)
        )(online.parameters())
        optimizer.step(online.parameters(), gradients)
        for old, new in zip(target.parameters().values(), online.parameters().values(), strict=True):
            old.assign(old + rate * (new - old))
        return loss

    for rate in (0.5, 0.25, 0.125):
        take_step(X, Y, rate)
    return online, target


def test_soft_target_update_matches_the_eager_step():
    for actual, expected in zip(train_q_network(nn.jit), train_q_network(keep_eager), strict=True):
        assert_same_weights(actual, expected)


def test_assignments_apply_in_order_at_every_call():
    first, second, total = nn.Parameter((2,), [1, 2]), nn.Parameter((2,), [3, 4]), nn.Parameter((), 5.0)

    @nn.jit
    def swap_values():
        previous = first + 0 * total
        first.assign(second)
        second.assign(previous)
        before = total * 2
        total.assign(0.0)
        total.assign(total + ops.sum(first))
        return before, total * 2

    assert swap_values() == (10, 14)
    assert swap_values() == (14, 6)
    assert_array_equal([first.numpy(), second.numpy()], [[1, 2], [3, 4]])


def test_one_optimizer_may_update_some_parameters_twice_in_a_step():
    def train(transform):
        learner = Learner(keep_eager, optimizer=nn.Adam(nn.StepDecay(0.01, steps=5)))
        head = learner.model[-1].parameters()

        @transform
        def take_steps():
            learner.take_step(X, Y)
            learner.optimizer.step(head, learner.differentiate(head, X, Y)[1])

        for _ in range(6):
            take_steps()
        return learner.model

    assert_same_weights(train(nn.jit), train(keep_eager))


def test_random_numbers_are_new_at_each_call_and_repeat_with_a_seed():
    def draw_numbers(seed):
        draw_pair = nn.jit(lambda: (ops.random_normal((4,)), ops.random_normal((4,))), seed=seed)
        return np.concatenate([draw_pair() for _ in range(3)]).ravel()

    assert len({*draw_numbers(None), *draw_numbers(None), *draw_numbers(0), *draw_numbers(1)}) == 96
    assert_array_equal(draw_numbers(0), draw_numbers(0))


def test_seeded_gradient_function_created_in_the_step_draws_new_masks_in_every_signature():
    @nn.jit
    def draw_mask(x):
        return nn.value_and_grad(lambda x: ops.sum(ops.dropout(x, 0.5)), training=True, seed=0)(x)[1]

    masks = [draw_mask(np.ones((row_count, 64)))[0].tobytes() for row_count in (1, 1, 2, 2)]
    assert len(set(masks)) == 4


def test_models_are_built_by_the_first_call():
    def create_model():
        return nn.Sequential(nn.Dense(8), nn.ReLU(), nn.Dense(3), seed=0)

    model, average, optimizer = create_model(), create_model(), nn.Adam(0.01)

    @nn.jit
    def take_step(x, y):
        pairs = list(zip(average.parameters().values(), model.parameters().values(), strict=False))
        parameters = model.trainable_parameters()
        _, gradients = nn.value_and_grad(lambda _: ops.cross_entropy(model(x), y))(parameters)
        optimizer.step(parameters, gradients)
        for old, new in pairs:
            old.assign(new)
        return average(x)

    outputs, expected = [take_step(X, Y) for _ in range(3)], Learner(keep_eager)
    expected.train(3)
    assert_same_weights(model, expected.model)
    assert_array_equal(outputs[-1], expected.model.predict(X))
    assert take_step.compile_count == 1


def test_nested_jit_is_inlined_in_jit_value_and_grad_and_fit():
    scale = 2.0
    multiply = nn.jit(lambda x: x * scale)
    outer = nn.jit(lambda x: multiply(x) + 1)
    model = create_mlp()

    def compute_loss(outputs, targets):
        return multiply(outputs - targets) ** 2

    for scale in (2.0, 3.0):
        assert outer(1.0) == scale + 1
        assert nn.value_and_grad(multiply)(1.0)[1] == scale
        expected = scale**2 * np.mean(model.predict(X) ** 2)
        logs = model.train_on_batch(X, np.zeros((12, 3)), loss=compute_loss)
        assert logs["loss"] == pytest.approx(expected, rel=1e-5)
    assert multiply.compile_count == 0


def test_sparse_embedding_and_gradient_penalty_match_the_eager_step():
    def train(transform):
        model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Flatten(), nn.Dense(3), seed=0)
        model.predict(Y[:, None])
        optimizer = nn.Adam(0.01)

        def compute_loss(_, tokens):
            slopes = nn.grad(lambda x: ops.sum(ops.tanh(model[2](x))))(X[:, :4])
            return ops.cross_entropy(model(tokens), Y) + ops.mean(slopes**2)

        take_step = transform(
            lambda tokens: optimizer.step(
                model.parameters(), nn.grad(compute_loss)(model.parameters(), tokens)
            )
        )
        for offset in (0, 3, 6, 0):
            take_step(Y[:, None] + offset)
        return model

    assert_same_weights(train(nn.jit), train(keep_eager))


def test_custom_op_runs_at_every_call():
    sin = nn.custom_op(np.sin, lambda upstream, _, x: upstream * np.cos(x))
    differentiate = nn.jit(nn.value_and_grad(lambda x: ops.sum(sin(x))))
    for x in X[:3]:
        assert_allclose(differentiate(x)[1], np.cos(x), atol=1e-6)


def test_predictions_and_other_functions_see_each_update():
    learner = Learner(nn.jit)
    predict = nn.jit(learner.model)
    for _ in range(4):
        learner.train(1)
        expected = copy.deepcopy(learner.model).predict(X)
        assert_array_equal(learner.model.predict(X), expected)
        assert_array_equal(predict(X), expected)
    assert predict.compile_count == 1


@pytest.mark.parametrize("copy_object", [copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))])
def test_copied_model_and_optimizer_resume_bit_identically(copy_object):
    original = Learner(nn.jit, optimizer=nn.Adam(nn.CosineDecay(0.01, steps=20)))
    original.train(7)
    resumed = Learner(nn.jit)
    resumed.model, resumed.optimizer = copy_object(original.model), copy_object(original.optimizer)
    assert resumed.train(7) == original.train(7)
    assert_same_weights(resumed.model, original.model)


def test_compiled_and_eager_steps_share_one_optimizer():
    mixed, eager = (
        Learner(transform, optimizer=nn.Adam(nn.CosineDecay(0.01, steps=20)))
        for transform in (nn.jit, keep_eager)
    )
    for _ in range(3):
        mixed.train(3)
        mixed.take_step(X, Y)
    eager.train(12)
    assert_same_weights(mixed.model, eager.model)
