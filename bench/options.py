"""Command-line options shared by the timing scripts."""

import argparse
import os

from network_generator import generate_networks
from networks import Network
from workloads import WORKLOADS


def _parse_positive_integer(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected an integer of at least 1, got {text}")
    return int(text)


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    core_count = len(os.sched_getaffinity(0))
    add_argument = parser.add_argument
    add_argument("names", nargs="*", help=f"networks to time: {', '.join(WORKLOADS)}, or generated ones")
    add_argument(
        "--generated",
        type=_parse_positive_integer,
        metavar="N",
        help="time N random networks instead of the workloads",
    )
    add_argument("--seed", type=int, default=0, help="seed of the generated networks (default: 0)")
    add_argument(
        "--threads",
        type=int,
        choices=range(1, core_count + 1),
        default=core_count,
        metavar="N",
        help=f"thread count (default and maximum: {core_count})",
    )
    add_argument("--isa", choices=["avx2"], help="restrict fastnn and PyTorch to this instruction set")
    add_argument(
        "--rounds",
        type=_parse_positive_integer,
        default=5,
        help="timing rounds per configuration (default: 5)",
    )
    add_argument("--seconds", type=float, default=0.5, help="duration of a round (default: 0.5)")
    return parser


def select_networks(options: argparse.Namespace) -> list[Network]:
    """Return the networks in `options.names`, or all if it is empty."""
    networks = WORKLOADS
    if options.generated:
        networks = {network.name: network for network in generate_networks(options.generated, options.seed)}
    if unknown_names := [name for name in options.names if name not in networks]:
        raise SystemExit(f"'names' contains {unknown_names[0]!r}, expected one of {', '.join(networks)}")
    return [networks[name] for name in options.names or networks]
