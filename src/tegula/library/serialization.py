"""An op's call as a line of text, which a framework's graph can hold, and all that a graph needs to do with it.

    {"version": 1, "op": "dot", "absent": [2], "options": [false, true, null, null, null, null, null]}

The text is JSON and holds no code. The arrays that go with it are the op's inputs without the absent ones.
"""

import json
import numbers
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

import tegula.language as tl
from tegula.errors import FormatError, LaunchError
from tegula.ir.types import Scalar
from tegula.library.blocksparse.layouts import Layout
from tegula.library.gradients import RULES, Backward, Framework, type_name
from tegula.library.planning.calls import OPS, Op, call
from tegula.library.planning.plans import OptionError
from tegula.library.tangents import TANGENTS, Forward, ForwardFramework
from tegula.runtime.arrays import Adapter, adapter_for
from tegula.runtime.config import Config

VERSION = 1


def plain(value: Any) -> Any:
    """An option as JSON's values. A type of element becomes its name."""
    # torch.compile traces this, and that of PyTorch 2.9 cannot follow a union of types.
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, Layout):
        return {"layout": list(value)}
    if isinstance(value, (tuple, list)):
        return list(map(plain, value))
    if isinstance(value, Config) and not (value.pre_hook or value.ir_override):
        launch = value.num_warps, value.num_stages, value.num_ctas, value.maxnreg, value.persistent
        return {"config": plain([sorted(value.kwargs.items()), *launch])}
    if isinstance(value, np.generic) and not isinstance(item := value.item(), np.generic):
        return plain(item)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, tl.dtype) and isinstance(value.element, Scalar):
        return value.element.numpy
    if type(value).__name__ == "SymInt":
        return int(value)
    if type(value).__name__ in ("dtype", "DType") or isinstance(value, np.dtype):
        return getattr(value, "name", str(value).removeprefix("torch."))
    if isinstance(value, type) and np.dtype(value) != object:
        return np.dtype(value).name
    raise OptionError(
        f"an option cannot be a {type(value).__name__}. "
        "Pass None, a number, a string, a type of element, a Config without hooks, or a tuple of these."
    )


def restored(value: Any) -> Any:
    match value:
        case list():
            return tuple(map(restored, value))
        case {"layout": fields}:
            return Layout(*fields)
        case {"config": [constexprs, *launch, persistent]}:
            return Config(dict(restored(constexprs)), *launch[:4], persistent=persistent)
    return value


def _typed_like(framework: Framework, tangents: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    """An array of integers has no tangent."""
    pairs = zip(tangents, map(type_name, arrays), strict=True)
    return [framework.convert(x, dtype) if x is not None and "float" in dtype else None for x, dtype in pairs]


class Call(NamedTuple):
    op: Op
    options: tuple[Any, ...]
    absent: tuple[int, ...]  # the places of the inputs that are None

    def inputs(self, arrays: Sequence[Any], filler: Any = None) -> list[Any]:
        inputs = list(arrays)
        for place in self.absent:
            inputs.insert(place, filler)
        return inputs

    def run(self, arrays: Sequence[Any], outputs: Sequence[Any] = ()) -> list[Any]:
        return call(self.op, self.inputs(arrays), self.options, outputs)

    @property
    def needs_results(self) -> bool:
        return self.op in RULES and RULES[self.op].needs_results(self.options)

    def unread(self, wanted: Sequence[bool]) -> list[int]:
        """The places of the factors of which `backward` uses only the shape and type, as a frozen layer's input."""
        if all(wanted[:2]) or not (self.op in RULES and RULES[self.op].bilinear(self.options)):
            return []
        return [place for place in (0, 1) if not wanted[1 - place]]

    def backward(
        self, framework: Framework, arrays: Sequence[Any], results: Any, gradients: Any, wanted: Sequence[bool]
    ) -> list[Any]:
        """A gradient for each of the arrays that is wanted, and None for the others."""
        self._require_rule()
        results, asked = results if self.needs_results else (), self.inputs(wanted, False)
        given = Backward(framework, self.inputs(arrays), self.options, results, gradients, asked)
        found = enumerate(zip(RULES[self.op].backward(given), asked, strict=True))
        return [gradient if kept else None for place, (gradient, kept) in found if place not in self.absent]

    def forward(
        self, framework: ForwardFramework, arrays: Sequence[Any], results: Sequence[Any], tangents: Sequence[Any]
    ) -> list[Any]:
        """Each result's tangent, given each array's. None stands for zero."""
        if all(tangent is None for tangent in tangents):
            return [None] * len(results)
        tangents = _typed_like(framework, tangents, arrays)
        if self.op in TANGENTS:
            given = Forward(framework, self.op, self.inputs(arrays), self.options, results, self.inputs(tangents))
            found = TANGENTS[self.op](given)
        else:
            found = self._transposed_gradient(framework, arrays, results, tangents)
        return _typed_like(framework, found, results)

    def _transposed_gradient(
        self, framework: ForwardFramework, arrays: Sequence[Any], results: Sequence[Any], tangents: Sequence[Any]
    ) -> list[Any]:
        self._require_rule()
        wanted = [tangent is not None for tangent in tangents]
        zeros = [framework.convert(framework.zeros(each.shape, arrays[0]), type_name(each)) for each in results]

        def linear(*gradients: Any) -> list[Any]:
            return self.backward(framework, arrays, results, gradients, wanted)

        try:
            return framework.transpose(linear, zeros, tangents)
        except LaunchError as error:
            raise LaunchError(f"forward mode differentiates the gradient of {self.op.name}, but {error}") from None

    def _require_rule(self) -> None:
        if self.op not in RULES:
            raise LaunchError(f"{self.op.name} has no gradient rule, so it cannot be differentiated")


def encode(op: Op, inputs: Sequence[Any], options: tuple[Any, ...]) -> str:
    """Of the inputs, only which are None matters."""
    absent = [place for place, array in enumerate(inputs) if array is None]
    try:
        return json.dumps({"version": VERSION, "op": op.name, "absent": absent, "options": plain(options)})
    except OptionError as error:
        raise OptionError(f"{op.name}: {error}") from None


@lru_cache(1024)
def _parsed(text: str | bytes) -> tuple[str, tuple[Any, ...], tuple[int, ...]]:
    try:
        fields = json.loads(text)
        if fields["version"] != VERSION:
            raise FormatError(f"this call of an op has format {fields['version']!r}, not {VERSION}. Upgrade Tegula.")
        return str(fields["op"]), tuple(restored(fields["options"])), tuple(sorted(map(int, fields["absent"])))
    except (KeyError, RecursionError, TypeError, ValueError):
        raise FormatError(f"{text[:80]!r} does not spell a call of an op") from None


def decode(text: str | bytes) -> Call:
    name, options, absent = _parsed(text)
    if name not in OPS:
        raise FormatError(f"no op is called {name!r}. Import the module that defines it.")
    return Call(OPS[name], options, absent)


def check_immutable(
    adapter: Adapter, op: Op, inputs: Sequence[Any], options: Any, outputs: Any, home: Callable[[Any], str | None]
) -> list[Any]:
    """The arrays of a call in a framework that never changes one. `home` names an array's device, if that is fixed."""
    if outputs:
        raise LaunchError(f"{op.name}: {adapter.framework}'s arrays cannot be written into. Leave `out` out.")
    arrays, homes = [], {}
    for name, array in zip(op.names(options), inputs, strict=False):
        if array is None and name in op.optional:
            continue
        if adapter_for(type(array)) is not adapter:
            raise LaunchError(f"{op.name}: {name} is a {type(array).__name__}, not an array of {adapter.framework}")
        arrays.append(array)
        if place := home(array):
            homes[place] = f"{name} is on {place}"
    if len(homes) > 1:
        raise LaunchError(f"{op.name}: {', but '.join(homes.values())}. Move them to one device.")
    return arrays
