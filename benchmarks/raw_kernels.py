"""How many of the raw kernels in CuPy's own `cupyx` build for the CPU. This needs CuPy, and no GPU."""

import gc
import importlib
import pkgutil
import sys
import warnings
from unittest.mock import MagicMock

import cupy
import cupy_backends.cuda.libs

from cuquant import testing


def sources():
    """The code, options and name expressions of each kernel or module that importing cupyx makes."""
    for name in "cublas", "cusolver", "cusparse":  # which cupyx imports, and which need not be installed
        library = sys.modules[f"cupy_backends.cuda.libs.{name}"] = MagicMock()
        setattr(cupy_backends.cuda.libs, name, library)
    with warnings.catch_warnings(action="ignore"):
        for package in map(importlib.import_module, ["cupyx.scipy", "cupyx.signal"]):
            for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
                importlib.import_module(found.name)
    held = (value for owner in gc.get_objects() if isinstance(owner, dict) for value in list(owner.values()))
    raw = (value for value in held if type(value) in (cupy.RawKernel, cupy.RawModule))
    return sorted({(r.code, r.options, tuple(getattr(r, "name_expressions", None) or ())) for r in raw})


def failure(code, options, expressions):
    try:
        testing.RawModule(code=code, options=options, name_expressions=expressions).compile()
    except (NotImplementedError, ValueError) as error:
        lines = str(error).splitlines()
        return next((line for line in lines if "error" in line), lines[0])


if __name__ == "__main__":
    found, built = sources(), 0
    for source in found:
        if reason := failure(*source):
            print(reason[:200], flush=True)
        built += not reason
    print(f"{built} of {len(found)} sources build")
