"""Every op as a call through JAX's foreign function interface, under jit, grad, jvp and vmap."""

import atexit
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tegula.errors import DtypeError, LaunchError
from tegula.frameworks.jax.derivatives import leading, placed, tangents_of
from tegula.frameworks.jax.handler import HANDLERS
from tegula.library.matmul.planner import DOT, MATMUL
from tegula.library.planning.calls import Op
from tegula.library.planning.shape_inference import Outline, outline
from tegula.library.serialization import Call, check_immutable, decode, encode
from tegula.requirements import require
from tegula.runtime.arrays import DTYPES, Adapter, ArrayView, element_of

require("JAX", jax.__version__)
for _platform, _handler in HANDLERS.items():
    jax.ffi.register_ffi_target("tegula", jax.ffi.pycapsule(_handler), _platform)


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


def _mapped_product(function: Any, called: Call, mapped: Sequence[bool], arrays: Sequence[Any]) -> list[Any]:
    """vmap's axis becomes a batch axis of the product, which broadcasts its operands, so one launch does it all."""
    size = len(arrays[mapped.index(True)])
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
    return [whole.reshape(size, *result.shape)]


def _varying_like(sources: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    """Tells `shard_map` that the arrays differ between devices if any source does, so that it sums gradients rightly.

    The function for that changes its name between releases. A choice has the same effect, and XLA removes it.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return list(arrays)
    never = jnp.stack([jnp.zeros_like(source, bool, ()) for source in sources]).any()
    return [jnp.where(never, array, array) for array in arrays]


def _launch(*arrays: Any, op: Op, text: str) -> list[Any]:
    results = jax.ffi.ffi_call("tegula", _results(decode(text), arrays))(*arrays, call=text)
    return _varying_like(arrays, results)


def _run(*arrays: Any, op: Op, text: str) -> list[Any]:
    with jax.disable_jit(False):  # or the call would come back here
        return _function(op, text)(*arrays)


def _differentiate(arrays: Sequence[Any], tangents: Sequence[Any], *, op: Op, text: str) -> tuple[Any, Any]:
    results = _function(op, text)(*arrays)
    return results, tangents_of(decode(text), arrays, results, tangents)


def _map(arrays: Sequence[Any], axes: Sequence[int | None], *, op: Op, text: str) -> tuple[Any, Any]:
    function = _function(op, text)
    arrays = leading(arrays, axes)
    mapped = [axis is not None for axis in axes]
    if op in (MATMUL, DOT):
        return _mapped_product(function, decode(text), mapped, arrays), [0]
    results = jax.lax.map(lambda slices: function(*placed(mapped, slices, arrays)), list(compress(arrays, mapped)))
    return results, [0] * len(results)


# A primitive, since JAX drops a `custom_jvp` when it splits a loop's body, and a second derivative then fails.
_CALL = Primitive("tegula")
_CALL.multiple_results = True
_CALL.def_impl(_run)
_CALL.def_abstract_eval(lambda *arrays, **call: jax.make_jaxpr(partial(_launch, **call))(*arrays).out_avals)
mlir.register_lowering(_CALL, mlir.lower_fun(_launch, multiple_results=True))
ad.primitive_jvps[_CALL] = _differentiate
batching.primitive_batchers[_CALL] = _map


@lru_cache(1024)
def _function(op: Op, text: str) -> Callable[..., Any]:
    """`op` is in the key, here and in JAX's caches, because a name may be defined again."""

    def tegula_op(*arrays: Any) -> list[Any]:
        return _CALL.bind(*_varying_like(arrays, arrays), op=op, text=text)

    return jax.jit(tegula_op)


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
