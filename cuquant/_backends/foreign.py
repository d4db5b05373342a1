"""Takes other libraries' arrays with no copy.

An object that wraps a JAX array, such as a Flax parameter, becomes that array. Any other array is viewed
through DLPack: as NumPy on the host, and as CuPy on a GPU.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import numpy as np

from .._spec import Array
from .probe import require_gpu

P = ParamSpec("P")
R = TypeVar("R")

# Values of DLPack's DLDeviceType.
_CPU, _CUDA, _CUDA_PINNED, _CUDA_MANAGED = 1, 2, 3, 13

_NATIVE = ("numpy", "ndarray"), ("numpy", "generic"), ("cupy", "ndarray"), ("jax", "Array")
# The types of arguments that have needed no conversion. A warm call only looks its own up here.
_plain_types: set[type] = set()


def takes_foreign(function: Callable[P, R], *, returns_alike: bool = False) -> Callable[P, R]:
    """Let a public function take other libraries' arrays, alone or in a tuple."""
    all_plain = _plain_types.issuperset

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if all_plain(map(type, args)) and (not kwargs or all_plain(map(type, kwargs.values()))):
            return function(*args, **kwargs)
        result: R = _call_with_views(function, args, kwargs, returns_alike)
        return result

    return wrapper


def keeps_type(function: Callable[P, R]) -> Callable[P, R]:
    """As `takes_foreign`, for a function whose result has the type of its first argument."""
    return takes_foreign(function, returns_alike=True)


def _call_with_views(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], returns_alike: bool
) -> Any:
    viewed: dict[int, tuple[Array, Array]] = {}  # by the id of a DLPack array: that array, and our view

    def native(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(native, value))
        if not _is_foreign(value):
            _plain_types.add(type(value))
            return value
        if hasattr(value, "__jax_array__"):
            return value.__jax_array__()
        if id(value) not in viewed:
            viewed[id(value)] = value, _view(value)
        return viewed[id(value)][1]

    result = function(*map(native, args), **{name: native(value) for name, value in kwargs.items()})
    for array, view in viewed.values():
        _make_owner_wait(array, view)
    if kwargs.get("out") is not None:
        return kwargs["out"]
    first = args[0] if args else kwargs.get(function.__code__.co_varnames[0])
    return _in_library_of(first, result) if returns_alike and id(first) in viewed else result


def _is_foreign(value: Any) -> bool:
    imported = [getattr(sys.modules[module], name) for module, name in _NATIVE if sys.modules.get(module)]
    if isinstance(value, (type, *imported)):
        return False
    return hasattr(value, "__jax_array__") or hasattr(value, "__dlpack__")


def _make_owner_wait(array: Array, view: Array) -> None:
    """Make the stream of the array's library wait for ours, which importing any of our arrays does."""
    from_dlpack = _from_dlpack_of(array)
    if from_dlpack and not isinstance(view, np.ndarray):
        from_dlpack(sys.modules["cupy"].ndarray((1,), np.uint8, view.data) if view.size else view)


def _in_library_of(array: Array, result: Any) -> Any:
    """`result`, with each plain array in it handed to the library that `array` is from."""
    if type(result) is tuple:
        return tuple(_in_library_of(array, each) for each in result)
    from_dlpack = _from_dlpack_of(array)
    return from_dlpack(result) if from_dlpack and hasattr(result, "__dlpack__") else result


def _namespace_of(array: Array) -> Any:
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    packages = (sys.modules.get(base.__module__.partition(".")[0]) for base in type(array).__mro__)
    return next((package for package in packages if hasattr(package, "from_dlpack")), None)


def _from_dlpack_of(array: Array) -> Any:
    return getattr(_namespace_of(array), "from_dlpack", None)


def _view(array: Array) -> Array:
    device_type, device = array.__dlpack_device__()
    dtype = str(getattr(array, "dtype", "")).rpartition(".")[2]
    on_host = device_type in (_CPU, _CUDA_PINNED)
    if not on_host and device_type not in (_CUDA, _CUDA_MANAGED):
        raise TypeError(
            f"an array must be on the host or on an NVIDIA GPU, got DLPack device type {device_type}"
        )
    if on_host and dtype == "bfloat16":
        raise TypeError(
            "NumPy's DLPack has no bfloat16: convert this host array to float32, or move it to a GPU"
        )
    is_float8 = dtype.startswith("float8")
    if is_float8:  # which neither NumPy nor CuPy imports
        array = array.view(_namespace_of(array).uint8)
    if on_host:
        return np.from_dlpack(array).view(dtype) if is_float8 else np.from_dlpack(array)

    cupy = sys.modules.get("cupy") or require_gpu("a DLPack array on a GPU")
    from . import float8  # which imports CuPy

    with cupy.cuda.Device(device):
        view = cupy.from_dlpack(array)  # the current stream now waits for the owner's
    return float8.typed(view, np.dtype(dtype)) if is_float8 else view
