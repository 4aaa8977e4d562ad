"""What an op does for one set of shapes, strides and types: the arrays to allocate and the kernels to launch.

An op's planner checks its operands and fills a plan, once. Running the plan again needs only the new addresses.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from tegula.driver import Buffer, dlpack
from tegula.driver.cuda.device import CudaDevice
from tegula.driver.cuda.graphs import keep_for_graph
from tegula.driver.streams import ENTERED
from tegula.errors import DtypeError, LaunchError, ShapeError, TegulaError
from tegula.ir.types import I32, Scalar, Shape
from tegula.library.costs import configurations
from tegula.library.costs.problems import Choice, Problem
from tegula.library.planning.operands import Operand
from tegula.library.planning.workspaces import result_in, workspace_in
from tegula.runtime import arrays as adapters
from tegula.runtime.arrays import ArrayView
from tegula.runtime.config import Config
from tegula.runtime.devices import device_of, stream_readers
from tegula.runtime.jit import plan_of
from tegula.runtime.launch.machine_code import quickened
from tegula.runtime.launch.plan import ReadyLaunch
from tegula.runtime.observers import OBSERVED, STATE
from tegula.runtime.tuning.timing import has_clock

_TILE = ("BLOCK_M", "BLOCK_N", "BLOCK_K")


class OptionError(TegulaError, ValueError):
    """An op does not know an option's value."""


def _filled(part: Any, arrays: Sequence[Any]) -> Any:
    if isinstance(part, Operand):  # as a view, so that the rest of its storage does not count
        return adapters.view_of(arrays[part.slot], part.name)
    return part and tuple(_filled(each, arrays) for each in part)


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
        launch, general = ready.compiled.launcher(ready.device), ready.compiled.general_launcher(ready.device)
        (x, y, z), others = ready.grid, ready.numbers[len(slots) :]

        def repeat(stream: int, addresses: list[int]) -> None:
            numbers = (x, y, z, stream, *[addresses[slot] for slot in slots], *others)
            if not launch(*numbers):
                general(*numbers)

        def quicken_and_repeat(stream: int, addresses: list[int]) -> None:
            nonlocal launch
            launch, self.repeat = quickened(launch), repeat
            repeat(stream, addresses)

        self.repeat = quicken_and_repeat


class Plan:
    """Slots number the inputs, then the outputs, then whatever the plan allocates, and from the end its tables.

    It keeps none of the caller's arrays alive.
    """

    def __init__(self, op: str, views: dict[str, ArrayView | None], inputs: int, rank: int = 0) -> None:
        present = {name: view for name, view in views.items() if view}
        first = next(iter(present.values()))
        self.op, self.device = op, device_of(present)
        self.processors, self.home = self.device.processors, first.device  # None for the host's memory
        self.permits_tf32 = any(view.adapter.permits_tf32(view.owner) for view in present.values())
        self.convolves_in_tf32 = any(view.adapter.convolves_in_tf32(view.owner) for view in present.values())
        operands = [
            view and Operand(slot, name, view.element, view.shape, view.strides, view.address % 16 == 0)
            for slot, (name, view) in enumerate(views.items())
        ]
        self.inputs: list[Any] = operands[:inputs]
        self.outputs: list[Any] = operands[inputs:]
        # Where each given array that has elements starts and ends, in bytes from its address.
        self.extents = {
            slot: (view.span[0] - view.address, view.span[1] - view.address)
            for slot, view in enumerate(views.values())
            if view and 0 not in view.shape
        }
        self.results: list[int] = []
        self.steps: list[Step] = []
        self.candidates: list[Choice] = []  # those worth timing, if the caller asked for tuning
        self._rank = rank
        self._apart: dict[tuple[int, int], int] = {}  # the latest distance at which two outputs were found to be
        self._orders: dict[int, tuple[int, ...]] = {}  # for results whose axes are stored in another order
        self._allocations: list[Callable[[], Any]] = []
        self._allocated: list[Operand] = []  # what each allocation gives
        self._tables: list[Any] = []
        self._stores: list[dict[Any, Any]] = []
        self.stream, self._library_stream = stream_readers(present.values())
        self._like = adapters.view_of(first.adapter.empty(first, (0,), first.element), "result")
        self._address_of = self._like.adapter.address
        self._on_gpu_buffers = isinstance(self.home, CudaDevice) and isinstance(self._like.owner, Buffer)
        self._repeatable = STATE.mode is not OBSERVED and not getattr(self.device, "needs_arrays", False)

    def allocate(self, name: str, shape: Sequence[int], element: Scalar) -> Operand:
        slot = len(self.inputs) + len(self.outputs) + len(self._allocations)
        self._allocations.append(self._like.adapter.allocator(self._like, tuple(shape), element))
        self._allocated.append(Operand(slot, name, element, tuple(shape), dlpack.row_major_strides(tuple(shape))))
        return self._allocated[-1]

    def table(self, name: str, make: Callable[[], np.ndarray], store: dict[Any, Any]) -> Operand:
        """Constant integers in the operands' memory. Plans that share a store share its tables, by name."""
        device: Any = self._like.device
        if (name, device) not in store:
            if device and has_clock(device) and device.is_capturing(self.stream()):
                raise LaunchError(f"{self.op}: {name} cannot be uploaded in a graph capture. Call the op once before.")
            values = np.ascontiguousarray(make(), np.int32)
            store.setdefault((name, device), Buffer.from_numpy(values, device) if device else values)
        self._tables.insert(0, table := store[name, device])
        self._stores.append(store)
        return Operand(-len(self._tables), name, I32, table.shape, dlpack.row_major_strides(table.shape))

    def result(self, shape: Shape, element: Scalar, order: Sequence[int] | None = None) -> Operand:
        """The op's next result: the caller's array if there is one, or else a new one, stored in `order`."""
        out = self.outputs[len(self.results)] if self.outputs else None
        if out is None and order:
            out = self.allocate("the result", [shape[axis] for axis in order], element)
            back = self._orders[out.slot] = tuple(map(order.index, range(len(order))))
            out = out.viewed(shape, [out.strides[axis] for axis in back])
        elif out is None:
            out = self.allocate("the result", shape, element)
        elif out.shape != shape:
            raise ShapeError(f"{self.op}: {out} cannot hold a result of shape {shape}")
        elif out.element != element:
            raise DtypeError(f"{self.op}: {out.name} is {out.element.numpy}, but the result is {element.numpy}")
        elif out.overlaps_itself:
            raise ShapeError(
                f"{self.op}: {out} has strides {out.strides}, so its elements overlap. Pass a plain array."
            )
        self.results.append(out.slot)
        return out

    def check_apart(self, slot: int, other: int, distance: int) -> None:
        """Refuses two outputs that share an element, when the other starts `distance` bytes after the first."""
        if self._apart.get((slot, other)) == distance:
            return
        one, two = (self.outputs[each - len(self.inputs)] for each in (slot, other))
        if one.shares_bytes(two, distance):
            how = "overlap" if distance else "are the same memory"
            raise LaunchError(f"{self.op}: {one.name} and {two.name} {how}. Pass separate arrays.")
        self._apart[slot, other] = distance

    def choose(self, problem: Problem, config: Any, slices: int | None) -> Choice:
        """The tile and the slices of K, as the op's `config` asks."""
        choice = self.pick(configurations.ranked(problem, self.device, slices), config, (*_TILE, "GROUP_M", "SPLIT_K"))
        return choice._replace(slices=slices or choice.slices)

    def pick(self, ranked: list[Choice], config: Any, names: Sequence[str]) -> Choice:
        """One of the candidates, or the first with what a Config sets. It may set the constexprs in `names`."""
        if config is None:
            return ranked[0]
        if isinstance(config, str) and config == "tune":
            self.candidates = ranked
            return ranked[self._rank]
        if not isinstance(config, Config):
            raise OptionError(f"{self.op}: config must be None, 'tune' or a tegula.Config, not {config!r}")
        given = config.all_kwargs()
        count = given.pop("SPLIT_K", 1)
        if unknown := config.kwargs.keys() - {*names, "persistent"}:
            raise OptionError(f"{self.op}: a config sets {', '.join(names)} or persistent, not {min(unknown)}")
        for name, value in config.kwargs.items():
            if name in names and (type(value) is not int or value < 1):
                raise OptionError(f"{self.op}: the config's {name} must be a positive integer, not {value!r}")
        return Choice(ranked[0].keywords | given, count)

    def launch(
        self, kernel: Any, grid: tuple[int, ...], arrays: tuple[Any, ...], *others: Any, **keywords: Any
    ) -> None:
        if math.prod(grid):
            early = {"launch_pdl": True, "binding_hints": True} if self.device.target.startswith("sm_") else {}
            self.steps.append(Step(kernel, grid, arrays, others, keywords | early))

    def ready(self, arrays: Sequence[Any]) -> list[ReadyLaunch]:
        """The launches, compiled and with workspaces of their own, to be timed."""
        stream = self.stream()
        arrays = [*arrays, *(result_in(stream, self._like, allocate) for allocate in self._allocations), *self._tables]
        return [step.ready(arrays, stream) for step in self.steps]

    def run(self, arrays: Sequence[Any], addresses: list[int], is_allocated: bool = False) -> list[Any]:
        """Launches on arrays like those that were planned for, and gives the results."""
        stream = self.stream()
        if self._allocations and not is_allocated:
            if self._on_gpu_buffers or (ENTERED and stream != self._library_stream()):
                return self._run_beside_library(arrays, addresses, stream)
            arrays = [*arrays]
            addresses = [*addresses]
            for allocate in self._allocations:
                arrays.append(array := allocate())
                addresses.append(self._address_of(array))
                if STATE.mode is OBSERVED:
                    adapters.announce(array)
        if self._tables:
            arrays = [*arrays, *self._tables]
            addresses = [*addresses, *(x.address if isinstance(x, Buffer) else x.ctypes.data for x in self._tables)]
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
        if orders := self._orders:
            permuted = self._like.adapter.permuted
            return [permuted(arrays[slot], orders[slot]) if slot in orders else arrays[slot] for slot in self.results]
        return [arrays[slot] for slot in self.results]

    def _run_beside_library(self, arrays: Sequence[Any], addresses: list[int], stream: int) -> list[Any]:
        """`run`, where no library's allocator follows the stream."""
        assert isinstance(self.home, CudaDevice)
        arrays = [*arrays]
        addresses = [*addresses]
        with ExitStack() as stack:
            for operand, allocate in zip(self._allocated, self._allocations, strict=True):
                if operand.slot in self.results:
                    array = result_in(stream, self._like, allocate)
                    addresses.append(self._address_of(array))
                else:
                    array = stack.enter_context(workspace_in(stream, self.home, operand.shape, operand.element))
                    addresses.append(array.address)
                arrays.append(array)
                if STATE.mode is OBSERVED:
                    adapters.announce(array)
            return self.run(arrays, addresses, is_allocated=True)
