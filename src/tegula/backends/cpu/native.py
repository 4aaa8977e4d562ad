"""The only module that calls LLVM: text to object code, and object code into this process."""

import itertools
import threading
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from tegula.backends.cpu.machine import Machine, host_machine
from tegula.errors import FormatError, InternalError
from tegula.locks import without_forks

_lock = threading.RLock()  # a target machine serves one thread at a time
_libraries = itertools.count()


@cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


@cache
def _target_machine(machine: Machine) -> Any:
    llvm = _llvm()
    system = llvm.get_process_triple().partition("-")[2]
    target = llvm.Target.from_triple(f"{machine.architecture}-{system}")
    features = ",".join(f"+{feature}" for feature in sorted(machine.extensions))
    return target.create_target_machine(cpu=machine.processor, features=features, opt=2, reloc="pic", codemodel="small")


def _optimized(text: str, machine: Machine) -> Any:
    llvm, target = _llvm(), _target_machine(machine)
    try:
        module = llvm.parse_assembly(text, llvm.create_context())
        module.triple, module.data_layout = target.triple, str(target.target_data)
        module.verify()
    except RuntimeError as error:
        raise InternalError(f"the CPU back end wrote invalid LLVM IR: {error}") from None
    # The text is already vectorised and its values numbered. The full pipeline takes twice as long and gains nothing.
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(speed_level=1)))
    return module


def object_code(text: str, machine: Machine) -> bytes:
    """Position-independent code, which the system's linker takes as well as `link` does."""
    with without_forks(), _lock:
        return bytes(_target_machine(machine).emit_object(_optimized(text, machine)))


def assembly_text(text: str, machine: Machine) -> str:
    with without_forks(), _lock:
        return str(_target_machine(machine).emit_assembly(_optimized(text, machine)))


@cache
def _engine() -> Any:
    # JITLink maps an object as one block. The default linker maps each section apart, and aborts the process if code
    # and constants land more than 2 GiB from each other.
    engine = _llvm().create_lljit_compiler(_target_machine(host_machine()), use_jit_link=True, suppress_errors=True)
    # Workers may still be running its code while Python shuts down, so it is never disposed of.
    engine._owned = True
    return engine


def link(code: bytes, exports: Iterable[str], imports: Mapping[str, int] = {}) -> dict[str, int]:
    """Loads object code for the rest of the process's life. The result maps each export to its address."""
    with without_forks(), _lock:
        builder = _llvm().JITLibraryBuilder().add_object_img(code).add_current_process()
        names = list(exports)
        for name in names:
            builder.export_symbol(name)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        try:
            library = builder.link(_engine(), f"tegula{next(_libraries)}")
        except RuntimeError as error:
            raise FormatError(f"the kernel's machine code cannot be loaded ({error}). Compile it again.") from None
        addresses = {name: library[name] for name in names}
        library.detach()
        return addresses
