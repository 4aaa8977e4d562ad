"""The times that `dot(..., bench=n)` has measured, by result."""

import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any


class BenchRegistry(MutableMapping[Any, float]):
    """Nanoseconds, keyed by an array's identity. An entry keeps nothing alive, and goes when its array does."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], float]] = {}

    def __getitem__(self, array: Any) -> float:
        if id(array) not in self._entries:
            raise KeyError("this array was not timed. Pass bench=1 or more to the dot that makes it.")
        return self._entries[id(array)][1]

    def __setitem__(self, array: Any, nanoseconds: float) -> None:
        identity = id(array)
        self._entries[identity] = weakref.ref(array, lambda _: self._entries.pop(identity, None)), nanoseconds

    def __delitem__(self, array: Any) -> None:
        del self._entries[id(array)]

    def __iter__(self) -> Iterator[Any]:
        arrays = [reference() for reference, _ in list(self._entries.values())]
        return (array for array in arrays if array is not None)

    def __len__(self) -> int:
        return len(self._entries)


bench_registry = BenchRegistry()
