import os
import re
import zlib
from contextlib import nullcontext

import jax
import pytest
from hypothesis import HealthCheck, settings

from .support import targets, xla
from .support.properties import THOROUGH

# The thorough profile draws more examples, and new ones each run.
_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=60, derandomize=True, **_COMMON)
settings.register_profile("thorough", max_examples=1000, derandomize=False, **_COMMON)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "cupy" in getattr(item, "fixturenames", ()):
            item.extra_keyword_matches.add("gpu")  # so that `-k gpu` selects all that needs one
    if not THOROUGH:
        items[:] = filter(_in_sample, items)


def _in_sample(item):
    """By a hash, since every third case could have the same value on one axis. A short grid may get none."""
    mark = item.get_closest_marker("sampled")
    places, words = set(mark.args if mark else ()), set(re.findall(r"\w+", item.name))
    number = zlib.crc32(item.name.encode())
    if "cpu89" in places and "cpu80" in words:  # but for FP8, Ampere's products only repeat Ada's
        return number % 9 == 0
    return not places & words or number % 3 == 0


def pytest_runtest_teardown(item, nextitem):
    """JAX keeps every program, and each holds memory maps, of which Linux allows a process only 65,530."""
    if nextitem and nextitem.path.parent != item.path.parent:
        jax.clear_caches()


def pytest_generate_tests(metafunc):
    if "kernels" in metafunc.fixturenames:
        with_jax = metafunc.definition.get_closest_marker("with_jax")
        more = metafunc.definition.get_closest_marker("tensor_cores")
        names = targets.KERNELS + targets.JAX * bool(with_jax) + targets.OTHER_TENSOR_CORES * bool(more)
        if metafunc.definition.get_closest_marker("with_ampere") and not more:
            names += ["cpu80"]
        metafunc.parametrize("kernels", names, indirect=True)


@pytest.fixture(scope="package", autouse=True)
def _quick_machine_code():
    with nullcontext() if THOROUGH else xla.quick_machine_code():
        yield


@pytest.fixture(autouse=True)
def _optimized_where_it_matters(request):
    """Optimized code may fuse a multiply and an add, so the traced reference's values are checked in it."""
    parameters = getattr(request.node, "callspec", None)
    stands_for_kernels = parameters and parameters.params.get("kernels") == "jax"
    optimized = stands_for_kernels or request.node.get_closest_marker("optimized")
    with xla.mode(xla.OPTIMIZED) if optimized else nullcontext():
        yield


@pytest.fixture
def kernels(request):
    """Each place where the kernels run. The ones whose names end in 75 or 80 have no FP8 instructions."""
    with targets.get(request.param).active() as target:
        yield target


@pytest.fixture(params=["numpy", "cpu90", "gpu"])
def anywhere(request):
    """The reference, and the kernels."""
    with targets.get(request.param).active() as target:
        yield target


@pytest.fixture(params=["numpy", "gpu", "jax", "jaxgpu"])
def library(request):
    """Each array library, for what is done with its own functions."""
    with targets.get(request.param).active() as target:
        yield target


@pytest.fixture(params=targets.JAX)
def in_jax(request):
    with targets.get(request.param).active() as target:
        yield target


@pytest.fixture
def cupy():
    return targets.need_gpu()
