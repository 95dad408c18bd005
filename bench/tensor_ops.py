"""Time indexing, einsum, sampling and sparse products against PyTorch's, and print a Markdown table.

python bench/tensor_ops.py                  # all ops, on a small and a large input
python bench/tensor_ops.py --gradient take einsum

fastnn runs each op under `nn.jit` and as an eager call, and PyTorch eagerly. Each time includes the call from
Python and the allocation of the result. With --gradient, it also includes the gradient of the first operand.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch

import fastnn as nn
from call_pairs import Call, time_calls
from fastnn import ops
from fastnn.ops.calling import convert_to_value, operation


class Case(NamedTuple):
    label: str
    compute_fastnn: Callable[..., Any]
    compute_pytorch: Callable[..., Any]
    arrays: tuple[np.ndarray, ...]
    is_random: bool = False

    @property
    def has_gradient(self) -> bool:
        return not self.is_random and bool(self.arrays) and self.arrays[0].dtype.kind == "f"


def generate_cases(row_count: int, width: int, class_count: int) -> Iterator[Case]:
    """`row_count` is that of a batch. A graph has 8 times as many nodes, and 8 edges for each node."""
    rng = np.random.default_rng(0)
    normal = partial(rng.standard_normal, dtype=np.float32)
    node_count, edge_count, k = 8 * row_count, 64 * row_count, min(class_count // 2, 20)
    logits, labels = normal((row_count, class_count)), rng.integers(class_count, size=row_count)
    nodes, messages = normal((node_count, width)), normal((edge_count, width))
    edges, columns = rng.integers(node_count, size=edge_count), rng.integers(class_count, size=(row_count, k))

    def reduce_segments(reduction: str, x: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        zeros = torch.zeros(node_count, width)
        return zeros.scatter_reduce_(
            0, ids[:, None].expand_as(x), x, reduction, include_self=reduction == "sum"
        )

    yield Case("take", partial(ops.take, axis=0), lambda x, ids: x.index_select(0, ids), (nodes, edges))
    yield Case(
        "take, last axis",
        partial(ops.take, axis=1),
        lambda x, ids: x.index_select(1, ids),
        (logits, columns[0]),
    )
    yield Case("take_along_axis", ops.take_along_axis, lambda x, ids: x.gather(1, ids), (logits, columns))
    yield Case(
        "x[arange(n), actions]",
        operation(lambda x, actions: convert_to_value(x)[ops.arange(row_count), actions]),
        lambda x, actions: x[torch.arange(row_count), actions],
        (logits, labels),
    )
    yield Case(
        "scatter_add", ops.scatter_add, lambda x, *rest: x.index_add(0, *rest), (nodes, edges, messages)
    )
    yield Case(
        "scatter_add_along_axis",
        ops.scatter_add_along_axis,
        lambda x, *rest: x.scatter_add(1, *rest),
        (logits, columns, normal(columns.shape)),
    )
    for name, reduction in (("sum", "sum"), ("mean", "mean"), ("max", "amax")):
        function = partial(getattr(ops, f"segment_{name}"), segment_count=node_count)
        yield Case(f"segment_{name}", function, partial(reduce_segments, reduction), (messages, edges))
    yield Case("top_k", lambda x: ops.top_k(x, k)[0], lambda x: x.topk(k)[0], (logits,))
    for axis in (1, 0):
        functions = partial(ops.logsumexp, axis=axis), partial(torch.logsumexp, dim=axis)
        yield Case(f"logsumexp, axis {axis}", *functions, (logits,))
    yield Case(
        "split, then multiply",
        lambda x: ops.multiply(*ops.split(x, 2, 1)),
        lambda x: torch.mul(*x.chunk(2, 1)),
        (nodes,),
    )
    heads = normal((row_count // 32 + 1, width, 4, width))
    for subscripts, operands in {
        "bthd,bshd->bhts": (heads, heads + 1),
        "bi,oij,bj->bo": (nodes[:row_count], normal((16, width, width)), nodes[-row_count:]),
    }.items():
        functions = partial(ops.einsum, subscripts), partial(torch.einsum, subscripts)
        yield Case(f"einsum {subscripts}", *functions, operands)
    yield Case(
        "one_hot",
        partial(ops.one_hot, class_count=class_count),
        lambda ids: torch.zeros(row_count, class_count).scatter_(1, ids[:, None], 1.0),
        (labels,),
    )
    yield Case("arange", lambda: ops.arange(logits.size), lambda: torch.arange(float(logits.size)), ())
    yield Case(
        "random_uniform", lambda: ops.random_uniform(logits.shape), lambda: torch.rand(logits.shape), (), True
    )
    yield Case(
        "random_categorical", ops.random_categorical, lambda x: x.softmax(1).multinomial(1), (logits,), True
    )
    matrix = scipy.sparse.random_array(
        (node_count,) * 2, density=8 / node_count, dtype=np.float32, rng=rng
    ).tocsr()
    tensor = torch.sparse_csr_tensor(matrix.indptr, matrix.indices, matrix.data, matrix.shape)
    yield Case("sparse @ dense", lambda x: ops.matmul(matrix, x), lambda x: tensor @ x, (nodes,))


def create_calls(case: Case, *, has_gradient: bool) -> list[Call]:
    """Return the compiled, the eager and PyTorch's call, and verify that their results agree."""
    function, arrays = case.compute_fastnn, case.arrays
    tensors = [torch.from_numpy(array) for array in arrays]
    call_pytorch = partial(case.compute_pytorch, *tensors)
    if has_gradient:
        upstream = torch.randn(call_pytorch().shape)
        first, arrays = tensors[0].requires_grad_(), (*arrays, upstream.numpy())
        differentiate = nn.value_and_grad(
            lambda *items: ops.sum(case.compute_fastnn(*items[:-1]) * items[-1])
        )
        function = lambda *items: differentiate(*items)[1]  # noqa: E731
        call_pytorch = partial(
            lambda: torch.autograd.grad(case.compute_pytorch(*tensors), first, upstream)[0]
        )
    calls: list[Call] = [partial(nn.jit(function), *arrays), partial(function, *arrays), call_pytorch]
    expected = call_pytorch().numpy()
    for call in () if case.is_random else calls[:2]:
        np.testing.assert_allclose(np.asarray(call()), expected, atol=1e-4 * np.abs(expected).max())
    return calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("keywords", nargs="*", default=[""], help="time the ops whose label contains one")
    parser.add_argument("--gradient", action="store_true", help="also compute the gradient")
    arguments = parser.parse_args()
    print(
        "| Op | Input | PyTorch, us | Speedup under `nn.jit` | Eager speedup |\n"
        "| --- | --- | ---: | ---: | ---: |"
    )
    for size_name, sizes in {"small": (32, 16, 10), "large": (2048, 64, 1000)}.items():
        for case in generate_cases(*sizes):
            is_selected = any(keyword in case.label for keyword in arguments.keywords)
            if is_selected and (case.has_gradient or not arguments.gradient):
                (compiled, eager, baseline), _ = time_calls(
                    create_calls(case, has_gradient=arguments.gradient)
                )
                speedups = f"{baseline / compiled:.1f}x | {baseline / eager:.2f}x"
                print(f"| `{case.label}` | {size_name} | {1e6 * baseline:.1f} | {speedups} |", flush=True)


if __name__ == "__main__":
    main()
