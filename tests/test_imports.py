"""Imports go down only: from a layer to those below it, and never in a circle."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import cuquant

PACKAGE = Path(cuquant.__file__).parent
# From the top. The modules of one line do not import one another.
LAYERS = [
    "__main__",
    "_cli",
    "__init__",
    "_convert _compare",
    "_models",
    "_checkpoints",
    "_measure _storage _compat jax testing",
    "_calibration",
    "_api",
    "_backends",
    "_ops",
    "_launch _reference",
    "_formats",
    "_spec _checks _integers _progress _display _names",
]
OPERATIONS = ["__init__", "attention", "layers", "matmul", "cast", "hadamard", "common", "base"]


def imported_by(path):
    """The package's files that a file imports anywhere, as tuples of names."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                named = source / alias.name
                candidates = named.with_suffix(".py"), named / "__init__.py", source / "__init__.py"
                found = next((each for each in candidates if each.is_file()), source.with_suffix(".py"))
                yield name_of(found)


def name_of(path):
    return path.relative_to(PACKAGE).with_suffix("").parts


IMPORTS = {name_of(path): set(imported_by(path)) for path in PACKAGE.rglob("*.py")}


def upward(layers, prefix=()):
    depth = {name: level for level, names in enumerate(layers) for name in names.split()}

    def part(name):
        return name[len(prefix)] if name[: len(prefix)] == prefix else None

    edges = [(part(a), part(b), a, b) for a, imported in IMPORTS.items() for b in imported]
    return [
        (a, b) for one, other, a, b in edges if one and other and one != other and depth[other] <= depth[one]
    ]


def test_no_imports_run_in_a_circle():
    TopologicalSorter(IMPORTS).prepare()
    assert len(IMPORTS) > 100


def test_each_layer_imports_only_those_below():
    assert upward(LAYERS) == []
    assert upward(OPERATIONS, ("_ops",)) == []


def test_back_ends_know_operations_only_by_their_base():
    of_back_ends = set().union(*(found for name, found in IMPORTS.items() if name[0] == "_backends"))
    assert {name[1] for name in of_back_ends if name[0] == "_ops"} <= {"__init__", "base"}
    assert not {name[0] for name in of_back_ends} & {"_formats", "_reference"}


def test_importing_the_package_loads_nothing_optional():
    code = "import sys, cuquant; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"cuquant.testing", "cuquant.jax", "cupy", "jax", "pytest", "safetensors", "torch"}
