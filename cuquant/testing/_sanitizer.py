"""A decorator that runs a test again under NVIDIA's compute-sanitizer."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import Any

import numpy as np

from ._target import TOOL_VARIABLE

# Names the tool, in the child. It is read once, so that a test that edits the environment cannot recurse.
_IN_CHILD = TOOL_VARIABLE in os.environ


class ComputeSanitizerTool(Enum):
    """What compute-sanitizer looks for.

    Attributes
    ----------
    MEMCHECK
        Accesses that are out of bounds or misaligned.
    RACECHECK
        Races in shared memory.
    SYNCCHECK
        Misuse of barriers and warp masks.
    INITCHECK
        Reads of global memory that nothing has written.

    Examples
    --------
    >>> cuquant.testing.ComputeSanitizerTool.RACECHECK.value
    'racecheck'
    """

    MEMCHECK = "memcheck"
    RACECHECK = "racecheck"
    SYNCCHECK = "synccheck"
    INITCHECK = "initcheck"


def compute_sanitizer(**target_kwargs: Any) -> Callable[[Callable[..., Any]], Callable[..., None]]:
    """Decorate a pytest test: once it has passed, run it again in a child process under compute-sanitizer.

    CuPy's memory pool is off in the child, because a pool hides overruns. The test fails, with the child's
    output, if the sanitizer reports anything or the child does not run and pass it. It is skipped if there
    is no sanitizer or no GPU. ``SKIP_COMPUTE_SANITIZER=1``, or a test parameter `run_sanitizer` that is
    false, leaves only the plain run.

    Parameters
    ----------
    tools_to_check : sequence of ComputeSanitizerTool, optional
        Each gets a child of its own. The default is memcheck alone.
    clear_cache, clear_torch_cache : bool, optional
        Free the unused blocks of this process's pool first, to leave the child room.
    **target_kwargs
        Only cases whose parameters have these values are run again.

    Examples
    --------
    >>> from cuquant.testing import ComputeSanitizerTool, compute_sanitizer, to_device
    >>> @compute_sanitizer(width=129, tools_to_check=list(ComputeSanitizerTool))
    ... def test_ragged_edge(width):
    ...     cuquant.quantize(to_device(np.ones((4, width), np.float32)))
    """
    tools = _checked_tools(target_kwargs.pop("tools_to_check", [ComputeSanitizerTool.MEMCHECK]))
    clear_cache = [target_kwargs.pop(name, False) for name in ("clear_cache", "clear_torch_cache")]

    def decorate(test: Callable[..., Any]) -> Callable[..., None]:
        signature = _checked_signature(test, target_kwargs)
        takes_request = "request" in signature.parameters

        @functools.wraps(test)
        def wrapper(*args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            _refuse_inside_given()
            request = kwargs.get("request") if takes_request else kwargs.pop("request", None)
            test(*args, **kwargs)
            arguments = signature.bind_partial(*args, **kwargs)
            arguments.apply_defaults()
            if not _is_wanted(arguments.arguments, target_kwargs):
                return
            if request is None:
                raise TypeError(
                    f"compute_sanitizer needs pytest to call {test.__name__} and pass it the request "
                    "fixture, which rules out a direct call and a unittest.TestCase"
                )
            if any(clear_cache) and (cupy := sys.modules.get("cupy")):
                cupy.get_default_memory_pool().free_all_blocks()
            from ._sanitizer_parent import run_again

            for tool in tools:
                run_again(request, tool.value)

        # pytest reads the signature to know which fixtures to pass.
        wrapper.__signature__ = signature if takes_request else _with_request(signature)  # type: ignore[attr-defined]
        return wrapper

    return decorate


def _checked_tools(tools: Any) -> list[ComputeSanitizerTool]:
    listed = tools if isinstance(tools, Iterable) and not isinstance(tools, str) else [tools]
    try:
        if checked := [ComputeSanitizerTool(tool) for tool in listed]:
            return checked
    except ValueError:
        pass
    names = ", ".join(repr(tool.value) for tool in ComputeSanitizerTool)
    raise ValueError(f"tools_to_check must list ComputeSanitizerTool members or {names}, got {tools!r}")


def _checked_signature(test: Any, keywords: Iterable[str]) -> inspect.Signature:
    if inspect.isclass(test) or inspect.iscoroutinefunction(test) or not callable(test):
        raise TypeError(f"compute_sanitizer must decorate a plain test function or method, got {test!r}")
    signature = inspect.signature(test)
    for keyword in keywords:
        if keyword not in signature.parameters:
            known = ", ".join([*signature.parameters, "tools_to_check", "clear_cache"])
            raise TypeError(
                f"compute_sanitizer got the keyword {keyword!r}, which is no parameter of {test.__name__}: "
                f"it takes {known}"
            )
    return signature


def _with_request(signature: inspect.Signature) -> inspect.Signature:
    parameters = [
        *signature.parameters.values(),
        inspect.Parameter("request", inspect.Parameter.KEYWORD_ONLY),
    ]
    return signature.replace(parameters=sorted(parameters, key=lambda parameter: parameter.kind))


def _refuse_inside_given() -> None:
    hypothesis = sys.modules.get("hypothesis")
    if hypothesis is not None and hypothesis.currently_in_test_context():
        raise TypeError("compute_sanitizer must stand above @given: below it, every example starts a child")


def _is_wanted(arguments: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    if _IN_CHILD or os.environ.get("SKIP_COMPUTE_SANITIZER") == "1":
        return False
    return bool(arguments.get("run_sanitizer", True)) and all(
        arguments[name] is value or np.all(arguments[name] == value) for name, value in wanted.items()
    )
