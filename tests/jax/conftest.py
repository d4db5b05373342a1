import jax
import pytest


@pytest.fixture
def on_cpu():
    """For tests that hold products to float32's precision, which a GPU's kernels do not keep."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield
