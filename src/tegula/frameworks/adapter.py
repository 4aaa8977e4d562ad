"""What the adapter of a framework does for ops, besides showing its arrays to kernels."""

from collections.abc import Callable, Sequence
from typing import Any

from tegula.errors import LaunchError
from tegula.library.calls import check_one_library
from tegula.library.operators import Operator
from tegula.library.planning.plans import FULL_FLOAT32, Tf32
from tegula.runtime.arrays import Adapter, adapter_for


class FrameworkAdapter(Adapter):
    call: Callable[..., Sequence[Any]]  # runs or traces `(op, inputs, options, outputs)`, and records its derivatives

    def tf32(self, array: Any) -> Tf32:
        """The framework's own switches, as they apply to an op with this first input."""
        return FULL_FLOAT32

    def times_later(self, result: Any, count: int) -> bool:
        """Whether the result is in a graph, which will now time the op that makes it whenever it runs."""
        return False

    def immutable_arrays(
        self, op: Operator, inputs: Sequence[Any], options: Any, outputs: Any, home: Callable[[Any], str | None]
    ) -> list[Any]:
        """A call's arrays, if the framework never changes one. `home` names an array's device, if that is fixed."""
        if outputs:
            raise LaunchError(f"{op.name}: {self.framework}'s arrays cannot be written into. Leave `out` out.")
        arrays = op.named(options, inputs)
        check_one_library(op, arrays)
        homes = {}
        for name, array in arrays.items():
            if adapter_for(type(array)) is not self:
                raise LaunchError(f"{op.name}: {name} is a {type(array).__name__}, not an array of {self.framework}")
            if place := home(array):
                homes[place] = f"{name} is on {place}"
        if len(homes) > 1:
            raise LaunchError(f"{op.name}: {', but '.join(homes.values())}. Move them to one device.")
        return list(arrays.values())
