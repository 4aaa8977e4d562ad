"""From optimised tile IR to an artifact."""

import re

from tegula.backends.artifact import Argument, Artifact, guards_of
from tegula.backends.cpu.code import Module
from tegula.backends.cpu.machine import MACHINES, Machine, least_machine, machine_for
from tegula.backends.cpu.native import assembly_text, object_code
from tegula.backends.cpu.program import ProgramWriter
from tegula.backends.cpu.work import resources_of
from tegula.backends.ptx import expand_inline_ptx
from tegula.ir.builder import Builder
from tegula.ir.location import Location
from tegula.ir.nodes import Kernel, Op, Value
from tegula.ir.types import F16, F32
from tegula.passes.analysis.aliasing import written_parameters
from tegula.passes.blocks import expand_blocks
from tegula.passes.dead_code import remove_dead_code
from tegula.passes.pipeline import tidy
from tegula.passes.rewriting import rewrite
from tegula.passes.windows import expand_windows


def lower(kernel: Kernel, target: str) -> Artifact:
    machine = machine_for(target)
    written = written_parameters(kernel)
    if any(op.name.startswith("window") for op in kernel.body.walk()):
        expand_windows(kernel)
        tidy(kernel)  # the divisions that find a row's pixel are the same for every tap
    if any(op.name == "inline_asm" for op in kernel.body.walk()):
        expand_inline_ptx(kernel)
        tidy(kernel)
    expand_blocks(kernel)
    rewrite(kernel.body, _accumulate_in_float32)
    rewrite(kernel.body, _drop_hint)
    remove_dead_code(kernel)
    kernel.guards = None if kernel.options.general else {}
    module = Module(machine)
    symbol = "tegula_kernel_" + re.sub(r"\W", "_", kernel.name, flags=re.ASCII)
    program = ProgramWriter(kernel, module, symbol)
    machine = least_machine(machine, module.features)
    text = module.text()
    scratch = program.tiles.arena.extent
    return Artifact(
        target=target,
        symbol=symbol,
        code=object_code(text, machine),
        arguments=tuple(
            Argument(value.name, str(value.type), number in written) for number, value in enumerate(kernel.parameters)
        ),
        asm={"llvm": text},
        explanation=_explanation(program.tiles.notes, machine, scratch),
        guards=guards_of(kernel),
        messages=tuple(program.messages),
        resources={"machine": MACHINES.index(machine), "scratch": scratch, **resources_of(kernel)},
    )


def assembly(artifact: Artifact) -> str:
    """The machine code as text. It takes as long as compiling did, so it is made only on request."""
    return assembly_text(artifact.asm["llvm"], MACHINES[artifact.resources["machine"]])


def _drop_hint(builder: Builder, op: Op) -> Value | None:
    """Kernels promise more than is true, as in `max_contiguous(rows % M, BLOCK)` for any M.

    A GPU relies on that for 16 bytes at most, but vectors here are longer. A test at run time finds their runs instead.
    """
    return op.operands[0] if op.name == "hint" else None


def _accumulate_in_float32(builder: Builder, op: Op) -> Value | None:
    if op.name != "dot" or op.result.element != F16:
        return None
    a, b, accumulator = op.operands
    return builder.cast(builder.dot(a, b, builder.cast(accumulator, F32)), F16)


def _explanation(notes: list[tuple[Location, str]], machine: Machine, scratch: int) -> str:
    lines = [f"Compiled for {machine.name}, with {scratch:,} bytes of scratch memory for each thread."]
    by_line: dict[tuple[str, int, str], list[str]] = {}
    for location, note in dict.fromkeys(notes):
        place = location.for_user
        by_line.setdefault((place.file, place.line, place.text.strip()), []).append(note)
    for (file, line, text), said in sorted(by_line.items()):
        lines += ["", f"{file}:{line}: {text}".rstrip(), *(f"    {note}" for note in said)]
    return "\n".join(lines)
