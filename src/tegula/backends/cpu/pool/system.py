"""What the pool takes from the C library."""

from collections.abc import Iterator
from contextlib import contextmanager

from tegula.backends.cpu.code import Function, Term

# Room for a mutex, a condition variable or a thread's attributes, on any system.
OPAQUE_BYTES = 128
OPAQUE = f"[{OPAQUE_BYTES} x i8]"


def pthread(name: str, *arguments: Term) -> Term:
    """Calls a function that gives 0 for success."""
    return arguments[0].code.call(f"pthread_{name}", arguments, "i32")


@contextmanager
def locked(mutex: Term) -> Iterator[None]:
    pthread("mutex_lock", mutex)
    yield
    pthread("mutex_unlock", mutex)


def give_way(code: Function) -> None:
    code.call("sched_yield", [], "i32")


def nanoseconds(code: Function, clock: int) -> Term:
    now = code.stack("[2 x i64]")
    code.call("clock_gettime", [code.constant(clock, "i32"), now], "i32")
    return code.load(now, "i64") * 1_000_000_000 + code.load(now.at(1, "i64"), "i64")


def microseconds(code: Function) -> Term:
    """By the real-time clock, since it alone has the same number on every system."""
    return nanoseconds(code, clock=0) // 1000
