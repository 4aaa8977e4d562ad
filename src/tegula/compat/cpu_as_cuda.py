# mypy: ignore-errors
"""`tegula run --device cpu`: gives the CPU to a program that asks PyTorch for "cuda".

Whatever takes a device is wrapped. Questions such as `x.device` and `torch.cuda.is_available()` get an H100's answers,
except from PyTorch and Tegula themselves, which must go on seeing the CPU that they really run on.
"""

import inspect
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.utils._device
from torch.utils.weak import WeakIdKeyDictionary

from tegula.compat import hardware
from tegula.compat.traced_cuda import redirect_tracer
from tegula.errors import Unsupported
from tegula.language import target_info

_INSIDERS = ("torch", "tegula", "")  # generated launchers belong to no module
_GPU = torch.device("cuda", 0)
_OF_TENSORS = {"device": _GPU, "is_cuda": True, "is_cpu": False}
_ON_HOST = WeakIdKeyDictionary()  # the tensors that the program has put on the CPU by name
_ON_HOST_BY_DEFAULT = WeakIdKeyDictionary()  # those that it has made from no tensor, and with no device


def _refuse(name: str) -> NoReturn:
    raise Unsupported(f"{name} needs a real GPU, and `--device cpu` does not stand in for it")


class _Properties(SimpleNamespace):
    def __getattr__(self, name: str) -> NoReturn:
        _refuse(f"the device property {name!r}")


_H100 = _Properties(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    warp_size=32,
)


def _is_inside(namespace: dict[str, Any]) -> bool:
    return namespace.get("__name__", "").partition(".")[0] in _INSIDERS


def _caller_is_inside() -> bool:
    """About the caller of the function that calls this."""
    return _is_inside(sys._getframe(2).f_globals)


def _on_cpu(device: Any) -> Any:
    is_gpu = type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))
    return "cpu" if is_gpu else device


def _with_device_keyword(function: Callable[..., Any], name: str = "device") -> Callable[..., Any]:
    @wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if name in keywords:
            keywords[name] = _on_cpu(keywords[name])
        keywords.pop("pin_memory", None)
        return function(*arguments, **keywords)

    return wrapper


def _with_device_at(place: int, function: Callable[..., Any], name: str = "device") -> Callable[..., Any]:
    by_keyword = _with_device_keyword(function, name)

    @wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        moved = [_on_cpu(each) if index == place else each for index, each in enumerate(arguments)]
        return by_keyword(*moved, **keywords)

    return wrapper


def _crosses(tensor: Any, device: Any) -> bool:
    """Whether a machine with a GPU would copy the tensor to have it on that device."""
    is_on_host = tensor in _ON_HOST or tensor in _ON_HOST_BY_DEFAULT
    return is_on_host != (str(device) == "cpu")


def _has_device_context() -> bool:
    modes = torch.overrides._get_current_function_mode_stack()
    return any(isinstance(mode, torch.utils._device.DeviceContext) for mode in modes)


def _factory(function: Callable[..., Any]) -> Callable[..., Any]:
    make = _with_device_keyword(function)

    @wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        result = make(*arguments, **keywords)
        if torch.compiler.is_compiling() or _caller_is_inside():
            return result
        device = keywords.get("device")
        source = next((each for each in (*arguments, *keywords.values()) if isinstance(each, torch.Tensor)), None)
        if result is source and device is not None and _crosses(source, device):  # as from `torch.as_tensor`
            result = result.clone()
        if str(device) == "cpu":
            _ON_HOST[result] = True
        elif device is None and source is None and not _has_device_context():
            _ON_HOST_BY_DEFAULT[result] = True
        return result

    return wrapper


def _redirect_factories() -> None:
    # Asking for the set now keeps the unwrapped functions in it, which are what `with torch.device(...)` meets.
    names = {function.__name__ for function in torch.utils._device._device_constructors()}
    for schema in torch._C._jit_get_all_schemas():
        takes_device = any(each.name == "device" and each.kwarg_only for each in schema.arguments)
        if takes_device and schema.name.startswith("aten::"):
            names.add(schema.name.removeprefix("aten::"))
    for name in names | {"from_numpy"}:
        module = torch.fft if name.startswith("fft_") else torch
        attribute = name.removeprefix("fft_")
        if inspect.isbuiltin(vars(module).get(attribute)):
            wrapper = _factory(getattr(module, attribute))
            setattr(module, attribute, wrapper)
            torch.jit._builtins._register_builtin(wrapper, f"aten::{name}")
    for name in ("new_tensor", *(name for name in names if name.startswith("new_"))):
        setattr(torch.Tensor, name, _factory(getattr(torch.Tensor, name)))
    context = torch.utils._device.DeviceContext
    context.__init__ = _with_device_at(1, context.__init__)
    torch._C._nn._parse_to = _with_device_at(0, torch._C._nn._parse_to)  # for `Module.to`
    torch.load = _with_device_at(1, torch.load, "map_location")
    torch.Generator = _generator_class(torch.Generator)


def _generator_class(real: Any) -> type:
    class Kind(type):
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, real)

        def __call__(cls, device: Any = "cpu") -> Any:
            return real(_on_cpu(device))

    return Kind("Generator", (), {"__module__": "torch"})


def _redirect_tensors() -> None:
    tensor = torch.Tensor
    real = torch._C.TensorBase
    convert = _with_device_at(1, real.to)

    def moved(source: Any, device: Any, is_inside: bool, /, *arguments: Any, **keywords: Any) -> Any:
        """A program counts on a move between the CPU and the GPU making a copy."""
        result = convert(source, *arguments, **keywords)
        if is_inside or not isinstance(device, str | torch.device | int) or not real.is_cpu.__get__(result):
            return result
        if result is source and _crosses(source, device):
            result = result.clone()
        if str(device) == "cpu":
            _ON_HOST[result] = True
        return result

    def to(self: Any, *arguments: Any, **keywords: Any) -> Any:
        device = keywords.get("device", arguments[0] if arguments else None)
        return moved(self, device, _caller_is_inside(), *arguments, **keywords)

    def cpu(self: Any, **keywords: Any) -> Any:
        return moved(self, "cpu", _caller_is_inside(), "cpu", **keywords)

    def cuda(self: Any, device: Any = None, non_blocking: bool = False, **keywords: Any) -> Any:
        return moved(self, "cuda", _caller_is_inside(), "cpu", **keywords)

    def pretending(truth: Callable[[Any], Any], on_gpu: Any) -> Callable[[Any], Any]:
        def answer(self: Any) -> Any:
            is_truthful = _caller_is_inside() or not real.is_cpu.__get__(self) or self in _ON_HOST
            return truth(self) if is_truthful else on_gpu

        return answer

    tensor.to = to
    tensor.cpu = cpu
    tensor.cuda = cuda
    tensor.pin_memory = lambda self, device=None: self
    tensor.record_stream = lambda self, stream: None
    tensor.get_device = pretending(real.get_device, 0)
    for name, on_gpu in _OF_TENSORS.items():
        setattr(tensor, name, property(pretending(getattr(real, name).__get__, on_gpu)))


def _redirect_modules() -> None:
    """PyTorch sees nothing to move, so a module keeps the very buffers that the program made on the CPU."""
    apply = torch.nn.Module._apply

    @wraps(apply)
    def apply_and_forget(self: Any, *arguments: Any, **keywords: Any) -> Any:
        for buffer in self.buffers(recurse=False):
            _ON_HOST.pop(buffer, None)
            _ON_HOST_BY_DEFAULT.pop(buffer, None)
        return apply(self, *arguments, **keywords)

    torch.nn.Module._apply = apply_and_forget


def _redirect_autocast() -> None:
    """The CPU's autocast serves for both, and starts from a GPU's float16."""
    start = torch.autocast.__init__
    is_enabled = torch.is_autocast_enabled

    @wraps(start)  # the tracer of torch.compile reads the signature
    def init(self: Any, device_type: str, dtype: Any = None, *arguments: Any, **keywords: Any) -> None:
        if device_type == "cuda" and dtype is None and not is_enabled("cpu"):
            dtype = torch.float16
        start(self, _on_cpu(device_type), dtype, *arguments, **keywords)

    torch.autocast.__init__ = init
    torch.is_autocast_enabled = lambda device_type="cuda": is_enabled(_on_cpu(device_type))
    torch.get_autocast_dtype = _with_device_at(0, torch.get_autocast_dtype, "device_type")
    torch.get_autocast_gpu_dtype = lambda: torch.get_autocast_dtype("cpu")


def _redirect_scaler() -> None:
    """A GPU's scaler would turn itself off, and small gradients of float16 would then vanish."""
    start = torch.amp.GradScaler.__init__

    @wraps(start)
    def init(self: Any, device: Any = "cuda", *arguments: Any, **keywords: Any) -> None:
        start(self, _on_cpu(device), *arguments, **keywords)

    torch.amp.GradScaler.__init__ = init


def _answer(value: Any) -> Callable[..., Any]:
    return lambda *arguments, **keywords: value


class _Event:
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self.record()

    def record(self, stream: Any = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: "_Event") -> float:
        return 1e3 * (end_event._seconds - self._seconds)

    synchronize = wait = _answer(None)
    query = _answer(True)


class _Stream(nullcontext[None]):
    """Work on the CPU is done when its call returns, so there is nothing to wait for."""

    cuda_stream = 0
    priority = 0
    device = _GPU

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__()

    def record_event(self, event: _Event | None = None) -> _Event:
        event = event or _Event()
        event.record()
        return event

    synchronize = wait_stream = wait_event = _answer(None)
    query = _answer(True)


class _Markers:
    """NVTX with no profiler to read it."""

    def __getattr__(self, name: str) -> Callable[..., int]:
        return _answer(0)


def _refusing(name: str) -> type:
    """A class, since packages name some of these in annotations and in `isinstance`."""
    return type(name, (), {"__init__": lambda *arguments, **keywords: _refuse(name)})


def _fork_rng(fork: Callable[..., Any]) -> Callable[..., Any]:
    """The CPU's generator is the only one, and is always forked."""

    @wraps(fork)
    def wrapper(devices: Any = None, *arguments: Any, **keywords: Any) -> Any:
        return fork([], *arguments, **keywords)

    return wrapper


_WITHOUT_EFFECT = """_sleep empty_cache init ipc_collect reset_accumulated_memory_stats reset_max_memory_allocated
    reset_max_memory_cached reset_peak_memory_stats set_device set_per_process_memory_fraction set_stream
    set_sync_debug_mode synchronize"""
_NEEDS_GPU = """CUDAGraph ExternalStream MemPool can_device_access_peer clock_rate cudart graph graph_pool_handle
    make_graphed_callables memory_summary memory_usage power_draw temperature utilization"""
_NO_BYTES = "max_memory_allocated max_memory_reserved memory_allocated memory_reserved"
_CUDA = {
    **dict.fromkeys(_WITHOUT_EFFECT.split(), _answer(None)),
    **dict.fromkeys(_NO_BYTES.split(), _answer(0)),
    **dict.fromkeys(("is_available", "is_bf16_supported", "is_initialized", "is_tf32_supported"), _answer(True)),
    **{name: _refusing(f"torch.cuda.{name}") for name in _NEEDS_GPU.split()},
    **{name: getattr(torch, name) for name in dir(torch.cuda) if name.endswith("Tensor") and hasattr(torch, name)},
    **dict.fromkeys(("device", "device_of", "stream"), lambda *arguments, **keywords: nullcontext()),
    **dict.fromkeys(("current_stream", "default_stream"), _answer(_Stream())),
    "Event": _Event,
    "Stream": _Stream,
    "current_device": _answer(0),
    "device_count": _answer(1),
    "get_device_capability": _answer((_H100.major, _H100.minor)),
    "get_device_name": _answer(_H100.name),
    "get_device_properties": _answer(_H100),
    "is_current_stream_capturing": _answer(False),
    "mem_get_info": _answer((_H100.total_memory, _H100.total_memory)),
    "memory_stats": lambda device=None: defaultdict(int),
    "default_generators": (torch.default_generator,),
    "manual_seed": torch.manual_seed,
    "manual_seed_all": torch.manual_seed,
    "initial_seed": torch.initial_seed,
    "get_rng_state_all": lambda: [torch.get_rng_state()],
    "set_rng_state_all": lambda new_states: torch.set_rng_state(new_states[0]),
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
}


class _CudaModule(ModuleType):
    def __getattribute__(self, name: str) -> Any:
        return _CUDA[name] if name in _CUDA and not _caller_is_inside() else super().__getattribute__(name)


def _redirect_triton() -> None:
    target_info.posing_as = f"sm_{_H100.major}{_H100.minor}"
    properties = {
        "multiprocessor_count": _H100.multi_processor_count,
        "max_shared_mem": _H100.shared_memory_per_block_optin,
        "max_num_regs": _H100.regs_per_multiprocessor,
        "warpSize": _H100.warp_size,
    }
    hardware.ACTIVE.get_device_properties = _answer(properties)
    hardware.ACTIVE.get_active_torch_device = _answer(_GPU)
    hardware.ACTIVE.get_device_interface = _answer(torch.cuda)


def redirect_cuda() -> None:
    if isinstance(torch.cuda, _CudaModule):
        return
    torch.cuda.__class__ = _CudaModule
    torch.cuda.nvtx._nvtx = _Markers()
    torch.random.fork_rng = _fork_rng(torch.random.fork_rng)
    _redirect_triton()
    _redirect_factories()
    _redirect_tensors()
    _redirect_modules()
    _redirect_autocast()
    _redirect_scaler()
    redirect_tracer(_OF_TENSORS, _CUDA, _is_inside)
