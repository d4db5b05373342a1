"""The command line."""

import argparse
from collections.abc import Sequence

from .._formats import SCHEMES


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="cuquant",
        description="Low-precision quantization for NVIDIA GPUs. With no command, runs `report`.",
    )
    parser.set_defaults(source=None, schemes=None, json=False)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    report = commands.add_parser(
        "report",
        usage="cuquant report [SOURCE] [--scheme NAME ...] [--json]",
        help="show what each format costs your tensors",
        description="For each scheme: bits per value, relative error, SNR, throughput and the worst tensors.",
    )
    report.add_argument(
        "source",
        nargs="?",
        metavar="SOURCE",
        help="a .safetensors or .npy file, a model folder or a Hugging Face name (default: built-in data)",
    )
    report.add_argument(
        "--scheme",
        dest="schemes",
        action="extend",
        nargs="+",
        choices=SCHEMES,
        metavar="NAME",
        help=f"one or more of {', '.join(SCHEMES)} (default: all)",
    )
    report.add_argument("--json", action="store_true", help="print JSON, with the figures of every tensor")

    arguments = parser.parse_args(argv)
    arguments.schemes = list(dict.fromkeys(arguments.schemes or SCHEMES))
    return arguments
