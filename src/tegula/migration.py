"""Lets stored pickles load after what they name has moved, such as a model that `torch.save` wrote.

A pickle imports each class and function by the module and the name that it had when it was written. So each module
that is gone leaves a stand-in, which has only the names that pickles held, and imports nothing until one is read.
"""

import pkgutil
import sys
from functools import partial
from types import ModuleType
from typing import Any


def _in(module: str, names: str) -> dict[str, str]:
    return {name: f"tegula.{module}:{name}" for name in names.split()}


_LAYERS = "Linear Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d"
_LAYER_FUNCTIONS = "linear convolution transposed_convolution"  # which a graph of `torch.fx` calls
MOVED = {
    "frameworks.torch_layers": _in("frameworks.torch.layers", f"{_LAYERS} {_LAYER_FUNCTIONS}"),
    "ops.blocksparse.layouts": {"Layout": "tegula.library.blocksparse.sparsity:Sparsity"},
    "ops.blocksparse.products": _in("ops.blocksparse", "matmul") | {"_Matmul": f"{__name__}:_sparse_matmul"},
    "ops.blocksparse.softmaxes": _in("ops.blocksparse", "softmax") | {"_Softmax": f"{__name__}:_sparse_softmax"},
    "ops.convolution": _in("ops", "conv conv_bprop conv_transpose conv_wgrad"),
    "ops.defined": _in("ops.custom", "_defined"),
    "ops.tiled": _in("ops", "tiled_matmul tiled_matmul_out"),
    "runtime.autotuner": _in("runtime.tuning.autotuner", "Autotuner _do_nothing")
    | _in("runtime.launch.heuristics", "Heuristics"),
    "runtime.compiled": _in("runtime.compile.compiled", "CompiledKernel") | _in("runtime.compile.slots", "Leaf Slot"),
    "runtime.declared": _in("runtime.compile.declared", "_restored"),
    "runtime.program": _in("runtime.compile.program", "Listing Program Variation") | {"Once": "types:SimpleNamespace"},
}


def _sparse_matmul(sparsity: Any, mode: str, *flags_and_settings: Any) -> Any:
    from tegula.ops.blocksparse import matmul

    *flags, precision, config = flags_and_settings
    return matmul(sparsity.present(), sparsity.block, mode, None, *flags, precision=precision, config=config)


def _sparse_softmax(sparsity: Any, config: Any) -> Any:
    from tegula.ops.blocksparse import softmax

    return softmax(sparsity.present(), sparsity.block, config=config)


def _find(module: str, name: str) -> Any:
    if name not in MOVED[module]:
        raise AttributeError(f"module 'tegula.{module}' has no attribute {name!r}")
    return pkgutil.resolve_name(MOVED[module][name])


def install() -> None:
    for module in MOVED:
        stand_in = ModuleType(f"tegula.{module}", "A module that is gone, as far as pickles name it.")
        vars(stand_in)["__getattr__"] = partial(_find, module)
        sys.modules[stand_in.__name__] = stand_in
