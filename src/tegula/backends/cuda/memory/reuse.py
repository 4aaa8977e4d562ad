"""Adds a barrier wherever a block writes to shared memory that some of its threads may still be reading.

A freed buffer may be read by slower threads until the next barrier, so a claim that overlaps one gets a barrier of its
own. In this loop, each reduction's barrier frees the other's buffer, and neither claim needs one:

    repeat: claim a, barrier, free a, claim b, barrier, free b
"""

from collections.abc import Iterator
from typing import TypeAlias

from tegula.backends.cuda.memory.allocation import Allocation
from tegula.backends.cuda.statements import Barrier, Claim, Free, Scope, Statement

_InUse: TypeAlias = frozenset[Allocation]  # the freed buffers that may still be read


def guard_reused_memory(statements: list[Statement]) -> None:
    if waiting := claims_that_wait(statements):
        _insert_barriers(statements, waiting)


def claims_that_wait(statements: list[Statement]) -> set[Claim]:
    waiting: set[Claim] = set()
    _follow(_skeleton(statements), frozenset(), waiting)
    return waiting


def _insert_barriers(statements: list[Statement], waiting: set[Claim]) -> None:
    for at, statement in reversed(list(enumerate(statements))):
        if isinstance(statement, Scope):
            _insert_barriers(statement.body, waiting)
        elif statement in waiting:
            statements.insert(at, Barrier())


def _skeleton(statements: list[Statement]) -> list[Statement]:
    """Only what concerns shared memory, since each loop's body is followed twice."""
    kept: list[Statement] = []
    for statement in statements:
        if isinstance(statement, Scope):
            body = _skeleton(statement.body)
            kept += [Scope(statement.header, body)] if body and statement.header else body
        elif not isinstance(statement, str):
            kept.append(statement)
    return kept


def _follow(statements: list[Statement], in_use: _InUse, waiting: set[Claim]) -> _InUse:
    for statement in statements:
        if isinstance(statement, Claim) and any(map(statement.allocation.overlaps, in_use)):
            waiting.add(statement)
        if isinstance(statement, Barrier) or statement in waiting:
            in_use = frozenset(allocation for allocation in in_use if allocation.lingers)
        elif isinstance(statement, Free):
            in_use |= {statement.allocation}
        elif isinstance(statement, Scope):
            # It may not run at all, so its barriers free nothing.
            follow = _follow_loop if statement.may_repeat else _follow
            in_use |= follow(statement.body, in_use, waiting)
    return in_use


def _follow_loop(body: list[Statement], in_use: _InUse, waiting: set[Claim]) -> _InUse:
    freed = frozenset(each.allocation for each in _flattened(body) if isinstance(each, Free))
    claimed = {each.allocation for each in _flattened(body) if isinstance(each, Claim)}
    # A buffer that outlives its trip is still being read when the next trip claims it.
    outliving = claimed - freed
    after_one_trip = _follow(body, in_use, waiting)
    _follow(body, in_use | after_one_trip | outliving, waiting)
    return freed  # since a loop may be left anywhere


def _flattened(statements: list[Statement]) -> Iterator[Statement]:
    for statement in statements:
        if isinstance(statement, Scope):
            yield from _flattened(statement.body)
        else:
            yield statement
