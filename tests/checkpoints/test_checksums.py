"""Whatever reads a file that `save` wrote holds it to its checksums."""

import os
from pathlib import Path

import numpy as np
import pytest

import cuquant
from cuquant._checkpoints import write
from cuquant._checkpoints.model import Model
from cuquant._measure import survey

from ..support.checks import normal
from . import makers
from .makers import MODULE, WEIGHT, Made
from .test_load import namespace, with_kernels  # noqa: F401
from .test_sources import hub, refusal  # noqa: F401  (each test works in an empty folder)

# ruff: noqa: F811


def flip_a_bit(name):
    stored = Model(Path("m")).tensors[name]
    data = bytearray(stored.file.read_bytes())
    data[stored.start] ^= 1
    stored.file.write_bytes(data)
    return f"{stored.file}: is damaged: the bytes of {name!r} do not match their checksum"


@pytest.mark.parametrize("name", [f"{MODULE}.qweight", f"{MODULE}.scales", "model.norm.weight"])
def test_load_model(namespace, name):
    makers.gptq().save()
    message = flip_a_bit(name)
    with pytest.raises(ValueError, match=message):
        dict(cuquant.load_model("m", namespace))


@pytest.mark.parametrize("name", [WEIGHT, "model.norm.weight"], ids=["converted", "copied"])
def test_convert(name, monkeypatch):
    monkeypatch.setattr(write, "_SLAB", 1)
    Made({}, {WEIGHT: normal((512, 128))}, None).save()
    message = flip_a_bit(name)
    with pytest.raises(ValueError, match=message):
        cuquant.convert("m", "out")
    assert os.listdir() == ["m"]


def test_report(refusal, monkeypatch):
    monkeypatch.setattr(survey, "_SLAB", 1)
    Made({}, {WEIGHT: normal((512, 128))}, None).save()
    assert flip_a_bit(WEIGHT) == refusal("m")


def test_a_changed_header(refusal):
    cuquant.save(file := Path("model.safetensors"), {"w": np.ones((2, 3), np.float32)})
    file.write_bytes(file.read_bytes().replace(b"[2,3]", b"[3,2]"))
    assert refusal(str(file)) == f"{file}: is damaged: its header does not match its checksum"
