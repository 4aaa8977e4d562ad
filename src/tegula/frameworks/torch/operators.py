"""The two operators that stand for every op in PyTorch's graphs, and the cases in which a call must go through them.

`tegula::call` and `tegula::call_out` take the arrays and the text that spells the call, so a new op needs nothing here.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from tegula.errors import DtypeError
from tegula.frameworks.graphs import Call
from tegula.frameworks.serialization import decode, encode
from tegula.ir.types import SCALARS
from tegula.library.shape_inference import ArrayType
from tegula.requirements import require

require("PyTorch", torch.__version__)  # here, since every way into PyTorch imports this before it uses anything new

DTYPES = {scalar: getattr(torch, scalar.numpy) for scalar in SCALARS.values()}
ELEMENTS = {dtype: scalar for scalar, dtype in DTYPES.items()}
PLAIN = torch.Tensor.__torch_dispatch__
_SIZE = "<symbolic size>"  # stands in the text for a number that a graph computes as it runs
_GUARDED = {torch.SymFloat: float, torch.SymBool: bool}  # these take their present values, which the graph guards
_AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality

# Every call asks these. The public ways, where there are any, cost a microsecond each.
dispatch_modes = torch._C._len_torch_dispatch_stack
is_transforming = torch._C._are_functorch_transforms_active
_is_tracing = torch._C._is_tracing
_has_storage = torch._C._has_storage

LIBRARY = torch.library.Library("tegula", "DEF")
LIBRARY.define("call(Tensor[] arrays, str text, SymInt[] sizes) -> Tensor[]")
LIBRARY.define("call_out(Tensor[] arrays, Tensor(a!)[] outputs, str text, SymInt[] sizes) -> ()")
CALL = torch.ops.tegula.call.default
CALL_OUT = torch.ops.tegula.call_out.default


def is_intercepting() -> bool:
    """Whether a mode, a tracer, a transform or forward mode must see every operator."""
    return dispatch_modes() > 0 or _is_tracing() or is_transforming() or forward_ad._current_level >= 0


def is_wrapper(tensor: Any) -> bool:
    """Whether a subclass must see every operator that touches it, or it has no values of its own."""
    return type(tensor).__torch_dispatch__ is not PLAIN or not _has_storage(tensor) or tensor.is_meta


def is_distributed(tensor: Any) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def has_tangent(tensor: Any) -> bool:
    """Where autograd has no part, as inside a dispatch mode, tangents mean nothing and PyTorch fails if asked."""
    if torch._C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD) or tensor.is_inference():
        return False
    # The operator takes the older vmap's batches apart before it looks for tangents.
    return not torch._C._functorch.is_legacy_batchedtensor(tensor) and torch._unpack_dual(tensor, 0)[1] is not None


def type_of(tensor: Any) -> ArrayType:
    if tensor.dtype not in ELEMENTS:
        raise DtypeError(f"kernels have no type for {tensor.dtype} elements")
    return ArrayType(tuple(tensor.shape), ELEMENTS[tensor.dtype], tensor.stride())


def _changed(called: Call, change: Any) -> Call:
    """The call with `change` applied to each option, and to each item of those that are tuples."""

    def mapped(value: Any) -> Any:
        nested = type(value) in (tuple, torch.Size)  # a Sparsity stays whole
        return tuple(map(mapped, value)) if nested else change(value)

    return called._replace(options=called.op.options(*map(mapped, called.options)))


def to_arguments(called: Call) -> tuple[str, list[Any]]:
    """The operators' last two arguments."""
    sizes: list[Any] = []

    def hoisted(option: Any) -> Any:
        if type(option) in _GUARDED:
            return _GUARDED[type(option)](option)
        if not isinstance(option, torch.SymInt):
            return option
        sizes.append(option)
        return _SIZE

    return encode(_changed(called, hoisted)), sizes


def from_arguments(text: str, sizes: Sequence[Any]) -> Call:
    if not sizes:
        return decode(text)
    left = iter(sizes)
    return _changed(decode(text), lambda option: next(left) if option == _SIZE else option)
