"""`triton.compile`, which is given the names of types in place of arguments. PyTorch's Inductor compiles through it.

source = ASTSource(scale, {"x": "*fp32", "n": "i32", "BLOCK": "constexpr"}, {"BLOCK": 128})
compile(source, options={"num_warps": 4})[grid](x, n, 128)
"""

import hashlib
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from tegula import language
from tegula.errors import CompilationError, DtypeError, LaunchError, OutOfResources, Unsupported, lacking, lacks
from tegula.frontend.signature import Constant, Descriptor, Dynamic, Specialised, Tuple
from tegula.ir.nodes import Facts
from tegula.ir.types import I32, I64, SCALARS, Pointer
from tegula.language import target_info
from tegula.language.constants import unwrap
from tegula.language.target_info import GPUTarget
from tegula.runtime.arguments import MISSING
from tegula.runtime.compile import compiled
from tegula.runtime.compile.declared import DeclaredKernel
from tegula.runtime.devices import active_gpu
from tegula.runtime.jit import JITFunction
from tegula.runtime.launch.plan import sides_of

Path = tuple[int, ...]  # a parameter's index, and then those inside its tuples

SHARES_STORAGE = "tegula.shares_storage"  # a pointer's attribute: the index of an earlier parameter in its storage

_DESCRIPTOR = re.compile(r"tensordesc<(\w+)\[([\d, ]+)\]>")


def str_to_ty(name: str, value: Any = None) -> Any:
    """The type that a signature's word stands for. Integers have the IR's short names, and floats `tl.dtype`'s."""
    if name == "constexpr":
        return language.constexpr_type(value)
    if name.startswith("*"):  # "*k" marks a tl.const pointer
        return language.pointer_type(str_to_ty(name[1:].removeprefix("k")), const=name.startswith("*k"))
    if name == "u1":
        return language.int1
    return language.dtype.of(SCALARS[name]) if name in SCALARS else language.dtype(name)


@lacking("ext hash language make_ir parse_options")
class ASTSource:
    """A kernel with a type for each parameter. Constants and attributes are keyed by a name or by a path."""

    def __init__(
        self,
        fn: JITFunction,
        signature: Mapping[str, Any],
        constexprs: Mapping[str | Path, Any] | None = None,
        attrs: Mapping[str | Path, Any] | None = None,
    ) -> None:
        if not isinstance(fn, JITFunction):
            raise CompilationError(f"ASTSource takes a function that @jit has decorated, not {fn!r}")
        self.fn = fn
        self.name = fn.__name__
        self.signature = dict(signature)
        self.constants = self._by_path(constexprs or {})
        self.attrs = self._by_path(attrs or {})

    def _by_path(self, values: Mapping[str | Path, Any]) -> dict[Path, Any]:
        """Names that are no parameter's are dropped: Inductor's constants include the settings of its grids."""
        paths = {name: (index,) for index, name in enumerate(self.fn.arg_names)}
        by_path = {key: value for key, value in values.items() if isinstance(key, tuple)}
        return by_path | {path: values[name] for name, path in paths.items() if name in values}

    def specialised(self) -> dict[str, Specialised]:
        """The signature as the front end takes it. Arrays are in separate alias groups, unless they share a storage."""
        groups: dict[Path, int] = {}
        signature = {}
        for parameter in self.fn.params:
            kind = "constexpr" if parameter.is_constexpr else self.signature.get(parameter.name, "constexpr")
            try:
                signature[parameter.name] = self._argument(kind, (parameter.num,), parameter.default, groups)
            except DtypeError as error:
                raise CompilationError(f"parameter {parameter.name!r} of {self.name}: {error}") from None
        return signature

    def _argument(self, kind: Any, path: Path, default: Any, groups: dict[Path, int]) -> Specialised:
        if path in self.constants or kind == "constexpr":
            value = self.constants.get(path, default)
            if value is MISSING:
                raise DtypeError("it has neither a type in the signature nor a value among the constexprs.")
            return Constant(unwrap(value))
        if isinstance(kind, tuple):
            items = (self._argument(item, (*path, index), MISSING, groups) for index, item in enumerate(kind))
            return Tuple(tuple(items), getattr(kind, "_fields", ()))
        if match := _DESCRIPTOR.fullmatch(str(kind)):
            base = Dynamic(str_to_ty(f"*{match[1]}").element, Facts(16, group=self._group(path, groups)))
            block = tuple(map(int, match[2].split(",")))
            shape = (Dynamic(I32, Facts()),) * len(block)
            outer_strides = (Dynamic(I64, Facts()),) * (len(block) - 1)
            return Descriptor(base, shape, (*outer_strides, Dynamic(I64, Facts(1, 1))), block)
        divisor = dict(self.attrs.get(path, ())).get("tt.divisibility", 1)
        element = str_to_ty(str(kind)).element
        if isinstance(element, Pointer):
            return Dynamic(element, Facts(divisor, group=self._group(path, groups)))
        return Dynamic(element, Facts(divisor if element.is_integer else 1))

    def _group(self, path: Path, groups: dict[Path, int]) -> int:
        """Adds an array's alias group to those of the arrays before it."""
        earlier = dict(self.attrs.get(path, ())).get(SHARES_STORAGE)
        groups[path] = groups.get((earlier,) if earlier is not None else path, len(groups))
        return groups[path]


class _AlsoTegulas(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        """Under Triton, a launch and `compile` give objects of one class."""
        return super().__instancecheck__(instance) or isinstance(instance, compiled.CompiledKernel)


class CompiledKernel(metaclass=_AlsoTegulas):
    """Inductor's workers pickle its `vars()` with `run` set to None, and the parent then calls `_init_handles`.

    As in Triton, a kernel that does not fit the GPU raises `OutOfResources` only when it is used. Inductor then passes
    over it quietly, whereas it logs every error of `compile`.
    """

    function = None  # Triton's handle of the loaded code, which its callers only hand back to `run`

    def __init__(self, src: ASTSource, outcome: DeclaredKernel | OutOfResources) -> None:
        self.src = src
        self.outcome = outcome
        self.name = src.name
        self.run: Callable[..., None] | None = self._load_and_run
        if isinstance(outcome, OutOfResources):
            self.metadata = SimpleNamespace(name=src.name)
            self.n_regs = None
            self.written: set[str] = set()
            identity = str(outcome)
        else:
            self.metadata = outcome.metadata
            self.n_regs = outcome.n_regs
            owners = [slot.name for slot in outcome.slots for _ in slot.leaves]
            self.written = {owners[index] for index in outcome.program.written}  # the names of parameters
            identity = f"{outcome.target} {outcome.program.listing.text}"
        self.hash = hashlib.sha256(identity.encode()).hexdigest()

    @property
    def kernel(self) -> DeclaredKernel:
        if isinstance(self.outcome, OutOfResources):
            raise OutOfResources(str(self.outcome))
        return self.outcome

    def __getattr__(self, name: str) -> Any:
        if name in ("asm", "explain", "n_spills"):
            return getattr(self.kernel, name)
        raise Unsupported(lacks(f"triton.compiler.CompiledKernel.{name}"))

    def _init_handles(self) -> None:
        """Loads the code, which shows whether it fits this GPU."""
        is_on_gpu = self.kernel.target.startswith("sm_")
        if is_on_gpu and (gpu := active_gpu()):
            self.kernel.launcher(gpu)
        self.run = self._generate_runner(is_on_gpu)

    def _generate_runner(self, is_on_gpu: bool) -> Callable[..., None]:
        """Triton's `run`, which is also given the constants. Generated code drops them at no cost."""
        variables = [f"a{index}" for index in range(len(self.src.fn.arg_names))]
        passed = self.launch_arguments(variables)
        if is_on_gpu:
            passed.append("stream=stream")
        parameters = ", ".join(variables)
        source = (
            f"def run(x, y, z, stream, function, metadata, launch_metadata, enter_hook, exit_hook, {parameters}):\n"
            f"    _dispatcher.call((x, y, z), {', '.join(passed)})"
        )
        namespace = self.launch_scope()
        exec(source, namespace)
        return namespace["run"]

    def launch_arguments(self, expressions: Sequence[str]) -> list[str]:
        """The source of what the dispatcher takes, given that of every parameter's value."""
        passed = []
        for slot in self.kernel.slots:
            value = expressions[self.src.fn.arg_names.index(slot.name)]
            passed.append(f"_as_bytes({value})" if slot.outline == "_" and slot.leaves[0].type == "*u8" else value)
        return passed

    def launch_scope(self) -> dict[str, Any]:
        """The globals of such source. No kernel's parameter is likely to hide them."""
        return {"_dispatcher": self.kernel.dispatcher, "_as_bytes": _as_bytes}

    def _load_and_run(self, *arguments: Any) -> None:
        self._init_handles()
        assert self.run
        self.run(*arguments)

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return partial(self._launch, sides_of(grid))

    def _launch(self, sides: tuple[int, int, int], *arguments: Any, stream: Any = None) -> None:
        if len(arguments) != len(self.src.fn.arg_names):
            raise LaunchError(
                f"{self.name} takes {len(self.src.fn.arg_names)} arguments, constexprs included, "
                f"and was given {len(arguments)}"
            )
        (self.run or self._load_and_run)(*sides, stream, None, None, None, None, None, *arguments)

    def launch_metadata(self, *arguments: Any) -> None:
        """Launch hooks are given theirs by `triton.knobs`."""

    def close(self) -> None:
        """Code is never unloaded, since a captured graph may still run it."""


def _as_bytes(array: Any) -> Any:
    """Inductor declares as bytes the floats that Triton has no type for, such as float8_e8m0fnu."""
    torch = sys.modules.get("torch")
    is_small_float = torch and isinstance(array, torch.Tensor) and array.is_floating_point() and array.itemsize == 1
    return array.view(torch.uint8) if torch and is_small_float else array


def _target_name(target: GPUTarget) -> str:
    if target.backend == "cpu" or target_info.posing_as:
        from tegula.driver.cpu.device import cpu_device

        return cpu_device().target
    if target.backend != "cuda":
        raise CompilationError(f"Tegula compiles for CPUs and NVIDIA GPUs, and not for {target.backend!r}")
    return "sm_90a" if target.arch == 90 else f"sm_{target.arch}"


def compile(
    src: ASTSource, target: GPUTarget | None = None, options: Mapping[str, Any] | None = None
) -> CompiledKernel:
    if not isinstance(src, ASTSource):
        raise CompilationError(
            f"triton.compile takes an ASTSource, not {src!r}. Tegula cannot read Triton's IR. "
            "Use kernel.compile(*args), or give its own IR to tegula.compile."
        )
    name = _target_name(target or target_info.current_target())
    try:
        return CompiledKernel(src, src.fn.compile_signature(src.specialised(), name, dict(options or {})))
    except OutOfResources as error:
        return CompiledKernel(src, error.with_traceback(None))
