"""Imports the packages with their source unaltered.

vLLM and Mamba cannot be imported whole without their C++ parts. So their modules of kernels are real, and all their
other modules are stubs.
"""

import importlib.util
import sys
from collections.abc import Mapping
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

FOLDER = Path("scratch/packages")
REAL_MODULES = (
    "mamba_ssm.ops.triton.*",
    "mamba_ssm.utils.torch",
    "vllm.attention.ops.*",
    "vllm.lora.ops.triton_ops.*",
    "vllm.model_executor.layers.fused_moe.fused_moe",
    "vllm.model_executor.layers.quantization.awq_triton",
    "vllm.model_executor.layers.quantization.compressed_tensors.triton_scaled_mm",
    "vllm.model_executor.layers.quantization.utils.fp8_utils",
    "vllm.model_executor.layers.quantization.utils.int8_utils",
)
_STUBBED = ("mamba_ssm", "vllm")


class _Inert(type):
    """Its classes can be called, subclassed or asked for any attribute, and are false."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return cls

    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        return cls

    def __bool__(cls) -> bool:
        return False


class _Nothing(metaclass=_Inert):
    pass


class _Stubs(MetaPathFinder, Loader):
    def __init__(self, folder: Path, contents: Mapping[str, Mapping[str, Any]]) -> None:
        self.folder = folder
        self.contents = contents

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in _STUBBED:
            return None
        file = self.folder / (name.replace(".", "/") + ".py")
        siblings = name.rpartition(".")[0] + ".*"
        if (name in REAL_MODULES or siblings in REAL_MODULES) and file.exists():
            return importlib.util.spec_from_file_location(name, file)
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self.contents.get(module.__name__, {}))
        vars(module)["__getattr__"] = lambda name: _Inert.__getattr__(_Nothing, name)


def make_importable(folder: Path) -> None:
    """Call it once `triton` is the compiler under test."""
    import torch
    import triton
    import triton.language as tl

    platform = {
        "fp8_dtype": lambda: torch.float8_e4m3fn,
        "has_device_capability": lambda *_: True,
        "get_device_name": lambda: "NVIDIA H100 80GB HBM3",  # on any card, for vLLM's tuned tile sizes
        "is_cuda": lambda: False,  # or vLLM would call its C++ kernels
        "simple_compile_backend": "eager",
    }
    contents: dict[str, dict[str, Any]] = {
        "vllm.triton_utils": {"triton": triton, "tl": tl},
        "vllm.platforms": {"current_platform": _Inert("Platform", (), platform)},
        "vllm.envs": {"VLLM_TUNED_CONFIG_FOLDER": None},
    }
    sys.path.insert(0, str(folder))
    sys.meta_path.insert(0, _Stubs(folder, contents))
