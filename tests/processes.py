"""Runs Python in subprocesses that can import the modules of this directory."""

import ast
import os
import subprocess
import sys
from pathlib import Path

# Timeout in seconds. Only a hung process reaches it.
TIMEOUT_SECONDS = 600

MEMORY_LIMIT_PREAMBLE = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, ({0}, {0}))
import numpy as np, fastnn as nn
"""
# Each thread's stack and buffers count as private memory.
LOW_THREAD_VARIABLES = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "2"}


def create_environment(**overrides):
    """Return the environment variables with `overrides` applied. A value of None unsets a variable."""
    variables = {**os.environ, "PYTHONPATH": str(Path(__file__).parent), **overrides}
    return {name: value for name, value in variables.items() if value is not None}


def run_command(*command, **overrides):
    options = {"capture_output": True, "text": True, "timeout": TIMEOUT_SECONDS}
    return subprocess.run(command, env=create_environment(**overrides), check=False, **options)


def start_script(script, *arguments):
    command = [sys.executable, "-u", "-c", script, *map(str, arguments)]
    return subprocess.Popen(command, env=create_environment(), stdout=subprocess.PIPE, text=True)


def evaluate_script(script, *arguments, launcher=(), **overrides):
    """Run `script`, prefixed by the command `launcher`, and parse its last output line as a literal."""
    result = run_command(*launcher, sys.executable, "-c", script, *map(str, arguments), **overrides)
    assert result.returncode == 0, result.stderr
    return ast.literal_eval(result.stdout.splitlines()[-1])


def get_error_under_limits(statement):
    """Return the exception that `statement` raises, limited to 1 GB of private memory and 20 CPU seconds."""
    script = (
        MEMORY_LIMIT_PREAMBLE.format(10**9)
        + f"resource.setrlimit(resource.RLIMIT_CPU, (20, 20))\n{statement}"
    )
    result = run_command(sys.executable, "-c", script, **LOW_THREAD_VARIABLES)
    assert result.returncode == 1, result
    return result.stderr.splitlines()[-1]
