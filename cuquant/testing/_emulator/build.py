"""Builds shared libraries with the host's C++ compiler, and keeps them between runs."""

import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
FLAGS = ["-std=c++20", "-fPIC", "-pipe", "-fvisibility=hidden", "-fno-exceptions", "-fno-omit-frame-pointer"]
FLAGS += "-ffp-contract=off", "-fno-strict-aliasing", f"-I{HERE / 'include'}"


def compiler() -> str:
    name = os.environ.get("CXX", "g++")
    if not (path := shutil.which(name)):
        raise RuntimeError(
            f"running a kernel on the CPU needs a C++ compiler, and {name} is not on PATH: "
            "install g++, or name it in CXX"
        )
    return path


def tool(*command: str | Path, folder: Path | None = None, source: str | None = None) -> str:
    """Its output. In the C locale, since messages are read."""
    return subprocess.run(
        command,
        input=source,
        cwd=folder,
        env=os.environ | {"LC_ALL": "C"},
        capture_output=True,
        check=True,
        encoding="utf-8",
        errors="replace",
    ).stdout


@cache
def _own_sources() -> str:
    """What the runtime and cuquant's own kernels include. A user's kernel has its headers in its key."""
    shared = (HERE / "include/emulator" / f"{name}.hpp" for name in ("runtime", "core", "export"))
    files = *shared, *sorted((HERE / "runtime").iterdir())
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def cached(key: object, make: Callable[[Path], object], suffix: str = ".so") -> Path:
    """The file that `make` leaves in an empty folder, such as "new.so", unless one with this key is kept."""
    folder = Path(os.environ.get("CUQUANT_CACHE_DIR") or Path.home() / ".cache/cuquant").absolute()
    digest = hashlib.sha256(repr((key, _own_sources(), compiler())).encode()).hexdigest()
    path = folder / (digest[:32] + suffix)
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            make(Path(scratch))
            Path(scratch, "new" + suffix).replace(path)
    return path


def make_library(folder: Path, source: str, *flags: str | Path) -> None:
    """Leaves "new.so" in the folder. `flags` may name libraries to link with."""
    command = compiler(), *FLAGS, "-shared", "-x", "c++", "-", "-x", "none", *flags, "-o", "new.so"
    try:
        tool(*command, folder=folder, source=source)
    except subprocess.CalledProcessError as error:
        raise RuntimeError(f"the build for the CPU failed:\n{error.stderr[:4000]}") from None


def library(source: str, *flags: str | Path) -> Path:
    return cached((source, flags), lambda folder: make_library(folder, source, *flags))


def runtime(extension: str = "") -> Path:
    """An extension is C++ that follows the runtime's own."""
    return library(f'#include "runtime.cpp"\n{extension}', "-O2", f"-I{HERE / 'runtime'}")
