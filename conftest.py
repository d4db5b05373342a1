"""Names that the docstring examples use."""

import numpy as np
import pytest

import cuquant

# These have no examples, and import only where there is a GPU.
collect_ignore = [f"cuquant/_backends/{name}.py" for name in ("cuda", "driver", "float8")]


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    doctest_namespace.update(np=np, cuquant=cuquant)
