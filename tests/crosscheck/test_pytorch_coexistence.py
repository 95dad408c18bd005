import pytest

from processes import evaluate_script
from tiny import compute_smoke_test_losses


@pytest.mark.parametrize("import_order", ["fastnn, torch, sklearn.cluster", "sklearn.cluster, torch, fastnn"])
def test_fastnn_and_pytorch_share_a_process_without_flushing_denormals(import_order):
    script = f"""
import {import_order}, tiny
tiny_values = torch.full((10**6,), 1e-38)
run_matmul = lambda: (torch.ones(500, 500) @ torch.ones(500, 500)).mean().item()
print((run_matmul(), tiny.compute_smoke_test_losses(), run_matmul(), bool((tiny_values * 0.01).all())))
"""
    assert evaluate_script(script) == (500, compute_smoke_test_losses(), 500, True)
