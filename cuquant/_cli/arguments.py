"""The command line."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .. import __version__
from .._checkpoints.formats import WRITTEN_NAMES
from .._checkpoints.loaders import LOADERS
from .._checkpoints.options import Options
from .._formats.schemes import BLOCK_SIDES, SCHEMES, element_of

_REVISION_HELP = "a branch, tag or commit of a Hugging Face name (default: main)"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="cuquant",
        description="Low-precision quantization for NVIDIA GPUs. With no command, runs `report`.",
    )
    parser.add_argument("--version", action="version", version=f"cuquant {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    report = commands.add_parser(
        "report",
        usage="cuquant report [SOURCE] [--scheme NAME ...] [--revision REV] [--json]",
        help="show what each format costs your tensors",
        description="For each scheme: bits per value, relative error, SNR, throughput and the worst tensors.",
    )
    _add_report_arguments(report)
    convert = commands.add_parser(
        "convert",
        help="write a model in one of the formats that servers use",
        description="Writes a model with its linear layers quantized, as block FP8 or compressed-tensors.",
    )
    _add_convert_arguments(convert)
    generate = commands.add_parser(
        "generate",
        help="chat with a model",
        description="Streams a model's reply to a prompt, or with no prompt holds a conversation.",
    )
    _add_generate_arguments(generate)
    evaluate = commands.add_parser(
        "evaluate",
        help="measure what quality a quantized model has lost",
        description="Gives a model's perplexity on a text, and its divergence from a baseline. "
        "With --scheme, --head or --cache, the baseline is by default the model as it is stored.",
    )
    _add_evaluate_arguments(evaluate)
    commands.add_parser(
        "check",
        help="test the kernels on this GPU",
        description="Holds each kind of kernel to the reference, and times a few products. "
        "Exits with 1 if any is wrong or fails, and with 3 if there is no GPU.",
    )

    words = list(sys.argv[1:] if argv is None else argv)
    if not words or words[0].startswith(("--scheme", "--json")):
        words.insert(0, "report")
    if words[0] == "generate":  # or else older Pythons take no PROMPT after an option
        return generate.parse_intermixed_args(words[1:], argparse.Namespace(command="generate"))
    arguments = parser.parse_args(words)
    if arguments.command == "convert":
        arguments.options = _convert_options(arguments, convert)
    elif arguments.command == "report":
        _settle_report(arguments, report)
    return arguments


def _add_report_arguments(report: argparse.ArgumentParser) -> None:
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
        metavar="NAME",
        help=f"one or more of {', '.join(SCHEMES)} (default: all)",
    )
    report.add_argument("--revision", metavar="REV", help=_REVISION_HELP)
    report.add_argument("--json", action="store_true", help="print JSON, with the figures of every tensor")


def _settle_report(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    names = arguments.schemes or []
    ends_in_path = len(names) > 1 and any(sign in names[-1] for sign in "./\\")
    if arguments.source is None and ends_in_path:
        arguments.source = names.pop()  # --scheme takes every word after it
    for name in names:
        if name not in SCHEMES:
            parser.error(f"--scheme must be among {', '.join(SCHEMES)}, got {name!r}")
    if arguments.source is None and arguments.revision is not None:
        parser.error("--revision needs a Hugging Face name as SOURCE")
    arguments.schemes = list(dict.fromkeys(names or SCHEMES))


def _add_convert_arguments(convert: argparse.ArgumentParser) -> None:
    convert.add_argument("source", metavar="SOURCE", help="a model folder or a Hugging Face name")
    convert.add_argument("destination", metavar="DESTINATION", help="a folder that does not exist yet")
    convert.add_argument(
        "--scheme",
        choices=WRITTEN_NAMES,
        default="fp8_block",
        metavar="NAME",
        help=f"one of {', '.join(WRITTEN_NAMES)} (default: fp8_block); bfloat16 dequantizes",
    )
    convert.add_argument(
        "--group-size",
        type=int,
        choices=BLOCK_SIDES[1:],
        metavar="N",
        help="how many values share a scale in int4 or uint4: 16, 32, 64, 128 or 256 "
        "(default: the largest of 128, 64 and 32 that fits the layers)",
    )
    convert.add_argument(
        "--pow2-scales", action="store_true", help="round fp8_block's scales up to powers of two (ue8m0)"
    )
    convert.add_argument(
        "--loader",
        choices=LOADERS,
        metavar="NAME",
        help=f"what will load the model: one of {', '.join(LOADERS)} (default: none of them may misread it)",
    )
    convert.add_argument(
        "--calibrate",
        type=Path,
        metavar="FILE",
        help="round so that the model's outputs on this text change little, which 4 bits need",
    )
    convert.add_argument(
        "--rotate",
        action="store_true",
        help="first fold Hadamard rotations into the weights; at 4 bits, use it with --calibrate",
    )
    convert.add_argument("--search", action="store_true", help="try several scales for each block of 4 bits")
    convert.add_argument("--requantize", action="store_true", help="take a source that is quantized already")
    convert.add_argument("--revision", metavar="REV", help=_REVISION_HELP)
    convert.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave these layers too, as in down_proj, layers.0 or '*_attn'; may be repeated",
    )
    convert.add_argument(
        "--include",
        action="append",
        default=[],
        metavar="PATTERN",
        help="convert these layers too, as in pooler or 'vision*'; may be repeated, and yields to --skip",
    )
    convert.add_argument("--dry-run", action="store_true", help="list what would happen, and write nothing")


def _convert_options(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> Options:
    scheme = name = arguments.scheme
    element = element_of(SCHEMES[name]) if name in SCHEMES else None
    if arguments.search and not (element and element.search):
        parser.error(f"--search needs a --scheme of 4 bits, got {name}")
    if arguments.calibrate and name in ("fp8_block", "bfloat16"):
        parser.error(f"--calibrate needs a --scheme of 4 bits, fp8_row or int8_row, got {name}")
    if arguments.group_size:
        if name not in ("int4", "uint4"):
            parser.error(f"--group-size needs --scheme int4 or uint4, got {name}")
        scheme = replace(SCHEMES[name], block=(1, arguments.group_size))
    if arguments.pow2_scales:
        if name != "fp8_block":
            parser.error(f"--pow2-scales needs --scheme fp8_block, got {name}")
        scheme = replace(SCHEMES[name], scale="pow2")
    return Options(
        scheme,
        skip=arguments.skip or (),
        include=arguments.include,
        search=arguments.search,
        requantize=arguments.requantize,
        revision=arguments.revision,
        loader=arguments.loader,
        calibration=arguments.calibrate,
        rotate=arguments.rotate,
    )


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model folder or a Hugging Face name")
    for flag, purpose in (
        ("--scheme", f"quantize a plain model's layers, with one of {', '.join(SCHEMES)}"),
        ("--head", "quantize the output layer, with one of the same"),
        ("--cache", "quantize the KV cache, as with fp8_row, int8_row or uint4"),
    ):
        parser.add_argument(flag, choices=SCHEMES, metavar="NAME", help=purpose)
    parser.add_argument(
        "--dtype",
        choices=("bfloat16", "float16", "float32"),
        metavar="NAME",
        help="of activations: bfloat16, float16 or float32 (default: the model's)",
    )
    parser.add_argument("--revision", metavar="REV", help=_REVISION_HELP)


def _add_generate_arguments(generate: argparse.ArgumentParser) -> None:
    _add_model_arguments(generate)
    generate.add_argument(
        "prompt",
        nargs="?",
        metavar="PROMPT",
        help="a message or, for a model with no chat template, a text to continue",
    )
    generate.add_argument(
        "--max-tokens", type=int, default=256, metavar="N", help="the most tokens in a reply (default: 256)"
    )
    generate.add_argument(
        "--temperature",
        type=float,
        default=0,
        metavar="T",
        help="draw tokens at random (default: 0, the likeliest)",
    )
    generate.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    generate.add_argument("--top-p", type=float, metavar="P", help="draw from the likeliest that add up to P")
    generate.add_argument("--seed", type=int, metavar="N", help="draw the same tokens each time")


def _add_evaluate_arguments(evaluate: argparse.ArgumentParser) -> None:
    _add_model_arguments(evaluate)
    evaluate.add_argument("text", type=Path, metavar="TEXT", help="a file of UTF-8 text")
    evaluate.add_argument("--baseline", metavar="MODEL", help="the model to compare with")
    evaluate.add_argument(
        "--window",
        type=int,
        default=512,
        metavar="N",
        help="how many tokens are read together (default: 512)",
    )
    evaluate.add_argument("--json", action="store_true", help="print JSON")
