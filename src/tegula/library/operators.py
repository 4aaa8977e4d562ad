"""The declaration of an op. Every framework, both modes of differentiation, vmap and sharding work from it alone.

    SCALE = Operator("scale", ("x",), ScaleOptions, infer=like_first_input, planner=plan_scale, gradient=scale_gradient)

`infer` checks the operands and gives the results' shapes, `planner` lists the launches, and `gradient` calls further
ops through the framework that it is handed. Their errors need not name the op, since its name is put before them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from tegula.errors import TegulaError
from tegula.library.planning.operands import Result
from tegula.library.planning.plans import Plan

OPERATORS: dict[str, "Operator"] = {}  # by name, which is how rules and stored graphs refer to them
Names = Sequence[str] | Callable[[Any], Sequence[str]]  # a function is given the options


class Framework(Protocol):
    """All that a rule may do with arrays, besides `shape`, `dtype` and `reshape`, which frameworks spell alike."""

    def call(self, name: str, inputs: Sequence[Any], options: Any) -> list[Any]:
        """The results of the op of that name, differentiably."""

    def full(self, shape: Sequence[int], value: int, like: Any) -> Any:
        """A new array of zeros or ones, with the type and the device of `like`."""

    def convert(self, array: Any, dtype: str) -> Any:
        """The array with elements of the type of that name, differentiably."""

    def is_deterministic(self) -> bool:
        """Whether every run must give the same bits. Only a framework with a switch for that may say no."""


class MappingFramework(Framework, Protocol):
    """One that has vmap. Its arrays can also be indexed."""

    def broadcast(self, array: Any, shape: Sequence[int]) -> Any: ...


class Backward(NamedTuple):
    """What a gradient rule is given. It returns a gradient for each input that is wanted, and anything for the rest."""

    framework: Framework
    inputs: Sequence[Any]
    options: Any
    results: Sequence[Any]  # empty unless the op saves them
    gradients: Sequence[Any]  # one for each result
    wanted: Sequence[bool]  # one for each input
    # Whether the second input is a narrow copy of float32. A rule may then save a cast, by giving its gradient in that.
    widens: bool = False


class Forward(NamedTuple):
    """What a tangent rule is given. It returns each result's tangent in any type, or None where that is zero."""

    framework: Framework
    name: str
    inputs: Sequence[Any]
    options: Any
    results: Sequence[Any]  # they have only `shape` and `dtype`, unless the op saves them
    tangents: Sequence[Any]  # one for each input, in its type, or None for zero. Not all are None


class Axes(NamedTuple):
    """Names for the first axes of each array, as in einsum: `Axes(["mk", "kn"], "mn")`.

    The op may run on slices along any one name. If the results lack that name, the slices' results are added up.
    An axis with no name, or with the name None, stays whole. A name may have a smaller size in some arrays, where each
    index stands for a block of the others', as a head of keys does for a group of the queries' heads.
    """

    inputs: Sequence[Sequence[Any]]
    results: Sequence[Any]
    options: Any = None  # for a slice, if the call's own hold a size of the whole


class NoOptions(NamedTuple):
    pass


def always(options: Any) -> bool:
    return True


def never(options: Any) -> bool:
    return False


def like_first_input(inputs: Sequence[Any], outputs: Sequence[Any], options: Any) -> list[Result]:
    return [Result(inputs[0].shape, inputs[0].element)]


@dataclass(eq=False)
class Operator:
    name: str
    inputs: Names
    options: Callable[..., Any]  # a NamedTuple. Stored graphs hold it by position, so a new field goes last
    # From the input operands, the caller's outputs if there are any, and the options. A size may be symbolic, so this
    # keeps to arithmetic and comparisons.
    infer: Callable[[Sequence[Any], Sequence[Any], Any], Sequence[Result]]
    planner: Callable[[Plan, Any], None]
    optional: Sequence[str] = ()  # the inputs that may be None, or be left off the end
    outputs: Names = ("out",)

    gradient: Callable[[Backward], Sequence[Any]] | None = None
    saves_results: Callable[[Any], bool] = never
    # Whether each of the first two inputs is read only for the other's gradient, so that it need not always be saved.
    bilinear: Callable[[Any], bool] = never
    # Whether `gradient` computes with sizes, so that a graph which lacks some must put it off. If not, it is given the
    # framework's own arrays, and may use Python's operators on them.
    needs_sizes: bool = False
    tangent: Callable[[Forward], Sequence[Any]] | None = None  # without it, forward mode transposes `gradient`

    # From the options and the shapes of the inputs and the first result. Without it, sharded operands are gathered.
    axes: Callable[[Any, Sequence[Any], Any], Axes] | None = None
    # One call for all of vmap's axis. Without it, the op runs once for each index. It is given the framework, the
    # inputs, the options and the results' shapes. Each input has a new first axis, of size 1 where it is not mapped.
    batched: Callable[[MappingFramework, Sequence[Any], Any, Sequence[Any]], list[Any]] | None = None
    autocasts: bool = False  # whether PyTorch's autocast narrows the inputs that are not in `keeps_type`
    keeps_type: Sequence[str] = ()

    def __post_init__(self) -> None:
        OPERATORS[self.name] = self

    def input_names(self, options: Any) -> Sequence[str]:
        return self.inputs(options) if callable(self.inputs) else self.inputs

    def output_names(self, options: Any) -> Sequence[str]:
        return self.outputs(options) if callable(self.outputs) else self.outputs

    def named(self, options: Any, inputs: Sequence[Any], outputs: Sequence[Any] = ()) -> dict[str, Any]:
        """A call's arrays by their names, without the optional inputs that are absent."""
        given = zip(self.input_names(options), inputs, strict=False)
        named = {name: array for name, array in given if array is not None or name not in self.optional}
        return named | dict(zip(self.output_names(options) if outputs else (), outputs, strict=True))

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except TegulaError as error:
            error.args = (f"{self.name}: {error}",)
            raise
