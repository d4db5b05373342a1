"""The `cuquant` command. Results go to stdout, and all else to stderr."""

import io
import os
import sys
from collections.abc import Sequence

from .._measure import MeasureError
from .._measure.hardware import choose_device
from .._measure.survey import survey
from .arguments import parse
from .convert import convert_model
from .errors import CommandError, Stopped
from .progress import progress
from .render import as_json, as_text
from .sources import open_source

_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # tensors may have any name
    try:
        arguments = parse(argv)
        if arguments.command == "convert":
            text = convert_model(arguments.source, arguments.destination, arguments.skip, arguments.dry_run)
        else:
            dataset, device = open_source(arguments.source), choose_device()
            with progress(dataset.values) as advance:
                report = survey(dataset, arguments.schemes, device, advance)
            text = as_json(report) if arguments.json else as_text(report)
        print(text, flush=True)
    except BrokenPipeError:
        # Python flushes stdout again as it exits, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (CommandError, MeasureError, OSError) as error:
        print("cuquant:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Stopped as stopped:
        return 128 + int(stopped.args[0])
    return 0
