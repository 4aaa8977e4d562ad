"""The peers: other libraries' ways to do the same work, or the reason why they are absent."""

import functools
import importlib.util
import re
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from tegula.bench.contest import Absent, Entrant, Run
from tegula.bench.machine import BenchMachine

NO_TRITON = Absent("Triton is not installed")


def for_triton(source: str) -> str:
    """A module of kernels with its imports pointed at Triton."""
    descriptors = "from triton.tools.tensor_descriptor import TensorDescriptor"
    return re.sub(r"\btegula\b", "triton", source.replace("from tegula import TensorDescriptor", descriptors))


@functools.cache
def triton_twin(module: ModuleType) -> Any:
    """The same source, loaded against Triton."""
    name = f"triton_{module.__name__.rpartition('.')[2]}"
    folder = tempfile.TemporaryDirectory(prefix="tegula-")
    path = Path(folder.name, f"{name}.py")
    path.write_text(for_triton(Path(str(module.__file__)).read_text(encoding="utf-8")), encoding="utf-8")
    spec: Any = importlib.util.spec_from_file_location(name, path)
    twin = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(twin)["__folder__"] = folder  # Triton reads the file, so it must last as long as the module
    spec.loader.exec_module(twin)
    return twin


def torch_peer(machine: BenchMachine, function: Callable[..., Any], *arrays: Any) -> Run | Absent:
    """Calls `function(torch, *tensors)` on PyTorch's views of the arrays."""
    if machine.torch is None:
        return Absent("PyTorch with CUDA is not installed" if machine.gpu else "PyTorch is not installed")
    return functools.partial(function, machine.torch, *map(machine.tensor, arrays))


def forms(module: Any, launcher: str, arrays: Iterable[Any], configs: Iterable[dict], **keywords: Any) -> list[Run]:
    """A launcher of tegula.bench.kernels, once for each configuration."""
    return [functools.partial(getattr(module, launcher), *arrays, config, **keywords) for config in configs]


def triton_peer(machine: BenchMachine, module: ModuleType, *arguments: Any, **keywords: Any) -> Entrant:
    """`forms`, under Triton."""
    if machine.triton is None:
        return NO_TRITON
    if not machine.tensors:
        return Absent("it needs PyTorch with CUDA")
    return forms(triton_twin(module), *arguments, **keywords)
