"""The check that runs after every pass does find the faults that it is there for."""

import pytest

from tegula.backends import cuda
from tests.backends.cuda.kernels import named, scheduled_product
from tests.backends.cuda.protocol import BrokenProtocol, verify_rings
from tests.backends.cuda.verifying import verifying


@pytest.mark.parametrize(
    ("target", "name", "which", "complaint"),
    [
        ("sm_90a", "release", 0, "waits for ever|never released"),
        ("sm_90a", "release", -1, "never released"),
        ("sm_90a", "acquire", 0, "no acquired stage"),
        ("sm_90a", "copy_block", 0, "waits for ever|lacks a tile"),
        ("sm_90a", "mma_wait", 0, "reads a stage that has been released"),
        ("sm_80", "commit", 0, "no such stage"),
        ("sm_80", "copy", -1, "lacks a tile"),
    ],
)
def test_a_ring_that_lacks_an_op_is_refused(target, name, which, complaint):
    kernel = scheduled_product(target)
    verify_rings(kernel)
    lost = named(kernel, name)[which]
    for region in kernel.body.regions():
        region.ops = [op for op in region.ops if op is not lost]
    with pytest.raises(BrokenProtocol, match=complaint):
        verify_rings(kernel)


def test_a_loop_may_not_refill_the_stage_that_it_reads():
    kernel = scheduled_product("sm_80", num_stages=3)
    named(kernel, "ring")[0].attributes["stages"] = 2
    with pytest.raises(BrokenProtocol, match="reads a stage that is refilled"):
        verify_rings(kernel)


def test_a_fault_is_laid_at_the_pass_that_made_it(monkeypatch):
    def lose_an_op(kernel):
        del kernel.body.ops[0]

    monkeypatch.setattr(cuda, "widen_sums", verifying(lose_an_op))
    with pytest.raises(AssertionError, match="after lose_an_op"):
        scheduled_product("sm_80")
