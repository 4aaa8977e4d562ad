"""The kernel's function: its parameters, its control flow, and the walk that hands each op to its emitter."""

from collections.abc import Callable, Sequence

from tegula.backends.artifact import CudaLaunch
from tegula.backends.cuda.emit import (
    atomics,
    butterflies,
    cluster_sums,
    elementwise,
    global_access,
    prefetch,
    reductions,
    scans,
)
from tegula.backends.cuda.emit.arithmetic import c_type
from tegula.backends.cuda.emit.mailboxes import Mailbox
from tegula.backends.cuda.emit.mma import products, turns
from tegula.backends.cuda.emit.rings import Ring
from tegula.backends.cuda.emit.source import identifier, tight
from tegula.backends.cuda.emit.tiles import Tiles
from tegula.backends.cuda.emit.tma.boxes import Transfers
from tegula.backends.cuda.emit.tma.stores import Stores
from tegula.backends.cuda.emit.writer import Registers
from tegula.backends.cuda.layout.layouts import WARP
from tegula.backends.cuda.layout.shared_tiles import round_up
from tegula.backends.cuda.memory.allocation import Allocation
from tegula.backends.cuda.mma.warpgroups import most_registers
from tegula.backends.cuda.partition.clusters import cluster_size, cooperating_rank
from tegula.backends.cuda.schedule.roles import CONSUMER_REGISTERS, PRODUCER_REGISTERS
from tegula.backends.cuda.tma.tensor_maps import TensorMaps
from tegula.errors import CompilationError
from tegula.ir.nodes import Op, Region, Value
from tegula.ir.ops import OPS
from tegula.passes.analysis.aliasing import is_access
from tegula.passes.analysis.recompute import REARRANGING

_SIMPLE: dict[str, Callable[[Tiles, Op], None]] = {
    "load": global_access.emit_load,
    "store": global_access.emit_store,
    "atomic": atomics.emit_atomic,
    "compare_exchange": atomics.emit_atomic,
    "fetch": elementwise.emit_fetch,
    "keep": Tiles.keep,
    "reduce_scatter": cluster_sums.emit_reduce_scatter,
    "concat": elementwise.emit_concat,
    "gather": butterflies.emit_gather,
    "inline_asm": elementwise.emit_inline_asm,
    "print": elementwise.emit_print,
    "assert": elementwise.emit_assert,
    "mma_wait": products.emit_mma_wait,
    "keep_packed": prefetch.emit_keep_packed,
    "prefetch": prefetch.emit_prefetch,
    "take_turn": turns.emit_take_turn,
    "pass_turn": turns.emit_pass_turn,
}
_RING_OPS = ("acquire", "copy", "copy_block", "copy_window", "commit", "wait", "release", "drain")
_MOST_PREFETCHED = 16  # tensor maps
_GRID = ("grid_x", "grid_y", "grid_z")


class KernelEmitter:
    def __init__(self, tiles: Tiles) -> None:
        self.tiles, self.kernel = tiles, tiles.kernel
        self.transfers = Transfers(tiles, TensorMaps(self.kernel))
        self.stores = Stores(tiles, self.transfers)
        self.mailbox = Mailbox(tiles)
        self.cooperating = bool(cooperating_rank(self.kernel.body))
        self.rings: dict[Value, Ring] = {}
        self.blocks = cluster_size(self.kernel.body)
        self.persistent = any(op.name == "each_program" for op in self.kernel.body.walk())
        self.teams = next((op["teams"] for op in self.kernel.body.ops if op.name == "each_program"), 1)
        self.threads = tiles.threads * self.teams
        name = identifier(self.kernel.name).lstrip("0123456789_") or "tile"
        self.symbol = name if name.endswith("_kernel") else f"{name}_kernel"

    def emit(self) -> tuple[str, CudaLaunch]:
        tiles, parameters = self.tiles, []
        for value in self.kernel.parameters:
            tiles.name_scalar(value, name := tiles.source.name(value.name))
            parameters.append(f"{c_type(value.element)} {name}")
        tiles.line(f"extern __shared__ __align__(1024) char {'block_' * (self.teams > 1)}shared[];")
        own_memory = tiles.source.gap()
        tiles.line("const u32 shared_base = shared_address(shared);")
        tiles.line(f"const int thread = threadIdx.x{f' % {WARP}' * (self.teams > 1)};")
        tiles.line("__builtin_assume(thread >= 0 && thread < 1024);  // so that it divides by shifts")
        if products.uses_wgmma(tiles):
            tiles.line("const int warp = shuffle(thread / 32, 0);  // so that ptxas knows it to be uniform")
        if self.blocks > 1:
            tiles.line(f"const int cluster_rank = blockIdx.x % {self.blocks};")
        if not self.persistent:
            self._locate_program(f"blockIdx.x{f' / {self.blocks}' * (self.blocks > 1)}")
        prefetches = tiles.source.gap()
        tiles.limit_unrolling(max((layout.registers for layout in tiles.layouts.values()), default=0))
        self.mailbox.set_up()
        self.region(self.kernel.body)
        if not tiles.has_producer:
            self.stores.finish()
        maps = self.transfers.maps.maps
        if 0 < len(maps) <= _MOST_PREFETCHED:
            calls = ", ".join(f"prefetch_map({name})" for name in maps.values())
            prefetches(f"if (thread == {self.threads - WARP}) {calls};")
        parameters += [f"const __grid_constant__ TensorMap {name}" for name in maps.values()]
        parameters += [f"int {side}" for side in _GRID]
        early = any(op.name == "await_previous" for op in self.kernel.body.ops)
        shared_bytes = tiles.memory.peak
        if self.teams > 1:
            share = round_up(shared_bytes, 1024)
            own_memory(f"char* const shared = block_shared + threadIdx.x / {WARP} * {share};")
            shared_bytes = self.teams * share
        launch = CudaLaunch(self.threads, shared_bytes, self.blocks, self.persistent, tuple(maps), early=early)
        return tiles.source.text(self._header(parameters)), launch

    def _header(self, parameters: list[str]) -> str:
        # setmaxnreg is ignored unless the bounds name the number of blocks.
        bounds = f"__launch_bounds__({self.threads}{', 1' * (self.threads > self.tiles.threads * self.teams + WARP)})"
        bounds = f"__maxnreg__({most_registers(self.kernel)})" if self.kernel.options.maxnreg else bounds
        cluster = f" __cluster_dims__({self.blocks}, 1, 1)" * (self.blocks > 1)
        return f'extern "C" __global__ void {bounds}{cluster}\n{self.symbol}(\n    ' + ",\n    ".join(parameters) + ")"

    def _locate_program(self, number: str) -> None:
        self.tiles.line(f"const Program program = locate_program({number}, {', '.join(_GRID)});")

    def region(self, region: Region) -> None:
        tiles, outer = self.tiles, (self.tiles.op, self.tiles.region)
        # A product may overwrite these. The arguments of a `while` loop's test are still needed by its body.
        is_test = bool(tiles.loops) and tiles.loops[-1].name == "while" and region is tiles.loops[-1].regions[0]
        local = {*([] if is_test else region.arguments), *(value for op in region.ops for value in op.results)}
        holding = self._rings_ending_in(region)
        for position, op in enumerate(region.ops):
            if self._is_computed_where_used(op, region):
                continue
            tiles.op, tiles.region, scratch, tiles.scratch = op, region, tiles.scratch, []
            if op.results or op.operands:
                tiles.source.point_at(op.location)
            if allocation := self._emit(op, local):
                holding.setdefault(_last_use(op.result, region, position), []).append(allocation)
            for allocation in (*tiles.scratch, *holding.pop(position, [])):
                tiles.memory.free(allocation)
            tiles.scratch, tiles.spilled, tiles.converted = scratch, {}, {}
            if any(value.shape for value in op.operands) or op.regions or is_access(op) or op.name == "mma_wait":
                tiles.just_synchronized &= op.name == "stage"
        tiles.op, tiles.region = outer

    def _rings_ending_in(self, region: Region) -> dict[int, list[Allocation]]:
        """By position. The consumers have waited for all that a producer copied, so its rings can be used again."""
        ending: dict[int, list[Allocation]] = {}
        is_consumers = any(op.name == "roles" and op.regions[1] is region for op in self.kernel.body.ops)
        for value, ring in self.rings.items() if is_consumers and not self.persistent else ():
            ending.setdefault(_last_use(value, region, 0), []).append(ring.allocation)
        return ending

    def _is_computed_where_used(self, op: Op, region: Region) -> bool:
        if op.name in ("constant", "assume") or (op.name in REARRANGING and op.result.shape):
            return True
        if len(op.results) != 1 or op.result in self.tiles.unstored:
            return len(op.results) == 1
        # A nameless step of an expression stays part of that expression, as it was in the user's source.
        value, (user, *others) = op.result, self.tiles.users.get(op.result, [region])
        if not OPS[op.name].elementwise or value.name or others or not isinstance(user, Op) or user not in region.ops:
            return False
        if not value.shape:
            scalar = not any(each.shape for each in user.operands)
            return scalar and (user.name in ("if", "load", "store") or OPS[user.name].elementwise)
        if user.name != "store" and not OPS[user.name].elementwise:
            return False
        wanted = self.tiles.layouts.get(user if user.name == "store" else user.result)
        return wanted == self.tiles.layouts[value] and not elementwise.works_in_pairs(self.tiles, op)

    def _emit(self, op: Op, local: set[Value]) -> Allocation | None:
        """Returns the shared memory that the op's result occupies, if that can be used again."""
        tiles = self.tiles
        match op.name:
            case name if name in _SIMPLE:
                _SIMPLE[name](tiles, op)
            case name if OPS[name].elementwise:
                elementwise.emit_elementwise(tiles, op)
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
            case "broadcast" | "reshape" | "transpose" | "slice":
                tiles.name_scalar(op.result, tiles.bind(op.result.name, op.result.element, tiles.read(op.result)))
            case "reduce" | "scan":
                (reductions.emit_reduce if op.name == "reduce" else scans.emit_scan)(tiles, op, self.region)
            case "stage":
                return products.emit_stage(tiles, op)
            case "mma":
                products.emit_mma(tiles, op, op.operands[2] in local and len(tiles.users[op.operands[2]]) == 1)
            case "ring":
                self.rings[op.result] = ring = Ring(tiles, self.transfers, op)
                return ring.allocation if op["filled_by"] == "cp.async" or not tiles.has_producer else None
            case "block_store":
                self.stores.store(op)
            case "resume_store":
                self.stores.resume(op)
            case "await_previous":
                tiles.line("await_previous_kernel();")
                # Beside blocks that come and go, the next kernel's would crowd on a few processors. And a profiler
                # counts their wait as that kernel's time, which nobody should see who has not asked for it.
                if self.persistent and self.kernel.options.launch_pdl:
                    tiles.line("admit_next_kernel();")
            case "all_gather":
                self.mailbox.all_gather(op)
            case "barrier" if self.cooperating:
                self.mailbox.barrier()
            case "barrier":
                tiles.barrier(needed=False)
            case "for" | "while" | "if" | "each_program" | "roles":
                getattr(self, f"_{op.name}")(op)
            case _:
                raise CompilationError(op.location.report(f"scheduled IR cannot hold a {op.name}"))
        return None

    # Control flow

    def _carry(self, op: Op) -> list[Registers]:
        """Declares the variables of a loop's carried values, which its regions' arguments and its results share."""
        variables = []
        for at, result in enumerate(op.results, -len(op.results)):
            argument = op.regions[-1].arguments[at]
            variable = self.tiles.declare(argument.name or result.name, result.type, self.tiles.layout_of(argument))
            variables.append(variable)
            self.tiles.assign(variable, op.operands[at])
            self.tiles.homes |= dict.fromkeys([result, *(region.arguments[at] for region in op.regions)], variable)
        return variables

    def _finish(self, region: Region, variables: Sequence[Registers]) -> None:
        """Emits a region and assigns what it yields, all as if at once."""
        tiles = self.tiles
        self.region(region)
        changes = [
            (variable, value)
            for variable, value in zip(variables, region.results, strict=True)
            if tiles.homes.get(value) != variable
        ]
        copies = {}
        for variable, value in changes:
            if value.constant is None and tiles.homes.get(value) in (None, *variables):
                copies[variable] = tiles.declare("next", variable.type, variable.layout)
                tiles.assign(copies[variable], value)
        for variable, value in changes:
            if variable in copies:
                with tiles.each(variable.layout.registers) as register:
                    tiles.line(f"{variable[register]} = {copies[variable][register]};")
            else:
                tiles.assign(variable, value)
        tiles.spilled, tiles.just_synchronized = {}, False

    def _enter(self, loop: Op) -> None:
        self.tiles.loops.append(loop)
        self.tiles.spilled, self.tiles.just_synchronized = {}, False

    def _for(self, op: Op) -> None:
        tiles, counter, variables = self.tiles, op.regions[0].arguments[0], self._carry(op)
        start, stop, step = (tight(tiles.read(bound)) for bound in op.operands[:3])
        tiles.name_scalar(counter, name := tiles.source.name(counter.name))
        self._enter(op)
        if any(inner.name in ("acquire", "wait", "mma") for inner in op.walk()):
            tiles.line("#pragma unroll 1")
        stepping = f"{name} < {stop}; {name}++" if step == "1" else f"{name} < {stop} && {step} > 0; {name} += {step}"
        with tiles.block(f"for ({c_type(counter.element)} {name} = {start}; {stepping})"):
            self._finish(op.regions[0], variables)
        tiles.loops.pop()

    def _while(self, op: Op) -> None:
        tiles, variables, (test, body) = self.tiles, self._carry(op), op.regions
        self._enter(op)
        with tiles.block("while (true)"):
            with tiles.block(""):  # so that the body, which changes the variables, recalls no copy of them
                self.region(test)
                tiles.line(f"if (!{tight(tiles.read(test.results[0]))}) break;")
            self._finish(body, variables)
        tiles.loops.pop()

    def _if(self, op: Op) -> None:
        tiles, synchronized = self.tiles, self.tiles.just_synchronized
        variables = [tiles.allocate(result) for result in op.results]
        for header, arm in zip((f"if ({tiles.read(op.operands[0])})", "else"), op.regions, strict=True):
            if arm.ops or arm.results or header != "else":
                tiles.just_synchronized = synchronized
                with tiles.block(header):
                    self._finish(arm, variables)

    def _each_program(self, op: Op) -> None:
        first, step = (f"{side}.x{f' / {self.blocks}' * (self.blocks > 1)}" for side in ("blockIdx", "gridDim"))
        if self.teams > 1:  # a small grid still spreads over all the blocks
            first, step = f"{first} + threadIdx.x / {WARP} * {step}", f"{step} * {self.teams}"
        programs = f"(u32){' * '.join(_GRID)}"
        stride, place = step, "number"
        if op["paired"]:
            # Pairs of few programs would leave multiprocessors idle.
            pairs = self.tiles.bind("pairs", "bool", f"{programs} / 4 >= {step}")
            first = f"({first}) << {pairs}"
            stride = f"(!{pairs} ? {step} : number % 2 ? 2 * ({step}) - 1 : 1)"
            place = "from_both_ends(number, grid_x)"
        self.stores.begin_programs(op, f"number + {stride} >= {programs}")
        self._enter(op)
        self.tiles.line("#pragma unroll 1")
        with self.tiles.block(f"for (u32 number = {first}; number < {programs}; number += {stride})"):
            self._locate_program(place)
            self.region(op.regions[0])
        self.tiles.loops.pop()

    def _roles(self, op: Op) -> None:
        tiles, warps, (producer, consumers) = self.tiles, self.kernel.options.num_warps, op.regions
        moves = op["registers"] and warps in CONSUMER_REGISTERS
        self.threads += 4 * WARP if moves else WARP
        with tiles.block(f"if ({'warp' if products.uses_wgmma(tiles) else 'thread / 32'} >= {warps})"):
            if moves:
                tiles.line(f'asm volatile("setmaxnreg.dec.sync.aligned.u32 {PRODUCER_REGISTERS[warps]};");')
            # After an election, ptxas knows that a single thread issues the copies.
            with tiles.only_if(f"thread / 32 == {warps} && is_elected()"):
                self.region(producer)
        with tiles.block("else"):
            if moves:
                tiles.line(f'asm volatile("setmaxnreg.inc.sync.aligned.u32 {CONSUMER_REGISTERS[warps]};");')
            self.region(consumers)
            self.stores.finish()


def _last_use(value: Value, region: Region, position: int) -> int:
    """The position of the last op that reads the value, a view or a ring's tile of it, or ends a product of it."""
    aliases = {value}
    for at, op in enumerate(region.ops):
        for inner in op.walk():
            if not aliases.isdisjoint(inner.operands):
                position = at if inner.name not in REARRANGING or inner is not op else position
                if inner.name in (*REARRANGING, "wait") or inner.attributes.get("in_flight"):
                    aliases.update(inner.results)
    return position
