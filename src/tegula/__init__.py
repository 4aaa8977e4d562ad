"""Tegula, a tile-kernel compiler."""

import importlib
from typing import Any

# First, since `requirements` refuses a Python on which the rest would crash.
from tegula import migration, requirements  # noqa: F401
from tegula.errors import (
    CompilationError,
    DeviceError,
    DtypeError,
    FormatError,
    InternalError,
    LaunchError,
    OutOfResources,
    ShapeError,
    TegulaError,
    VersionError,
)
from tegula.export import export
from tegula.language.aggregates import aggregate
from tegula.language.constants import constexpr_function, must_use_result
from tegula.runtime.arithmetic import cdiv, next_power_of_2
from tegula.runtime.compile.compiled import CompiledKernel
from tegula.runtime.config import Config
from tegula.runtime.descriptors import TensorDescriptor, set_allocator
from tegula.runtime.jit import jit
from tegula.runtime.launch.heuristics import heuristics
from tegula.runtime.precompiled import compile, load
from tegula.runtime.profiler import profile
from tegula.runtime.tuning.autotuner import autotune
from tegula.version import VERSION

migration.install()

__version__ = VERSION
__all__ = [
    "CompilationError",
    "CompiledKernel",
    "Config",
    "DeviceError",
    "DtypeError",
    "FormatError",
    "InternalError",
    "LaunchError",
    "OutOfResources",
    "ShapeError",
    "TegulaError",
    "TensorDescriptor",
    "VersionError",
    "aggregate",
    "autotune",
    "bench_registry",
    "cdiv",
    "compile",
    "constexpr_function",
    "export",
    "heuristics",
    "jit",
    "load",
    "must_use_result",
    "next_power_of_2",
    "profile",
    "set_allocator",
]

# Imported on first use, so that a program pays only for what it needs.
_SUBMODULES = ("compat", "driver", "language", "ops", "testing")
_ELSEWHERE = {"bench_registry": "tegula.ops"}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"tegula.{name}")
    if name in _ELSEWHERE:
        return getattr(importlib.import_module(_ELSEWHERE[name]), name)
    raise AttributeError(f"module 'tegula' has no attribute {name!r}")
