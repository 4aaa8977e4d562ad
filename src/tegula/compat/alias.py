"""Puts modules with Triton's names into `sys.modules`.

They are copies, so a package that patches `triton.autotune` or `tl.math` leaves Tegula's own modules as they were.
"""

import importlib
import os
import runpy
import sys
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from tegula.compat.names import DEFERRED, contents
from tegula.compat.wrappers import WrapperAdapter
from tegula.errors import TegulaError
from tegula.runtime.arrays import BY_METHOD

_FOLDER = str(Path(__file__).with_name("path"))
_modules: dict[str, ModuleType] = {}


class Unsupported(TegulaError, AttributeError):
    """A name of Triton's that the alias lacks. `hasattr` still says no."""


def _look_up(module: str, name: str) -> Any:
    """What an alias module's `__getattr__` gives."""
    if source := DEFERRED.get(module, {}).get(name):
        return getattr(importlib.import_module(source), name)
    raise Unsupported(f"Tegula has no {module}.{name}. Its manual lists what is missing under 'Moving from Triton'.")


class _Filler(Loader):
    """Some packages make a second copy of a module from its spec, so the spec needs a loader that works."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.names = names

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self.names)


def install() -> None:
    """Makes `import triton` and its submodules give Tegula, here and in the children of `multiprocessing`.

    Call it before importing anything that uses Triton. Calling it again does nothing.
    """
    if sys.modules.get("triton") not in (None, _modules.get("triton")):
        raise TegulaError(
            "Triton has already been imported, and its kernels cannot mix with Tegula's. "
            "Call tegula.compat.install() before other imports, or start the program with `tegula run`."
        )
    if not _modules:
        BY_METHOD["data_ptr"] = WrapperAdapter()
        for name, names in contents().items():
            loader = _Filler(names | {"__getattr__": partial(_look_up, name)})
            spec = ModuleSpec(name, loader, origin=os.path.join(_FOLDER, "triton.py"), is_package=True)
            spec.has_location = True
            loader.exec_module(module := module_from_spec(spec))
            parent, _, child = name.rpartition(".")
            if parent:
                vars(_modules[parent]).setdefault(child, module)  # `triton.runtime.driver` is an object, too
            _modules[name] = module
    sys.modules.update(_modules)
    if _FOLDER not in sys.path:
        sys.path.insert(0, _FOLDER)


def run_script(path: str | os.PathLike[str], argv: Sequence[str] = ()) -> None:
    """Does what `python path *argv` does, with the alias installed there and in every Python that the script starts."""
    script = os.fspath(path)
    if not os.path.isfile(script):
        raise TegulaError(f"cannot run {script!r}: there is no such file")
    install()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_FOLDER, os.environ.get("PYTHONPATH")]))
    sys.path.insert(1, os.path.dirname(os.path.realpath(script)))
    sys.argv = [script, *argv]
    runpy.run_path(os.path.abspath(script), run_name="__main__")
