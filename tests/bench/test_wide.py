from dataclasses import replace
from types import SimpleNamespace

import pytest

from tegula.bench.machine import BenchMachine
from tegula.bench.suites import wide
from tegula.bench.suites.convolutions import PASSES, Layer
from tegula.bench.suites.products import ProductCase
from tests.bench.test_suites import machine, states  # noqa: F401


def names(target, seed):
    return [row.name for row in wide.rows(BenchMachine(SimpleNamespace(target=target, processors=2), seed))]


@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
def test_the_seed_alone_chooses_the_work(target):
    assert names(target, 1) == names(target, 1)
    assert len(set(names(target, 1)) & set(names(target, 2))) < 3


def test_every_op_is_drawn():
    drawn = {name.split()[0] for name in names("cpu", 0)}
    assert drawn >= {"matmul", "conv", "tiled", "blocksparse", "attention", "grouped"}


def test_a_gpus_draw_reaches_every_corner():
    text = "\n".join(names("sm_90a", 0))
    corners = [
        "fp8",
        "int8",
        "float64",
        "tf32",
        " of ",
        "aᵀ bᵀ",
        "groups",
        "stride 2",
        "channels first",
        "³ by",
        "tiled",
    ]
    assert [corner for corner in corners if corner not in text] == []


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize(
    "product",
    [
        ProductCase("float32", 5, 9, 12, "aᵀ bᵀ", batch=(2, 4), gap=8),
        ProductCase("bf16", 3, 16, 24, "a bᵀ", batch=(3,), shares_b=True, on_tensors=True),
        ProductCase("int8", 32, 16, 48, "a bᵀ"),
    ],
    ids=lambda product: product.name,
)
def test_products_agree_with_the_float64_reference(machine, product, as_on_a_gpu):  # noqa: F811
    machine.gpu = as_on_a_gpu
    contest = replace(product, with_triton=False).contest(machine)
    assert set(states(machine, replace(contest, clock="host")).values()) == {"timed"}


@pytest.mark.parametrize("which", PASSES)
@pytest.mark.parametrize(
    ("layer", "as_on_a_gpu"),
    [
        (Layer("float32", 2, 4, 6, 11, 3, 1, rank=1, groups=2, dilation=2, is_described=True), False),
        (Layer("bf16", 1, 3, 3, 4, 3, 2, channels_last=False, rank=3, groups=3, is_described=True), True),
    ],
    ids=["grouped", "depthwise"],
)
def test_layers_agree_with_the_float64_reference(machine, layer, as_on_a_gpu, which):  # noqa: F811
    machine.gpu = as_on_a_gpu
    assert set(states(machine, replace(layer.contest(which, machine), clock="host")).values()) == {"timed"}


def test_a_product_runs_under_jax(machine):  # noqa: F811
    pytest.importorskip("jax")
    assert states(machine, wide.under_jax(ProductCase("float32", 8, 16, 24), machine)) == {
        "Tegula": "timed",
        "XLA": "timed",
    }
