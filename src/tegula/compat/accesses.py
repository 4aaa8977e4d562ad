"""Which tensors a user's kernel may write, for PyTorch's compiler. Its tensors and numbers may be symbolic."""

from collections.abc import Mapping
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch._higher_order_ops.triton_kernel_wrap import maybe_unpack_tma_stable_metadata
from torch._inductor.dependencies import ReadWrites, StarDep
from torch._inductor.ir import TensorBox
from torch.utils._ordered_set import OrderedSet

from tegula.compat.compiler import ASTSource
from tegula.errors import TegulaError
from tegula.language import target_info
from tegula.runtime.arguments import integer_type, is_constant
from tegula.runtime.compile.program import leaves
from tegula.runtime.jit import JITFunction
from tegula.runtime.stand_ins import element_for

_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool, sympy.Basic


def _tensors(arguments: Mapping[str, Any]) -> list[str]:
    return [name for name, value in arguments.items() if isinstance(value, torch.Tensor | TensorBox)]


def _device_of(tensor: Any) -> Any:
    return tensor.get_device() if isinstance(tensor, TensorBox) else tensor.device


def _type_name(value: Any, descriptor: Any) -> str:
    if isinstance(value, torch.Tensor | TensorBox):
        element = element_for(value.dtype)
        if descriptor and (unpacked := maybe_unpack_tma_stable_metadata(descriptor)):
            return f"tensordesc<{element}{list(unpacked[0])}>"
        return f"*{element}"
    if isinstance(value, bool | torch.SymBool):
        return "i1"
    if isinstance(value, float | torch.SymFloat):
        return "fp32"
    return str(integer_type(value)) if isinstance(value, int) else "i32"


def _written(kernel: JITFunction, arguments: Mapping[str, Any], descriptors: Mapping[str, Any]) -> set[str]:
    types = {}
    constants: dict[Any, Any] = {}
    for parameter in kernel.params:
        value = arguments.get(parameter.name, parameter.default)
        if not (parameter.is_constexpr or is_constant(value)):
            types[parameter.name] = _type_name(value, descriptors.get(parameter.name))
        elif isinstance(value, _SYMBOLIC):
            return set(arguments)  # its value may decide what is written
        else:
            constants[parameter.name] = value
    signature = ASTSource(kernel, types, constants).specialised()
    is_on_gpu = any(_device_of(arguments[name]).type == "cuda" for name in _tensors(arguments))
    target = target_info.active_target() if is_on_gpu else "cpu"
    owners = [name for name, argument in signature.items() for _ in leaves(argument)]
    return {owners[index] for index in kernel.translate_signature(signature, target, {}).written}


def written_tensors(kernel: Any, arguments: Mapping[str, Any], descriptors: Mapping[str, Any]) -> list[str]:
    """The names of the parameters. `kernel` may be a tuner, whose first configuration stands for all."""
    if not isinstance(kernel, JITFunction):
        arguments = {**arguments, **kernel.configs[0].kwargs}
        kernel = kernel.fn
    tensors = _tensors(arguments)
    try:
        written = _written(kernel, arguments, descriptors)
    except TegulaError:  # compiling it with the true types reports the mistake, if it is one
        return tensors
    return [name for name in tensors if name in written]


def dependencies(kernel: Any, arguments: Mapping[str, Any], descriptors: Mapping[str, Any]) -> ReadWrites:
    """Every tensor counts as read, since a kernel may leave any part of what it writes as it was."""
    reads: Any = OrderedSet(map(StarDep, _tensors(arguments)))
    writes: Any = OrderedSet(map(StarDep, written_tensors(kernel, arguments, descriptors)))
    return ReadWrites(reads, writes, OrderedSet())
