"""Changes another package's modules as they are imported, so that a program pays only for those that it uses."""

import sys
from collections.abc import Callable, Mapping
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

Changes = Mapping[str, Callable[[ModuleType], None]]


class _Changer(MetaPathFinder):
    def __init__(self, changes: Changes) -> None:
        self.changes = changes

    def find_spec(self, fullname: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path) if fullname in self.changes else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_change(module: ModuleType) -> None:
                execute(module)
                self.changes[fullname](module)

            vars(spec.loader)["exec_module"] = execute_and_change
        return spec


def change_on_import(changes: Changes) -> None:
    """Each function is given the module of its name: now if that has been imported, and otherwise once it is."""
    sys.meta_path.insert(0, _Changer(changes))
    for name, change in changes.items():
        if module := sys.modules.get(name):
            change(module)
