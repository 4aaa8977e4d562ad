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
from tegula.frameworks.adapter import FrameworkAdapter
from tegula.frameworks.graphs import Call
from tegula.frameworks.jax.derivatives import leading, placed, tangents_of
from tegula.frameworks.jax.handler import HANDLERS
from tegula.frameworks.serialization import decode, encode
from tegula.library.operators import OPERATORS, Operator
from tegula.library.shape_inference import ArrayType
from tegula.requirements import require
from tegula.runtime import tracers
from tegula.runtime.arrays import DTYPES, ArrayView, element_of

require("JAX", jax.__version__)
for _platform, _handler in HANDLERS.items():
    jax.ffi.register_ffi_target("tegula", jax.ffi.pycapsule(_handler), _platform)


class _Jax:
    def call(self, name: str, inputs: Sequence[Any], options: Any) -> list[Any]:
        return _call(OPERATORS[name], inputs, options)

    def full(self, shape: Sequence[int], value: int, like: Any) -> Any:
        return jnp.full(shape, value, like.dtype)

    def is_deterministic(self) -> bool:
        return True

    def convert(self, array: Any, dtype: str) -> Any:
        return array.astype(dtype)

    def broadcast(self, array: Any, shape: Sequence[int]) -> Any:
        return jnp.broadcast_to(array, shape)

    def transpose(self, linear: Callable[..., Sequence[Any]], at: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
        given, pull_back = jax.vjp(linear, *at)
        pairs = zip(given, arrays, strict=True)
        return list(pull_back([None if like is None else array.astype(like.dtype) for like, array in pairs]))


def _results(called: Call, arrays: Sequence[Any]) -> list[Any]:
    with called.op.naming_errors():
        given = [ArrayType(array.shape, element_of(array.dtype)) for array in arrays]
    results = [jax.ShapeDtypeStruct(each.shape, DTYPES[each.element]) for each in called.results(given)]
    for result in results:
        if jax.dtypes.canonicalize_dtype(result.dtype) != result.dtype:
            raise DtypeError(f"{called.op.name}: JAX has no {result.dtype} results unless jax_enable_x64 is set")
    return results


def _varying_like(sources: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    """Tells `shard_map` that the arrays differ between devices if any source does, so that it sums gradients rightly.

    The function for that changes its name between releases. A choice has the same effect, and XLA removes it.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return list(arrays)
    never = jnp.stack([jnp.zeros_like(source, bool, ()) for source in sources]).any()
    return [jnp.where(never, array, array) for array in arrays]


def _launch(*arrays: Any, op: Operator, text: str) -> list[Any]:
    results = jax.ffi.ffi_call("tegula", _results(decode(text), arrays))(*arrays, call=text)
    return _varying_like(arrays, results)


def _run(*arrays: Any, op: Operator, text: str) -> list[Any]:
    with jax.disable_jit(False):  # or the call would come back here
        return _function(op, text)(*arrays)


def _differentiate(arrays: Sequence[Any], tangents: Sequence[Any], *, op: Operator, text: str) -> tuple[Any, Any]:
    results = _function(op, text)(*arrays)
    return results, tangents_of(_Jax(), decode(text), arrays, results, tangents)


def _map(arrays: Sequence[Any], axes: Sequence[int | None], *, op: Operator, text: str) -> tuple[Any, Any]:
    function = _function(op, text)
    arrays = leading(arrays, axes)
    mapped = [axis is not None for axis in axes]
    if op.batched:
        stacks = [array if is_mapped else array[None] for array, is_mapped in zip(arrays, mapped, strict=True)]
        types = [ArrayType(stack.shape[1:], element_of(stack.dtype)) for stack in stacks]
        results = decode(text).batched(_Jax(), stacks, types)
    else:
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
def _function(op: Operator, text: str) -> Callable[..., Any]:
    """`op` is in the key, here and in JAX's caches, because a name may be defined again."""

    def tegula_op(*arrays: Any) -> list[Any]:
        return _CALL.bind(*_varying_like(arrays, arrays), op=op, text=text)

    return jax.jit(tegula_op)


def _home(array: Any) -> str | None:
    """JAX moves an array freely unless it has been committed to its devices."""
    pinned = not isinstance(array, jax.core.Tracer) and array.committed
    return ", ".join(sorted(map(str, array.devices()))) if pinned else None


@tracers.untraced
def _call(op: Operator, inputs: Sequence[Any], options: Any, outputs: Sequence[Any] = ()) -> list[Any]:
    arrays = ADAPTER.immutable_arrays(op, inputs, options, outputs, _home)
    return list(_function(op, encode(Call.of(op, inputs, options)))(*arrays))


class JaxAdapter(FrameworkAdapter):
    framework = "JAX"
    call = staticmethod(_call)

    def view(self, array: Any) -> ArrayView:
        if isinstance(array, jax.core.Tracer):
            raise LaunchError("JAX is tracing it, so it has no memory yet. Launch kernels in a tegula.ops.define.")
        return super().view(array)._replace(writable=False)


ADAPTER = JaxAdapter()


@atexit.register
def _finish() -> None:
    """XLA runs behind the program, and must not call the handler once Python has begun to shut down."""
    for array in jax.live_arrays() if _function.cache_info().currsize else ():
        try:
            array.block_until_ready()
        except RuntimeError:
            continue
