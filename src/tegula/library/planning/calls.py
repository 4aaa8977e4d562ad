"""Calls an op: finds its plan, keeps its outputs off its inputs, and hands it to a framework that tracks gradients."""

import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tegula.errors import LaunchError
from tegula.library.planning import tuning
from tegula.library.planning.copies import plan_copy
from tegula.library.planning.plans import Plan
from tegula.library.planning.workspaces import result_in
from tegula.runtime import tracers
from tegula.runtime.arrays import ArrayView, adapter_for, empty, view_of
from tegula.runtime.devices import ENVIRONMENT, INTERPRET, stream_reader
from tegula.runtime.launch.machine_code import builtin
from tegula.runtime.launch.plan import handing_over
from tegula.runtime.launch.surveys import operands
from tegula.runtime.observers import OBSERVED, STATE

MOST_PLANS = 2048
OPS: dict[str, "Op"] = {}  # by name, which is how saved graphs refer to them


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    planner: Callable[..., None]  # takes a Plan and the options
    names: Callable[[Any], Sequence[str]]  # from the options: what errors call the inputs, then the outputs
    optional: Sequence[str] = ()  # the inputs that may be None

    def __post_init__(self) -> None:
        OPS[self.name] = self

    def named(self, options: Any, arrays: Sequence[Any]) -> list[tuple[str, Any]]:
        """An op with one result need not name it. No array may go without a name, since a plan would lose its slot."""
        return list(zip((*self.names(options), "out")[: len(arrays)], arrays, strict=True))


COPY = Op("copy", lambda plan: plan_copy(plan, plan.inputs[0], plan.outputs[0]), lambda _: ("source", "out"))

_plans: dict[Any, Any] = {}  # plans by layouts, and by surveys those with their adapter and its circumstances
_survey: Any = None  # the builtin, once any plan has run twice
_adapters: dict[type, Any] = {}


@tracers.unconverted
def call(op: Op, inputs: Sequence[Any], options: tuple[Any, ...], outputs: Sequence[Any] = ()) -> list[Any]:
    """The op's results, which are `outputs` if those are given."""
    try:
        compiling = (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling()
    except AttributeError:  # a PyTorch so old that its adapter refuses it
        compiling = False
    if compiling:
        from tegula.frameworks.torch.compile import traced

        return traced(op, inputs, options, outputs)
    if tracers.unmarked:
        tracers.mark()
    return run(op, inputs, options, outputs, True)


@tracers.untraced
def run(op: Op, inputs: Sequence[Any], options: tuple[Any, ...], outputs: Sequence[Any], hands_over: bool) -> list[Any]:
    """`call` as it runs. A framework's own operator has `hands_over` off, or the call would come back to it."""
    arrays = (*inputs, *outputs)
    addresses = _survey and _survey(*arrays)
    surveyed = addresses and (op, options, hands_over, len(inputs), addresses.pop())
    try:
        known = _plans.get(surveyed)
    except Exception:  # an option that cannot be hashed
        known = None
    if known:
        plan, adapter, circumstances = known
        # The key tells which arrays overlap, but not whether two outputs that do share an element.
        apart = len(outputs) < 2 or not _overlap(plan, addresses)
        if apart and plan.processors == plan.device.processors and adapter.circumstances(arrays) == circumstances:
            results = plan.run(arrays, addresses)
            for out in outputs:
                adapter.overwritten(out)
            return [*outputs] if outputs else results
        # The plan shows that the arrays are of one kind, so a call that needs gradients can skip the slow checks.
        for array in arrays if hands_over else ():
            if array is not None and (apply := adapter.autodiff(array)):
                return apply(op, inputs, options, outputs)
    with handing_over(arrays):
        return _run_by_layouts(op, inputs, options, outputs, hands_over, surveyed)


def _run_by_layouts(
    op: Op, inputs: Sequence[Any], options: tuple[Any, ...], outputs: Sequence[Any], hands_over: bool, surveyed: Any
) -> list[Any]:
    """Serves any arrays. `surveyed` is their key for `run`, if native code can read them."""
    arrays, addresses = (*inputs, *outputs), []
    key = [op, options, hands_over, STATE.mode, STATE.host, ENVIRONMENT.get(INTERPRET)]
    try:
        for array in arrays:
            address, layout = (0, None) if array is None else _adapters[type(array)].layout(array)
            addresses.append(address)
            key += type(array), layout, address & 15
        plan = _plans.get(found := tuple(key))
    except Exception:  # a new kind of array, or a bad argument, which planning will name
        plan = found = None
    if plan is None or plan.processors != plan.device.processors:
        if apply := _autodiff(op, inputs, options, outputs, hands_over):
            return apply(op, inputs, options, outputs)
        plan, addresses, lasting = _make_plan(op, inputs, options, outputs)
        if found and lasting:
            _keep(found, plan)
    elif STATE.mode is not OBSERVED:
        _repeat(plan, arrays, addresses, surveyed)
    if not outputs:
        return plan.run(arrays, addresses)
    if _overlap(plan, addresses):
        _run_apart(op, inputs, options, outputs)
    else:
        plan.run(arrays, addresses)
    for out in outputs:
        _adapters[type(out)].overwritten(out)
    return list(outputs)


def _keep(key: Any, entry: Any) -> None:
    if len(_plans) >= MOST_PLANS:
        _plans.clear()
    _plans[key] = entry


def _repeat(plan: Plan, arrays: Sequence[Any], addresses: list[int], surveyed: Any) -> None:
    """Lets `run` find the plan by the key of the arrays' survey."""
    global _survey
    _survey = _survey or builtin(operands)
    if surveyed and not _overlap(plan, addresses):
        adapter = _adapters[type(next(array for array in arrays if array is not None))]
        _keep(surveyed, (plan, adapter, adapter.circumstances(arrays)))


def _autodiff(op: Op, inputs: Sequence[Any], options: Any, outputs: Sequence[Any], hands_over: bool) -> Any:
    named, frameworks = op.named(options, (*inputs, *outputs)), {}
    for name, array in named:
        adapter = _adapters[type(array)] = adapter_for(type(array))
        if adapter and adapter.framework and adapter.framework not in frameworks:
            frameworks[adapter.framework] = name
    if len(frameworks) > 1:
        told = ", but ".join(f"{name} is an array of {framework}" for framework, name in frameworks.items())
        raise LaunchError(f"{op.name}: {told}. Convert them to one kind.")
    for _, array in named:
        adapter = _adapters[type(array)]
        if adapter and hands_over and (apply := adapter.autodiff(array)):
            return apply
    return None


def _views(op: Op, inputs: Sequence[Any], options: Any, outputs: Sequence[Any]) -> dict[str, ArrayView | None]:
    named = op.named(options, (*inputs, *outputs))
    views = {name: None if array is None and name in op.optional else view_of(array, name) for name, array in named}
    for name, view in list(views.items())[len(inputs) :]:
        if view and not view.writable:
            raise LaunchError(f"{op.name}: {name} is read-only. Pass a writable array.")
    return views


def _make_plan(op: Op, inputs: Sequence[Any], options: Any, outputs: Sequence[Any]) -> tuple[Plan, list[int], bool]:
    """The plan, the arrays' addresses, and whether the plan is worth keeping."""
    views = _views(op, inputs, options, outputs)

    def planned(rank: int) -> Plan:
        plan = Plan(op.name, views, len(inputs), rank)
        op.planner(plan, *options)
        return plan

    plan, addresses = planned(0), [view.address if view else 0 for view in views.values()]
    if not plan.candidates:
        return plan, addresses, True
    # Trials would overwrite an input that an output overlaps. The call is then made again, with other outputs.
    best = None if _overlap(plan, addresses) else tuning.fastest(plan, planned, (*inputs, *outputs))
    return best or plan, addresses, best is not None


@tracers.untraced
def seconds(op: Op, inputs: Sequence[Any], options: tuple[Any, ...], count: int) -> float:
    """The median time of the op's kernels over `count` runs, without the host's work around them."""
    plan = _make_plan(op, inputs, options, ())[0]
    run = tuning.trial(plan, inputs)
    run()
    return statistics.median(tuning.stopwatch(plan).runs(run, count)) / 1000


def _overlap(plan: Plan, addresses: list[int]) -> bool:
    """Whether an output's span meets an input's. Outputs that share an element are an error."""
    first, extents = len(plan.inputs), plan.extents
    meets_input = False
    for slot in range(first, len(addresses)):
        if slot in extents:
            low, high = extents[slot]
            start, stop = addresses[slot] + low, addresses[slot] + high
            for other, (low, high) in extents.items():
                if other < slot and addresses[other] + low < stop and start < addresses[other] + high:
                    if other < first:
                        meets_input = True
                    else:
                        plan.check_apart(other, slot, addresses[slot] - addresses[other])
    return meets_input


def _run_apart(op: Op, inputs: Sequence[Any], options: Any, outputs: Sequence[Any]) -> None:
    views = [view_of(out, "out") for out in outputs]
    stream = stream_reader(view_of(array, "operand") for array in (*inputs, *outputs) if array is not None)()
    temporaries = [result_in(stream, view, partial(empty, view, view.shape, view.element)) for view in views]
    results = call(op, inputs, options, temporaries)
    for result, out in zip(results, outputs, strict=True):
        call(COPY, [result], (), [out])
