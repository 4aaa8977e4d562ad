"""The errors that users see. Each names the cause and, where there is one, the way out."""

import contextlib
import os
import traceback
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

_PACKAGE = os.path.dirname(__file__) + os.sep
_Class = TypeVar("_Class", bound=type)


def users_frames(stack: Iterable[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    """The frames that belong neither to Tegula nor to what ran the user's code."""
    hidden = (_PACKAGE, "<frozen ", "<launcher>", contextlib.__file__)
    return [each for each in stack if not each.filename.startswith(hidden) and "/IPython/" not in each.filename]


class TegulaError(Exception):
    """The base of every error that Tegula raises."""

    def _render_traceback_(self) -> list[str]:
        """What IPython and Jupyter show: the user's own frames and the message, without the compiler's frames."""
        report = traceback.TracebackException.from_exception(self)
        if not isinstance(self, InternalError):
            report.stack[:] = users_frames(report.stack)
        return "".join(report.format(chain=False)).splitlines()


class Unsupported(TegulaError, AttributeError):
    """A name of Triton's that Tegula lacks. `hasattr` still says no."""


def lacks(name: str) -> str:
    return f"Tegula has no {name}. Its manual lists what is missing under 'Moving from Triton'."


class _Lacked:
    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: Any = None) -> NoReturn:
        raise Unsupported(lacks(self.name))


def lacking(members: str) -> Callable[[_Class], _Class]:
    """Makes it `Unsupported` to read these members, which Triton's class of the same name has. They may still be set.

    A `__getattr__` would need no list, but Python finds every attribute more slowly on a class that has one.
    """

    def mark(kind: _Class) -> _Class:
        for member in members.split():
            setattr(kind, member, _Lacked(f"{kind.__name__}.{member}"))
        return kind

    return mark


@lacking("node src")
class CompilationError(TegulaError):
    """A kernel or IR text cannot be compiled."""

    @property
    def message(self) -> str:
        """The whole text, under the two names by which handlers of Triton's errors read it."""
        return str(self)

    error_message = message


@lacking("limit name required")
class OutOfResources(CompilationError):
    """A kernel's tiles do not fit the device, however they are scheduled."""


class LaunchError(TegulaError, RuntimeError):
    """A launch was refused, or failed while it ran."""


class DeviceError(TegulaError, RuntimeError):
    """A device, its driver or its compiler is missing, or reported a failure."""


class VersionError(TegulaError, ImportError):
    """Tegula does not run on this system or Python, or with this version of a package."""


class FormatError(TegulaError):
    """A stored file is damaged, foreign, or of a format version that this release does not know."""


class ShapeError(TegulaError, ValueError):
    """An op's operands do not fit each other."""


class DtypeError(TegulaError, TypeError):
    """An op does not take its operands' element types."""


class OptionError(TegulaError, ValueError):
    """An op does not know an option's value."""


class InternalError(TegulaError):
    """A fault in Tegula itself, as opposed to a mistake in the user's program."""
