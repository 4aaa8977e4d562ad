"""The text that Inductor is given for a user's kernel."""

import pytest

import tegula
import tegula.language as tl
from tegula.compat.standalone import standalone_source

LIMITS = tl.constexpr((-float("inf"), 3))


def adder(amount):
    AMOUNT = tl.constexpr(amount)

    @tegula.jit
    def add(x):
        return tl.maximum(x + AMOUNT, LIMITS[0])

    return add


def test_closures_and_constants_are_copied():
    helper = adder(5)

    @tegula.jit
    def kernel(x):
        tl.store(x, helper(1))

    scope = {"triton": type("triton", (), {"jit": staticmethod(lambda function: function)})}
    exec(standalone_source(kernel), scope)
    assert scope["helper"] is scope["add"]
    assert (scope["AMOUNT"].value, scope["LIMITS"].value) == (5, LIMITS.value)


def test_a_name_with_two_meanings_is_refused():
    first, second = adder(1), adder(2)

    @tegula.jit
    def kernel(x):
        tl.store(x, first(1) + second(1))

    with pytest.raises(tegula.CompilationError, match="`add` means two things"):
        standalone_source(kernel)
