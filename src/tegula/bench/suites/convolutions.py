"""A convolution's three passes, beside PyTorch's, which on a GPU are cuDNN's. Every entrant allocates its result."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tegula import ops
from tegula.bench import peers
from tegula.bench.contest import Contest, Entrant, Row
from tegula.bench.machine import BenchMachine
from tegula.bench.suites.products import TYPES

PASSES = ("forward", "input", "filter")
# Channels in and out, the image's side, the filter's, and the stride.
RESNET = (64, 64, 56, 3, 1), (128, 128, 28, 3, 1), (256, 256, 14, 3, 1), (256, 256, 28, 3, 2), (3, 64, 224, 7, 2)
_POWERS = {1: "", 2: "²", 3: "³"}


@dataclass(frozen=True)
class Layer:
    """The image and the filter have the same side on each of `rank` axes."""

    kind: str  # as for a product
    batch: int
    channels: int
    features: int
    size: int
    taps: int
    stride: int
    padded: bool = True
    channels_last: bool = True
    rank: int = 2
    groups: int = 1
    dilation: int = 1
    is_described: bool = False  # whether its name tells the batch and the layout too

    @property
    def padding(self) -> int:
        return self.taps // 2 * self.dilation if self.padded else 0

    @property
    def side(self) -> int:
        return (self.size + 2 * self.padding - (self.taps - 1) * self.dilation - 1) // self.stride + 1

    @property
    def operations(self) -> int:
        return 2 * self.batch * self.channels * self.features // self.groups * (self.side * self.taps) ** self.rank

    @property
    def name(self) -> str:
        power = _POWERS[self.rank]
        parts = [f"{self.kind} {self.channels} to {self.features}", f"{self.size}{power} by {self.taps}{power}"]
        remarks = {
            f"stride {self.stride}": self.stride > 1,
            f"dilation {self.dilation}": self.dilation > 1,
            f"{self.groups} groups": self.groups > 1,
            f"batch {self.batch}": self.is_described,
            "channels first": self.is_described and not self.channels_last,
        }
        return ", ".join(parts + [remark for remark, applies in remarks.items() if applies])

    def rows(self, quick: bool = False) -> Iterator[Row]:
        return (Row(f"{self.name}, {each}", functools.partial(self.contest, each), quick) for each in PASSES)

    def _array(self, machine: BenchMachine, first: int, second: int, side: int, innermost: int | None) -> Any:
        """Of the shape (first, second, side...), with the axis `innermost` moved to the end in memory."""
        shape = first, second, *[side] * self.rank
        order = sorted(range(len(shape)), key=lambda axis: axis == innermost)
        stored = machine.normal([shape[axis] for axis in order], TYPES[self.kind][0])
        return machine.permute(stored, [order.index(axis) for axis in range(len(shape))])

    def contest(self, which: str, machine: BenchMachine) -> Contest:
        innermost = 1 if self.channels_last else None
        # As in examples/convolution.py, the filter has its features last. PyTorch would copy that in each call.
        is_turned = not (self.channels_last or self.is_described)
        x = self._array(machine, self.batch, self.channels, self.size, innermost)
        w = self._array(machine, self.features, self.channels // self.groups, self.taps, 0 if is_turned else innermost)
        dy = self._array(machine, self.batch, self.features, self.side, innermost)
        precision = "tf32" if self.kind == "tf32" else "highest"
        options: dict[str, Any] = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        options |= {"groups": self.groups, "precision": precision}
        ours = {
            "forward": lambda: ops.conv(x, w, **options),
            "input": lambda: ops.conv_bprop(dy, w, x.shape, **options),
            "filter": lambda: ops.conv_wgrad(x, dy, w.shape, **options),
        }
        theirs = w.contiguous() if machine.tensors and is_turned else w
        if machine.tensors:
            machine.torch.backends.cudnn.benchmark = True
            # The newer switch, for convolutions alone, would make `torch.export` fail for the rest of the process.
            machine.torch.backends.cudnn.allow_tf32 = self.kind == "tf32"
        vendor = peers.torch_peer(machine, functools.partial(self._vendor, which), x, theirs, dy)
        entrants: dict[str, Entrant] = {"Tegula": ours[which], "cuDNN" if machine.gpu else "PyTorch": vendor}
        exact = self._exact(which, machine, x, w, dy)
        tolerance = 1e-4 if self.kind == "float32" else 1e-2
        returning = dict.fromkeys(entrants, "")
        return Contest(entrants, (), [exact], tolerance, operations=self.operations, returning=returning)

    def _vendor(self, which: str, torch: Any, x: Any, w: Any, dy: Any) -> Any:
        stride, padding, dilation = ([each] * self.rank for each in (self.stride, self.padding, self.dilation))
        geometry = None, stride, padding, dilation, False, [0] * self.rank, self.groups
        if which == "forward":
            return torch.convolution(x, w, *geometry)
        wanted = [which == "input", which == "filter", False]
        return torch.ops.aten.convolution_backward(dy, x, w, *geometry, wanted)[wanted.index(True)]

    def _exact(self, which: str, machine: BenchMachine, *arrays: Any) -> Any:
        """One product in float64 for each tap. In the formulas g counts the groups, and d, h and w the pixels."""
        x, w, dy = map(machine.exact, arrays)
        shape = {"forward": dy, "input": x, "filter": w}[which].shape
        x, dy = (each.reshape(self.batch, self.groups, -1, *each.shape[2:]) for each in (x, dy))
        w = w.reshape(self.groups, -1, *w.shape[1:])
        einsum = machine.math.einsum if machine.tensors else functools.partial(np.einsum, optimize=True)
        pixels = "dhw"[: self.rank]

        padded_sizes = [self.size + 2 * self.padding] * self.rank
        padded = machine.exact(machine.write(machine.empty((*x.shape[:3], *padded_sizes), "float32"), 0))
        inner = (..., *[slice(self.padding, self.padding + self.size)] * self.rank)
        if which != "input":
            padded[inner] = x
        total = 0 * (dy if which == "forward" else w)
        reach = (self.side - 1) * self.stride + 1
        for tap in itertools.product(range(self.taps), repeat=self.rank):
            starts = (at * self.dilation for at in tap)
            window = padded[(..., *(slice(start, start + reach, self.stride) for start in starts))]
            if which == "forward":
                total += einsum(f"ngc{pixels},gkc->ngk{pixels}", window, w[(..., *tap)])
            elif which == "input":
                window += einsum(f"ngk{pixels},gkc->ngc{pixels}", dy, w[(..., *tap)])
            else:
                total[(..., *tap)] = einsum(f"ngk{pixels},ngc{pixels}->gkc", dy, window)
        return (padded[inner] if which == "input" else total).reshape(shape)


def rows(machine: BenchMachine) -> Iterator[Row]:
    kind, batch = ("bf16", 128) if machine.gpu else ("float32", 8)
    for number, sizes in enumerate(RESNET):
        yield from Layer(kind, batch, *sizes).rows(quick=number == 1)
    yield from Layer("float32", 4, 32, 32, 56, 3, 1, padded=False, channels_last=False).rows()
