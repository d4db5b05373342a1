"""The `cuquant` command. Results go to stdout, and all else to stderr."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from .._checkpoints.errors import ModelError
from .._checkpoints.signals import Stopped
from .._measure import MeasureError
from . import check, convert, evaluate, generate, report
from .arguments import parse

_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # tensors may have any name
    try:
        return _run(parse(argv))
    except BrokenPipeError:
        # Python flushes stdout again as it exits, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (ModelError, MeasureError, ImportError, MemoryError, OSError) as error:
        print("cuquant:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Stopped as stopped:
        return 128 + stopped.number


def _run(arguments: argparse.Namespace) -> int:
    match arguments.command:
        case "check":
            return check.run()
        case "generate":
            generate.run(arguments)  # it prints as it goes
            return 0
        case "evaluate":
            text = evaluate.run(arguments)
        case "convert":
            text = convert.run(arguments.source, arguments.destination, arguments.options, arguments.dry_run)
        case _:
            text = report.run(arguments.source, arguments.revision, arguments.schemes, arguments.json)
    print(text, flush=True)
    return 0
