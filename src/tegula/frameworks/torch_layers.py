"""PyTorch's linear and convolution layers, with Tegula's ops in `forward` and nothing else changed."""

from typing import Any

from torch import nn

from tegula.ops import conv, conv_transpose
from tegula.ops.calls import call
from tegula.ops.products import MATMUL, ProductOptions

# A flag, unlike `weight.T`, gives the weight's gradient the weight's own layout.
_BY_TRANSPOSE = tuple(ProductOptions(transpose_b=True))


class Linear(nn.Linear):
    def forward(self, input: Any) -> Any:
        return call(MATMUL, (input, self.weight, self.bias), _BY_TRANSPOSE)[0]


class _Convolution:
    def forward(self: Any, input: Any) -> Any:
        if input.ndim == len(self.kernel_size) + 1:
            return _Convolution.forward(self, input[None])[0]
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = nn.functional.pad(input, self._reversed_padding_repeated_twice, self.padding_mode), 0
        return conv(input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class _Transposed:
    def forward(self: Any, input: Any, output_size: Any = None) -> Any:
        rank, steps = len(self.kernel_size), (self.stride, self.padding)
        extra = self._output_padding(input, output_size, *steps, self.kernel_size, rank, self.dilation)
        rest = self.weight, self.bias, *steps, extra, self.groups, self.dilation
        return conv_transpose(input[None], *rest)[0] if input.ndim == rank + 1 else conv_transpose(input, *rest)


class Conv1d(_Convolution, nn.Conv1d): ...


class Conv2d(_Convolution, nn.Conv2d): ...


class Conv3d(_Convolution, nn.Conv3d): ...


class ConvTranspose1d(_Transposed, nn.ConvTranspose1d): ...


class ConvTranspose2d(_Transposed, nn.ConvTranspose2d): ...


class ConvTranspose3d(_Transposed, nn.ConvTranspose3d): ...


_LAYERS = Linear, Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
REPLACEMENTS = {getattr(nn, layer.__name__): layer for layer in _LAYERS}
