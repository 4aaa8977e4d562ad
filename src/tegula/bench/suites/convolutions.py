"""A convolution's three passes, beside PyTorch's, which on a GPU are cuDNN's. Every entrant allocates its result."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tegula import ops
from tegula.bench import peers
from tegula.bench.contest import Contest, Entrant, Row
from tegula.bench.machine import Machine

PASSES = ("forward", "input", "filter")
# Channels in and out, the image's side, the filter's, and the stride.
RESNET = (64, 64, 56, 3, 1), (128, 128, 28, 3, 1), (256, 256, 14, 3, 1), (256, 256, 28, 3, 2), (3, 64, 224, 7, 2)
_LAST, _FIRST, _FEATURES_LAST = (0, 2, 3, 1), (0, 1, 2, 3), (1, 2, 3, 0)  # orders of the axes in memory


@dataclass(frozen=True)
class Layer:
    dtype: str
    batch: int
    channels: int
    features: int
    size: int
    taps: int
    stride: int
    padded: bool = True
    channels_last: bool = True

    @property
    def padding(self) -> int:
        return self.taps // 2 * self.padded

    @property
    def side(self) -> int:
        return (self.size + 2 * self.padding - self.taps) // self.stride + 1

    def rows(self, quick: bool = False) -> Iterator[Row]:
        name = f"{self.dtype.replace('bfloat', 'bf')} {self.channels} to {self.features}, {self.size}²"
        name += f" by {self.taps}²" + f", stride {self.stride}" * (self.stride > 1)
        return (Row(f"{name}, {each}", functools.partial(self.contest, each), quick) for each in PASSES)

    def contest(self, which: str, machine: Machine) -> Contest:
        def normal(order: tuple[int, ...], *shape: int) -> Any:
            array = machine.normal([shape[axis] for axis in order], self.dtype)
            return (array.permute if machine.tensors else array.transpose)(*map(order.index, range(4)))

        images, filters = (_LAST, _LAST) if self.channels_last else (_FIRST, _FEATURES_LAST)
        x = normal(images, self.batch, self.channels, self.size, self.size)
        w = normal(filters, self.features, self.channels, self.taps, self.taps)
        dy = normal(images, self.batch, self.features, self.side, self.side)
        options: dict[str, Any] = {"stride": self.stride, "padding": self.padding, "precision": "highest"}
        ours = {
            "forward": lambda: ops.conv(x, w, **options),
            "input": lambda: ops.conv_bprop(dy, w, x.shape, **options),
            "filter": lambda: ops.conv_wgrad(x, dy, w.shape, **options),
        }
        theirs = w
        if machine.tensors:
            machine.torch.backends.cudnn.benchmark = True
            machine.torch.backends.cudnn.conv.fp32_precision = "ieee"
            theirs = w if self.channels_last else w.contiguous()  # or PyTorch would copy it in every call
        vendor = peers.torch_peer(machine, functools.partial(self._vendor, which), x, theirs, dy)
        entrants: dict[str, Entrant] = {"Tegula": ours[which], "cuDNN" if machine.gpu else "PyTorch": vendor}
        exact, tolerance = self._exact(which, machine, x, w, dy), 1e-4 if self.dtype == "float32" else 1e-2
        operations = 2 * self.batch * self.channels * self.features * (self.side * self.taps) ** 2
        return Contest(entrants, (), [exact], tolerance, operations=operations, returning=dict.fromkeys(entrants, ""))

    def _vendor(self, which: str, torch: Any, x: Any, w: Any, dy: Any) -> Any:
        geometry = None, [self.stride] * 2, [self.padding] * 2, [1, 1], False, [0, 0], 1
        if which == "forward":
            return torch.convolution(x, w, *geometry)
        wanted = [which == "input", which == "filter", False]
        return torch.ops.aten.convolution_backward(dy, x, w, *geometry, wanted)[which == "filter"]

    def _exact(self, which: str, machine: Machine, *arrays: Any) -> Any:
        """One product in float64 for each tap."""
        (x, w, dy), edge, einsum = map(machine.exact, arrays), self.padding, machine.math.einsum
        einsum = einsum if machine.tensors else functools.partial(einsum, optimize=True)
        padded = machine.exact(machine.write(machine.empty((*x.shape[:2], *[self.size + 2 * edge] * 2), "float32"), 0))
        inner = ..., slice(edge, edge + self.size), slice(edge, edge + self.size)
        padded[inner] = 0 if which == "input" else x
        total = 0 * (dy if which == "forward" else w)
        for tap in itertools.product(range(self.taps), repeat=2):
            window = padded[(..., *(slice(at, at + (self.side - 1) * self.stride + 1, self.stride) for at in tap))]
            if which == "forward":
                total += einsum("nchw,kc->nkhw", window, w[(..., *tap)])
            elif which == "input":
                window += einsum("nkhw,kc->nchw", dy, w[(..., *tap)])
            else:
                total[(..., *tap)] = einsum("nkhw,nchw->kc", dy, window)
        return padded[inner] if which == "input" else total


def rows(machine: Machine) -> Iterator[Row]:
    dtype, batch = ("bfloat16", 128) if machine.gpu else ("float32", 8)
    for number, sizes in enumerate(RESNET):
        yield from Layer(dtype, batch, *sizes).rows(quick=number == 1)
    yield from Layer("float32", 4, 32, 32, 56, 3, 1, padded=False, channels_last=False).rows()
