"""Operands whose products are exact, in every layout, and a stand-in for a GPU's plans."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np

from tegula.library import calls
from tegula.library.planning import plans
from tegula.runtime.devices import host_arrays_on, interpreter
from tegula.runtime.observers import recording

H100 = SimpleNamespace(name="H100", target="sm_90a", processors=132, shared_bytes=232448, needs_arrays=True)
LAYOUTS = ("plain", "by columns", "stepped", "reversed", "shifted", "padded")


def small_integers(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).integers(-2, 3, shape)).astype(dtype)


def laid_out(values, layout):
    """The same values with other strides, and 77 in every gap."""
    if layout == "plain" or not values.ndim:
        return values.copy()
    if layout == "by columns":
        return np.ascontiguousarray(values.T).T
    if layout == "reversed":
        return np.flip(np.flip(values).copy())
    *outer, side = values.shape
    whole = np.full((*outer, 2 * side + 3), 77, np.float32).astype(values.dtype)
    view = whole[..., {"stepped": slice(0, 2 * side, 2), "shifted": slice(1, side + 1), "padded": slice(side)}[layout]]
    view[...] = values
    return view


def exact(a, b):
    return np.matmul(a.astype(np.float64), b.astype(np.float64))


@contextmanager
def planned_for(device):
    """Ops plan as they would for the device, and the interpreter runs their kernels. Gives a record of the launches."""
    with (
        mock.patch.object(plans, "device_of", lambda views: device),
        mock.patch.object(calls, "_plans", {}),
        host_arrays_on(interpreter(None)),
        recording() as record,
    ):
        yield record


def kernel_names(record):
    return [launch.compiled.name for launch in record.launches]
