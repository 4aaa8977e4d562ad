"""Generates the function that a warm launch runs, for one *form* of arguments: their Python types and nesting.

It serves every call that the native function of `shortcuts.py` does not.

For `scale(x, y, n, BLOCK: tl.constexpr)` on tensors, where `y` is written, it is in outline

    def scale(grid, /, x, y, n, BLOCK, **options):
        if not (type(x) is Tensor and type(y) is Tensor and type(n) is int and ...):
            return switch(...)                     # to the launcher of another form
        p0 = x.data_ptr() ...
        key = (x.dtype, p0 & 15 == 0, ..., n == 1 or n & 15 == 0 and 2, BLOCK, s0 < e1 and s1 < e0)
        entry = table.get(key)
        if entry is None or not unchanged(...):    # if the kernel has read anything that can change
            return miss(...)                       # works the launch out, and fills the table
        launch(*sides, stream(), p0, p1, n)

The key must tell apart any two launches that `arguments.py` would specialise or refuse differently. No text of the
user's enters the source: parameters get their names after it is compiled.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tegula import language
from tegula.ir.types import I1, I32, I64, Element, Scalar
from tegula.language.source import SourceFunction
from tegula.runtime.arguments import MISSING, KernelParameter, integer_type
from tegula.runtime.arrays import adapter_for
from tegula.runtime.compile.descriptions import describe_constant
from tegula.runtime.descriptors import TensorDescriptor
from tegula.runtime.devices import ENVIRONMENT, INTERPRET
from tegula.runtime.launch.plan import LONGEST_SIDE, handing_over, sides_of, stream_handle
from tegula.runtime.observers import STATE
from tegula.runtime.tracers import untraced

_COMMON_OPTIONS = ("num_warps", "num_stages", "num_ctas")  # as parameters they cost less than in a dictionary
_MOST_INLINE_PAIRS = 64

_SOURCE = """\
def launcher(grid, /, {parameters}*extra, {common}**options):
    if extra or not ({tests}):
        return switch(grid, ({parameters}), extra, {options})
    try:
        {probes}
        key = ({key})
        entry = look_up(key)
    except Exception:
        key = entry = None
    if entry is None:
        return miss(grid, ({parameters}), {options}, key)
    launch, stream, compiled, past_guards, _, unchanged, notices = entry
    if unchanged and not unchanged({parameters}):
        return miss(grid, ({parameters}), {options}, key)
    if callable(grid):
        grid = grid({{{named}}})
    x = y = z = 1
    if type(grid) is tuple:
        rank = len(grid)
        if rank == 1:
            x, = grid
        elif rank == 2:
            x, y = grid
        elif rank == 3:
            x, y, z = grid
        else:
            x = 0
    else:
        x = 0
    if not (type(x) is type(y) is type(z) is int and 0 < x <= {longest} and 0 < y <= {longest} and 0 < z <= {longest}):
        x, y, z = sides_of(grid)
        if not x:
            return compiled
    for notice, place in notices:
        notice([{arrays}][place])
    if not launch(x, y, z, stream(), {numbers}):
        past_guards(x, y, z, stream(), {numbers})
    return compiled
"""


def form_of(value: Any) -> Any:
    kind = type(value)
    if isinstance(value, tuple):
        return kind, *map(form_of, value)
    if isinstance(value, TensorDescriptor):
        sequences = ((type(part), *map(type, part)) for part in (value.shape, value.strides))
        return kind, type(value.base), *sequences
    return (kind, form_of(value.value)) if isinstance(value, language.constexpr) else kind


def _wide_class(number: int) -> tuple[str, bool]:
    return f"{integer_type(number)} {number < 0}", number % 16 == 0


def _options_key(options: dict[str, Any]) -> tuple[Any, ...]:
    """A stream counts by its handle, which one object may change and many may share."""
    if options.get("stream") is not None:
        options = options | {"stream": stream_handle(options["stream"])}
    return tuple(options.items())


def _overlaps(*spans: tuple[int, int, int]) -> tuple[tuple[int, int], ...]:
    """Which of many spans overlap, found by sorting."""
    ordered, pairs = sorted(spans), []
    for place, (start, stop, first) in enumerate(ordered, 1):
        while place < len(ordered) and ordered[place][0] < stop:
            _, other_stop, second = ordered[place]
            if start < other_stop:
                pairs.append((first, second))
            place += 1
    return tuple(sorted(pairs))


class _Writer:
    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {}
        self.tests: list[str] = []
        self.probes: list[str] = []
        self.key: list[str] = []
        self.numbers: list[str] = []
        self.arrays: dict[int, str] = {}  # their variables, by their places among the numbers
        self.tells_stream = False

    def hold(self, value: Any) -> str:
        name = f"held{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def typed(self, source: str, value: Any) -> str:
        """Tests the value's type, and gives a variable that holds it."""
        name = source if source.isidentifier() else f"v{len(self.tests)}"
        self.tests.append(f"type({source if name == source else f'{name} := {source}'}) is {self.hold(type(value))}")
        return name

    def items(self, name: str, value: Sequence[Any]) -> list[tuple[str, Any]]:
        self.tests.append(f"len({name}) == {len(value)}")
        return [(f"{name}[{index}]", item) for index, item in enumerate(value)]

    def argument(self, parameter: KernelParameter, source: str, value: Any, constant: bool) -> None:
        name = self.typed(source, value)
        if isinstance(value, language.constexpr):
            self.argument(parameter, f"{name}.value", value.value, True)
        elif isinstance(value, tuple):
            for item in self.items(name, value):
                self.argument(parameter, *item, constant)
        elif constant or value is None or isinstance(value, SourceFunction):
            self.constant(name, value)
        elif isinstance(value, TensorDescriptor):
            self.array(self.typed(f"{name}.base", value.base), value.base)
            for part, element in ("shape", None), ("strides", I64):
                numbers = getattr(value, part)
                for item in self.items(self.typed(f"{name}.{part}", numbers), numbers):
                    self.integer(parameter, self.typed(*item), item[1], element, signed=part == "strides")
            self.key += [f"tuple({name}.block_shape)", f"{name}.padding"]
        elif adapter_for(type(value)):
            self.array(name, value)
        else:
            self.number(parameter, name, value)

    def constant(self, name: str, value: Any) -> None:
        if type(value) in (int, bool, str) or isinstance(value, language.dtype | np.integer):
            self.key.append(name)
        elif isinstance(value, float):
            self.key.append(f"({name} == {name} and {name} or repr({name}))")  # for NaN and the two zeros
        elif value is not None and type(value) is not type(MISSING):
            self.key.append(f"describe_constant({name})")

    def array(self, name: str, value: Any) -> None:
        adapter, index = adapter_for(type(value)), len(self.numbers)
        assert adapter
        names = {"address": f"p{index}", "start": f"s{index}", "size": f"n{index}", "view": f"w{index}"}
        names |= {"span": f"b{index}", "array": name, "adapter": self.hold(adapter)}
        self.namespace |= adapter.names
        self.probes += adapter.probe.format_map(names).split("\n")
        self.key += [adapter.key.format_map(names), f"(p{index} & 15 == 0 if p{index} else b{index} + 2)"]
        self.arrays[index] = name
        self.tells_stream |= adapter.is_told_stream
        self.numbers.append(f"p{index}")

    def number(self, parameter: KernelParameter, name: str, value: Any) -> None:
        element = parameter.element
        if element is I1 or (element is None and isinstance(value, bool | np.bool_)):
            self.numbers.append(name if type(value) is bool else f"bool({name})")
        elif element.is_float if element else isinstance(value, float | np.floating):
            self.numbers.append(name if type(value) is float else f"float({name})")
        else:
            self.integer(parameter, name, value, element)

    def integer(
        self, parameter: KernelParameter, name: str, value: Any, element: Element | None, signed: bool = True
    ) -> None:
        if type(value) is not int:
            self.probes.append(f"i{len(self.numbers)} = {name}.__index__() + 0")
            name = f"i{len(self.numbers)}"
        low, high = (element if isinstance(element, Scalar) else I32).limits
        facts = f"{name} == 1 or {name} & 15 == 0 and 2"
        if parameter.do_not_specialize or parameter.do_not_specialize_on_alignment:
            facts = "0" if parameter.do_not_specialize else f"{name} == 1"
        otherwise = "None" if element else f"wide_class({name})"
        self.key.append(f"(({facts}) if {low if signed else 0} <= {name} <= {high} else {otherwise})")
        self.numbers.append(name)

    def spans(self, written: frozenset[int]) -> None:
        """Adds to the key whether offsets are wide, and which storages overlap a written one."""
        if not self.arrays:
            return
        sizes = [f"n{index}" for index in self.arrays]
        halves = "".join(f"n{index} >> 31, b{index} >> 31, " for index in self.arrays)
        self.key.append(f"({' | '.join(sizes)}) >> 31 and ({halves})")
        pairs = [pair for pair in itertools.combinations(self.arrays, 2) if written.intersection(pair)]
        if len(pairs) > _MOST_INLINE_PAIRS:
            self.key.append(f"overlaps({', '.join(f'(s{i}, s{i} + n{i}, {i})' for i in self.arrays)})")
        elif pairs:
            self.probes += [f"e{index} = s{index} + n{index}" for index in self.arrays]
            tests = [f"s{i} < e{j} and s{j} < e{i}" for i, j in pairs]
            self.key.append(f"({' or '.join(tests)}) and ({', '.join(tests)},)")


def generate_launcher(
    name: str,
    parameters: Sequence[KernelParameter],
    values: Sequence[Any] | None,
    written: frozenset[int],
    **callbacks: Callable[..., Any],
) -> Callable[..., Any]:
    """The launcher for arguments of the form of `values`. Without any, it only binds arguments and switches.

    The callbacks are `switch`, `miss` and `look_up`.
    """
    writer, names = _Writer(), [parameter.name for parameter in parameters]
    if values is not None:
        for index, (parameter, value) in enumerate(zip(parameters, values, strict=True)):
            writer.argument(parameter, f"a{index}", value, parameter.is_constexpr)
        writer.spans(written)
    common = [option for option in _COMMON_OPTIONS if option not in names]
    context = ["state.mode", "environment(interpret)", "options_key(options) if options else None"]
    source = _SOURCE.format(
        parameters="".join(f"a{index}, " for index in range(len(names))),
        common="".join(f"{option}=None, " for option in common),
        options=f"dict(options, {', '.join(f'{option}={option}' for option in common)})",
        tests="False" if values is None else " and ".join(writer.tests) or "True",
        probes="\n        ".join(writer.probes),
        key=", ".join(writer.key + common + context),
        named=", ".join(f"{writer.hold(each)}: a{index}" for index, each in enumerate(names)),
        numbers=", ".join(writer.numbers),
        arrays="".join(f"{array}, " for array in writer.arrays.values()),
        longest=LONGEST_SIDE,
    )
    namespace = writer.namespace | callbacks
    namespace |= {"state": STATE, "environment": ENVIRONMENT.get, "interpret": INTERPRET, "sides_of": sides_of}
    namespace |= {"describe_constant": describe_constant, "wide_class": _wide_class, "overlaps": _overlaps}
    namespace["options_key"] = _options_key
    exec(compile(source, "<launcher>", "exec"), namespace)
    launcher = namespace["launcher"]
    variables = [each if each in common else f"<{each}>" for each in launcher.__code__.co_varnames]
    variables[1 : 1 + len(names)] = names
    launcher.__code__ = launcher.__code__.replace(co_varnames=tuple(variables))
    launcher.__defaults__ = tuple(parameter.default for parameter in parameters)
    launcher.__name__ = launcher.__qualname__ = name
    untraced(launcher)
    return _telling_stream(launcher, "stream" not in names) if writer.tells_stream else launcher


def _telling_stream(launcher: Callable[..., Any], has_option: bool) -> Callable[..., Any]:
    """`has_option` is false where `stream` is a parameter of the kernel."""

    @untraced
    def launch(grid: Any, /, *arguments: Any, **keywords: Any) -> Any:
        with handing_over((*arguments, *keywords.values()), keywords.get("stream") if has_option else None):
            return launcher(grid, *arguments, **keywords)

    return launch
