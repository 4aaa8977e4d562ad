"""From tile IR to a cubin.

    schedule_kernel   legalize ▶ partition ▶ choose transfers and instructions ▶ schedule loops       scheduled IR
    generate          assign layouts ▶ place shared memory and barriers ▶ emit ▶ print                CUDA C++
    assemble          NVRTC and ptxas                                                                 a cubin

`lower` and `fit` run these again with more modest choices, if the registers or the shared memory do not suffice.
"""

from contextlib import suppress
from dataclasses import replace

from tegula.backends.artifact import Argument, Artifact, guards_of
from tegula.backends.cuda.assembly import assemble, overspent
from tegula.backends.cuda.emit.kernel import emit_kernel
from tegula.backends.cuda.emit.printer import print_function
from tegula.backends.cuda.emit.tiles import TileWriter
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
from tegula.backends.cuda.memory.block_barriers import BarrierInTurn, drop_repeated_barriers
from tegula.backends.cuda.memory.buffers import plan_buffers
from tegula.backends.cuda.memory.global_barriers import order_global_accesses
from tegula.backends.cuda.memory.reuse import guard_reused_memory
from tegula.backends.cuda.memory.spaces import assign_spaces
from tegula.backends.cuda.mma.instructions import chain_products, choose_instructions
from tegula.backends.cuda.mma.restaging import cut_deep_dots, restage_operands
from tegula.backends.cuda.mma.scaled_sums import fuse_scaled_sums
from tegula.backends.cuda.notes import Notes
from tegula.backends.cuda.nvrtc import RegistersFull
from tegula.backends.cuda.partition.clusters import split_over_cluster
from tegula.backends.cuda.partition.long_rows import spread_long_rows
from tegula.backends.cuda.partition.split_k import split_trips
from tegula.backends.cuda.partition.warps import choose_warps, pack_programs
from tegula.backends.cuda.schedule.depths import deeper, shallower
from tegula.backends.cuda.schedule.early_launch import launch_early
from tegula.backends.cuda.schedule.late_stores import defer_stores
from tegula.backends.cuda.schedule.loops import schedule_loops
from tegula.backends.cuda.schedule.persistence import make_persistent
from tegula.backends.cuda.schedule.roles import split_roles
from tegula.backends.cuda.targets import Target
from tegula.backends.cuda.tma.transfers import choose_transfers
from tegula.errors import CompilationError, InternalError
from tegula.ir.nodes import Kernel
from tegula.ir.printer import to_text
from tegula.ir.verifier import verify
from tegula.passes.analysis.addresses import Addresses
from tegula.passes.analysis.aliasing import written_parameters
from tegula.passes.collector import collector_paused
from tegula.passes.dead_code import remove_dead_code
from tegula.passes.pipeline import tidy


def lower(kernel: Kernel, target: str) -> Artifact:
    features = Target.named(target)
    try:
        return _with_fewest_spills(kernel, features)
    except RegistersFull:
        # ptxas can spill around `mma.sync`, but not what one `wgmma` needs.
        return _with_fewest_spills(kernel, replace(features, has_wgmma=False, has_tma=False))


def _with_fewest_spills(kernel: Kernel, features: Target) -> Artifact:
    artifact = fit(kernel, features)
    compiled = assemble(artifact, kernel)
    # The scheduler spends registers by an estimate, and only ptxas can tell whether they were there.
    if any(overspent(compiled)) and any(op.name == "for" for op in kernel.body.walk()):
        thrifty = fit(kernel, features, thrifty=True)
        if thrifty.asm["cuda"] != artifact.asm["cuda"]:
            return min(compiled, assemble(thrifty, kernel), key=overspent)
    return compiled


@collector_paused()
def fit(kernel: Kernel, target: Target, thrifty: bool = False) -> Artifact:
    """Generates with the deepest rings that shared memory holds. A `thrifty` schedule spends no extra registers."""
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
    restages = False
    while True:
        try:
            return generate(schedule_kernel(kernel, target, notes, as_written, thrifty, restages), target, notes)
        except SharedMemoryFull:
            if smaller := shallower(kernel):
                kernel = smaller
            elif as_written and not restages:
                restages = True
            else:
                raise
            notes = Notes()
        except BarrierInTurn as error:
            thrifty = True  # which rotates no loop
            notes = Notes()
            notes.add(error.op, "loops: scheduled with no registers to spare, because a turn would hold a barrier")


def schedule_kernel(
    kernel: Kernel, target: Target, notes: Notes, as_written: bool, thrifty: bool, restages: bool = False
) -> Kernel:
    """With `as_written`, no product is exchanged for a wider instruction, and a cluster tries the rows first."""
    kernel = replace(kernel.copy(), stage="scheduled", guards=None if kernel.options.general else {})

    # Legalize.
    legalize(kernel)
    merge_branch_loads(kernel)
    simplify_loops(kernel)
    recognize_extremes(kernel)
    widen_sums(kernel)
    weaken_orders(kernel)

    # Give a program its warps and its blocks.
    choose_warps(kernel, target, notes)
    unroll_butterflies(kernel)  # after the warps, which say how much of a sort one thread holds
    spread_long_rows(kernel, target, notes)
    split_trips(kernel, target, notes)
    if target.has_wgmma:
        split_over_cluster(kernel, notes, as_written)
    tidy(kernel)

    # Choose transfers and instructions.
    if restages:
        cut_deep_dots(kernel, target)
    choose_transfers(kernel, target, notes)
    tidy(kernel)
    choose_instructions(kernel, target, notes, as_written)
    tidy(kernel)
    fuse_scaled_sums(kernel, notes)
    if restages:
        restage_operands(kernel)

    # Schedule the loops, and then the programs and roles that they run in.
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
    scheduled = to_text(kernel)
    kernel = kernel.copy()
    read_guards(kernel)
    addresses = Addresses(kernel)

    # Assign layouts, and make the rewrites that depend on them.
    layouts = assign_layouts(kernel, addresses, target)
    defer_reductions(kernel, layouts)
    bring_together(kernel, layouts)
    hoist_terms(kernel, layouts)

    # Place shared memory and barriers.
    order_global_accesses(kernel, layouts, addresses)
    spaces = assign_spaces(kernel, layouts, target)
    drop_repeated_barriers(kernel, spaces)
    buffers = plan_buffers(kernel, layouts)

    # Emit. Only the statements show which tiles change threads, and so which memory is used twice.
    emitted = emit_kernel(TileWriter(kernel, target, notes, addresses, layouts, spaces, buffers))
    guard_reused_memory(emitted.function.body)
    source = print_function(emitted.function)

    asm = {"scheduled": scheduled, "cuda": source}
    guards = guards_of(kernel) + emitted.guards
    return Artifact(target.name, emitted.symbol, b"", _arguments(kernel), asm, str(notes), guards, emitted.launch)


def _arguments(kernel: Kernel) -> tuple[Argument, ...]:
    written = written_parameters(kernel)
    return tuple(Argument(value.name, str(value.type), at in written) for at, value in enumerate(kernel.parameters))
