"""The places where tests run cuquant: NumPy, the CPU build of the kernels, a GPU, and JAX on each."""

import os
from contextlib import contextmanager
from functools import cache
from unittest import mock

import jax
import numpy as np
import pytest
from jax.interpreters import mlir

import cuquant
from cuquant import _backends
from cuquant._backends.probe import why_no_gpu
from cuquant._backends.xla import calls, primitive, sharding
from cuquant._launch import Gpu
from cuquant._spec import Spec
from cuquant.testing._emulator import build

from . import emulator, xla

# Few multiprocessors, so that small arrays reach the loops that large ones do.
HOPPER = Gpu(arch=90, multiprocessors=3, shared_bytes=227 * 1024)
ADA = Gpu(arch=89, multiprocessors=4, shared_bytes=99 * 1024)
AMPERE = Gpu(arch=80, multiprocessors=4, shared_bytes=163 * 1024)
WITH_LIBRARY = HOPPER._replace(prefers_library=True)  # as compute capability 10.x does
TURING = Gpu(arch=75, multiprocessors=40, shared_bytes=64 * 1024)


class Target:
    """Makes arrays that a back end computes on."""

    flushes = False  # subnormals

    def __init__(self, backend, array_type):
        self.backend, self.array_type = backend, array_type

    def put(self, array):
        """A copy of a NumPy array with the same strides and alignment."""
        spec = _backends.HOST.spec(array)
        host = emulator.allocate(spec)
        host[...] = array
        return self.adopt(host, spec)

    def computable(self, x):
        """`x`, without the magnitudes whose sums and products XLA would flush on a CPU."""
        with np.errstate(invalid="ignore"):
            return np.where(abs(x.astype(np.float64)) < 2**-100, np.zeros_like(x), x) if self.flushes else x

    def empty(self, shape, dtype):
        return self.put(np.asarray(emulator.allocate(Spec.dense(shape, np.dtype(dtype)))))

    def window(self, array, shape):
        """The memory from an array's start on, as a host array of this shape."""
        return np.asarray(
            np.lib.stride_tricks.as_strided(array, shape, Spec.dense(shape, array.dtype).strides)
        )

    def adopt(self, host, spec):
        return host.view(self.array_type)

    @contextmanager
    def active(self):
        usual = _backends.backend_of

        def backend_of(array, name):
            return self.backend if isinstance(array, self.array_type) else usual(array, name)

        with mock.patch.object(_backends, "backend_of", backend_of):
            yield self


class GpuTarget(Target):
    @contextmanager
    def active(self):
        with mock.patch.dict(_backends._CUDA, {0: self.backend}):
            yield self

    def window(self, array, shape):
        return self.array_type(shape, array.dtype, array.data).get()

    def adopt(self, host, spec):
        import cupy

        from cuquant._backends import float8

        low, high = spec.extent
        memory = cupy.cuda.alloc(high - low + 16)
        start = memory + (spec.misalignment + low) % 16
        if high:
            start.copy_from_host(host.ctypes.data + low, high - low)
        stored = np.uint8 if float8.is_float8(spec.dtype) else spec.dtype
        return float8.typed(cupy.ndarray(spec.shape, stored, start + -low, spec.strides), spec.dtype)


class JaxTarget(Target):
    """JAX on one device: the traced reference on a CPU, and custom calls on a GPU."""

    def __init__(self, device):
        self.device, self.flushes = device, device.platform == "cpu"

    def put(self, array):
        with np.errstate(all="ignore"):
            array = array.astype(np.float32 if array.dtype == np.float64 else array.dtype.newbyteorder("="))
        return jax.device_put(array, self.device)

    @contextmanager
    def active(self):
        with jax.default_device(self.device):
            yield self


class DisguisedJaxTarget(JaxTarget):
    """JAX on a GPU whose plans are made for another."""

    def __init__(self, device, gpu):
        super().__init__(device)
        self.gpu = gpu

    @contextmanager
    def active(self):
        disguise = mock.patch.object(calls, "gpu", return_value=self.gpu)
        with super().active(), disguise, xla.mode(xla.PlannedFor(self.gpu)):
            yield self


class EmulatedJaxTarget(JaxTarget):
    """The GPU's path through XLA, with a callback to the CPU build in place of each custom call."""

    def __init__(self, gpu=HOPPER):
        super().__init__(jax.devices("cpu")[0])
        self.flushes, self.emulator = False, emulated(gpu).backend

    def call(self, launch, reads, writes):
        return jax.pure_callback(
            lambda *arrays: self.emulator.launch_on(launch, arrays, writes), writes, *reads
        )

    @contextmanager
    def active(self):
        with (
            super().active(),
            mock.patch.multiple(calls, call=self.call, gpu=lambda: self.emulator.gpu, ptx=mock.Mock()),
            xla.mode(xla.PlannedFor(self.emulator.gpu)),
        ):
            yield self


def _lower_for_cpu(context, *values, **parameters):
    as_for_gpu = isinstance(xla.mode.value, xla.PlannedFor)
    if as_for_gpu and not parameters["interpret"] and _is_partitioned_by_xla(context):
        # JAX lowers each shard's work in a module of its own, and drops that module's table of callbacks.
        # The program would call one that is not there, and crash. A GPU's custom calls need no such table.
        raise NotImplementedError(
            "jaxcpu90 cannot run on a mesh of automatic axes, since JAX loses callbacks inside "
            "custom_partitioning: use explicit axes, shard_map, or the jax place"
        )
    return primitive._lower(as_for_gpu, context, *values, **parameters)


def _is_partitioned_by_xla(context):
    """Whether `sharding.lower` would leave several devices to custom_partitioning."""
    mesh = sharding._mesh_of(context.avals_in)
    if mesh.explicit_axes or mesh.manual_axes:
        return False
    return getattr(context.module_context.axis_context, "num_devices", 1) > 1


mlir.register_lowering(primitive.primitive, _lower_for_cpu, platform="cpu")


def _jax_gpu():
    need_gpu()
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA plugin")
    return JaxTarget(jax.devices()[0])


def _jax_with_library():
    """JAX on this GPU, told to leave large products to XLA's dot."""
    return DisguisedJaxTarget(_jax_gpu().device, calls.gpu()._replace(prefers_library=True))


def _jax_as_older(gpu):
    device = _jax_gpu().device
    _need_at_least(gpu)
    return DisguisedJaxTarget(device, gpu._replace(cuda=calls.gpu().cuda))


def _need_at_least(gpu):
    if _backends.cuda_backend(0).gpu.arch < gpu.arch:
        pytest.skip(f"this GPU is older than compute capability {gpu.arch / 10}")


def unavailable(reason):
    """Skip, except in CI, which installs everything but a GPU."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need_compiler():
    try:
        build.compiler()
    except RuntimeError as error:
        unavailable(str(error))


def emulated(gpu, **options):
    need_compiler()
    return Target(emulator.Emulator(gpu, **options), emulator.Emulated)


def need_model(name):
    from huggingface_hub import hf_hub_download

    try:
        for file in "tokenizer.json", "model.safetensors":
            hf_hub_download(name, file)
    except Exception as error:  # the hub's client has no one class for these
        unavailable(f"{name} cannot be downloaded: {error}")


def need_gpu():
    if reason := why_no_gpu():
        pytest.skip(reason)
    import cupy

    return cupy


def need_solver_for_any_gpu():
    """Calibration takes the GPU if there is one, and then needs an extra that the tests do not bring."""
    if not why_no_gpu():
        try:
            cuquant.calibrate(ones := need_gpu().ones((1, 1), np.float32), "int8_row", ones)
        except ImportError as error:
            pytest.skip(str(error))


def _as_older(gpu):
    """This GPU, running PTX for an older one within that one's limits."""
    cupy = need_gpu()
    from cuquant._backends import nvrtc
    from cuquant._backends.cuda import Cuda

    _need_at_least(gpu)

    class AsOlder(Cuda):
        def compile(self, code, kernel):
            module = cupy.cuda.Module()
            module.load(nvrtc.compile_source(code, f"compute_{gpu.arch}")[0])
            return module.get_function(kernel.name)

    return GpuTarget(AsOlder(0, gpu), cupy.ndarray)


def _with_cublas():
    """This GPU, told to leave large products to cuBLAS."""
    cupy = need_gpu()
    from cuquant._backends.cuda import Cuda

    backend = Cuda(0, _backends.cuda_backend(0).gpu._replace(prefers_library=True))
    if not backend.gpu.prefers_library:
        pytest.skip("cuBLAS 12.8 or later is not installed")
    return GpuTarget(backend, cupy.ndarray)


_TARGETS = {
    "numpy": lambda: Target(_backends.HOST, np.ndarray),
    "cpu90": lambda: emulated(HOPPER),
    "cpu89": lambda: emulated(ADA),
    "cpu80": lambda: emulated(AMPERE),
    "cpu75": lambda: emulated(TURING),
    "gpu": lambda: GpuTarget(_backends.backend_of(need_gpu().empty(1), "x"), need_gpu().ndarray),
    "gpu89": lambda: _as_older(ADA),
    "gpu80": lambda: _as_older(AMPERE),
    "gpu75": lambda: _as_older(TURING),
    "jax": lambda: JaxTarget(jax.devices("cpu")[0]),
    "jaxcpu90": EmulatedJaxTarget,
    "jaxgpu": _jax_gpu,
    "jaxcpu89": lambda: EmulatedJaxTarget(ADA),
    "jaxgpu89": lambda: _jax_as_older(ADA),
    "cpulibrary": lambda: emulated(WITH_LIBRARY),
    "gpulibrary": _with_cublas,
    "jaxcpulibrary": lambda: EmulatedJaxTarget(WITH_LIBRARY),
    "jaxgpulibrary": _jax_with_library,
}
KERNELS = ["cpu90", "cpu75", "gpu", "gpu75"]
OTHER_TENSOR_CORES = ["cpu89", "cpu80", "gpu89", "gpu80"]
JAX = ["jax", "jaxcpu90", "jaxgpu"]


@cache
def get(name):
    target = _TARGETS[name]()
    target.name = name
    return target
