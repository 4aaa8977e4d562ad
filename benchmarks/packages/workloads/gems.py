"""FlagGems."""

from functools import partial

from benchmarks.packages.workloads.inputs import Call, imported, rand, randn


def gems_cumsum() -> Call:
    return partial(imported("flag_gems.cumsum"), rand(1024, 32768), 1)


def gems_argmax() -> Call:
    return partial(imported("flag_gems.argmax"), rand(512, 128256), 1)


def gems_sum_columns() -> Call:
    return partial(imported("flag_gems.sum_dim"), randn(16384, 4096), [0])
