"""Lets whoever loaded the pool stop a launch, as Python does on Ctrl-C."""

from tegula.backends.cpu import abi
from tegula.backends.cpu.code import Function, Global, Term, routine
from tegula.backends.cpu.pool.areas import area_set_aside, failure_of
from tegula.backends.cpu.pool.system import microseconds

_INTERRUPTED = Global("tegula_interrupted", "ptr", public=True)  # a function that says whether to stop
_INTERRUPTIBLE_THREAD = Global("tegula_interruptible_thread", "ptr", public=True)  # the one thread that may call it
_LAST_ASKED = Global("last_asked", "i64")
_BETWEEN_QUESTIONS = 100_000  # microseconds. Python must take the GIL to answer


@routine("ptr")
def check_for_stop(code: Function, block: Term) -> None:
    failure = failure_of(block)
    with code.scope() as done:
        code.leave_if(failure.get("monotonic").differs(0), done)
        code.leave_if(code.call("pthread_self", [], "ptr").differs(_INTERRUPTIBLE_THREAD(code).get()), done)
        now = microseconds(code)
        elapsed = now - _LAST_ASKED(code).get()
        code.leave_if(elapsed.compare("lt", _BETWEEN_QUESTIONS, signed=False), done)  # the clock may have been set back
        _LAST_ASKED(code).set(now)
        with area_set_aside(code):  # a signal handler may launch a kernel
            answer = code.call(_INTERRUPTED(code).get(), [], "i32")
        with code.when(answer.differs(0)):
            failure.set(abi.INTERRUPTED, "monotonic")
