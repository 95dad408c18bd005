"""The perceptron learning rule, which updates its weights after every row."""

from ..graph.dtypes import DType
from ..graph.nodes import Op
from ..graph.op import OpKind

PERCEPTRON = Op(
    "perceptron",
    OpKind.UPDATE,
    "x labels weight bias",
    "errors mistakes",
    "rate is_smooth is_training",
    dtypes={"labels": DType.INT32},
    is_exportable=False,
)
