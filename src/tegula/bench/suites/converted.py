"""The forward and backward pass of a model after `convert`, beside the same model in eager PyTorch.

A step is timed by the wall clock until the device is idle, so the host's work counts wherever it is the limit.
"""

import copy
import functools
import time
from collections.abc import Iterator
from typing import Any

from tegula.bench.contest import Absent, Contest, Entrant, Row
from tegula.bench.machine import BenchMachine

_STEPS = 4  # of a turn
_CLASSES = 1000
_WITHOUT_PYTORCH = Contest(dict.fromkeys(["Tegula", "PyTorch"], Absent("it needs PyTorch")), clock="own")


def _contest(machine: BenchMachine, model: Any, inputs: Any, labels: Any, autocasts: bool) -> Contest:
    from tegula.frameworks.torch import convert

    torch = machine.torch

    def loss_of(model: Any, inputs: Any) -> Any:
        return torch.nn.functional.cross_entropy(model(inputs).flatten(0, -2), labels)

    with torch.no_grad():
        exact = loss_of(copy.deepcopy(model).double(), inputs.double() if inputs.is_floating_point() else inputs)
    output = machine.empty((1,), "float32")

    def train(model: Any) -> float:
        machine.device.synchronize(0)
        start = time.perf_counter()
        for _ in range(_STEPS):
            model.zero_grad()
            with torch.autocast(inputs.device.type, torch.bfloat16, enabled=autocasts):
                loss = loss_of(model, inputs)
            loss.backward()
        machine.write(output, loss.item())  # which waits for the device
        return (time.perf_counter() - start) / _STEPS

    models = {"Tegula": convert(copy.deepcopy(model)), "PyTorch": model}
    entrants: dict[str, Entrant] = {who: functools.partial(train, each) for who, each in models.items()}
    return Contest(entrants, [output], [machine.exact(exact)], 2e-2, clock="own")


def resnet(depths: tuple[int, ...], is_bottleneck: bool, batch: int, autocasts: bool, machine: BenchMachine) -> Contest:
    """With channels last under autocast, or else with PyTorch's defaults: channels first, and tf32 on a GPU."""
    if machine.torch is None:
        return _WITHOUT_PYTORCH
    from tegula.bench import models

    torch = machine.torch
    torch.manual_seed(machine.seed)
    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = True
    side = 224 if machine.gpu else 64
    layout = torch.channels_last if autocasts else torch.contiguous_format
    with torch.device(machine.place):
        model = models.resnet(depths, is_bottleneck, _CLASSES).to(memory_format=layout)
        images = torch.randn(batch, 3, side, side).contiguous(memory_format=layout)
        labels = torch.randint(_CLASSES, (batch,))
    return _contest(machine, model, images, labels, autocasts)


def llama(batch: int, length: int, machine: BenchMachine) -> Contest:
    if machine.torch is None:
        return _WITHOUT_PYTORCH
    from tegula.bench import models

    torch = machine.torch
    torch.manual_seed(machine.seed)
    layers, width, vocabulary = (4, 1024, 32000) if machine.gpu else (2, 256, _CLASSES)
    with torch.device(machine.place):
        model = models.llama(layers, width, length, vocabulary).to(torch.bfloat16 if machine.gpu else torch.float32)
        tokens = torch.randint(vocabulary, (batch, length + 1))
    return _contest(machine, model, tokens[:, :-1], tokens[:, 1:].flatten(), autocasts=False)


def rows(machine: BenchMachine) -> Iterator[Row]:
    batch = 64 if machine.gpu else 8
    for name, depths, is_bottleneck in ("ResNet-18", (2, 2, 2, 2), False), ("ResNet-50", (3, 4, 6, 3), True):
        build = functools.partial(resnet, depths, is_bottleneck, batch)
        if machine.gpu:
            yield Row(f"{name}, bf16 autocast, channels last", functools.partial(build, True))
        yield Row(f"{name}, float32, channels first", functools.partial(build, False))
    for sequences, length in (1, 128), (4, 2048 if machine.gpu else 256):
        build = functools.partial(llama, sequences, length)
        yield Row(f"Llama on {sequences * length} tokens", build, quick=sequences == 1)
