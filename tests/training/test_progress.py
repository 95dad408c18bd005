"""What `fit` and `profile` print."""

import os
import re
import struct
import sys

import pytest
import tqdm

from fastnn.execution import runs
from tiny import assert_same_weights, create_fitted_model, create_mlp, create_tabular_data, fit_quietly

X, Y = create_tabular_data()
EPOCH_LINE_PATTERN = r"epoch \d/2  loss [\d.]+  val_loss [\d.]+  \([\d.]+ s\)\r?\n"


@pytest.fixture(autouse=True)
def single_step_runs(monkeypatch):
    monkeypatch.setattr(runs, "RUN_SECONDS", 0)


def train_model(verbose=True):
    fit_quietly(create_mlp(), X, Y, epochs=2, batch_size=8, validation=0.2, verbose=verbose)


def test_non_terminal_stream_gets_one_line_per_epoch(capsys):
    train_model()
    captured = capsys.readouterr()
    assert re.fullmatch(EPOCH_LINE_PATTERN * 2, captured.err)
    assert not captured.out


def test_fit_prints_nothing_when_not_verbose(capsys):
    train_model(verbose=False)
    assert capsys.readouterr() == ("", "")


def test_terminal_gets_progress_bar(monkeypatch):
    monkeypatch.setattr(tqdm.tqdm, "monitor_interval", 0)  # its thread would outlive the test
    reader, writer = pytest.importorskip("pty").openpty()
    fcntl, termios = map(pytest.importorskip, ("fcntl", "termios"))
    with (
        os.fdopen(reader, "rb", buffering=0) as terminal_reader,
        os.fdopen(writer, "w", encoding="utf-8") as terminal,
    ):
        fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
        monkeypatch.setattr(sys, "stderr", terminal)
        train_model()
        os.write(writer, b"end")
        output = b""
        while not output.endswith(b"end"):
            output += terminal_reader.read(4096)
    assert re.search(r"epoch 2/2: +0%\|.*0/4", output.decode())
    assert len(re.findall(rf"\r{EPOCH_LINE_PATTERN}", output.decode())) == 2


def test_profile_lists_kernels_per_layer_and_leaves_model_unchanged(capsys):
    model = create_fitted_model(X, Y)
    entries = model.profile(X, Y, batch_size=16)
    forward = next(entry for entry in entries if entry.layer == "0 (Dense)" and entry.flops)
    assert forward.flops == 2 * 16 * 4 * 8
    assert {"1 (Tanh)", "3 (Dense)", "loss"} <= {entry.layer for entry in entries}
    layer_table, kernel_table = capsys.readouterr().out.split("\n\n")
    assert re.search(r"GFLOP/s.*^step .*100\.0%", layer_table, re.DOTALL | re.MULTILINE)
    first_layer = [entry.seconds for entry in entries if entry.layer == "0 (Dense)"]
    assert re.search(
        rf"^0 \(Dense\) +{len(first_layer)} +{sum(first_layer) * 1e3:.4f} ", layer_table, re.MULTILINE
    )
    assert kernel_table.count("0 (Dense)") == len(first_layer) > 1
    assert_same_weights(create_fitted_model(X, Y, model), create_fitted_model(X, Y, epochs=2))
