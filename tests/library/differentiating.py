"""Compares an op and its gradients with a reference that PyTorch differentiates in float64."""

import torch

TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def normal(rng, shape, dtype, device="cpu"):
    """In one of the layouts that models have: plain, with two axes exchanged, or cut from a wider array."""
    values = torch.tensor(rng.standard_normal(shape), device=device).to(dtype)
    layout = rng.integers(4) if len(shape) > 1 else 0
    if layout == 1:
        axis = int(rng.integers(len(shape) - 1))
        return values.swapaxes(axis, axis + 1).contiguous().swapaxes(axis, axis + 1)
    if layout == 2:
        return torch.cat([values, values], -1)[..., shape[-1] :]
    return values


def assert_near(found, wanted, tolerance):
    """Within a fraction of the largest element, or of 1."""
    largest = max(wanted.abs().max().item(), 1) if wanted.numel() else 1
    torch.testing.assert_close(found.double(), wanted, rtol=0, atol=tolerance * largest)


def compare(rng, ours, reference, arrays, tolerance):
    leaves = [array.detach().requires_grad_() for array in arrays]
    wide = [array.detach().double().requires_grad_() for array in arrays]
    result = ours(*leaves)
    wanted = reference(*wide)
    assert_near(result.detach(), wanted.detach(), tolerance)
    gradient = normal(rng, result.shape, result.dtype, result.device)
    found = torch.autograd.grad(result, leaves, gradient)
    for each, exact in zip(found, torch.autograd.grad(wanted, wide, gradient.double()), strict=True):
        assert_near(each, exact, tolerance)
    return result
