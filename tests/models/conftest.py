from importlib import import_module

import pytest

from ..support import targets
from .makers import tensors_of, write_model

_MODULES = {"numpy": "numpy", "gpu": "cupy", "jax": "jax.numpy", "jaxgpu": "jax.numpy"}
_MODULES |= dict.fromkeys(["gpu89", "gpu80", "gpu75"], "cupy")


@pytest.fixture(params=_MODULES)
def xp(request):
    """The namespace of each runner."""
    with targets.get(request.param).active():
        yield import_module(_MODULES[request.param])


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path / "a <model>", tensors_of("qwen3"))
