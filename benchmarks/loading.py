"""The time to load a checkpoint."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import cuquant

from . import checkpoints
from .models import best_time


def rows():
    """From the page cache, beside reading each file into a new array."""
    import cupy
    import jax
    import jax.numpy as jnp

    def load(folder, namespace):
        jax.block_until_ready(dict(cuquant.load_model(folder, namespace)))
        cupy.cuda.Device().synchronize()

    with tempfile.TemporaryDirectory() as scratch:
        checkpoints.generate(plain := Path(scratch, "bfloat16"), shards=2, layers=4)
        for scheme in "bfloat16", "fp8_block", "uint4", "nvfp4":
            if (folder := Path(scratch, scheme)) != plain:
                cuquant.convert(plain, folder, scheme)
            files = list(folder.glob("*.safetensors"))
            reading = best_time(lambda files=files: [np.fromfile(file, np.uint8) for file in files])
            row = {
                "scheme": scheme,
                "reading, GB/s": f"{sum(f.stat().st_size for f in files) / reading / 1e9:.1f}",
            }
            for name, namespace in ("CuPy", cupy), ("JAX", jnp):
                row[f"{name}, time over that"] = (
                    f"{best_time(partial(load, folder, namespace)) / reading:.2f}"
                )
            yield row
