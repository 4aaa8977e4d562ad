"""The errors that users see. Each names the cause and, where there is one, the way out."""


class TegulaError(Exception):
    """The base of every error that Tegula raises."""


class CompilationError(TegulaError):
    """A kernel or IR text cannot be compiled."""


class OutOfResources(CompilationError):
    """A kernel's tiles do not fit the device, however they are scheduled."""


class LaunchError(TegulaError):
    """A launch was refused, or failed while it ran."""


class DeviceError(TegulaError):
    """A device, its driver or its compiler is missing, or reported a failure."""


class VersionError(TegulaError, ImportError):
    """Tegula does not run on this system or Python, or with this version of a package."""


class FormatError(TegulaError):
    """A stored file is damaged, foreign, or of a format version that this release does not know."""


class ShapeError(TegulaError, ValueError):
    """An op's operands do not fit each other."""


class DtypeError(TegulaError, TypeError):
    """An op does not take its operands' element types."""


class InternalError(TegulaError):
    """A fault in Tegula itself, as opposed to a mistake in the user's program."""
