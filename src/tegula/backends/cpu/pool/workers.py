"""The pool's own threads, which last from one launch to the next.

The caller works too, and waits only for workers that have joined, so a late or dead worker never blocks it.
"""

from tegula.backends.cpu.code import Function, Global, Term, routine
from tegula.backends.cpu.machine import CACHE_LINE
from tegula.backends.cpu.pool.jobs import Job, await_threads, drain
from tegula.backends.cpu.pool.system import OPAQUE, give_way, locked, pthread

_PROCESS = Global("process", "i32")  # the one that the workers belong to
# The process's number while a launch has the pool, and minus that while it is free. So whatever state a fork finds it
# in, it is not free in the child.
_HOLDER = Global("holder", "i32")
_WORKERS = Global("workers", "i64")
_MUTEX = Global("mutex", OPAQUE, alignment=CACHE_LINE)
_WAKE = Global("wake", OPAQUE, alignment=CACHE_LINE)  # a condition variable
_GENERATION = Global("generation", "i32", alignment=CACHE_LINE)  # counts the jobs
_CURRENT = Global("current", "ptr")  # the job, or null
_JOINED = Global("joined", "i32")  # how many workers may be looking at it
_TURNS_AWAKE = 200  # some tens of microseconds


@routine(Job)
def run_on_workers(code: Function, job: Job) -> None:
    process = code.call("getpid", [], "i32")
    holder = _HOLDER(code)
    with code.scope() as acquired:
        with code.when(_PROCESS(code).update("xchg", process, "seq_cst").differs(process)):
            _reset(code)
            holder.set(process, "seq_cst")
            code.leave(acquired)
        code.leave_if(holder.replaces(-process, process, "seq_cst"), acquired)
        drain(code, job, 0)  # another launch has the workers
        code.return_early()
    _start_workers(code, job.threads.get() - 1)

    _CURRENT(code).set(job.pointer, "seq_cst")
    with locked(_MUTEX(code).pointer):
        _GENERATION(code).add(1, "seq_cst")
    pthread("cond_broadcast", _WAKE(code).pointer)
    drain(code, job, 0)
    _CURRENT(code).set(0, "seq_cst")
    await_threads(_JOINED(code), job)
    holder.set(-process, "seq_cst")


def _reset(code: Function) -> None:
    """For the first launch of a process. A forked child has none of its parent's workers, whatever they left behind."""
    _WORKERS(code).set(0)
    _JOINED(code).set(0, "seq_cst")
    _CURRENT(code).set(0, "seq_cst")
    pthread("mutex_init", _MUTEX(code).pointer, code.null)
    pthread("cond_init", _WAKE(code).pointer, code.null)


def _start_workers(code: Function, wanted: Term) -> None:
    """If the system refuses a thread, the others take its share."""
    workers = _WORKERS(code)
    thread = code.stack("ptr")
    with code.scope() as refused, code.loop(workers.get() + 1, wanted + 1) as number:
        status = pthread("create", thread, code.null, _worker.address(code), number.view("ptr"))
        code.leave_if(status.differs(0), refused)
        workers.set(number)


@routine("ptr", result="ptr")
def _worker(code: Function, argument: Term) -> Term:
    number = argument.bits
    with code.forever():
        seen = _GENERATION(code).get("seq_cst")
        _JOINED(code).add(1, "seq_cst")
        job = Job(_CURRENT(code).get("seq_cst"))
        with code.when(job.pointer.differs(0)), code.when(number < job.threads.get()):
            drain(code, job, number)
        _JOINED(code).add(-1, "seq_cst")
        _await_next_job(code, seen)
    return code.null


def _await_next_job(code: Function, seen: Term) -> None:
    generation = _GENERATION(code)
    with code.scope() as announced:
        # Launches come in bursts, so it stays awake for a while, giving way to any other thread.
        with code.loop(0, _TURNS_AWAKE):
            code.leave_if(generation.get("seq_cst").differs(seen), announced)
            give_way(code)
        with locked(_MUTEX(code).pointer), code.forever() as woken:
            code.leave_if(generation.get("seq_cst").differs(seen), woken)
            pthread("cond_wait", _WAKE(code).pointer, _MUTEX(code).pointer)
