import collections
import enum
import types

import tegula.language as tl
from tegula.runtime.compile.descriptions import describe_constant


def test_classes_are_described_by_their_contents_so_that_saved_kernels_take_them():
    def classes(number, field):
        return enum.Enum("Mode", {"FAST": number}), collections.namedtuple("Pair", [field, "second"])

    first, again, other = (list(map(describe_constant, classes(*each))) for each in [(1, "a"), (1, "a"), (2, "b")])
    assert first == again
    assert not set(first) & set(other)


def test_unlike_constants_have_unlike_descriptions():
    endless = []
    endless.append(endless)
    values = [1, "1", (1,), [1], {1: 1}, {1}, 10**5000, tl.int32, tl.pointer_type(tl.int32), tl.exp, tl.exp2, tl.sum]
    values += [min, max, int, object(), object(), lambda: 1, lambda: 2, types.SimpleNamespace(a=1), endless]
    descriptions = [describe_constant(value) for value in values]
    assert len(set(descriptions)) == len(values)
    assert descriptions == [describe_constant(value) for value in values]
