"""The errors that users see. Each names the cause and, where there is one, the way out."""

import contextlib
import os
import traceback
from collections.abc import Iterable

_PACKAGE = os.path.dirname(__file__) + os.sep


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


class CompilationError(TegulaError):
    """A kernel or IR text cannot be compiled."""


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
