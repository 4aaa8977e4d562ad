"""What each of Triton's modules holds under the alias. Parents come before their children."""

from types import ModuleType
from typing import Any

import tegula
import tegula.language as tl
from tegula import testing
from tegula.compat import background, compiler, hardware, internals, knobs, ragged, wrappers
from tegula.language import library, target_info
from tegula.language.builtins.directives import StaticAssertionError
from tegula.language.constants import unwrap
from tegula.language.extra import cuda, libdevice
from tegula.language.target_info import GPUTarget
from tegula.runtime.jit import JITFunction
from tegula.runtime.launch.interface import KernelInterface
from tegula.runtime.stand_ins import MockTensor

TRITON_VERSION = "3.9.0"

# Names that are imported on first use, since they need PyTorch or take long: by module, where each comes from.
DEFERRED = {
    "triton": {"bench_registry": "tegula.ops"},
    "triton.ops": dict.fromkeys(("dot", "matmul"), "tegula.compat.ops"),
    "triton.ops.blocksparse": dict.fromkeys(("matmul", "softmax"), "tegula.ops.blocksparse"),
    "triton.tools.mxfp": dict.fromkeys(("MXFP4Tensor", "MXScaleTensor", "fp8e8m0_to_float32"), "tegula.compat.mxfp"),
}


def _from(module: ModuleType, names: str = "") -> dict[str, Any]:
    """The named members, or else all that is public but for submodules."""
    members = {name: getattr(module, name) for name in names.split() or module.__all__}
    return {name: member for name, member in members.items() if not isinstance(member, ModuleType)}


def contents() -> dict[str, dict[str, Any]]:
    language = _from(tl) | _from(compiler, "str_to_ty")
    mathematics = "abs ceil cos div_rn erf exp exp2 fdiv floor fma log log2 rsqrt sin sqrt sqrt_rn umulhi"
    compiling = {"CompilationError": tegula.CompilationError, "CompileTimeAssertionFailure": StaticAssertionError}
    failures = {"OutOfResources": tegula.OutOfResources, "InterpreterError": tegula.LaunchError}
    failures |= {"AutotunerError": tegula.LaunchError, "PTXASError": tegula.CompilationError}
    asynchronous = _from(background, "AsyncCompileMode FutureKernel")
    marks = {"must_use_result": tegula.must_use_result, "_aggregate": tegula.aggregate}
    kernels: dict[str, Any] = {"JITFunction": JITFunction, "KernelInterface": KernelInterface}
    kernels |= {"constexpr_function": tl.constexpr_function, "MockTensor": MockTensor}
    kernels |= _from(wrappers, "TensorWrapper reinterpret")
    tuning = _from(internals, "Autotuner Heuristics autotune heuristics") | _from(tegula, "Config")
    by_signature = _from(compiler, "ASTSource CompiledKernel compile") | {"make_backend": internals.Backend}
    driver = hardware.Drivers()
    backends = {"cpu": internals.Backend(GPUTarget("cpu", 0, 1)), "nvidia": internals.Backend(GPUTarget("cuda", 0, 32))}
    rates = _from(hardware, "get_dram_gbps get_max_simd_tflops get_max_tensorcore_tflops nvsmi")
    return {
        "triton": {
            "__version__": TRITON_VERSION,
            "TritonError": tegula.TegulaError,
            "CompilationError": tegula.CompilationError,
            **_from(internals, "autotune heuristics"),
            "compile": compiler.compile,
            **_from(tegula, "Config aggregate cdiv jit must_use_result next_power_of_2 set_allocator"),
            **asynchronous,
            **kernels,
            **failures,
        },
        "triton.backends": {"backends": backends},
        "triton.backends.compiler": {"GPUTarget": GPUTarget},
        "triton.compiler": by_signature | compiling,
        "triton.compiler.compiler": by_signature | _from(internals, "triton_key"),
        "triton.compiler.errors": compiling,
        "triton.errors": {"TritonError": tegula.TegulaError},
        "triton.knobs": knobs.KNOBS | _from(knobs, "HookChain refresh_knobs"),
        "triton.language": language | _from(tl, "__doc__"),
        "triton.language.core": language | marks | {"CONSTEXPR_0": tl.constexpr(0), "_unwrap_if_constexpr": unwrap},
        "triton.language.extra": _from(tl.extra, "__doc__"),
        "triton.language.extra.libdevice": _from(libdevice),
        "triton.language.extra.cuda": _from(cuda),
        "triton.language.extra.cuda.libdevice": _from(libdevice),
        "triton.language.math": _from(tl, mathematics) | _from(tl.math, "__doc__"),
        "triton.language.random": _from(library),
        "triton.language.standard": _from(library)
        | _from(tl, "ravel squeeze unsqueeze zeros")
        | {"_log2": internals.log2},
        "triton.language.target_info": _from(target_info) | _from(target_info, "__doc__"),
        "triton.ops": {},
        "triton.ops.blocksparse": {},
        "triton.runtime": kernels | tuning | failures | {"driver": driver},
        "triton.runtime._async_compile": asynchronous,
        "triton.runtime.autotuner": tuning | failures,
        "triton.runtime.cache": _from(internals, "FileCacheManager triton_key"),
        "triton.runtime.driver": {"driver": driver},
        "triton.runtime.errors": failures,
        "triton.runtime.jit": kernels | _from(tegula, "jit") | {"ConstexprFunction": ()},  # for isinstance: none is
        "triton.testing": _from(testing) | rates,
        "triton.tools": {},
        "triton.tools.mxfp": {},
        "triton.tools.ragged_tma": _from(ragged),
        "triton.tools.tensor_descriptor": _from(tegula, "TensorDescriptor"),
    }
