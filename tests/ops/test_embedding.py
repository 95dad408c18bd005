from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import reference
from checking import check_op, compose_references, compute_product_norms, generate_normal_arrays, rows, widths
from fastnn import ops, value_and_grad


def generate_tokens(vocabulary_size, shape):
    return np.random.default_rng(0).integers(vocabulary_size, size=shape)


@given(st.sampled_from([1, 2, 30, 3000]), widths | st.just(300), rows, st.integers(1, 30))
def test_embedding(vocabulary_size, embedding_size, row_count, step_count):
    tokens = generate_tokens(vocabulary_size, (row_count, step_count))
    (table,) = generate_normal_arrays((vocabulary_size, embedding_size))
    check_op(
        partial(ops.embedding, tokens),
        partial(reference.embedding, tokens),
        table,
        get_term_norms=compute_product_norms,
    )


@pytest.mark.parametrize("vocabulary_size", [10, 1000])
def test_dense_after_embedding_with_small_and_large_vocabulary(vocabulary_size):
    tokens = generate_tokens(vocabulary_size, (6, 20))
    check_op(
        lambda table, weight, bias: ops.dense(ops.embedding(tokens, table), weight, bias),
        compose_references((partial(reference.embedding, tokens), 0), (reference.dense, 2)),
        *generate_normal_arrays((vocabulary_size, 12), (12, 33), (33,)),
    )


def score_tokens(tokens, table, queries):
    return ops.sum(queries[:, None] * ops.embedding(tokens, table), axis=-1)


def compute_reference_scores(tokens, table, queries):
    vectors, scatter = reference.embedding(tokens, table)

    def backward(upstream):
        (table_gradient,) = scatter(upstream[..., None] * queries[:, None].astype(float))
        return table_gradient, np.einsum("nk,nkd->nd", upstream, vectors)

    return np.einsum("nkd,nd->nk", vectors, queries), backward


@given(st.sampled_from([1, 30, 3000]), widths, rows, st.integers(1, 9))
def test_dot_products_with_looked_up_rows(vocabulary_size, embedding_size, row_count, token_count):
    tokens = generate_tokens(vocabulary_size, (row_count, token_count))
    check_op(
        partial(score_tokens, tokens),
        partial(compute_reference_scores, tokens),
        *generate_normal_arrays((vocabulary_size, embedding_size), (row_count, embedding_size)),
        get_term_norms=compute_product_norms,
    )


@pytest.mark.parametrize("token", [-1, 5, 1.5])
def test_invalid_tokens_are_rejected(token):
    with pytest.raises(ValueError, match=r"tokens .* from 0 to 4, but row 1"):
        ops.embedding([[0], [token]], np.ones((5, 2)))


@pytest.mark.parametrize(
    ("token", "message"),
    [
        (-0.5, r"index -1, expected an integer in \[0, 5\)"),
        (-1, r"index -1, expected an integer in \[0, 5\)"),
        (5, r"index 5, expected an integer in \[0, 5\)"),
        (np.nan, "a computed token or label is nan"),
    ],
)
def test_kernel_validates_computed_tokens(token, message):
    with pytest.raises(ValueError, match=message):
        value_and_grad(lambda table: ops.sum(ops.embedding(ops.add([0.0], [token]), table)))(np.ones((5, 2)))
