"""Compares Liger Kernel's values and gradients with PyTorch's, and exits with the cases that differ.

    python -m tests.compat.liger_cases BACKEND [CASE...]

BACKEND is `cuda` for PyTorch's CUDA tensors, or one of the tests' back ends for host tensors.
"""

import sys
import traceback
from contextlib import nullcontext

import torch
import torch.nn.functional as F

import tegula.compat
from tegula.runtime.devices import host_arrays_on
from tests.backends import device_named

tegula.compat.install()

import liger_kernel.transformers.functional as liger  # noqa: E402

ROWS, WIDTH, CLASSES = (2, 7, 200), (200,), (12, 333)
# A fraction of the largest expected magnitude. Liger rounds to the input's type between some of its steps.
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2}


def labels(like):
    return torch.tensor([5, 0, -100, 332, 17, 17, 100, -100, 256, 1, 2, 3], device=like.device)


def distribution(like):
    return torch.arange(like.numel(), device=like.device).sin().view_as(like).mul(2).softmax(-1).to(like.dtype)


def angles(like):
    angle = torch.arange(5, device=like.device)[:, None] * 0.7 ** torch.arange(12, device=like.device).repeat(2)
    return [part[None].bfloat16().to(like.dtype) for part in (angle.cos(), angle.sin())]


def rotated(x):
    cos, sin = angles(x)
    return x * cos + torch.cat([-x[..., 12:], x[..., :12]], -1) * sin


def jensen_shannon(log_q):
    p, q = distribution(log_q), log_q.exp()
    mean = (p + q) / 2
    return (p * (p / mean).log() + q * (q / mean).log()).sum() / 2 / len(q)


# The shapes of the inputs, Liger's function of them, and PyTorch's.
CASES = {
    "rms_norm": (
        [ROWS, WIDTH],
        lambda x, w: liger.liger_rms_norm(x, w, 1e-6),
        lambda x, w: F.rms_norm(x, WIDTH, w, 1e-6),
    ),
    "fused_add_rms_norm": (
        [ROWS, ROWS, WIDTH],
        lambda x, r, w: liger.liger_fused_add_rms_norm(x, r, w, 1e-6, 1.0, "gemma", False),
        lambda x, r, w: (F.rms_norm(x + r, WIDTH, w + 1, 1e-6), x + r),
    ),
    "layer_norm": (
        [ROWS, WIDTH, WIDTH],
        lambda x, w, b: liger.liger_layer_norm(x, w, b, 1e-5),
        lambda x, w, b: F.layer_norm(x, WIDTH, w, b),
    ),
    "group_norm": (
        [(2, 6, 50), (6,), (6,)],
        lambda x, w, b: liger.liger_group_norm(x, w, b, 6, 2, 1e-5),
        lambda x, w, b: F.group_norm(x, 2, w, b),
    ),
    "swiglu": ([ROWS, ROWS], liger.liger_swiglu, lambda a, b: F.silu(a) * b),
    "geglu": ([ROWS, ROWS], liger.liger_geglu, lambda a, b: F.gelu(a, approximate="tanh") * b),
    "relu_squared": ([ROWS], liger.liger_relu_squared, lambda x: x.relu().square()),
    "softmax": ([ROWS], liger.liger_softmax, lambda x: x.softmax(-1)),
    "rope": (
        [(2, 3, 5, 24), (2, 2, 5, 24)],
        lambda q, k: liger.liger_rope(q, k, *angles(q)),
        lambda q, k: (rotated(q), rotated(k)),
    ),
    "cross_entropy": (
        [CLASSES],
        lambda x: liger.liger_cross_entropy(x, labels(x), label_smoothing=0.1, softcap=3.0),
        lambda x: F.cross_entropy(3 * (x / 3).tanh(), labels(x), label_smoothing=0.1),
    ),
    "fused_linear_cross_entropy": (
        [(12, 16), (333, 16)],
        lambda x, w: liger.liger_fused_linear_cross_entropy(x / 4, w, labels(x)),
        lambda x, w: F.cross_entropy(x / 4 @ w.T, labels(x)),
    ),
    "kl_div": (
        [CLASSES],
        lambda x: liger.liger_kl_div(x.log_softmax(-1), distribution(x), reduction="batchmean"),
        lambda x: F.kl_div(x.log_softmax(-1), distribution(x), reduction="batchmean"),
    ),
    "jsd": (
        [CLASSES],
        lambda x: liger.liger_jsd(x.log_softmax(-1), distribution(x).log()),
        lambda x: jensen_shannon(x.log_softmax(-1)),
    ),
    "tvd": (
        [CLASSES],
        lambda x: liger.liger_tvd(x, distribution(x), reduction="sum"),
        lambda x: (x - distribution(x)).abs().sum() / 2,
    ),
}


def values_and_gradients(function, shapes, dtype, device):
    """The random numbers are exact in every type, so both sides get the same ones."""
    generator = torch.Generator().manual_seed(0)

    def normal(shape):
        return torch.randn(shape, generator=generator).bfloat16().to(device, dtype)

    leaves = [normal(shape).requires_grad_() for shape in shapes]
    results = function(*(leaf.clone() for leaf in leaves))
    results = results if isinstance(results, tuple) else (results,)
    values = [result.detach().clone() for result in results]
    torch.autograd.backward(results, [normal(result.shape).to(result.dtype) for result in results])
    return [each.double().cpu() for each in (*values, *(leaf.grad for leaf in leaves))]


def check(name, dtype, device):
    shapes, theirs, reference = CASES[name]
    found = values_and_gradients(theirs, shapes, dtype, device)
    for each, wanted in zip(found, values_and_gradients(reference, shapes, torch.float64, "cpu"), strict=True):
        torch.testing.assert_close(each, wanted, rtol=0, atol=TOLERANCES[dtype] * wanted.abs().max().item())


def main(backend, *names):
    failed = []
    with nullcontext() if backend == "cuda" else host_arrays_on(device_named(backend)):
        for name in names or CASES:
            for dtype in TOLERANCES:
                try:
                    check(name, dtype, "cuda" if backend == "cuda" else "cpu")
                    print("agrees:", name, dtype)
                except Exception:
                    failed.append(f"{name} in {dtype}\n{traceback.format_exc(limit=-4)}")
    sys.exit("\n".join(failed) or 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
