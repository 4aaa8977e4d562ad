"""Every op as a call through JAX's foreign function interface, with its gradient rule, under jit, grad and vmap."""

import atexit
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp

from tegula.errors import DtypeError, LaunchError
from tegula.frameworks.jax_handler import HANDLERS
from tegula.ops.calls import Op
from tegula.ops.outlines import Outline, outline
from tegula.ops.portable import Call, check_immutable, decode, encode
from tegula.ops.products import DOT, MATMUL
from tegula.runtime.arrays import DTYPES, Adapter, ArrayView, element_of

for _platform, _handler in HANDLERS.items():
    jax.ffi.register_ffi_target("tegula", jax.ffi.pycapsule(_handler), _platform)


class _Jax:
    def ones(self, shape: Sequence[int], like: Any) -> Any:
        return jnp.ones(shape, like.dtype)

    def convert(self, array: Any, dtype: str) -> Any:
        return array.astype(dtype)


def _results(called: Call, arrays: Sequence[Any]) -> list[Any]:
    try:
        given = [Outline(array.shape, element_of(array.dtype)) for array in arrays]
    except DtypeError as error:
        raise DtypeError(f"{called.op.name}: {error}") from None
    results = [jax.ShapeDtypeStruct(each.shape, DTYPES[each.element]) for each in outline(called, given)]
    for result in results:
        if jax.dtypes.canonicalize_dtype(result.dtype) != result.dtype:
            raise DtypeError(f"{called.op.name}: JAX has no {result.dtype} results unless jax_enable_x64 is set")
    return results


def _mapped_product(function: Any, called: Call, size: int, mapped: Sequence[bool], *arrays: Any) -> Any:
    """vmap's axis becomes a batch axis of the product, which broadcasts its operands, so one launch does it all."""
    stacks = [array if flag else array[None] for array, flag in zip(arrays, mapped, strict=True)]
    [result] = _results(called, [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in stacks])
    a, b, *bias = stacks
    # A vector becomes a matrix of one row or one column, and the bias gets that axis too.
    if b.ndim == 2:
        bias = [x[..., None] for x in bias]
    if a.ndim == 2:
        bias = [x[..., None, :] if x.ndim > 1 else x for x in bias]
    a, b = a[:, None] if a.ndim == 2 else a, b[..., None] if b.ndim == 2 else b
    if not any(mapped[:2]):  # a bias alone cannot add an axis to the result
        a = jnp.broadcast_to(a, (size, *a.shape[1:]))
    rank = max(a.ndim, b.ndim)
    [whole] = function(*(jnp.expand_dims(x, range(1, 1 + rank - x.ndim)) for x in (a, b, *bias)))
    return [whole.reshape(size, *result.shape)], [True]


@lru_cache(1024)
def _function(op: Op, text: str) -> Callable[..., Any]:
    """`op` is in the key because a name may be defined again."""
    called = decode(text)

    def launch(*arrays: Any) -> list[Any]:
        return list(jax.ffi.ffi_call("tegula", _results(called, arrays), vmap_method="sequential")(*arrays, call=text))

    def forward(*arrays: Any) -> tuple[Any, Any]:
        results = function(*arrays)
        return results, (arrays, results if called.needs_results else ())

    def backward(saved: Any, gradients: Any) -> tuple[Any, ...]:
        arrays, results = saved
        wanted = [jnp.issubdtype(array.dtype, jnp.floating) for array in arrays]  # XLA drops those that nothing reads
        return tuple(called.backward(_Jax(), arrays, results, gradients, wanted))

    mappable: Any = launch
    if op in (MATMUL, DOT):
        mappable = jax.custom_batching.custom_vmap(launch)
        mappable.def_vmap(partial(_mapped_product, mappable, called))
    function = jax.custom_vjp(lambda *arrays: mappable(*arrays))
    function.defvjp(forward, backward)
    return jax.jit(function)


def _home(array: Any) -> str | None:
    """JAX moves an array freely unless it has been committed to its devices."""
    pinned = not isinstance(array, jax.core.Tracer) and array.committed
    return ", ".join(sorted(map(str, array.devices()))) if pinned else None


def apply(op: Op, inputs: Sequence[Any], options: tuple[Any, ...], outputs: Sequence[Any] = ()) -> list[Any]:
    arrays = check_immutable(ADAPTER, op, inputs, options, outputs, _home)
    return list(_function(op, encode(op, inputs, options))(*arrays))


class JaxAdapter(Adapter):
    framework = "JAX"

    def view(self, array: Any) -> ArrayView:
        if isinstance(array, jax.core.Tracer):
            raise LaunchError("JAX is tracing it, so it has no memory yet. Launch kernels in a tegula.ops.define.")
        return super().view(array)._replace(writable=False)

    def layout(self, array: Any) -> tuple[int, Any]:
        return 0, None  # it never has a plan of its own

    def autodiff(self, array: Any) -> Callable[..., Any]:
        return apply


ADAPTER = JaxAdapter()


@atexit.register
def _finish() -> None:
    """XLA runs behind the program, and must not call the handler once Python has begun to shut down."""
    for array in jax.live_arrays() if _function.cache_info().currsize else ():
        try:
            array.block_until_ready()
        except RuntimeError:
            continue
