"""A launch's options, from its keywords, its kernel's decorator and the environment."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any

import numpy as np

from tegula.errors import CompilationError, LaunchError
from tegula.frontend.purity import is_ours
from tegula.frontend.signature import Constant, Specialised
from tegula.ir.options import Options
from tegula.language.context import Settings
from tegula.runtime.compile.program import checked_target
from tegula.runtime.devices import is_set

OPTIONS = frozenset(option.name for option in fields(Options)) - {"general"}
_TRUTHS = ("launch_pdl", "launch_cooperative_grid", "enable_fp_fusion", "debug")  # Triton takes 0 and 1 for these
# Triton's other launch keywords. None of them can change what a kernel computes here.
_IGNORED = frozenset(
    """allowed_dot_input_precisions arch backend_name cluster_dims enable_reflect_ftz extern_libs instrumentation_mode
    deprecated_fp8_dot_operand_dtypes supported_fp8_dtypes kpack matrix_instr_nonkdim max_num_imprecise_acc_default
    num_buffers_warp_spec num_consumer_groups num_threads ptx_options ptx_version reg_dec_producer reg_inc_consumer
    clc fpsan_homomorphic_casts min_shared_mem sched4reg stream warp_size waves_per_eu""".split()  # noqa: SIM905
)
DEBUG_VARIABLE = "TRITON_DEBUG"
FUSION_VARIABLE = "TRITON_DEFAULT_FP_FUSION"
_SETTINGS = frozenset({"default_dot_input_precision", "sanitize_overflow"})


class UnknownKeyword(LaunchError, KeyError):
    """Also a KeyError, as in Triton."""

    __str__ = LaunchError.__str__


def options_of(kernel: str, keywords: Mapping[str, Any], **defaults: Any) -> Options:
    """The options among a launch's keywords. None stands for the default."""
    if keywords.get("ir_override") is not None:
        raise LaunchError(
            f"{kernel}: ir_override names Triton's IR or PTX to run in place of the kernel, which Tegula cannot do. "
            "Leave it out, or give Tegula's own IR to tegula.compile."
        )
    if unknown := keywords.keys() - OPTIONS - _SETTINGS - _IGNORED - {"ir_override"}:
        raise UnknownKeyword(f"{kernel} has no parameter {min(unknown)!r}, and that is not a launch option either")
    given = {name: value for name, value in keywords.items() if name in OPTIONS and value is not None}
    given = {name: value.item() if isinstance(value, np.generic) else value for name, value in given.items()}
    given |= {name: bool(given[name]) for name in _TRUTHS if name in given}
    try:
        return Options(**defaults | given)
    except CompilationError as error:
        raise CompilationError(f"{kernel}: {error}") from None


def strict_target() -> str | None:
    """The GPU that `tegula run --strict` also compiles each kernel for."""
    name = os.environ.get("TEGULA_STRICT")
    return checked_target(name) if name else None


def options_and_settings(
    kernel: Any, signature: Mapping[str, Specialised], keywords: Mapping[str, Any], *, is_interpreted: bool
) -> tuple[Options, Settings]:
    """What the back end and the front end are told about a launch of a `JITFunction`."""
    is_debugged = bool(kernel.debug) or is_set(DEBUG_VARIABLE, "0")
    defaults = {"debug": is_debugged or is_interpreted, "enable_fp_fusion": is_set(FUSION_VARIABLE, "1")}
    for name in OPTIONS.intersection(signature):  # a constexpr called num_warps is the option too
        given = signature[name]
        if isinstance(given, Constant) and name.startswith("num_"):
            with suppress(CompilationError):
                defaults[name] = getattr(Options(**{name: given.value}), name)
    options = options_of(kernel.__name__, keywords, **defaults)

    wants_overflow_checks = keywords.get("sanitize_overflow")
    if wants_overflow_checks is None:  # the interpreter implies `debug` too, but has a finer test of its own
        wants_overflow_checks = is_debugged or keywords.get("debug")
    # Wide offsets are meant to outgrow int32.
    checks_overflow = bool(wants_overflow_checks and options.debug and not options.wide_offsets)
    precision = keywords.get("default_dot_input_precision") or Settings.dot_precision
    is_strict = not is_ours(kernel) and strict_target() is not None
    if is_strict and options.num_warps.bit_count() != 1:
        raise CompilationError(
            f"{kernel.__name__}: Triton refuses num_warps={options.num_warps}, which is not a power of two. "
            "Tegula takes it, unless it is strict."
        )
    return options, Settings(checks_overflow, precision, is_strict)
