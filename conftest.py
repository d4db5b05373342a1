"""Names that the docstring examples use."""

import gc
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import cuquant

# These have no examples, and import only where there is a GPU.
collect_ignore = [
    f"cuquant/_backends/{name}.py" for name in ("cuda", "driver", "float8", "graphs", "hardware")
] + ["cuquant/_models/runners/cuda.py"]
if not shutil.which(os.environ.get("CXX", "g++")):
    collect_ignore += "cuquant/testing/_raw.py", "docs/testing-kernels.md"
os.environ.setdefault("CUQUANT_CACHE_DIR", str(Path(__file__).parent / ".emulator_cache"))

# Sharding is tested on simulated devices, and JAX must leave the GPU's memory to other processes too.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Recording the Python stack of every traced operation takes time, and serves only profilers.
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
# For xdist's workers, which share the cores: BLAS's idle threads spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# JAX and the collected tests are a great many objects, which the collector would walk again and again.
gc.set_threshold(20_000)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    doctest_namespace.update(np=np, cuquant=cuquant)
