"""Translates a plain function for arguments that are written as text, such as "*f32" or "i32"."""

from tegula.frontend import translate
from tegula.frontend.signature import Constant, Descriptor, Dynamic, Specialised, Tuple
from tegula.ir.nodes import Facts
from tegula.ir.options import Options
from tegula.ir.types import element_named
from tegula.language.source import SourceFunction

# What a parameter stands for unless a test says otherwise.
DEFAULTS = {"p": "*f32", "q": "*i32", "n": "i32", "m": "i32", "wide": "i64"}


def specialise(argument):
    if isinstance(argument, Specialised):
        return argument
    if isinstance(argument, list):
        return Tuple(tuple(map(specialise, argument)))
    return Dynamic(element_named(argument), Facts()) if isinstance(argument, str) else Constant(argument)


def descriptor(base, block_shape, integer="i32"):
    scalars = (specialise(integer),) * len(block_shape)
    return Descriptor(specialise(base), scalars, scalars, block_shape)


def kernel_of(fn, debug=False, **arguments):
    function, given = SourceFunction(fn), DEFAULTS | arguments
    return translate(
        function, {name: specialise(given[name]) for name in function.signature.parameters}, Options(debug=debug)
    )


def ops_of(kernel, *names):
    return [op for op in kernel.body.walk() if op.name in names]
