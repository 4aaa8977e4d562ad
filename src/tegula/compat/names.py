"""What each of Triton's modules holds under the alias. Parents come before their children."""

from types import ModuleType, SimpleNamespace
from typing import Any

import tegula
import tegula.language as tl
from tegula import testing
from tegula.compat import hardware, internals
from tegula.compat.hardware import GPUTarget
from tegula.language import library
from tegula.language.constants import unwrap
from tegula.language.directives import StaticAssertionError
from tegula.language.extra import cuda, libdevice
from tegula.runtime.autotuner import Heuristics
from tegula.runtime.jit import JITFunction, KernelInterface

# The language is 3.6's. Clients switch features off for versions before this one, to avoid faults that Tegula lacks.
TRITON_VERSION = "3.7.1"


def _from(module: ModuleType, names: str = "") -> dict[str, Any]:
    """The named members, or else all that is public but for submodules."""
    members = {name: getattr(module, name) for name in names.split() or module.__all__}
    return {name: member for name, member in members.items() if not isinstance(member, ModuleType)}


def contents() -> dict[str, dict[str, Any]]:
    language = _from(tl)
    mathematics = "abs ceil cos div_rn erf exp exp2 fdiv floor fma log log2 rsqrt sin sqrt sqrt_rn umulhi"
    compiling = {"CompilationError": tegula.CompilationError, "CompileTimeAssertionFailure": StaticAssertionError}
    failures = {"OutOfResources": tegula.OutOfResources, "InterpreterError": tegula.LaunchError}
    kernels: dict[str, Any] = {"JITFunction": JITFunction, "KernelInterface": KernelInterface}
    kernels |= {"constexpr_function": tl.constexpr_function, "reinterpret": internals.reinterpret}
    tuning = _from(internals, "Autotuner autotune") | _from(tegula, "Config heuristics") | {"Heuristics": Heuristics}
    compiler: dict[str, Any] = {"CompiledKernel": tegula.CompiledKernel, "make_backend": internals.Backend}
    compiler |= {"compile": internals.refuse_triton_ir, "ASTSource": internals.refuse_triton_ir}
    driver = SimpleNamespace(active=hardware.ACTIVE, default=hardware.ACTIVE)
    backends = {"cpu": internals.Backend(GPUTarget("cpu", 0, 1)), "nvidia": internals.Backend(GPUTarget("cuda", 0, 32))}
    rates = _from(hardware, "get_dram_gbps get_max_simd_tflops get_max_tensorcore_tflops nvsmi")
    return {
        "triton": {
            "__version__": TRITON_VERSION,
            "TritonError": tegula.TegulaError,
            "CompilationError": tegula.CompilationError,
            "autotune": internals.autotune,
            "compile": internals.refuse_triton_ir,
            **_from(tegula, "Config cdiv heuristics jit next_power_of_2 set_allocator"),
            **kernels,
            **failures,
        },
        "triton.backends": {"backends": backends},
        "triton.backends.compiler": {"GPUTarget": GPUTarget},
        "triton.compiler": compiler | compiling,
        "triton.compiler.compiler": compiler | _from(internals, "triton_key"),
        "triton.compiler.errors": compiling,
        "triton.errors": {"TritonError": tegula.TegulaError},
        "triton.knobs": internals.KNOBS,
        "triton.language": language,
        "triton.language.core": language | {"CONSTEXPR_0": tl.constexpr(0), "_unwrap_if_constexpr": unwrap},
        "triton.language.extra": {},
        "triton.language.extra.libdevice": _from(libdevice),
        "triton.language.extra.cuda": _from(cuda),
        "triton.language.extra.cuda.libdevice": _from(libdevice),
        "triton.language.math": _from(tl, mathematics),
        "triton.language.random": _from(library),
        "triton.language.standard": _from(library) | _from(tl, "ravel zeros") | {"_log2": internals.log2},
        "triton.runtime": kernels | tuning | failures | {"driver": driver},
        "triton.runtime.autotuner": tuning | failures,
        "triton.runtime.cache": _from(internals, "FileCacheManager triton_key"),
        "triton.runtime.driver": {"driver": driver},
        "triton.runtime.errors": failures,
        "triton.runtime.jit": kernels | _from(tegula, "jit") | {"ConstexprFunction": ()},  # for isinstance: none is
        "triton.testing": _from(testing) | rates,
        "triton.tools": {},
        "triton.tools.tensor_descriptor": _from(tegula, "TensorDescriptor"),
    }
