"""The ops that update a KV cache under `Model.step`. execution/streaming.py inserts them."""

from ..graph.dtypes import DType
from ..graph.nodes import InternalOp
from ..graph.op import OpKind

_INPUTS = "key value key_cache value_cache lengths"
_DTYPES = {"lengths": DType.INT32}

# Writes new keys and values, (N, T, heads * size), to the caches, (N, heads, capacity, size), at `lengths`.
CACHE_APPEND = InternalOp("cache_append", OpKind.LAYOUT, _INPUTS, "", dtypes=_DTYPES)
# Appends likewise, and returns the causal attention of the new queries to the caches.
CACHED_ATTENTION = InternalOp(
    "cached_attention", OpKind.LINEAR, f"query {_INPUTS}", attributes="scale", dtypes=_DTYPES
)
