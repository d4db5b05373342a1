"""Names that the docstring examples use."""

import numpy as np
import pytest

import cuquant
import cuquant.testing


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    doctest_namespace.update(np=np, cuquant=cuquant)
