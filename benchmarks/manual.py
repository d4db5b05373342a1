"""The manual's own code, so that what is tested and timed is what people copy. It needs no GPU."""

import re
from pathlib import Path

import numpy as np

import cuquant

_PAGE = Path(__file__).parent.parent / "docs" / "reference" / "products.md"


def expert_layer(**replaced):
    """With some of the functions that it calls replaced."""
    (code,) = re.findall(r"^```python\n(def run_experts.*?)^```", _PAGE.read_text("utf-8"), re.M | re.S)
    names = {"cuquant": cuquant, "np": np}
    exec(code, names)
    names.update(replaced)
    return names["expert_layer"]
