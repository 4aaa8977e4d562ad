import pytest
import torch


@pytest.fixture(autouse=True)
def pytorchs_precisions():
    """A contest sets them for the whole process."""
    products, convolutions = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    yield
    torch.set_float32_matmul_precision(products)
    torch.backends.cudnn.allow_tf32 = convolutions
