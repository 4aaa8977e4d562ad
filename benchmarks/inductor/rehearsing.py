"""Compiles each kernel of a model for an H100 that need not be there, in Inductor's first candidate for it."""

from typing import Any

import torch

from benchmarks.inductor.generated import TwinKernel, source_of
from benchmarks.inductor.tracing import tuners_of
from benchmarks.inductor.twins import Twins
from benchmarks.kernels import Code
from benchmarks.rehearsal.launches import compile_under_tegula, compile_under_triton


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
        self.tuners = tuners_of(model)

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
                _, code = compile_under_triton(tuner.fn, (), keywords, ())
            codes.append(code)
        return codes
