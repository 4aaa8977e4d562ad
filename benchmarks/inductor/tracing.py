"""Has Inductor generate a model's kernels for an H100 with no GPU. It needs a PyTorch that was built for CUDA.

Autograd cannot do without the GPU, so the model is traced on fake CPU tensors, and each graph is then moved to "cuda".
"""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.nn.attention import flex_attention
from torch.utils._pytree import tree_map

from benchmarks.inductor.models import MODELS
from benchmarks.rehearsal import hardware

_GPU = torch.device("cuda", 0)


def _on_gpu(value: Any) -> Any:
    if isinstance(value, FakeTensor):
        with value.fake_mode:
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=_GPU)
    return _GPU if isinstance(value, torch.device) else value


def _generate(graph: Any, inputs: Sequence[Any], **keywords: Any) -> Any:
    moved = copy.deepcopy(graph)
    for module in moved.modules():
        for node in module.graph.nodes:
            node.args = tree_map(_on_gpu, node.args)
            node.kwargs = {name: _on_gpu(value) for name, value in node.kwargs.items()}
            if "val" in node.meta:
                node.meta["val"] = tree_map(_on_gpu, node.meta["val"])
        module.recompile()
    compile_fx_inner(moved, [_on_gpu(each) for each in inputs], **keywords)
    return make_boxed_func(graph)  # the generated code cannot run


def _flash_attention(q: Any, k: Any, v: Any, *, is_causal: bool = False, scale: float | None = None, **_: Any) -> Any:
    """PyTorch would ask the GPU which of its attention kernels to take."""
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=is_causal, scale=scale)[0]


def _convert_module(model: Any, convert: Any) -> Any:
    """`Module.to` would swap its tensors in place, which fake ones do not allow."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(convert(parameter.detach())))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, convert(buffer))
    return model


def _pretend_gpu() -> None:
    hardware.pretend_driver("triton")
    hardware.pretend_properties()
    CudaInterface.is_available = staticmethod(lambda: True)
    CudaInterface.is_bf16_supported = staticmethod(lambda *_, **__: True)
    CudaInterface.get_device_properties = staticmethod(torch.cuda.get_device_properties)
    CudaInterface.current_device = staticmethod(torch.cuda.current_device)
    triton_helpers.set_driver_to_gpu = lambda: None
    torch._C._select_conv_backend = lambda *_, **__: torch._C._ConvBackend.Cudnn
    torch._C._conv_determine_backend_memory_format = lambda *_: torch.channels_last
    torch.nn.functional.scaled_dot_product_attention = _flash_attention
    # On a CPU, FlexAttention refuses the backward pass, and leaves out the sums that it needs.
    kernel_options = flex_attention._apply_kernel_options
    flex_attention._validate_device = lambda *_: None
    flex_attention._apply_kernel_options = lambda *given: {**kernel_options(*given), "OUTPUT_LOGSUMEXP": True}


def tuners_of(model: str) -> list[Any]:
    """Nothing has been compiled by them. PyTorch is of no other use in this process afterwards."""
    tuners: list[Any] = []
    _pretend_gpu()
    CachingAutotuner.precompile = lambda tuner, *_, **__: tuners.append(tuner)
    torch.nn.Module._apply = _convert_module
    torch.Tensor.backward = lambda *_: None  # the backward graph is generated along with the forward one
    torch._functorch.config.force_non_lazy_backward_lowering = True
    with FakeTensorMode(allow_non_fake_inputs=True):
        MODELS[model](partial(torch.compile, backend=partial(compile_fx, inner_compile=_generate)), "cpu")()
    return list(dict.fromkeys(tuners))
