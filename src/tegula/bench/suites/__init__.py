"""Every suite, under the name that `tegula bench` takes."""

from tegula.bench.contest import Suite
from tegula.bench.suites import (
    attention,
    blocksparse,
    converted,
    convolutions,
    experts,
    fused,
    kernels,
    limits,
    overheads,
    products,
    tiled,
    wide,
)

SUITES = {
    "matmul": Suite("Matrix products", products.main_rows),
    "fused": Suite("One kernel beside a library's many calls", fused.rows),
    "kernels": Suite("Everyday kernels", kernels.rows),
    "limits": Suite("Plain kernels beside cuDNN and a copy", limits.rows),
    "family": Suite("Products of other types and shapes", products.family_rows),
    "shapes": Suite("Products of random shapes", products.random_rows),
    "tiled": Suite("Tiled products of LLaMA's layers", tiled.rows),
    "conv": Suite("Convolutions", convolutions.rows),
    "blocksparse": Suite("Block-sparse ops", blocksparse.rows),
    "attention": Suite("Attention", attention.rows),
    "experts": Suite("Grouped and scaled products", experts.rows),
    "wide": Suite("Random work for every op", wide.rows),
    "convert": Suite("Training steps of converted models", converted.rows),
    "threads": Suite("Scaling with threads", products.thread_rows),
    "launch": Suite("Host time of a warm call", overheads.launch_rows),
    "compile": Suite("Time to compile", overheads.compile_rows),
}
