"""Fuzzes the extension: any arguments give a result or an exception. `make sanitize` also checks memory."""

import copy
import operator
import sys
from contextlib import suppress
from functools import cache
from unittest import mock

import numpy as np
import pytest
import scipy.sparse

import fastnn as nn
from checking import force_precision
from fastnn import _native, ops
from fastnn._native import DType, Precision, SizeKind, Storage
from fastnn.ops import calling
from output_layers import Argmax, TokenModel, select_for_all_sizes
from processes import run_command
from random_models import RandomModelCase
from tiny import compute_smoke_test_losses, fit_quietly, generate_normal, generate_sequences

EXPECTED_ERRORS = (ValueError, TypeError, IndexError, MemoryError)
EDGE_CASE_SIZES = [-(2**40), -3, -1, 0, 1, 1, 2, 2, 3, 4, 5, 7, 16, 17, 64, 2**20, 2**31 - 1, 2**31, 2**47]
EDGE_CASE_VALUES = np.array([np.nan, np.inf, -np.inf, -1, -0.5, 0, 1, 2, 3, 1e3, 1e9, 1e30], np.float32)
EDGE_CASE_INDICES = np.array([-(2**31), -2, -1, 3, 1000, 0, 1, 2, 3, 2**24 + 1, 2**31 - 1], np.int32)
ARRAY_DTYPES = {
    DType.float32: np.float32,
    DType.int32: np.int32,
    DType.int8: np.int8,
    DType.bfloat16: np.uint16,
}
SIZE_OPERATORS = {
    SizeKind.add: operator.add,
    SizeKind.subtract: operator.sub,
    SizeKind.multiply: operator.mul,
    SizeKind.divide: operator.floordiv,
    SizeKind.maximum: np.maximum,
    SizeKind.total: lambda left, _: left.sum(keepdims=True),
}


@select_for_all_sizes()
def run_output_layer_kernels():
    tokens = np.arange(12).reshape(4, 3)
    for is_tied in (False, True):
        model = TokenModel(37, 6, is_tied=is_tied, seed=0)
        fit_quietly(model, tokens, tokens, loss=nn.CrossEntropy(label_smoothing=0.1), metrics=["accuracy"])
        nn.Sequential(model, Argmax()).predict(tokens)


def run_row_update_kernels():
    sequences = [np.arange(length) % 5 for length in (3, 70)]
    for optimizer in (nn.Adam(clip_norm=1), nn.SGD(0.1, gradient_noise=0.1)):
        model = nn.Sequential(nn.Embedding(40, 3, sparse=True), nn.GlobalAvgPool(), seed=0)
        fit_quietly(model, sequences, [0, 1], optimizer=optimizer)
    tokens = np.arange(12).reshape(4, 3)
    nn.value_and_grad(lambda table: ops.sum(ops.sum(ops.embedding(tokens, table) * table[:4, None], -1)))(
        generate_normal(12, 5)
    )
    with mock.patch.object(nn.optimizers.row_selection, "_MIN_TABLE_SIZE", 0):
        matrix = scipy.sparse.random(2, 300, 0.02, "csr", random_state=0)
        fit_quietly(nn.Sequential(nn.Dense(3), seed=0), matrix, [0, 1], optimizer=nn.Adagrad(clip_norm=1))


def run_indexing_kernels():
    def apply_indexing_ops(x):
        values, indices = ops.top_k(x, 2, axis=1)
        segment_ids = ops.random_categorical(x)
        results = (
            ops.scatter_add_along_axis(x, indices, values, 1)[:, [0, -1], ops.arange(2)],
            ops.segment_max(x, segment_ids, 4),
            ops.logsumexp(x, 1),
            ops.logsumexp(ops.take(x, [2, 0], 2) * ops.random_uniform((2,))),
            scipy.sparse.eye_array(5, 2) @ values,
        )
        return sum(map(ops.sum, results))

    for x in (generate_normal(2, 40, 3), generate_sequences([2, 35], 3)):
        nn.value_and_grad(apply_indexing_ops)(x)


def run_remaining_kernels():
    """Run the kernels that the random models do not use."""
    images, labels = generate_normal(4, 6, 6, 3), np.arange(4) % 2
    spatial_layers = [
        nn.PReLU(),
        nn.RandomCrop(5, padding=1),
        nn.LocallyConnected2D(4, 2),
        nn.ConvTranspose2D(3, 2, stride=2),
    ]
    activations = [nn.ELU(), nn.SiLU(), nn.Softplus(), nn.LeakyReLU(), nn.Normalize()]
    for loss in ("binary_cross_entropy", "huber", "mae"):
        layers = copy.deepcopy([*spatial_layers, nn.UpSample2D(), *activations, nn.Flatten(), nn.Dense(1)])
        optimizer = nn.RMSprop(clip_norm=1, momentum=0.5)
        fit_quietly(
            nn.Sequential(*layers, seed=0),
            images,
            labels,
            loss=loss,
            optimizer=optimizer,
            metrics=["accuracy"] * (len(loss) > 5),
        )
    fit_quietly(nn.Sequential(nn.Dense(3), seed=0), generate_sequences([5, 7], 2), [[0, 1], [1]], loss="ctc")
    sparse = scipy.sparse.random(4, 3000, 0.002, "csr", random_state=0)
    fit_quietly(nn.Sequential(nn.Dense(3), seed=0), sparse, labels, metrics=["f1", "top_2_accuracy"])
    fit_quietly(nn.Sequential(nn.Dense(3), seed=0), scipy.sparse.csr_matrix(images[:, 0, 0]), labels)

    fit_quietly(
        nn.Sequential(nn.Flatten(), nn.Dense(1), seed=0),
        images,
        labels,
        loss="binary_cross_entropy",
        metrics=["f1"],
    )
    ops.cross_entropy(images[:, 0, 0], labels, ignore_label=1)
    calling.operation(lambda x: ops.embedding(ops.argmax(x) * 2, np.ones((6, 2))))(images)
    calling.operation(lambda x: ops.embedding(calling.convert_to_value(x)[::2], np.ones((2, 2))))(labels)

    residual = nn.Residual(nn.Dense(9), nn.GELU(), nn.Dense(3), nn.Dropout(0.5))
    layers = nn.Dense(3), residual, nn.Residual(nn.LayerNorm(), nn.Tanh()), nn.Flatten(), nn.Dense(2)
    fit_quietly(nn.Sequential(*layers, seed=0), images, labels)

    warps = nn.RandomResizedCrop(5), nn.RandomAffine(degrees=30), nn.Resize((4, 7))
    layers = (
        nn.Dense(3),
        *warps,
        nn.ColorJitter(hue=0.1),
        nn.Cutout(2),
        nn.MixUp(),
        nn.GroupNorm(3),
        nn.HardSwish(),
    )
    fit_quietly(nn.Sequential(*layers, nn.Flatten(), nn.Dense(2), seed=0), images, labels)

    narrow_layers = nn.Conv2D(2, 3), nn.MaxPool2D(2), nn.Flatten(), nn.Dense(2)
    fit_quietly(nn.Sequential(*narrow_layers, seed=0), images, labels)

    bfloat16_patch = mock.patch.object(_native, "has_fast_bfloat16", True)
    with (
        bfloat16_patch,
        mock.patch.object(nn.passes.precision, "is_bfloat16_profitable", return_value=_native.has_bfloat16),
    ):
        layers = nn.Conv2D(5, 2, stride=2), nn.Reshape((9, 5)), nn.Conv1D(4, 2), nn.GRU(7), nn.Dense(3)
        fit_quietly(nn.Sequential(*layers, seed=0), images, labels, precision="bfloat16")

    run_output_layer_kernels()
    run_row_update_kernels()
    pooled_layers = nn.Dense(16), nn.Conv1D(16, 3), nn.GlobalMaxPool(), nn.Dense(2)
    fit_quietly(nn.Sequential(*pooled_layers, seed=0), generate_normal(4, 60, 2), labels)
    ragged_layers = nn.Dense(16), nn.Conv1D(20, 3), nn.ReLU(), nn.GlobalMaxPool(), nn.Dense(2)
    fit_quietly(nn.Sequential(*ragged_layers, seed=0), generate_sequences([30, 50], 2), labels[:2])

    decoder = nn.Sequential(nn.TransformerBlock(2, 4, causal=True, rotary=nn.RotaryEmbedding()), seed=0)
    for chunk in (generate_sequences([5, 7], 8), generate_sequences([1, 1], 8)):
        decoder.step(chunk, decoder.step(chunk)[1])

    nn.RBM(5, persistent=True, seed=0).fit(images > 0, verbose=False)
    for activation in ("step", "sigmoid"):
        nn.Perceptron(activation=activation).fit(images, [0, 1, 2, 1], epochs=1, verbose=False)

    def apply_mixed_ops(x):
        square = ops.log_softmax(x @ ops.transpose(x, (0, 1, 3, 2)))[:, ::-2]
        return ops.max(ops.where(square > -1, square**2, ops.cumsum(ops.exp(square))))

    nn.value_and_grad(apply_mixed_ops)(images)
    nn.value_and_grad(lambda x: ops.sum(ops.gelu(ops.rms_norm(x, np.ones(3)), approximate=True)))(images)

    def apply_attention(operands):
        x, sequences = operands
        masked = ops.attention(x, x[:, 1:, :2], x[:, 1:, :2, :2], mask=np.tri(6, 5), dropout=0.1)
        ragged = ops.attention(x, sequences, sequences, causal=True, mask=sequences[:, :, 0, 0] > 0)
        return ops.sum(masked) + ops.sum(ragged)

    attention_operands = images, generate_sequences([3, 20, 1, 70], 3, 3)
    nn.value_and_grad(apply_attention, training=True)(attention_operands)
    if _native.has_bfloat16:
        with (
            force_precision(nn.graph.dtypes.Precision.BFLOAT16),
            mock.patch.object(nn.passes.precision, "is_bfloat16_profitable", return_value=True),
        ):
            nn.value_and_grad(apply_attention)(attention_operands)

    def apply_elementwise_ops(x):
        size = abs(x) + 1
        results = (
            ops.log(size),
            ops.sqrt(size),
            ops.sin(x) + ops.cos(x) + ops.erf(x),
            size**1.3,
            ops.clip(x, 0, 1),
            ops.maximum(x, -x),
            x <= size,
            ops.norms.compute_l1_l2_penalty(x, 1, 1),
        )
        return ops.sum(sum(results))

    nn.value_and_grad(apply_elementwise_ops)(images)
    nn.grad(lambda x: ops.sum(nn.grad(lambda y: ops.sum(ops.tanh(y)))(x)))(images)


@cache
def record_runs():
    """Return the descriptor and the `run` arguments of each single-step run of real models."""
    runs, program_class = [], _native.Program

    class RecordingProgram:
        def __init__(self, *descriptor):
            self.descriptor, self.program = descriptor, program_class(*descriptor)

        def run(self, *arguments):
            if arguments[4] == 1:
                runs.append((self.descriptor, copy.deepcopy(arguments[:-1])))
            return self.program.run(*arguments)

    cache_patch = mock.patch.object(nn.graph.eager, "_eager_cache", nn.base.lru_cache.LRUCache(1))
    # A session needs a native program, and its runs would not be recorded.
    session_patch = mock.patch.object(nn.execution.sessions.SessionCache, "add_call")
    with mock.patch.object(_native, "Program", RecordingProgram), cache_patch, session_patch:
        compute_smoke_test_losses()
        run_remaining_kernels()
        run_indexing_kernels()
        for case in map(RandomModelCase, range(150)):
            case.create_model().train_on_batch(
                case.convert_to_user_format(case.values[0]),
                case.convert_to_user_format(case.targets),
                loss=case.loss,
            )
    return runs


def evaluate_sizes(expressions, variables):
    sizes = []
    for kind, left, right in expressions:
        if kind == SizeKind.constant:
            sizes.append(np.array([left]))
        elif kind == SizeKind.variable:
            sizes.append(np.array(variables[left]))
        else:
            sizes.append(SIZE_OPERATORS[kind](sizes[left], sizes[right]))
    return sizes


def gather_sizes(indices, sizes):
    return [value for index in indices if index >= 0 for value in sizes[index].tolist()]


def map_call(call, map_tensor, map_sizes):
    """Return the parts of `call` as dicts, with each tensor and each list of sizes mapped.

    The parts are the inputs, outputs, attributes, epilogue, broadcasts, slices, updates and other options.
    """
    inputs, outputs, attributes, epilogue, broadcasts, slices, updates, options = call

    def map_tensors(tensors, storage=Storage.state):
        return {name: map_tensor(storage, tensor) for name, tensor in tensors.items()}

    def map_lists(items):
        return {name: map_sizes(item) if isinstance(item, list) else item for name, item in items.items()}

    return (
        map_tensors(inputs),
        map_tensors(outputs, Storage.arena),
        map_lists(attributes),
        map_tensors(epilogue),
        {name: (map_sizes(sizes), is_mean) for name, (sizes, is_mean) in broadcasts.items()},
        map_lists(slices),
        {
            name: (
                algorithm,
                map_tensors(operands),
                list(map_tensors(dict(enumerate(slots))).values()),
                adjustments,
            )
            for name, (algorithm, operands, slots, adjustments) in updates.items()
        },
        map_lists(options),
    )


def drop_absent(**items):
    return {name: item for name, item in items.items() if item is not None}


def unpack_fused_work(fused):
    """Return the fused work of a descriptor as the last five parts that `map_call` takes."""
    if fused is None:
        return {}, {}, {}, {}, {}
    (addend, has_relu, mask), broadcasts, slices, pool, updates, precision = fused
    window_size, unpooled_size = pool or (None, None)
    return (
        drop_absent(addend=addend, mask=mask),
        {name: (list(view[:2]), view[2]) for name, view in broadcasts.items()},
        {name: list(view) for name, view in slices.items()},
        {
            name: (
                algorithm,
                drop_absent(parameter=parameter, coefficients=coefficients, scale=scale),
                slots,
                adjustments,
            )
            for name, (algorithm, parameter, slots, coefficients, scale, adjustments) in updates.items()
        },
        drop_absent(
            has_relu=has_relu, window_size=window_size, unpooled_size=unpooled_size, precision=precision
        ),
    )


def pack_fused_work(epilogue, broadcasts, slices, updates, options):
    return (
        (epilogue.get("addend"), options.get("has_relu", False), epilogue.get("mask")),
        {name: (*sizes, is_mean) for name, (sizes, is_mean) in broadcasts.items()},
        slices,
        (options["window_size"], options.get("unpooled_size", [])) if "window_size" in options else None,
        {
            name: (
                algorithm,
                operands["parameter"],
                slots,
                operands["coefficients"],
                operands.get("scale"),
                adjustments,
            )
            for name, (algorithm, operands, slots, adjustments) in updates.items()
        },
        options.get("precision", Precision.float32),
    )


def resolve_call(call, tensors, sizes):
    """Return the parts of `call` with concrete sizes. A tensor is [shape, lengths, dtype]."""

    def resolve_tensor(_storage, index):
        _, _, shape, lengths, dtype = tensors[index]
        return [gather_sizes(shape, sizes), gather_sizes([lengths], sizes), dtype]

    parts = (*call[1:4], *unpack_fused_work(call[4]))
    return map_call(parts, resolve_tensor, lambda indices: gather_sizes(indices, sizes))


@cache
def record_calls():
    """Return each kernel's real calls, as `resolve_call` returns them."""
    calls_by_kernel = {}
    for (expressions, tensors, _, calls, _), (variables, *_) in record_runs():
        sizes = evaluate_sizes(expressions, variables)
        for call in calls:
            calls_by_kernel.setdefault(call[0], []).append(resolve_call(call, tensors, sizes))
    return calls_by_kernel


def choose_option(generator, options):
    return list(options)[generator.integers(len(options))]


def find_integer_lists(item):
    if isinstance(item, list) and all(isinstance(part, int) for part in item):
        return [item]
    parts = item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple) else ()
    return [integers for part in parts for integers in find_integer_lists(part)]


def mutate_call(generator, call, donor_calls):
    """Change one size, all occurrences of a size, the length of a list, a dtype, or the entries of a part."""
    lists = find_integer_lists(call)
    values, action = (
        choose_option(generator, [integers for integers in lists if integers] or [[1]]),
        generator.integers(10),
    )
    index = generator.integers(len(values))
    old_value, new_value = (
        values[index],
        choose_option(
            generator,
            [
                choose_option(generator, EDGE_CASE_SIZES),
                values[index] + 1,
                values[index] - 1,
                values[index] * 2,
            ],
        ),
    )
    if action < 3:
        values[index] = new_value
    elif action < 5:
        for integers in lists:
            integers[:] = [new_value if value == old_value else value for value in integers]
    elif action == 5:
        values[index : index + 1] = choose_option(generator, [[], [old_value, 1], [1, old_value]])
    elif action == 6:
        if tensors := [*call[0].values(), *call[1].values(), *call[3].values()]:
            choose_option(generator, tensors)[2] = choose_option(generator, DType)
    else:
        donor_call = choose_option(generator, donor_calls)
        part, donor = choose_option(
            generator, [pair for pair in zip(call, donor_call, strict=True) if pair[1]]
        )
        name = choose_option(generator, donor)
        is_float = isinstance(donor[name], float)
        part[name] = (
            float(choose_option(generator, EDGE_CASE_VALUES)) if is_float else copy.deepcopy(donor[name])
        )
        if action == 7:
            del part[choose_option(generator, part)]


def run_single_call(generator, kernel, parts):
    sizes, variables, tensors, states = [], [], [], []

    def add_sizes(values):
        sizes.extend((SizeKind.constant, value, 0) for value in values)
        return list(range(len(sizes) - len(values), len(sizes)))

    def add_tensor(storage, tensor):
        shape, lengths, dtype = tensor
        size = np.prod(shape, dtype=object)
        if not 0 < size < 2**21:
            raise ValueError(
                f"shape {shape} has {size} elements, expected a size in (0, 2**21) for a quick test"
            )
        sizes.append((SizeKind.variable, len(variables), 0))
        variables.append(lengths or [1])
        lengths_index = len(sizes) - 1 if lengths else -1
        tensors.append(
            (
                storage,
                len(states) if storage == Storage.state else len(tensors),
                add_sizes(shape),
                lengths_index,
                dtype,
            )
        )
        if storage == Storage.state:
            values = (
                EDGE_CASE_VALUES if dtype == DType.float32 else EDGE_CASE_INDICES.astype(ARRAY_DTYPES[dtype])
            )
            states.append(
                generator.choice(choose_option(generator, [values, values[5:7], values[5:9]]), int(size))
            )
        return len(tensors) - 1

    mapped_parts = map_call(parts, add_tensor, add_sizes)
    call = (kernel, *mapped_parts[:3], pack_fused_work(*mapped_parts[3:]))
    _native.Program(sizes, tensors, [], [call], 0).run(
        variables, states, [], [], 1, False, 0, 0, ([], []), False, print
    )


def test_recorded_calls_cover_all_fused_work_and_dtypes():
    calls = [call for kernel_calls in record_calls().values() for call in kernel_calls]
    assert all(map(any, zip(*calls, strict=True)))
    assert {name for call in calls for name in call[3]} == {"addend", "mask"}
    assert any("window_size" in call[-1] for call in calls)
    dtypes = {dtype for call in calls for _, _, dtype in call[0].values()}
    assert dtypes == {DType.float32, DType.int32, DType.int8, *[DType.bfloat16] * _native.has_bfloat16}


def test_kernel_runs_or_rejects_any_mutated_call(select_count):
    calls, executed_kernels = record_calls(), set()
    assert set(_native.list_kernel_names()) - calls.keys() == {
        "callback",
        "exchange",
    }  # which only call Python
    for seed in range(select_count(4000, 200_000)):
        generator = np.random.default_rng(seed)
        kernel = choose_option(generator, sorted(calls))
        call = copy.deepcopy(choose_option(generator, calls[kernel]))
        for _ in range(generator.integers(4)):
            mutate_call(generator, call, calls[kernel])
        print(seed, kernel, call)
        _native.set_threading(choose_option(generator, [1, 3]), True)
        with suppress(*EXPECTED_ERRORS):
            run_single_call(generator, kernel, call)
            executed_kernels.add(kernel)
    assert executed_kernels == calls.keys()


def mutate_arguments(generator, item):
    """Return a copy of the nested `item` in which one element is changed."""
    if isinstance(item, np.ndarray):
        flat = item.ravel()
        shifted = flat.astype(np.int64) - 2**20 if item.dtype.kind in "iu" else flat.astype("S1")
        return choose_option(generator, [flat[1:], flat[::-1], flat[:0], item.T, item[None], shifted, None])
    if isinstance(item, list | tuple | dict) and item:
        parts = dict(item) if isinstance(item, dict) else dict(enumerate(item))
        key = choose_option(generator, parts)
        if generator.random() < 0.05:
            del parts[key]
        else:
            parts[key] = mutate_arguments(generator, parts[key])
        if hasattr(item, "_make"):  # a named tuple, whose constructor takes no iterable
            return tuple(parts.values())
        return parts if isinstance(item, dict) else type(item)(parts.values())
    if isinstance(item, Storage | SizeKind | DType | Precision):
        return choose_option(generator, type(item))
    return (
        choose_option(generator, [item + 1, item - 1, choose_option(generator, EDGE_CASE_SIZES[:-4]), 2**47])
        if type(item) is int
        else None
    )


def test_program_runs_or_rejects_any_mutated_descriptor_or_arguments(select_count):
    outcomes = set()
    for seed in range(select_count(1000, 30_000)):
        generator = np.random.default_rng(seed)
        descriptor, arguments = choose_option(generator, record_runs())
        if generator.random() < 0.7:
            descriptor = mutate_arguments(generator, descriptor)
        else:
            arguments = (*mutate_arguments(generator, arguments[:5]), *arguments[5:])
        print(seed)
        try:
            outcomes.add(type(_native.Program(*descriptor).run(*arguments, print)))
        except EXPECTED_ERRORS as error:
            outcomes.add(type(error))
    assert {tuple, ValueError, TypeError} <= outcomes


@pytest.mark.parametrize(
    "array", [np.ones(()), np.ones((0, 3)), np.ones((3, 0)), np.array(["a"]), np.ones(2, complex)], ids=repr
)
def test_find_invalid_accepts_or_rejects_any_array(array):
    if array.size and (array.ndim == 0 or array.dtype.kind != "f"):
        with pytest.raises(ValueError, match=r"expected (at least one axis|booleans, integers or floats)"):
            _native.find_invalid(array, 0, 0)
    else:
        assert _native.find_invalid(array, 0, 0) == -1


@pytest.mark.parametrize("row", [0, 499, 999])
def test_exception_on_any_thread_propagates_and_the_next_call_succeeds(row):
    _native.set_threading(3, True)
    model = nn.Sequential(nn.Rescale(2), nn.Embedding(5, 64))
    tokens = np.ones((1000, 1))
    expected = model.predict(tokens, batch_size=1000)
    with pytest.raises(
        ValueError, match=r"embedding: 'tokens' contains index 20, expected an integer in \[0, 5\)"
    ):
        model.predict(tokens + 9 * (np.arange(1000) == row)[:, None], batch_size=1000)
    np.testing.assert_array_equal(model.predict(tokens, batch_size=1000), expected)


@pytest.mark.skipif(not _native.is_sanitized, reason="needs make sanitize")
def test_sanitizer_reports_a_read_past_an_arena_tensor():
    script = """
import ctypes, sys, numpy as np, fastnn as nn
from fastnn import ops
from fastnn.ops import calling, exchange
def read_past_end(memory):
    ctypes.string_at(np.frombuffer(memory).ctypes.data, memory.nbytes + int(sys.argv[1]))
calling.operation(lambda x: exchange.apply_in_place(ops.exp(x), read_past_end) + x)(np.ones(64))
"""
    assert run_command(sys.executable, "-c", script, "0").returncode == 0
    assert "use-after-poison" in run_command(sys.executable, "-c", script, "4").stderr
