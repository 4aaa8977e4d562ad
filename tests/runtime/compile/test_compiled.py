"""Compiled kernels: launched directly, made from IR text, saved and loaded."""

import dataclasses
import hashlib
import json
import random
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tegula
import tegula.language as tl
from tegula import cache
from tegula.backends import cpu
from tegula.backends.artifact import Guard
from tegula.driver.cpu.device import CpuDevice
from tegula.ir import recipes
from tegula.runtime.compile import loading
from tests.runtime.kernels import add, put, store_then_load

SAMPLE = Path(__file__).with_name("samples") / "version1.kernel"
ONES = np.ones(32, np.float32)


def test_constexprs_may_be_given_or_left_out(backend):
    @tegula.jit
    def fill(out, BLOCK: tl.constexpr, value, TYPE: tl.constexpr):
        tl.store(out + tl.arange(0, BLOCK), value.to(TYPE))

    compiled = fill.compile(np.zeros(4), 4, 2.5, tl.int32)
    for arguments, keywords in [
        ((4, 3.5, tl.int32), {}),
        ((3.5,), {}),
        ((3.5,), {"BLOCK": 4}),
        ((), {"value": 3.5}),
    ] * 3:
        compiled[lambda meta: (meta["BLOCK"] // 4,)](out := np.zeros(4), *arguments, **keywords)
        assert_array_equal(out, 3)


def test_constexprs_before_a_keyword_keep_their_places():
    @tegula.jit
    def fill(out, BLOCK: tl.constexpr, value):
        tl.store(out + tl.arange(0, BLOCK), value)

    fill.compile(np.zeros(4), 4, 2.5)[(1,)](out := np.zeros(4), 4, value=3.5)
    assert_array_equal(out, 3.5)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((ONES.astype(np.float64), ONES, 16), {}, r"'y'.*compiled as \*f32, and is now \*f64"),
        ((ONES[1:], ONES, 16), {}, "'y'.*aligned to 16 bytes"),
        ((None, ONES, 16), {}, "'y'.*compiled as a run-time value"),
        ((ONES, ONES, 15), {}, "'n'.*multiples of 16, and is now 15"),
        ((ONES, ONES, 16.0), {}, "'n'.*i32 cannot hold"),
        ((ONES, ONES, 2**32), {}, "'n'.*i32 cannot hold"),
        ((ONES, ONES, 16, 32), {}, "'BLOCK'.*compiled as 16, and is now 32"),
        ((ONES, ONES), {}, "missing its argument 'n'"),
        ((ONES, ONES, 16), {"num_warps": 8}, "compiled with num_warps=4, not 8"),
    ],
)
def test_what_it_was_not_compiled_for_is_refused_cold_and_warm(arguments, keywords, message):
    compiled = tegula.jit(add).compile(ONES, ONES, ONES.copy(), 16)
    for _ in range(3):
        with pytest.raises(tegula.LaunchError, match=message):
            compiled[(1,)](ONES, *arguments, **keywords)
        compiled[(1,)](ONES, ONES, ONES.copy(), 32)


def test_a_value_of_one_and_narrow_offsets_are_promises_too():
    compiled = tegula.jit(put).compile(np.zeros(16, np.int8), 1)
    with pytest.raises(tegula.LaunchError, match="compiled for the value 1, and is now 2"):
        compiled[(1,)](np.zeros(16, np.int8), 2)
    with pytest.raises(tegula.LaunchError, match="wide_offsets=True"):
        compiled[(1,)](np.zeros(2**31, np.int8), 1)


def test_every_stage_of_the_code_is_there():
    compiled = tegula.jit(add).compile(ONES, ONES, ONES.copy(), 16)
    assert sorted(compiled.asm) == ["asm", "ir", "llvm"]
    assert all("add" in text for text in compiled.asm.values())
    assert "kernels.py:9" in compiled.explain()


def test_edited_ir_compiles(backend):
    text = tegula.jit(add).compile(ONES, ONES, ONES.copy(), 16, num_warps=2).asm["ir"]
    (line,) = (line for line in text.split("\n") if "= add" in line and "f32" in line and "*" not in line)
    compiled = tegula.compile(text.replace(line, line.replace("add", "sub")), target=backend.target)
    compiled[(2,)](5 * ONES, ONES, out := np.zeros(32, np.float32), n=32)
    assert_array_equal(out, 4)
    assert compiled.metadata.num_warps == 2
    with pytest.raises(tegula.LaunchError, match="'x' and 'out' overlap"):
        compiled[(2,)](out, ONES, out, 32)


def test_promises_added_to_ir_are_checked_on_every_launch():
    text = tegula.jit(put).compile(np.zeros(1), 3).asm["ir"].replace("%value : i32", "%value : i32 {divisor=3}")
    compiled = tegula.compile(text)
    for _ in range(3):
        compiled[(1,)](np.zeros(1), 9)
    with pytest.raises(tegula.LaunchError, match="multiples of 3"):
        compiled[(1,)](np.zeros(1), 10)


def test_bad_ir_and_targets_are_refused():
    text = tegula.jit(put).compile(np.zeros(1), 3).asm["ir"]
    for arguments, message in [
        ((text.replace("store", "hoard"),), r"IR line \d+.*hoard"),
        ((text.replace("tegula 1", "tegula 2"),), "version"),
        ((text, "gpu"), "'gpu' is not a target"),
        ((put,), "takes IR as text"),
    ]:
        with pytest.raises(tegula.TegulaError, match=message):
            tegula.compile(*arguments)


@pytest.fixture
def guarded(monkeypatch, empty_cache):
    """Gives CPU code the guard that its last argument is below 100, and lists whether each launch was general."""
    lower, load, launched = cpu.lower, CpuDevice.load, []

    def lower_with_guard(kernel, target):
        guard = Guard(("lt", ("argument", len(kernel.parameters) - 1), 100), "it is small")
        return dataclasses.replace(lower(kernel, target), guards=() if kernel.options.general else (guard,))

    def load_with_guard(device, artifact):
        def launch(x, y, z, stream, *numbers, inner=load(device, artifact)):  # noqa: B008
            if not all(recipes.evaluate(guard.condition, numbers, (x, y, z)) for guard in artifact.guards):
                return False
            launched.append(not artifact.guards)
            return inner(x, y, z, stream, *numbers)

        return launch

    monkeypatch.setattr(cpu, "lower", lower_with_guard)
    monkeypatch.setattr(CpuDevice, "load", load_with_guard)
    monkeypatch.setattr(loading, "_loaded", {})
    return launched


def test_a_failed_guard_selects_the_general_variant(guarded):
    kernel, out = tegula.jit(put), np.zeros(1)
    for value in 201, 3, 3, 203, 5:
        kernel[(1,)](out, value)
        assert out[0] == value
    assert guarded == [True, False, False, True, False]


def test_a_saved_kernel_carries_its_general_variant(guarded, tmp_path, work):
    tegula.jit(put).compile(np.zeros(1), 3).save(tmp_path / "put")
    cache.clear()
    work.clear()
    for value in 3, 201:
        tegula.load(tmp_path / "put")[(1,)](out := np.zeros(1), value)
        assert out[0] == value
    assert (guarded, work) == ([False, True], [])


@pytest.mark.usefixtures("empty_cache")
def test_a_loaded_kernel_compiles_nothing_even_for_overlaps(backend, tmp_path, work):
    first, second, seen = np.zeros((3, 4), np.int32)
    tegula.jit(store_then_load).compile(first, second, seen).save(tmp_path / "kernel")
    cache.clear()
    work.clear()
    loaded = tegula.load(tmp_path / "kernel")
    for arrays, expected in ((first, second), 0), ((second, second), 1):
        loaded[(1,)](*arrays, seen)
        assert seen[0] == expected
    assert work == []


def test_code_for_another_processor_is_refused(tmp_path):
    foreign = "cpu:avx2" if "neon" in cpu.host_identity() else "cpu:neon"
    tegula.jit(put).for_target(foreign).compile(np.zeros(1), 3).save(tmp_path / "put")
    with pytest.raises(tegula.DeviceError, match=f"compiled for {foreign}"):
        tegula.load(tmp_path / "put")[(1,)](np.zeros(1), 3)


def test_a_file_of_format_version_1_loads(monkeypatch):
    loaded = tegula.load(SAMPLE)
    assert (loaded.name, loaded.target, loaded.artifact.code[:4]) == ("put", "cpu:avx2", b"\x7fELF")
    if "neon" in cpu.host_identity():
        monkeypatch.setenv("TEGULA_INTERPRET", "1")
    loaded[(1,)](out := np.zeros(1, np.int32), 7)
    assert out[0] == 7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "not written by Tegula"),
        (lambda data: b"\x80\x04cos\nsystem\n", "not written by Tegula"),
        (lambda data: data[:-10], "damaged or incomplete"),
        (lambda data: data.replace(b"kernel 1", b"kernel 2", 1), "format version 2, and this release reads version 1"),
        (lambda data: data.replace(b"kernel 1", b"tuning 1", 1), "tuning data"),
    ],
)
def test_a_bad_file_says_what_is_wrong(tmp_path, change, message):
    (tmp_path / "bad").write_bytes(change(SAMPLE.read_bytes()))
    with pytest.raises(tegula.FormatError, match=message):
        tegula.load(tmp_path / "bad")


def test_paths_that_cannot_be_used_are_named(tmp_path):
    with pytest.raises(tegula.FormatError, match=r"cannot read .*absent"):
        tegula.load(tmp_path / "absent")
    with pytest.raises(tegula.TegulaError, match=r"cannot write .*absent"):
        tegula.load(SAMPLE).save(tmp_path / "absent" / "put")


def test_any_changed_byte_is_noticed(tmp_path):
    data, chooser = SAMPLE.read_bytes(), random.Random(0)
    for place in [*range(100), *chooser.sample(range(len(data)), 200)]:
        (tmp_path / "bad").write_bytes(
            data[:place] + bytes([data[place] ^ chooser.randint(1, 255)]) + data[place + 1 :]
        )
        with pytest.raises(tegula.FormatError):
            tegula.load(tmp_path / "bad")


def places_in(value):
    for key in value.keys() if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


def test_nonsense_under_a_valid_checksum_gives_only_our_errors(tmp_path, monkeypatch):
    monkeypatch.setenv("TEGULA_INTERPRET", "1")  # the machine code itself is trusted, so it is not run here
    head, _, text, rest = SAMPLE.read_bytes().split(b"\n", 3)
    nonsense = [None, -1, 0, 2**70, 1.5, True, "", "*", "import os", [], [[]], ["add", 1], [{}], {}, {"bytes": [9, 1]}]
    chooser, outcomes = random.Random(0), set()
    for _ in range(800):
        owner, key = chooser.choice(list(places_in(record := json.loads(text))))
        owner[key] = chooser.choice(nonsense)
        if chooser.random() < 0.1:
            del owner[key]
        body = json.dumps(record).encode() + b"\n" + rest
        (tmp_path / "bad").write_bytes(b"\n".join([head, hashlib.sha256(body).hexdigest().encode(), body]))
        try:
            tegula.load(tmp_path / "bad")[(1,)](np.zeros(1, np.int32), 7)
            outcomes.add("ran")
        except tegula.TegulaError as error:
            outcomes.add(type(error))
    assert {"ran", tegula.FormatError} <= outcomes


def test_launch_pdl_is_a_permission_that_any_kernel_takes():
    @tegula.jit
    def put(out, value):
        tl.store(out, value)

    out = np.zeros(1, np.int32)
    put[(1,)](out, 2, launch_pdl=0)[(1,)](out, 3, launch_pdl=1)
    assert out[0] == 3
