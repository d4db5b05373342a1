"""Makes a class a JAX pytree, whichever of JAX and cuquant is imported first, and without importing JAX."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any, TypeAlias

Attributes: TypeAlias = dict[str, Any]

_FORMAT_CHILD = "_format_child"


def register(
    cls: type,
    flatten: Callable[[Any], tuple[Attributes, Attributes]],
    format_of: Callable[[Attributes], str],
    rebuilt: Callable[[Any], None] = lambda instance: None,
) -> None:
    """`flatten` gives an instance's attributes: those that hold arrays, and the hashable rest.

    Checkpointers such as orbax store the paths of a tree and nothing else of its nodes. So one more child,
    which is None and hence no leaf, has a key that `format_of` makes from the rest. Arrays then cannot be
    restored into a template that would read them differently.

    `rebuilt` is told of each instance that JAX makes.
    """

    def without_keys(instance: Any) -> tuple[Any, Any]:
        arrays, rest = flatten(instance)
        return [*arrays.values(), vars(instance).get(_FORMAT_CHILD)], (tuple(arrays), tuple(rest.items()))

    def with_keys(instance: Any) -> tuple[Any, Any]:
        children, (names, rest) = without_keys(instance)
        keys = map(sys.modules["jax"].tree_util.GetAttrKey, (*names, format_of(dict(rest))))
        return list(zip(keys, children, strict=True)), (names, rest)

    def unflatten(static: Any, children: Any) -> Any:
        # JAX also passes leaves that are no arrays, so nothing is checked.
        instance: Any = object.__new__(cls)
        vars(instance).update(static[1], **dict(zip(static[0], children[:-1], strict=True)))
        if children[-1] is not None:  # orbax counts None as a leaf, and maps it to its own records
            vars(instance)[_FORMAT_CHILD] = children[-1]
        rebuilt(instance)
        return instance

    def tell(jax: Any) -> None:
        jax.tree_util.register_pytree_with_keys(cls, with_keys, unflatten, without_keys)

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
