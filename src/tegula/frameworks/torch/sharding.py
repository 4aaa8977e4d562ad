"""The ops on DTensors. An op names each array's axes, as einsum does, and the rest follows from those.

Along each axis of the mesh, one name is sharded. With a[m, k] b[k, n] = c[m, n]:

    m   a is cut by rows, and b is whole      c is cut by rows      b's gradient is a partial sum
    k   a is cut by columns, and b by rows    c is a partial sum    one rank adds the bias

Each rank then runs the op, and later its gradient rule, on plain tensors.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from tegula.errors import LaunchError
from tegula.frameworks.graphs import Call
from tegula.frameworks.torch.operators import type_of
from tegula.library.operators import Axes, Framework

Names = Sequence[Any]  # of an array's first axes


def _least_moved(arrays: Sequence[Any], names: list[Names], mesh_axis: int) -> Any:
    """The name along which most elements are already sharded, if any are."""
    staying = Counter[Any]()
    for array, own in zip(arrays, names, strict=True):
        placement = array.placements[mesh_axis]
        if type(placement) is Shard and placement.dim < len(own) and own[placement.dim] is not None:
            staying[own[placement.dim]] += array.numel()
    return max(staying, key=staying.__getitem__, default=None)


def _keeps_blocks_whole(name: Any, ranks: int, arrays: Sequence[Any], names: list[Names]) -> bool:
    """Where a name's size differs between arrays, all ranks must get the same number of blocks."""
    sizes = [array.shape[own.index(name)] for array, own in zip(arrays, names, strict=True) if name in [*own]]
    return all(size == sizes[0] for size in sizes) or all(size % ranks == 0 for size in sizes)


def _sharded_names(mesh: Any, arrays: Sequence[Any], names: list[Names]) -> list[Any]:
    """One for each axis of the mesh, or None."""
    sharded = []
    ranks: dict[Any, int] = {}
    for axis in range(mesh.ndim):
        name = _least_moved(arrays, names, axis)
        ranks[name] = ranks.get(name, 1) * mesh.size(axis)
        sharded.append(name if name is None or _keeps_blocks_whole(name, ranks[name], arrays, names) else None)
    return sharded


def _placements(sharded: Sequence[Any], own: Names, otherwise: Any) -> tuple[Any, ...]:
    return tuple(Replicate() if x is None else Shard(own.index(x)) if x in [*own] else otherwise for x in sharded)


def run_sharded(framework: Framework, called: Call, arrays: Sequence[Any]) -> list[Any]:
    mesh = next(array.device_mesh for array in arrays if isinstance(array, DTensor))
    for name, array in called.named(arrays).items():
        if getattr(array, "device_mesh", None) != mesh:
            raise LaunchError(f"{called.op.name}: {name} must be a DTensor on {mesh}, as another operand is")
    # The whole shapes are checked first, so that every rank raises the same error and none waits for the others.
    wholes = called.results(list(map(type_of, arrays)), cached=not torch.compiler.is_compiling())
    shapes = called.inputs([array.shape for array in arrays])
    axes = called.op.axes(called.options, shapes, wholes[0].shape) if called.op.axes else Axes([""] * len(shapes), "")
    names = called.present(axes.inputs, len(arrays))
    sharded = _sharded_names(mesh, arrays, names)
    placements = _placements(sharded, axes.results, Partial())
    parts = []
    for (name, array), own in zip(called.named(arrays).items(), names, strict=True):
        wanted = _placements(sharded, own, Replicate())
        array = array if array.placements == wanted else array.redistribute(mesh, wanted)
        part = array.to_local(grad_placements=_placements(sharded, own, Partial()))
        summed = [axis for axis in range(mesh.ndim) if placements[axis].is_partial() and wanted[axis].is_replicate()]
        if name == "bias" and any(map(mesh.get_local_rank, summed)):
            # It stays in the graph, so that every rank has a gradient.
            part = part.masked_fill(part.new_ones((), dtype=torch.bool), 0)
        parts.append(part)
    results = framework.call(called.op.name, called.inputs(parts), axes.options or called.options)
    return [
        DTensor.from_local(part, mesh, placements, shape=torch.Size(whole.shape), stride=whole.strides)
        for part, whole in zip(results, wholes, strict=True)
    ]
