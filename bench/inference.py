"""Time `predict` against ONNX Runtime, on a batch and on a single sample, and print a Markdown table.

python bench/inference.py                        # the eleven workloads, two ResNets and generation
python bench/inference.py --generated 12 --seed 7
"""

import statistics

from inference_tasks import EXTRA_BATCH_SIZES, InferenceTask
from interleaving import run_interleaved
from options import create_parser, select_networks
from worker import FrameworkConfig


def main() -> None:
    options = create_parser(__doc__).parse_args()
    extra_names = [
        name
        for name in EXTRA_BATCH_SIZES
        if name in options.names or not (options.names or options.generated)
    ]
    has_only_extra_names = bool(options.names) and set(options.names) <= set(EXTRA_BATCH_SIZES)
    options.names = [name for name in options.names if name not in EXTRA_BATCH_SIZES]
    cases = [
        (network.name, network, network.batch_size)
        for network in ([] if has_only_extra_names else select_networks(options))
    ]
    print("| Network | Batch size | Batch, ms | Speedup | Single sample, ms | Speedup |")
    print("| --- |" + " ---: |" * 5)
    speedups: list[list[float]] = [[], []]
    for name, network, batch_size in [
        *cases,
        *((name, None, EXTRA_BATCH_SIZES[name]) for name in extra_names),
    ]:
        # ONNX Runtime is reported with the faster of the two exported models.
        exporters = ("fastnn", "pytorch") if network else ("fastnn",)
        entries = [("fastnn", "predict"), *(("onnxruntime", exporter) for exporter in exporters)]
        configs = [FrameworkConfig(*entry, options.threads, options.isa) for entry in entries]
        columns = []
        for sample_count, column_speedups in zip((batch_size, 1), speedups, strict=True):
            fastnn_result, *peer_results = run_interleaved(
                InferenceTask(name, network, sample_count), configs, options.rounds, options.seconds
            )
            column_speedups.append(
                min(peer.median_milliseconds for peer in peer_results) / fastnn_result.median_milliseconds
            )
            columns.append(f"{fastnn_result.median_milliseconds:.3g} | {column_speedups[-1]:.2f}x")
        print(f"| {name} | {batch_size} | {' | '.join(columns)} |", flush=True)
    print(
        "\nGeometric mean speedup: {:.2f}x on batches, {:.2f}x on single samples.".format(
            *map(statistics.geometric_mean, speedups)
        )
    )


if __name__ == "__main__":
    main()
