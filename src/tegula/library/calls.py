"""Runs an op on arrays that have memory: finds or makes its plan, and keeps its outputs off its inputs."""

import statistics
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from tegula.driver.cuda.context import sparing_captures
from tegula.errors import LaunchError
from tegula.library.operators import NoOptions, Operator
from tegula.library.planning import tuning
from tegula.library.planning.copies import plan_copy
from tegula.library.planning.operands import Result
from tegula.library.planning.plans import FULL_FLOAT32, Plan, Tf32
from tegula.library.planning.workspaces import result_in
from tegula.runtime import tracers
from tegula.runtime.arrays import adapter_for, empty, view_of
from tegula.runtime.devices import ENVIRONMENT, INTERPRET
from tegula.runtime.launch.warm import operand_reader
from tegula.runtime.observers import STATE
from tegula.runtime.streams import handing_over, stream_for

MOST_PLANS = 2048
_plans: dict[Any, Plan] = {}

COPY = Operator(
    "copy",
    ("source",),
    NoOptions,
    infer=lambda inputs, outputs, options: [Result(outputs[0].shape, outputs[0].element)],
    planner=lambda plan, options: plan_copy(plan, plan.inputs[0], plan.results[0]),
)


def _read(arrays: Sequence[Any]) -> list[Any]:
    """As the native reader, for any arrays: their addresses, and then a key for all else that a plan depends on."""
    key = [STATE.mode, ENVIRONMENT.get(INTERPRET)]
    addresses = []
    for array in arrays:
        adapter = adapter_for(type(array))
        try:
            address, layout = adapter.layout(array) if adapter else (0, None)
        except Exception:  # planning will name the cause
            return [None]
        addresses.append(address)
        key += type(array), layout, address % 16
    return [*addresses, tuple(key)]


def run_again(op: Operator, arrays: tuple[Any, ...], input_count: int, options: Any, tf32: Tf32) -> list[Any] | None:
    """`run` for inputs and outputs that native code can read and that have a plan. Otherwise it only gives None."""
    addresses = operand_reader()(*arrays)
    plan = addresses and _known_plan((op, options, tf32, input_count, STATE.host, addresses.pop()))
    # The native reader's key tells which spans meet, so those that were apart when the plan was made still are.
    if plan is None or (plan.spans_met and plan.overwrites_inputs(addresses)):
        return None
    return plan.run(arrays, addresses)


@tracers.untraced
def run(
    op: Operator, inputs: Sequence[Any], options: Any, outputs: Sequence[Any] = (), tf32: Tf32 = FULL_FLOAT32
) -> list[Any]:
    """The op's results, which are `outputs` if those are given."""
    arrays = (*inputs, *outputs)
    if results := run_again(op, arrays, len(inputs), options, tf32):
        return results
    with handing_over(arrays):  # what comes through DLPack is told the launch's stream as it is read
        *addresses, layouts = operand_reader()(*arrays) or _read(arrays)
        key = op, options, tf32, len(inputs), STATE.host, layouts
        plan = _known_plan(key)
        if plan is None:
            plan, addresses, is_final = _make_plan(op, inputs, options, outputs, tf32)
            if layouts and is_final:
                _keep(key, plan)
        if plan.overwrites_inputs(addresses):
            return _run_through_temporaries(op, inputs, options, outputs, tf32)
        return plan.run(arrays, addresses)


def _known_plan(key: Any) -> Plan | None:
    try:
        plan = _plans[key]
    except (KeyError, TypeError):  # an option may not be hashable
        return None
    return plan if plan.processors_now() == plan.processors else None


def _keep(key: Any, plan: Plan) -> None:
    if len(_plans) >= MOST_PLANS:
        _plans.clear()
    with suppress(TypeError):
        _plans[key] = plan


def check_one_library(op: Operator, arrays: dict[str, Any]) -> None:
    names: dict[str, str] = {}  # of the first array of each library
    for name, array in arrays.items():
        adapter = adapter_for(type(array))
        if adapter and adapter.framework:
            names.setdefault(adapter.framework, name)
    if len(names) > 1:
        told = ", but ".join(f"{name} is an array of {framework}" for framework, name in names.items())
        raise LaunchError(f"{op.name}: {told}. Convert them to one kind.")


@sparing_captures()
def _make_plan(
    op: Operator, inputs: Sequence[Any], options: Any, outputs: Sequence[Any], tf32: Tf32
) -> tuple[Plan, list[int], bool]:
    """The plan, the arrays' addresses, and whether the plan is final. One that could not be tuned just now is not."""
    named = op.named(options, inputs, outputs)
    check_one_library(op, named)
    views = {name: view_of(array, name) for name, array in named.items()}
    input_names = op.input_names(options)
    output_names = op.output_names(options) if outputs else ()
    slots = [*input_names[: len(inputs)], *output_names]
    for name in output_names:
        if not views[name].writable:
            raise LaunchError(f"{op.name}: {name} is read-only. Pass a writable array.")

    def planned(rank: int) -> Plan:
        plan = Plan(op.name, {name: views.get(name) for name in slots}, len(inputs), tf32, rank)
        plan.inputs += [None] * (len(input_names) - len(inputs))
        with op.naming_errors():
            for result in op.infer(plan.inputs, plan.outputs, options):
                plan.add_result(result)
            op.planner(plan, options)
        return plan

    plan = planned(0)
    addresses = [views[name].address if name in views else 0 for name in slots]
    if not plan.candidates:
        return plan, addresses, True
    # Trials would overwrite an input that an output overlaps. The call is then made again, with other outputs.
    if plan.overwrites_inputs(addresses):
        return plan, addresses, False
    best = tuning.fastest(plan, planned, (*inputs, *outputs))
    return best or plan, addresses, best is not None


def _run_through_temporaries(
    op: Operator, inputs: Sequence[Any], options: Any, outputs: Sequence[Any], tf32: Tf32
) -> list[Any]:
    views = [view_of(out, "out") for out in outputs]
    stream = stream_for(view_of(array, "operand") for array in (*inputs, *outputs) if array is not None)
    temporaries = [result_in(stream, view, partial(empty, view, view.shape, view.element)) for view in views]
    run(op, inputs, options, temporaries, tf32)
    for temporary, out in zip(temporaries, outputs, strict=True):
        run(COPY, [temporary], (), [out])
    return list(outputs)


def seconds(op: Operator, inputs: Sequence[Any], options: Any, count: int, tf32: Tf32 = FULL_FLOAT32) -> float:
    """The median time of the op's kernels over `count` runs, without the host's work around them."""
    plan = _make_plan(op, inputs, options, (), tf32)[0]
    return statistics.median(tuning.milliseconds(plan, inputs, count)) / 1000
