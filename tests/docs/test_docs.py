"""The manual's signatures and links. Its examples run as doctests."""

import inspect
import re
from operator import attrgetter
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import cuquant
from benchmarks import chart

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CALLS = dict(re.findall(r"^\| `([\w.]+)\((.*?)\)` \|", (ROOT / "docs/api.md").read_text("utf-8"), re.M))


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, p.default) for p in found if p.name != "self"]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_reference_has_every_public_name():
    assert {name.partition(".")[0] for name in CALLS} == set(cuquant.__all__) - {"testing"}


@pytest.mark.parametrize("name", CALLS)
def test_a_documented_signature_is_the_real_one(name):
    documented = eval(f"lambda {CALLS[name]}: None", {"np": np, "ml_dtypes": ml_dtypes, **vars(cuquant)})
    assert parameters(documented) == parameters(attrgetter(name)(cuquant))


@pytest.mark.parametrize("page", PAGES, ids=attrgetter("name"))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name} has no heading for #{anchor}"


def test_the_chart_shows_the_recorded_figures():
    names, ours, theirs, peers = zip(*chart.bars(), strict=True)
    expected = [f"{share:.0f}%" for share in ours]
    expected += [f"{share:.0f}% {peer}" for share, peer in zip(theirs, peers, strict=True)]
    texts = re.findall(r">([^<>]+)</text>", (ROOT / "docs/speed.svg").read_text("utf-8"))
    assert [text for text in texts if re.match(r"\d+%", text)] == expected
    assert set(names) <= set(texts)
