"""PyTorch tensors of any dtype and layout give the result of their float32 copy."""

import pytest
import torch
from numpy.testing import assert_array_equal

from tiny import assert_same_weights, create_fitted_model, create_tabular_data

X, Y = create_tabular_data()
X = (X * 2).round() / 2  # exact in bfloat16


@pytest.mark.parametrize(
    "convert",
    [
        lambda tensor: tensor.bfloat16(),
        lambda tensor: tensor.requires_grad_(),
        lambda tensor: tensor.to_sparse(),
        lambda tensor: list(tensor.bfloat16().requires_grad_()),
    ],
    ids=["bfloat16", "requires_grad", "sparse", "list"],
)
def test_tensors_match_their_float32_copy(convert):
    model = create_fitted_model(convert(torch.tensor(X)), torch.tensor(Y))
    assert_same_weights(model, create_fitted_model(X, Y))
    assert_array_equal(model.predict(convert(torch.tensor(X))), model.predict(X))
