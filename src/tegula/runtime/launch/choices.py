"""The warm route through `@autotune`: remembers the tuner's choices under a key that native code reads.

A tuner that stands directly above its kernel has the launch remembered too, so that the call is read only once.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tegula.driver.native import builtin
from tegula.runtime.arguments import MISSING, Parts, members_of, split
from tegula.runtime.devices import interpreting
from tegula.runtime.launch import warm
from tegula.runtime.launch.dispatch import Dispatcher
from tegula.runtime.launch.keys import CONSTANT, TYPE_ONLY
from tegula.runtime.observers import STATE


class Choices:
    """A choice's key has the values of the `keyed` arguments and the options, and the types and devices of the others.

    `stand_in` gives what counts of a keyed value that is no plain number, string or tuple. `miss` takes the calls that
    `launch` cannot repeat, as in `Table`.
    """

    def __init__(
        self, names: Sequence[str], keyed: Sequence[str], stand_in: Callable[[Any], Any], miss: Callable[..., Any]
    ) -> None:
        self.keyed = list(keyed)
        roles = [CONSTANT if name in keyed else TYPE_ONLY for name in names]
        self._choices = warm.Table(dict.fromkeys(names, MISSING), roles, partial(_split, stand_in))
        self._launches = warm.Table({}, (), split)
        self._dispatcher: Dispatcher | None = None  # whose launches those are
        self._miss = miss
        self.look_up: Callable[..., tuple[Any, Any]] = _nothing  # gives a call's key and its choice
        self.launch = miss

    def remember(self, key: Any, choice: Any) -> None:
        if STATE.observers or interpreting():
            return
        if key is not None:
            self._choices.remember(key, choice)
        elif self.look_up is _nothing:
            self.look_up = self._warm_up

    def _warm_up(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any]:
        """As a kernel's dispatcher does, it loads native code at the second launch."""
        self.look_up = builtin(warm.look_up, self._choices)
        return self.look_up(args, keywords)

    def remember_launch(
        self,
        key: Any,
        dispatcher: Dispatcher,
        args: tuple[Any, ...],
        keywords: dict[str, Any],
        chosen: dict[str, Any],
        holds: Callable[[], bool],
    ) -> None:
        """Has `launch` repeat what the dispatcher has just done, while `holds()`. `keywords` include the `chosen`."""
        if dispatcher is not self._dispatcher:
            own = dispatcher.table
            self._launches = warm.Table(own.defaults, own.roles, split, self._miss, self.keyed)
            self._dispatcher = dispatcher
            self.launch = builtin(warm.launch, self._launches)
            given = {name: value for name, value in keywords.items() if name not in chosen}
            key, _ = builtin(warm.look_up, self._launches)(args, given)
        if key is not None and (decision := dispatcher.recall(args, keywords, mode=key[1])):
            places = self._launches.places
            values = tuple((places[name], value) for name, value in chosen.items() if name in places)
            tuned = warm.Decision(**vars(decision) | {"choice_holds": holds, "chosen": values})
            self._launches.remember(key, tuned.packed())

    def clear(self) -> None:
        self._choices.clear()
        self._launches.clear()


def _nothing(args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[None, None]:
    return None, None


def _split(stand_in: Callable[[Any], Any], value: Any, role: int) -> Parts:
    if role == CONSTANT:
        return stand_in(value), ()
    dtype = getattr(value, "dtype", None)
    members = tuple(members_of(value).values()) if dtype is None else ()
    return (dtype, getattr(value, "device", None)), members
