"""A grid as several threads share it.

Each thread has a share of consecutive programs, the same on every launch, so it finds their data in its own cache. It
takes that in shrinking runs, and then helps with the others' shares. The caller always takes the first program that is
left, so a program may wait for any earlier one.
"""

from tegula.backends.cpu.code import Field, Function, MemoryCell, StructPointer, Term, Variable, routine
from tegula.backends.cpu.machine import CACHE_LINE
from tegula.backends.cpu.pool.areas import failure_of, run_programs
from tegula.backends.cpu.pool.interruption import check_for_stop
from tegula.backends.cpu.pool.system import OPAQUE, OPAQUE_BYTES, give_way

_MOST_RUNS = 128  # in a share
_SPINS = 2000  # before a thread that waits for the others gives way


class Job(StructPointer):
    kernel = Field("ptr")
    block = Field("ptr")
    scratch = Field("i64")
    programs = Field("i64")
    threads = Field("i64")
    counters = Field("ptr")  # how many programs of each share are taken, a cache line apart
    crew = Field("ptr")  # null unless programs may wait for each other
    active = Field("i32")  # how many of OpenMP's and the crew's threads are at work


class Crew(StructPointer):
    started = Field("i64")  # programs
    hired = Field("i64")  # threads
    stalled_since = Field("i64")  # 0 if no program has been seen to wait since the last one started
    gate = Field(OPAQUE, OPAQUE_BYTES)  # a mutex, which holds new threads back


@routine(Job, "i64")
def drain(code: Function, job: Job, number: Term) -> None:
    """Takes runs from the thread's own share, and then from every share in order, until none is left."""
    threads = job.threads.get()
    with code.loop(-1, threads) as turn:
        _drain_share(code, job, (turn < 0).select(number % threads, turn))


def _drain_share(code: Function, job: Job, share: Term) -> None:
    block = job.block.get()
    crew = Crew(job.crew.get())
    may_wait = crew.pointer.differs(0)
    even = job.programs.get() // job.threads.get()
    longer_shares = job.programs.get() % job.threads.get()
    start = share * even + share.at_most(longer_shares)
    size = (share < longer_shares).select(even + 1, even)
    shortest_run = (even // _MOST_RUNS).at_least(1)
    counter = MemoryCell(job.counters.get().at(share * CACHE_LINE), "i64")
    with code.forever() as drained:
        taken = counter.get("monotonic")
        left = size - taken
        code.leave_if(left.equals(0), drained)
        with code.when(may_wait):
            # The kernel counts its work afresh in each run, so runs of one short program would never come to a poll.
            check_for_stop(code, block)
        with code.when(failure_of(block).get("monotonic").differs(0)):
            code.return_early()
        # A program that waits must not hold up others that were taken with it.
        count = may_wait.select(1, (left // 4).at_least(shortest_run).at_most(left))
        with code.when(counter.replaces(taken, taken + count, "monotonic")):
            with code.when(may_wait):
                crew.started.add(1, "monotonic")
                crew.stalled_since.set(0, "monotonic")
            first = start + taken
            run_programs(code, job.kernel.get(), block, job.scratch.get(), first, first + count, job)


def await_threads(count: MemoryCell, job: Job) -> None:
    """Waits until no thread is left in a count. The caller may be told to stop the launch meanwhile."""
    code = job.pointer.code
    spins = Variable(code.constant(0))
    with code.forever() as done:
        code.leave_if(count.get("seq_cst").equals(0), done)
        spins.set(spins.get() + 1)
        with code.when(spins.get() >= _SPINS):
            give_way(code)
            check_for_stop(code, job.block.get())
