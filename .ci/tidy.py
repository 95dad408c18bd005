"""Run clang-tidy on all C++ sources, with the kernels configured for one instruction set.

A unity build combines the sources into a few translation units, because parsing headers dominates the time.
"""

import json
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11

BUILD_DIRECTORY = Path("build/tidy")


def run_clang_tidy(source: str) -> int:
    # Only GCC's omp.h is installed, and Clang does not support its __malloc__ attribute with arguments.
    omp_header = subprocess.check_output(["g++", "-print-file-name=include/omp.h"], text=True).strip()
    compiler_flags = [f"-idirafter{Path(omp_header).parent}", "-D__malloc__(...)=__malloc__", "-fopenmp"]
    command = [
        "clang-tidy",
        "--quiet",
        "-p",
        BUILD_DIRECTORY,
        *(f"--extra-arg={flag}" for flag in compiler_flags),
    ]
    return subprocess.run([*command, source], check=False).returncode


cmake_options = {
    "FASTNN_ISAS": "avx2" if platform.machine() == "x86_64" else "baseline",
    "FASTNN_BENCHMARKS": "ON",
    "FASTNN_CHECKS": "ON",
    "CMAKE_UNITY_BUILD": "ON",
    "Python_EXECUTABLE": sys.executable,
    "pybind11_DIR": pybind11.get_cmake_dir(),
}
definitions = [f"-D{name}={value}" for name, value in cmake_options.items()]
subprocess.run(
    ["cmake", "-B", BUILD_DIRECTORY, "-G", "Ninja", "--log-level=WARNING", *definitions], check=True
)
sources = [entry["file"] for entry in json.loads((BUILD_DIRECTORY / "compile_commands.json").read_text())]
with ThreadPoolExecutor() as pool:
    sys.exit(any(list(pool.map(run_clang_tidy, sources))))
