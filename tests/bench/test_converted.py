"""The models have their published sizes, and their contests check the loss."""

import pytest
import torch

from tegula.bench import models
from tegula.bench import race as racing
from tegula.bench.machine import BenchMachine
from tegula.bench.suites import converted
from tegula.driver import devices
from tegula.runtime.devices import host_arrays_on, interpreter


@pytest.mark.parametrize(
    ("depths", "is_bottleneck", "parameters"), [((2, 2, 2, 2), False, 11_689_512), ((3, 4, 6, 3), True, 25_557_032)]
)
def test_resnets_have_their_published_sizes(depths, is_bottleneck, parameters):
    with torch.device("meta"):
        model = models.resnet(depths, is_bottleneck, 1000)
    assert sum(each.numel() for each in model.parameters()) == parameters


def test_a_converted_llama_has_the_loss_of_float64(monkeypatch):
    machine = BenchMachine(devices()[-1])
    monkeypatch.setattr(converted, "_STEPS", 1)
    monkeypatch.setattr(converted, "_CLASSES", 16)
    monkeypatch.setattr(models, "llama", lambda layers, width, *sizes, llama=models.llama: llama(1, 64, *sizes))
    with host_arrays_on(interpreter(None)):
        standings = racing.race(machine, "row", converted.llama(1, 16, machine), 1).standings
    assert [each.state for each in standings.values()] == ["timed", "timed"]
    assert standings["Tegula"].error < 1e-5
