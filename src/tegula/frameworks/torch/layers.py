"""PyTorch's linear and convolution layers, with Tegula's ops in `forward` and nothing else changed."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import nn
from torch.overrides import handle_torch_function, has_torch_function_variadic

from tegula.frameworks.torch import calls
from tegula.library.convolution import CONV, CONV_TRANSPOSE
from tegula.library.convolution.geometry import options_of
from tegula.library.matmul import MATMUL
from tegula.library.matmul.shapes import ProductOptions
from tegula.library.operators import Operator

# A flag, unlike `weight.T`, gives the weight's gradient the weight's own layout.
_BY_TRANSPOSE = ProductOptions(transpose_b=True)


def _call(op: Operator, inputs: tuple[Any, ...], options: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        from tegula.frameworks.torch.compile import traced  # here, since it imports all of Dynamo

        return traced(op, inputs, options)[0]
    return calls.call(op, inputs, options)[0]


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
    if not input.is_nested:
        return _call(MATMUL, (input, weight, bias), _BY_TRANSPOSE)
    if input.layout is not torch.jagged:
        return torch.nested.as_nested_tensor([linear(each, weight, bias) for each in input.unbind()])
    ragged_axis = input._ragged_idx
    values = _call(MATMUL, (input.values(), weight, bias), _BY_TRANSPOSE)
    return torch.nested.nested_tensor_from_jagged(values, input.offsets(), input.lengths(), ragged_axis)


def _with_batch(op: Operator, input: Any, weight: Any, bias: Any, options: Any) -> Any:
    if input.ndim == weight.ndim - 1:
        return _call(op, (input[None], weight, bias), options)[0]
    return _call(op, (input, weight, bias), options)


@_overridable
def convolution(input: Any, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Any:
    return _with_batch(CONV, input, weight, bias, options_of(stride, padding, dilation, groups))


@_overridable
def transposed_convolution(
    input: Any, weight: Any, bias: Any, stride: Any, padding: Any, output_padding: Any, groups: int, dilation: Any
) -> Any:
    options = options_of(stride, padding, dilation, groups, None, None, output_padding)
    return _with_batch(CONV_TRANSPOSE, input, weight, bias, options)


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
