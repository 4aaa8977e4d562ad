"""What Python's builtins mean in a kernel."""

import builtins
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import tegula.language as tl
from tegula.language.builtins.printing import show
from tegula.language.constants import as_tuple, constexpr
from tegula.language.tensors import Structure, tensor


def _extremum(on_constants: Callable[..., Any], on_tensors: Callable[..., tensor]) -> Callable[..., Any]:
    def extremum(*values: Any, **keywords: Any) -> Any:
        values = tuple(values[0]) if len(values) == 1 else values
        if any(isinstance(each, tensor) for each in values):
            return reduce(partial(on_tensors, **keywords), values)
        keywords.pop("propagate_nan", None)
        return on_constants(values, **keywords)

    return extremum


def _is_instance(value: Any, kinds: Any) -> bool:
    kinds = as_tuple(kinds)
    return isinstance(value, kinds) or (constexpr in kinds and not isinstance(value, tensor | Structure | tuple))


_KEPT = "all any bool divmod enumerate float getattr hasattr int len list reversed round slice sorted str sum tuple zip"
BUILTINS: dict[Any, Any] = {getattr(builtins, name): getattr(builtins, name) for name in _KEPT.split()}
BUILTINS |= {range: tl.range, print: show, isinstance: _is_instance}
BUILTINS |= {min: _extremum(min, tl.minimum), max: _extremum(max, tl.maximum)}
BUILTINS |= {abs: lambda value: tl.abs(value) if isinstance(value, tensor) else abs(value)}
