"""Threads for programs that wait for each other.

A program keeps its thread to its end, so one that waits for a later program needs more threads than there are cores.
A *crew* hires those for one launch: all at once for a cooperative grid, and otherwise whenever the grid stalls.
"""

from tegula.backends.cpu import abi
from tegula.backends.cpu.code import Function, Term, routine
from tegula.backends.cpu.pool.areas import failure_of, own_area
from tegula.backends.cpu.pool.interruption import check_for_stop
from tegula.backends.cpu.pool.jobs import Crew, Job, drain
from tegula.backends.cpu.pool.system import OPAQUE_BYTES, give_way, locked, microseconds, pthread

_STACK_BYTES = 1 << 20
_PATIENCE = 1000  # microseconds, for each thread that a job has


@routine("ptr", "i32", result="i32", public=True)
def poll(code: Function, block: Term, may_be_waiting: Term) -> Term:
    failure = failure_of(block)
    with code.when(may_be_waiting.differs(0) & failure.get("monotonic").equals(0)):
        _relieve_stall(code)
        give_way(code)
    check_for_stop(code, block)
    return failure.get("monotonic")


def _relieve_stall(code: Function) -> None:
    """Doubles the threads of the job that this thread runs, if no program has started for a while."""
    with code.scope() as done:
        area = own_area(code)
        code.leave_if(area.pointer.equals(0), done)
        job = Job(area.job.get())
        code.leave_if(job.pointer.equals(0), done)
        crew = Crew(job.crew.get())
        code.leave_if(crew.pointer.equals(0), done)

        now = microseconds(code)
        since = crew.stalled_since.compare_exchange(0, now, "monotonic")
        hired = crew.hired.get("monotonic")
        threads = job.threads.get() + hired
        code.leave_if(since.equals(0) | (now - since <= threads * _PATIENCE), done)
        with code.when(crew.stalled_since.replaces(since, now, "monotonic")):  # so only one thread hires
            left = job.programs.get() - crew.started.get("monotonic")
            hire(code, job, threads.at_most(left).at_most(abi.MOST_RESIDENT - hired), False)


@routine(Job, "i64", "i1")
def hire(code: Function, job: Job, count: Term, needed: Term) -> None:
    """Starts threads for the job, and fails it if one that is needed cannot start. None works until all exist."""
    crew = Crew(job.crew.get())
    thread = code.stack("ptr")
    attributes = code.zeros_on_stack(OPAQUE_BYTES)
    pthread("attr_init", attributes)
    pthread("attr_setstacksize", attributes, code.constant(_STACK_BYTES))
    with locked(crew.gate.pointer), code.scope() as done, code.loop(0, count):
        refused = pthread("create", thread, attributes, _hired_thread.address(code), job.pointer).differs(0)
        with code.when(refused & needed):
            failure_of(job.block.get()).compare_exchange(0, abi.NOT_RESIDENT, "monotonic")
        code.leave_if(refused, done)
        pthread("detach", code.load(thread, "ptr"))
        job.active.add(1, "seq_cst")
        crew.hired.add(1, "monotonic")
    pthread("attr_destroy", attributes)


@routine(Job, result="ptr")
def _hired_thread(code: Function, job: Job) -> Term:
    with locked(Crew(job.crew.get()).gate.pointer):
        pass  # it only waits for the gate to open
    drain(code, job, 0)
    job.active.add(-1, "seq_cst")
    return code.null
