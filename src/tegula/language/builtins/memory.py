"""Loads and stores, through pointers and block pointers."""

from typing import Any

from tegula.ir.nodes import Value
from tegula.ir.types import I1, Shape
from tegula.language.builtins.atomics import pointee_of
from tegula.language.builtins.blocks import block_pointer
from tegula.language.context import builder, choice, mistake
from tegula.language.tensors import common_shape, convert, element_of, spread, tensor

_EVICTION = ("", "evict_first", "evict_last")


def _mask(mask: Any, shape: Shape) -> Value | None:
    if mask is not None and not element_of(mask).is_integer:
        raise mistake(f"a mask must be boolean, not {mask}", "Write a comparison, such as `offsets < n`.")
    return None if mask is None else convert(mask, I1, shape)


def _check_keywords(pointer: Any, for_pointers: tuple[Any, ...], for_blocks: tuple[Any, ...]) -> None:
    if not isinstance(pointer, block_pointer):
        if any(each not in (None, (), "") for each in for_blocks):
            raise mistake("boundary_check and padding_option are for block pointers", "Use `mask` and `other`.")
    elif any(each is not None for each in for_pointers):
        raise mistake("a block pointer takes no mask and no `other`", "Use `boundary_check` and `padding_option`.")


def load(
    pointer: Any,
    mask: Any = None,
    other: Any = None,
    boundary_check: Any = (),
    padding_option: str = "",
    cache_modifier: str = "",
    eviction_policy: str = "",
    volatile: bool = False,
) -> tensor:
    """Reads the elements that `pointer` points to. One whose `mask` is false is not read, and gives `other` or 0.

    A block pointer takes `boundary_check`, the axes to check, and `padding_option`, "zero" or "nan", instead.
    """
    _check_keywords(pointer, (mask, other), (boundary_check, padding_option))
    attributes: dict[str, Any] = {
        "cache": choice("cache_modifier", cache_modifier, ("", ".ca", ".cg", ".cs", ".cv")),
        "eviction": choice("eviction_policy", eviction_policy, _EVICTION),
        "volatile": bool(volatile),
    }
    if isinstance(pointer, block_pointer):
        return pointer.read(boundary_check, padding_option, **attributes)
    if mask is None and other is not None:
        raise mistake("`other` needs a mask", "It fills the elements whose mask is false.")
    element = pointee_of(pointer)
    shape = common_shape(pointer, mask, other)
    operands = spread(pointer.handle, shape), _mask(mask, shape)
    return tensor(builder().load(*operands, None if other is None else convert(other, element, shape), **attributes))


def store(
    pointer: Any,
    value: Any,
    mask: Any = None,
    boundary_check: Any = (),
    cache_modifier: str = "",
    eviction_policy: str = "",
) -> None:
    """Writes `value`, converted and broadcast, to the elements that `pointer` points to and whose `mask` is true.

    A block pointer takes `boundary_check`, the axes to check, instead of a mask.
    """
    _check_keywords(pointer, (mask,), (boundary_check,))
    attributes = {
        "cache": choice("cache_modifier", cache_modifier, ("", ".wb", ".cg", ".cs", ".wt")),
        "eviction": choice("eviction_policy", eviction_policy, _EVICTION),
    }
    if isinstance(pointer, block_pointer):
        return pointer.write(value, boundary_check, **attributes)
    element = pointee_of(pointer)
    if common_shape(pointer, value, mask) != pointer.shape:
        larger = value if common_shape(pointer, value) != pointer.shape else f"under a mask that is {mask}"
        raise mistake(f"cannot store {larger} through {pointer}", "Each element needs a pointer of its own.")
    builder().store(pointer.handle, convert(value, element, pointer.shape), _mask(mask, pointer.shape), **attributes)
