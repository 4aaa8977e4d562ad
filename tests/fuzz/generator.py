"""Writes random kernels as Python source. A seed always gives the same one, and all back ends must agree on it exactly.

Kernels are short, since many short ones find more in a given time than a few long ones.
"""

import random
from functools import partial

from tests.fuzz import computations, control_flow, edges, loads, products, stores
from tests.fuzz.case import Case
from tests.fuzz.writer import Writer


def _addresses(writer: Writer) -> None:
    """An access or two whose offsets and masks wrap."""
    shape = writer.shape(writer.pick([1, 1, 1, 2]))
    match writer.pick([*["load"] * 12, "store", "store", "loop", "loop", "loop", "branch", "atomic", "value"]):
        case "load":
            stores.store(writer, loads.load(writer, shape, wrapping=True))
        case "store":
            stores.wrapping_store(writer, loads.load(writer, shape))
        case "loop":
            control_flow.wrapping_loop(writer)
        case "branch":
            control_flow.wrapping_branch(writer)
        case "atomic":
            stores.atomic(writer)
        case "value":
            stores.store_integer(writer)


def _tiles(writer: Writer) -> None:
    """Statements of every kind."""
    control_flow.block(writer, writer.pick([1, 2, 2, 3, 4]))


def _products(writer: Writer) -> None:
    """Little more than one product, since a cluster shares out nothing else."""
    if writer.chance(0.25):
        total = products.chained_product(writer)
    else:
        total = products.product(writer, partial(control_flow.block, writer, 1) if writer.chance(0.3) else None)
    if writer.chance(0.4):
        writer.pick([computations.elementwise, computations.elementwise, computations.reduce, computations.dot])(writer)
        total = writer.tiles[-1]
    stores.store(writer, loads.within(writer, total, total.bound, writer.pick([total.dtype, total.dtype, "float16"])))


THEMES = {"addresses": _addresses, "tiles": _tiles, "products": _products, "edges": edges.kernel}
_SHARES = {"addresses": 0.7, "tiles": 0.15, "products": 0.15}
_ALIGNED = {"addresses": 0.6, "tiles": 0.25, "products": 0.85, "edges": 0}


def generate(seed: int, theme: str | None = None) -> Case:
    rng = random.Random(seed)
    by_chance = rng.choices(list(_SHARES), list(_SHARES.values()))[0]
    theme = theme or by_chance
    writer = Writer(rng, aligned=rng.random() < _ALIGNED[theme])
    THEMES[theme](writer)
    return writer.case()
