"""One candidate for the tuner."""

from collections.abc import Callable
from typing import Any


class Config:
    """Values for constexprs, and launch options. `pre_hook` is given all arguments by name before each launch."""

    def __init__(
        self,
        kwargs: dict[str, Any],
        num_warps: int | None = 4,
        num_stages: int | None = 3,
        num_ctas: int | None = 1,
        maxnreg: int | None = None,
        pre_hook: Callable[[dict[str, Any]], Any] | None = None,
        ir_override: str | None = None,
        *,
        persistent: bool | None = None,
    ) -> None:
        if not isinstance(kwargs, dict):
            raise TypeError(
                f"a Config starts with a dictionary of constexprs, such as {{'BLOCK': 128}}, not {kwargs!r}"
            )
        self.kwargs = kwargs
        self.num_warps = num_warps
        self.num_stages = num_stages
        self.num_ctas = num_ctas
        self.maxnreg = maxnreg
        self.persistent = persistent
        self.pre_hook = pre_hook
        self.ir_override = ir_override

    def all_kwargs(self) -> dict[str, Any]:
        """The keywords of a launch with this configuration."""
        keywords = dict(self.kwargs)
        for name in ("num_warps", "num_ctas", "num_stages", "maxnreg", "persistent", "ir_override"):
            if (value := getattr(self, name)) is not None:
                keywords[name] = value
        return keywords

    def __str__(self) -> str:
        return ", ".join(f"{name}: {value}" for name, value in self.all_kwargs().items())

    def __repr__(self) -> str:
        options = (f"{name}={value!r}" for name, value in self.all_kwargs().items() if name not in self.kwargs)
        return f"Config({', '.join([repr(self.kwargs), *options])})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and (self.all_kwargs(), self.pre_hook) == (other.all_kwargs(), other.pre_hook)

    def __hash__(self) -> int:
        keywords = self.all_kwargs().items()
        return hash(frozenset((name, value) for name, value in keywords if not isinstance(value, list | dict)))
