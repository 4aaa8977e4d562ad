"""Reads a kernel that Inductor generated. PyTorch holds each in a `CachingAutotuner`, here called its tuner."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.inductor.twins import Twins


def name_of(tuner: Any) -> str:
    return tuner.inductor_meta.get("kernel_name") or tuner.fn.__name__


def source_of(tuner: Any) -> bytes:
    return Path(tuner.fn.fn.__code__.co_filename).read_bytes()


def spelled(config: Any) -> str:
    sides = ",".join(f"{name.replace('BLOCK', '').strip('_')}{value}" for name, value in config.kwargs.items())
    return f"{sides} w{config.num_warps} s{config.num_stages}".strip()


class TwinKernel:
    """Tegula's kernel, with the constants and the options that Inductor gives Triton for one configuration."""

    def __init__(self, twins: Twins, tuner: Any, config: Any) -> None:
        meta = tuner._create_compile_meta(config)
        self.kernel = twins.kernel(tuner.fn.fn, meta["signature"])
        self.constants = {name: twins.of(value) for name, value in meta["constants"].items()}
        options = {
            "num_warps": config.num_warps,
            "num_stages": config.num_stages,
            "debug": bool(meta.get("debug")),
            "sanitize_overflow": False,  # as Inductor tells Triton
            "enable_fp_fusion": bool(meta.get("enable_fp_fusion", True)),
        }
        self.options = {name: value for name, value in options.items() if name not in self.kernel.arg_names}

    def arguments(self, given: Mapping[str, Any]) -> list[Any]:
        named = {**self.constants, **given}
        return [named[name] for name in self.kernel.arg_names]
