"""Each thread keeps one area of scratch memory, which grows as kernels need, and is freed with the thread."""

from collections.abc import Iterator
from contextlib import contextmanager

from tegula.backends.cpu import abi
from tegula.backends.cpu.code import Field, Function, Global, MemoryCell, StructPointer, Term, Variable, routine
from tegula.backends.cpu.machine import CACHE_LINE
from tegula.backends.cpu.pool.system import pthread

_KEY = Global("key", "i64")
_KEY_STATE = Global("key_state", "i32")
_ABSENT, _BEING_MADE, _MADE = range(3)


class Area(StructPointer):
    """The scratch memory itself starts on the next cache line."""

    capacity = Field("i64")
    job = Field("ptr")  # that the thread is running, if it shares one


def failure_of(block: Term) -> MemoryCell:
    return MemoryCell(block.at(abi.FAILURE), "i32")


@routine(result="i64")
def _area_key(code: Function) -> Term:
    """The first thread to come makes the key, and any other waits for that."""
    key = _KEY(code)
    state = _KEY_STATE(code)
    with code.forever() as made:
        code.leave_if(state.get("acquire").equals(_MADE), made)
        with code.when(state.replaces(_ABSENT, _BEING_MADE, "acquire")):
            pthread("key_create", key.pointer, Term(code, "ptr", 1, "@free"))
            state.set(_MADE, "release")
    return key.get()


def own_area(code: Function) -> Area:
    """Null until the thread has run a program."""
    return Area(code.call("pthread_getspecific", [_area_key(code)], "ptr"))


def _keep(area: Term) -> None:
    pthread("setspecific", _area_key(area.code), area)


@contextmanager
def area_set_aside(code: Function) -> Iterator[None]:
    """For code that may launch a kernel of its own, which must not get the area that is in use."""
    area = own_area(code)
    _keep(code.null)
    yield
    code.call("free", [own_area(code).pointer])
    _keep(area.pointer)


@routine("ptr", "ptr", "i64", "i64", "i64", "ptr")
def run_programs(code: Function, kernel: Term, block: Term, scratch: Term, first: Term, last: Term, job: Term) -> None:
    old = own_area(code)
    pointer = Variable(old.pointer)
    capacity = code.choose(old.pointer.equals(0), lambda: scratch.like(-1), old.capacity.get, scratch)
    with code.when(capacity < scratch):
        size = (scratch + (2 * CACHE_LINE - 1)) & -CACHE_LINE
        new = Area(code.call("aligned_alloc", [code.constant(CACHE_LINE), size], "ptr"))
        with code.when(new.pointer.equals(0)):
            failure_of(block).set(abi.NO_MEMORY)
            code.return_early()
        code.call("free", [old.pointer])
        new.capacity.set(scratch)
        _keep(new.pointer)
        pointer.set(new.pointer)
    area = Area(pointer.get())
    area.job.set(job)
    code.call(kernel, [block, first, last, area.pointer.at(CACHE_LINE)])
    area.job.set(0)
