"""NumPy's types by name. Those of ml_dtypes are imported on first use, since that takes longer than a compile."""

from functools import cache

import numpy as np


@cache
def dtype_named(name: str) -> np.dtype:
    if not name.startswith(("bfloat", "float8_")):
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name, name))


@cache
def name_of(dtype: np.dtype) -> str:
    """The name for a type in this machine's byte order, and NumPy's code, such as ">f4", for one in the other."""
    return dtype.name if dtype.isnative else dtype.str
