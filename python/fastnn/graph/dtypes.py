"""Numeric formats."""

from enum import Enum, StrEnum


class DType(StrEnum):
    """The element type of a tensor. Kernels compute in the first two. The others only store weights."""

    FLOAT32 = "float32"
    INT32 = "int32"
    INT8 = "int8"
    BFLOAT16 = "bfloat16"


ITEM_BYTES = {DType.FLOAT32: 4, DType.INT32: 4, DType.INT8: 1, DType.BFLOAT16: 2}
MAX_INT32 = 2**31 - 1
# float32 represents every integer up to this one, and rounds some larger ones to it.
MAX_EXACT_FLOAT32 = 2**24


class Precision(Enum):
    """The format of the operands of matrix multiplications. Sums are always accumulated in float32."""

    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"

    @property
    def packed_dtype(self) -> DType:
        """The dtype of packed weights."""
        return DType(self.value)
