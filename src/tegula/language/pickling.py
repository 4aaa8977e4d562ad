"""Pickles a decorated function as Python pickles a plain one: by its name.

The name may be bound to a wrapper, as for `@heuristics` over `@jit`. So a reference also counts how many wrappers to
open, each of which keeps what it wraps as `fn`.
"""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any


def layers(kernel: Any) -> Iterator[Any]:
    """The wrappers, outermost first, and the Python function inside them."""
    while kernel is not None:
        yield kernel
        kernel = None if inspect.isfunction(kernel) else getattr(kernel, "fn", None)


def reference_to(kernel: Any) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
    """What `__reduce__` returns for a kernel or a wrapper, if its function's name leads to it."""
    *_, function = layers(kernel)
    if not inspect.isfunction(function):
        return None
    module = function.__module__
    name = function.__qualname__
    try:
        named = reduce(getattr, name.split("."), sys.modules[module])
    except (AttributeError, KeyError):
        return None
    for depth, layer in enumerate(layers(named)):
        if layer is kernel:
            return look_up, (module, name, depth)
    return None


def look_up(module: str, name: str, depth: int) -> Any:
    return reduce(getattr, name.split(".") + ["fn"] * depth, importlib.import_module(module))
