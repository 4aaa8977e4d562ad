"""From tile IR to a cubin, through scheduled IR and CUDA C++."""

from contextlib import suppress
from dataclasses import replace

from tegula.backends.artifact import Argument, Artifact, guards_of
from tegula.backends.cuda.emit.kernel import KernelEmitter
from tegula.backends.cuda.emit.tiles import Tiles
from tegula.backends.cuda.emit.writer import BarrierInTurn
from tegula.backends.cuda.guards import read_guards, write_guards
from tegula.backends.cuda.layout.assignment import assign_layouts
from tegula.backends.cuda.layout.hoisting import hoist_terms
from tegula.backends.cuda.layout.partial_sums import defer_reductions
from tegula.backends.cuda.layout.reductions import bring_together, widen_sums
from tegula.backends.cuda.legalize.atomic_orders import weaken_orders
from tegula.backends.cuda.legalize.branches import merge_branch_loads
from tegula.backends.cuda.legalize.butterflies import unroll_butterflies
from tegula.backends.cuda.legalize.expansions import legalize
from tegula.backends.cuda.legalize.extremes import recognize_extremes
from tegula.backends.cuda.legalize.inductions import simplify_loops
from tegula.backends.cuda.memory.allocation import SharedMemoryFull
from tegula.backends.cuda.memory.global_barriers import place_barriers
from tegula.backends.cuda.mma.instructions import chain_products, choose_products
from tegula.backends.cuda.notes import Notes
from tegula.backends.cuda.nvrtc import compile_source
from tegula.backends.cuda.partition.clusters import split_over_cluster
from tegula.backends.cuda.partition.long_rows import spread_long_rows
from tegula.backends.cuda.partition.split_k import split_trips
from tegula.backends.cuda.partition.warps import choose_warps, needs_its_warps, pack_programs
from tegula.backends.cuda.schedule.dependences import LOOPS
from tegula.backends.cuda.schedule.depths import deeper, shallower
from tegula.backends.cuda.schedule.early_launch import launch_early
from tegula.backends.cuda.schedule.late_stores import defer_stores
from tegula.backends.cuda.schedule.loops import schedule_loops
from tegula.backends.cuda.schedule.persistence import make_persistent
from tegula.backends.cuda.schedule.roles import blocks_to_ask_for, crowds_out, split_roles
from tegula.backends.cuda.targets import Target
from tegula.backends.cuda.tma.transfers import choose_transfers
from tegula.errors import CompilationError, InternalError
from tegula.ir.nodes import Kernel
from tegula.ir.printer import to_text
from tegula.ir.verifier import verify
from tegula.passes.analysis.addresses import Addresses
from tegula.passes.analysis.aliasing import written_parameters
from tegula.passes.dead_code import remove_dead_code
from tegula.passes.pipeline import tidy

_HARMLESS_SPILL = 64  # bytes


def schedule_kernel(kernel: Kernel, target: Target, notes: Notes, as_written: bool, thrifty: bool) -> Kernel:
    """With `as_written`, no product is exchanged for a wider instruction, and a cluster tries the rows first."""
    kernel = replace(kernel.copy(), stage="scheduled", guards=None if kernel.options.general else {})
    legalize(kernel)
    merge_branch_loads(kernel)
    simplify_loops(kernel)
    recognize_extremes(kernel)
    widen_sums(kernel)
    weaken_orders(kernel)
    choose_warps(kernel, target, notes)
    unroll_butterflies(kernel)
    spread_long_rows(kernel, target, notes)
    split_trips(kernel, target, notes)
    if target.has_wgmma:
        split_over_cluster(kernel, notes, as_written)
    tidy(kernel)
    choose_transfers(kernel, target, notes)
    tidy(kernel)
    choose_products(kernel, target, notes, as_written)
    tidy(kernel)
    schedule_loops(kernel, notes, thrifty)
    make_persistent(kernel)
    pack_programs(kernel)
    split_roles(kernel)
    remove_dead_code(kernel)
    defer_stores(kernel)
    chain_products(kernel)
    launch_early(kernel, target, notes)
    write_guards(kernel)
    verify(kernel)
    return kernel


def generate(kernel: Kernel, target: Target, notes: Notes) -> Artifact:
    """Everything but the machine code, from scheduled IR."""
    text, kernel = to_text(kernel), kernel.copy()
    read_guards(kernel)
    addresses = Addresses(kernel)
    layouts = assign_layouts(kernel, addresses, target)
    defer_reductions(kernel, layouts)
    bring_together(kernel, layouts)
    hoist_terms(kernel, layouts)
    place_barriers(kernel, layouts, addresses)
    emitter = KernelEmitter(Tiles(kernel, target, notes, layouts, addresses))
    source, launch = emitter.emit()
    warps = 0 if needs_its_warps(kernel) else kernel.options.num_warps
    launch = replace(launch, cooperative=kernel.options.launch_cooperative_grid, warps=warps)
    written = written_parameters(kernel)
    arguments = tuple(
        Argument(value.name, str(value.type), at in written) for at, value in enumerate(kernel.parameters)
    )
    asm = {"scheduled": text, "cuda": source}
    guards = guards_of(kernel) + emitter.transfers.maps.all_guards()
    return Artifact(target.name, emitter.symbol, b"", arguments, asm, str(notes), guards, launch)


def fit(kernel: Kernel, target: Target, thrifty: bool = False) -> Artifact:
    """Generates with the deepest rings that shared memory holds."""
    if kernel.stage == "scheduled":
        try:
            return generate(kernel, target, Notes())
        except (LookupError, ValueError, ArithmeticError, AssertionError, InternalError) as error:
            # The verifier checks each op alone. What the passes promise across ops, edited text may not keep.
            raise CompilationError(f"the ops of this scheduled IR do not fit together ({error!r})") from None
    if target.has_wgmma:
        with suppress(SharedMemoryFull):
            return _with_deepest_rings(kernel, target, as_written=False, thrifty=thrifty)
    # What slices a sum's columns in registers has to move an exchanged sum through shared memory.
    return _with_deepest_rings(kernel, target, as_written=True, thrifty=thrifty)


def _with_deepest_rings(kernel: Kernel, target: Target, as_written: bool, thrifty: bool) -> Artifact:
    kernel = deeper(kernel) if target.has_wgmma else kernel
    notes = Notes()
    while True:
        try:
            return generate(schedule_kernel(kernel, target, notes, as_written, thrifty), target, notes)
        except SharedMemoryFull:
            if not (smaller := shallower(kernel)):
                raise
            kernel = smaller
            notes = Notes()
        except BarrierInTurn as error:
            thrifty = True  # which rotates no loop
            notes = Notes()
            notes.add(error.op, "loops: scheduled with no registers to spare, because a turn would hold a barrier")


def lower(kernel: Kernel, target: str) -> Artifact:
    artifact = fit(kernel, Target.named(target))
    compiled = _assemble(artifact, kernel)
    # The scheduler spends registers by an estimate, and only ptxas can tell whether they were there.
    if any(_overspent(compiled)) and any(op.name == "for" for op in kernel.body.walk()):
        thrifty = fit(kernel, Target.named(target), thrifty=True)
        if thrifty.asm["cuda"] != artifact.asm["cuda"]:
            return min(compiled, _assemble(thrifty, kernel), key=_overspent)
    return compiled


def _overspent(artifact: Artifact) -> tuple[bool, int]:
    """Whether a producer leaves a block alone on its multiprocessor, and the bytes that are spilled beyond a few."""
    assert artifact.cuda
    return crowds_out(artifact.cuda, 2), max(artifact.cuda.spilled_bytes - _HARMLESS_SPILL, 0)


def _assemble(artifact: Artifact, kernel: Kernel) -> Artifact:
    assert artifact.cuda
    options = kernel.options
    source = artifact.asm["cuda"]
    binary = compile_source(source, artifact.symbol, artifact.target, fuse=options.enable_fp_fusion)
    bounds = f"__launch_bounds__({artifact.cuda.threads})"
    could_have_more = binary.registers < min(65536 // artifact.cuda.threads // 8 * 8, 255)
    tolerated = 0 if any(op.name in LOOPS for op in kernel.body.walk()) else _HARMLESS_SPILL
    if binary.spilled_bytes > tolerated and could_have_more and bounds in source:
        # Left to itself, ptxas may spill to fit more blocks on a multiprocessor.
        source = source.replace(bounds, f"{bounds[:-1]}, 1)")
        binary = compile_source(source, artifact.symbol, artifact.target, fuse=options.enable_fp_fusion)
    elif (blocks := blocks_to_ask_for(replace(artifact.cuda, registers=binary.registers))) and bounds in source:
        squeezed = source.replace(bounds, f"{bounds[:-1]}, {blocks})")
        smaller = compile_source(squeezed, artifact.symbol, artifact.target, fuse=options.enable_fp_fusion)
        if smaller.spilled_bytes <= _HARMLESS_SPILL and not smaller.warnings:
            source, binary = squeezed, smaller
    launch = replace(artifact.cuda, registers=binary.registers, spilled_bytes=binary.spilled_bytes)
    summary = (
        f"{launch.threads} threads, {launch.registers} registers, {launch.spilled_bytes} bytes spilled, "
        f"{launch.shared_bytes} bytes of shared memory" + ", persistent" * launch.persistent
    )
    guards = dict.fromkeys(f"used where {guard.meaning}" for guard in artifact.guards)
    explanation = "\n".join(filter(None, [artifact.explanation, summary, *binary.warnings, *guards]))
    return replace(
        artifact,
        code=binary.cubin,
        asm=artifact.asm | {"cuda": source, "ptx": binary.ptx},
        cuda=launch,
        explanation=explanation,
    )
