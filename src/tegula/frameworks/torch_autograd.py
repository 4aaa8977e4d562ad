"""Gives the ops' gradient rules to PyTorch's autograd. One function serves every op."""

from collections.abc import Sequence
from typing import Any

import torch

from tegula.errors import LaunchError
from tegula.ops.calls import Op, call
from tegula.ops.gradients import RULES, Backward


class _Torch:
    def ones(self, shape: Sequence[int], like: Any) -> Any:
        return like.new_ones(shape)

    def convert(self, array: Any, dtype: str) -> Any:
        return array.to(getattr(torch, dtype))


class TegulaOp(torch.autograd.Function):
    @staticmethod
    def forward(op: Op, options: Any, *inputs: Any) -> tuple[Any, ...]:
        return tuple(call(op, inputs, options.value))

    @staticmethod
    def setup_context(context: Any, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        op, options, *inputs = arguments
        context.op, context.options, context.count = op, options.value, len(inputs)
        kept = results if op in RULES and RULES[op].needs_results(options.value) else ()
        context.save_for_backward(*inputs, *kept)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        if context.op not in RULES:
            raise LaunchError(f"{context.op.name} cannot be differentiated again. Apply the activation in PyTorch.")
        saved, count, wanted = context.saved_tensors, context.count, context.needs_input_grad[2:]
        gradients = tuple(gradient.resolve_neg() for gradient in gradients)
        given = Backward(_Torch(), saved[:count], context.options, saved[count:], gradients, wanted)
        return None, None, *RULES[context.op].backward(given)

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> None:
        raise LaunchError(f"{context.op.name} has no forward-mode derivative. Use reverse mode.")


class _Opaque:
    """Keeps torch.func from taking the options apart as it does tuples."""

    def __init__(self, value: tuple[Any, ...]) -> None:
        self.value = value


def apply(op: Op, inputs: Sequence[Any], options: tuple[Any, ...]) -> list[Any]:
    for name, array in zip(op.names(options), inputs, strict=False):
        if array is not None and not isinstance(array, torch.Tensor):
            raise LaunchError(
                f"{op.name}: {name} is a {type(array).__name__}, but another operand needs a gradient. "
                "Make them all tensors."
            )
    return list(TegulaOp.apply(op, _Opaque(options), *inputs))
