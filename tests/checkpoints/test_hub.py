"""A model from Hugging Face comes from one commit. Nothing here reaches the network."""

import logging
from pathlib import Path

import huggingface_hub.errors
import numpy as np
import pytest

import cuquant
from cuquant import _cli

from .makers import WEIGHT, Made
from .test_sources import hub, hub_error, refusal  # noqa: F401

# ruff: noqa: F811


@pytest.fixture(autouse=True)
def _two_commits(hub):
    """They differ in their weight and in their dtype. Branch `next` is at the second."""
    for commit, value, dtype in ("remote", 1, "bfloat16"), ("remote2", 2, "float32"):
        Made({}, {WEIGHT: np.full((128, 128), value, np.float32)}, None).save(commit, dtype)
    hub.branches["next"] = "remote2"


def contents(model):
    return model.config["dtype"], float(model[WEIGHT][0, 0])


def test_a_push_during_the_download_changes_nothing(hub):
    def push():
        if hub.downloaded:
            hub.branches["main"] = "remote2"

    hub.before_download = push
    assert contents(cuquant.load_model("owner/model")) == ("bfloat16", 1)


def test_a_revision_online_and_offline(hub):
    assert contents(cuquant.load_model("owner/model", revision="next")) == ("float32", 2)
    hub.reachable = False
    with pytest.warns(UserWarning, match="using the cached copy"):
        assert contents(cuquant.load_model("owner/model", revision="next")) == ("float32", 2)
    with pytest.raises(ValueError, match="no route"):
        cuquant.load_model("owner/model")


@pytest.mark.parametrize("command", ["convert owner/model out", "report owner/model --scheme int8"])
def test_the_commands_take_a_revision(command):
    assert _cli.main([*command.split(), "--revision", "next"]) == 0
    assert [path.name for path in Path().glob("snapshot*")] == ["snapshot2"]


@pytest.mark.parametrize(
    ("source", "revision", "error", "message"),
    [
        ("owner/model", "nxet", ValueError, "has no such revision"),
        ("remote", "next", ValueError, "remote: is a local path, so it has no revision 'next'"),
        ("owner/model", 2, TypeError, "revision must be a string or None"),
    ],
)
def test_a_bad_revision(source, revision, error, message):
    with pytest.raises(error, match=message):
        cuquant.convert(source, "out", revision=revision)


def test_a_gated_model_keeps_its_own_message(hub, refusal):
    def refuse():
        raise hub_error(huggingface_hub.errors.GatedRepoError, 403, "403.\n\nYour request awaits a review.")

    hub.before_download = refuse
    assert refusal("owner/model").endswith("Hugging Face says: 403. Your request awaits a review.")


def test_the_hubs_logging_stays_as_it_was(caplog):
    caplog.set_level(logging.INFO, "huggingface_hub")
    cuquant.load_model("owner/model")
    assert logging.getLogger("huggingface_hub").level == logging.INFO
