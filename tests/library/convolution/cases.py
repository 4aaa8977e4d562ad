"""Random convolutions whose sums are exact, and PyTorch's answers for them in float64."""

import mmap
import random
from dataclasses import dataclass

import numpy as np
import torch
from numpy.testing import assert_array_equal

from tegula import ops
from tests.library.arrays import small_integers

_NO_RESERVE = 0x4000


def stored(values, layout):
    """The same values with other strides. Any gaps hold NaN."""
    order = {"first": range(values.ndim), "turned": range(values.ndim)[::-1]}.get(layout)
    order = list(order or (0, *range(2, values.ndim), 1))
    inner = np.ascontiguousarray(values.transpose(order))
    if layout == "stepped":
        whole = np.full([2 * side + 1 for side in inner.shape], np.nan, values.dtype)
        view = whole[(slice(-2, None, -2),) * values.ndim]
        view[...], inner = inner, view
    return inner.transpose(np.argsort(order))


def far_apart(values, strides):
    """The same values with these strides, in elements. Only the pages that hold one take memory."""
    count = 1 + np.dot(np.subtract(values.shape, 1), strides)
    memory = np.frombuffer(mmap.mmap(-1, count * values.itemsize, flags=mmap.MAP_PRIVATE | _NO_RESERVE), values.dtype)
    view = np.lib.stride_tricks.as_strided(memory, values.shape, np.multiply(strides, values.itemsize))
    view[...] = values
    return view


@dataclass(frozen=True)
class Case:
    batch: int
    channels: int  # in a group
    features: int
    sizes: tuple
    taps: tuple
    stride: object = 1
    padding: object = 0
    dilation: object = 1
    groups: int = 1
    layouts: tuple = ("last",) * 3
    dtype: object = np.float32

    @staticmethod
    def drawn(seed, rank=None):
        draw = random.Random(seed)
        rank = rank or draw.randint(1, 3)
        taps, stride, padding, dilation = (
            tuple(draw.randint(low, high) for _ in range(rank)) for low, high in ((1, 3), (1, 3), (0, 3), (1, 3))
        )
        sizes = tuple(
            max((count - 1) * gap + 1 - 2 * pad, 1) + draw.randint(0, 7 - 2 * rank + 2)
            for count, gap, pad in zip(taps, dilation, padding, strict=True)
        )
        channels, features = draw.choice([(1, 1), (1, 2), (3, 5), (5, 2), (2, 19), (18, 3)])
        layouts = tuple(draw.choices(["first", "last", "turned", "stepped"], k=3))
        geometry = sizes, taps, stride, padding, dilation, draw.choice([1, 1, 2, 3])
        return Case(draw.randint(1, 2), channels, features, *geometry, layouts)

    @property
    def options(self):
        return {"stride": self.stride, "padding": self.padding, "dilation": self.dilation, "groups": self.groups}

    def reference(self, x, w, bias=None):
        return getattr(torch.nn.functional, f"conv{len(self.sizes)}d")(x, w, bias, **self.options)

    def check(self, passes="features image filter", **keywords):
        """Sums of small integers are exact until the result's own type rounds them."""
        shapes = [(self.batch, self.groups * self.channels, *self.sizes)]
        shapes += [(self.groups * self.features, self.channels, *self.taps), (self.groups * self.features,)]
        x, w, bias = (torch.from_numpy(small_integers(*each, dtype=np.float64)).requires_grad_() for each in shapes)
        y = self.reference(x, w, bias)
        dy = torch.from_numpy(small_integers(*y.shape, dtype=np.float64, seed=1))
        expected = dict(zip(("features", "image", "filter"), (y, *torch.autograd.grad(y, (x, w), dy)), strict=True))
        x, w, dy, bias = (each.detach().numpy().astype(self.dtype) for each in (x, w, dy, bias))
        x, w, dy = map(stored, (x, w, dy), self.layouts)
        calls = {
            "features": lambda: ops.conv(x, w, bias, **self.options, **keywords),
            "image": lambda: ops.conv_bprop(dy, w, x.shape, **self.options, **keywords),
            "filter": lambda: ops.conv_wgrad(x, dy, w.shape, **self.options, **keywords),
        }
        for name in passes.split():
            found, exact = calls[name](), expected[name].detach().numpy().astype(self.dtype)
            assert_array_equal(found.astype(np.float64), exact.astype(np.float64), f"the {name} of {self}", strict=True)
