"""Runs the IR with NumPy, and checks it as it goes. It is the oracle for the other back ends, and the user's debugger.

scheduler     runs the programs in turn, and finds deadlocks
program       walks one program's control flow
evaluation    the ops without effects, with `arithmetic` and `functions` for those on elements
accesses      the ops on memory, checked by `memory` for bounds and by `races` for order
dependences   what the checks need to know before anything runs
"""

from tegula.backends.interpreter.memory import Extent
from tegula.backends.interpreter.scheduler import run

__all__ = ["Extent", "run"]
