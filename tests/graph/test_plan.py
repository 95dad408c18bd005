"""Values share an arena slot only if their live ranges are disjoint."""

import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import fastnn as nn
from fastnn.graph.nodes import Value
from fastnn.graph.plan import assign_slots
from fastnn.ops.elementwise import ADD
from fastnn.ops.matmul import MATMUL
from tiny import generate_normal

OUT_OF_PLACE_OP, IN_PLACE_OP = MATMUL, ADD
# Each node's choice of op or size, and the distances to the producers of its two inputs.
GRAPHS = st.lists(st.tuples(st.integers(0, 3), st.integers(1, 6), st.integers(1, 6)), min_size=1, max_size=20)


def get_earlier_value(values, distance):
    return values[-min(distance, len(values))]


def assign_chain_slots(op):
    values = [Value((100,))]
    for _ in range(50):
        values.append(op.apply((100,), {"left": values[-1], "right": values[-1]}))
    return set(assign_slots([value.node for value in values[1:]], values[:1], set()).values())


def test_chain_uses_two_slots_or_one_if_in_place():
    assert (len(assign_chain_slots(OUT_OF_PLACE_OP)), len(assign_chain_slots(IN_PLACE_OP))) == (2, 1)


@given(GRAPHS)
def test_values_with_overlapping_live_ranges_have_different_slots(graph):
    values, last_use = [Value((8,))], {}
    for node_index, (size, left, right) in enumerate(graph, 1):
        inputs = {"left": get_earlier_value(values, left), "right": get_earlier_value(values, right)}
        last_use |= dict.fromkeys(inputs.values(), node_index)
        values.append(OUT_OF_PLACE_OP.apply((8 << size,), inputs))
    slots = assign_slots([value.node for value in values[1:]], values[:1], set())
    for (_, earlier_value), (definition_index, later_value) in itertools.combinations(enumerate(values), 2):
        assert slots[earlier_value] != slots[later_value] or last_use.get(earlier_value, 0) < definition_index


@given(GRAPHS)
def test_random_graph_with_skip_connections_matches_numpy(graph):
    def evaluate_graph(x, ops):
        values = [x]
        for op_index, *distances in graph:
            left, right = (get_earlier_value(values, distance) for distance in distances)
            values.append(
                [ops.tanh(left + right), left * ops.tanh(right), ops.tanh(left - right), -left][op_index]
            )
        return ops.sum(values[-1] * weights + get_earlier_value(values, 3))

    x, weights, direction = (generate_normal(3, 5, seed=seed) for seed in range(3))
    value, gradient = nn.value_and_grad(evaluate_graph)(x, nn.ops)
    exact = evaluate_graph(x + 1e-20j * direction.astype(complex), np)  # complex-step differentiation
    assert_allclose([value, np.sum(gradient * direction)], [exact.real, exact.imag * 1e20], 1e-4, 1e-4)
