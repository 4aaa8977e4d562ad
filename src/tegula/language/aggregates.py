"""Users' own structures of tiles and constants, which control flow takes apart and rebuilds as it does tuples."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, dataclass_transform

from tegula.errors import CompilationError, DtypeError
from tegula.language.constants import constexpr, like_tuple, unwrap
from tegula.language.context import CURRENT, compilation, mistake
from tegula.language.source import SourceFunction
from tegula.language.tensors import NUMBERS, Structure, tensor, to_tensor

Instance = TypeVar("Instance")


class Aggregate(Structure):
    """An instance's dictionary holds its fields, in the order of their declaration, and nothing else."""

    __slots__ = ("_is_building",)
    __aggregate_fields__: ClassVar[dict[str, str]] = {}  # the last word of each one's annotation
    __aggregate_init__: ClassVar[Callable[..., None] | None] = None  # the user's own

    def __init__(self, /, *arguments: Any, **keywords: Any) -> None:
        kind = type(self)
        if kind.__aggregate_init__ is None:
            given = _bound(kind, arguments, keywords)
        else:
            object.__setattr__(self, "_is_building", True)
            kind.__aggregate_init__(self, *arguments, **keywords)
            object.__delattr__(self, "_is_building")
            given = dict(vars(self))
        _fill(self, given)

    def __getattribute__(self, name: str) -> Any:
        """Outside kernels, constants are wrapped, as they are in Triton."""
        value = super().__getattribute__(name)
        annotation = type(self).__aggregate_fields__.get(name)
        return _wrapped(value, annotation) if annotation and not CURRENT.get(None) else value

    def __setattr__(self, name: str, value: Any) -> None:
        if not hasattr(self, "_is_building"):
            raise _error(f"a {type(self).__name__} cannot be changed", "Make another with `tl.aggregate_replace`.")
        vars(self)[name] = unwrap(value)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


def _wrapped(value: Any, annotation: str) -> Any:
    if annotation == "tuple" and isinstance(value, tuple):
        return like_tuple(value, map(constexpr, value))
    return constexpr(value) if annotation == "constexpr" else value


def _error(message: str, advice: str = "") -> CompilationError:
    """An aggregate of constants may also be made on the host."""
    return mistake(message, advice) if CURRENT.get(None) else CompilationError(f"{message}. {advice}".strip())


def _bound(kind: type[Aggregate], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    names = list(kind.__aggregate_fields__)
    if len(arguments) > len(names):
        raise _error(f"{kind.__name__} has {len(names)} fields, and is given {len(arguments)} values")
    given = dict(zip(names, arguments, strict=False))
    if twice := given.keys() & keywords.keys():
        raise _error(f"{kind.__name__} is given `{min(twice)}` twice")
    given |= keywords
    defaults = {name: _default(kind, name) for name in names if name not in given and hasattr(kind, name)}
    return given | defaults


def _default(kind: type[Aggregate], name: str) -> Any:
    return compilation().reads.attribute(kind, name) if CURRENT.get(None) else getattr(kind, name)


def _fill(instance: Aggregate, given: dict[str, Any]) -> None:
    kind = type(instance)
    fields = kind.__aggregate_fields__
    if unknown := given.keys() - fields.keys():
        raise _error(f"{kind.__name__} has no field `{min(unknown)}`", f"Its fields are {', '.join(fields)}.")
    vars(instance).clear()
    for name, annotation in fields.items():
        if name not in given:
            raise _error(f"{kind.__name__} needs a value for its field `{name}`")
        value = unwrap(given[name])
        if annotation == "tensor" and isinstance(value, NUMBERS):
            value = to_tensor(value)
        if annotation in ("tensor", "constexpr") and isinstance(value, tensor) != (annotation == "tensor"):
            raise _error(f"the field `{name}` of {kind.__name__} is a tl.{annotation}, but is given {value!r}")
        vars(instance)[name] = value


def _inlining(method: SourceFunction) -> Callable[..., Any]:
    return lambda *arguments: compilation().call(method, *arguments)


@dataclass_transform(eq_default=False)
def aggregate(cls: type[Instance]) -> type[Instance]:
    """Makes a class a value that kernels can build, pass, return and carry through loops and branches.

    Its annotations name its fields, such as `total: tl.tensor` and `BLOCK: tl.constexpr`. It may have defaults, `jit`
    methods, an `__init__` that runs at compile time, and other aggregates as bases.
    """
    own_init = vars(cls).get("__init__")
    if isinstance(own_init, SourceFunction):
        raise DtypeError(f"the __init__ of {cls.__name__} runs at compile time. Decorate it with @constexpr_function.")
    fields: dict[str, str] = {}
    for base in reversed(cls.__mro__[1:]):
        fields |= vars(base).get("__aggregate_fields__", {})
    for name, annotation in inspect.get_annotations(cls).items():
        fields[name] = getattr(annotation, "__name__", str(annotation)).rpartition(".")[2]
    namespace = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    namespace |= {"__aggregate_fields__": fields, "__aggregate_init__": own_init, "__init__": Aggregate.__init__}
    for name, member in vars(cls).items():
        if name.startswith("__") and isinstance(member, SourceFunction):  # Python itself calls an operator's method
            namespace[name] = _inlining(member)
    return type(cls.__name__, (cls,) if issubclass(cls, Aggregate) else (cls, Aggregate), namespace)


def aggregate_replace(instance: Instance, /, **changes: Any) -> Instance:
    """A copy of an aggregate, with new values for the named fields."""
    if not isinstance(instance, Aggregate):
        raise _error(f"aggregate_replace takes an aggregate, not {instance!r}")
    copy = object.__new__(type(instance))
    _fill(copy, vars(instance) | changes)
    return copy
