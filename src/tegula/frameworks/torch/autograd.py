"""Gives the ops' gradient and tangent rules to PyTorch's autograd."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._functorch.eager_transforms import enable_inplace_requires_grad
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from tegula.errors import LaunchError
from tegula.frameworks.graphs import Call
from tegula.frameworks.torch.operators import is_intercepting, is_transforming
from tegula.frameworks.torch.streams import converted, in_selected_stream
from tegula.frameworks.torch.tapes import tape_for
from tegula.library.operators import OPERATORS, Operator
from tegula.runtime import tracers

Node = tuple["TorchFramework", Operator, Any]  # and the options


class TorchFramework:
    def __init__(self, call: Callable[..., Sequence[Any]]) -> None:
        self.call_op = call

    def call(self, name: str, inputs: Sequence[Any], options: Any) -> list[Any]:
        return list(self.call_op(OPERATORS[name], inputs, options))

    def full(self, shape: Sequence[int], value: int, like: Any) -> Any:
        return in_selected_stream(like, lambda: like.new_ones(shape) if value else like.new_zeros(shape))

    def is_deterministic(self) -> bool:
        return torch.are_deterministic_algorithms_enabled()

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


@tracers.untraced
def _taped(node: Node, tensors: list[Any], wanted: Sequence[bool], widens: bool) -> Sequence[Any] | None:
    """The gradients, if a tape can give them. A product's rule reads nothing but shapes and types."""
    _, op, options = node
    if not (op.needs_sizes and op.bilinear(options)) or is_intercepting():
        return None
    try:
        types = [each if each is None else (each.shape, each.dtype) for each in tensors]
        tape = tape_for(*node, wanted, widens, *types)
    except TypeError:  # a symbolic size or an option has no hash
        return None
    return tape.run(*tensors)


class TegulaOp(torch.autograd.Function):
    """Gives results that have been computed already their gradients. Every eager call that needs those comes here."""

    @staticmethod
    def forward(context: Any, node: Node, results: list[Any], *inputs: Any) -> tuple[Any, ...]:
        _, op, options = node
        saved = (*inputs, *results) if op.saves_results(options) else inputs
        wanted = context.needs_input_grad[2:4]
        unread = None
        if False in wanted and op.bilinear(options):
            # No gradient needs the values of one factor, such as a frozen layer's input.
            place = 1 if wanted[1] else 0
            unread = place, inputs[place].shape, inputs[place].dtype
            saved = (*saved[:place], None, *saved[place + 1 :])
        context.recorded = node, unread
        context.to_save = saved  # all that `save_for_backward` does
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: Any, widens: bool = False) -> tuple[Any, ...]:
        node, unread = context.recorded
        saved = list(context.saved_tensors)
        if unread:
            place, shape, dtype = unread
            saved[place] = torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=gradients[0].device)
        wanted = context.needs_input_grad[2:]
        stored = list(map(_stored, gradients))
        with torch._C._DisableAutocast():  # a rule chooses its own types
            found = _taped(node, saved + stored, wanted, widens)
            if found is None:
                framework, op, options = node
                found = Call(op, options).backward(
                    framework, saved[: len(wanted)], saved[len(wanted) :], stored, wanted, widens
                )
        return None, None, *found


class TegulaAutocastOp(torch.autograd.Function):
    """The same for a float32 weight that autocast has narrowed. A rule that widens its gradient saves a cast.

    The copy is what is saved, and second derivatives reach the weight through the copy's own history.
    """

    @staticmethod
    def forward(context: Any, node: Node, made: tuple[list[Any], Any], *inputs: Any) -> tuple[Any, ...]:
        results, copy = made
        return TegulaOp.forward(context, node, results, inputs[0], copy, *inputs[2:])

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        _, _, first, weight, *others = TegulaOp.backward(context, *gradients, widens=True)
        return None, None, first, weight if weight is None else converted(weight, torch.float32), *others


class TegulaDualOp(torch.autograd.Function):
    """The same with tangents too, for the operator."""

    @staticmethod
    def forward(context: Any, node: Node, results: list[Any], *inputs: Any) -> tuple[Any, ...]:
        _, op, options = node
        context.device = inputs[0].device
        context.described = [_Described(result.shape, result.dtype) for result in results]
        context.save_for_forward(*inputs, *(results if op.saves_results(options) else ()))
        context.set_materialize_grads(False)  # a tangent of zeros would cost a product
        return TegulaOp.forward(context, node, results, *inputs)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        return TegulaOp.backward(context, *_filled(context, gradients))

    @staticmethod
    def jvp(context: Any, _node: None, _results: None, *tangents: Any) -> tuple[Any, ...]:
        (framework, op, options), _ = context.recorded
        count = len(tangents)
        # PyTorch turns forward mode off here, which would drop the outer tangents of jacfwd(jacfwd(f)).
        with forward_ad._set_fwd_grad_enabled(True), torch._C._DisableAutocast():
            saved = [x if x is None else forward_ad.unpack_dual(x, level=0).primal for x in context.saved_tensors]
            given = [None if each is None or each._is_zerotensor() else _stored(each) for each in tangents]
            found = Call(op, options).forward(framework, saved[:count], saved[count:] or context.described, given)
            return tuple(each if each.is_floating_point() else None for each in _filled(context, found))


def _filled(context: Any, derivatives: Sequence[Any]) -> list[Any]:
    """The results' gradients or tangents, with zeros for None."""
    pairs = zip(derivatives, context.described, strict=True)
    return [torch.zeros(shape, dtype=dtype, device=context.device) if x is None else x for x, (shape, dtype) in pairs]


# Function.apply would go through all of torch.func's transforms again, and is slower. Its base records one.
record = super(torch.autograd.Function, TegulaOp).apply
record_past_cast = super(torch.autograd.Function, TegulaAutocastOp).apply


def record_in_operator(node: Node, results: list[Any], *inputs: Any) -> list[Any]:
    """`record` for an operator's autograd kernel, which torch.func calls once for each transform that is active."""
    with enable_single_level_autograd_function():
        return list(super(torch.autograd.Function, TegulaDualOp).apply(node, results, *inputs))
