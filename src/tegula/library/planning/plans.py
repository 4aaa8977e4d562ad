"""What an op does for one set of shapes, strides and types: the arrays to allocate and the kernels to launch.

An op's planner fills a plan, once. Running the plan again needs only the new addresses.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tegula.driver import Buffer, dlpack
from tegula.driver.cuda.device import CudaDevice
from tegula.driver.cuda.graphs import keep_for_graph
from tegula.driver.streams import ENTERED
from tegula.errors import DtypeError, LaunchError, OptionError, ShapeError
from tegula.ir.types import I32, Scalar, Shape
from tegula.library.costs import configurations
from tegula.library.costs.problems import Choice, Problem
from tegula.library.planning.operands import Operand, Result
from tegula.library.planning.workspaces import result_in, workspace_in
from tegula.runtime import arrays as adapters
from tegula.runtime.arguments import Int64, Multiple
from tegula.runtime.arrays import ArrayView
from tegula.runtime.config import Config
from tegula.runtime.devices import device_of
from tegula.runtime.launch.interface import plan_of
from tegula.runtime.launch.plan import ReadyLaunch
from tegula.runtime.launch.warm import repeater
from tegula.runtime.observers import OBSERVED, STATE
from tegula.runtime.streams import stream_readers

_NEARLY_WIDE = range(2**31 - 2**20, 2**31)


class Tf32(NamedTuple):
    """Where the framework's own switches let float32 be multiplied as tf32."""

    products: bool
    convolutions: bool


FULL_FLOAT32 = Tf32(products=False, convolutions=False)


def check_config(config: Any, names: Sequence[str]) -> None:
    """For shape inference. A Config may set the constexprs in `names`."""
    if config is None or (isinstance(config, str) and config == "tune"):
        return
    if not isinstance(config, Config):
        raise OptionError(f"config must be None, 'tune' or a tegula.Config, not {config!r}")
    if unknown := config.kwargs.keys() - {*names, "persistent"}:
        raise OptionError(f"a config sets {', '.join(names)} or persistent, not {min(unknown)}")
    for name, value in config.kwargs.items():
        if name in names and (type(value) is not int or value < 1):
            raise OptionError(f"the config's {name} must be a positive integer, not {value!r}")


def _filled(part: Any, arrays: Sequence[Any]) -> Any:
    if isinstance(part, Operand):  # as a view, so that the rest of its storage does not count
        return adapters.view_of(arrays[part.slot], part.name)
    return part and tuple(_filled(each, arrays) for each in part)


def _widened(part: Any) -> Any:
    """A size just under 2^31 would wrap where a kernel rounds it up to whole tiles."""
    if isinstance(part, tuple):
        return getattr(part, "_make", tuple)(map(_widened, part))
    return Int64(part) if type(part) in (int, Multiple) and int(part) in _NEARLY_WIDE else part


@dataclass
class Step:
    """One launch. A kernel takes its arrays first, singly or in tuples, so its other numbers never change."""

    kernel: Any
    grid: tuple[int, ...]
    arrays: tuple[Any, ...]
    others: tuple[Any, ...]
    keywords: dict[str, Any]
    repeat: Callable[[int, list[int]], None] | None = None  # takes the stream and every slot's address

    def arguments(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        return *_filled(self.arrays, arrays), *self.others

    def ready(self, arrays: Sequence[Any], stream: int) -> ReadyLaunch:
        return plan_of(self.kernel, self.grid, self.arguments(arrays), self.keywords | {"stream": stream}).ready()

    def remember(self, ready: ReadyLaunch) -> None:
        slots = [each.slot for part in self.arrays for each in ([part] if isinstance(part, Operand) else part or ())]
        self.repeat = repeater(ready, slots)


class Plan:
    """Slots number the given inputs, then the outputs, then whatever the plan allocates, and from the end its tables.

    It keeps none of the caller's arrays alive.
    """

    def __init__(self, op: str, views: dict[str, ArrayView | None], inputs: int, tf32: Tf32, rank: int) -> None:
        present = {name: view for name, view in views.items() if view}
        first = next(iter(present.values()))
        operands = [
            view and Operand(slot, name, view.element, view.shape, view.strides, view.address % 16 == 0)
            for slot, (name, view) in enumerate(views.items())
        ]
        addresses = [view.address if view else 0 for view in views.values()]
        self.op = op
        self.tf32 = tf32
        self.device = device_of(present)
        # A CPU's threads may change, and another tile is then the best.
        self.processors_now = getattr(self.device, "threads_in_use", self.device.processors.__index__)
        self.processors = self.processors_now()
        self.on_gpu = self.device.target.startswith("sm_")
        self.home = first.device  # None for the host's memory
        self.stream, self._library_stream = stream_readers(present.values())
        self.inputs: list[Any] = operands[:inputs]
        self.outputs: list[Any] = operands[inputs:]  # the caller's arrays for the results, if it gave any
        self.results: list[Operand] = []
        self.steps: list[Step] = []
        self.candidates: list[Choice] = []  # those worth timing, if the caller asked for tuning
        self._rank = rank
        self._result_slots = slice(0)  # they follow one another
        self._operands: list[Any] = operands  # by slot
        self._allocations: list[Callable[[], Any]] = []
        self._tables: list[Any] = []
        self._stores: list[dict[Any, Any]] = []  # which keeps them alive
        self._hazards = _hazards(list(views.values()), inputs)
        # Whether an output's span met another array's in the call that was planned for.
        self.spans_met = any(
            least < addresses[slot] - addresses[other] < greatest for slot, other, least, greatest in self._hazards
        )
        self._apart: dict[tuple[int, int], int] = {}  # the latest distance at which two outputs shared no element
        self._like = adapters.view_of(first.adapter.empty(first, (0,), first.element), "result")
        self._address_of = self._like.adapter.address
        self._on_gpu_buffers = isinstance(self.home, CudaDevice) and isinstance(self._like.owner, Buffer)
        self._repeatable = STATE.mode is not OBSERVED and not self.device.needs_arrays

    def allocate(self, name: str, shape: Sequence[int], element: Scalar, order: Shape | None = None) -> Operand:
        """A new array for each run, with its axes stored in `order`."""
        adapter = self._like.adapter
        strides = Result(tuple(shape), element, order).strides
        if order:
            self._allocations.append(adapter.strided_allocator(self._like, tuple(shape), element, strides))
        else:
            self._allocations.append(adapter.allocator(self._like, tuple(shape), element))
        self._operands.append(Operand(len(self._operands), name, element, tuple(shape), strides))
        return self._operands[-1]

    def table(self, name: str, make: Callable[[], np.ndarray], store: dict[Any, Any], element: Scalar = I32) -> Operand:
        """Constant integers in the operands' memory. Plans that share a store share its tables, by name."""
        device = self.home
        if (name, device) not in store:
            if device and device.is_capturing(self.stream()):
                raise LaunchError(f"{name} cannot be uploaded in a graph capture. Call the op once before.")
            values = np.ascontiguousarray(make(), element.numpy)
            store.setdefault((name, device), Buffer.from_numpy(values, device) if device else values)
        table = store[name, device]
        self._tables.insert(0, table)
        self._stores.append(store)
        return Operand(-len(self._tables), name, element, table.shape, dlpack.row_major_strides(table.shape))

    def add_result(self, result: Result) -> None:
        """The op's next result is the caller's array if there is one, and otherwise a new one."""
        out = self.outputs[len(self.results)] if self.outputs else self.allocate("the result", *result)
        if out.shape != result.shape:
            raise ShapeError(f"{out} cannot hold a result of shape {result.shape}")
        if out.element != result.element:
            raise DtypeError(f"{out.name} is {out.element.numpy}, but the result is {result.element.numpy}")
        if out.overlaps_itself:
            raise ShapeError(f"{out} has strides {out.strides}, so its elements overlap. Pass a plain array.")
        self.results.append(out)
        self._result_slots = slice(self.results[0].slot, out.slot + 1)

    def choose(self, problem: Problem, config: Any, slices: int | None) -> Choice:
        """The tile and the slices of K, as the op's `config` asks."""
        choice = self.pick(configurations.ranked(problem, self.device, slices), config)
        return choice._replace(slices=slices or choice.slices)

    def pick(self, ranked: list[Choice], config: Any) -> Choice:
        """One of the candidates, or the first with what a Config sets."""
        if config is None:
            return ranked[0]
        if not isinstance(config, Config):
            self.candidates = ranked
            return ranked[self._rank]
        given = config.all_kwargs()
        slices = given.pop("SPLIT_K", 1)
        return Choice(ranked[0].keywords | given, slices)

    def launch(
        self, kernel: Any, grid: tuple[int, ...], arrays: tuple[Any, ...], *others: Any, **keywords: Any
    ) -> None:
        if self.on_gpu:
            keywords |= {"launch_pdl": True, "binding_hints": True}
        if math.prod(grid):
            self.steps.append(Step(kernel, grid, arrays, _widened(others), keywords))

    def overwrites_inputs(self, addresses: list[int]) -> bool:
        """Whether an output's span meets an input's. Outputs that share an element are an error."""
        meets_input = False
        for slot, other, least, greatest in self._hazards:
            distance = addresses[slot] - addresses[other]
            if not least < distance < greatest:
                continue
            if other < self.outputs[0].slot:
                meets_input = True
            elif self._apart.get((slot, other)) != distance:
                one, two = self._operands[other], self._operands[slot]
                if one.shares_bytes(two, distance):
                    how = "overlap" if distance else "are the same memory"
                    raise LaunchError(f"{self.op}: {one.name} and {two.name} {how}. Pass separate arrays.")
                self._apart[slot, other] = distance
        return meets_input

    def ready(self, arrays: Sequence[Any]) -> list[ReadyLaunch]:
        """The launches, compiled and with workspaces of their own, to be timed."""
        stream = self.stream()
        arrays = [*arrays, *(result_in(stream, self._like, allocate) for allocate in self._allocations), *self._tables]
        return [step.ready(arrays, stream) for step in self.steps]

    def run(self, given: Sequence[Any], addresses: list[int], is_allocated: bool = False) -> list[Any]:
        """Launches on arrays like those that were planned for, and gives the results. `addresses` is used up."""
        stream = self.stream() if ENTERED else self._library_stream()
        arrays = [*given]
        if self._allocations and not is_allocated:
            if self._on_gpu_buffers or (ENTERED and stream != self._library_stream()):
                return self._run_beside_library(arrays, addresses, stream)
            for allocate in self._allocations:
                array = allocate()
                arrays.append(array)
                addresses.append(self._address_of(array))
        if STATE.mode is OBSERVED:
            for array in arrays[len(arrays) - len(self._allocations) :]:
                adapters.announce(array)
        if self._tables:
            arrays += self._tables
            addresses += [table.address if isinstance(table, Buffer) else table.ctypes.data for table in self._tables]
            if stream and isinstance(self.home, CudaDevice) and self.home.is_capturing(stream):
                keep_for_graph(self.home, stream, self._tables)
        for step in self.steps:
            if step.repeat:
                step.repeat(stream, addresses)
                continue
            ready = step.ready(arrays, stream)
            ready.run_observed()
            if self._repeatable:
                step.remember(ready)
        return arrays[self._result_slots]

    def _run_beside_library(self, arrays: list[Any], addresses: list[int], stream: int) -> list[Any]:
        """`run`, where no library's allocator follows the stream."""
        assert isinstance(self.home, CudaDevice)
        with ExitStack() as stack:
            for operand, allocate in zip(self._operands[len(arrays) :], self._allocations, strict=True):
                if operand in self.results:
                    array = result_in(stream, self._like, allocate)
                    addresses.append(self._address_of(array))
                else:
                    array = stack.enter_context(workspace_in(stream, self.home, operand.shape, operand.element))
                    addresses.append(array.address)
                arrays.append(array)
            return self.run(arrays, addresses, is_allocated=True)


def _hazards(views: Sequence[ArrayView | None], inputs: int) -> list[tuple[int, int, int, int]]:
    """An output's slot, an earlier array's, and the open range of distances between them at which their spans meet."""
    extents = {
        slot: [end - view.address for end in view.span] for slot, view in enumerate(views) if view and all(view.shape)
    }
    return [
        (slot, other, other_low - high, other_high - low)
        for slot, (low, high) in extents.items()
        for other, (other_low, other_high) in extents.items()
        if inputs <= slot and other < slot
    ]
