"""The ops on DTensors. A rule names each array's axes, as einsum does, and one function derives the rest.

Along each axis of the mesh, one name is sharded. With a[m, k] b[k, n] = c[m, n]:

    m   a is cut by rows, and b is whole      c is cut by rows      b's gradient is a partial sum
    k   a is cut by columns, and b by rows    c is a partial sum    one rank adds the bias

Each rank then runs the op, and later its gradient rule, on plain tensors.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from tegula.errors import LaunchError
from tegula.frameworks.torch.operators import outline_of
from tegula.library.convolution.geometry import ConvolutionOptions
from tegula.library.matmul.planner import ProductOptions
from tegula.library.matmul.tiled import TiledOptions
from tegula.library.planning.shape_inference import outline, remembered_outline
from tegula.library.serialization import Call

Names = Any  # a sequence, for an array's first axes. One whose name is None or missing is never sharded.
Rule = Callable[[Any, list[Any], Any], tuple[list[Names], Names]]  # (options, input shapes, result's shape) to names


def _product(given: Any, shapes: list[Any], result: Any) -> tuple[list[Names], Names]:
    options, (a, b, *bias) = ProductOptions(*given), shapes
    k = None if options.activation else "k"  # an activation needs the whole sum
    rows, columns = ["m"] * (len(a) > 1), ["n"] * (len(b) > 1)
    batch = range(len(result) - len(rows + columns))

    def broadcast(shape: Any, names: Names) -> list[Any]:
        axes = enumerate(shape, len(names) - len(shape))
        return [names[axis] if side == result[axis] else None for axis, side in axes]

    left = broadcast(a[:-2], batch) + [*rows, k][:: -1 if options.transpose_a else 1]
    right = broadcast(b[:-2], batch) + [k, *columns][:: -1 if options.transpose_b else 1]
    names = [*batch, *rows, *columns]
    return [left, right, *(broadcast(shape, names) for shape in bias)], names


def _tiled(given: Any, shapes: list[Any], result: Any) -> tuple[list[Names], Names]:
    rows, depth, columns, turn_a, turn_b = TiledOptions(*given)[:5]
    return ["km" if turn_a else "mk"] * (rows * depth) + ["nk" if turn_b else "kn"] * (depth * columns), "mn"


RULES: dict[str, Rule] = {
    **dict.fromkeys(["matmul", "dot"], _product),
    "tiled_matmul": _tiled,
    **dict.fromkeys(["conv", "conv_transpose", "conv_bprop"], lambda _, x, __: (["b", "", ""][: len(x)], "b")),
    "conv_wgrad": lambda *_: (["b", "b"], ""),
    **dict.fromkeys(["blocksparse.matmul", "blocksparse.softmax"], lambda _, x, __: (["b"] * len(x), "b")),
}


def _least_moved(arrays: Sequence[Any], names: list[Names], mesh_axis: int) -> Any:
    """The name along which most elements are already sharded, if any are."""
    staying = Counter[Any]()
    for array, own in zip(arrays, names, strict=True):
        placement = array.placements[mesh_axis]
        if type(placement) is Shard and placement.dim < len(own) and own[placement.dim] is not None:
            staying[own[placement.dim]] += array.numel()
    return max(staying, key=staying.__getitem__, default=None)


def _placements(sharded: Sequence[Any], own: Names, otherwise: Any) -> tuple[Any, ...]:
    return tuple(Replicate() if x is None else Shard(own.index(x)) if x in [*own] else otherwise for x in sharded)


def run_sharded(called: Call, arrays: Sequence[Any]) -> list[Any]:
    mesh = next(array.device_mesh for array in arrays if isinstance(array, DTensor))
    for name, array in zip(called.op.names(called.options), called.inputs(arrays), strict=False):
        if array is not None and getattr(array, "device_mesh", None) != mesh:
            raise LaunchError(f"{called.op.name}: {name} must be a DTensor on {mesh}, as another operand is")
    # The whole shapes are checked first, so that every rank raises the same error and none waits for the others.
    find = outline if torch.compiler.is_compiling() else remembered_outline
    wholes = find(called, tuple(map(outline_of, arrays)))
    rule = RULES.get(called.op.name, lambda _, shapes, __: ([""] * len(shapes), ""))
    names, result_names = rule(called.options, [array.shape for array in arrays], wholes[0].shape)
    sharded = [_least_moved(arrays, names, axis) for axis in range(mesh.ndim)]
    placements, parts = _placements(sharded, result_names, Partial()), []
    for array, own in zip(arrays, names, strict=True):
        wanted = _placements(sharded, own, Replicate())
        array = array if array.placements == wanted else array.redistribute(mesh, wanted)
        part = array.to_local(grad_placements=_placements(sharded, own, Partial()))
        summed = [axis for axis in range(mesh.ndim) if placements[axis].is_partial() and wanted[axis].is_replicate()]
        if any(map(mesh.get_local_rank, summed)):  # a bias, which stays in the graph so that every rank has a gradient
            part = part.masked_fill(part.new_ones((), dtype=torch.bool), 0)
        parts.append(part)
    if called.op.name == "conv_bprop":
        shape = len(parts[0]), *wholes[0].shape[1:]
        called = called._replace(options=ConvolutionOptions(*called.options)._replace(shape=shape))
    return [
        DTensor.from_local(part, mesh, placements, shape=torch.Size(whole.shape), stride=whole.strides)
        for part, whole in zip(called.run(parts), wholes, strict=True)
    ]
