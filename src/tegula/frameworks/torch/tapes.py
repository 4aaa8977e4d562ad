"""Runs a product's gradient rule once for each set of shapes and types, and from then on only the steps that it took.

A rule's own Python takes the host longer than its launches, and a small model's step is bound by the host.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from typing import Any

import torch

from tegula.frameworks.graphs import Call
from tegula.library.operators import OPERATORS, Operator
from tegula.library.planning.arithmetic import element_named
from tegula.library.shape_inference import ArrayType, infer_results

TensorType = tuple[Sequence[int], torch.dtype]


@dataclass
class _Traced:
    """What the rule gets in place of a tensor."""

    tape: "Tape"
    place: int
    shape: Sequence[int]
    dtype: torch.dtype

    def reshape(self, *sides: Any) -> "_Traced":
        shape = tuple(sides[0] if isinstance(sides[0], Sequence) else sides)
        return self.tape.add(lambda array: [array.reshape(*shape or [()])], self, [(shape, self.dtype)])[0]


class Tape:
    """The rule's framework while it is traced. Place 0 holds None, and each step adds its results to the places."""

    def __init__(
        self, framework: Any, call: Call, types: Sequence[TensorType | None], wanted: Sequence[bool], widens: bool
    ) -> None:
        """`types` are those of the inputs, any saved result, and its gradient."""
        self._framework = framework
        self._steps: list[tuple[Callable[[Any], Sequence[Any]], itemgetter[Any]]] = []
        self._count = len(types) + 1
        *saved, gradient = (each and _Traced(self, place, *each) for place, each in enumerate(types, 1))
        found = call.backward(self, saved[: len(wanted)], saved[len(wanted) :], [gradient], wanted, widens)
        self._pick_found = _picker(found)

    def run(self, *tensors: Any) -> Sequence[Any]:
        places = [None, *tensors]
        for step, pick in self._steps:
            places += step(pick(places))
        return self._pick_found(places)

    def add(self, step: Callable[[Any], Sequence[Any]], given: Any, results: Sequence[TensorType]) -> list[_Traced]:
        """The step is given one tensor, or a tuple of several."""
        self._steps.append((step, itemgetter(given.place) if isinstance(given, _Traced) else _picker(given)))
        first = self._count
        self._count += len(results)
        return [_Traced(self, place, *each) for place, each in enumerate(results, first)]

    def call(self, name: str, inputs: Sequence[Any], options: Any) -> list[_Traced]:
        op = OPERATORS[name]
        types = [each and ArrayType(tuple(each.shape), element_named(each.dtype)) for each in inputs]
        results = infer_results(op, options, Call(op, options).inputs(types))
        call = self._framework.call_op
        described = [(each.shape, getattr(torch, each.element.numpy)) for each in results]
        return self.add(lambda tensors: call(op, tensors, options), inputs, described)

    def full(self, shape: Sequence[int], value: int, like: _Traced) -> _Traced:
        return self.add(lambda tensor: [self._framework.full(shape, value, tensor)], like, [(shape, like.dtype)])[0]

    def convert(self, array: _Traced, dtype: str) -> _Traced:
        if array.dtype is getattr(torch, dtype):
            return array
        described = array.shape, getattr(torch, dtype)
        return self.add(lambda tensor: [self._framework.convert(tensor, dtype)], array, [described])[0]

    def is_deterministic(self) -> bool:
        return True  # the switch may be on when the tape runs


def _picker(arrays: Sequence[_Traced | None]) -> "itemgetter[Any]":
    return itemgetter(*(array.place if array else 0 for array in arrays))


@lru_cache(1024)
def tape_for(
    framework: Any, op: Operator, options: Any, wanted: Sequence[bool], widens: bool, *types: TensorType | None
) -> Tape:
    return Tape(framework, Call(op, options), types, wanted, widens)
