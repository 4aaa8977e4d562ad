"""What to tell a user who has written a name that does not exist."""

import difflib
from collections.abc import Iterable
from typing import Any

import tegula.language as tl
from tegula.frontend.operators import METHODS
from tegula.language.tensors import tensor


def suggestion(name: str, names: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, [each for each in names if each[0].isalpha()], n=1)
    return f"Did you mean `{close[0]}`?" if close else ""


def advice_for_attribute(owner: Any, name: str) -> str:
    """Habits from NumPy, PyTorch and earlier Tritons come first, since the nearest spelling would mislead."""
    is_tensor = isinstance(owner, tensor)
    if is_tensor and name in ("astype", "float", "half", "double", "bfloat16", "int", "long", "bool"):
        return "Convert it with `.to`, as in `x.to(tl.float32)`."
    if is_tensor and name in ("stride", "strides", "size") and owner.dtype.is_ptr():
        return "An array arrives as a bare pointer. Pass its sizes and strides as arguments."
    if (is_tensor or owner is tl or owner is tl.math) and name in tl.extra.libdevice.__all__:
        return f"Use `tl.extra.libdevice.{name}`."
    return suggestion(name, [*dir(owner), *(METHODS if is_tensor else ())])
