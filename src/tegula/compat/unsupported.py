"""The errors for whatever part of Triton the alias lacks. Each names the part, and is still what Python expects."""

import dis
import sys
from types import FrameType
from typing import Any, NoReturn

from tegula.errors import TegulaError, Unsupported, lacks


class UnsupportedImport(TegulaError, ImportError):
    """What `Unsupported` is in `from triton... import name`."""


class UnsupportedModule(TegulaError, ModuleNotFoundError):
    """A module of Triton's that the alias lacks."""


def _is_importing(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "IMPORT_FROM"


def refuse_member(module: str, name: str) -> NoReturn:
    """For a module's `__getattr__` to call."""
    # An import statement would replace an AttributeError with a message of its own.
    if _is_importing(sys._getframe(2)) and not name.startswith("__"):
        raise UnsupportedImport(lacks(f"{module}.{name}"), name=module)
    raise Unsupported(lacks(f"{module}.{name}"))


class Partial:
    """The base of objects that have only some of the members that Triton gives them."""

    triton_name: str

    def __getattr__(self, name: str) -> Any:
        raise Unsupported(lacks(f"{self.triton_name}.{name}"))
