import itertools

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import tegula
import tegula.language as tl
from tegula import ops
from tegula.driver import Buffer
from tegula.driver.cpu.device import cpu_device
from tegula.ops import blocksparse
from tegula.runtime.devices import host_arrays_on, interpreter
from tegula.runtime.observers import recording
from tests.capturing import capturing

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.(script|trace):DeprecationWarning")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LAYOUT = np.array([[[1, 0], [1, 1]]])
SAMPLED, SOFTMAX = blocksparse.matmul(LAYOUT, 16, "sdd"), blocksparse.softmax(LAYOUT, 16)


@pytest.fixture(autouse=True)
def interpreted():
    torch.manual_seed(0)
    torch.compiler.reset()
    with host_arrays_on(interpreter(None)):
        yield


@tegula.jit
def scale_kernel(x, y, n, factor):
    at = tl.arange(0, 64)
    tl.store(y + at, tl.load(x + at, at < n) * factor, at < n)


@ops.define("torch_tests.scale", lambda x, *, factor: (x.shape, x.dtype))
def scale(x, y, *, factor):
    scale_kernel[(1,)](x, y, x.shape[0], factor)


scale.gradient(lambda x, y, dy, factor: scale(dy, factor=factor))


def leaves(*shapes, dtype=torch.float64, device="cpu"):
    return [torch.randint(-2, 3, shape, device=device).to(dtype).requires_grad_() for shape in shapes]


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def assert_same(ours, theirs, inputs):
    assert_close(ours, theirs)
    assert_close(*(torch.autograd.grad(each.square().sum(), inputs) for each in (ours, theirs)))


def channels_last(x, w, bias):
    return ops.conv(x.permute(0, 3, 1, 2), w, bias, 2, 1)


CASES = {
    "matmul": (lambda a, b, bias: ops.matmul(a, b, bias=bias, activation="relu"), [(2, 3, 5), (5, 7), (7,)]),
    "dot": (lambda a, b: ops.dot(a, b, True, config=tegula.Config({"BLOCK_K": 16})), [(5, 3), (5, 7)]),
    "conv": (channels_last, [(2, 6, 6, 3), (5, 3, 3, 3), (5,)]),
    "sparse": (lambda a, b: SOFTMAX(SAMPLED(a, b), scale=0.5), [(1, 1, 32, 4), (1, 1, 4, 32)]),
    "defined": (lambda x: scale(x, factor=3), [(9,)]),
}


@pytest.mark.parametrize("name", CASES)
def test_an_op_compiles_whole(name):
    function, shapes = CASES[name]
    inputs = leaves(*shapes)
    assert_same(compiled(function)(*inputs), function(*inputs), inputs)


@pytest.mark.parametrize("name", CASES)
def test_opcheck(name):
    class Calls(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments, keywords=None):
            calls.extend([arguments] * (operator is torch.ops.tegula.call.default))
            return operator(*arguments, **keywords or {})

    (function, shapes), calls = CASES[name], []
    with Calls():
        function(*leaves(*shapes))
    arrays, *rest = calls[-1]
    outcomes = torch.library.opcheck(torch.ops.tegula.call, ([x.detach().requires_grad_() for x in arrays], *rest))
    assert set(outcomes.values()) == {"SUCCESS"}


def test_out_in_a_graph():
    def into(a, b, out):
        ops.matmul(a, b, out=out[:, 1:])
        return out + 1

    a, b, out = torch.ones(3, 5), torch.ones(5, 2), torch.zeros(3, 3, dtype=torch.float64)
    assert compiled(into)(a, b, out).tolist() == [[1, 6, 6]] * 3
    assert out.tolist() == [[0, 5, 5]] * 3
    [node] = make_fx(into)(a, b, out).graph.find_nodes(op="call_function", target=torch.ops.tegula.call_out.default)
    torch.library.opcheck(torch.ops.tegula.call_out, ([a, b], [out[:, 1:]], node.args[2], []))


def test_a_grid_of_tiles_compiles_whole():
    a = [leaves(*((m, k) for k in (4, 1, 2, 6))) for m in (3, 5)]
    b = [leaves(*((k, n) for n in (2, 3, 4, 5, 6))) for k in (4, 1, 2, 6)]

    def joined(tiles):
        return torch.cat([torch.cat(row, 1) for row in tiles])

    tiles = [tile for row in (*a, *b) for tile in row]
    assert_same(joined(compiled(ops.tiled_matmul)(a, b)), joined(a) @ joined(b), tiles)


def test_one_graph_serves_every_batch():
    def network(conv, matmul, x):
        return matmul(conv(x, w, bias), b)

    w, bias, b = weights = leaves((4, 3, 2), (4,), (5, 2))
    ours = compiled(lambda x: network(ops.conv, ops.matmul, x))
    for batch in 7, 8:
        [x] = leaves((batch, 3, 6))
        torch._dynamo.mark_dynamic(x, 0)  # fixing the size is now an error
        assert_same(ours(x), network(functional.conv1d, torch.matmul, x), [x, *weights])


def test_a_float_option_may_change_between_calls():
    [x], softmax = leaves((1, 3, 16, 16)), compiled(SOFTMAX)
    for factor in 0.5, 2.0:
        assert_close(softmax(x, scale=factor), SOFTMAX(x, scale=factor))


def test_an_exported_program_has_second_derivatives():
    class Product(torch.nn.Module):
        def forward(self, a, b):
            return ops.matmul(a, b)

    def penalty(product):
        return torch.autograd.grad(product(a, b).square().sum(), a, create_graph=True)[0]

    a, b = leaves((3, 5), (5, 7))
    assert_same(penalty(torch.export.export(Product(), (a, b)).module()), penalty(torch.matmul), (a, b))


def layer(x, w):
    return ops.matmul(x, w, activation="gelu")


class Layer(torch.nn.Module):
    def forward(self, x, w):
        return layer(x, w)


def counted(x, w):
    with FlopCounterMode(display=False):
        return layer(x, w)


ROUTES = {
    "eager": lambda *examples: Layer(),
    "exported": lambda *examples: torch.export.export(Layer(), examples).module(),
    "traced": lambda *examples: torch.jit.trace(Layer(), examples),
    "make_fx": lambda *examples: make_fx(Layer())(*examples),
    "dispatch mode": lambda *examples: counted,
}


def with_dual_tensors(function, x, w):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x + 1), w)).tangent


def batched_gradients(function, x, w):
    x = x.clone().requires_grad_()
    result = function(x, w)
    return torch.autograd.grad(result, x, torch.stack([result, result + 1]), is_grads_batched=True)


def with_autocast(function, x, w):
    with torch.autocast(x.device.type, torch.bfloat16):
        return function(x.float(), w.float())


TRANSFORMS = {
    "jvp": lambda function, x, w: torch.func.jvp(function, (x, w), (x + 1, w - 1)),
    "dual tensors": with_dual_tensors,
    "grad": lambda function, x, w: torch.func.grad(lambda x: function(x, w).sum())(x),
    "vmap": lambda function, x, w: torch.vmap(function, (0, None))(torch.stack([x, -x]), w),
    "functionalize": lambda function, x, w: torch.func.functionalize(function)(x, w),
    "batched gradients": batched_gradients,
    "autocast": with_autocast,
}


def assert_transforms_alike(transform, function, x, w):
    assert_close(transform(function, x, w), transform(lambda x, w: functional.gelu(x @ w), x, w))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("route", ROUTES)
def test_every_transform_by_every_route(route, device):
    x, w = (each.detach() for each in leaves((3, 5), (5, 7), device=device))
    function = ROUTES[route](x, w)
    for transform in TRANSFORMS.values():
        assert_transforms_alike(transform, function, x, w)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("name", ["jvp", "dual tensors", "grad", "vmap"])
def test_a_transform_compiles_whole(name, backend):
    x, w = (each.detach() for each in leaves((3, 5), (5, 7)))
    found = torch.compile(TRANSFORMS[name], fullgraph=True, backend=backend)(layer, x, w)
    assert_close(found, TRANSFORMS[name](lambda x, w: functional.gelu(x @ w), x, w))


def test_a_call_as_graphs_of_version_1_hold_it():
    text = '{"version": 1, "op": "dot", "absent": [2], "options": [false, true, null, null, null, null, null]}'
    a = torch.ones(3, 5)
    result, tangent = torch.func.jvp(lambda a: torch.ops.tegula.call([a, a], text, [])[0], (a,), (a,))
    assert result.eq(5).all() and tangent.eq(10).all()


def test_out_in_a_graph_refuses_derivatives():
    a, out = torch.ones(3, 3), torch.zeros(3, 3)
    graph = make_fx(lambda a, out: ops.matmul(a, a, out=out))(a, out)
    for transform in with_dual_tensors, TRANSFORMS["grad"], batched_gradients:
        with pytest.raises(tegula.LaunchError, match="cannot pass through `out`"):
            transform(graph, a, out)


def test_a_pullback_works_after_its_transform_has_ended():
    a, b = torch.ones(3, 5), torch.ones(5, 7)
    result, pull_back = torch.func.vjp(lambda a, b: ops.tiled_matmul([[a]], [[b]])[0][0], a, b)
    with torch.no_grad():
        assert_close(pull_back(result), (35 * a, 15 * b))


def test_every_write_to_out_counts_in_its_version():
    a = torch.ones(8, 8)
    out = torch.empty(8, 8)
    buffer = Buffer.from_numpy(np.zeros((8, 8), np.float32), cpu_device())
    with host_arrays_on(None):  # the interpreter repeats no launch
        for count in range(1, 4):
            ops.matmul(a, a, out=out)
            assert (a._version, out._version) == (0, count)
            assert (ops.matmul(a, a, out=buffer).numpy() == 8).all()


def test_a_tracer_sees_a_call_that_already_has_a_plan():
    a = torch.ones(2, 2)
    ops.matmul(a, a)
    assert make_fx(lambda a: ops.matmul(a, a))(a)(3 * a).eq(18).all()


def test_meta_tensors_give_shapes_and_the_ops_own_errors():
    a, b = torch.empty(4, 3, 5, device="meta"), torch.empty(5, 7, device="meta")
    result = ops.matmul(a, b, out_dtype=torch.float16)
    assert (result.shape, result.dtype, result.is_meta) == ((4, 3, 7), torch.float16, True)
    with pytest.raises(tegula.ShapeError, match="The inner sizes, 5 and 7, must match"):
        ops.matmul(a, b.T)
    with pytest.raises(tegula.LaunchError, match="b is on cpu, not meta"):
        ops.matmul(a, torch.empty(5, 7))


def test_vmap_gives_gradients_for_each_sample():
    def per_sample(matmul):
        return torch.vmap(torch.func.grad(lambda w, x: matmul(x, w).square().sum()), (None, 1))(w, x)

    x, w = leaves((3, 2, 5), (5, 7))
    assert_close(per_sample(ops.matmul), per_sample(torch.matmul))


@pytest.mark.parametrize("shapes", [[(3, 5), (5, 7), (7,)], [(5,), (2, 5, 7), ()], [(2, 3, 5), (5,), (3,)]])
def test_vmap_of_a_product_is_one_launch(shapes):
    for axes in list(itertools.product([0, None], repeat=3))[:-1]:
        arrays = leaves(*(shape if axis is None else (4, *shape) for shape, axis in zip(shapes, axes, strict=True)))
        with recording() as record:
            found = torch.vmap(lambda a, b, bias: ops.matmul(a, b, bias=bias), axes)(*arrays)
        assert len(record.launches) == 1
        assert_same(found, torch.vmap(lambda a, b, bias: a @ b + bias, axes)(*arrays), arrays)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("wrapped", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_autocast(device, wrapped):
    def network(conv, matmul):
        with torch.autocast(device, torch.bfloat16):
            return matmul(conv(x, w), b)

    x, w, b = inputs = leaves((2, 3, 4), (2, 3, 2), (3, 2), dtype=torch.float32, device=device)
    with torch.no_grad():
        ops.conv(x, w)  # leaves a plan that must not serve under autocast
        assert wrapped(network)(ops.conv, ops.matmul).dtype == torch.bfloat16
    results = wrapped(network)(ops.conv, ops.matmul), network(functional.conv1d, torch.matmul)
    assert_close(*results)
    ours, theirs = (torch.autograd.grad(each.square().sum(), inputs) for each in results)
    if wrapped is not compiled:  # PyTorch rounds the weights' gradients, and an eager op does not
        ours = ours[0], *(each.bfloat16().float() for each in ours[1:])
    assert_close(ours, theirs)


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="this PyTorch always converts gradients")
@pytest.mark.parametrize("options", [{}, {"scale_a": 2.0}])
def test_a_weight_that_takes_any_gradient_still_gets_float32_under_autocast(options):
    weight = torch.ones(4, 4, requires_grad=True)
    weight.grad_dtype = None
    with torch.autocast("cpu", torch.bfloat16):
        result = ops.matmul(torch.ones(3, 4), weight, **options)
    result.sum().backward()
    assert_close(weight.grad, torch.full((4, 4), 3 * options.get("scale_a", 1.0)))


def test_deterministic_mode_fills_what_an_op_leaves_unwritten():
    idle = ops.define("tests.idle", results=lambda x: (x.shape, x.dtype))(lambda x, out: None)
    idle(torch.ones(64))  # its plan serves in either mode
    torch.use_deterministic_algorithms(True)
    try:
        assert idle(torch.ones(64)).isnan().all()
    finally:
        torch.use_deterministic_algorithms(False)


def test_autocast_leaves_float64_and_users_ops_and_gradient_rules_alone():
    [wide], [x] = leaves((3, 3)), leaves((3,), dtype=torch.float32)
    loss = ops.matmul(x, torch.full((3,), 1.001))
    with torch.autocast("cpu"):
        assert ops.matmul(wide, wide).dtype == torch.float64
        assert scale(x, factor=2).dtype == torch.float32
        loss.backward()
    assert x.grad.eq(1.001).all()


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [False, True])
def test_a_training_step_replays_in_a_cuda_graph(warm):
    def step(conv, matmul, x, w, b):
        result = matmul(conv(x, w).flatten(1), b)
        return result.detach(), *torch.autograd.grad(result.sum(), (x, w, b))

    inputs = leaves((4 + warm, 8, 6, 6), (8, 8, 3, 3), (128, 16), dtype=torch.float32, device="cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(*((ops.conv, ops.matmul) if warm else (functional.conv2d, torch.matmul)), *inputs)
    with capturing(graph, stream=stream):
        captured = step(ops.conv, ops.matmul, *inputs)
    inputs[0].detach().neg_()
    graph.replay()
    wanted = step(functional.conv2d, torch.matmul, *(each.cpu().double() for each in inputs))
    assert_close([each.cpu().double() for each in captured], wanted)  # small integers are exact in tf32


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_tracing_an_op_gives_no_warning():
    a = torch.ones(4, 4)
    assert (torch.jit.trace(lambda a, b: ops.matmul(a, b), (a, a))(a * 2, a) == 8).all()
