"""PyTorch's linear and convolution layers, with Tegula's ops in `forward` and nothing else changed."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.overrides import handle_torch_function, has_torch_function_variadic

from tegula.library.convolution import conv, conv_transpose
from tegula.library.matmul.planner import MATMUL, ProductOptions
from tegula.library.planning.calls import call

# A flag, unlike `weight.T`, gives the weight's gradient the weight's own layout.
_BY_TRANSPOSE = tuple(ProductOptions(transpose_b=True))


def _overridable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets `__torch_function__` see the call, so that a subclass keeps its type and `torch.fx` records one node."""

    @wraps(function)
    def dispatch(input: Any, weight: Any, bias: Any, *options: Any) -> Any:
        if has_torch_function_variadic(input, weight, bias) and not torch.compiler.is_compiling():
            return handle_torch_function(dispatch, (input, weight, bias), input, weight, bias, *options)
        return function(input, weight, bias, *options)

    return dispatch


@_overridable
def linear(input: Any, weight: Any, bias: Any) -> Any:
    return call(MATMUL, (input, weight, bias), _BY_TRANSPOSE)[0]


def _with_batch(op: Callable[..., Any], input: Any, weight: Any, *rest: Any) -> Any:
    return op(input[None], weight, *rest)[0] if input.ndim == weight.ndim - 1 else op(input, weight, *rest)


@_overridable
def convolution(input: Any, weight: Any, bias: Any, *options: Any) -> Any:
    return _with_batch(conv, input, weight, bias, *options)


@_overridable
def transposed_convolution(input: Any, weight: Any, bias: Any, *options: Any) -> Any:
    return _with_batch(conv_transpose, input, weight, bias, *options)


class Linear(nn.Linear):
    def forward(self, input: Any) -> Any:
        return linear(input, self.weight, self.bias)


class _Convolution:
    def forward(self: Any, input: Any) -> Any:
        padding = self.padding
        if self.padding_mode != "zeros":
            input = nn.functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
            padding = 0
        return convolution(input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class _Transposed:
    def forward(self: Any, input: Any, output_size: Any = None) -> Any:
        steps = self.stride, self.padding
        extra = self._output_padding(input, output_size, *steps, self.kernel_size, len(self.kernel_size), self.dilation)
        return transposed_convolution(input, self.weight, self.bias, *steps, extra, self.groups, self.dilation)


class Conv1d(_Convolution, nn.Conv1d): ...


class Conv2d(_Convolution, nn.Conv2d): ...


class Conv3d(_Convolution, nn.Conv3d): ...


class ConvTranspose1d(_Transposed, nn.ConvTranspose1d): ...


class ConvTranspose2d(_Transposed, nn.ConvTranspose2d): ...


class ConvTranspose3d(_Transposed, nn.ConvTranspose3d): ...


_LAYERS = Linear, Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
REPLACEMENTS = {getattr(nn, layer.__name__): layer for layer in _LAYERS}
