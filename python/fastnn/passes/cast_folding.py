"""Replaces a cast to int32 by integers that never were floats, so that they are exact above 2**24."""

from ..graph.dtypes import MAX_EXACT_FLOAT32, DType
from ..graph.graph import Graph
from ..graph.nodes import InternalOp, Node, OwnerScope, Value
from ..graph.op import OpKind
from ..ops.casts import CAST_TO_FLOAT32, CAST_TO_INT32
from ..ops.embedding import EMBEDDING
from ..ops.layout import SLICE, SLICE_PAD

SLICE_INDICES = InternalOp(
    "slice_indices",
    OpKind.LAYOUT,
    "x",
    attributes="start step transposed",
    dtypes={"x": DType.INT32, "y": DType.INT32},
)


class CastFolder:
    """Works for the first pass, while `graph` still has the traced nodes."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._integer_values: dict[Value, Value] = {}  # by float32 root value

    def fold_cast(self, cast: Node, x: Value) -> Value | None:
        """Return the result of the traced `cast` of the copied value `x`, or None if it needs its kernel.

        It needs none if `x` is a feed, a cast from int32, or in most cases a slice of either.
        """
        slices: list[Node] = []
        source = x.root
        while source not in self._integer_values:
            node = source.node
            if node is None and source not in self._graph.parameters:
                # Converting a whole feed twice can cost far more than casting a few of its columns.
                if slices and not (self._has_only_index_consumers(source) or self._indexes_large_table(cast)):
                    return None
                self._integer_values[source] = self._graph.add_feed_alias(source, DType.INT32)
            elif node is not None and node.op is CAST_TO_FLOAT32:
                self._integer_values[source] = node.inputs["x"]
            elif node is not None and node.op is SLICE_PAD and node.attributes["fill"] == 0:
                slices.append(node)
                source = node.inputs["x"].root
            else:
                return None
        for node in reversed(slices):
            output = node.outputs["y"]
            attributes = {name: node.attributes[name] for name in SLICE_INDICES.attribute_signature.names}
            with OwnerScope(node.owner):
                inputs = {"x": self._get_integer_view(node.inputs["x"])}
                self._integer_values[output] = SLICE_INDICES.apply(output.shape, inputs, **attributes)
        return self._get_integer_view(x)

    def _get_integer_view(self, value: Value) -> Value:
        return self._integer_values[value.root].view(value.shape)

    def _has_only_index_consumers(self, feed: Value) -> bool:
        consumers = list(self._graph.consumers[feed])
        while consumers:
            node = consumers.pop()
            if node is None or node.op not in (SLICE, CAST_TO_INT32):
                return False
            if node.op is SLICE:
                consumers += self._graph.consumers[node.outputs["y"]]
        return True

    def _indexes_large_table(self, cast: Node) -> bool:
        return any(
            node is not None
            and node.op is EMBEDDING
            and int(node.inputs["weight"].shape[0]) > MAX_EXACT_FLOAT32
            for node in self._graph.consumers[cast.outputs["y"]]
        )
