"""The kernel's function: its parameters, its programs and roles, and the walk that hands each op to its emitter."""

from collections.abc import Callable
from dataclasses import dataclass

from tegula.backends.artifact import CudaLaunch, Guard
from tegula.backends.cuda.emit import (
    atomics,
    control_flow,
    debugging,
    elementwise,
    gathers,
    global_access,
    inline_asm,
    prefetch,
)
from tegula.backends.cuda.emit.arithmetic import c_type
from tegula.backends.cuda.emit.mma import products, turns
from tegula.backends.cuda.emit.mma.reused_sums import changing_read_sums
from tegula.backends.cuda.emit.reduce import cluster_sums, reductions, scans
from tegula.backends.cuda.emit.reduce.mailboxes import Mailbox
from tegula.backends.cuda.emit.rings import Ring
from tegula.backends.cuda.emit.source import identifier
from tegula.backends.cuda.emit.tiles import TileWriter
from tegula.backends.cuda.emit.tma.boxes import Transfers
from tegula.backends.cuda.emit.tma.stores import Stores
from tegula.backends.cuda.layout.layouts import WARP
from tegula.backends.cuda.layout.shared_tiles import round_up
from tegula.backends.cuda.memory.block_barriers import group_reductions
from tegula.backends.cuda.memory.buffers import SWIZZLE_PERIOD
from tegula.backends.cuda.memory.carveout import shared_percent
from tegula.backends.cuda.memory.spaces import adding_in_place, has_code
from tegula.backends.cuda.mma.warpgroups import most_registers
from tegula.backends.cuda.partition.clusters import cluster_size, cooperating_rank
from tegula.backends.cuda.partition.warps import needs_its_warps
from tegula.backends.cuda.schedule.roles import CONSUMER_REGISTERS, register_shares
from tegula.backends.cuda.statements import CppFunction
from tegula.backends.cuda.tma.tensor_maps import TensorMaps
from tegula.errors import CompilationError
from tegula.ir.nodes import Op, Region, Value
from tegula.ir.ops import OPS

_SIMPLE: dict[str, Callable[[TileWriter, Op], None]] = {
    "load": global_access.emit_load,
    "store": global_access.emit_store,
    "atomic": atomics.emit_atomic,
    "compare_exchange": atomics.emit_atomic,
    "fetch": elementwise.emit_fetch,
    "keep": TileWriter.keep,
    "concat": elementwise.emit_concat,
    "reduce_scatter": cluster_sums.emit_reduce_scatter,
    "gather": gathers.emit_gather,
    "inline_asm": inline_asm.emit_inline_asm,
    "print": debugging.emit_print,
    "assert": debugging.emit_assert,
    "stage": products.emit_stage,
    "mma_wait": products.emit_mma_wait,
    "keep_packed": prefetch.emit_keep_packed,
    "prefetch": prefetch.emit_prefetch,
    "take_turn": turns.emit_take_turn,
    "pass_turn": turns.emit_pass_turn,
}
_WITH_REGIONS: dict[str, Callable[[TileWriter, Op, control_flow.EmitRegion], None]] = {
    "for": control_flow.emit_for,
    "while": control_flow.emit_while,
    "if": control_flow.emit_if,
    "scan": scans.emit_scan,
    "reduce_in_threads": reductions.emit_reduce_in_threads,
}
_RING_OPS = ("acquire", "copy", "copy_block", "copy_window", "commit", "wait", "release", "drain")
_MOST_PREFETCHED = 16  # tensor maps
_GRID = ("grid_x", "grid_y", "grid_z")


@dataclass(frozen=True)
class Emitted:
    symbol: str
    function: CppFunction
    launch: CudaLaunch
    guards: tuple[Guard, ...]  # that its tensor maps need


def emit_kernel(tiles: TileWriter) -> Emitted:
    return _KernelEmitter(tiles).emit()


class _KernelEmitter:
    def __init__(self, tiles: TileWriter) -> None:
        kernel = tiles.kernel
        self.tiles = tiles
        self.kernel = kernel
        self.maps = TensorMaps(kernel)
        self.transfers = Transfers(tiles, self.maps)
        self.stores = Stores(tiles, self.transfers)
        self.mailbox = Mailbox(tiles)
        self.rings: dict[Value, Ring] = {}
        self.in_place = adding_in_place(kernel)
        self.changing_read_sums = changing_read_sums(kernel)
        self.reductions = group_reductions(kernel, tiles.layouts)

        self.blocks = cluster_size(kernel.body)
        self.cooperating = bool(cooperating_rank(kernel.body))
        self.persistent = any(op.name == "each_program" for op in kernel.body.walk())
        self.teams = next((op["teams"] for op in kernel.body.ops if op.name == "each_program"), 1)
        roles = next((op for op in kernel.body.ops if op.name == "roles"), None)
        self.moves_registers = bool(roles and roles["registers"] and kernel.options.num_warps in CONSUMER_REGISTERS)
        self.threads = tiles.threads * self.teams
        if roles:
            # Only a whole group of 4 warps can give up registers.
            self.threads += 4 * WARP if self.moves_registers else WARP

    # The function

    def emit(self) -> Emitted:
        tiles = self.tiles
        parameters = [self._parameter(value) for value in self.kernel.parameters]
        tiles.line(f"extern __shared__ __align__(1024) char {'block_shared' if self.teams > 1 else 'shared'}[];")
        own_memory = tiles.source.gap()
        self._locate_thread()
        prefetches = tiles.source.gap()
        self.mailbox.set_up()
        self._region(self.kernel.body)
        if not tiles.has_producer:
            self.stores.finish()

        maps = self.maps.maps
        if 0 < len(maps) <= _MOST_PREFETCHED:
            calls = ", ".join(f"prefetch_map({name})" for name in maps.values())
            prefetches.append(f"if (thread == {self.threads - WARP}) {calls};")
        shared_bytes = tiles.memory.peak
        if self.teams > 1:
            share = round_up(shared_bytes, SWIZZLE_PERIOD)
            own_memory.append(f"char* const shared = block_shared + threadIdx.x / {WARP} * {share};")
            shared_bytes = self.teams * share
        parameters += [f"const __grid_constant__ TensorMap {name}" for name in maps.values()]
        parameters += [f"int {side}" for side in _GRID]
        symbol = self._symbol()
        header = f'extern "C" __global__ void {self._bounds()}\n{symbol}(\n    ' + ",\n    ".join(parameters) + ")"
        function = CppFunction(header, tiles.source.body, self._barrier(), tiles.source.definitions)
        return Emitted(symbol, function, self._launch(shared_bytes), self.maps.all_guards())

    def _symbol(self) -> str:
        name = identifier(self.kernel.name).lstrip("0123456789_") or "tile"
        return name if name.endswith("_kernel") else f"{name}_kernel"

    def _parameter(self, value: Value) -> str:
        name = self.tiles.source.name(value.name)
        self.tiles.name_scalar(value, name)
        return f"{c_type(value.element)} {name}"

    def _bounds(self) -> str:
        if self.kernel.options.maxnreg:
            bounds = f"__maxnreg__({most_registers(self.kernel)})"
        elif self.moves_registers:
            bounds = f"__launch_bounds__({self.threads}, 1)"  # without the number of blocks, setmaxnreg is ignored
        else:
            bounds = f"__launch_bounds__({self.threads})"
        return f"{bounds} __cluster_dims__({self.blocks}, 1, 1)" if self.blocks > 1 else bounds

    def _barrier(self) -> str:
        if self.tiles.threads == WARP:
            return "__syncwarp();"
        return f"sync_consumers<{self.tiles.threads}>();" if self.tiles.has_producer else "__syncthreads();"

    def _launch(self, shared_bytes: int) -> CudaLaunch:
        kernel = self.kernel
        return CudaLaunch(
            self.threads,
            shared_bytes,
            self.blocks,
            self.persistent,
            tuple(self.maps.maps),
            early=any(op.name == "await_previous" for op in kernel.body.ops),
            cooperative=kernel.options.launch_cooperative_grid,
            warps=0 if needs_its_warps(kernel) else kernel.options.num_warps,
            shared_percent=shared_percent(kernel, self.tiles.target, shared_bytes, self.tiles.copied_bytes),
        )

    def _locate_thread(self) -> None:
        line = self.tiles.line
        line("const u32 shared_base = shared_address(shared);")
        line(f"const int thread = threadIdx.x % {WARP};" if self.teams > 1 else "const int thread = threadIdx.x;")
        line("__builtin_assume(thread >= 0 && thread < 1024);  // so that it divides by shifts")
        if self.tiles.uses_wgmma:
            line("const int warp = shuffle(thread / 32, 0);  // so that ptxas knows it to be uniform")
        if self.blocks > 1:
            line(f"const int cluster_rank = blockIdx.x % {self.blocks};")
        if not self.persistent:
            self._locate_program(self._in_clusters("blockIdx.x"))

    def _locate_program(self, number: str) -> None:
        self.tiles.line(f"const Program program = locate_program({number}, {', '.join(_GRID)});")

    def _in_clusters(self, blocks: str) -> str:
        return f"{blocks} / {self.blocks}" if self.blocks > 1 else blocks

    # The walk

    def _region(self, region: Region) -> None:
        for op in region.ops:
            if has_code(op, self.tiles.spaces):
                with self.tiles.emitting(op):
                    self._op(op)

    def _op(self, op: Op) -> None:
        tiles = self.tiles
        match op.name:
            case name if name in _SIMPLE:
                _SIMPLE[name](tiles, op)
            case name if OPS[name].elementwise:
                elementwise.emit_elementwise(tiles, op)
            case name if name in _WITH_REGIONS:
                _WITH_REGIONS[name](tiles, op, self._region)
            case name if name in _RING_OPS:
                getattr(self.rings[op.operands[-1]], name)(op)
            case "program_id":
                tiles.name_scalar(op.result, f"program.id[{op['axis']}]")
            case "num_programs":
                tiles.name_scalar(op.result, _GRID[op["axis"]])
            case "trips":
                tiles.name_scalar(op.result, tiles.bind("trips", op.result.element, tiles.read(op.operands[0])))
            case "cluster_rank":
                tiles.name_scalar(op.result, "(u16)cluster_rank")
            case "broadcast" | "reshape" | "transpose" | "slice":  # only where the result is a scalar
                tiles.name_scalar(op.result, tiles.bind(op.result.name, op.result.element, tiles.read(op.result)))
            case "reduce":
                if op is self.reductions[op][0]:
                    reductions.emit_reductions(tiles, self.reductions[op], self._region)
            case "mma":
                products.emit_mma(tiles, op, op in self.in_place, op in self.changing_read_sums)
            case "ring":
                self.rings[op.result] = Ring(tiles, self.transfers, op)
            case "block_store" | "block_reduce":
                self.stores.store(op)
            case "resume_store":
                self.stores.resume(op)
            case "keep_order":
                tiles.line('asm volatile("pmevent 0;");  // a signal that only a profiler would count')
            case "await_previous":
                self._await_previous()
            case "all_gather":
                self.mailbox.all_gather(op)
            case "barrier" if self.cooperating:
                self.mailbox.barrier()
            case "barrier":
                tiles.barrier()
            case "each_program":
                self._each_program(op)
            case "roles":
                self._roles(op)
            case _:
                raise CompilationError(op.location.report(f"scheduled IR cannot hold a {op.name}"))

    # Programs and roles

    def _await_previous(self) -> None:
        self.tiles.line("await_previous_kernel();")
        # Beside blocks that come and go, the next kernel's would crowd on a few processors. And a profiler counts
        # their wait as that kernel's time, which nobody should see who has not asked for it.
        if self.persistent and self.kernel.options.launch_pdl:
            self.tiles.line("admit_next_kernel();")

    def _each_program(self, op: Op) -> None:
        tiles = self.tiles
        programs = f"(u32){' * '.join(_GRID)}"
        first = self._in_clusters("blockIdx.x")
        step = self._in_clusters("gridDim.x")
        if self.teams > 1:  # a small grid still spreads over all the blocks
            first = f"{first} + threadIdx.x / {WARP} * {step}"
            step = f"{step} * {self.teams}"
        place = "number"
        if op["paired"]:
            # Pairs of few programs would leave multiprocessors idle.
            pairs = tiles.bind("pairs", "bool", f"{programs} > 3 * ({step})")
            first = f"({first}) << {pairs}"
            step = f"(!{pairs} ? {step} : number % 2 ? 2 * ({step}) - 1 : 1)"
            place = "from_both_ends(number, grid_x)"
        self.stores.begin_programs(op, is_last=f"number + {step} >= {programs}")
        tiles.line("#pragma unroll 1")
        with control_flow.inside_loop(tiles, op, f"for (u32 number = {first}; number < {programs}; number += {step})"):
            self._locate_program(place)
            self._region(op.regions[0])

    def _roles(self, op: Op) -> None:
        tiles = self.tiles
        warps = self.kernel.options.num_warps
        producer, consumers = op.regions
        with tiles.block(f"if ({'warp' if tiles.uses_wgmma else 'thread / 32'} >= {warps})"):
            if self.moves_registers:
                tiles.line(f'asm volatile("setmaxnreg.dec.sync.aligned.u32 {register_shares(self.kernel)[0]};");')
            # After an election, ptxas knows that a single thread issues the copies.
            with tiles.only_if(f"thread / 32 == {warps} && is_elected()"):
                self._region(producer)
        with tiles.block("else"):
            if self.moves_registers:
                tiles.line(f'asm volatile("setmaxnreg.inc.sync.aligned.u32 {register_shares(self.kernel)[1]};");')
            self._region(consumers)
            self.stores.finish()
