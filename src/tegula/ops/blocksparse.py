"""Products and the softmax of matrices that store only some of their square blocks."""

import numbers
from functools import partial
from typing import Any

from tegula.errors import OptionError
from tegula.frameworks.dispatch import call
from tegula.library.blocksparse import SPARSE_MATMUL, SPARSE_SOFTMAX
from tegula.library.blocksparse.products import SparseOptions
from tegula.library.blocksparse.softmaxes import SoftmaxOptions
from tegula.library.blocksparse.sparsity import sparsity_of, tables_of

__all__ = ["matmul", "softmax"]


class _BoundOp:
    """An op with its layout. Plans come and go, so it keeps the tables, which a graph capture could not upload."""

    def __init__(self, options: Any) -> None:
        self.options = options
        self._tables = tables_of(options.sparsity)


class _Matmul(_BoundOp):
    def __call__(self, a: Any, b: Any, *, config: Any = None) -> Any:
        return call(SPARSE_MATMUL, (a, b), self.options if config is None else self.options._replace(config=config))[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """As the call that made it, which names nothing that may move."""
        settings = self.options._asdict()
        sparsity = settings.pop("sparsity")
        return partial(matmul, **settings), (sparsity.present(), sparsity.block)


class _Softmax(_BoundOp):
    def __call__(self, a: Any, *, scale: float = 1.0, is_causal: bool = False, config: Any = None) -> Any:
        if type(scale) is not float and not isinstance(scale, numbers.Real):
            raise OptionError(f"{SPARSE_SOFTMAX.name}: scale must be a number, not a {type(scale).__name__}")
        config = self.options.config if config is None else config
        options = SoftmaxOptions(self.options.sparsity, float(scale), bool(is_causal), config)
        return call(SPARSE_SOFTMAX, (a,), options)[0]

    def __reduce__(self) -> tuple[Any, ...]:
        sparsity = self.options.sparsity
        return partial(softmax, config=self.options.config), (sparsity.present(), sparsity.block)


def matmul(
    layout: Any,
    block: int,
    mode: str,
    device: Any = None,
    trans_a: bool = False,
    trans_b: bool = False,
    trans_c: bool = False,
    *,
    precision: str | None = None,
    config: Any = None,
) -> _Matmul:
    """Returns `op(a, b)`, the product of a and b. Each of the three is transposed if its flag says so.

    The letters of `mode` say which of the result, a and b is sparse. `layout` is 0 or 1 for each block of that one as
    it is stored, and is shaped [heads, block rows, block columns]. Dense arrays are [batch, heads, rows, columns], and
    sparse ones [batch, blocks, block, block]. `device` is ignored, since the op runs wherever its operands are.
    """
    with SPARSE_MATMUL.naming_errors():
        if not (isinstance(mode, str) and mode in ("sdd", "dsd", "dds")):
            raise OptionError(f"mode must be 'sdd', 'dsd' or 'dds', not {mode!r}")
        sparsity = sparsity_of(layout, block)
    return _Matmul(SparseOptions(sparsity, mode, bool(trans_a), bool(trans_b), bool(trans_c), precision, config))


def softmax(layout: Any, block: int, device: Any = None, *, config: Any = None) -> _Softmax:
    """Returns `op(a, *, scale=1.0, is_causal=False)`, the softmax of `scale * a` along each row of a sparse array.

    Absent blocks count as minus infinity, and with `is_causal` so does all that is above the diagonal. A row with
    nothing else gives zeros. `device` is ignored, since the op runs wherever its operand is.
    """
    with SPARSE_SOFTMAX.naming_errors():
        return _Softmax(SoftmaxOptions(sparsity_of(layout, block), config=config))
