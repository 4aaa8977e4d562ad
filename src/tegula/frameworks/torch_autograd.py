"""Gives the ops' gradient rules to PyTorch's autograd. The same two functions serve every op, eager or in a graph."""

from collections.abc import Sequence
from typing import Any

import torch

from tegula.errors import LaunchError
from tegula.ops.portable import Call


class _Torch:
    def ones(self, shape: Sequence[int], like: Any) -> Any:
        return like.new_ones(shape)

    def convert(self, array: Any, dtype: str) -> Any:
        wanted = getattr(torch, dtype)
        return array if array.dtype is wanted else array.to(wanted)


def save(context: Any, called: Call, arrays: Sequence[Any], results: Sequence[Any]) -> None:
    context.called = called
    context.save_for_backward(*arrays, *(results if called.needs_results else ()))


def backward(context: Any, gradients: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    saved, gradients = context.saved_tensors, [gradient.resolve_neg() for gradient in gradients]
    with torch._C._DisableAutocast():  # a rule chooses its own types
        return context.called.backward(_Torch(), saved[: len(wanted)], saved[len(wanted) :], gradients, wanted)


class TegulaOp(torch.autograd.Function):
    """The call comes in a closure, since torch.func would take a tuple apart."""

    @staticmethod
    def forward(context: Any, call_of: Any, *arrays: Any) -> tuple[Any, ...]:
        results = tuple(call_of().run(arrays))
        save(context, call_of(), arrays, results)
        return results

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        return None, *backward(context, gradients, context.needs_input_grad[1:])

    @staticmethod
    def jvp(context: Any, *tangents: Any) -> None:
        raise LaunchError(f"{context.called.op.name} has no forward-mode derivative. Use reverse mode.")


class TransformedOp(TegulaOp):
    """The form that torch.func asks for. It is slower, since PyTorch inspects its signature on every call."""

    @staticmethod
    def forward(call_of: Any, *arrays: Any) -> tuple[Any, ...]:  # type: ignore[override]
        return tuple(call_of().run(arrays))

    @staticmethod
    def setup_context(context: Any, arguments: Sequence[Any], results: Sequence[Any]) -> None:
        save(context, arguments[0](), arguments[1:], results)

    @staticmethod
    def vmap(batch: Any, axes: Sequence[int | None], call_of: Any, *arrays: Any) -> tuple[Any, ...]:
        if not batch.batch_size:
            raise LaunchError(f"{call_of().op.name} cannot be mapped over an axis of size 0")
        pairs = zip(arrays, axes[1:], strict=True)
        slices = ([x] * batch.batch_size if axis is None else x.unbind(axis) for x, axis in pairs)
        results = tuple(map(torch.stack, zip(*map(call_of().run, zip(*slices, strict=True)), strict=True)))
        return results, (0,) * len(results)
