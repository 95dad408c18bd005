"""Time fine-tuning, embedding, generation and GPT training against peers, and print a Markdown table.

The directory holds rt-polarity.pos and rt-polarity.neg from Pang and Lee's sentence polarity data set,
https://www.cs.cornell.edu/people/pabo/movie-review-data/. The models are downloaded from huggingface.co.

python bench/transformer.py DIRECTORY
python bench/transformer.py DIRECTORY finetune gpt --bfloat16
"""

import argparse
import os
from pathlib import Path

from interleaving import run_interleaved
from transformer_tasks import NEW_TOKEN_COUNT, TransformerTask
from worker import FrameworkConfig

_TRAINING_PEERS = [("pytorch", "eager"), ("pytorch", "compile")]
PEERS = {
    "finetune": _TRAINING_PEERS,
    "gpt": _TRAINING_PEERS,
    "embed": [
        ("pytorch", "eager"),
        ("onnxruntime", "plain"),
        ("onnxruntime", "fused"),
        ("openvino", "plain"),
    ],
    "generate": [("pytorch", "generate"), ("pytorch", "loop")],
}


def create_tasks(directory: Path) -> dict[str, TransformerTask]:
    tasks = [
        TransformerTask("finetune", "finetune", 256, "sentences", directory, pooling="cls"),
        TransformerTask("finetune-mean", "finetune", 256, "sentences", directory),
        TransformerTask("gpt", "gpt", 32 * 12 * 64, "tokens", directory, 12, 64),
        TransformerTask("gpt-1024", "gpt", 16 * 1024, "tokens", directory, 1, 1024),
        TransformerTask("embed", "embed", 1024, "sentences", directory),
        TransformerTask("query", "embed", 128, "sentences", directory, 1),
        TransformerTask("generate", "generate", NEW_TOKEN_COUNT, "tokens", directory),
    ]
    return {task.name: task for task in tasks}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*", choices=list(create_tasks(Path())), help="default: all jobs")
    parser.add_argument("--bfloat16", action="store_true", help="compare with PyTorch's bfloat16")
    parser.add_argument("--rounds", type=int, default=5, help="timing rounds per configuration (default: 5)")
    options = parser.parse_args()
    tasks, precision = (
        create_tasks(options.directory.resolve()),
        "bfloat16" if options.bfloat16 else "float32",
    )
    print("| Job | fastnn | Fastest peer | Speedup | Peak memory, MB |\n| --- | ---: | --- | ---: | ---: |")
    for task in (tasks[name] for name in options.names or tasks):
        configs = [
            FrameworkConfig(framework, variant, len(os.sched_getaffinity(0)), precision=precision)
            for framework, variant in [("fastnn", "default"), *PEERS[task.job]]
            if precision == "float32" or framework in ("fastnn", "pytorch")
        ]
        result, *peers = run_interleaved(task, configs, options.rounds, round_seconds=1.0)
        peer = min(peers, key=lambda item: item.median_milliseconds)
        min_peer_megabytes = min(item.peak_megabytes for item in peers if item.peak_megabytes)
        print(
            f"| {task.name} | {1000 / result.median_milliseconds:,.0f} {task.unit}/s "
            f"| {peer.config} {peer.version}: {1000 / peer.median_milliseconds:,.0f} "
            f"| {peer.median_milliseconds / result.median_milliseconds:.2f}x "
            f"| {result.peak_megabytes:,.0f} against {min_peer_megabytes:,.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
