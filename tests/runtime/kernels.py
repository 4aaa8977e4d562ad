"""Small kernels for the runtime's tests. Each test wraps its own, so that none sees another's variants."""

import tegula.language as tl


def add(x, y, out, n, BLOCK: tl.constexpr = 16):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < n
    tl.store(out + offsets, tl.load(x + offsets, inside) + tl.load(y + offsets, inside), inside)


def put(out, value):
    tl.store(out, value)


def put_at(address, value):
    tl.store(address.to(tl.pointer_type(tl.int32)), value)


def put_constant(out, VALUE: tl.constexpr):
    tl.store(out, VALUE)


def increment(x, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + offsets, tl.load(x + offsets, offsets < n) + 1, offsets < n)


def store_then_load(first, second, seen):
    """What is seen shows whether the compiler knew that the two arrays may be one."""
    before = tl.load(second)
    tl.store(first, before + 1)
    tl.store(seen, tl.load(second))


def copy_block(source, target):
    target.store([0, 0], source.load([0, 0]))
