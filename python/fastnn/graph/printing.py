"""The text form of a graph, for debugging and tests."""

from collections.abc import Collection, Mapping, Sequence
from enum import Enum

from .dim import Dim
from .dtypes import DType
from .nodes import NO_FUSED_WORK, Node, Value
from .sizes import get_shape_key


def format_graph(
    nodes: Sequence[Node], outputs: Sequence[Value], leaves: Collection[Value], parameters: Collection[Value]
) -> str:
    """Return one line for each leaf and node, such as `%2: [s0, 8] = dense(x=%0, weight=%1)`."""
    indices: dict[Value, int] = {}

    def format_value(value: Value, *, has_shape: bool = False) -> str:
        name, shape = f"%{indices.setdefault(value.root, len(indices))}", get_shape_key(value.shape)
        if has_shape:
            return f"{name}: {'' if value.dtype is DType.FLOAT32 else value.dtype}{list(shape)}"
        return name if shape == get_shape_key(value.root.shape) else f"{name} as {list(shape)}"

    def format_fields(fields: Mapping[str, object]) -> str:
        return ", ".join(f"{name}={format_item(item)}" for name, item in fields.items() if item is not None)

    def format_item(item: object) -> str:
        match item:
            case Value():
                return format_value(item)
            case Dim():
                return repr(item.expression)
            case Enum():
                return str(item.value)
            case Mapping():
                return f"{{{format_fields(item)}}}"
            case tuple() if hasattr(item, "_asdict"):
                return f"{type(item).__name__}({format_fields(item._asdict())})"
            case tuple():
                return f"[{', '.join(map(format_item, item))}]"
        return getattr(item, "__name__", None) or repr(item)

    lines = [
        f"{format_value(leaf, has_shape=True)} = {'parameter' if leaf in parameters else 'input'}"
        for leaf in leaves
    ]
    for node in nodes:
        results = ", ".join(format_value(value, has_shape=True) for value in node.results)
        line = f"{results} = {node.op.name}({format_fields({**node.inputs, **node.attributes})})"
        fused = {
            name: item
            for name, item, default in zip(node.fused._fields, node.fused, NO_FUSED_WORK, strict=True)
            if item is not default
        }
        lines.append(f"{line} with {format_fields(fused)}" if fused else line)
    return "\n".join([*lines, f"return {', '.join(map(format_value, outputs))}"])
