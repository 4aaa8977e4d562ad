"""An op's call as a line of JSON, which a framework's graph can store. It holds no code.

{"version": 1, "op": "dot", "absent": [2], "options": [false, true, null, null, null, null, null]}
"""

import json
import numbers
from functools import lru_cache
from typing import Any

import numpy as np

import tegula.language as tl
from tegula.errors import FormatError, OptionError
from tegula.frameworks.graphs import Call
from tegula.ir.types import Scalar
from tegula.library.blocksparse.sparsity import Sparsity
from tegula.library.operators import OPERATORS
from tegula.runtime.config import Config

VERSION = 1


def plain(value: Any) -> Any:
    """An option as JSON's values. A type of element becomes its name."""
    # torch.compile traces this, and that of PyTorch 2.9 cannot follow a union of types.
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, Sparsity):
        return {"layout": list(value)}
    if isinstance(value, (tuple, list)):
        return list(map(plain, value))
    if isinstance(value, Config) and not (value.pre_hook or value.ir_override):
        launch = value.num_warps, value.num_stages, value.num_ctas, value.maxnreg, value.persistent
        return {"config": plain([sorted(value.kwargs.items()), *launch])}
    if isinstance(value, np.generic) and not isinstance(item := value.item(), np.generic):
        return plain(item)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, tl.dtype) and isinstance(value.element, Scalar):
        return value.element.numpy
    if type(value).__name__ == "SymInt":
        return int(value)
    if type(value).__name__ in ("dtype", "DType") or isinstance(value, np.dtype):
        return getattr(value, "name", str(value).removeprefix("torch."))
    if isinstance(value, type) and np.dtype(value) != object:
        return np.dtype(value).name
    raise OptionError(
        f"an option cannot be a {type(value).__name__}. "
        "Pass None, a number, a string, a type of element, a Config without hooks, or a tuple of these."
    )


def restored(value: Any) -> Any:
    match value:
        case list():
            return tuple(map(restored, value))
        case {"layout": fields}:
            return Sparsity(*fields)
        case {"config": [constexprs, *launch, persistent]}:
            return Config(dict(restored(constexprs)), *launch[:4], persistent=persistent)
    return value


def encode(called: Call) -> str:
    with called.op.naming_errors():
        options = plain(called.options)
    return json.dumps({"version": VERSION, "op": called.op.name, "absent": called.absent, "options": options})


@lru_cache(1024)
def _parsed(text: str | bytes) -> tuple[str, tuple[Any, ...], tuple[int, ...]]:
    try:
        fields = json.loads(text)
        if fields["version"] != VERSION:
            raise FormatError(f"this call of an op has format {fields['version']!r}, not {VERSION}. Upgrade Tegula.")
        return str(fields["op"]), tuple(restored(fields["options"])), tuple(sorted(map(int, fields["absent"])))
    except (KeyError, RecursionError, TypeError, ValueError):
        raise FormatError(f"{text[:80]!r} does not spell a call of an op") from None


def decode(text: str | bytes) -> Call:
    name, options, absent = _parsed(text)
    if name not in OPERATORS:
        raise FormatError(f"no op is called {name!r}. Import the module that defines it.")
    try:
        return Call(OPERATORS[name], OPERATORS[name].options(*options), absent)
    except TypeError:
        raise FormatError(f"this call gives {name} {len(options)} options, which it does not take") from None
