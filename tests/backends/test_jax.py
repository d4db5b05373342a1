"""JAX arrays under jit, vmap, scan and grad. test_properties.py holds their values to the reference."""

import re
import subprocess
import sys
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import cuquant
from cuquant import Quantized, Scheme, dequantize, fake_quantize, quantize
from cuquant._backends import nvrtc, probe
from cuquant._backends.xla import calls
from cuquant._formats.schemes import SCHEMES
from cuquant.testing import assert_all_close_or_tiny_diff, assert_close, assert_equal

from ..support import targets, xla
from ..support.checks import BF16, E4M3, TRANSFORMS, assert_same_bits, assert_same_quantized, normal

POW2 = Scheme(scale="pow2")


def assert_same_trees(ref, got):
    assert jax.tree.structure(ref) == jax.tree.structure(got)
    jax.tree.map(assert_same_bits, ref, got)


def stacked(function, *arrays):
    """What vmap must give, from NumPy."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *map(function, *arrays))


@pytest.fixture
def for_gpu():
    """The text of a function's program for an H100."""
    pytest.importorskip("cupy")

    def lowered(function, *arguments):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()

    # In a mode of its own, so that no other test gets a program for this GPU.
    with mock.patch.object(calls, "gpu", return_value=targets.HOPPER), xla.mode(object()):
        yield lowered


@pytest.mark.optimized
@pytest.mark.sampled("jax")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_quantized_passes_through_jit(in_jax, scheme):
    x = normal((3, 130, 260))
    ref, q = quantize(x, scheme, axis=1), jax.jit(partial(quantize, scheme=scheme, axis=1))(in_jax.put(x))
    assert isinstance(q.codes, jax.Array)
    assert_same_trees(ref, q)
    assert_same_bits(dequantize(ref), jax.jit(dequantize)(q))
    assert_same_bits(dequantize(ref), fake_quantize(in_jax.put(x), scheme, axis=1))


@pytest.mark.parametrize("layout", ["column", "packed"])
def test_layouts_masks_and_the_gate(in_jax, layout):
    x, counts = normal((3, 7, 1280)), np.array([7, 0, 2], np.int32)
    assert_same_trees(*(quantize(a, POW2, layout=layout) for a in (x, in_jax.put(x))))
    ref = quantize(x, POW2, layout=layout, masked_m=counts)
    got = quantize(in_jax.put(x), POW2, layout=layout, masked_m=in_jax.put(counts))
    assert_same_bits(dequantize(ref), dequantize(got))
    gated = (quantize(a, layout="column", activation="silu_and_mul").codes for a in (x, in_jax.put(x)))
    assert_all_close_or_tiny_diff(*gated)


@pytest.mark.parametrize("shape", [(0, 64), (3, 0), (0,)], ids=str)
def test_empty_arrays(in_jax, shape):
    x = np.zeros(shape, BF16)
    for scheme in SCHEMES:
        assert_same_trees(quantize(x, scheme), q := quantize(in_jax.put(x), scheme))
        assert dequantize(q).shape == shape
    assert cuquant.hadamard_transform(in_jax.put(x)).shape == shape


@pytest.mark.sampled("jaxcpu90")
@pytest.mark.parametrize("scheme", ["fp8_block", "fp8_tensor", "mxfp4", "nvfp4"])
@pytest.mark.parametrize(("shape", "axis"), [((3, 160), 0), ((20, 3, 160), 1), ((2, 20, 40, 3), 3)], ids=str)
def test_vmap_equals_a_loop(in_jax, scheme, shape, axis):
    x, cast = normal(shape), partial(quantize, scheme=scheme)
    q = jax.vmap(cast, axis)(in_jax.put(x))
    assert_same_trees(stacked(cast, np.moveaxis(x, axis, 0)), q)
    assert q.shape == np.moveaxis(x, axis, 0).shape
    assert_same_bits(stacked(lambda a: dequantize(cast(a)), np.moveaxis(x, axis, 0)), jax.vmap(dequantize)(q))


@pytest.mark.parametrize("scheme", ["fp8_tensor", "nvfp4"])
def test_vmap_of_other_operands_and_of_itself(in_jax, scheme):
    x, scales = normal((2, 3, 5, 64)), np.array([0.01, 0.5], np.float32)
    counts = np.array([[5, 0, 2], [1, 1, 4]], np.int32)

    def given(x, scale):
        return quantize(x, scheme, tensor_scale=scale)

    def masked(x, counts):
        return dequantize(quantize(x, scheme, masked_m=counts))

    put = in_jax.put
    assert_same_trees(stacked(given, x, scales), jax.vmap(given)(put(x), put(scales)))
    assert_same_trees(stacked(given, [x, x], scales), jax.vmap(given, (None, 0))(put(x), put(scales)))
    assert_same_trees(stacked(given, x, [0.5] * 2), jax.vmap(lambda a: given(a, 0.5))(put(x)))
    twice = jax.vmap(jax.vmap(given, (0, None)))(put(x), put(scales))
    assert_same_trees(stacked(lambda a, s: stacked(given, a, [s] * 3), x, scales), twice)
    assert_same_bits(stacked(masked, x, counts), jax.vmap(masked)(put(x), put(counts)))


def test_scan_takes_layers_from_a_stack(in_jax):
    weights = normal((3, 256, 16))
    q = quantize(in_jax.put(weights), axis=1)
    _, layers = jax.lax.scan(lambda _, layer: (None, dequantize(layer).reshape(layer.shape)), None, q)
    assert_same_bits(dequantize(quantize(weights, axis=1)), layers)


@pytest.mark.sampled("jax")
@pytest.mark.parametrize("order", TRANSFORMS)
@pytest.mark.parametrize("width", [37, 224])
def test_the_derivative_of_a_transform_is_its_true_transpose(in_jax, order, width):
    transform, x = partial(TRANSFORMS[order], scale=0.25), in_jax.put(normal((width,), np.float32))
    matrix = transform(np.eye(width, dtype=np.float32)).T
    assert_equal(matrix, jax.jacfwd(transform)(x))
    assert_equal(matrix, jax.jacrev(transform)(x))


@pytest.mark.parametrize("block", [8, 56, 72])
def test_the_derivatives_of_a_rotation(in_jax, block):
    rotation, x = cuquant.Rotation(block, 1), in_jax.put(normal((2 * block,), np.float32))
    matrix = cuquant.rotate(np.eye(2 * block, dtype=np.float32), rotation).T
    for jacobian in jax.jacfwd, jax.jacrev:
        assert_close(matrix, jacobian(lambda x: cuquant.rotate(x, rotation))(x), 1e-6, verbose=False)
    assert_close(
        matrix, jax.jacrev(partial(fake_quantize, rotation=rotation, unrotate=False))(x), 1e-6, verbose=False
    )
    assert_equal(np.eye(2 * block), jax.jacrev(partial(fake_quantize, rotation=rotation))(x))


def test_derivatives_of_higher_order(in_jax):
    function = jax.checkpoint(
        lambda x: cuquant.rotate(jnp.sin(TRANSFORMS[28](x, 0.1)), cuquant.Rotation(20, 1))
    )
    check_grads(
        jax.jit(function),
        (in_jax.put(normal((2, 100), np.float32)),),
        order=2,
        eps=1e-2,
        rtol=2e-2,
        atol=2e-2,
    )


def test_the_gradient_goes_straight_through(in_jax):
    x, scale = in_jax.put(normal((4, 256), np.float32)), in_jax.put(np.array(1e-3, np.float32))

    def loss(x, scale):
        return (fake_quantize(x, "fp8_tensor", tensor_scale=scale) ** 3).sum()

    y = fake_quantize(x, "fp8_tensor", tensor_scale=scale)
    slopes = jax.jit(jax.grad(jax.checkpoint(loss), (0, 1)))(x, scale)
    assert_close(3 * y**2, slopes[0], 1e-6, verbose=False)
    assert slopes[1] == 0
    assert_close(6 * y, jax.grad(lambda x: jax.grad(loss)(x, scale).sum())(x), 1e-6, verbose=False)
    assert_equal(x, jax.jvp(jax.vmap(fake_quantize), (x,), (x,))[1])


def test_the_settings_for_debugging_and_strictness_work():
    x = jnp.asarray(normal((2, 3, 64)))

    def function(x):
        return dequantize(quantize(x, "nvfp4", rotation=cuquant.Rotation(32, 1), masked_m=jnp.array([3, 1])))

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.disable_jit():
        got = function(x)
    assert_same_bits(function(x), got)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        fake_quantize(x.at[0, 0, 0].set(jnp.inf))


def test_a_float64_input_gets_a_float64_gradient():
    with jax.enable_x64():
        assert jax.grad(lambda x: cuquant.rotate(x).sum())(jnp.ones(8, np.float64)).dtype == np.float64


def test_bad_calls_are_refused():
    x, counts = jnp.ones((2, 3, 64)), np.ones(2, np.int32)
    for call, error, message in [
        (lambda: jax.grad(lambda x: dequantize(quantize(x)).sum())(x), TypeError, "fake_quantize"),
        (lambda: quantize(x, out=quantize(x)), TypeError, "out must be None for JAX"),
        (lambda: quantize(x, masked_m=counts), ValueError, "masked_m must be where x is, in JAX.*NumPy"),
        (lambda: jax.jit(quantize)(x.astype(int)), TypeError, "x must be float16"),
        (lambda: Quantized(x.astype(E4M3), x, "fp8"), ValueError, "scales must have shape"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("imports", ["jax, cuquant", "cuquant"])
def test_it_is_a_pytree_in_either_order_of_imports(imports):
    code = f"""import importlib.util, sys, numpy, {imports}
q = cuquant.quantize(numpy.ones(4, "f4"))
assert ("jax" in sys.modules) == ("jax" in "{imports}") and importlib.util.find_spec("jax")
import jax
assert [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(q)] == [".codes", ".scales"]"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize(
    "function", [quantize, partial(quantize, scheme="fp8_block", axis=0), cuquant.hadamard_transform]
)
def test_vmap_is_one_launch(for_gpu, function, axis):
    text = for_gpu(jax.vmap(function, axis), jnp.ones((128, 128, 128), BF16))
    assert text.count("@__gpu$xla.gpu.ptx") + text.count('@"__gpu$xla.gpu.ptx"') == 1
    assert "stablehlo.while" not in text
    assert "callback" not in text


def test_a_call_has_only_the_buffers_that_it_uses(for_gpu):
    text = for_gpu(quantize, jnp.ones((3, 512), BF16))
    assert "output_indices = [1, 2]" in text
    assert set(re.findall(r"quantize_param_(\d)", text)) == {"0", "1", "2"}


def test_a_new_shape_does_not_run_nvrtc_again(for_gpu):
    for_gpu(quantize, jnp.ones((3, 512), BF16))
    with mock.patch.object(nvrtc, "compile_source", side_effect=AssertionError):
        assert "xla.gpu.ptx" in for_gpu(quantize, jnp.ones((700, 512), BF16))


def test_no_kernel_lets_the_next_start_early(for_gpu):
    text = for_gpu(quantize, jnp.ones((3, 512), BF16))
    assert "griddepcontrol.wait" in text
    assert "launch_dependents" not in text


@pytest.mark.parametrize(
    ("driver", "version"),
    [(12010, "8.1"), (12050, "8.5"), (12060, "8.5"), (12080, "8.7"), (13000, "9.0"), (14000, "9.2")],
)
def test_the_ptx_is_no_newer_than_the_driver(driver, version):
    assert nvrtc.for_driver("//\n.version 9.2\n.target", driver) == f"//\n.version {version}\n.target"


def test_a_gpu_that_nvrtc_does_not_know_gets_older_ptx(for_gpu):
    with mock.patch.object(calls, "gpu", return_value=targets.HOPPER._replace(arch=94)):
        assert ".target sm_90" in for_gpu(quantize, jnp.ones((5, 512), BF16))


def test_export_needs_the_safety_check_disabled(for_gpu):
    x = jnp.ones((3, 512), BF16)
    with pytest.raises(ValueError, match=r"xla\.gpu\.ptx"):
        jax.export.export(jax.jit(fake_quantize), platforms=["cuda"])(x)
    checks = [jax.export.DisabledSafetyCheck.custom_call("__gpu$xla.gpu.ptx")]
    exported = jax.export.export(jax.jit(fake_quantize), platforms=["cuda"], disabled_checks=checks)(x)
    assert "xla.gpu.ptx" in exported.mlir_module()


def test_the_persistent_cache_hits_in_a_new_process(tmp_path):
    code = f"""import jax, cuquant, numpy
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
x = numpy.ones((8, 128), "f4")
jax.jit(cuquant.quantize)(jax.device_put(x, jax.devices("cpu")[0]))
jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "a"), jax.P("a"))
jax.jit(cuquant.quantize)(jax.device_put(x, rows))"""
    entries = []
    for _ in range(2):
        subprocess.run([sys.executable, "-c", code], check=True)
        entries.append(sorted(tmp_path.glob("jit_quantize*-cache")))
    assert len(entries[0]) == 2
    assert entries[0] == entries[1]


def test_a_jax_whose_private_modules_have_moved_is_named():
    code = """import jax, cuquant
del jax._src.dispatch.prim_requires_devices_during_lowering
x = jax.device_put(jax._src.core.np.ones(4, "f4"))
try: cuquant.quantize(x)
except ImportError as error: print(error)
try: import cuquant.jax
except ImportError as error: print(error)"""
    message = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert message.count(f"does not work with JAX {jax.__version__}") == 2


def test_a_gpu_without_cupy_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(calls, "gpu", calls.gpu.__wrapped__)
    assert probe.why_no_gpu()
    with pytest.raises(RuntimeError, match=r"JAX on a GPU needs.*pip install 'cuquant\[cuda12\]'"):
        jax.jit(quantize).trace(jnp.ones(77)).lower(lowering_platforms=("cuda",))


@pytest.mark.parametrize("function", [quantize, partial(fake_quantize, axis=0), cuquant.hadamard_transform])
def test_the_gpu_program_is_kernels_alone(function):
    x = targets.get("jaxgpu").put(normal((256, 512)))
    text = jax.jit(function).lower(x).compile().as_text()
    assert "xla.gpu.ptx" in text
    assert not any(f" {name}(" in text for name in ("fusion", "copy", "transpose"))


def test_the_interpreter_traces_the_reference(for_gpu, monkeypatch):
    monkeypatch.setenv("CUQUANT_INTERPRET", "1")
    assert "xla.gpu.ptx" not in for_gpu(lambda x: quantize(x), jnp.ones(64))
    assert_same_quantized(quantize(np.ones(64, BF16)), quantize(jnp.ones(64, BF16)))


@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize(
    ("scheme", "layout"),
    [("nvfp4", "row"), ("nvfp4", "swizzled"), ("mxfp8", "packed"), (Scheme(block=(1, 16)), "column")],
    ids=str,
)
def test_constants_that_xla_folds_give_the_same(scheme, layout, axis):
    def work(x, rows):
        qs = [quantize(a, scheme, axis=axis, layout=layout) for a in (x, abs(x).T[..., None].max(-1).T)]
        if axis:
            qs.append(cuquant.write_rows(quantize(0 * x + 9, scheme, layout=layout), rows, x[:2]))
        return qs, [*map(dequantize, qs)]

    arrays = normal((32, 64), np.float32), np.int32([5, 1])
    assert_same_trees(work(*arrays), jax.jit(partial(work, *map(jnp.asarray, arrays)))())
