"""What `save` leaves at its path when it refuses, fails or replaces a file, and paths that are no files."""

import errno
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

from cuquant import load, save

from .common import COUNTS, VERSION_1, X, assert_same


@pytest.mark.parametrize(
    ("arrays", "error", "problem"),
    [
        (X, TypeError, "dictionary"),
        ({"a": {1.5: X}}, TypeError, r"tree\['a'\] must have strings or integers as keys"),
        ({"a": X, "b": [1.0]}, TypeError, r"tree\['b'\]\[0\]"),
        ({"a": np.array(["text"])}, TypeError, "its dtype must be"),
        ({"\udc80": X}, ValueError, "cannot be written"),
    ],
)
def test_what_cannot_be_saved(path, arrays, error, problem):
    with pytest.raises(error, match=problem):
        save(path, arrays)
    assert not os.listdir(path.parent)


def test_bad_places(path):
    with pytest.raises(IsADirectoryError):
        save(path.parent, {})
    with pytest.raises(IsADirectoryError, match="Is a folder, not one safetensors file"):
        load(path.parent)
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(OSError, match=r"Not a regular file.*pipe"):
        load(pipe)
    with pytest.raises(FileNotFoundError, match="safetensors/inside"):
        save(path / "inside", {})
    with pytest.raises(TypeError, match="namespace must be"):
        load(VERSION_1, "numpy")


def test_a_failed_write_leaves_the_old_file(path):
    save(path, old := {"a": COUNTS})
    limit = "import cuquant, numpy, resource as r; r.setrlimit(r.RLIMIT_FSIZE, (4096, 4096))"
    code = f"{limit}; cuquant.save({str(path)!r}, {{'a': numpy.ones(4096)}})"
    child = subprocess.run([sys.executable, "-Bc", code], capture_output=True, text=True)
    assert f"{os.strerror(errno.EFBIG)}: {str(path)!r}" in child.stderr
    with mock.patch("os.fsync", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        save(path, {"a": X})
    assert os.listdir(path.parent) == [path.name]
    assert_same(old, load(path))


def test_permissions_and_links_are_kept(path):
    save(path, {})
    (usual := path.with_name("usual")).touch()
    assert path.stat().st_mode == usual.stat().st_mode
    path.chmod(0o640)
    (link := path.with_name("link")).symlink_to(path)
    save(link, {"a": X})
    assert (link.is_symlink(), path.stat().st_mode & 0o777, list(load(path))) == (True, 0o640, ["a"])
