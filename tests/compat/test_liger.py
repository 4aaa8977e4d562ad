"""Liger Kernel, unmodified, gives PyTorch's values and gradients."""

from importlib.util import find_spec

import pytest

from tests.compat.processes import python


@pytest.mark.skipif(not find_spec("liger_kernel"), reason="needs liger-kernel")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_norms_activations_rope_and_losses(device):
    assert python("-m", "tests.compat.liger_cases", device).count("agrees:") == 28
