"""`triton.tools.mxfp`: PyTorch tensors in the microscaling formats, for tests of `dot_scaled`."""

import math
from typing import Any, Self

import torch

from tegula.errors import DtypeError, ShapeError

__all__ = ["MXFP4Tensor", "MXScaleTensor", "fp8e8m0_to_float32"]

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of e2m1, by code
_SIGN = 8
_BIAS = 127
_NAN = 255


class _Codes:
    """`data` has one uint8 code for each number. Give the numbers, or a size and then call `random`."""

    def __init__(self, data: torch.Tensor | None = None, size: Any = None, device: Any = None) -> None:
        if data is None and size is None:
            raise ShapeError(f"{type(self).__name__} needs data or a size")
        self.device = device if data is None else data.device
        if data is None:
            self.size = size if isinstance(size, tuple) else (size,)
        else:
            self.size = tuple(data.shape)
            self.data = self._encode(data)

    def to(self, dtype: torch.dtype) -> torch.Tensor:
        if dtype != torch.float32:
            raise DtypeError(f"{type(self).__name__} converts to torch.float32, not to {dtype}")
        return self._decode()

    def _fill(self, least: int, most: int) -> Self:
        self.data = torch.randint(least, most + 1, self.size, dtype=torch.uint8, device=self.device)
        return self

    def _encode(self, values: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def _decode(self) -> torch.Tensor:
        raise NotImplementedError


class MXFP4Tensor(_Codes):
    """Numbers in e2m1."""

    def random(self) -> Self:
        return self._fill(0, 15)

    def _encode(self, values: torch.Tensor) -> torch.Tensor:
        """Rounds to the nearest, and on a tie to the even code. NaN and infinities give the largest magnitude."""
        size = values.float().abs().nan_to_num(nan=math.inf)
        codes = _SIGN * values.signbit()
        for code in range(1, len(_MAGNITUDES)):
            middle = (_MAGNITUDES[code - 1] + _MAGNITUDES[code]) / 2
            codes += size > middle if code % 2 else size >= middle
        return codes.to(torch.uint8)

    def _decode(self) -> torch.Tensor:
        magnitudes = torch.tensor(_MAGNITUDES, dtype=torch.float32, device=self.data.device)
        return torch.cat([magnitudes, -magnitudes])[self.data.long()]

    def to_packed_tensor(self, dim: int) -> torch.Tensor:
        """Two codes to a byte along `dim`, the first in the low bits."""
        codes = self.data.movedim(dim, -1)
        codes = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2))
        return (codes[..., ::2] | codes[..., 1::2] << 4).movedim(-1, dim).contiguous()

    def unpack_packed_tensor(self, packed_tensor: torch.Tensor, dim: int, original_shape: Any) -> torch.Tensor:
        packed = packed_tensor.movedim(dim, -1)
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
        return codes[..., : original_shape[dim]].movedim(-1, dim).contiguous()


class MXScaleTensor(_Codes):
    """Powers of two in e8m0."""

    def random(self, low: float | None = None, high: float | None = None) -> Self:
        least = 0 if low is None else max(int(math.log2(low)) + _BIAS, 0)
        most = _NAN - 1 if high is None else min(max(int(math.log2(high)) + _BIAS, 0), _NAN - 1)
        if least > most:
            raise ShapeError(f"there is no scale from {low} to {high}")
        return self._fill(least, most)

    def _encode(self, values: torch.Tensor) -> torch.Tensor:
        """Rounds down. Whatever is not positive and finite gives NaN."""
        codes = (values.double().frexp().exponent - 1 + _BIAS).clamp(0, _NAN - 1)
        return torch.where(values.isfinite() & (values > 0), codes, _NAN).to(torch.uint8)

    def _decode(self) -> torch.Tensor:
        return fp8e8m0_to_float32(self.data)


def fp8e8m0_to_float32(scale: torch.Tensor) -> torch.Tensor:
    return scale.view(torch.float8_e8m0fnu).float()
