"""Decides how many threads run a grid, and whose they are."""

from tegula.backends.cpu import abi
from tegula.backends.cpu.code import Function, Global, Term, routine
from tegula.backends.cpu.machine import CACHE_LINE
from tegula.backends.cpu.pool.areas import failure_of, run_programs
from tegula.backends.cpu.pool.crews import hire
from tegula.backends.cpu.pool.jobs import Crew, Job, await_threads, drain
from tegula.backends.cpu.pool.system import pthread
from tegula.backends.cpu.pool.workers import run_on_workers

_THREADS = Global("tegula_threads", "i32", initial="1", public=True)
# To run on a framework's threads, and to follow its setting:
_GOMP_PARALLEL = Global("tegula_openmp", "ptr", public=True)
_OMP_GET_THREAD_NUM = Global("tegula_openmp_number", "ptr", public=True)
_OMP_GET_MAX_THREADS = Global("tegula_openmp_threads", "ptr", public=True)

_WORTH_A_THREAD = 1 << 18  # work that takes some microseconds
_MOST_COUNTED = 1 << 20  # programs, so that their work cannot overflow


@routine("ptr", "ptr", "i64", "i64", public=True)
def run(code: Function, kernel: Term, block: Term, scratch: Term, work: Term) -> None:
    x, y, z = (code.load(block.at(axis, "i32"), "i32").resize("i64", signed=False) for axis in range(3))
    programs = x * y * z
    with code.scope() as alone:
        code.leave_if(programs.compare("le", 1, signed=False), alone)
        with code.when(work < 0):
            _run_waiting(_new_job(kernel, block, scratch, programs), work.equals(abi.COOPERATIVE))
            code.return_early()
        useful = (programs.intrinsic("umin", _MOST_COUNTED) * work // _WORTH_A_THREAD).intrinsic("umin", programs)
        code.leave_if(useful < 2, alone)
        allowed = _allowed_threads(code)
        code.leave_if(allowed < 2, alone)
        _run_job(code, _new_job(kernel, block, scratch, programs), allowed, useful, 0)
        code.return_early()
    run_programs(code, kernel, block, scratch, 0, programs, 0)


def _new_job(kernel: Term, block: Term, scratch: Term, programs: Term) -> Job:
    job = Job.on_stack(kernel.code)
    job.kernel.set(kernel)
    job.block.set(block)
    job.scratch.set(scratch)
    job.programs.set(programs)
    return job


def _allowed_threads(code: Function) -> Term:
    ask = _OMP_GET_MAX_THREADS(code).get()
    fixed = _THREADS(code).get()
    return code.choose(ask.equals(0), lambda: fixed, lambda: code.call(ask, [], "i32"), fixed)


def _run_waiting(job: Job, cooperative: Term) -> None:
    """Runs a grid whose programs may wait for each other."""
    code = job.pointer.code
    programs = job.programs.get()
    crew = Crew.on_stack(code)
    pthread("mutex_init", crew.gate.pointer, code.null)
    job.crew.set(crew.pointer)

    def all_at_once() -> None:
        code.branch(
            programs.compare("le", abi.MOST_RESIDENT, signed=False),
            lambda: _run_job(code, job, 1, 1, programs - 1),
            lambda: failure_of(job.block.get()).set(abi.NOT_RESIDENT),
        )

    code.branch(cooperative, all_at_once, lambda: _run_job(code, job, _allowed_threads(code), programs, 0))


@routine(Job, "i32", "i64", "i64")
def _run_job(code: Function, job: Job, allowed: Term, useful: Term, hired: Term) -> None:
    """Runs the grid on as many threads as are allowed and useful, and on `hired` more of the crew's."""
    threads = allowed.resize("i64").at_most(useful).at_least(1)
    job.threads.set(threads)
    job.counters.set(code.zeros_on_stack(threads * CACHE_LINE))
    with code.when(hired > 0):
        hire(code, job, hired, True)

    def together() -> None:
        parallel = _GOMP_PARALLEL(code).get()
        # Always the whole team: OpenMP would end the threads that a smaller one leaves out.
        arguments = [_drain_for_openmp.address(code), job.pointer, allowed, allowed.like(0)]
        code.branch(parallel.equals(0), lambda: run_on_workers(code, job), lambda: code.call(parallel, arguments))

    code.branch(threads.equals(1), lambda: drain(code, job, 0), together)
    await_threads(job.active, job)


@routine(Job)
def _drain_for_openmp(code: Function, job: Job) -> None:
    number = code.call(_OMP_GET_THREAD_NUM(code).get(), [], "i32").resize("i64")
    with code.when(number.equals(0)):
        drain(code, job, 0)
        await_threads(job.active, job)  # here, since nothing could interrupt the caller at OpenMP's barrier
        code.return_early()
    job.active.add(1, "seq_cst")
    drain(code, job, number)
    job.active.add(-1, "seq_cst")
