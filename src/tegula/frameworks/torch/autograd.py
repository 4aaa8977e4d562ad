"""Gives the ops' gradient and tangent rules to PyTorch's autograd."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._functorch.eager_transforms import enable_inplace_requires_grad
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from tegula.errors import LaunchError
from tegula.frameworks.graphs import Call
from tegula.frameworks.torch.operators import is_transforming
from tegula.frameworks.torch.streams import converted, in_selected_stream
from tegula.library.operators import OPERATORS

Compute = Callable[[Call, Sequence[Any]], list[Any]]


class TorchFramework:
    def __init__(self, call: Callable[..., list[Any]]) -> None:
        self._call = call

    def call(self, name: str, inputs: Sequence[Any], options: Any) -> list[Any]:
        return self._call(OPERATORS[name], inputs, options)

    def full(self, shape: Sequence[int], value: int, like: Any) -> Any:
        return in_selected_stream(like, lambda: like.new_ones(shape) if value else like.new_zeros(shape))

    def convert(self, array: Any, dtype: str) -> Any:
        return converted(array, getattr(torch, dtype))

    def broadcast(self, array: Any, shape: Sequence[int]) -> Any:
        return array.expand(shape)

    def transpose(self, linear: Callable[..., Sequence[Any]], at: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
        floats = {place: array for place, array in enumerate(at) if array.is_floating_point()}

        def of_floats(varied: dict[int, Any]) -> dict[int, Any]:
            found = linear(*[varied.get(place, array) for place, array in enumerate(at)])
            kept = {place: array for place, array in enumerate(found) if array is not None}
            if not all(array.requires_grad for array in kept.values()):
                raise LaunchError("autograd cannot follow it back to the results' gradients. Write it with ops.")
            return kept

        given, pull_back = _vjp(of_floats, floats)
        if not given:
            return [None] * len(at)
        [found] = pull_back({place: arrays[place].to(like.dtype) for place, like in given.items()})
        return [found.get(place) for place in range(len(at))]


def _vjp(function: Callable[[Any], Any], at: dict[int, Any]) -> tuple[Any, Callable[[Any], Any]]:
    """`torch.func.vjp`, whose tensors have no memory, so that a bare kernel fails and does not lose a derivative.

    It cannot start inside another transform's operator. There tensors have no memory already, and autograd serves.
    """
    if not is_transforming():
        return torch.func.vjp(function, at)
    with torch.enable_grad(), enable_inplace_requires_grad(True):
        results = function({place: array.requires_grad_() for place, array in at.items()})

    def pull_back(gradients: dict[int, Any]) -> list[Any]:
        arguments = (list(each.values()) for each in (results, at, gradients))
        found = torch.autograd.grad(*arguments, create_graph=torch.is_grad_enabled(), allow_unused=True)
        return [dict(zip(at, found, strict=True))]

    return results, pull_back


class _Described(NamedTuple):
    """A result, for rules that do not read its values."""

    shape: Any
    dtype: Any


def _stored(derivative: Any) -> Any:
    """A gradient or tangent whose memory holds its values."""
    if derivative._is_zerotensor():
        return torch.zeros(derivative.shape, dtype=derivative.dtype, device=derivative.device)
    return derivative.resolve_neg()


class TegulaOp(torch.autograd.Function):
    """Reverse mode. Its `forward` runs in every eager call that needs gradients, so it does little."""

    @staticmethod
    def forward(context: Any, how: tuple[Call, TorchFramework, Compute], *arrays: Any) -> tuple[Any, ...]:
        called, framework, compute = how
        results = tuple(compute(called, arrays))
        saved = [*arrays, *results] if called.op.saves_results(called.options) else [*arrays]
        wanted = context.needs_input_grad[1:3]
        unread = {}  # what is left of a factor whose values no gradient needs, such as a frozen layer's input
        if not all(wanted) and called.op.bilinear(called.options):
            for place in 0, 1:
                if not wanted[1 - place]:
                    unread[place] = arrays[place].shape, arrays[place].dtype
                    saved[place] = None
        context.recorded = called, framework, unread
        context.save_for_backward(*saved)
        return results

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        called, framework, unread = context.recorded
        saved = list(context.saved_tensors)
        for place, (shape, dtype) in unread.items():
            saved[place] = torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=gradients[0].device)
        gradients = tuple(map(_stored, gradients))
        wanted = context.needs_input_grad[1:]
        with torch._C._DisableAutocast():  # a rule chooses its own types
            return None, *called.backward(framework, saved[: len(wanted)], saved[len(wanted) :], gradients, wanted)


class TegulaDualOp(torch.autograd.Function):
    """Both modes, for the operator."""

    @staticmethod
    def forward(context: Any, how: tuple[Call, TorchFramework, Compute], *arrays: Any) -> tuple[Any, ...]:
        results = TegulaOp.forward(context, how, *arrays)
        context.device = arrays[0].device
        context.described = [_Described(result.shape, result.dtype) for result in results]
        context.save_for_forward(*arrays, *(results if how[0].saves_results else ()))
        context.set_materialize_grads(False)  # a tangent of zeros would cost a product
        return results

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        return TegulaOp.backward(context, *_filled(context, gradients))

    @staticmethod
    def jvp(context: Any, _how: None, *tangents: Any) -> tuple[Any, ...]:
        called, framework, _ = context.recorded
        count = len(tangents)
        # PyTorch turns forward mode off here, which would drop the outer tangents of jacfwd(jacfwd(f)).
        with forward_ad._set_fwd_grad_enabled(True), torch._C._DisableAutocast():
            saved = [forward_ad.unpack_dual(array, level=0).primal for array in context.saved_tensors]
            results = saved[count:] or context.described
            given = [None if each is None or each._is_zerotensor() else _stored(each) for each in tangents]
            found = called.forward(framework, saved[:count], results, given)
            return tuple(each if each.is_floating_point() else None for each in _filled(context, found))


def _filled(context: Any, derivatives: Sequence[Any]) -> list[Any]:
    """The results' gradients or tangents, with zeros for None."""
    pairs = zip(derivatives, context.described, strict=True)
    return [torch.zeros(shape, dtype=dtype, device=context.device) if x is None else x for x, (shape, dtype) in pairs]


# Function.apply would go through all of torch.func's transforms again, and is slower. Its base records one.
_apply = super(torch.autograd.Function, TegulaOp).apply
_apply_dual = super(torch.autograd.Function, TegulaDualOp).apply


def record(called: Call, framework: TorchFramework, compute: Compute, inputs: Sequence[Any]) -> list[Any]:
    """The results of `compute`, with the call's gradients. An input may be None."""
    return list(_apply((called, framework, compute), *inputs))


def record_in_operator(called: Call, framework: TorchFramework, compute: Compute, arrays: Sequence[Any]) -> list[Any]:
    """`record` for an operator's autograd kernel, which torch.func calls once for each transform that is active."""
    if not is_transforming():
        return list(_apply_dual((called, framework, compute), *arrays))
    reverse = torch.is_grad_enabled()
    forward = torch._C._is_fwd_grad_enabled()

    def for_outer_transforms(called: Call, given: Sequence[Any]) -> list[Any]:
        with torch.set_grad_enabled(reverse), forward_ad._set_fwd_grad_enabled(forward):  # a Function turns both off
            return compute(called, given)

    with enable_single_level_autograd_function():
        return list(_apply_dual((called, framework, for_outer_transforms), *arrays))
