import errno
import os
from pathlib import Path

import numpy as np
import pytest

import tegula
from tegula import cache
from tegula.runtime.compile.program import Listing
from tegula.runtime.tuning.tuner import Timings
from tests.runtime.kernels import put, put_constant

pytestmark = pytest.mark.usefixtures("empty_cache")


def launch_afresh():
    tegula.jit(put)[(1,)](out := np.zeros(1, np.int32), 7)
    assert out[0] == 7


def test_an_entry_serves_only_its_own_options_and_compiler(work, monkeypatch):
    for keywords, expected in ({}, 1), ({}, 1), ({"num_stages": 2}, 2):
        tegula.jit(put).compile(np.zeros(1), 7, **keywords)
        assert work.count("compile") == expected
    monkeypatch.setattr(cache, "compiler_digest", lambda: "edited")
    tegula.jit(put).compile(np.zeros(1), 7)
    assert work.count("compile") == 3


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[:-1] + bytes([data[-1] ^ 1])],
    ids=["truncated", "empty", "flipped"],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(work, damage):
    launch_afresh()
    for entry in cache.entries():
        entry.path.write_bytes(damage(entry.path.read_bytes()))
    launch_afresh()
    launch_afresh()
    assert work == ["translate", "compile"] * 2 + ["translate"]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_folder_keeps_nothing(empty_cache, monkeypatch, code):
    def write_part(path, data):
        path.write_text("part")
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", write_part)
    launch_afresh()
    assert not list(empty_cache.iterdir())


def test_a_folder_that_cannot_be_made_is_no_error(empty_cache):
    empty_cache.write_text("a file")
    launch_afresh()
    assert cache.entries() == cache.clear() == []


def test_sixteen_processes_share_an_empty_cache(run_script):
    printed = run_script("""
        import os
        import llvmlite.binding, numpy as np
        import tegula, tegula.backends.cpu, tegula.driver.cpu.device, tegula.passes.pipeline
        from tests.runtime.kernels import increment

        kernel = tegula.autotune([tegula.Config({"BLOCK": size}) for size in (8, 16)], [])(tegula.jit(increment))
        for _ in range(16):
            if not os.fork():
                kernel[(2,)](x := np.zeros(16, np.int32), 16)
                os._exit(int(x.sum()))
        print(*{os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(16)})
        print(*sorted(name.rpartition(".")[2] for name in os.listdir(os.environ["TEGULA_CACHE_DIR"])))
    """)
    assert printed.split() == ["16", *["artifact"] * 4, "tuning"]  # two are the pool's and the launcher's


def test_a_second_process_generates_no_machine_code(run_script):
    script = """
        import numpy as np
        import tegula
        from tegula.backends.cpu import native
        from tests.runtime.kernels import put

        optimized, modules = native._optimized, []
        native._optimized = lambda *given: modules.append(given) or optimized(*given)
        tegula.jit(put)[(1,)](out := np.zeros(1, np.int32), 7)
        print(out[0], len(modules))
    """
    assert [run_script(script) for _ in range(2)] == ["7 2", "7 0"]


def test_the_least_recently_used_entries_go_first(monkeypatch):
    monkeypatch.setenv("TEGULA_CACHE_MEGABYTES", "1")
    paths = [cache.path_of("tuning", "big", str(index)) for index in range(4)]
    for age, path in enumerate(paths[:3]):
        cache.write(path, Timings("device", "x" * 300_000, {}))
        os.utime(path, (age, age))
    assert cache.read(paths[0], Timings).device == "device"
    cache.write(paths[3], Timings("device", "x" * 300_000, {}))
    assert [path.exists() for path in paths] == [True, False, True, True]


def test_clearing_removes_entries_and_what_a_killed_writer_left_but_nothing_else(empty_cache):
    tegula.jit(put_constant).compile(np.zeros(1), 1)
    (empty_cache / "notes.txt").write_text("mine")
    (abandoned := empty_cache / f".{'0' * 16}.partial").write_text("part")
    os.utime(abandoned, (0, 0))
    assert {(each.kernel, each.kind) for each in cache.clear()} == {("put_constant", "artifact")}
    assert [path.name for path in empty_cache.iterdir()] == ["notes.txt"]


def test_entries_of_format_version_1_are_read():
    samples = Path(__file__).with_name("samples")
    assert cache.read(samples / "version1.tuning", Timings) == Timings("a CPU", "(16,)", {"a": 0.5, "b": float("inf")})
    listing = cache.read(samples / "version1.program", Listing)
    tegula.compile(listing.text)[(1,)](out := np.zeros(1, np.int32), 7)
    assert (listing.name, listing.written, out[0]) == ("put", (0,), 7)
