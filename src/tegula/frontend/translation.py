"""Translates a kernel for one specialisation of its arguments."""

from collections import namedtuple
from collections.abc import Mapping
from functools import cache
from typing import Any

from tegula.errors import CompilationError, InternalError
from tegula.frontend.purity import is_ours
from tegula.frontend.reads import Reads
from tegula.frontend.signature import Constant, Descriptor, Dynamic, Specialised, Tuple
from tegula.frontend.statements import Translator, call
from tegula.frontend.strict import StrictTranslator
from tegula.ir.builder import Builder
from tegula.ir.location import Location
from tegula.ir.nodes import Kernel, Region, Value
from tegula.ir.options import Options
from tegula.ir.types import Type
from tegula.ir.verifier import verify
from tegula.language.builtins.blocks import make_tensor_descriptor
from tegula.language.constants import unwrap
from tegula.language.context import CURRENT, Compilation, Settings, compilation
from tegula.language.source import SourceFunction
from tegula.language.tensors import tensor


def translate(
    function: SourceFunction,
    arguments: Mapping[str, Specialised],
    options: Options,
    reads: Reads | None = None,
    settings: Settings | None = None,
) -> Kernel:
    """Gives verified IR. `arguments` holds every parameter. Any mistake in the kernel is a CompilationError.

    `reads` is told of all else that the IR depends on.
    """
    reads = reads or Reads()
    kernel = Kernel(function.__name__, Region(), [], options)
    builder = Builder(kernel.body, function.locate(function.tree))
    token = CURRENT.set(Compilation(builder, options, settings or Settings(), call, _inline, reads))
    failure: CompilationError | None = None
    try:
        for index, name in enumerate(function.signature.parameters):
            _note_constants(reads, (index,), arguments[name])
        scope = {name: _parameter(kernel, name, arguments[name]) for name in function.signature.parameters}
        _inline(function, scope, None)
        kernel.options = CURRENT.get().options  # a kernel that asks for its warps binds them
    except InternalError:
        raise
    except CompilationError as error:
        failure = type(error)(*error.args)
    except RecursionError:
        failure = CompilationError(
            builder.location.report("the code is nested too deeply", "Split it into statements.")
        )
    except Exception as error:
        # Constants compute as Python does, so they also fail as it does: by dividing by zero, or by a bad argument.
        failure = CompilationError(builder.location.report(f"{type(error).__name__}: {error}"))
    finally:
        CURRENT.reset(token)
    if failure:
        try:
            raise failure  # here, and not above, so that it carries none of the compiler's frames
        finally:
            del failure  # its traceback leads back to this frame, and the cycle would keep the caller's arrays alive
    verify(kernel)
    return kernel


def _inline(function: SourceFunction, scope: dict[str, Any], caller: Location | None) -> Any:
    is_strict = compilation().settings.is_strict and not is_ours(function)
    return (StrictTranslator if is_strict else Translator)(function, scope, caller).run()


def _note_constants(reads: Reads, place: tuple[int, ...], argument: Specialised) -> None:
    if isinstance(argument, Constant):
        reads.argument(place, unwrap(argument.value))
    elif isinstance(argument, Tuple):
        for index, item in enumerate(argument.items):
            _note_constants(reads, (*place, index), item)


@cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return namedtuple("Arguments", fields)


def _parameter(kernel: Kernel, name: str, argument: Specialised) -> Any:
    """Adds the argument's IR parameters to the kernel, and gives the value that its code sees."""

    def each(part: str, items: tuple[Specialised, ...], labels: tuple[str, ...] = ()) -> tuple[Any, ...]:
        return tuple(_parameter(kernel, f"{name}_{part}{labels[i] if labels else i}", x) for i, x in enumerate(items))

    if isinstance(argument, Constant):
        return unwrap(argument.value)
    if isinstance(argument, Dynamic):
        kernel.parameters.append(Value(Type(argument.element), name))
        kernel.facts.append(argument.facts)
        return tensor(kernel.parameters[-1])
    if isinstance(argument, Descriptor):
        base = _parameter(kernel, name, argument.base)
        shape = each("size", argument.shape)
        strides = each("stride", argument.strides)
        return make_tensor_descriptor(base, shape, strides, tuple(argument.block_shape), argument.padding)
    items = each("", argument.items, argument.fields)
    return _named_tuple(argument.fields)(*items) if argument.fields else items
