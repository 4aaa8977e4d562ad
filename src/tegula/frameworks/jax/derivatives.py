"""Gives JAX both the tangent rule and the gradient rule of an op.

JAX finds gradients by transposing tangents. So an op's tangents come from one linear primitive, which runs as the
tangent rule, and whose transpose is the gradient rule.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tegula.errors import ShapeError
from tegula.frameworks.graphs import Call, ForwardFramework


def _is_float(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating)


def placed(chosen: Sequence[bool], values: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """`others`, with `values` in the chosen places."""
    left = iter(values)
    return [next(left) if flag else other for flag, other in zip(chosen, others, strict=True)]


def _filled(values: Sequence[Any], like: Sequence[Any], chosen: Sequence[bool]) -> list[Any]:
    """The chosen values, with zeros for None."""
    triples = zip(values, like, chosen, strict=True)
    return [jnp.zeros(each.shape, each.dtype) if value is None else value for value, each, flag in triples if flag]


def leading(arrays: Sequence[Any], axes: Sequence[int | None]) -> list[Any]:
    """The arrays with their mapped axes first."""
    return [array if axis is None else jnp.moveaxis(array, axis, 0) for array, axis in zip(arrays, axes, strict=True)]


class _Linear(NamedTuple):
    """A linear map between lists of arrays. Both of its directions take the coefficients first."""

    forward: Callable[[Sequence[Any], Sequence[Any]], list[Any]]
    backward: Callable[[Sequence[Any], Sequence[Any]], list[Any]]
    coefficients: int  # how many of the primitive's operands are not tangents
    results: tuple[Any, ...]  # their abstract values


def _evaluate(*operands: Any, linear: _Linear) -> list[Any]:
    return linear.forward(operands[: linear.coefficients], operands[linear.coefficients :])


def _transpose(gradients: Sequence[Any], *operands: Any, linear: _Linear) -> list[Any]:
    found = linear.backward(operands[: linear.coefficients], list(map(ad.instantiate_zeros, gradients)))
    pairs = zip([None] * linear.coefficients + found, operands, strict=True)
    return [gradient if ad.is_undefined_primal(operand) else None for gradient, operand in pairs]


def _differentiate(operands: Sequence[Any], tangents: Sequence[Any], *, linear: _Linear) -> Any:
    moving = [type(tangent) is not ad.Zero for tangent in tangents]

    def function(*values: Any) -> list[Any]:
        return _evaluate(*placed(moving, values, operands), linear=linear)

    return jax.jvp(function, list(compress(operands, moving)), list(compress(tangents, moving)))


def _map(operands: Sequence[Any], axes: Sequence[int | None], *, linear: _Linear) -> Any:
    """Under vmap it is another linear map, so that it can still be transposed."""
    operands = leading(operands, axes)
    axes = tuple(None if axis is None else 0 for axis in axes)
    size = len(operands[axes.index(0)])
    coefficient_axes = axes[: linear.coefficients]
    tangent_axes = axes[linear.coefficients :]

    def backward(coefficients: Sequence[Any], gradients: Sequence[Any]) -> list[Any]:
        found = jax.vmap(linear.backward, (coefficient_axes, 0))(coefficients, gradients)
        return [each.sum(0) if axis is None else each for each, axis in zip(found, tangent_axes, strict=True)]

    forward = jax.vmap(linear.forward, (coefficient_axes, tangent_axes))
    stacked = jax.make_jaxpr(lambda *each: [jax.lax.broadcast(x, (size,)) for x in each])(*linear.results)
    results = tuple(stacked.out_avals)
    mapped = _Linear(forward, backward, linear.coefficients, results)
    return _TANGENTS.bind(*operands, linear=mapped), [0] * len(results)


_TANGENTS = Primitive("tegula_tangents")
_TANGENTS.multiple_results = True
_TANGENTS.def_impl(_evaluate)
_TANGENTS.def_abstract_eval(lambda *operands, linear: linear.results)
mlir.register_lowering(_TANGENTS, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_transposes[_TANGENTS] = _transpose
ad.primitive_jvps[_TANGENTS] = _differentiate
batching.primitive_batchers[_TANGENTS] = _map


def _fitted(called: Call, gradient: Any, array: Any) -> Any:
    """JAX does not check what a primitive's transpose gives, and a user's rule may give anything."""
    if gradient.shape != array.shape:
        raise ShapeError(f"{called.op.name}: its gradient has the shape {gradient.shape} for an input of {array.shape}")
    return gradient.astype(array.dtype)


def tangents_of(
    framework: ForwardFramework, called: Call, arrays: Sequence[Any], results: Sequence[Any], tangents: Sequence[Any]
) -> list[Any]:
    """The results' tangents, as a primitive's rule gives them."""
    count = len(arrays)
    moving = [_is_float(x) and type(dx) is not ad.Zero for x, dx in zip(arrays, tangents, strict=True)]
    floats = list(map(_is_float, results))
    types = [jax.typeof(result) for result in results]

    def forward(coefficients: Sequence[Any], given: Sequence[Any]) -> list[Any]:
        spread = placed(moving, given, [None] * count)
        found = called.forward(framework, coefficients[:count], coefficients[count:] or types, spread)
        return _filled(found, types, floats)

    def backward(coefficients: Sequence[Any], given: Sequence[Any]) -> list[Any]:
        spread = placed(floats, given, [jnp.zeros(each.shape, each.dtype) for each in types])
        found = called.backward(framework, coefficients[:count], coefficients[count:], spread, moving)
        gradients = _filled(found, coefficients[:count], moving)
        return list(map(partial(_fitted, called), gradients, compress(coefficients[:count], moving)))

    zeros = [ad.Zero(each.to_tangent_aval()) for each in types]
    if not (any(moving) and any(floats)):
        return zeros
    coefficients = [*arrays, *(results if called.saves_results else ())]
    linear = _Linear(forward, backward, len(coefficients), tuple(compress(types, floats)))
    return placed(floats, _TANGENTS.bind(*coefficients, *compress(tangents, moving), linear=linear), zeros)
