"""Oversized allocations are rejected early, and memory use is bounded."""

import numpy as np
import pytest

import fastnn as nn
from processes import LOW_THREAD_VARIABLES, MEMORY_LIMIT_PREAMBLE, evaluate_script, get_error_under_limits
from tiny import fit_quietly


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("nn.Sequential(nn.Dense(2**30)).predict(np.ones((1, 2)))", "limit of 2**31 - 1"),
        ("nn.Parameter((2**32, 2**32)).numpy()", "limit of 2**31 - 1"),
        (
            "nn.Sequential(nn.Dense(2**16), nn.Dense(1)).predict(np.ones((2**15, 1)), batch_size=2**15)",
            "limit is 2**31 - 1",
        ),
        ("nn.ops.sum(np.broadcast_to(1, (2**31 + 5,)))", "limit is 2**31 - 1"),
        ("nn.ops.sum(np.broadcast_to(1, (2**28, 2**28)))", "limit of 2**48"),
        ("nn.ops.sum(np.broadcast_to(1, (2**30,)))", "MemoryError"),
    ],
)
def test_size_above_a_limit_is_rejected(statement, message):
    assert message in get_error_under_limits(statement)


@pytest.mark.parametrize(
    ("widths", "row_count", "message"),
    [
        ([2000] * 4, 2, "the weights and their training state would take 1"),
        ([20_000, 2] * 3, 1000, "a step at this batch size would take"),
    ],
)
def test_total_above_the_memory_limit_is_rejected_before_allocation(widths, row_count, message):
    statement = f"""
nn._native.limit_memory(150 * 10**6)
model = nn.Sequential(*map(nn.Dense, {widths}))
model.fit(np.ones(({row_count}, 1)), np.zeros({row_count}), loss="cross_entropy", batch_size={row_count})
"""
    assert f"MemoryError: {message}" in get_error_under_limits(statement)


@pytest.mark.parametrize("is_tied", [False, True])
def test_language_model_trains_in_less_memory_than_its_logits_take(is_tied):
    script = f"""
from output_layers import TokenModel
model, tokens = TokenModel(8192, 4, is_tied={is_tied}), np.arange(8192).reshape(8, -1)
model.fit(tokens, tokens, loss="cross_entropy", metrics=["accuracy", "perplexity"], verbose=False)
print(model.evaluate(tokens, tokens)["perplexity"])
"""
    preamble = MEMORY_LIMIT_PREAMBLE.format(200 * 10**6)  # the logits take 268 MB
    assert evaluate_script(preamble + script, **LOW_THREAD_VARIABLES) == pytest.approx(8192, rel=0.1)


def test_model_trains_after_an_oversized_batch():
    model, x, y = nn.Sequential(nn.Dense(2**15), nn.Dense(2)), np.ones((2**16, 1)), np.zeros(2**16)
    with pytest.raises(ValueError, match="smaller batch"):
        fit_quietly(model, x, y, batch_size=2**16)
    assert np.isfinite(fit_quietly(model, x[:4], y[:4])["loss"]).all()


def test_training_on_a_memory_map_ten_times_the_memory_limit(select_count, tmp_path):
    """At the full count, the last rows start beyond element 2**31."""
    memory_limit = select_count(200, 1000) * 10**6
    row_count = 10 * memory_limit // 4000
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (row_count, 1000))  # a sparse file
    x[-5000:, -1] = 100
    np.save(tmp_path / "y.npy", np.arange(row_count) >= row_count - 5000)
    script = """
import sys
x, y = (np.load(f"{sys.argv[1]}/{name}.npy", mmap_mode="r") for name in "xy")
model = nn.Sequential(nn.Dense(2), seed=0)
model.fit(x, y, loss="cross_entropy", optimizer=nn.Adam(0.1), batch_size=256, validation=0.1)
print(int((model.predict_classes(x) != y).sum()))
"""
    assert (
        evaluate_script(MEMORY_LIMIT_PREAMBLE.format(memory_limit) + script, tmp_path, **LOW_THREAD_VARIABLES)
        == 0
    )
    x[-2, 7] = np.nan
    with pytest.raises(ValueError, match=rf"row {row_count - 2} has nan at \[7\]"):
        fit_quietly(nn.Sequential(nn.Dense(2)), x, np.zeros(row_count))
    (tmp_path / "x.npy").unlink()


@pytest.mark.parametrize(
    ("call", "call_counts"),
    [
        ("model.predict(x[:1, :5, :5])", (10_000, 100_000)),
        ("model.predict(x[: 1 + n % 3, : 3 + n * 7 % 97, : 3 + n % 89])", (600, 5000)),
        ("nn.ops.relu(x[0, : 1 + n * 7 % 97, : 1 + n % 89])", (600, 5000)),
    ],
    ids=["one shape", "many shapes", "ops"],
)
def test_repeated_calls_do_not_leak_memory(call, call_counts, select_count):
    script = f"""
import resource, fastnn as nn, tiny
model = nn.Sequential(nn.Conv2D(8, 3), nn.ReLU(), nn.GlobalAvgPool(), nn.Dense(2))
x, resident_bytes = tiny.generate_normal(3, 100, 100, 3), []
for call_count in (600, {select_count(*call_counts)}):
    for n in range(len(resident_bytes) * 600, len(resident_bytes) * 600 + call_count):
        {call}
    resident_bytes.append(int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize())
print(resident_bytes[1] - resident_bytes[0])
"""
    # By default, malloc retains some megabytes of freed memory, and a different amount in each run.
    assert evaluate_script(script, MALLOC_MMAP_THRESHOLD_="32768") < 3 * 2**20
