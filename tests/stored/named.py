"""What the stored pickles refer to by name."""

import tegula
import tegula.language as tl


def fill(out, VALUE: tl.constexpr = 7):
    tl.store(out, VALUE)


def seven(named):
    return 7


def like(x):
    return x.shape, x.dtype


def launch(x, out):
    tegula.jit(fill)[(1,)](out)


op = tegula.ops.define("stored.seven", like)(launch)
