"""An object that holds kernels can be copied and pickled, before and after they are launched."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import tegula
import tegula.language as tl
from tests.runtime.kernels import put_constant


@tegula.jit
def plain(out, VALUE: tl.constexpr = 7):
    tl.store(out, VALUE)


@tegula.heuristics({"VALUE": lambda named: 7})
@tegula.jit
def wrapped(out, VALUE: tl.constexpr = 7):
    tl.store(out, VALUE)


class Holder:
    @staticmethod
    @tegula.jit
    def member(out):
        tl.store(out, 7)


def seven(named):
    return 7


def result(kernel):
    kernel[(1,)](out := np.zeros(1, np.int32))
    return out[0]


KERNELS = {
    "decorated": lambda: plain,
    "with a lambda": lambda: wrapped,
    "inside a wrapper": lambda: wrapped.fn,
    "in a class": lambda: Holder.member,
    "without a name": lambda: tegula.heuristics({"VALUE": seven})(tegula.jit(put_constant)),
    "compiled": lambda: plain.compile(np.zeros(1, np.int32)),
}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
@pytest.mark.parametrize("name", KERNELS)
def test_a_copy_works(name, duplicate):
    layer = SimpleNamespace(kernel=KERNELS[name]())
    for _ in range(4):  # a cold kernel, and then each warm route
        assert result(duplicate(layer).kernel) == result(layer.kernel) == 7


def test_another_process_can_launch_a_pickle(run_script, tmp_path):
    kernels = [make() for make in KERNELS.values()]
    assert set(map(result, kernels)) == {7}
    (tmp_path / "kernels.pickle").write_bytes(pickle.dumps(kernels))
    printed = run_script("""
        import pickle
        from tests.runtime.test_pickling import result

        print(*map(result, pickle.load(open("kernels.pickle", "rb"))))
    """)
    assert printed.split() == ["7"] * len(KERNELS)


def test_a_shallow_copy_is_another_object():
    other = copy.copy(wrapped)
    other.values = {"VALUE": lambda named: 8}
    assert (result(wrapped), result(other), result(copy.copy(plain))) == (7, 8, 7)


def test_the_functions_and_types_of_the_language_can_be_pickled():
    values = [tl.exp, tl.sigmoid, tl.float16, tl.constexpr(3)]
    values += [getattr(tl.extra.libdevice, name) for name in tl.extra.libdevice.__all__]
    assert pickle.loads(pickle.dumps(values)) == values
