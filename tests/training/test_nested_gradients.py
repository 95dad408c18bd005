"""`grad` and `value_and_grad` inside each other, inside `forward` and inside a loss."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastnn as nn
from checking import assert_close, record_calls
from fastnn import ops
from tiny import fit_quietly, generate_normal, generate_sequences

X = generate_normal(6, 3)


class InputGradient(nn.Model):
    """Predicts the gradient of the sum of `body` with respect to its input."""

    def __init__(self, body):
        self.body = body

    def forward(self, x):
        return nn.grad(lambda inputs: ops.sum(ops.sin(self.body(inputs))))(x)


def test_derivatives_nest_to_any_order():
    derivative, results = lambda x: x**4 + ops.sin(x), []
    for _ in range(6):
        derivative = nn.grad(derivative)
        results.append(derivative(2.0))
    sine, cosine = np.sin(2), np.cos(2)
    assert_allclose(results, [32 + cosine, 48 - sine, 48 - cosine, 24 + sine, cosine, -sine], rtol=1e-6)


def test_derivative_of_a_constant_gradient_is_zero():
    assert nn.grad(nn.grad(lambda x: 3 * ops.relu(x)))(2.0) == 0
    with pytest.raises(ValueError, match=r"^grad: the result does not depend on the first argument"):
        nn.grad(lambda x: ops.sum(X))(2.0)


def test_inner_gradient_is_partial():
    assert nn.grad(lambda x: x * nn.grad(lambda y: x + y)(x))(5.0) == 1
    compute_partials = nn.grad(lambda pair: pair[0] * pair[1] ** 2)
    _, (left, right) = nn.value_and_grad(lambda x: (x, compute_partials((x, x))))(3.0)[0]
    assert (left, right) == (9, 18)


@pytest.mark.parametrize(
    "precompute", [ops.tanh, lambda table: table.T, lambda table: ops.embedding(np.arange(32) % 8, table)]
)
def test_value_computed_before_the_function_is_a_constant(precompute):
    table = nn.Parameter((8, 8), generate_normal(8, 8))

    def differentiate(captured):
        return nn.grad(lambda table: ops.sum((captured @ table) ** 2) + ops.sum(table @ captured[:8]))(table)

    nested = ops.calling.operation(lambda: differentiate(precompute(ops.calling.convert_to_value(table))))()
    assert_close(nested, differentiate(precompute(table.numpy())))


def test_gradient_of_an_embedded_input_is_not_bypassed():
    table, weight = generate_normal(4, 8), generate_normal(8, 2)
    compute_gradient = nn.grad(lambda embedded: ops.sum(embedded @ weight))
    actual = ops.calling.operation(lambda: compute_gradient(ops.embedding(np.arange(32) % 4, table)))()
    assert_close(actual, np.tile(weight.sum(1), (32, 1)))


def test_nested_call_inherits_training_unless_it_is_given():
    def count_dropped(outer, inner):
        compute_gradient = nn.grad(lambda x: ops.sum(ops.dropout(x, 0.5)), training=inner)
        compute_pair = nn.value_and_grad(lambda x: (ops.sum(x), compute_gradient(x)), training=outer, seed=0)
        return np.count_nonzero(compute_pair(X)[0][1] == 0)

    assert count_dropped(True, None) == count_dropped(False, True) > 0
    assert count_dropped(False, None) == count_dropped(True, False) == 0


def test_hessian_vector_product_of_model_parameters():
    model = nn.Sequential(nn.Dense(2, bias=False), seed=0)
    model.predict(X)
    (name,), vector = model.parameters(), generate_normal(3, 2)
    compute_gradients = nn.grad(lambda _: ops.mse(model(X), np.ones((6, 2))))
    products = nn.grad(lambda parameters: ops.sum(compute_gradients(parameters)[name] * vector))(
        model.parameters()
    )
    assert_close(products[name], X.T @ X @ vector / 6)


def test_first_order_gradient_runs_only_the_fused_kernels():
    def compute_loss(x):
        return ops.sum(ops.softmax(ops.layer_norm(x, np.ones(3), np.ones(3))) * X)

    with record_calls() as calls:
        nn.value_and_grad(compute_loss)(X)
    assert not {op.name for op, _ in calls} & {"sqrt", "divide", "subtract"}


BODIES = {
    "perceptron": (lambda: [nn.Dense(5), nn.BatchNorm(), nn.GELU(), nn.Dense(1)], X),
    "convolution": (lambda: [nn.Conv2D(4, 3), nn.Tanh(), nn.MaxPool2D(2)], generate_normal(5, 6, 6, 2)),
    "transformer": (lambda: [nn.TransformerBlock(2, 8, causal=True)], generate_normal(3, 5, 4)),
    "ragged transformer": (lambda: [nn.TransformerBlock(2, 8)], generate_sequences([3, 12, 5], 4)),
    "ragged convolution": (
        lambda: [nn.Conv1D(16, 3), nn.GlobalMaxPool()],
        generate_sequences([40, 62, 55], 16),
    ),
}


@pytest.mark.parametrize(("create_layers", "x"), BODIES.values(), ids=BODIES)
def test_gradient_in_forward_predicts_and_trains(create_layers, x):
    model = nn.Sequential(InputGradient(nn.Sequential(*create_layers())), seed=0)
    predictions = model.predict(x, batch_size=2)
    for actual, expected in zip(predictions, model(x), strict=True):
        assert_close(actual, expected, 1e-4)
    assert nn.check_gradients(model, x, sample_count=3) < 1e-2

    parameters = model.trainable_parameters()
    gradients = nn.grad(lambda _: ops.mse(model(x), x), training=True)(parameters)
    initial_weights = model.state_dict()
    fit_quietly(model, x, x, loss="mse", optimizer=nn.SGD(1.0), epochs=1, shuffle=False)
    for name, parameter in parameters.items():
        assert_allclose(initial_weights[name] - parameter.numpy(), gradients[name], atol=2e-5)


def test_ragged_attention_accepts_longer_sequences_later():
    model = nn.Sequential(InputGradient(nn.MultiHeadAttention(2)), seed=0)
    for lengths in ([3, 5], [20, 4], [2, 6]):
        x = generate_sequences(lengths, 4)
        model.predict(x)
        parameters, initial_weights = model.trainable_parameters(), model.state_dict()
        gradients = nn.grad(lambda _, x=x: ops.mse(model(x), x))(parameters)
        model.train_on_batch(x, x, loss="mse", optimizer=nn.SGD(1.0))
        for name, parameter in parameters.items():
            assert_allclose(initial_weights[name] - parameter.numpy(), gradients[name], atol=2e-5)


def test_gradient_in_a_loss_trains_like_its_closed_form():
    def create_loss(compute_slopes):
        return lambda outputs, targets: (compute_slopes(outputs) - targets) ** 2

    models = [nn.Sequential(nn.Dense(3), seed=0) for _ in range(2)]
    for model, compute_slopes in zip(models, (nn.grad(lambda y: ops.sum(ops.sin(y))), ops.cos), strict=True):
        fit_quietly(model, X, X, loss=create_loss(compute_slopes), epochs=3, batch_size=4)
    assert_close(*(model.predict(X) for model in models))


def test_grad_rejects_a_function_that_is_not_callable():
    with pytest.raises(TypeError, match="grad: function must be callable, got 3"):
        nn.grad(3)


def test_kernels_between_parallel_gemms_of_tall_matrices_are_parallel():
    nn.set_num_threads(2)
    model = nn.Sequential(nn.Dense(32), nn.Dense(32), nn.Tanh(), nn.Dense(32), seed=0)
    for row_count, thread_count in ((1024, 2), (64, 1)):
        times = model.profile(
            generate_normal(row_count, 2), generate_normal(row_count, 32), loss="mse", batch_size=row_count
        )
        assert {entry.threads for entry in times if entry.kernel == "tanh_gradient"} == {thread_count}
