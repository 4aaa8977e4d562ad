"""What earlier releases pickled or exported still loads and runs."""

import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from tegula import migration
from tegula.backends.cpu.machine import machine_for, runs_here
from tegula.runtime.compile.compiled import CompiledKernel
from tests.stored import make

STORED = {release: pickle.loads((make.SAMPLES / f"{release}.pickles").read_bytes()) for release in ("first", "second")}

HAS_OLDER_PYTORCH = torch.__version__ < "2.13"  # than wrote the samples

# All that today's pickles name. Whoever moves one of these must add it to `tegula.migration`, and then change it here.
NAMED = {
    "tegula.frameworks.torch.layers": {"Conv2d", "ConvTranspose2d", "Linear"},
    "tegula.language.constants": {"constexpr"},
    "tegula.language.files": {"Version"},
    "tegula.locks": {"ProcessLock"},
    "tegula.ops.blocksparse": {"matmul", "softmax"},
    "tegula.ops.convolutions": {"conv", "conv_wgrad"},
    "tegula.ops.custom": {"_defined"},
    "tegula.ops.products": {"matmul", "tiled_matmul"},
    "tegula.runtime.config": {"Config"},
    "tegula.runtime.jit": {"JITFunction"},
    "tegula.runtime.launch.heuristics": {"Heuristics"},
    "tegula.runtime.precompiled": {"from_bytes"},
    "tegula.runtime.tuning.autotuner": {"Autotuner", "_do_nothing"},
}


def stores_seven(kernel):
    for _ in range(7):  # which reaches the warm route
        kernel[(1,)](out := np.zeros(1, np.int32))
        assert out[0] == 7


def check(name, loaded):
    x = torch.arange(32 * 32.0).view(1, 1, 32, 32) % 3
    if name == "compiled for a GPU":
        assert isinstance(loaded, CompiledKernel) and loaded.asm["cubin"].startswith(b"\x7fELF")
    elif name in ("model", "graph"):
        assert torch.equal(loaded(x[..., :2]), make.model()(x[..., :2]))
    elif name == "sparse matmul":
        assert torch.equal(loaded(x, x), make.THINGS[name]()(x, x))
    elif name == "sparse softmax":
        blocks = x.view(1, 4, 16, 16)[:, :3]
        assert torch.equal(loaded(blocks), make.THINGS[name]()(blocks))
    elif name in ("op", "functions"):
        assert loaded == make.THINGS[name]()
    elif name != "compiled" or runs_here(machine_for("cpu:avx2")):
        stores_seven(loaded)


@pytest.mark.parametrize("release, name", [(release, name) for release in STORED for name in STORED[release]])
def test_a_stored_pickle_works_and_can_be_pickled_again(release, name):
    if name == "graph" and HAS_OLDER_PYTORCH:
        pytest.skip("PyTorch need not read a later release's graphs")
    loaded = pickle.loads(STORED[release][name])
    check(name, loaded)
    check(name, pickle.loads(pickle.dumps(loaded)))


def test_a_process_that_has_imported_nothing_loads_a_stored_pickle():
    command = [sys.executable, "-c", "import pickle, sys; print(pickle.load(sys.stdin.buffer).options.mode)"]
    assert subprocess.check_output(command, input=STORED["first"]["sparse matmul"], timeout=60).strip() == b"sdd"


def test_everything_that_has_moved_is_found():
    for module, names in migration.MOVED.items():
        assert all(callable(getattr(sys.modules[f"tegula.{module}"], name)) for name in names)


def test_new_pickles_name_only_what_is_promised_to_stay():
    found = {}

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("tegula"):
                found.setdefault(module, set()).add(name)
            return super().find_class(module, name)

    pickles = make.pickles()
    assert pickles.keys() == make.THINGS.keys()
    for data in pickles.values():
        Noting(io.BytesIO(data)).load()
    assert found == NAMED


@pytest.mark.skipif(HAS_OLDER_PYTORCH, reason="PyTorch need not read a later release's graphs")
def test_an_exported_program_of_the_first_release_runs_with_its_gradient():
    a, b = torch.tensor([[1.0, 2, 3], [-1, -2, -3]], requires_grad=True), torch.ones(3, 2)
    result = torch.export.load(make.SAMPLES / "first.pt2").module()(a, b)
    assert result.tolist() == [[6, 6], [0, 0]]
    assert torch.autograd.grad(result.sum(), a)[0].tolist() == [[2, 2, 2], [0, 0, 0]]


def test_a_saved_model_of_the_first_release_runs():
    """It holds 5x7 ones as `w`, and `g(x)` gives relu(x @ w) and the gradient of its sum in w."""
    tf = pytest.importorskip("tensorflow")
    import tegula.frameworks.tensorflow  # noqa: F401

    model = tf.saved_model.load(str(make.SAMPLES / "first_saved_model"))
    result, gradient = model.g(tf.ones([3, 5]))
    np.testing.assert_array_equal(result, np.full((3, 7), 5))
    np.testing.assert_array_equal(gradient, np.full((5, 7), 3))
