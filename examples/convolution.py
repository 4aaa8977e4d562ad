"""A convolution with no framework: buffers and a stream on the default device, checked against loops on the host.

Images are [N, C, D, H, W], and the filter is stored [C, T, R, S, K]. The ops take PyTorch's order of axes with any
strides, so the filter is passed as a view. With `--export FOLDER` it writes the library that convolution.cpp calls.
"""

import argparse

import numpy as np

import tegula
from tegula import ops
from tegula.driver import Buffer, Stream, devices
from tegula.testing import do_bench

N, C, K = 4, 32, 32
IMAGE, FILTER, RESULT = (1, 56, 56), (1, 3, 3), (1, 54, 54)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("which", nargs="?", choices=["forward", "input", "filter"], default="input", help="the pass")
parser.add_argument("--tune", action="store_true", help="time the best few tiles, and take the fastest")
parser.add_argument("--export", metavar="FOLDER", help="write convolution.h and libconvolution.so there")
arguments = parser.parse_args()
config = "tune" if arguments.tune else None


def convolution(x, w, dy):
    w = w.transpose(4, 0, 1, 2, 3)
    if arguments.which == "forward":
        return ops.conv(x, w, config=config)
    if arguments.which == "input":
        return ops.conv_bprop(dy, w, x.shape, config=config)
    return ops.conv_wgrad(x, dy, w.shape, config=config)  # [K, C, T, R, S]


def on_the_host(x, w, dy):
    results = {"forward": np.zeros(dy.shape), "input": np.zeros(x.shape), "filter": np.zeros((K, C, *FILTER))}
    for tap in np.ndindex(FILTER):
        window = (..., *(slice(at, at + side) for at, side in zip(tap, RESULT, strict=True)))
        for c in range(C):
            for k in range(K):
                results["forward"][:, k] += x[:, c][window] * w[(c, *tap, k)]
                results["input"][:, c][window] += dy[:, k] * w[(c, *tap, k)]
                results["filter"][(k, c, *tap)] = np.sum(x[:, c][window] * dy[:, k], dtype=np.float64)
    return results[arguments.which]


device, random = devices()[0], np.random.default_rng(0)
values = [random.random(shape, np.float32) for shape in ((N, C, *IMAGE), (C, *FILTER, K), (N, K, *RESULT))]
buffers = [Buffer(each.shape, np.float32, device) for each in values]
with Stream(device):
    for buffer, each in zip(buffers, values, strict=True):
        buffer.write(each)
    found = convolution(*buffers).numpy()
    # This includes allocating and freeing the result and the workspaces. The C++ program times the kernels alone.
    milliseconds = do_bench(lambda: convolution(*buffers), return_mode="median")

np.testing.assert_allclose(found, on_the_host(*values), rtol=1e-4)
print(
    f"The {arguments.which} pass matches the host's within 1e-4. It takes {milliseconds * 1e3:.0f} µs on {device.name}."
)
if arguments.export:
    tegula.export(convolution, buffers, arguments.export, "convolution")
