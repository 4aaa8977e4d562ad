"""Checks the protocol of a kernel's rings, by running its control flow with the tiles left out.

Each loop over a ring is given a few lengths in turn, and whatever else is unknown goes one way and then the other. The
roles run by turns, each until it has to wait. An mma in flight goes on reading until it is waited for.
"""

import operator
from collections import deque
from dataclasses import dataclass, field
from itertools import product

from tegula.passes.analysis.recompute import REARRANGING

_LENGTHS = (0, 1, 2, 7)
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "and": operator.and_, "or": operator.or_}
_COPIES = ("copy", "copy_block", "copy_window")


class BrokenProtocol(AssertionError):
    pass


def _require(condition, op, message):
    if not condition:
        raise BrokenProtocol(f"{op.name} at {op.location}: {message}")


@dataclass(eq=False)
class _Ring:
    """Stages are numbered in the order in which they are filled."""

    op: object
    tiles: range
    acquired: int = 0
    waited: int = 0
    released: int = 0
    committed: int = 0  # stages whose copies `cp.async` can be asked to wait for
    missing: set = field(default_factory=set)  # the tiles of the last acquired stage that have had no copy

    @property
    def is_produced(self):
        return self.op["filled_by"] == "producer"

    @property
    def filled(self):
        return self.committed if self.op["filled_by"] == "cp.async" else self.acquired - bool(self.missing)


@dataclass(frozen=True)
class _Stage:
    ring: _Ring
    number: int

    def check_read(self, op):
        _require(self.number >= self.ring.released, op, "it reads a stage that has been released")
        _require(self.ring.acquired <= self.number + self.ring.op["stages"], op, "it reads a stage that is refilled")


def verify_rings(kernel):
    ops = list(kernel.body.walk())
    # Until a producer has its own region, its ops have no place in the consumers' order.
    if any(op.attributes.get("filled_by") == "producer" for op in ops) and all(op.name != "roles" for op in ops):
        return
    if any(op.name in ("ring", "mma_wait") for op in ops):
        for length, guess in product(_LENGTHS, (True, False)):
            _Run(kernel, length, guess).finish()


def _matters(op):
    return any(inner.name in ("mma", "mma_wait") or _takes_a_ring(inner) for inner in op.walk())


def _takes_a_ring(op):
    return bool(op.operands and op.operands[-1].made_by("ring"))


class _Run:
    """Its generators yield the op at which a role has to wait for the other."""

    def __init__(self, kernel, length, guess):
        self.body = kernel.body
        self.length = length
        self.guess = guess
        self.followed = {op for op in kernel.body.walk() if op.regions and _matters(op)}
        self.lengths = {op.operands[1] for op in self.followed if op.name == "for"}
        ops = list(kernel.body.walk())
        self.tiles = {op.operands[0]: range(len(op.results)) for op in ops if op.name == "wait"}
        self.known = {}  # numbers, rings, and for a tile in a ring its stage
        self.rings = []
        self.in_flight = deque()  # of each mma, the stages that it reads
        self.progress = 0

    def finish(self):
        for op in self._region(self.body):
            _require(False, op, "it waits for ever")
        for ring in self.rings:
            _require(not ring.missing, ring.op, "a stage lacks a tile")
            _require(ring.waited == ring.acquired, ring.op, "a stage is filled and never read")
            _require(not ring.is_produced or ring.released == ring.waited, ring.op, "a stage is never released")
        if self.in_flight:
            raise BrokenProtocol("the kernel ends with an mma in flight")

    def _value(self, value):
        if value.constant is not None:
            return min(value.constant, 2 * max(_LENGTHS)) if value in self.lengths else value.constant
        return self.length if value in self.lengths else self.known.get(value)

    def _region(self, region):
        for op in region.ops:
            if op in self.followed:
                yield from self._control_flow(op)
            elif _takes_a_ring(op):
                ring = self.known[op.operands[-1]]
                while self._must_wait(op, ring):
                    yield op
                self._use_ring(op, ring)
            else:
                self._compute(op)

    def _control_flow(self, op):
        if op.name == "roles":
            yield from self._side_by_side(*map(self._region, op.regions))
        elif op.name == "if":
            condition = self._value(op.operands[0])
            yield from self._region(op.regions[0 if (self.guess if condition is None else condition) else 1])
        elif op.name == "for":
            for trip in range(*map(self._value, op.operands[:3])):
                self.known[op.regions[0].arguments[0]] = trip
                yield from self._region(op.regions[0])
        else:
            for _ in range(2 if op.name == "each_program" else self.length):
                for region in op.regions:
                    yield from self._region(region)

    def _side_by_side(self, *roles):
        while roles:
            before = self.progress
            waiting = {role: op for role in roles if (op := next(role, None))}
            if self.progress == before and len(waiting) == len(roles):
                yield from waiting.values()
            roles = tuple(waiting)

    def _must_wait(self, op, ring):
        if not ring.is_produced:
            return False
        if op.name == "acquire":
            return ring.acquired - ring.released == ring.op["stages"]
        if op.name == "drain":
            return ring.released < ring.acquired
        return op.name == "wait" and not op["again"] and ring.waited == ring.filled

    def _use_ring(self, op, ring):
        self.progress += 1
        if op.name == "acquire":
            _require(not ring.missing, op, "the stage before lacks a tile")
            _require(ring.acquired - ring.waited < ring.op["stages"], op, "it takes a stage that was never read")
            ring.acquired += 1
            ring.missing = {(tile, 0, 1) for tile in ring.tiles}  # each with the number of a part, and of all
        elif op.name in _COPIES:
            # Loops that share a ring may cut a tile differently, so a stage's first copy into it says how.
            tile = op["tile"]
            parts = op.attributes.get("parts", 1)
            if (tile, 0, 1) in ring.missing:
                ring.missing.remove((tile, 0, 1))
                ring.missing.update((tile, part, parts) for part in range(parts))
            place = tile, op.attributes.get("part", 0), parts
            _require(place in ring.missing, op, "no acquired stage lacks its tile")
            ring.missing.remove(place)
        elif op.name == "commit":
            _require(not ring.missing, op, "the stage lacks a tile")
            ring.committed = ring.acquired
        elif op.name == "wait":
            number = ring.released if op["again"] else ring.waited
            _require(number < (ring.waited if op["again"] else ring.filled), op, "there is no such stage")
            ring.waited += not op["again"]
            self.known |= dict.fromkeys(op.results, _Stage(ring, number))
        elif op.name == "release" and ring.is_produced:
            _require(ring.released < ring.waited, op, "it releases a stage that was never waited for")
            ring.released += 1

    def _compute(self, op):
        operands = [self._value(value) for value in op.operands]
        if op.name == "ring":
            self.rings.append(_Ring(op, self.tiles[op.result]))
            self.known[op.result] = self.rings[-1]
        elif op.name in REARRANGING:
            self.known[op.result] = operands[0]
        elif op.name in (*_ARITHMETIC, "compare") and not op.result.shape:
            function = _ARITHMETIC.get(op.name) or getattr(operator, op["predicate"])
            self.known[op.result] = function(*operands) if all(isinstance(each, int) for each in operands) else None
        else:
            self._read(op)

    def _read(self, op):
        stages = [stage for value in op.reads() if isinstance(stage := self.known.get(value), _Stage)]
        for stage in stages:
            stage.check_read(op)
        if op.name == "mma" and op["instruction"] == "wgmma":
            self.in_flight.append(stages)
            if not op["in_flight"]:
                self._finish_all_but(0, op)
        elif op.name == "mma_wait":
            self._finish_all_but(op["pending"], op)

    def _finish_all_but(self, pending, op):
        while len(self.in_flight) > pending:
            for stage in self.in_flight.popleft():
                stage.check_read(op)
