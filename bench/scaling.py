"""Time fastnn on one thread and on several, and print the speedup as a Markdown table.

python bench/scaling.py vgg resnet20 --threads 2
"""

from interleaving import run_interleaved
from options import create_parser, select_networks
from worker import FrameworkConfig


def main() -> None:
    options = create_parser(__doc__).parse_args()
    networks = select_networks(options)
    configs = [
        FrameworkConfig("fastnn", "fit", thread_count, options.isa) for thread_count in (1, options.threads)
    ]
    print(f"| Network | 1 thread, ms | {options.threads} threads, ms | Speedup |")
    print("| --- | ---: | ---: | ---: |")
    for network in networks:
        results = run_interleaved(network, configs, options.rounds, options.seconds)
        serial_ms, parallel_ms = (result.median_milliseconds for result in results)
        print(
            f"| {network.name} | {serial_ms:.4g} | {parallel_ms:.4g} | {serial_ms / parallel_ms:.2f}x |",
            flush=True,
        )


if __name__ == "__main__":
    main()
