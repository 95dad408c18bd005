"""The runtime validates program descriptors, and keys cached tensors by their exact computation."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastnn import _native
from fastnn._native import DType, Precision, SizeKind, Storage

SIZES = [
    (SizeKind.constant, 4, 0),
    (SizeKind.constant, 8, 0),
    (SizeKind.constant, 0, 0),
    (SizeKind.constant, 1, 0),
    (SizeKind.constant, 2, 0),
]
FOUR, EIGHT, ZERO, ONE, TWO = range(5)
# Each has four elements, except OVERSIZED_VIEW.
TENSORS = [
    (Storage.state, 0, [0], -1, DType.float32),
    (Storage.cached, 0, [0], -1, DType.float32),
    (Storage.result, 0, [0], -1, DType.float32),
    (Storage.arena, 0, [0], -1, DType.float32),
    (Storage.cached, 0, [1], -1, DType.float32),
    (Storage.state, 0, [ONE, TWO, TWO], -1, DType.float32),
    (Storage.result, 0, [ONE, TWO, TWO], -1, DType.float32),
    (Storage.arena, 1, [0], -1, DType.int32),
    (Storage.state, 0, [0], -1, DType.int32),
    (Storage.cached, 0, [0], -1, DType.bfloat16),
]
STATE, CACHED, RESULT, ARENA, OVERSIZED_VIEW, MATRIX, RESULT_MATRIX, INDICES, INDEX_STATE, PAIRS = range(10)
WEIGHT = np.array([-1, 2, -3, 4], np.float32)


def create_call(source, destination, kernel="relu", fused=None, **attributes):
    return kernel, {"x": source}, {"y": destination}, attributes, fused


def create_fused_work(
    *,
    addend=None,
    has_relu=False,
    mask=None,
    broadcasts=(),
    slices=(),
    pool=None,
    updates=(),
    precision=Precision.float32,
):
    return (addend, has_relu, mask), dict(broadcasts), dict(slices), pool, dict(updates), precision


def create_program(*calls, preparation_call_count=0):
    """Every state tensor must match its array, so the int32 one is kept only for the calls that read it."""
    tensors = list(TENSORS)
    if not any(INDEX_STATE in call[1].values() for call in calls):
        tensors[INDEX_STATE] = tensors[STATE]
    return _native.Program(SIZES, tensors, [], calls, preparation_call_count)


def run_program(program, weights=None, callback=print):
    """By default `WEIGHT` is the only cached weight, at version 0."""
    result = np.empty(4, np.float32)
    program.run([], [WEIGHT], [], [result], 1, False, 0, 0, weights or ([id(WEIGHT)], [0]), False, callback)
    return result


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (("relu", {"x": STATE, "bias": STATE}, {"y": RESULT}, {}, None), "input 'bias'"),
        (("relu", {"x": STATE}, {"y": RESULT, "x": ARENA}, {}, None), "output 'x'"),
        (create_call(STATE, RESULT, slope=0.5, mode="fast"), "attribute 'mode', attribute 'slope'"),
    ],
)
def test_binding_rejects_names_that_the_kernel_does_not_read(call, expected):
    assert_array_equal(run_program(create_program(create_call(STATE, RESULT))), [0, 2, 0, 4])
    with pytest.raises(ValueError, match=f"^relu: unexpected {expected}, which the kernel does not read"):
        run_program(create_program(call))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"has_relu": True}, "epilogue"),
        ({"addend": STATE}, "epilogue"),
        ({"mask": STATE}, "epilogue"),
        ({"broadcasts": {"left": (ONE, FOUR, False)}}, "broadcast of 'left'"),
        ({"slices": {"left": (FOUR, FOUR, ZERO)}}, "slice of 'left'"),
        ({"pool": ([ONE, ONE], [TWO, TWO])}, "fused max pool"),
        ({"updates": {"y": ("sgd", STATE, [], STATE, None, (np.inf, 0, 0))}}, "optimizer update of 'y'"),
        ({"precision": Precision.bfloat16}, "precision bfloat16"),
    ],
)
def test_matmul_rejects_fused_work(fields, expected):
    call = "matmul", {"left": MATRIX, "right": MATRIX}, {"y": RESULT_MATRIX}, {}
    product = WEIGHT.reshape(2, 2) @ WEIGHT.reshape(2, 2)
    assert_array_equal(run_program(create_program((*call, create_fused_work()))), product.ravel())
    with pytest.raises(ValueError, match=f"^matmul: unexpected {expected}, which the kernel does not read"):
        run_program(create_program((*call, create_fused_work(**fields))))


@pytest.mark.parametrize(
    ("calls", "preparation_call_count", "message"),
    [
        ([create_call(STATE, RESULT)], 2, r"'preparation_call_count' is 2, expected an integer in \[0, 1\]"),
        ([create_call(99, RESULT)], 0, "'tensors' has no entry 99"),
        ([create_call(STATE, STATE)], 0, "output 'y' has state storage"),
        ([create_call(STATE, CACHED)], 0, "output 'y' has cached storage"),
        ([create_call(ARENA, CACHED)], 1, "input 'x' has arena storage"),
        ([create_call(CACHED, RESULT)], 0, "input 'x' reads cached slot 0"),
        ([create_call(STATE, CACHED)] * 2, 2, "output 'y' writes cached slot 0"),
        (
            [create_call(STATE, CACHED), create_call(OVERSIZED_VIEW, RESULT)],
            1,
            "has 32 bytes.*at most the 16",
        ),
        ([create_call(STATE, INDICES)], 0, "relu: 'y' has dtype int32, expected float32"),
        ([create_call(STATE, PAIRS)], 1, "relu: 'y' has dtype bfloat16, expected float32"),
        ([create_call(STATE, RESULT, "cast_to_float32")], 0, "'x' has dtype float32, expected int32"),
        ([create_call(INDEX_STATE, RESULT, "cast_to_float32")], 0, r"'states\[0\]' has dtype float32"),
        ([create_call(STATE, RESULT, fused=create_fused_work(mask=99))], 0, "'tensors' has no entry 99"),
        (
            [create_call(STATE, RESULT, fused=create_fused_work(pool=([99], [])))],
            0,
            "'sizes' has no entry 99",
        ),
        ([create_call(STATE, RESULT, "rleu")], 0, "'kernel' is 'rleu'"),
    ],
)
def test_invalid_descriptor_is_rejected(calls, preparation_call_count, message):
    with pytest.raises(ValueError, match=message):
        run_program(create_program(*calls, preparation_call_count=preparation_call_count))


def create_caching_program(kernel, **attributes):
    calls = create_call(STATE, CACHED, kernel, **attributes), create_call(CACHED, RESULT)
    return create_program(*calls, preparation_call_count=1)


def test_missing_weight_versions_are_rejected():
    with pytest.raises(ValueError, match="'weights' has 1 identities and 0 versions, expected 1"):
        run_program(create_caching_program("relu"), weights=([1], []))


def test_calls_that_differ_in_an_attribute_do_not_share_an_entry():
    scales = [1.0, 2.0, -1.0]
    programs = [create_caching_program("affine", scale=scale, offset=0.0) for scale in scales]
    for program, scale in zip(programs * 2, scales * 2, strict=True):
        assert_array_equal(run_program(program), np.maximum(WEIGHT * scale, 0))


def test_calls_that_differ_in_fused_work_do_not_share_an_entry():
    matrix = WEIGHT.reshape(2, 2)
    product = (matrix @ matrix).ravel()
    cases = [
        ({}, product),
        ({"has_relu": True}, np.maximum(product, 0)),
        ({"addend": STATE}, product + WEIGHT),
        ({"mask": STATE}, product * (WEIGHT > 0)),
    ]
    tensors = [*TENSORS[:INDICES], (Storage.cached, 0, [TWO, TWO], -1, DType.float32)]
    programs = []  # a cache entry lives as long as a program that uses it
    for fields, expected in cases:
        dense = (
            "dense",
            {"x": MATRIX, "weight": MATRIX},
            {"y": len(tensors) - 1},
            {},
            create_fused_work(**fields),
        )
        calls = dense, create_call(CACHED, RESULT, "affine", scale=1.0, offset=0.0)
        programs.append(_native.Program(SIZES, tensors, [], calls, 1))
        assert_array_equal(run_program(programs[-1]), expected)


def test_callbacks_of_different_programs_do_not_share_an_entry():
    programs = [create_caching_program("callback", function=[2]) for _ in range(2)]
    for value, program in enumerate(programs):
        outputs = {"y": np.full(4, value, np.float32)}
        assert_array_equal(run_program(program, callback=lambda *_, outputs=outputs: outputs), outputs["y"])


def test_failed_computation_is_retried():
    program = create_caching_program("callback", function=[2])
    with pytest.raises(ZeroDivisionError):
        run_program(program, callback=lambda *_: 1 / 0)
    assert_array_equal(run_program(program, callback=lambda *_: {"y": abs(WEIGHT)}), abs(WEIGHT))


def test_pinned_value_is_not_overwritten_by_a_newer_version():
    weight = np.ones(4, np.float32)
    calls = [
        create_call(STATE, CACHED),
        create_call(CACHED, ARENA, "callback", function=[2]),
        create_call(CACHED, RESULT),
    ]
    program = create_program(*calls, preparation_call_count=1)

    def run_at_version(version, action):
        def invoke_action(*_):
            action()
            return {"y": weight}

        weight[:], result = version, np.empty(4, np.float32)
        program.run(
            [], [weight], [], [result], 1, False, 0, 0, ([id(weight)], [version]), False, invoke_action
        )
        assert_array_equal(result, version)

    run_at_version(1, lambda: run_at_version(2, list))
