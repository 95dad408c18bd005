"""The kernel thread count, and concurrent use of models from Python threads."""

import copy
import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fastnn as nn
from fastnn.base import cgroups
from processes import evaluate_script
from tiny import (
    EpochCallback,
    assert_same_weights,
    compute_smoke_test_losses,
    create_fitted_model,
    create_mlp,
    create_tabular_data,
    fit_quietly,
    generate_normal,
)

X, Y = create_tabular_data()
CORE_COUNT = min(len(os.sched_getaffinity(0)), math.floor(min(cgroups.read_cpu_quota(), 1024) + 0.5) or 1)
HALF_CORE_QUOTA_SCRIPT = """import pathlib
pathlib.Path.read_text = lambda path, *_: {"cgroup": "0::/", "cpu.max": "5 10"}.get(path.name, "")"""
PIN_TO_ONE_CORE = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"


@pytest.mark.parametrize(
    ("before_import", "after_import", "omp_num_threads", "expected"),
    [
        ("", "", None, CORE_COUNT),
        (PIN_TO_ONE_CORE, "", None, 1),
        ("", PIN_TO_ONE_CORE, None, 1),
        ("", "", "1", 1),
        ("", "", "5", 5),
        ("", "import threadpoolctl; threadpoolctl.threadpool_limits(1)", "5", 1),
        (
            "",
            "import threadpoolctl; threadpoolctl.threadpool_limits(1).restore_original_limits()",
            None,
            CORE_COUNT,
        ),
        (
            HALF_CORE_QUOTA_SCRIPT,
            "",
            None,
            1,
        ),
    ],
)
def test_default_thread_count_respects_process_limits(before_import, after_import, omp_num_threads, expected):
    script = f"{before_import}\nimport fastnn\n{after_import}\nprint(fastnn.runtime_info()['threads'])"
    assert evaluate_script(script, OMP_NUM_THREADS=omp_num_threads) == expected


FIRST_CORE = min(os.sched_getaffinity(0))
# Prints the reported thread count, and the number of threads that a large GEMM has used.
THREAD_COUNT_SCRIPT = """
import os, numpy as np, fastnn
{setup}
count_tasks = lambda: len(os.listdir("/proc/self/task"))
task_count = count_tasks()
fastnn.ops.dense(np.ones((1024, 512), np.float32), np.ones((512, 512), np.float32))
used_count = count_tasks() - task_count + 1
print((fastnn.runtime_info()["threads"], used_count))
"""


@pytest.mark.parametrize(
    ("variables", "setup", "expected"),
    [
        ({"OMP_THREAD_LIMIT": "1"}, "", 1),
        ({"OMP_THREAD_LIMIT": "3", "OMP_NUM_THREADS": "5"}, "", 3),
        ({"OMP_THREAD_LIMIT": "3"}, "fastnn.set_num_threads(8)", 3),
        ({"OMP_MAX_ACTIVE_LEVELS": "0"}, "", 1),
        ({"OMP_MAX_ACTIVE_LEVELS": "0"}, "fastnn.set_num_threads(8)", 1),
        ({"OMP_NUM_THREADS": "3,1"}, "", 3),
        ({"OMP_NUM_THREADS": " 3 "}, PIN_TO_ONE_CORE, 3),
        ({"OMP_NUM_THREADS": "3", "OMP_WAIT_POLICY": "passive"}, "", 3),
        ({"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "active"}, PIN_TO_ONE_CORE, 2),
        ({"OMP_NUM_THREADS": "1", "OMP_DYNAMIC": "true"}, "", 1),
        ({"OMP_DYNAMIC": "true"}, f"{PIN_TO_ONE_CORE}; fastnn.set_num_threads(8)", 1),
        ({"OMP_PLACES": f"{{{FIRST_CORE}}}"}, "", 1),
        ({"OMP_PLACES": f"{{{FIRST_CORE}}},{{{FIRST_CORE}}}"}, "", 1),
        ({"GOMP_CPU_AFFINITY": str(FIRST_CORE)}, "", 1),
        ({"OMP_PLACES": "threads", "OMP_PROC_BIND": "master"}, "", 1),
    ],
    ids=str,
)
def test_reported_thread_count_equals_used_thread_count(variables, setup, expected):
    script = THREAD_COUNT_SCRIPT.format(setup=setup)
    assert evaluate_script(script, **{"OMP_NUM_THREADS": None} | variables) == (expected, expected)


@pytest.mark.parametrize("value", ["", " ", "many", "0", "-2", "2.5", "2,", "2,x"])
def test_invalid_thread_variable_is_ignored(value):
    script = f"{HALF_CORE_QUOTA_SCRIPT}\nimport fastnn\nprint(fastnn.runtime_info()['threads'])"
    assert evaluate_script(script, OMP_NUM_THREADS=value) == 1


@pytest.mark.parametrize(
    "variables",
    [
        {"OMP_PROC_BIND": "true"},
        {"OMP_PROC_BIND": "spread", "OMP_PLACES": "threads"},
        {"GOMP_CPU_AFFINITY": " ".join(map(str, os.sched_getaffinity(0)))},
    ],
    ids=",".join,
)
def test_binding_main_thread_keeps_all_cores(variables):
    script = (
        "from fastnn.base import runtime; "
        "print((runtime.runtime_info()['threads'], runtime.get_usable_cores()))"
    )
    assert evaluate_script(script, OMP_NUM_THREADS=None, **variables) == (CORE_COUNT, os.sched_getaffinity(0))


@pytest.mark.parametrize(
    ("cgroup_membership", "files", "expected_cores", "expected_memory"),
    [
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, math.inf, math.inf),
        (
            "0::/a/b",
            {"a/b/cpu.max": "400000 100000", "a/cpu.max": "250000 100000", "a/b/memory.max": "77"},
            2.5,
            77,
        ),
        ("0::/only/on/the:host", {"cpu.max": "100000 100000\n"}, 1, math.inf),
        (
            "4:memory:/m\n2:cpu,cpuacct:/docker/1\n0::/",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "300000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/m/memory.limit_in_bytes": "5",
            },
            3,
            5,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf, math.inf),
    ],
)
def test_strictest_cgroup_limit_applies(cgroup_membership, files, expected_cores, expected_memory, tmp_path):
    for name, text in {
        "proc/self/cgroup": cgroup_membership,
        **{f"sys/fs/cgroup/{k}": v for k, v in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (cgroups.read_cpu_quota(tmp_path), cgroups.read_memory_limit(tmp_path)) == (
        expected_cores,
        expected_memory,
    )


@pytest.mark.parametrize(
    "variables", [{}, {"OMP_THREAD_LIMIT": "1"}, {"OMP_THREAD_LIMIT": "3"}, {"OMP_DYNAMIC": "true"}], ids=str
)
def test_results_are_bit_identical_when_openmp_grants_fewer_threads(variables):
    nn.set_num_threads(1)
    script = "import fastnn, tiny; fastnn.set_num_threads(8); print(tiny.compute_smoke_test_losses())"
    assert evaluate_script(script, **variables) == compute_smoke_test_losses()


def test_concurrent_predict_is_safe_from_first_call():
    batches = [generate_normal(1 + 70 * index, 4, seed=index) for index in range(12)] * 10
    serial_model, shared_model = (create_mlp(nn.Dense(300), nn.Dense(300)) for _ in "ab")
    with ThreadPoolExecutor(12) as pool:
        for x, outputs in zip(batches, pool.map(shared_model.predict, batches), strict=True):
            assert_array_equal(outputs, serial_model.predict(x))


OPERATIONS = {
    "predict": lambda model: model.predict(X),
    "fit": lambda model: fit_quietly(model, X, Y),
    "state_dict": lambda model: model.state_dict(),
    "load_state_dict": lambda model: model[0].load_state_dict(
        {"weight": np.ones((4, 8)), "bias": np.ones(8)}
    ),
    "copy": copy.deepcopy,
    "layer call": lambda model: model[0](X),
    "fit with shared layer": lambda model: fit_quietly(nn.Sequential(model[0], nn.Dense(3)), X, Y),
}


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_access_from_other_threads_raises_during_training(operation):
    def assert_other_thread_raises(model, _):
        model.predict(X)
        with pytest.raises(RuntimeError, match="being trained by another thread"):
            pool.submit(operation, model).result()

    with ThreadPoolExecutor(1) as pool:
        model = create_fitted_model(X, Y, callbacks=[EpochCallback(assert_other_thread_raises)])
        pool.submit(fit_quietly, model, X, Y).result()
        assert_same_weights(model, create_fitted_model(X, Y, epochs=2))
        pool.submit(operation, model).result()


def test_threads_can_train_heads_on_shared_frozen_backbone():
    backbone = create_fitted_model(X, Y)
    backbone.frozen = True
    barrier = threading.Barrier(2, timeout=60)

    def train_head(seed, *callbacks):
        return create_fitted_model(
            X, Y, nn.Sequential(backbone, nn.Dense(3), seed=seed), epochs=3, callbacks=callbacks
        )

    with ThreadPoolExecutor(2) as pool:
        models = list(pool.map(train_head, (0, 1), [EpochCallback(lambda *_: barrier.wait() < 0)] * 2))
    for seed, model in enumerate(models):
        assert_same_weights(model, train_head(seed))


def test_predict_never_reads_partially_updated_weights():
    x, y = create_tabular_data(2000)
    reference_model, model = (create_fitted_model(x, y, create_mlp(nn.Dense(200), nn.Dense(3))) for _ in "ab")
    valid_outputs = {reference_model.predict(x).tobytes()} | {
        create_fitted_model(x, y, reference_model).predict(x).tobytes() for _ in range(20)
    }
    observed_outputs, done = set(), threading.Event()

    def predict_until_done():
        while not done.wait(1e-4):
            with suppress(RuntimeError):
                observed_outputs.add(model.predict(x).tobytes())

    with ThreadPoolExecutor(2) as pool:
        readers = [pool.submit(predict_until_done) for _ in "ab"]
        try:
            for _ in range(20):
                done.wait(2e-3)
                fit_quietly(model, x, y)
        finally:
            done.set()
    assert [reader.result() for reader in readers] == [None, None]
    assert observed_outputs
    assert observed_outputs <= valid_outputs
    assert_same_weights(model, reference_model)
