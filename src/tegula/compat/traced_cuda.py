"""`--device cpu` inside `torch.compile`, whose tracer answers questions about devices itself, from the real ones.

The program's own code gets the answers there that it gets outside. PyTorch's code still sees the CPU.
"""

from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

import torch

from tegula.compat.imports import change_on_import

IsInside = Callable[[dict[str, Any]], bool]  # of a function's globals


def _change_tensors(answers: Mapping[str, Any], is_inside: IsInside, module: ModuleType) -> None:
    attribute = module.TensorVariable.var_getattr
    call = module.TensorVariable.call_method

    def pretend(tensor: Any, tracer: Any, name: str) -> Any:
        if name in answers and tensor.device == torch.device("cpu") and not is_inside(tracer.f_globals):
            return module.VariableTracker.build(tracer, answers[name])
        return attribute(tensor, tracer, name)

    def stay(tensor: Any, tracer: Any, name: str, *arguments: Any, **keywords: Any) -> Any:
        if name == "cuda":
            return call(tensor, tracer, "cpu", [], {})
        return call(tensor, tracer, name, *arguments, **keywords)

    module.TensorVariable.var_getattr = pretend
    module.TensorVariable.call_method = stay


def _change_modules(members: Mapping[str, Any], is_inside: IsInside, module: ModuleType) -> None:
    attribute = module.PythonModuleVariable.var_getattr

    def pretend(owner: Any, tracer: Any, name: str) -> Any:
        if owner.value is torch.cuda and name in members and not is_inside(tracer.f_globals):
            return module.VariableTracker.build(tracer, members[name])
        return attribute(owner, tracer, name)

    module.PythonModuleVariable.var_getattr = pretend


def redirect_tracer(of_tensors: Mapping[str, Any], of_cuda: Mapping[str, Any], is_inside: IsInside) -> None:
    """The mappings hold what the program is told for attributes of tensors and of `torch.cuda`."""
    change_on_import(
        {
            "torch._dynamo.variables.tensor": partial(_change_tensors, of_tensors, is_inside),
            "torch._dynamo.variables.misc": partial(_change_modules, of_cuda, is_inside),
        }
    )
