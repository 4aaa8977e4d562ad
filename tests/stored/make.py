"""Writes the samples: `python -m tests.stored.make RELEASE`, with that release installed.

The tests make the same things with today's code, and compare them with what they load.
"""

import pickle
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch.fx.proxy import TraceError

import tegula
from tegula import ops
from tegula.frameworks.torch import convert
from tests.stored import named

SAMPLES = Path(__file__).with_name("samples")
LAYOUT = np.array([[[1, 0], [1, 1]]])


def model():
    layers = torch.nn.Conv2d(1, 2, 1), torch.nn.ConvTranspose2d(2, 1, 1), torch.nn.Linear(2, 2)
    whole = torch.nn.Sequential(*layers)
    for number, parameter in enumerate(whole.parameters()):
        parameter.data = torch.arange(1.0, 1 + parameter.numel()).view_as(parameter) + number
    return convert(whole)


def tuned():
    configs = [tegula.Config({"VALUE": 7}, num_warps=warps) for warps in (2, 4)]
    return tegula.autotune(configs, [], reset_to_zero=["out"])(tegula.jit(named.fill))


THINGS = {
    "kernel": lambda: tegula.jit(named.fill),
    "heuristics": lambda: tegula.heuristics({"VALUE": named.seven})(tegula.jit(named.fill)),
    "tuned": tuned,
    "compiled": lambda: tegula.jit(named.fill).for_target("cpu:avx2").compile(np.zeros(1, np.int32)),
    "compiled for a GPU": lambda: tegula.jit(named.fill).for_target("sm_90a").compile(np.zeros(1, np.int32)),
    "model": model,
    "graph": lambda: torch.fx.symbolic_trace(model()),
    "sparse matmul": lambda: ops.blocksparse.matmul(LAYOUT, 16, "sdd", trans_b=True, precision="highest"),
    "sparse softmax": lambda: ops.blocksparse.softmax(LAYOUT, 16),
    "op": lambda: named.op,
    "functions": lambda: [ops.matmul, ops.conv, ops.conv_wgrad, ops.tiled_matmul, ops.blocksparse.softmax],
}


def pickles():
    found = {}
    for name, make in THINGS.items():
        with suppress(AttributeError, pickle.PicklingError, TraceError):  # that release could not store it
            found[name] = pickle.dumps(make(), 4)
    return found


if __name__ == "__main__":
    (SAMPLES / f"{sys.argv[1]}.pickles").write_bytes(pickle.dumps(pickles(), 4))
