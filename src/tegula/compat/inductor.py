"""The places where PyTorch needs more than Triton's interface, and is changed as each module is imported.

- It parses Triton's IR to learn which tensors a user's kernel writes. Tegula's own IR answers instead.
- It copies a user's kernel as text, and knows the names that the kernel needs by Triton's classes and modules.
- Its tuner lets the trials of a user's kernel change the arguments, where Tegula's own tuner does not.
- It writes a template to one file for its workers and to another for itself, which would each be compiled.
- It compiles the smaller blocks of a reduction itself, one after another, where its workers could.
- It logs a traceback for each configuration of a kernel that has a mistake.
- AOTInductor takes the machine code away to launch it from C++, which is refused.
"""

import gc
import logging
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from tegula import language
from tegula.compat.imports import Changes, change_on_import
from tegula.compat.standalone import standalone_source
from tegula.errors import CompilationError, DeviceError, TegulaError
from tegula.language.source import SourceFunction
from tegula.runtime import tracers
from tegula.runtime.descriptors import TensorDescriptor


def _replace_write_analysis(module: ModuleType) -> None:
    # These import PyTorch's compiler, and so must wait until it calls them.
    def mutated(kernel: Any, arguments: Mapping[str, Any], descriptors: Mapping[str, Any]) -> list[str]:
        from tegula.compat.accesses import written_tensors

        return written_tensors(kernel, arguments, descriptors)

    def accessed(kernel: Any, arguments: Mapping[str, Any], descriptors: Mapping[str, Any]) -> Any:
        from tegula.compat.accesses import dependencies

        return module.TensorAccesses(dependencies(kernel, arguments, descriptors), can_fuse_epilogue=False)

    tracers.mark()  # PyTorch's compiler is being imported, and may meet a launch that no `kernel[grid]` has marked
    if hasattr(module, "identify_accessed_tensors"):
        vars(module).update(identify_accessed_tensors=accessed)
    else:  # as in PyTorch 2.11
        vars(module).update(identify_mutated_tensors=mutated)


def _refuse_export(*arguments: Any, **keywords: Any) -> NoReturn:
    raise TegulaError(
        "AOTInductor and Inductor's cpp_wrapper launch kernels from C++ as Triton would, which Tegula's kernels do not "
        "allow. Use torch.compile with its default wrapper, or export the model without the alias."
    )


def _change_code_generator(module: ModuleType) -> None:
    generate_call = module.PythonWrapperCodegen.generate_kernel_call

    def generate_python_call(wrapper: Any, *arguments: Any, triton: bool = True, **keywords: Any) -> Any:
        if triton and module.V.graph.cpp_wrapper:
            _refuse_export()
        return generate_call(wrapper, *arguments, triton=triton, **keywords)

    def copy(kernel: Any, epilogue_fusion: None = None) -> str:  # the write analysis permits no fusion
        return standalone_source(kernel)

    module.PythonWrapperCodegen.generate_kernel_call = generate_python_call
    vars(module).update(user_defined_triton_kernel_transitive_closure_source_code=copy)


def _written_storages(tuner: Any, arguments: Sequence[Any]) -> list[Any]:
    written = set().union(*(result.kernel.written for result in tuner.compile_results))
    names = [parameter.name for parameter in tuner.fn.params if not parameter.is_constexpr]
    values = [value for name, value in zip(names, arguments, strict=False) if name in written]
    return [(value.base if isinstance(value, TensorDescriptor) else value).untyped_storage() for value in values]


def _name_the_workers_file(kernel: SourceFunction) -> None:
    """The disk cache is keyed on IR, which names the files of a kernel and its helpers."""
    from torch._inductor.codecache import PyCodeCache

    own = kernel.file
    if not Path(own).exists():  # Inductor's cache has been emptied since, and with it the workers' file
        return
    _, workers = PyCodeCache.write(Path(own).read_text(encoding="utf-8"))
    for function in (kernel, *kernel.fn.__globals__.values()):
        if isinstance(function, SourceFunction) and function.file == own:
            function.file = workers


def _add_smaller_blocks(tuner: Any) -> None:
    """Inductor halves a reduction's block while it takes many registers, which Tegula can count without a GPU."""
    tuner._make_launchers = lambda: None  # a worker may not load code
    try:
        tuner._dynamic_scale_rblock()
    finally:
        del tuner._make_launchers


def _without_traceback(record: logging.LogRecord) -> bool:
    """Inductor logs a mistake in a kernel with the whole source and both compilers' frames. Its message says it all."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, CompilationError):
        record.msg = str(error)
        record.args = ()
        record.exc_info = None
    return True


def _change_tuner(module: ModuleType) -> None:
    generate_launcher = module.CompileResult._gen_launcher_code
    bench = module.CachingAutotuner.bench
    precompile = module.CachingAutotuner.precompile
    precompile_config = module.CachingAutotuner._precompile_config

    def precompile_all(tuner: Any, warm_cache_only: bool = False, *arguments: Any, **keywords: Any) -> None:
        precompile(tuner, warm_cache_only, *arguments, **keywords)
        if warm_cache_only:  # as a worker asks
            _add_smaller_blocks(tuner)

    def precompile_as_workers_do(tuner: Any, *arguments: Any, **keywords: Any) -> Any:
        if tuner.heuristic_type.name == "TEMPLATE":
            _name_the_workers_file(tuner.fn)
        return precompile_config(tuner, *arguments, **keywords)

    def generate_with_language(result: Any, scope: dict[str, Any], *arguments: Any, **keywords: Any) -> Any:
        scope["tl"] = language  # constants are pasted in as they print, and a type prints as `tl.float16`
        return generate_launcher(result, scope, *arguments, **keywords)

    def bench_and_restore(tuner: Any, launcher: Any, *arguments: Any, **keywords: Any) -> Any:
        # Inductor knows what its own kernels update, and gives them copies.
        storages = _written_storages(tuner, arguments) if tuner.custom_kernel else []
        copies = [storage.clone() for storage in storages]
        try:
            return bench(tuner, launcher, *arguments, **keywords)
        finally:
            for storage, copy in zip(storages, copies, strict=True):
                storage.copy_(copy)

    module.log.addFilter(_without_traceback)
    module.CompileResult._gen_launcher_code = generate_with_language
    module.CachingAutotuner.precompile = precompile_all
    module.CachingAutotuner._precompile_config = precompile_as_workers_do
    module.CachingAutotuner.bench = bench_and_restore
    module.CachingAutotuner.save_gpu_kernel = _refuse_export
    module.CachingAutotuner.save_cpu_kernel = _refuse_export


def _refuse_late_alias(*arguments: Any, **keywords: Any) -> NoReturn:
    raise TegulaError(
        "PyTorch's compiler was imported before the alias was installed, and has concluded that there is no Triton. "
        "Call tegula.compat.install() before other imports, or start the program with `tegula run`."
    )


def _refuse_in_constructor(name: str, module: ModuleType) -> None:
    getattr(module, name).__init__ = _refuse_late_alias


_CHANGES: Changes = {
    "torch._higher_order_ops.triton_kernel_wrap": _replace_write_analysis,
    "torch._inductor.codegen.wrapper": _change_code_generator,
    "torch._inductor.runtime.triton_heuristics": _change_tuner,
}

# Only for a PyTorch that has missed the alias. A GPU's graph reaches the first class, and a CPU's the second.
_REFUSALS: Changes = {
    "torch._inductor.exc": partial(_refuse_in_constructor, "TritonMissing"),
    "torch._inductor.codegen.triton": partial(_refuse_in_constructor, "TritonScheduling"),
}


def _forks_compile_workers() -> bool:
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    return script.parent.parts[-2:] == ("_inductor", "compile_worker")


def _prepare_for_forking() -> None:
    """Spares each of Inductor's compile workers what can be done once for all."""
    # A full collection in a worker would otherwise visit all of PyTorch's objects, and so copy their pages.
    os.register_at_fork(before=gc.freeze)
    if sys.modules["torch"].version.cuda:
        from tegula.backends.cuda import nvrtc

        with suppress(DeviceError):  # the first compile reports it
            nvrtc.version()


def adapt_pytorch() -> None:
    """Imports nothing of PyTorch's, which a program may never use."""
    if _forks_compile_workers():
        _prepare_for_forking()
    probe = getattr(sys.modules.get("torch.utils._triton"), "has_triton_package", None)
    is_late = probe is not None and probe.cache_info().currsize > 0 and not probe()
    change_on_import(_REFUSALS if is_late else _CHANGES)
