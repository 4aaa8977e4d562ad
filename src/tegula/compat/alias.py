"""Puts modules with Triton's names into `sys.modules`.

They are copies, so a package that patches `triton.autotune` or `tl.math` leaves Tegula's own modules as they were.
"""

import builtins
import importlib
import os
import sys
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from tegula.compat.inductor import adapt_pytorch
from tegula.compat.names import DEFERRED, contents
from tegula.compat.unsupported import UnsupportedModule, refuse_member
from tegula.compat.wrappers import WrapperAdapter
from tegula.errors import TegulaError, lacks
from tegula.runtime.arrays import BY_METHOD
from tegula.runtime.compile.program import checked_target

_FOLDER = str(Path(__file__).with_name("path"))
_modules: dict[str, ModuleType] = {}


class _Refuser(MetaPathFinder):
    def find_spec(self, fullname: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        """Refuses an import. Packages also probe with `importlib.util.find_spec`, which must only say no."""
        if fullname in _modules:  # it is being reloaded
            return _modules[fullname].__spec__
        if fullname.startswith("triton.") and sys._getframe(2).f_globals.get("__name__") != "importlib.util":
            raise UnsupportedModule(lacks(fullname), name=fullname)
        return None


def _look_up(module: str, name: str) -> Any:
    """What an alias module's `__getattr__` gives."""
    if source := DEFERRED.get(module, {}).get(name):
        return getattr(importlib.import_module(source), name)
    refuse_member(module, name)


class _Filler(Loader):
    """Some packages make a second copy of a module from its spec, so the spec needs a loader that works."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.names = names

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self.names)


def _add_module(name: str, names: dict[str, Any]) -> None:
    loader = _Filler(names | {"__getattr__": partial(_look_up, name)})
    spec = ModuleSpec(name, loader, origin=os.path.join(_FOLDER, "triton.py"), is_package=True)
    spec.has_location = True
    module = module_from_spec(spec)
    loader.exec_module(module)
    parent, _, child = name.rpartition(".")
    if parent:
        vars(_modules[parent]).setdefault(child, module)  # `triton.runtime.driver` is an object, too
    _modules[name] = module


def _check_strict(target: str) -> None:
    from tegula.backends.cuda.targets import Target  # here, since only a strict run needs that back end on a CPU

    if not checked_target(target).startswith("sm_"):
        raise TegulaError(f"strict takes a GPU's target, such as 'sm_90a', not {target!r}")
    Target.named(target)  # which refuses one that is too old


def install(device: str | None = None, strict: str | None = None) -> None:
    """Makes `import triton` and its submodules give Tegula, here and in the children of `multiprocessing`.

    Call it before importing anything that uses Triton. Calling it again changes only the switches that it is given.
    With `device="cpu"`, a program that asks PyTorch for "cuda" gets the CPU. With `strict`, a target such as "sm_90a",
    kernels are refused where Triton would refuse them, and are also compiled for that GPU.
    """
    device = device or os.environ.get("TEGULA_DEVICE") or None
    if device not in (None, "cpu"):
        raise TegulaError(f"the device can only be 'cpu', not {device!r}. Leave it out to use the program's own.")
    if strict is not None:
        _check_strict(strict)
    if sys.modules.get("triton") not in (None, _modules.get("triton")):
        raise TegulaError(
            "Triton has already been imported, and its kernels cannot mix with Tegula's. "
            "Call tegula.compat.install() before other imports, or start the program with `tegula run`."
        )
    if not _modules:
        sys.meta_path.append(_Refuser())
        BY_METHOD["data_ptr"] = WrapperAdapter()
        adapt_pytorch()
        for name, names in contents().items():
            _add_module(name, names)
    sys.modules.update(_modules)
    if _FOLDER not in sys.path:
        sys.path.insert(0, _FOLDER)
    if strict:
        os.environ["TEGULA_STRICT"] = strict
    if device:
        os.environ.update(TEGULA_DEVICE=device, CUDA_VISIBLE_DEVICES="")  # child processes inherit both
        if find_spec("torch"):
            importlib.import_module("tegula.compat.cpu_as_cuda").redirect_cuda()


def run_script(path: str | os.PathLike[str], argv: Sequence[str] = ()) -> None:
    """Does what `python path *argv` does, with the alias installed there and in every Python that the script starts."""
    script = os.fspath(path)
    if not os.path.isfile(script):
        raise TegulaError(f"cannot run {script!r}: there is no such file")
    _prepare(os.path.dirname(os.path.realpath(script)))
    sys.argv = [script, *argv]
    file = os.path.abspath(script)
    loader = SourceFileLoader("__main__", file)
    namespace = _new_main()
    namespace.update(__file__=file, __loader__=loader)
    exec(loader.source_to_code(loader.get_data(file), file), namespace)


def run_module(name: str, argv: Sequence[str] = ()) -> None:
    """The same for `python -m name *argv`."""
    _prepare(os.getcwd())
    sys.argv = ["-m", *argv]  # as Python has it while it imports the module's packages
    spec = _spec_of(name)
    if spec.submodule_search_locations is not None:
        spec = _spec_of(f"{name}.__main__")
    code = spec.loader.get_code(spec.name)  # type: ignore[union-attr]
    if code is None:
        raise TegulaError(f"cannot run {name!r}: it is not written in Python")
    sys.argv[0] = spec.origin or name
    exec(code, _new_main(spec))


def _spec_of(name: str) -> ModuleSpec:
    spec = None
    try:
        spec = find_spec(name) if name and not name.startswith(".") else None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # one of its packages exists, and failed to import another
            raise
    if spec is None:
        raise TegulaError(f"cannot run {name!r}: there is no such module")
    return spec


def _new_main(spec: ModuleSpec | None = None) -> dict[str, Any]:
    """The globals of a new `__main__`. Unlike runpy's it stays, for exit handlers that pickle its classes."""
    module = module_from_spec(spec) if spec else ModuleType("__main__")
    vars(module).update(__name__="__main__", __builtins__=builtins)
    sys.modules["__main__"] = module
    return vars(module)


def _prepare(folder: str) -> None:
    install()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_FOLDER, os.environ.get("PYTHONPATH")]))
    sys.path.insert(1, folder)
