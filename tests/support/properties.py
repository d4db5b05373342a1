"""Runs a property on a target."""

import os
import zlib

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

# Nearly every example compiles a kernel, so there are few, and each target draws others.
_EXAMPLES = {"cpu90": 14, "cpu75": 5, "gpu": 40, "gpu75": 12, "jax": 4, "jaxcpu90": 3, "jaxgpu": 12}
_EXAMPLES |= {"cpu89": 5, "cpu80": 2, "gpu89": 12, "gpu80": 12}
THOROUGH = os.environ.get("HYPOTHESIS_PROFILE") == "thorough"


def for_all(*strategies, with_jax=False):
    """As `given`, for a test whose first argument is the `kernels` fixture."""

    def decorate(test):
        def run(kernels):
            @settings(max_examples=_EXAMPLES[kernels.name] * (20 if THOROUGH else 1))
            @given(st.tuples(*strategies))
            def check(arguments):
                test(kernels, *arguments)

            (check if THOROUGH else seed(zlib.crc32(f"{test.__name__} {kernels.name}".encode()))(check))()

        run = pytest.mark.with_ampere(run)
        return pytest.mark.with_jax(run) if with_jax else run

    return decorate
