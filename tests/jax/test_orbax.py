"""orbax stores a tree's arrays and paths, and takes all else from the template that it restores into."""

import re
import shutil
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
import pytest

import cuquant
from cuquant import Rotation, Scheme

from .common import array, einsum
from .test_training import error

W = array(128, 128)
# Each pair has arrays of the same shapes, which orbax would cast and hand over.
PAIRS = {
    "element": ({"scheme": "fp8"}, {"scheme": "int8"}),
    "4-bit element": ({"scheme": Scheme("int4", (1, 32))}, {"scheme": Scheme("e2m1", (1, 32))}),
    "block": ({"scheme": Scheme(block=(1, 128))}, {"scheme": "fp8_row"}),
    "rotation": ({"rotation": Rotation(128)}, {}),
    "no rotation": ({}, {"rotation": Rotation(128)}),
    "seed": ({"rotation": Rotation(128, seed=1)}, {"rotation": Rotation(128, seed=2)}),
    "axis": ({"axis": 0}, {}),
}


def saved(folder, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "step", tree)
    return lambda *template: ocp.StandardCheckpointer().restore(folder / "step", *template)


def outline(tree):
    return jax.tree.map(ocp.utils.to_shape_dtype_struct, tree)


@pytest.mark.parametrize("name", PAIRS)
def test_only_a_template_of_the_same_format_is_taken(name, tmp_path):
    ours, other = ({"w": cuquant.quantize(W, **options)} for options in PAIRS[name])
    restore = saved(tmp_path, ours)
    assert (cuquant.dequantize(restore(outline(ours))["w"]) == cuquant.dequantize(ours["w"])).all()
    for template in other, outline(other):
        with pytest.raises(ValueError, match="do not match"):
            restore(template)


def test_a_template_that_is_folded_another_way_is_refused(tmp_path):
    w, x = array(8, 8, 8), array(2, 8)
    ours, other = (cuquant.jax.quantize_params(einsum(s), w, x) for s in ("ihd,bi->bhd", "hid,bi->bhd"))
    restore = saved(tmp_path, {"w": ours})
    assert (cuquant.dequantize(restore({"w": ours})["w"]) == cuquant.dequantize(ours)).all()
    with pytest.raises(ValueError, match="do not match"):
        restore({"w": other})


def test_the_keys_that_checkpoints_hold_never_change():
    def last_key(node):
        return jax.tree.leaves_with_path(node, is_leaf=lambda x: x is None)[-1][0][0].name

    rotated = cuquant.quantize(W[:48], "nvfp4", axis=0, rotation=Rotation(16, seed=7), layout="swizzled")
    assert last_key(rotated) == "e2m1-1x16-nvfp4-swizzled-axis_-2-rotation_16_seed_7"
    assert last_key(cuquant.quantize(W, "fp8_tensor")) == "e4m3-tensor-float32-row-axis_-1"
    assert (
        last_key(cuquant.quantize(W[:, :3], Scheme("int4", (1, None))))
        == "int4-1xall-float32-row-axis_-1-odd"
    )
    folded = cuquant.jax.quantize_params(einsum("ihd,bi->bhd"), array(8, 2, 3), array(2, 8))
    assert last_key(folded) == "stored_6x8-split_2x3x8-order_2x0x1-shape_8x2x3"


def test_the_changelogs_step_restores_what_version_0_2_stored(tmp_path):
    """Never write the stored checkpoint again."""
    shutil.unpack_archive(Path(__file__).with_name("stored") / "orbax-0.2.zip", tmp_path)

    def tree_of(x):
        rotated = cuquant.quantize(x, "int8", rotation=Rotation(64, seed=3))
        return {"rotated": rotated, "nvfp4": cuquant.quantize(x, "nvfp4"), "bias": jnp.zeros(4)}

    x = jnp.linspace(-1, 1, 256).reshape(4, 64)
    template = tree_of(0 * x)
    with pytest.raises(ValueError, match="do not match"):
        ocp.StandardCheckpointer().restore(tmp_path, template)

    changelog = (Path(cuquant.__file__).parents[1] / "CHANGELOG.md").read_text("utf-8")
    (step,) = re.findall(r"```python\n([^`]*partial_restore[^`]*)```", changelog)
    names = {"ocp": ocp, "path": tmp_path, "template": template}
    exec(textwrap.dedent(step), names)
    assert (names["tree"]["bias"] == jnp.arange(4)).all()
    for name, bound in ("rotated", 0.02), ("nvfp4", 0.1):
        assert error(cuquant.dequantize(names["tree"][name]), x) < bound
