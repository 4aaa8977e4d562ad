"""Two gloo ranks on loopback. Each runs this file as a program, and then the example."""

import itertools
import os
import runpy
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import distributed
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.nn import functional
from torch.testing import assert_close

import tegula
from tegula import ops
from tegula.runtime.devices import host_arrays_on, interpreter
from tests.compat.processes import ROOT
from tests.library import references


def compare(mesh, ours, theirs, shapes, axes):
    """Checks the result and the gradients against one process, and gives the result's placement."""
    wholes = [torch.randint(-3, 4, shape).double().requires_grad_() for shape in shapes]
    placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
    parts = [distribute_tensor(x, mesh, [at], src_data_rank=None) for x, at in zip(wholes, placements, strict=True)]
    result, wanted = ours(*parts), theirs(*wholes)
    assert_close(result.full_tensor(), wanted)
    gradients = torch.autograd.grad(result.full_tensor().square().sum(), parts)
    assert_close([x.full_tensor() for x in gradients], torch.autograd.grad(wanted.square().sum(), wholes))
    return str(result.placements[0])[:4]


def check_rules(mesh):
    def affine(a, b, bias, activation=None):
        return ops.matmul(a, b, bias=bias, activation=activation)

    def tiled(a, b, c):
        return ops.tiled_matmul([[a]], [[b, c]])[0][1] + ops.tiled_matmul([[a, a]], [[b], [c]])[0][0]

    shapes = (3, 3, 5), (1, 5, 7), (7,)  # odd sides, so the ranks' shares differ
    found = {
        axes: compare(mesh, affine, lambda a, b, bias: a @ b + bias, shapes, (*axes, None))
        for axes in itertools.product([None, 0, 1, 2], [None, 1, 2])
    }
    assert [found[axes] for axes in [(None, None), (0, None), (1, None), (None, 2)]] == ["R", "S(0)", "S(1)", "S(2)"]
    assert found[2, 1].startswith("P")
    rectified = lambda *arrays: affine(*arrays, "relu"), lambda a, b, bias: (a @ b + bias).relu()
    assert compare(mesh, *rectified, shapes, (2, 1, None)) == "R"
    assert compare(mesh, ops.matmul, torch.matmul, [(5,), (5,)], (0, 0)).startswith("P")
    assert compare(mesh, lambda a, b: ops.dot(a, b, True, True), lambda a, b: a.T @ b.T, [(5, 3), (1, 5)], (1, None))
    for axes in (0, None, None), (1, 0, 0), (None, 1, 1):
        compare(mesh, tiled, lambda a, b, c: a @ (b + 2 * c), [(3, 5), (5, 4), (5, 4)], axes)
    for axis, placed in (0, "S(0)"), (2, "R"):
        assert compare(mesh, ops.conv, functional.conv1d, [(3, 2, 6), (4, 2, 3), (4,)], (axis, None, None)) == placed
    wgrad = (
        lambda x, dy: ops.conv_wgrad(x, dy, (4, 2, 3)),
        lambda x, dy: functional.grad.conv1d_weight(x, (4, 2, 3), dy),
    )
    assert compare(mesh, *wgrad, [(3, 2, 6), (3, 4, 4)], (0, 0)).startswith("P")
    bprop = lambda dy, w: ops.conv_bprop(dy, w, (3, 2, 6)), functional.conv_transpose1d
    assert compare(mesh, *bprop, [(3, 4, 4), (4, 2, 3)], (0, None)) == "S(0)"
    whole = torch.compile(affine, fullgraph=True, backend="aot_eager")
    assert compare(mesh, whole, lambda a, b, bias: a @ b + bias, [(3, 4), (4, 7), (7,)], (1, 0, None)).startswith("P")

    a = distribute_tensor(torch.ones(4, 3), mesh, [Shard(0)])
    with pytest.raises(tegula.ShapeError, match="The inner sizes, 3 and 4, must match"):
        ops.matmul(a, a)
    with pytest.raises(tegula.LaunchError, match="b must be a DTensor"):
        ops.matmul(a, torch.ones(3, 2))
    with pytest.raises(tegula.LaunchError, match="cannot be used with `out`"):
        ops.matmul(a, a.T, out=torch.ones(4, 4))


def check_blocks(mesh):
    """Ops in which one index of an array stands for a block of another's."""
    ends = torch.tensor([1, 4], dtype=torch.int32)
    everywhere = distribute_tensor(ends, mesh, [Replicate()], src_data_rank=None)
    for heads, shared, placed in (4, 2, "S(1)"), (3, 1, "S(1)"), (6, 3, "R"):
        shapes = (2, heads, 3, 4), (2, shared, 5, 4), (2, shared, 5, 4)
        assert compare(mesh, ops.attention, references.attention, shapes, (1, 1, 1)) == placed
    attention = partial(ops.attention, lengths=everywhere), partial(references.attention, lengths=ends)
    assert compare(mesh, *attention, shapes, (0, 0, None)) == "S(0)"
    grouped = partial(ops.grouped_matmul, ends=everywhere), partial(references.grouped_matmul, ends=ends)
    for axes, placed in ((None, 2), "S"), ((1, 1), "P"), ((0, 0), "R"):
        assert compare(mesh, *grouped, [(5, 3), (2, 3, 5)], axes).startswith(placed)
    scaled = lambda a, b, s: ops.matmul(a, b, scale_b=s.float()), lambda a, b, s: a @ references.scaled(b, s)
    for k, counts, placed in (12, (2, 1), "P"), (12, (1, 3), "P"), (12, (3, 1), "R"), (131, (2, 1), "R"):
        assert compare(mesh, *scaled, [(2, k), (k, 3), counts], (1, 0, None)).startswith(placed)


def test_two_ranks_match_one_process(tmp_path):
    environment = os.environ | {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    environment |= {"CUDA_VISIBLE_DEVICES": "", "TEGULA_NUM_THREADS": "1"}
    command, logs = [sys.executable, __file__, (tmp_path / "store").as_uri()], [tmp_path / "0", tmp_path / "1"]
    ranks = []
    for log in logs:
        with log.open("w") as file:
            ranks.append(subprocess.Popen([*command, log.name], env=environment, stdout=file, stderr=file))
    try:
        statuses = [rank.wait(600) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert statuses == [0, 0], "".join(log.read_text() for log in logs)
    assert "matches one process" in logs[0].read_text()


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    distributed.init_process_group("gloo", sys.argv[1], rank=int(sys.argv[2]), world_size=2)
    with host_arrays_on(interpreter(None)):
        mesh = init_device_mesh("cpu", (2,))
        check_rules(mesh)
        check_blocks(mesh)
    runpy.run_path(str(ROOT / "examples" / "tensor_parallel.py"))
