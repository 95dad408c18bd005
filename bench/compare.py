"""Time a training step in fastnn, PyTorch, JAX and Keras, and print a Markdown table.

The frameworks other than fastnn are called peers.

python bench/compare.py                             # the eleven workloads
python bench/compare.py cnn lstm --peers            # fastnn only
python bench/compare.py --generated 30 --seed 7 --json generated.json
"""

import json
import math
import re
import statistics
from dataclasses import asdict
from pathlib import Path
from typing import Any

from frameworks import PEERS, VARIANTS
from interleaving import BenchmarkResult, run_interleaved
from networks import Network, count_step_flops
from options import create_parser, select_networks
from worker import FrameworkConfig

type NetworkSummary = dict[str, Any]


def summarize_results(network: Network, results: list[BenchmarkResult]) -> NetworkSummary:
    """Return the minimum time and minimum peak memory of each framework, over its variants in `results`."""
    best = {}
    for framework in dict.fromkeys(result.config.name for result in results if result.step_milliseconds):
        timed_results = [
            result for result in results if result.config.name == framework and result.step_milliseconds
        ]
        fastest = min(timed_results, key=lambda result: result.median_milliseconds)
        best[framework] = {
            "variant": fastest.config.variant,
            "milliseconds": fastest.median_milliseconds,
            "peak_megabytes": min(result.peak_megabytes for result in timed_results),
        }
    summary = {"name": network.name, "gflop": count_step_flops(network) / 1e9, "best": best}
    peer_milliseconds = {name: best[name]["milliseconds"] for name in PEERS if name in best}
    if peer_milliseconds and "fastnn" in best:
        summary["fastest_peer"] = min(peer_milliseconds, key=peer_milliseconds.__getitem__)
        summary["speedup"] = min(peer_milliseconds.values()) / best["fastnn"]["milliseconds"]
    summary["frameworks"] = list(dict.fromkeys(result.config.name for result in results))
    return summary | {"network": repr(network), "results": [asdict(result) for result in results]}


def _format_number(value: float) -> str:
    """Format `value` with at least three significant digits, in fixed-point notation."""
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}"


def format_table_row(summary: NetworkSummary, include_memory: bool) -> dict[str, str]:
    row = {"Network": summary["name"], "GFLOP": _format_number(summary["gflop"])}
    for framework in summary["frameworks"]:
        best = summary["best"].get(framework)
        variant = f" ({best['variant']})" if best and framework.split()[0] in PEERS else ""
        row[f"{framework}, ms"] = _format_number(best["milliseconds"]) + variant if best else "crashed"
    if "speedup" in summary:
        row["Speedup over the fastest"] = f"{summary['speedup']:.2f}x"
    if bfloat16_best := summary["best"].get("fastnn bfloat16"):
        speedups = {
            name: best["milliseconds"] / bfloat16_best["milliseconds"]
            for name, best in summary["best"].items()
        }
        row |= {
            f"bfloat16 speedup over {name}": f"{speedups[name]:.2f}x"
            for name in ("fastnn", "pytorch bfloat16")
            if name in speedups
        }
    if include_memory:
        for framework, best in summary["best"].items():
            row[f"{framework}, MB"] = f"{best['peak_megabytes']:.0f}"
    return row


def main() -> None:
    parser = create_parser(__doc__)
    add_argument = parser.add_argument
    add_argument(
        "--peers", nargs="*", choices=PEERS, default=PEERS, help="baseline frameworks; empty for fastnn only"
    )
    add_argument("--without-fastnn", action="store_true", help="time only the peers")
    add_argument("--memory", action="store_true", help="report the peak resident memory of each process")
    add_argument("--bfloat16", action="store_true", help="also time fastnn and PyTorch autocast in bfloat16")
    add_argument("--json", type=Path, metavar="FILE", help="save every measurement, after each network")
    options = parser.parse_args()
    frameworks = dict.fromkeys(([] if options.without_fastnn else ["fastnn"]) + options.peers)
    if not frameworks:
        parser.error("--without-fastnn requires at least one framework in --peers, got none")
    configs = [
        FrameworkConfig(framework, variant, options.threads, options.isa, precision)
        for precision in ("float32", "bfloat16")[: 1 + options.bfloat16]
        for framework in frameworks
        if precision == "float32" or framework in ("fastnn", "pytorch")
        for variant in VARIANTS[framework]
    ]

    cpu_match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    summaries: list[NetworkSummary] = []
    report = {"cpu": cpu_match[1] if cpu_match else "unknown CPU", "threads": options.threads}
    report |= {"isa": options.isa, "networks": summaries}
    for network in select_networks(options):
        results = run_interleaved(network, configs, options.rounds, options.seconds)
        report["versions"] = {result.config.framework: result.version for result in results}
        summaries.append(summarize_results(network, results))
        if "speedup" in summaries[0]:
            report["geometric_mean"] = statistics.geometric_mean(summary["speedup"] for summary in summaries)
        if options.json:
            options.json.write_text(json.dumps(report, indent=1) + "\n")
        row = format_table_row(summaries[-1], options.memory)
        if len(summaries) == 1:
            print(f"| {' | '.join(row)} |\n| --- |{' ---: |' * (len(row) - 1)}")
        print(f"| {' | '.join(row.values())} |", flush=True)

    if "geometric_mean" in report:
        print(f"\nGeometric mean speedup over the fastest peer: {report['geometric_mean']:.2f}x.")
    isa_note = f", restricted to {options.isa}" if options.isa else ""
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    print(f"\n{report['cpu']}, {options.threads} threads{isa_note}; {versions}.")


if __name__ == "__main__":
    main()
