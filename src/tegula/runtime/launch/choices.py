"""The warm route through `@autotune`: remembers the tuner's choices under a key that native code reads.

A tuner that stands directly above its kernel has the launch remembered too, so that the call is read only once.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tegula.driver.native import builtin
from tegula.runtime.arguments import MISSING, Parts, split
from tegula.runtime.descriptors import TensorDescriptor
from tegula.runtime.devices import interpreting
from tegula.runtime.launch import warm
from tegula.runtime.launch.dispatch import Dispatcher
from tegula.runtime.launch.keys import CONSTANT, TYPE_ONLY
from tegula.runtime.observers import STATE


class Choices:
    """A key has the values of the `keyed` arguments and of the options, and the types and devices of all the others.

    `stand_in` gives what counts of a keyed value that is no plain number, string or tuple.
    """

    def __init__(self, names: Sequence[str], keyed: Sequence[str], stand_in: Callable[[Any], Any]) -> None:
        self.keyed = list(keyed)
        roles = [CONSTANT if name in keyed else TYPE_ONLY for name in names]
        self.table = warm.Table(dict.fromkeys(names, MISSING), roles, partial(_split, stand_in))
        # It gives a call's key and its choice. Native code is loaded only once there is something to remember.
        self.look_up: Callable[[tuple[Any, ...], dict[str, Any]], tuple[Any, Any]] = _nothing

    def remember(self, key: Any, choice: Any) -> None:
        if STATE.observers or interpreting():
            return
        if key is not None:
            self.table.remember(key, choice)
        elif self.look_up is _nothing:
            self.look_up = builtin(warm.look_up, self.table)


class TunedLaunches:
    """Repeats the tuner's choice and the kernel's launch as one. `miss` takes a call and its key, as in `Table`."""

    def __init__(self, dispatcher: Dispatcher, keyed: Sequence[str], miss: Callable[..., Any]) -> None:
        self.dispatcher = dispatcher
        self.table = warm.Table(dispatcher.table.defaults, dispatcher.table.roles, split, miss, keyed)
        self.launch = builtin(warm.launch, self.table)

    def remember(
        self,
        key: Any,
        args: tuple[Any, ...],
        keywords: dict[str, Any],
        chosen: dict[str, Any],
        holds: Callable[[], bool],
    ) -> None:
        """`keywords` include the `chosen` ones."""
        if key is not None and (decision := self.dispatcher.recall(args, keywords)):
            places = self.table.places
            values = tuple((places[name], value) for name, value in chosen.items() if name in places)
            tuned = warm.Decision(**vars(decision) | {"choice_holds": holds, "chosen": values})
            self.table.remember(key, tuned.packed())


def _nothing(args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[None, None]:
    return None, None


def _split(stand_in: Callable[[Any], Any], value: Any, role: int) -> Parts:
    if role != CONSTANT and isinstance(value, TensorDescriptor):
        return None, (value.base,)
    key = stand_in(value) if role == CONSTANT else (getattr(value, "dtype", None), getattr(value, "device", None))
    return key, ()
