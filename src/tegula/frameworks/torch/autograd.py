"""Gives the ops' gradient and tangent rules to PyTorch's autograd. One Function serves all ops, eager or in a graph."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._functorch.eager_transforms import enable_inplace_requires_grad
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from tegula.errors import LaunchError
from tegula.frameworks.torch.streams import converted, in_selected_stream
from tegula.library.serialization import Call
from tegula.requirements import require

require("PyTorch", torch.__version__)  # here, since every way into PyTorch imports this before it uses anything new

Compute = Callable[[Sequence[Any]], list[Any]]


class _Torch:
    def ones(self, shape: Sequence[int], like: Any) -> Any:
        return in_selected_stream(like, lambda: like.new_ones(shape))

    def zeros(self, shape: Sequence[int], like: Any) -> Any:
        return in_selected_stream(like, lambda: like.new_zeros(shape))

    def convert(self, array: Any, dtype: str) -> Any:
        return converted(array, getattr(torch, dtype))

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
    if not torch._C._are_functorch_transforms_active():
        return torch.func.vjp(function, at)
    with torch.enable_grad(), enable_inplace_requires_grad(True):
        results = function({place: array.requires_grad_() for place, array in at.items()})

    def pull_back(gradients: dict[int, Any]) -> list[Any]:
        arguments = (list(each.values()) for each in (results, at, gradients))
        found = torch.autograd.grad(*arguments, create_graph=torch.is_grad_enabled(), allow_unused=True)
        return [dict(zip(at, found, strict=True))]

    return results, pull_back


class _Outline(NamedTuple):
    """A result, for rules that do not read its values."""

    shape: Any
    dtype: Any


def _stored(derivative: Any) -> Any:
    """A gradient or tangent whose memory holds its values, or None for zero."""
    return None if derivative is None or derivative._is_zerotensor() else derivative.resolve_neg()


class TegulaOp(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, called: Call, compute: Compute, *arrays: Any) -> tuple[Any, ...]:
        results = tuple(compute(arrays))
        saved = arrays + results if called.needs_results else arrays
        context.called = called
        context.device = arrays[0].device
        context.outlines = [(result.shape, result.dtype) for result in results]
        context.saved_for_forward = saved  # `save_for_forward`, without its checks
        context.set_materialize_grads(False)  # a tangent of zeros would cost a product
        context.unread = {}
        kept = list(saved)
        for place in called.unread(context.needs_input_grad[2:]):
            context.unread[place] = arrays[place].shape, arrays[place].dtype
            kept[place] = None
        context.save_for_backward(*kept)
        return results

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        saved = list(context.saved_tensors)
        for place, (shape, dtype) in context.unread.items():
            saved[place] = torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=context.device)
        wanted = context.needs_input_grad[2:]
        filled = _filled(context, list(map(_stored, gradients)))
        with torch._C._DisableAutocast():  # a rule chooses its own types
            found = context.called.backward(_Torch(), saved[: len(wanted)], saved[len(wanted) :], filled, wanted)
        return None, None, *found

    @staticmethod
    def jvp(context: Any, _called: None, _compute: None, *tangents: Any) -> tuple[Any, ...]:
        count = len(tangents)
        # PyTorch turns forward mode off here, which would drop the outer tangents of jacfwd(jacfwd(f)).
        with forward_ad._set_fwd_grad_enabled(True), torch._C._DisableAutocast():
            saved = [forward_ad.unpack_dual(array, level=0).primal for array in context.saved_tensors]
            results = saved[count:] or [_Outline(*each) for each in context.outlines]
            found = context.called.forward(_Torch(), saved[:count], results, list(map(_stored, tangents)))
            return tuple(each if each.is_floating_point() else None for each in _filled(context, found))


def _filled(context: Any, derivatives: Sequence[Any]) -> list[Any]:
    """The results' gradients or tangents, with zeros for None."""
    pairs = zip(derivatives, context.outlines, strict=True)
    return [torch.zeros(shape, dtype=dtype, device=context.device) if x is None else x for x, (shape, dtype) in pairs]


# Function.apply would go through all of torch.func's transforms again, and is slower. Its base records one.
_apply = super(torch.autograd.Function, TegulaOp).apply


def record(called: Call, compute: Compute, arrays: Sequence[Any]) -> list[Any]:
    """The results of `compute`, with the call's derivatives."""
    return list(_apply(called, compute, *arrays))


def record_in_operator(called: Call, compute: Compute, arrays: Sequence[Any]) -> list[Any]:
    """`record` for an operator's autograd kernel, which torch.func calls once for each transform that is active."""
    if not torch._C._are_functorch_transforms_active():
        return record(called, compute, arrays)
    reverse = torch.is_grad_enabled()
    forward = torch._C._is_fwd_grad_enabled()

    def for_outer_transforms(given: Sequence[Any]) -> list[Any]:
        with torch.set_grad_enabled(reverse), forward_ad._set_fwd_grad_enabled(forward):  # a Function turns both off
            return compute(given)

    with enable_single_level_autograd_function():
        return record(called, for_outer_transforms, arrays)
