"""Makes a class a JAX pytree, whichever of JAX and cuquant is imported first, and without importing JAX."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


def register(
    cls: type, flatten: Callable[[Any], tuple[dict[str, Any], dict[str, Any]]], rebuilt: Callable[[Any], None]
) -> None:
    """`flatten` gives an instance's attributes: those that hold arrays, and the hashable rest.

    `rebuilt` is told of each instance that JAX makes from those.
    """

    def with_keys(instance: Any) -> tuple[Any, Any]:
        arrays, rest = flatten(instance)
        key = sys.modules["jax"].tree_util.GetAttrKey
        return [(key(name), array) for name, array in arrays.items()], (tuple(arrays), tuple(rest.items()))

    def unflatten(static: Any, leaves: Any) -> Any:
        # JAX also passes leaves that are no arrays, so nothing is checked.
        instance: Any = object.__new__(cls)
        vars(instance).update(static[1], **dict(zip(static[0], leaves, strict=True)))
        rebuilt(instance)
        return instance

    def tell(jax: Any) -> None:
        jax.tree_util.register_pytree_with_keys(cls, with_keys, unflatten)

    if jax := sys.modules.get("jax"):
        tell(jax)
    else:
        sys.meta_path.insert(0, _AfterImport("jax", tell))


class _AfterImport:
    """A finder that leaves the finding to the others, and calls back once the module has run."""

    def __init__(self, name: str, callback: Callable[[Any], None]) -> None:
        self.name, self.callback = name, callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: Any) -> None:
                execute(module)
                if module.__name__ == name and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    self.callback(module)

            loader.exec_module = exec_module
        return spec
