import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tegula
from tegula.frameworks.torch import convert
from tegula.runtime.devices import host_arrays_on, interpreter
from tegula.runtime.observers import recording

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def cnn():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 8, 3, stride=2), nn.Tanh(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(72, 16)), torch.randn(16, 3, 8, 8)


def transformer():
    block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, activation="gelu", batch_first=True)
    return nn.Sequential(nn.Embedding(20, 16), block, nn.Flatten(), nn.Linear(64, 16)), torch.randint(20, (16, 4))


def losses(model, x):
    optimizer, found = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for _ in range(20):
        loss = nn.functional.cross_entropy(model(x), torch.arange(16, device=x.device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    return found


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("make", [cnn, transformer])
def test_a_converted_model_follows_the_loss(make, device):
    torch.manual_seed(0)
    model, x = (each.to(device) for each in make())
    ours, theirs = losses(convert(copy.deepcopy(model)), x), losses(model, x)
    assert ours[-1] < ours[0] / 2
    assert_close(ours, theirs, rtol=0, atol=1e-4 if device == "cpu" else 2e-2)  # a GPU convolves in tf32


@pytest.mark.parametrize(
    ("make", "shape", "keywords"),
    [
        (lambda: nn.Linear(5, 3, bias=False), (5,), {}),
        (lambda: nn.Conv1d(4, 6, 4, padding="same", groups=2, padding_mode="circular"), (4, 7), {}),
        (lambda: nn.Conv3d(2, 3, (1, 2, 2), dilation=2), (1, 2, 2, 4, 4), {}),
        (lambda: nn.ConvTranspose1d(2, 3, 3, stride=2, output_padding=1), (2, 4), {}),
        (lambda: nn.ConvTranspose2d(2, 3, 3, stride=2, padding=1), (1, 2, 3, 3), {"output_size": (6, 5)}),
    ],
)
def test_a_layer_keeps_its_options(make, shape, keywords):
    layer, x = make().double(), torch.randn(shape, dtype=torch.float64)
    wanted = layer(x, **keywords)
    with host_arrays_on(interpreter(None)), recording() as record:
        assert_close(convert(layer)(x, **keywords), wanted)
    assert record.launches


def test_a_converted_model_compiles_whole():
    model, x = nn.Sequential(nn.ConvTranspose1d(2, 3, 2), nn.Conv1d(3, 2, 2), nn.Linear(4, 2)), torch.randn(2, 2, 4)
    wanted = model(x)
    with host_arrays_on(interpreter(None)), torch.no_grad():
        assert_close(torch.compile(convert(model), fullgraph=True, backend="aot_eager")(x), wanted)


LAYERS = [lambda: nn.Linear(4, 4), lambda: nn.Conv1d(4, 4, 1), lambda: nn.ConvTranspose1d(4, 4, 1)]


@pytest.mark.parametrize("make", LAYERS)
def test_a_layer_keeps_a_subclass_and_can_be_traced_symbolically(make):
    class Tagged(torch.Tensor):
        pass

    model, x = nn.Sequential(make()), torch.randn(4, 4)
    wanted = model(x)
    with host_arrays_on(interpreter(None)), recording() as record:
        assert_close(torch.fx.symbolic_trace(convert(model))(x), wanted)
        assert record.launches
        tagged = model(x.as_subclass(Tagged))
    assert type(tagged) is Tagged
    assert_close(tagged.as_subclass(torch.Tensor), wanted)


@pytest.mark.parametrize("make", LAYERS)
def test_a_frozen_layer_does_not_keep_its_input(make):
    layer, x = make().requires_grad_(False), torch.randn(3, 4, 4, requires_grad=True)
    wanted, saved = torch.autograd.grad(layer(x).sum(), x), []
    with host_arrays_on(interpreter(None)):
        with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.shape) or each, lambda each: each):
            result = convert(layer)(x)
        assert_close(torch.autograd.grad(result.sum(), x), wanted)
    assert layer.weight.shape in saved
    assert x.shape not in saved


def test_only_the_classes_change():
    class Own(nn.Linear):
        pass

    model = cnn()[0]
    parameters, state = list(model.parameters()), copy.deepcopy(model.state_dict())
    assert convert(convert(model)) is model
    assert all(after is before for after, before in zip(model.parameters(), parameters, strict=True))
    assert_close(pickle.loads(pickle.dumps(model)).state_dict(), state)
    assert isinstance(model[0], nn.Conv2d)
    assert type(model[0]) is not nn.Conv2d
    assert type(convert(Own(2, 2))) is Own
    with pytest.raises(tegula.DtypeError, match=r"convert takes a torch\.nn\.Module, not a OrderedDict"):
        convert(state)


def saved_weights(layer, x, uses):
    """The distinct copies of the weight that autograd keeps."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        for _ in range(uses):
            x = layer(x)
    return x, {each.data_ptr() for each in saved if each.numel() == layer.weight.numel()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("make", LAYERS)
def test_autocast_casts_a_weight_once_for_all_its_uses(make, device):
    torch.manual_seed(0)
    theirs, x = make().to(device), torch.randn(3, 4, 4, device=device, requires_grad=True)
    ours = convert(copy.deepcopy(theirs))
    for layer in ours, theirs:
        with torch.autocast(device, torch.bfloat16):
            result, copies = saved_weights(layer, x, uses=3)
        assert len(copies) == 1
        result.sum().backward()
    assert_close(ours.weight.grad, theirs.weight.grad, rtol=0.05, atol=0.1)


WEIGHTED = [
    lambda: nn.Linear(4, 5),
    lambda: nn.Conv1d(4, 6, 3, padding=1),
    lambda: nn.Conv1d(4, 4, 3, groups=4),
    lambda: nn.Conv1d(4, 6, 1, groups=2, bias=False),
    lambda: nn.ConvTranspose1d(4, 3, 2, stride=2),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("make", WEIGHTED)
def test_a_weights_gradient_under_autocast_is_never_rounded(make, device):
    torch.manual_seed(0)
    exact = make().double()
    ours = convert(copy.deepcopy(exact).float().to(device))
    x = torch.randint(100, 200, (9, 4, 4)).double()  # which bf16 holds, unlike their sums
    exact(x).sum().backward()
    with torch.autocast(device, torch.bfloat16):
        result = ours(x.float().to(device))
    assert result.grad_fn.next_functions[1][0].variable is ours.weight
    result.sum().backward()
    assert torch.equal(ours.weight.grad.cpu().double(), exact.weight.grad)


@pytest.mark.parametrize("make", WEIGHTED)
def test_second_derivatives_reach_a_weight_through_its_cast(make):
    torch.manual_seed(0)
    theirs, x = make(), torch.randn(3, 4, 4, requires_grad=True)
    ours = convert(copy.deepcopy(theirs))
    for layer in ours, theirs:
        with torch.autocast("cpu", torch.bfloat16, enabled=layer is ours):
            result = layer(x)
        slopes = torch.autograd.grad(result.float().square().sum(), (x, layer.weight), create_graph=True)
        sum(each.square().sum() for each in slopes).backward()
    assert (ours.weight.grad - theirs.weight.grad).norm() < 0.02 * theirs.weight.grad.norm()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_cast_weight_never_outlives_its_block_or_its_values(mode, without_collector):
    layer, x = convert(nn.Linear(4, 4, bias=False)), torch.ones(1, 4)
    kept = []  # graphs that hold the earlier casts
    with host_arrays_on(interpreter(None)):
        for value in 1, 2:
            layer.weight.data.fill_(value)  # which no version counts
            with mode(), torch.autocast("cpu"):
                kept.append(layer(x.clone().requires_grad_()))
                assert kept[-1].eq(4 * value).all()
        with torch.autocast("cpu"):
            with mode():
                layer(x)
            with torch.no_grad():
                layer.weight.fill_(3)
            assert layer(x).eq(12).all()
            assert layer(x).requires_grad


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast(reentrant):
    theirs, x = nn.Linear(4, 4), torch.ones(2, 4, requires_grad=True)
    ours = convert(copy.deepcopy(theirs))
    with host_arrays_on(interpreter(None)):
        for layer in ours, theirs:
            with torch.autocast("cpu"):
                result = checkpoint(layer, checkpoint(layer, x, use_reentrant=reentrant), use_reentrant=reentrant)
            result.sum().backward()
    assert_close(ours.weight.grad, theirs.weight.grad, rtol=0.02, atol=0.02)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_a_linear_layer_takes_nested_tensors(layout):
    def results_and_gradient():
        parts = layer(x).unbind()
        return parts, torch.autograd.grad(sum(part.square().sum() for part in parts), layer.weight)

    layer, x = nn.Linear(4, 5), torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)], layout=layout)
    wanted = results_and_gradient()
    convert(layer)
    with host_arrays_on(interpreter(None)):
        assert_close(results_and_gradient(), wanted)
        assert layout is torch.strided or layer(x).shape[1] == x.shape[1]  # so that the two can be added
