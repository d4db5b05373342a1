"""A back end for tests: the real plans drive the real kernel source, built for the CPU.

Every access to global memory is checked against the bytes that the operands really cover, and every output
byte must be written.
"""

import ctypes
import itertools
import struct

import numpy as np

from cuquant._backends.device import Device
from cuquant._backends.host import Host
from cuquant._ops import Matmul
from cuquant._spec import Spec
from cuquant.testing import KernelFault
from cuquant.testing._emulator import faults
from cuquant.testing._emulator import launch as runtime
from cuquant.testing._emulator.launch import ONE_GRID, READABLE, WRITABLE

from .libraries import built, runtime_library

CONSTANT = 4  # the right to read a byte before the previous kernel has ended


class Emulated(np.ndarray):
    """An array in the emulator's memory."""


def allocate(spec):
    """An array with exactly this layout, full of 0xff: NaN in every float format."""
    low, high = spec.extent
    memory = np.full(high - low + 32, 0xFF, np.uint8)
    offset = -low + (spec.misalignment + low - memory.ctypes.data) % 16
    return np.ndarray(spec.shape, spec.dtype, memory, offset, spec.strides).view(Emulated)


class Region:
    """The rights to each byte that an array spans."""

    def __init__(self, array, rights):
        low, high = Spec(array.shape, array.strides, array.dtype).extent
        self.array, self.start, self.bytes = array, array.ctypes.data + low, np.zeros(high - low, np.uint8)
        shape, strides = (*array.shape, array.itemsize), (*array.strides, 1)
        self.elements = np.ndarray(shape, np.uint8, self.bytes, -low, strides) if array.size else self.bytes
        self.elements[...] = rights

    def packed(self):
        return runtime.Region(self.start, self.bytes.size, self.bytes.ctypes.data)


def descriptor(tensor_map, address):
    """twin.cpp's, of what the driver would accept."""
    _, shape, strides, box_rows = tensor_map
    assert all(n % 16 == 0 and 0 < n < 2**48 for n in (address, *strides))
    assert all(0 < n < 2**32 for n in shape)
    assert 0 < box_rows <= 256
    return struct.pack("7q72x", address, *shape, *strides, box_rows)


class Emulator(Device):
    address, to_numpy, assign = Host.address, Host.to_numpy, Host.assign

    def __init__(self, gpu, edit=None):
        super().__init__(gpu)
        self.edit, self.seeds, self.regions = edit, itertools.count(), []

    def __str__(self):
        return "the emulator"

    def run(self, operation, inputs, outs):
        written = operation.results(self.specs(inputs))
        self.regions = [Region(a, READABLE | WRITABLE * (name in written)) for name, a in inputs.items()]
        for name, region in zip(inputs, self.regions, strict=True):
            if name in operation.constants:
                region.elements |= CONSTANT
        self.regions += [Region(a, WRITABLE) for a in outs.values()]
        self.names = [*{**inputs, **written}]
        results = self.run_on(None, operation, inputs, outs)
        of_dead_rows = ("out",) if isinstance(operation, Matmul) else ("out.scales", "out.zero_points")
        for name, region in list(zip(self.names, self.regions, strict=False))[len(inputs) :]:
            unwritten = region.elements == WRITABLE
            if unwritten.any() and not (name in of_dead_rows and "masked_m" in self.names):
                raise KernelFault(f"part of {name} was never written")
        return results

    def forbid_dead_rows(self):
        """Under a mask. An array that is off its element size is copied whole, so it is let be."""
        operands = dict(zip(self.names, self.regions, strict=False))
        for name in operands.keys() & {"x", "codes", "out.codes"} if "masked_m" in operands else ():
            if (array := operands[name].array).flags.aligned and array.size and array.ndim == 3:
                live = np.arange(array.shape[-2]) < np.asarray(operands["masked_m"].array)[..., None]
                rights = operands[name].elements[live]
                operands[name].elements[~live] = 0
                operands[name].elements[live] = rights  # with a zero stride, a row can be both

    def from_numpy(self, array, spec):
        result = allocate(spec)
        result[...] = array
        return result

    def allocator(self, spec):
        def output():
            self.regions.append(Region(padded := allocate(spec.padded), WRITABLE))
            return padded[..., : spec.shape[-2], :] if spec.spare_rows else padded

        return output

    def scratch(self, size, alone, stream):
        memory = self.allocator(Spec.dense((size,), np.dtype(np.uint8)))()
        return memory, memory.ctypes.data

    def table(self, contents):
        array = np.frombuffer(contents, np.uint8)
        memory = self.from_numpy(array, Spec.dense(array.shape, array.dtype))

        def readable(stream):
            self.regions.append(Region(memory, READABLE))
            return memory, memory.ctypes.data

        return readable

    def launchers(self, launches):
        return [self.launcher(launch) for launch in launches]

    def launcher(self, launch):
        assert launch.shared_bytes <= self.gpu.shared_bytes
        assert launch.threads in range(32, 1025, 32)
        assert launch.cluster <= self.gpu.largest_cluster
        kernel = built(launch.kernel, self.edit)

        def run(addresses, stream=None):
            self.forbid_dead_rows()
            values = [struct.pack("P", addresses[slot]) for slot in launch.reads + launch.writes]
            values += [
                b"".join(descriptor(each, addresses[each.slot]) for each in launch.maps) + launch.scalars
            ]
            assert [*map(len, values)] == [parameter.size for parameter in kernel.parameters]
            sizes = (launch.ctas, 1, 1), (launch.threads, 1, 1), launch.shared_bytes, launch.cluster
            grid, regions = (
                runtime.Launch(None, None, *sizes, next(self.seeds)),
                [r.packed() for r in self.regions],
            )
            if fault := runtime.run(runtime_library(), kernel, values, regions, grid):
                raise faults.described(launch.kernel.name, fault)

        return run

    def multiplier(self, product):
        """NumPy stands in for the library, within the same rights as a kernel has."""

        def viewed(matrix, addresses, rights):
            address, itemsize = addresses[matrix.slot], matrix.dtype.itemsize
            assert address % 16 == 0
            assert matrix.rows == 1 or matrix.pitch * itemsize % 16 == 0
            (region,) = (r for r in self.regions if 0 <= address - r.start < r.bytes.size)
            shape, strides = (matrix.rows, matrix.cols), (matrix.pitch * itemsize, itemsize)
            own = np.ndarray(
                (*shape, itemsize), np.uint8, region.bytes, address - region.start, (*strides, 1)
            )
            assert (own & rights).all()
            own |= READABLE
            memory = (ctypes.c_char * (region.bytes.size - address + region.start)).from_address(address)
            return np.ndarray(shape, matrix.dtype, memory, 0, strides)

        def run(addresses, stream=None):
            a, b, bias = (m and viewed(m, addresses, READABLE).astype(np.float32) for m in product[:3])
            with np.errstate(all="ignore"):
                viewed(product.out, addresses, WRITABLE)[...] = a @ b.T + (0 if bias is None else bias)

        return run

    def launch_on(self, launch, reads, types):
        """One launch alone, as XLA makes it: on dense arrays, into new ones, with no overlap."""
        with ONE_GRID:  # XLA calls back from several threads
            inputs = [self.from_numpy(np.asarray(a), Spec.dense(a.shape, a.dtype)) for a in reads]
            self.names, self.regions = (), [Region(array, READABLE | CONSTANT) for array in inputs]
            outs = [self.allocator(Spec.dense(type.shape, type.dtype))() for type in types]
            arrays = dict(zip(launch.reads, inputs, strict=True))
            for slot, out, region in zip(launch.writes, outs, self.regions[len(inputs) :], strict=True):
                if slot in arrays:  # it is updated in place
                    out[...], region.elements[...] = arrays[slot], READABLE | WRITABLE
                arrays[slot] = out
            self.launcher(launch)({slot: array.ctypes.data for slot, array in arrays.items()})
        return [np.asarray(out) for out in outs]
