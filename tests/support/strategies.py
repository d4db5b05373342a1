"""Hypothesis strategies for cuquant's schemes, and the kit's with the odd addresses that cuquant allows."""

from contextlib import suppress
from functools import partial

from hypothesis import strategies as st

from cuquant import Scheme
from cuquant._formats.elements import ELEMENTS
from cuquant._formats.layouts import LAYOUTS
from cuquant._formats.schemes import SCHEMES
from cuquant.testing import strategies as kit
from cuquant.testing.strategies import FINITE, FLOATS, VIEWS, awkward_values, laid_out, shapes

__all__ = ["FINITE", "FLOATS", "VIEWS", "awkward_values", "laid_out", "shapes"]

SIDES = [1, 16, 32, 64, 128, 256, None]

# These take a given scale.
SYMMETRIC = [name for name, element in ELEMENTS.items() if not element.has_zero_point]

blocks = st.tuples(st.sampled_from([1, 1, *SIDES]), st.sampled_from(SIDES)) | st.sampled_from(
    [(1, 128), None]
)
float_rules = st.sampled_from(["float32", "bfloat16", "float16"])
schemes = (
    st.builds(Scheme, st.sampled_from(list(ELEMENTS)), blocks, float_rules)
    | st.builds(
        Scheme,
        st.sampled_from(["e4m3", "e5m2", "int8", "e2m1"]),
        blocks,
        st.sampled_from(["float32", "pow2"]),
    )
    | st.builds(Scheme, st.sampled_from(["int4", "uint4"]), blocks, float_rules)
    | st.builds(Scheme, st.sampled_from(["e4m3", "e5m2", "e2m1"]), blocks, st.sampled_from(["mx", "mx_up"]))
    | st.builds(Scheme, st.just("e2m1"), st.sampled_from([(1, 16), (16, 1), (16, 16)]), st.just("nvfp4"))
    | st.sampled_from(list(SCHEMES.values()))
)


def layouts_of(scheme):
    found = []
    for name, layout in LAYOUTS.items():
        with suppress(ValueError):
            layout.check(scheme)
            found.append(name)
    return found


dtypes = kit.dtypes()
views = kit.views(odd_bytes=True)
arrays = partial(kit.arrays, views=views)
