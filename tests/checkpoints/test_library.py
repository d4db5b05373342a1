"""In Python, a conversion speaks only through warnings, its result and ValueError."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import cuquant

from .test_convert import CONVERTED, make_model
from .test_convert_failures import midway  # noqa: F401
from .test_sources import hub  # noqa: F401  (each test works in an empty folder, beside a stand-in hub)

# ruff: noqa: F811
TERMINATED_MIDWAY = """
import signal, cuquant
from cuquant._checkpoints import write
write.quantize = lambda *arguments, **options: signal.raise_signal(signal.SIGTERM)
cuquant.convert("m", "out")
"""


def test_nothing_is_printed_and_a_warning_names_the_callers_line(hub, capsys):
    make_model("snapshot")
    hub.reachable = False
    with pytest.warns(UserWarning, match="owner/model: using the cached copy") as caught:
        assert set(cuquant.convert("owner/model", "out")) == set(CONVERTED)
    assert [warning.filename for warning in caught] == [__file__]
    assert capsys.readouterr() == ("", "")


def test_a_refusal_is_a_value_error():
    with pytest.raises(ValueError, match="no such file or folder"):
        cuquant.convert("./model", "out")


def test_sigterm_still_kills_but_leaves_no_folder():
    make_model()
    environment = os.environ | {"PYTHONPATH": str(Path(cuquant.__file__).parents[1])}
    child = subprocess.run([sys.executable, "-c", TERMINATED_MIDWAY], env=environment, capture_output=True)
    assert (child.returncode, child.stderr) == (-signal.SIGTERM, b"")
    assert os.listdir() == ["m"]


def test_a_programs_own_handler_decides_what_a_signal_does(midway):
    make_model()
    seen = []
    midway(lambda: signal.raise_signal(signal.SIGTERM))
    before = signal.signal(signal.SIGTERM, lambda number, frame: seen.append(number))
    try:
        assert set(cuquant.convert("m", "out")) == set(CONVERTED)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [signal.SIGTERM]


def test_any_thread_may_convert():
    make_model()
    with ThreadPoolExecutor() as pool:
        assert set(pool.submit(cuquant.convert, "m", "out").result()) == set(CONVERTED)
