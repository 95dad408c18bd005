"""The embedding layer."""

from .. import ops
from ..base.arguments import validate_bool, validate_integer
from ..graph.nodes import Value
from ..graph.sizes import Shape
from .initializers import InitializerSpec
from .weighted import Penalty, _WeightedLayer


class Embedding(_WeightedLayer):
    """`y = weight[x]`: integer tokens (N, T) in [0, vocabulary_size) to vectors (N, T, size).

    With `sparse`, an optimizer updates only the rows that a step has looked up, and only their moments and
    weight decay, as PyTorch's SparseAdam does. Plain SGD and Adagrad cost only those rows in any case.
    """

    _immutable_after_build = ("vocabulary_size", "size", "sparse")
    _has_table_parameters = True

    def __init__(
        self,
        vocabulary_size: int,
        size: int,
        *,
        initializer: InitializerSpec = "small",
        penalty: Penalty | None = None,
        sparse: bool = False,
    ) -> None:
        super().__init__(initializer, penalty)
        self.vocabulary_size = validate_integer("vocabulary_size", vocabulary_size)
        self.size = validate_integer("size", size)
        self.sparse = validate_bool("sparse", sparse)

    def build(self, input_shape: Shape) -> None:
        self.weight = self._create_weight((self.vocabulary_size, self.size))

    def forward(self, x: Value) -> Value:
        if self.sparse:  # not in `build`, since `weight` may be replaced by that of another layer
            self.weight.is_sparse = True
        return ops.embedding(x, self._register_penalty(self.weight))
