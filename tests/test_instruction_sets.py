import platform
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import fastnn as nn
from fastnn import _native
from processes import evaluate_script, run_command
from tiny import compute_smoke_test_losses


def run_with_isa(isa, *arguments):
    return run_command(sys.executable, *arguments, FASTNN_ISA=isa)


@pytest.mark.parametrize("isa", [isa for isa in _native.list_supported_isas() if isa != _native.isa])
def test_kernel_tests_pass_on_other_instruction_sets(isa):
    result = run_with_isa(isa, "-m", "pytest", "-q", "-x", str(Path(__file__).parent / "ops"))
    assert result.returncode == 0, result.stdout[-5000:]


@pytest.mark.parametrize("isa", _native.list_supported_isas())
def test_environment_variable_limits_instruction_set(isa):
    assert run_with_isa(isa, "-c", "import fastnn; print(fastnn.runtime_info()['isa'])").stdout.strip() == isa


def test_unknown_instruction_set_is_reported():
    assert "FASTNN_ISA is 'avx3'" in run_with_isa("avx3", "-c", "import fastnn").stderr


@pytest.mark.parametrize("isa", _native.list_supported_isas())
def test_seed_gives_same_noise_on_each_instruction_set(isa):
    script = """
import fastnn as nn
class Noise(nn.Model):
    def forward(self, x):
        return nn.ops.dropout(nn.ops.random_normal(x.shape), 0.5, training=True)
result = Noise(seed=1).predict([[0] * 77] * 2).tolist()
"""
    exec(script, namespace := {"__name__": "noise", "nn": nn})
    np.testing.assert_allclose(
        evaluate_script(script + "print(result)", FASTNN_ISA=isa), namespace["result"], atol=1e-5
    )


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
@pytest.mark.parametrize(("cpu", "isa"), [("Nehalem", "baseline"), ("Haswell", "avx2")])
def test_same_build_trains_on_older_cpu(cpu, isa):
    script = "import fastnn, tiny; print((fastnn.runtime_info()['isa'], tiny.compute_smoke_test_losses()))"
    unset_variables = dict.fromkeys(("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "FASTNN_ISA"))
    selected_isa, losses = evaluate_script(script, launcher=("qemu-x86_64", "-cpu", cpu), **unset_variables)
    assert selected_isa == isa
    np.testing.assert_allclose(losses, compute_smoke_test_losses(), rtol=1e-3)
