"""Types that stand for arrays where a kernel is only compiled, as in `kernel.warmup(torch.float32, grid=(1,))`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tegula import language
from tegula.driver.dlpack import row_major_strides
from tegula.errors import DtypeError, lacking
from tegula.ir.types import Scalar
from tegula.runtime.arguments import is_dtype
from tegula.runtime.arrays import BY_NUMPY_NAME, Adapter, ArrayView, adapter_for, view_of
from tegula.runtime.devices import active_gpu


@lacking("ptr_range")
@dataclass
class MockTensor:
    """An aligned array of this type, with no memory."""

    dtype: Any
    shape: Sequence[int] = (1,)

    @staticmethod
    def wrap_dtype(arg: Any) -> Any:
        return MockTensor(arg) if is_dtype(type(arg)) else arg

    def stride(self) -> tuple[int, ...]:
        return row_major_strides(tuple(self.shape))

    def data_ptr(self) -> int:
        return 0


def element_for(dtype: Any) -> Scalar:
    """The element type that a type of the language, of NumPy or of PyTorch names."""
    is_ours = isinstance(dtype, language.dtype)
    name = getattr(dtype.element, "numpy", "") if is_ours else str(dtype).removeprefix("torch.")
    if name not in BY_NUMPY_NAME:
        raise DtypeError(f"kernels have no type for {dtype} elements")
    return BY_NUMPY_NAME[name]


def stands_in(value: Any) -> bool:
    return isinstance(value, MockTensor) or is_dtype(type(value))


def view_for(stand_in: Any, others: Sequence[Any]) -> ArrayView:
    """An empty array beside the real ones among the other arguments, or else on the current device."""
    real = (view_of(each, "an argument") for each in others if not stands_in(each) and adapter_for(type(each)))
    device = first.device if (first := next(real, None)) else active_gpu()
    element = element_for(MockTensor.wrap_dtype(stand_in).dtype)
    return ArrayView(0, element, (0,), (1,), device, True, None, Adapter())
