"""The manual's signatures, links and speed figures. Its examples run as doctests."""

import inspect
import re
from operator import attrgetter
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import cuquant
from benchmarks import page as speed
from benchmarks import results

ROOT = Path(__file__).parents[2]
REFERENCE = ROOT / "docs/reference"
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "benchmarks/README.md", *MANUAL]
API = (REFERENCE / "api.md").read_text("utf-8")
CALLS = dict(re.findall(r"^\| `([\w.]+)\((.*?)\)` \|", API, re.M))


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, p.default) for p in found if p.name != "self"]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose(page)):
        yield page.parent / path if path else page, anchor


def test_the_reference_has_every_public_name():
    documented = set(re.findall(r"^\| `((?:jax\.)?\w+)", API, re.M))
    assert documented == {*cuquant.__all__, *(f"jax.{name}" for name in cuquant.jax.__all__)} - {"testing"}


@pytest.mark.parametrize("name", CALLS)
def test_a_documented_signature_is_the_real_one(name):
    documented = eval(f"lambda {CALLS[name]}: None", {"np": np, "ml_dtypes": ml_dtypes, **vars(cuquant)})
    assert parameters(documented) == parameters(attrgetter(name)(cuquant))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name} has no heading for #{anchor}"


def test_the_readme_leads_to_every_page():
    assert set(MANUAL) <= {target for target, _ in links(ROOT / "README.md")}


def test_the_speed_page_shows_the_recorded_figures():
    found = (REFERENCE / "speed.md").read_text("utf-8")
    assert found == speed.page(results.load()), "run python -m benchmarks.page"


def test_the_chart_shows_the_recorded_figures():
    names, ours, theirs, peers, cards = zip(*speed.bars(results.load()), strict=True)
    expected = [f"{share:.0f}%" for share in ours]
    expected += [f"{share:.0f}% {peer}" for share, peer in zip(theirs, peers, strict=True) if peer]
    texts = re.findall(r">([^<>]+)</text>", (REFERENCE / "speed.svg").read_text("utf-8"))
    assert [text for text in texts if re.match(r"\d+%", text)] == expected, "run python -m benchmarks.page"
    assert set(names) <= set(texts)
    assert all(card in "".join(texts) for card in cards)


def test_saving_replaces_whole_rows_and_keeps_the_rest(tmp_path, capsys):
    path, first, second = tmp_path / "results.json", {"peers": ["peer"]}, {"peers": []}
    rows = [{"name": name, "ours": "99.5%", "peer": "50.0%"} for name in "ab"]
    results.save(path, "table", rows, first)
    results.save(path, "other", [{"name": "4 x 8", "error": "1.2e-04", "width": 8, "blank": ""}], first)
    results.save(path, "table", [{"name": "a", "ours": "100.0%"}], second, whole=False)
    assert "peer" in capsys.readouterr().err
    assert results.load(path)["table"] == {
        "runs": {"1": first, "2": second},
        "rows": [
            {"name": "a", "ours, %": 100.0, "run": "2"},
            {"name": "b", "ours, %": 99.5, "peer, %": 50.0, "run": "1"},
        ],
    }
    results.save(path, "table", [{"name": "c", "us": "1.50"}], second)
    assert results.load(path) == {
        "table": {"runs": {"1": second}, "rows": [{"name": "c", "us": 1.5, "run": "1"}]},
        "other": {"runs": {"1": first}, "rows": [{"name": "4 x 8", "error": 1.2e-4, "width": 8, "run": "1"}]},
    }
