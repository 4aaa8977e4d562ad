"""`ops.define`, and the text and shape inference through which every op reaches a framework."""

import json
import runpy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import tegula
import tegula.language as tl
from tegula import ops
from tegula.errors import FormatError, LaunchError, ShapeError, TegulaError
from tegula.frameworks.graphs import Call
from tegula.frameworks.serialization import decode, encode
from tegula.frameworks.torch import autograd
from tegula.ir.types import F16, F32
from tegula.library.matmul import MATMUL
from tegula.library.planning.operands import Result
from tegula.library.shape_inference import ArrayType
from tests.compat.processes import ROOT
from tests.frameworks.cases import CASES, power

X = np.arange(12, dtype=np.float32).reshape(3, 4)


@tegula.jit
def _ends(x, low, high, SIZE: tl.constexpr):
    row = tl.load(x + tl.program_id(0) * SIZE + tl.arange(0, SIZE))
    tl.store(low + tl.program_id(0), tl.min(row))
    tl.store(high + tl.program_id(0), tl.argmax(row, 0))


@ops.define("tests.ends", lambda x: [(x.shape[:1], x.dtype), (x.shape[:1], np.int32)])
def ends(x, low, high):
    _ends[(x.shape[0],)](x, low, high, x.shape[1])


def test_any_strides_and_several_results(backend):
    assert_array_equal(power(X.T[::-1], exponent=3), X.T[::-1] ** 3)
    low, high = ends(X)
    assert low.tolist() == [0, 4, 8] and high.tolist() == [3, 3, 3] and high.dtype == np.int32


def test_an_empty_result_launches_nothing():
    assert power(X[:0], exponent=-1).shape == (0, 4)


def test_pytorch_differentiates_it_twice():
    x = torch.tensor(X.T, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: power(x, exponent=3), [x])


def define(results, function=lambda x, y: None):
    return ops.define("tests.other", results)(function)


def differentiated(op):
    op(torch.ones(2, requires_grad=True)).sum().backward()


def with_two_gradients():
    (op := define(lambda x: x)).gradient(lambda x, y, dy: (dy, dy))
    return op


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.define("matmul", lambda x: x), "a prefix of your own"),
        (lambda: define(lambda x, y: x), "and then the results"),
        (lambda: define(lambda x: x.shape[:1])(X), r"must give \(shape, dtype\)"),
        (lambda: define(lambda x: ((-1,), x.dtype))(X), "the size -1"),
        (lambda: define(lambda x: ((1,), complex))(X), "no type of number"),
        (lambda: define(lambda x, *, n: x, lambda x, y, *, n: None)(X), "needs the option n"),
        (lambda: power(X, X), "takes x, not 2 arrays"),
        (lambda: power(None), "'x' is a NoneType"),
        (lambda: power(X, base=1), "has no option base"),
        (lambda: power(X, exponent=X), "an option cannot be a ndarray"),
        (lambda: differentiated(define(lambda x: x)), "tests.other has no gradient rule"),
        (lambda: differentiated(with_two_gradients()), "gave 2 values for 1 inputs"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(TegulaError, match=message):
        call()


def test_the_text_of_a_call_is_stable():
    config = tegula.Config({"BLOCK_M": 16}, num_warps=8, persistent=True)
    text = encode(Call.of(MATMUL, (X, X, None), (False, False, "relu", tl.float16, None, np.int64(2), config)))
    options = [False, False, "relu", "float16", None, 2, {"config": [[["BLOCK_M", 16]], 8, 3, 1, None, True]}]
    assert json.loads(text) == {"version": 1, "op": "matmul", "absent": [2], "options": options}
    assert decode(text).options[-1] == config
    assert decode(text).results([ArrayType((None, 4), F32), ArrayType((4, 5), F32)]) == [Result((None, 5), F16)]
    with pytest.raises(ShapeError, match="4 and 3, must match"):
        decode(text).results([ArrayType((None, 4), F32), ArrayType((3, 5), F32)])
    with pytest.raises(LaunchError, match="a is None"):
        decode(text.replace("[2]", "[0]")).results([ArrayType((4, 5), F32)] * 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("print(1)", "does not spell"),
        ("[" * 100_000, "does not spell"),
        ('{"version": 1, "op": "dot"}', "does not spell"),
        ('{"version": 2}', "has format 2, not 1"),
        ('{"version": 1, "op": "a.b", "absent": [], "options": []}', "Import the module that defines it"),
        ('{"version": 1, "op": "copy", "absent": [], "options": [1]}', "gives copy 1 options, which it does not take"),
    ],
    ids=range(6),
)
def test_other_text_is_refused(text, message):
    with pytest.raises(FormatError, match=message):
        decode(text)


@pytest.mark.parametrize("host_backend", ["interpreter"], indirect=True)
@pytest.mark.parametrize("name", CASES)
def test_every_call_runs_from_its_text_into_outputs_of_the_inferred_shapes(host_backend, name, monkeypatch):
    """The interpreter checks every access, where a framework's own memory would be overrun in silence."""

    def record(node, results, *inputs):
        _, op, options = node
        called = decode(encode(Call.of(op, inputs, options)))
        arrays = [x.detach().numpy() for x in inputs if x is not None]
        inferred = called.results([ArrayType(x.shape, F32) for x in arrays])
        found = called.run(arrays, [np.empty(each.shape, each.element.numpy) for each in inferred])
        for array, result in zip(found, results, strict=True):
            assert_allclose(array, result.detach(), rtol=1e-5, atol=1e-5)
        seen.append(op.name)
        return original(node, results, *inputs)

    case, seen, original = CASES[name], [], autograd.record
    monkeypatch.setattr(autograd, "record", record)
    tensors = [torch.tensor(array, requires_grad=True) for array in case.arrays()]
    torch.autograd.grad(case.function(*tensors).square().sum(), tensors, create_graph=True)
    assert len(seen) > 1


def test_the_spin_lock_kernel(backend):
    locked = runpy.run_path(str(ROOT / "examples" / "split_k.py"))["locked"]
    a, b = (np.random.default_rng(0).integers(-3, 4, (rows, 300)).astype(np.float16) for rows in (40, 20))
    c, locks = np.full((40, 20), np.nan, np.float32), np.zeros(4, np.int32)
    locked[2, 3](a, b, c, locks, 40, 20, 300, 32, 3)
    assert_array_equal(c, a.astype(float) @ b.T.astype(float))
    assert not locks.any()


def test_options_that_compare_equal_stay_apart():
    seen = []

    def results(x, *, option):
        return x.shape, x.dtype

    def launch(x, out, *, option):
        seen.append(repr(option))

    op = tegula.ops.define("tests.equal_options", results=results)(launch)
    for option in (options := [(1.0,), (True,), 0.0, -0.0]):
        op(np.zeros(1, np.float32), option=option)
    assert seen == list(map(repr, options))
