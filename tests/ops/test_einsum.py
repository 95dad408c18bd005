"""`einsum` agrees with NumPy, and runs on the GEMM kernels."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastnn as nn
import reference as ref
from checking import assert_close, check_op, generate_normal_arrays, record_calls
from fastnn import ops
from tiny import LambdaLayer, generate_normal, generate_sequences

SIZES = {"a": 2, "b": 3, "c": 4, "d": 3, "E": 1}


def check_einsum(subscripts, *shapes):
    check_op(
        partial(ops.einsum, subscripts),
        partial(ref.einsum, subscripts),
        *generate_normal_arrays(*shapes),
        get_term_norms=lambda *_: [1] * (len(shapes) + 1),
    )


@given(st.lists(st.text(list(SIZES), max_size=4), min_size=1, max_size=4), st.data())
def test_random_subscripts_match_numpy(terms, data):
    labels = data.draw(st.permutations(sorted(set("".join(terms)))))
    output = data.draw(st.just("") | st.integers(0, 5).map(lambda count: "->" + "".join(labels[:count])))
    check_einsum(",".join(terms) + output, *([SIZES[label] for label in term] for term in terms))


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("...ij, ...jk", [(2, 1, 3, 4), (5, 4, 2)]),
        ("i...,i...->...", [(3, 2), (3, 4, 2)]),
        ("i...i", [(3, 2, 3)]),
        ("...,a->a...", [(), (3,)]),
        ("ij,jk", [(2, 1), (3, 4)]),
        ("ij,ij->i", [(1, 3), (4, 3)]),
        ("bij,bj->bi", [(3, 2, 19), (3, 19)]),
        ("aB", [(2, 3)]),
        ("iji,kjj->ki", [(2, 3, 2), (4, 3, 3)]),
        ("bthd,bshd->bhts", [(2, 3, 2, 4), (2, 5, 2, 4)]),
        ("bi,oij,bj->bo", [(3, 2), (4, 2, 5), (3, 5)]),
    ],
)
def test_ellipses_broadcasting_and_diagonals_match_numpy(subscripts, shapes):
    check_einsum(subscripts, *shapes)


@pytest.mark.parametrize(
    "subscripts",
    [
        f"{batch}{left},{batch}{right}->{batch}{output}"
        for batch in ("", "b")
        for left in ("ij", "ji")
        for right in ("jk", "kj")
        for output in ("ik", "ki")
    ],
)
def test_matrix_product_is_one_gemm_without_copies(subscripts):
    sizes = {"b": 2, "i": 3, "j": 4, "k": 5}
    shapes = [[sizes[label] for label in term] for term in subscripts.split("->")[0].split(",")]
    with record_calls() as calls:
        ops.einsum(subscripts, *generate_normal_arrays(*shapes))
    assert [op.kernel for op, _ in calls] in (["dense"], ["matmul"])
    check_einsum(subscripts, *shapes)


def test_chain_is_contracted_from_its_vector():
    matrix, vector = np.ones((2**17, 1)), np.ones(2**17)  # the product of the matrices would take 64 GB
    assert (ops.einsum("ij,kj,k->i", matrix, matrix, vector) == 2**17).all()


def test_one_program_serves_all_symbolic_sizes():
    model = nn.Sequential(LambdaLayer(lambda x: ops.einsum("ntc,nsc,nsd->ntd", x, x, x)))
    model.predict(generate_normal(2, 5, 3))
    with record_calls() as calls:
        x = generate_normal(4, 7, 3)
        assert_close(model.predict(x), np.einsum("ntc,nsc,nsd->ntd", x, x, x))
    assert not calls


def test_ragged_rows_and_steps_are_contracted_together():
    sequences = generate_sequences([2, 5], 3)
    rows = np.concatenate(sequences)
    gram = ops.calling.operation(lambda x: ops.einsum("ntc,ntd->cd", *[ops.calling.convert_to_value(x)] * 2))
    assert_close(gram(sequences), rows.T @ rows)


@pytest.mark.parametrize(
    ("subscripts", "message"),
    [
        ("ij", "names 1 operands, got 2"),
        ("ij,j", "'j' .* each axis of operand 1"),
        ("ij,ijk...", "each axis of operand 1"),
        ("ij,jk", "'j' has the size 2 in operand 1 and 3"),
        ("ii,jk", "label 'i', expected one size"),
        ("ij,ij->ii", "must occur once"),
        ("ij,ij->k", "also in an operand"),
        ("...j,ij->i", "must keep the axes of '...'"),
        ("i1,ij", "letters and at most one"),
    ],
)
def test_invalid_subscripts_are_named(subscripts, message):
    with pytest.raises(ValueError, match=f"ops.einsum: .*{message}"):
        ops.einsum(subscripts, np.ones((2, 3)), np.ones((2, 3)))
