"""mamba-ssm, at the sizes of Mamba-2 2.7B."""

from benchmarks.packages.workloads.inputs import Call, imported, rand, randn, trained

HEADS = 80


def mamba_ssd() -> Call:
    scan = imported("mamba_ssm.ops.triton.ssd_combined.mamba_chunk_scan_combined")
    x = randn(2, 4096, HEADS, 64)
    dt = randn(2, 4096, HEADS) - 4
    a = -1 - 4 * rand(HEADS)
    b = randn(2, 4096, 1, 128)
    c = randn(2, 4096, 1, 128)
    return trained(lambda d, *rest: scan(*rest, 256, D=d, dt_softplus=True), rand(HEADS), x, dt, a, b, c)


def mamba_state_update() -> Call:
    update = imported("mamba_ssm.ops.triton.selective_state_update.selective_state_update")
    batch = 64
    state = rand(batch, HEADS, 64, 128)
    x = randn(batch, HEADS, 64)
    b = randn(batch, 1, 128)
    c = randn(batch, 1, 128)
    dt = randn(batch, HEADS, 1).expand(-1, -1, 64)
    a = (-rand(HEADS, 1, 1)).expand(-1, 64, 128)
    d = rand(HEADS, 1).expand(-1, 64)
    bias = rand(HEADS, 1).expand(-1, 64)
    return lambda: (update(state, x, dt, a, b, c, D=d, dt_bias=bias, dt_softplus=True), state)
