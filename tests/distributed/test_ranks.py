"""Tests that launch real MPI jobs."""

import ast
import json
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import fastnn as nn
from fastnn.data.reader import DataReader
from fastnn.data.schema import Schema
from fastnn.distributed import sharding
from processes import run_command
from tiny import create_mlp, create_tabular_data, fit_quietly

MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
CASES_PATH = Path(__file__).with_name("cases.py")
# Runs without `-m mpi4py`, which would abort the job on an exception: fastnn must abort it by itself.
SCRIPT = """
import os, signal, sys, numpy as np, fastnn as nn, tiny
from mpi4py import MPI
nn.distributed._EXIT_TIMEOUT_SECONDS = 1
comm, (x, y), model = MPI.COMM_WORLD, tiny.create_tabular_data(), tiny.create_mlp()
is_last_rank, options = comm.rank == comm.size - 1, {{"epochs": 5}}
def schedule_in_epoch_three(action):
    options["callbacks"].append(tiny.EpochCallback(lambda _, epoch: is_last_rank and epoch == 3 and action()))
options["callbacks"] = [nn.Checkpoint(sys.argv[1])]
{}
tiny.fit_quietly(model, x, y, comm=comm, **options)
print("fit returned", flush=True)
"""


def assert_cases_passed(result):
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(ast.literal_eval(result.stdout)) == CASES_PATH.read_text("utf-8").count("\ndef case_")
    assert [line[:9] for line in result.stderr.splitlines() if "epoch" in line] == ["epoch 1/2", "epoch 2/2"]


@pytest.mark.parametrize("rank_count", [2, 3])
def test_all_cases_pass_on_every_rank(rank_count, tmp_path):
    assert_cases_passed(
        run_command(
            MPIEXEC,
            "-n",
            str(rank_count),
            sys.executable,
            "-m",
            "mpi4py",
            CASES_PATH,
            tmp_path,
            OMP_NUM_THREADS=None,
        )
    )


@pytest.mark.parametrize(
    ("fault", "message", "has_checkpoint"),
    [
        ("schedule_in_epoch_three(lambda: 1 / 0)", "rank 1 of 2 has failed", True),
        ("schedule_in_epoch_three(sys.exit)", "rank 1 of 2 has failed", True),
        ("schedule_in_epoch_three(lambda: os.kill(os.getpid(), signal.SIGKILL))", "Killed", True),
        (
            "schedule_in_epoch_three(lambda: setattr(model[0], 'frozen', True))",
            "differ in their parameters",
            True,
        ),
        ("options['optimizer'] = nn.SGD(1e38, momentum=0.9); x *= 1e3", "training diverged", False),
        ("assert not is_last_rank", "rank 1 has failed", False),
        ("x[3, 1] = np.nan if is_last_rank else 0", "row 3", False),
        ("x += is_last_rank", "sharded=True", False),
        (
            "options['optimizer'] = nn.SGD(nn.CosineDecay(1, steps=9 + is_last_rank))",
            "differ in their optimizer",
            False,
        ),
        ("model[0].penalty = nn.L2(1 + is_last_rank)", "differ in their layer '0'", False),
        ("options['epochs'] += is_last_rank", "differ in their epochs: 5 and 6", False),
        ("model = nn.RBM(3); x = x > 0; y = None; tiny.fit_quietly = nn.RBM.fit", "runs on one rank", False),
    ],
)
def test_failure_on_one_rank_aborts_job(fault, message, has_checkpoint, tmp_path):
    path = tmp_path / "checkpoint"
    result = run_command(MPIEXEC, "-n", "2", sys.executable, "-c", SCRIPT.format(fault), path)
    assert result.returncode != 0
    assert message in result.stdout + result.stderr
    assert "fit returned" not in result.stdout
    if has_checkpoint:
        assert nn.load(path).epochs_trained in (2, 3)


def test_sharded_requires_communicator():
    with pytest.raises(ValueError, match="needs comm"):
        fit_quietly(create_mlp(), *create_tabular_data(), sharded=True)


@pytest.mark.parametrize("row_counts", [(12, 12, 12), (1, 30, 7), (5, 5)])
@pytest.mark.parametrize("batch_size", [1, 4, 7, 100])
def test_shards_yield_each_row_once_in_batches_near_batch_size(row_counts, batch_size):
    sizes = []
    for rank, row_count in enumerate(row_counts):
        chunks = list(
            sharding.slice_sharded_source(
                DataReader(Schema()).read_arrays(np.zeros((row_count, 1))), batch_size, row_counts, rank
            )
        )
        assert np.concatenate([data.row_indices for data, _ in filter(None, chunks)]).tolist() == list(
            range(row_count)
        )
        sizes.append(
            [n for chunk in chunks for n in ([chunk[1]] * (len(chunk[0]) // chunk[1]) if chunk else [0])]
        )
    global_batch_sizes = np.sum(sizes, axis=0)[:-1]
    assert len(global_batch_sizes) == (sum(row_counts) - 1) // batch_size
    assert (
        abs(global_batch_sizes - batch_size) < (1 if len(set(row_counts)) == 1 else len(row_counts))
    ).all()


@pytest.fixture
def hosts(select_count):
    """Two network namespaces, connected by a private veth pair."""
    names = [f"fastnn{os.getpid()}{suffix}" for suffix in "ab"]
    if select_count(True, False) or not shutil.which("ip") or os.geteuid():
        pytest.skip("needs --thorough, iproute2 and root")
    commands = [f"netns add {name}" for name in names]
    commands.append(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
    for host_number, name in enumerate(names, 1):
        commands += [
            f"-n {name} address add 192.0.2.{host_number}/24 dev cable",
            *(f"-n {name} link set {device} up" for device in ("lo", "cable")),
        ]
    try:
        for command in commands:
            run_command("ip", *command.split()).check_returncode()
        while any(
            "state UP" not in run_command("ip", "-n", name, "link", "show", "cable").stdout for name in names
        ):
            time.sleep(0.1)
        yield names
    finally:
        for name in names:
            run_command("ip", "netns", "delete", name)


def test_all_cases_pass_over_tcp_between_two_hosts(hosts, tmp_path):
    first, second = (
        ["-n", "1", "ip", "netns", "exec", host, sys.executable, "-m", "mpi4py", CASES_PATH, tmp_path]
        for host in hosts
    )
    assert_cases_passed(
        run_command(
            MPIEXEC,
            *first,
            ":",
            *second,
            MPIR_CVAR_NOLOCAL="1",
            UCX_TLS="tcp,self",
            FI_PROVIDER="tcp",
            OMP_NUM_THREADS=None,
        )
    )
    (link,) = json.loads(run_command("ip", "-n", hosts[0], "-j", "-s", "link", "show", "cable").stdout)
    assert link["stats64"]["rx"]["bytes"] > 10**7
