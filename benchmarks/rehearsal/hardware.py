"""Answers as an H100 would, when PyTorch or Triton's driver is asked. A tensor that is made on "cuda" is on the CPU."""

import contextlib
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

_GPU = torch.device("cuda", 0)
_SHARED_BYTES = 232448
_PROPERTIES = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    regs_per_multiprocessor=65536,
    shared_memory_per_block_optin=_SHARED_BYTES,
    shared_memory_per_multiprocessor=233472,
    total_memory=80 << 30,
    warp_size=32,
    L2_cache_size=50 << 20,
)
_FACTORIES = "arange empty empty_like empty_strided full ones rand randint randn randperm tensor zeros zeros_like"
_CLIENTS_IN_TORCH = ("torch.sparse", "torch._dynamo.device_interface")  # the first asks the second for a GPU
_METHODS = "new_empty new_full new_ones new_zeros to"


class _Driver:
    """What packages use of `triton.runtime.driver.active`."""

    def __init__(self) -> None:
        self.utils = self

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", 90, 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int = 0) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        return _GPU

    def get_device_properties(self, device: int = 0) -> dict[str, int]:
        return {
            "multiprocessor_count": _PROPERTIES.multi_processor_count,
            "max_shared_mem": _SHARED_BYTES,
            "max_num_regs": _PROPERTIES.regs_per_multiprocessor,
            "warpSize": _PROPERTIES.warp_size,
        }


def pretend_driver(compiler: str) -> None:
    from triton.runtime import driver

    if compiler == "triton":
        driver.set_active(_Driver())
    else:
        driver.active = _Driver()


def pretend_properties() -> None:
    torch.cuda.get_device_properties = lambda *_, **__: _PROPERTIES
    torch.cuda.get_device_capability = lambda *_, **__: (_PROPERTIES.major, _PROPERTIES.minor)
    torch.cuda.get_device_name = lambda *_, **__: _PROPERTIES.name
    torch.cuda.current_device = lambda: 0
    torch.cuda.device_count = lambda: 1
    torch.cuda.synchronize = lambda *_: None


def _on_host(value: Any) -> Any:
    is_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return "cpu" if is_gpu else value


def _making_on_host(function: Callable[..., Any]) -> Callable[..., Any]:
    def make(*arguments: Any, **keywords: Any) -> Any:
        return function(*map(_on_host, arguments), **{name: _on_host(value) for name, value in keywords.items()})

    return make


def _asker_is_client() -> bool:
    """PyTorch and the compilers handle the memory, so they must be told the truth."""
    module = sys._getframe(2).f_globals.get("__name__", "")
    return module.startswith(_CLIENTS_IN_TORCH) or module.partition(".")[0] not in ("torch", "tegula", "triton")


def pretend_tensors() -> None:
    real_device = torch.Tensor.device
    torch.Tensor.device = property(lambda tensor: _GPU if _asker_is_client() else real_device.__get__(tensor))
    torch.Tensor.is_cuda = property(lambda _: _asker_is_client())
    torch.cuda.is_available = lambda: _asker_is_client()
    torch.cuda.device = lambda *_: contextlib.nullcontext()
    for owner, names in ((torch, _FACTORIES), (torch.Tensor, _METHODS)):
        for name in names.split():
            setattr(owner, name, _making_on_host(getattr(owner, name)))
