"""A plan's launches as XLA custom calls that carry their PTX.

XLA does not document this target, and only this file knows of it. It is tested with JAX 0.11.2.
"""

import re
from collections.abc import Sequence
from functools import cache

import jax
import jax.numpy as jnp
import numpy as np

from ..._launch import Gpu, Kernel, Launch, LibraryProduct
from ..._launch.entry import DESCRIPTOR_BYTES
from ..._launch.source import source
from ..._ops import Computation, planned
from ..._ops.base import Orders
from ..._spec import Array, Arrays, Spec
from .. import nvrtc, probe
from . import dots

_SCALARS = re.compile(r"(\.const \.align \d+ \.b8 scalars\[\d+\]);")
_LOAD = re.compile(r"ld\.const\.[usb](32|64)\s+(%\w+), \[scalars(?:\+(\d+))?\];")
_DYNAMIC_SHARED = re.compile(r"\.extern (\.shared \.align \d+ \.b8 \w+)\[\];")
# PTX allows 48 KiB, of which a kernel may have some already. Hopper's own target allows as much as there is,
# but beyond this the L1 cache is at its smallest anyway.
_MOST_STATIC_BYTES, _MOST_STATIC_BYTES_ON_HOPPER = 40 * 1024, 195 * 1024


def run(computation: Computation, inputs: Arrays, orders: Orders) -> list[Array]:
    """XLA cancels the transposes into these `orders` against the caller's."""
    results = computation.results({name: Spec.dense(a.shape, a.dtype) for name, a in inputs.items()})
    operands = {**inputs, **results}
    slots = {name: slot for slot, name in enumerate(operands)}
    layouts = [orders.get(name) or tuple(range(len(a.shape))) for name, a in operands.items()]
    specs = {name: Spec.dense(a.shape, a.dtype, orders.get(name)) for name, a in operands.items()}
    plan = planned(computation, gpu(), specs)
    nvrtc.side_by_side(ptx, {launch.kernel for launch in plan.launches})

    types = [
        jax.ShapeDtypeStruct([a.shape[axis] for axis in order], a.dtype)
        for a, order in zip(operands.values(), layouts, strict=True)
    ]
    buffers = {slot: array.transpose(layouts[slot]) for slot, array in enumerate(inputs.values())}
    for temporary in plan.temporaries:
        if isinstance(temporary, bytes):
            buffers[len(types)] = jnp.asarray(np.frombuffer(temporary, np.uint32))
        types.append(jax.ShapeDtypeStruct((temporary if isinstance(temporary, int) else 0,), np.uint8))
    for matrix in dots.matrices(plan):
        if plan.is_temporary(matrix.slot):
            types[matrix.slot] = dots.typed_scratch(types[matrix.slot], matrix)

    def buffer(slot: int) -> Array:
        return buffers[slot] if slot in buffers else jnp.zeros(types[slot].shape, types[slot].dtype)  # empty

    for step in plan.steps:
        if isinstance(step, LibraryProduct):
            buffers[step.out.slot] = dots.multiply(step, buffers).reshape(types[step.out.slot].shape)
        elif step.ctas:
            written = call(step, [*map(buffer, step.reads)], [types[slot] for slot in step.writes])
            buffers.update(zip(step.writes, written, strict=True))
    return [buffer(slots[name]).transpose(np.argsort(layouts[slots[name]])) for name in results]


@cache
def gpu() -> Gpu:
    probe.require_gpu("JAX on a GPU")
    from ..hardware import describe  # which needs a GPU

    return describe(_device())


def _device() -> int:
    return int(jax.local_devices(backend="cuda")[0].local_hardware_id)


def call(launch: Launch, reads: Sequence[Array], writes: Sequence[jax.ShapeDtypeStruct]) -> Sequence[Array]:
    text, count = _with_scalars(ptx(launch.kernel), _descriptors(launch) + launch.scalars), len(writes)
    text, dynamic_bytes = _with_static_shared(text, launch)
    if launch.cluster > 1:
        text = text.replace(
            "\n.maxntid", f"\n.explicitcluster\n.reqnctapercluster {launch.cluster}\n.maxntid"
        )
    if launch.maps:  # each CTA gives its own copies their addresses
        spares = launch.ctas, len(launch.maps), DESCRIPTOR_BYTES
        writes = [*writes, jax.ShapeDtypeStruct(spares, np.uint8)]
    fields = {
        "name": f'"{launch.kernel.name}"',
        "kernel_type": '"ptx"',
        "kernel_data": '"' + re.sub(r'[^ -~]|["\\]', lambda match: f"\\{ord(match[0]):02X}", text) + '"',
        **{"grid_x": launch.ctas, "grid_y": 1, "grid_z": 1},
        **{"block_x": launch.threads, "block_y": 1, "block_z": 1},
        "shared_mem_bytes": dynamic_bytes,
        "output_indices": [*range(len(reads), len(reads) + len(writes))],
    }
    config = "{" + ", ".join(f"{name} = {value}" for name, value in fields.items()) + "}"
    aliases = {launch.reads.index(slot): i for i, slot in enumerate(launch.writes) if slot in launch.reads}
    target = jax.ffi.ffi_call(
        "__gpu$xla.gpu.ptx",
        writes,
        custom_call_api_version=2,
        legacy_backend_config=config,
        input_output_aliases=aliases,
    )
    return target(*reads)[:count]


def _with_static_shared(text: str, launch: Launch) -> tuple[str, int]:
    """Declare a kernel's shared memory with its size, if it may be, and give the bytes that stay dynamic.

    XLA leaves a kernel that has any dynamic shared memory the smallest L1 cache, which holds too few loads.
    """
    most_bytes = _MOST_STATIC_BYTES_ON_HOPPER if launch.kernel.target == "90a" else _MOST_STATIC_BYTES
    if not 0 < launch.shared_bytes <= most_bytes or len(_DYNAMIC_SHARED.findall(text)) != 1:
        return text, launch.shared_bytes
    return _DYNAMIC_SHARED.sub(rf"\1[{launch.shared_bytes}];", text), 0


def _descriptors(launch: Launch) -> bytes:
    if not launch.maps:
        return b""
    from .. import driver  # which needs a GPU

    return driver.descriptors(launch.maps, _device())


def _with_scalars(text: str, scalars: bytes) -> str:
    """Sizes go into the PTX, so that a new shape does not run NVRTC again, and the driver can fold them."""

    def immediate(load: re.Match[str]) -> str:
        value = scalars[int(load[3] or 0) :][: int(load[1]) // 8]
        return f"mov.b{load[1]} {load[2]}, {int.from_bytes(value, 'little'):#x};"

    text, count = _SCALARS.subn(rf"\1 = {{{','.join(map(str, scalars))}}};", text)
    if count != 1:
        raise RuntimeError("this NVRTC declares a kernel's arguments in a way that cuquant does not know")
    # A narrow load into a wide register extends, which a move cannot.
    return _LOAD.sub(
        lambda load: immediate(load) if (load[1] == "64") == ("%rd" in load[2]) else load[0], text
    )


@cache
def ptx(kernel: Kernel) -> str:
    arch = f"compute_{nvrtc.known_target(kernel.target)}"
    output, _ = nvrtc.compile_source(source(kernel), arch, ["-DUNDER_XLA"])
    return nvrtc.for_driver(output.decode().rstrip("\0"), gpu().cuda)
