"""Concatenates gradients into a few large buffers, since each message has a fixed latency."""

import math
from collections.abc import Iterable, Mapping, Sequence

from ..graph.nodes import Value
from ..graph.parameter import Parameter
from ..ops.layout import concatenate

# A megabyte takes about ten times as long to send as the shortest message.
_MIN_BUCKET_SIZE = 2**18
_BUCKET_COUNT = 4


def assign_buckets(parameters: Iterable[Parameter]) -> list[list[Parameter]]:
    """Group `parameters` in backward order. One that fills a bucket is alone in it, and is never copied."""
    sizes = {parameter: math.prod(parameter.shape) for parameter in parameters}
    bucket_size = max(sum(sizes.values()) // _BUCKET_COUNT, _MIN_BUCKET_SIZE)
    buckets: list[list[Parameter]] = []
    open_bucket: list[Parameter] = []
    for parameter in reversed(sizes):
        if sizes[parameter] >= bucket_size:
            buckets.append([parameter])
            continue
        open_bucket.append(parameter)
        if sum(sizes[member] for member in open_bucket) >= bucket_size:
            buckets.append(open_bucket)
            open_bucket = []
    return [*buckets, open_bucket] if open_bucket else buckets


def flatten_bucket(bucket: Sequence[Parameter], gradients: Mapping[Parameter, Value]) -> Value:
    return concatenate([gradients[parameter].view((math.prod(parameter.shape),)) for parameter in bucket])


def unflatten_bucket(bucket: Sequence[Parameter], buffer: Value) -> dict[Parameter, Value]:
    gradients, start = {}, 0
    for parameter in bucket:
        end = start + math.prod(parameter.shape)
        gradients[parameter], start = buffer[start:end].view(parameter.shape), end
    return gradients
