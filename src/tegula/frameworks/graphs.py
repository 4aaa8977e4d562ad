"""An op's call as a node of a framework's graph: how to run it, infer its results, differentiate it and map it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from tegula.errors import LaunchError
from tegula.library.calls import run
from tegula.library.operators import Backward, Forward, Framework, MappingFramework, Operator
from tegula.library.planning.operands import Result
from tegula.library.rules import type_name
from tegula.library.shape_inference import ArrayType, cached_results, infer_results


class ForwardFramework(Framework, Protocol):
    def transpose(self, linear: Callable[..., Sequence[Any]], at: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
        """Applies the transpose of `linear` to arrays like those that it gives. It takes arrays like `at`.

        None stands for zero, in what `linear` gives, in `arrays` and in the answer.
        """


class Call(NamedTuple):
    """The arrays that go with it are the op's inputs without the absent ones."""

    op: Operator
    options: Any
    absent: tuple[int, ...] = ()  # the places of the inputs that are None

    @staticmethod
    def of(op: Operator, inputs: Sequence[Any], options: Any) -> "Call":
        return Call(op, options, tuple(place for place, array in enumerate(inputs) if array is None))

    @property
    def saves_results(self) -> bool:
        return self.op.saves_results(self.options)

    def inputs(self, arrays: Sequence[Any], filler: Any = None) -> list[Any]:
        """One item for each input of the op, with `filler` for those that are absent or were left off."""
        inputs = list(arrays)
        for place in self.absent:
            inputs.insert(place, filler)
        return inputs + [filler] * (len(self.op.input_names(self.options)) - len(inputs))

    def present(self, inputs: Sequence[Any], count: int) -> list[Any]:
        """The reverse of `inputs`, for a call with `count` arrays."""
        return [each for place, each in enumerate(inputs) if place not in self.absent][:count]

    def named(self, arrays: Sequence[Any], outputs: Sequence[Any] = ()) -> dict[str, Any]:
        return self.op.named(self.options, self.inputs(arrays), outputs)

    def run(self, arrays: Sequence[Any], outputs: Sequence[Any] = ()) -> list[Any]:
        return run(self.op, self.inputs(arrays), self.options, outputs)

    def results(self, arrays: Sequence[ArrayType], *, cached: bool = False) -> list[Result]:
        infer = cached_results if cached else infer_results
        return infer(self.op, self.options, tuple(self.inputs(arrays)))

    def backward(
        self, framework: Framework, arrays: Sequence[Any], results: Any, gradients: Any, wanted: Sequence[bool],
        widens: bool = False,
    ) -> list[Any]:  # fmt: skip
        """A gradient for each of the arrays that is wanted, and None for the others."""
        if self.op.gradient is None:
            raise self._no_gradient()
        results = results if self.saves_results else ()
        each_wanted = self.inputs(wanted, False)
        given = Backward(framework, self.inputs(arrays), self.options, results, gradients, each_wanted, widens)
        found = self.present(self.op.gradient(given), len(arrays))
        return [gradient if kept else None for gradient, kept in zip(found, wanted, strict=True)]

    def forward(
        self, framework: ForwardFramework, arrays: Sequence[Any], results: Sequence[Any], tangents: Sequence[Any]
    ) -> list[Any]:
        """Each result's tangent, given each array's. None stands for zero."""
        if all(tangent is None for tangent in tangents):
            return [None] * len(results)
        tangents = _typed_like(framework, tangents, arrays)
        if self.op.tangent:
            given = Forward(framework, self.op.name, self.inputs(arrays), self.options, results, self.inputs(tangents))
            return _typed_like(framework, self.op.tangent(given), results)
        if self.op.gradient is None:
            raise self._no_gradient()

        # The gradient rule is linear in the results' gradients, and its transpose is the tangent rule.
        def linear(*gradients: Any) -> list[Any]:
            return self.backward(framework, arrays, results, gradients, [each is not None for each in tangents])

        zeros = [framework.convert(framework.full(each.shape, 0, arrays[0]), type_name(each)) for each in results]
        try:
            return _typed_like(framework, framework.transpose(linear, zeros, tangents), results)
        except LaunchError as error:
            raise LaunchError(f"forward mode differentiates the gradient of {self.op.name}, but {error}") from None

    def batched(self, framework: MappingFramework, stacks: Sequence[Any], types: Sequence[ArrayType]) -> list[Any]:
        """The op's own rule for vmap. `types` are those of the stacks' slices."""
        assert self.op.batched
        shapes = [result.shape for result in self.results(types)]
        return self.op.batched(framework, self.inputs(stacks), self.options, shapes)

    def _no_gradient(self) -> LaunchError:
        return LaunchError(f"{self.op.name} has no gradient rule, so it cannot be differentiated")


def _typed_like(framework: Framework, tangents: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    """An array of integers has no tangent."""
    return [
        framework.convert(tangent, type_name(array)) if tangent is not None and "float" in type_name(array) else None
        for tangent, array in zip(tangents, arrays, strict=True)
    ]
