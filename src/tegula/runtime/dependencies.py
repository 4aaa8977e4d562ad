"""What the tuner's entries on disk are keyed on."""

from types import SimpleNamespace

from tegula.language.source import SourceFunction
from tegula.runtime.descriptions import describe_constant

__all__ = ["dependencies_of", "describe_constant"]


def dependencies_of(function: SourceFunction) -> SimpleNamespace:
    return SimpleNamespace(digest=describe_constant(function))
