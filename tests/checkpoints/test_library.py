"""Without the command, a conversion speaks only through its callbacks, its results and ValueError."""

import signal
from pathlib import Path

import pytest

from cuquant._checkpoints.conversion import Options, prepare
from cuquant._checkpoints.destination import creating
from cuquant._checkpoints.write import write_model
from cuquant._measure.hardware import choose_device

from .test_convert import CONVERTED, make_model
from .test_sources import hub  # noqa: F401  (each test works in an empty folder, beside a stand-in hub)


def test_nothing_is_printed_and_no_handler_is_set(hub, capsys):  # noqa: F811
    make_model("snapshot")
    hub.reachable = False
    warnings, counts, handler = [], [], signal.getsignal(signal.SIGTERM)
    plan = prepare("owner/model", Options(), warnings.append)
    with creating(Path("out"), plan.size) as draft:
        assert signal.getsignal(signal.SIGTERM) is handler
        assert set(write_model(plan, choose_device(), draft, counts.append)) == set(CONVERTED)
    (warning,) = warnings
    assert warning.startswith("owner/model: using the cached copy")
    assert sum(counts) == plan.source.size
    assert capsys.readouterr() == ("", "")


def test_a_refusal_is_a_value_error():
    with pytest.raises(ValueError, match="no such file or folder"):
        prepare("./model", Options(), pytest.fail)
