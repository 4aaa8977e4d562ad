"""The order and the scope of an atomic show in no result on one device, so these tests read the PTX."""

import re

import ml_dtypes
import numpy as np
import pytest

import tegula
import tegula.language as tl


@tegula.jit
def every_atomic(brains, halves, floats, integers, SEM: tl.constexpr, SCOPE: tl.constexpr):
    i = tl.arange(0, 32)
    tl.atomic_add(brains + i, 1.0, sem=SEM, scope=SCOPE)
    tl.atomic_add(halves + i, 1.0, sem=SEM, scope=SCOPE)
    tl.atomic_max(floats + i, tl.load(halves + i), sem=SEM, scope=SCOPE)
    tl.atomic_xchg(integers, 1, sem=SEM, scope=SCOPE)
    tl.atomic_cas(integers + 1, 0, 1, sem=SEM, scope=SCOPE)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize(
    ("sem", "scope"), [("acq_rel", "sys"), ("relaxed", "cta"), ("release", "gpu"), ("acquire", "sys")]
)
def test_every_atomic_has_the_order_and_scope_that_it_was_given(target, sem, scope):
    arrays = [np.zeros(32, dtype) for dtype in (ml_dtypes.bfloat16, np.float16, np.float32, np.int32)]
    ptx = every_atomic.for_target(target).compile(*arrays, sem, scope).asm["ptx"]
    found = re.findall(r"\b(?:atom|red)\.(\w+\.\w+)\.", ptx)
    assert len(found) >= 6
    assert set(found) == {f"{sem}.{scope}"}
