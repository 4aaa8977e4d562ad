"""Runs elementwise IR on arrays, for each level of the instruction set that this processor has."""

import ml_dtypes  # noqa: F401  (names the small floats for NumPy)
import numpy as np

from tegula.backends.cpu import lower
from tegula.backends.cpu.machine import MACHINES, runs_here
from tegula.driver.cpu.device import cpu_device
from tegula.ir.builder import Builder, region_taking
from tegula.ir.nodes import Facts, Kernel
from tegula.ir.types import I32, SCALARS, Pointer, Type
from tegula.ir.verifier import verify

TARGETS = [f"cpu:{machine.name}" for machine in MACHINES if runs_here(machine) and not machine.extensions]
ELEMENTS = {scalar.numpy: scalar for scalar in SCALARS.values()}


def elementwise_kernel(build, elements, block=64):
    """`build(builder, *tiles)` gives a list of tiles, and each is stored through a further parameter."""
    body = region_taking([Type(Pointer(element)) for element in elements])
    builder = Builder(body)
    first = builder.binary("mul", builder.value("program_id", [], Type(I32)), block)
    offsets = builder.binary("add", builder.broadcast(first, (block,)), builder.arange(block))

    def pointers(base):
        return builder.offset(builder.broadcast(base, (block,)), offsets)

    for tile in build(builder, *(builder.load(pointers(base)) for base in body.arguments)):
        body.arguments += region_taking([Type(Pointer(tile.element))]).arguments
        builder.store(pointers(body.arguments[-1]), tile)
    kernel = Kernel("elementwise", body, [Facts(group=number) for number in range(len(body.arguments))])
    verify(kernel)
    return kernel


def apply(build, target, *arrays, block=64):
    count, programs = len(arrays[0]), -(-len(arrays[0]) // block)
    kernel = elementwise_kernel(build, [ELEMENTS[array.dtype.name] for array in arrays], block)
    results = [np.zeros(programs * block, value.scalar.numpy) for value in kernel.parameters[len(arrays) :]]
    padded = [np.resize(array, programs * block) for array in arrays]
    cpu_device().load(lower(kernel, target))(programs, 1, 1, 0, *(array.ctypes.data for array in padded + results))
    return [result[:count] for result in results]
