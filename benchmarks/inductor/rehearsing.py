"""Has Inductor generate a model's kernels for an H100 from fake tensors, and compiles each in its first candidate."""

from functools import partial
from typing import Any

import torch
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses import FakeTensorMode

from benchmarks.inductor.generated import TwinKernel, source_of
from benchmarks.inductor.models import MODELS
from benchmarks.inductor.twins import Twins
from benchmarks.kernels import Code
from benchmarks.rehearsal import hardware
from benchmarks.rehearsal.launches import compile_under_tegula, compile_under_triton


def _generate(graph: Any, inputs: Any, **keywords: Any) -> Any:
    """The generated code needs a GPU, so what runs is the graph."""
    generated = compile_fx_inner(graph, inputs, **keywords)
    generated.current_callable = lambda arguments: graph(*arguments)
    return generated


def _flash_attention(q: Any, k: Any, v: Any, *, is_causal: bool = False, scale: float | None = None, **_: Any) -> Any:
    """PyTorch would ask the GPU which of its attention kernels to take."""
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=is_causal, scale=scale)[0]


def _tuners_of(model: str) -> list[Any]:
    tuners: list[Any] = []
    CachingAutotuner.precompile = lambda tuner, *_, **__: tuners.append(tuner)
    triton_helpers.set_driver_to_gpu = lambda: None
    torch.nn.functional.scaled_dot_product_attention = _flash_attention
    torch.Tensor.backward = lambda *_: None
    torch._functorch.config.force_non_lazy_backward_lowering = True
    with FakeTensorMode(allow_non_fake_inputs=True):
        MODELS[model](partial(torch.compile, backend=partial(compile_fx, inner_compile=_generate)))()
    return list(dict.fromkeys(tuners))


def _stand_ins(tuner: Any, constants: dict[str, Any]) -> dict[str, Any]:
    """Arguments with the types and the alignment that Inductor declared."""
    from triton._utils import type_canonicalisation_dict

    dtypes = {short: getattr(torch, name) for name, short in type_canonicalisation_dict.items() if name in vars(torch)}
    dtypes["i1"] = torch.bool
    aligned = tuner.triton_meta["configs"][0]
    arguments = {}
    for name, kind in tuner.triton_meta["signature"].items():
        if name not in constants:
            offset = 0 if (tuner.fn.arg_names.index(name),) in aligned else 1
            is_pointer = kind.startswith("*")
            arguments[name] = torch.empty(64, dtype=dtypes[kind[1:]])[offset:] if is_pointer else 16 + offset
    return arguments


class Rehearsal:
    def __init__(self, model: str) -> None:
        hardware.pretend_driver("triton")
        hardware.pretend_properties()
        self.tuners = _tuners_of(model)

    def compile(self, compiler: str) -> list[Code]:
        twins = Twins()
        codes = []
        for tuner in self.tuners:
            config = tuner.configs[0]
            twin = TwinKernel(twins, tuner, config)
            given = _stand_ins(tuner, twin.constants)
            if compiler == "tegula":
                _, code = compile_under_tegula(twin.kernel, twin.arguments(given), twin.options, ())
                code.files["py"] = source_of(tuner)
            else:
                keywords = tuner._create_compile_meta(config)["constants"] | given | twin.options
                _, code = compile_under_triton(tuner.fn, (), keywords | {"sanitize_overflow": False}, ())
            codes.append(code)
        return codes
