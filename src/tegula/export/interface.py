"""The header of an exported library, in which every name is one that both C and C++ allow."""

import ctypes
import re
from contextlib import suppress
from importlib import resources
from string import Template

from tegula.export.memory import ExportError, MemoryRegion
from tegula.export.recording import RecordedCall

# Keywords of either language, and macros that a program is likely to have.
_RESERVED = frozenset(
    """alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char char16_t char32_t char8_t
    class co_await co_return co_yield compl complex concept const const_cast consteval constexpr constinit continue
    decltype default delete do double dynamic_cast else enum errno explicit export extern false float for friend goto I
    if inline int linux long main mutable namespace new noexcept not not_eq NULL nullptr operator or or_eq private
    protected public register reinterpret_cast requires restrict return short signed sizeof static static_assert
    static_cast stderr stdin stdout struct switch template this thread_local throw true try typedef typeid typename
    typeof union unix unsigned using virtual void volatile wchar_t while xor xor_eq""".split()  # noqa: SIM905
)
# The last parameter, the names of types, and what looks like a macro, such as EOF or INT32_MAX.
_TAKEN = re.compile(r"stream|tegula_stream|\w*_t|[A-Z]\w+[A-Z\d]")


def checked_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise ExportError(f"{name!r} cannot name a C function. Use letters, digits and underscores, a letter first.")
    if name in _RESERVED or name.lower().startswith("tegula_"):
        raise ExportError(f"the name {name!r} is reserved in C, in C++ or by Tegula. Choose another.")
    with suppress(OSError):
        if hasattr(ctypes.CDLL("libm.so.6"), name):  # the look-up goes on into libc
            raise ExportError(f"the name {name!r} is reserved by the C library, and would replace it. Choose another.")
    return name


def parameters(recording: RecordedCall) -> dict[str, MemoryRegion]:
    """The arrays that the C function takes, by their names there."""
    named: dict[str, MemoryRegion] = {}
    for region in recording.regions:
        if region.public:
            name = re.sub(r"\W", "_", region.name, flags=re.ASCII).lstrip("_0123456789") or "array"
            while name in _RESERVED or name in named or _TAKEN.fullmatch(name):
                name += "_"
            named[name] = region
    return named


def pointer_type(region: MemoryRegion) -> str:
    """Narrow floats have no standard type, and `void` lets each caller pass its own."""
    element = region.view.element
    if element.is_float:
        pointee = {32: "float", 64: "double"}.get(element.bits, "void")
    else:
        pointee = "bool" if element.bits == 1 else f"{element.numpy}_t"
    return f"{'' if region.written else 'const '}{pointee} *"


def header(name: str, recording: RecordedCall) -> str:
    arrays = parameters(recording)
    width = max(map(len, arrays), default=0)
    rows = (
        f" *   {each:{width}}  {'written' if region.written else 'read':7}  {region.view.element.numpy}, "
        f"shape {list(region.view.shape)}, strides {list(region.view.strides)}\n"
        for each, region in arrays.items()
    )
    return Template(resources.files(__package__).joinpath("interface.h").read_text()).substitute(
        name=name,
        target=recording.device.target if recording.device.target.startswith("sm_") else "the CPU",
        arrays="".join(rows),
        parameters="".join(f"{pointer_type(region)}{each}, " for each, region in arrays.items()),
    )
