"""Feeds a loop's early loads through a ring of stages in shared memory.

With a producer, the loop only gains the ring's ops, and roles.py then moves the filling to another thread. Without one,
the loop fills its own ring, some iterations ahead:

    for trip in range(ahead): fill(trip)
    for trip in range(trips): wait; fill(trip + ahead); body

A product that only adds to what the loop carries stays in flight into the next iteration, so its stage is given up
one iteration late.
"""

from dataclasses import dataclass

from tegula.backends.cuda.clusters import cluster_size
from tegula.backends.cuda.lookahead import behind, depth_of, early_loads
from tegula.backends.cuda.notes import Notes
from tegula.backends.cuda.products import may_follow
from tegula.backends.cuda.roles import producer_obstacle
from tegula.backends.cuda.shared_tiles import SharedTile
from tegula.backends.cuda.tensor_maps import box_rows
from tegula.backends.cuda.views import beneath
from tegula.backends.cuda.warpgroups import contiguous_axis
from tegula.ir.builder import Builder, region_taking
from tegula.ir.nodes import Kernel, Op, Region, Value, users_of
from tegula.ir.ops import types_of
from tegula.ir.types import I32, Type
from tegula.passes.addresses import Addresses
from tegula.passes.recompute import REARRANGING

_TMA_COPIES = {"block_load": "copy_block", "window_load": "copy_window"}


@dataclass
class _Plan:
    loop: Op
    loads: list[Op]
    axes: tuple[int, ...]
    stages: int

    @property
    def by_tma(self) -> bool:
        return self.loads[0].name in _TMA_COPIES


def build_rings(kernel: Kernel, notes: Notes) -> None:
    addresses, plans = Addresses(kernel), []
    for loop, loads in early_loads(kernel, notes).items():
        blocks = [load for load in loads if load.name in _TMA_COPIES]
        if loads := blocks or [load for load in loads if _can_copy(load, addresses, notes)]:
            axes = tuple(max(contiguous_axis(load, addresses), 0) for load in loads)
            plans.append(_Plan(loop, loads, axes, depth_of(loop, kernel)))
    mapped = [load for plan in plans if plan.by_tma for load in plan.loads]
    if obstacle := mapped and producer_obstacle(kernel, mapped):
        notes.add(mapped[0], f"roles: no producer, because {obstacle}")
    shared: dict[object, Value] = {}
    for plan in plans:
        region = next(region for region in kernel.body.regions() if plan.loop in region.ops)
        at, builder = region.ops.index(plan.loop), Builder(Region(), plan.loop.location)
        filler = "cp.async" if not plan.by_tma else "tma" if obstacle else "producer"
        ring = builder.value("ring", [], Type(I32), stages=plan.stages, filled_by=filler)
        ring.name = "ring"
        made = _RingBuilder(kernel, plan, builder, notes)
        if plan.by_tma:
            # Barriers are set up once, at the start. Loops with like tiles take turns in one ring.
            kind = (plan.stages, plan.axes, *((load.result.type, made.multicasts(load)) for load in plan.loads))
            declaration = builder.region.ops.pop()
            if shared.setdefault(kind, ring) is ring:
                kernel.body.ops.insert(0, declaration)
                at += region is kernel.body
            ring = shared[kind]
        made.build(ring, filler)
        region.ops[at : at + 1] = builder.region.ops


def _can_copy(load: Op, addresses: Addresses, notes: Notes) -> bool:
    pointer, mask, other = load.operands
    size, axis = load.result.element.size, max(contiguous_axis(load, addresses), 0)
    if repr(other.constant) not in ("0", "0.0"):
        notes.add(load, "load: not started early, because cp.async can fill only with zeros")
    elif addresses.vector_width(pointer, axis, 16 // size, mask) * size < 4:
        notes.add(load, "load: not started early, because cp.async needs 4 aligned bytes under one mask")
    else:
        return True
    return False


class _RingBuilder:
    def __init__(self, kernel: Kernel, plan: _Plan, builder: Builder, notes: Notes) -> None:
        self.kernel, self.plan, self.builder, self.notes = kernel, plan, builder, notes
        self.body = plan.loop.regions[0]
        self.users = users_of(kernel.body)
        self.addressing = behind([value for load in plan.loads for value in load.operands], self.body.ops)

    def build(self, ring: Value, filler: str) -> None:
        builder, body, loop = self.builder, self.body, self.plan.loop
        trip, trips, ahead = body.arguments[0], loop.operands[1], self.plan.stages - 1
        self.ring, self.producer = ring, filler == "producer"
        for load in self.plan.loads:
            how = "TMA" if self.plan.by_tma else "cp.async"
            how += " multicast" * (self.producer and self.multicasts(load))
            how += " in im2col mode" * (load.name == "window_load")
            how += f" into a ring of {self.plan.stages} stages" + ", by a producer" * self.producer
            self.notes.add(load, f"load: {how}")
        with builder.inside(Region()) as fill:
            if self.producer:
                self._fill(trip)
            else:
                # Written so that nothing wraps, even for an unsigned counter.
                self._fill_if(builder.compare("gt", builder.binary("sub", trips, trip), ahead), trip, ahead)
        if not self.producer:
            with builder.inside(region_taking([trip.type])) as prologue:
                self._fill_if(builder.compare("lt", prologue.arguments[0], trips), prologue.arguments[0], 0)
            builder.loop([builder.like(bound, trip) for bound in (0, ahead, 1)], [], prologue)
        with builder.inside(Region()) as head:
            tiles = self._wait()
        flying = self._products_in_flight(tiles, [op for op in body.ops if op.name == "product"])
        with builder.inside(Region()) as tail:
            if flying:
                builder.emit("settle", pending=len(flying))
                self._release_if(builder.compare("gt", trip, 0))
            elif self.producer:
                builder.emit("release", [ring])
        if self.producer:
            body.ops = [*fill.ops, *head.ops, *body.ops, *tail.ops]
        else:
            body.ops = [*head.ops, *body.ops, *tail.ops, *fill.ops] if flying else [*head.ops, *fill.ops, *body.ops]
        builder.region.ops.append(loop)
        if flying:
            self._settle_after(flying)
            self._release_if(builder.compare("gt", trips, 0))

    def multicasts(self, load: Op) -> bool:
        """Whether every block of the cluster loads the same tile, and can take an equal part of it."""
        blocks = cluster_size(self.kernel.body)
        tile = SharedTile(load.result.element, load.result.shape, self.plan.axes[self.plan.loads.index(load)])
        sources = behind(load.operands, list(self.kernel.body.walk()))
        return blocks > 1 and all(op.name != "cluster_rank" for op in sources) and bool(box_rows(tile, blocks))

    def _fill(self, trip: Value) -> None:
        builder, copies = self.builder, {self.body.arguments[0]: trip}
        builder.region.ops += [op.copy(copies) for op in self.addressing]
        builder.emit("acquire", [self.ring])
        for number, load in enumerate(self.plan.loads):
            operands = [copies.get(value, value) for value in load.operands]
            if self.plan.by_tma:
                how = {**load.attributes, "multicast": self.producer and self.multicasts(load)}
                copy = builder.emit(
                    _TMA_COPIES[load.name],
                    [*operands, self.ring],
                    tile=number,
                    tf32=self._only_tf32(load.result),
                    **how,
                )
            else:
                copy = builder.emit("copy", [*operands[:2], self.ring], tile=number)
            copy.location = load.location

    def _fill_if(self, condition: Value, trip: Value, ahead: int) -> None:
        with self.builder.inside(Region()) as fill:
            self._fill(self.builder.binary("add", trip, ahead))
        self.builder.branch(condition, fill)
        # Also when nothing was copied, so that `wait` always has the same number of later groups to leave pending.
        self.builder.emit("commit", [self.ring])

    def _release_if(self, condition: Value) -> None:
        if self.producer:
            with self.builder.inside(Region()) as release:
                self.builder.emit("release", [self.ring])
            self.builder.branch(condition, release)

    def _only_tf32(self, tile: Value) -> bool:
        """Whether every use would round the tile to tf32, so that TMA may do it."""

        def rounds(user: Op | Region) -> bool:
            if not isinstance(user, Op):
                return False
            if user.name == "product":
                return user["instruction"] != "fma" and user.operands[2] is not tile
            return self._only_tf32(user.result) if user.name in REARRANGING else user.attributes.get("tf32", False)

        return tile.element.name == "f32" and all(map(rounds, self.users.get(tile, [])))

    def _wait(self) -> list[Value]:
        """Puts the ring's tiles in the place of the loads: as they lie for a dot, and fetched for anything else."""
        loads, replacements = self.plan.loads, {}
        types = types_of([load.result for load in loads])
        tiles = self.builder.emit("wait", [self.ring], types, axes=self.plan.axes).results
        for load, tile, axis in zip(loads, tiles, self.plan.axes, strict=True):
            tile.name = load.result.name
            for user in self.users.get(load.result, []):
                if isinstance(user, Op) and user.name == "stage" and user["axis"] in (-1, axis):
                    replacements[user.result] = tile
            load.name, load.operands, load.attributes = "fetch", [tile], {}
        self.body.substitute(replacements)
        self.body.ops = [op for op in self.body.ops if replacements.keys().isdisjoint(op.results)]
        return tiles

    def _products_in_flight(self, tiles: list[Value], products: list[Op]) -> list[Op]:
        """All of the loop's products, if nothing looks at their sums and nothing else changes what they read."""
        body, users = self.body, users_of(self.body)
        made_here = {value for op in body.walk() for value in op.results}
        for product in products:
            factors = [beneath(value)[0] for value in product.operands[:2]]
            lasting = all(each in tiles or (each.made_by("stage") and each not in made_here) for each in factors)
            first = last = product
            while (earlier := first.operands[2].made_by("product")) and earlier in products:
                first = earlier
            while (later := users.get(last.result, [body])[0]) in products and isinstance(later, Op):
                last = later
            carried = dict(zip(body.results, body.arguments[1:], strict=True)).get(last.result)
            alone = all(len(users.get(value, [])) == 1 for value in (product.operands[2], product.result))
            if not (may_follow(first, product) and lasting and alone and carried is first.operands[2]):
                return []
        if sum(op.name == "product" for op in body.walk()) > len(products):
            return []
        for product in products:
            product.attributes["in_flight"] = True
        return products

    def _settle_after(self, flying: list[Op]) -> None:
        loop = self.plan.loop
        places = [at for at, value in enumerate(self.body.results) if value.op in flying]
        settled = [loop.results[at] for at in places]
        for at in places:
            loop.results[at] = Value(loop.results[at].type, loop.results[at].name, loop)
        sums = [loop.results[at] for at in places]
        self.builder.region.ops.append(Op("settle", sums, settled, {"pending": 0}, [], loop.location))
