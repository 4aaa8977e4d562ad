"""The places where PyTorch needs more than Triton's interface, and is changed as each module is imported.

- It parses Triton's IR to learn which tensors a user's kernel writes. Tegula's own IR answers instead.
- It launches a user's kernel without the arguments that are left to their defaults.
- It reads a `tl.constexpr` that the traced function makes before that has a value.
- It clones a view that a user's kernel writes by reading its storage, which Inductor may never have computed.
- It drops a clone that a user's kernel takes beside the original, and the kernel then reads what it has written.
- It copies a user's kernel as text, and knows the names that the kernel needs by Triton's classes and modules.
- It fails obscurely on some strings as arguments, and on configurations that set different parameters.
- Its tuner lets the trials of a user's kernel change the arguments, where Tegula's own tuner does not.
- It logs a traceback for each configuration of a kernel that has a mistake.
- On a CPU it offers C++ templates that cannot join Triton's kernels, and cannot time a fusion.
- AOTInductor takes the machine code away to launch it from C++, which is refused.

`compiles` and `cpu` have the changes that only save time.
"""

import logging
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

from tegula import language
from tegula.compat.imports import Changes, change_on_import
from tegula.compat.inductor import compiles, cpu
from tegula.compat.standalone import standalone_source
from tegula.errors import CompilationError, TegulaError
from tegula.language.constants import unwrap
from tegula.runtime import tracers
from tegula.runtime.descriptors import TensorDescriptor
from tegula.runtime.jit import JITFunction

_UNQUOTABLE = re.compile(r"['\r\n\0]|\\$")  # what cannot stand between the quotes of r''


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


def _omitted_defaults(kernel: Any, positional: int, keywords: Iterable[str]) -> dict[str, Any]:
    """The defaults of the parameters that neither the call nor a tuner or a heuristic gives."""
    given = set(keywords)
    while not isinstance(kernel, JITFunction):
        given.update(getattr(kernel, "values", ()))
        given.update(*(config.all_kwargs() for config in getattr(kernel, "configs", ())))
        kernel = kernel.fn
    omitted = [parameter for parameter in kernel.params[positional:] if parameter.name not in given]
    return {parameter.name: unwrap(parameter.default) for parameter in omitted if parameter.has_default}


def _pass_defaults(module: ModuleType) -> None:
    call = module.TritonHOPifier.call_triton_kernel

    def call_with_defaults(self: Any, launch: Any, arguments: Any, keywords: Any, tracer: Any) -> Any:
        defaults = _omitted_defaults(launch.kernel, len(arguments), keywords)
        if tracer is not None:  # Dynamo, and not the tracer of a `triton_op`
            from torch._dynamo.variables import VariableTracker

            defaults = {name: VariableTracker.build(tracer, value) for name, value in defaults.items()}
        return call(self, launch, arguments, {**keywords, **defaults}, tracer)

    module.TritonHOPifier.call_triton_kernel = call_with_defaults


def _make_constants_at_once(module: ModuleType) -> None:
    construct = module.UserDefinedClassVariable.call_function

    def construct_whole(variable: Any, tracer: Any, arguments: Any, keywords: Any) -> Any:
        given = [*arguments, *keywords.values()] if variable.value is language.constexpr else []
        if len(given) == 1 and given[0].is_python_constant():
            return module.UserDefinedObjectVariable(language.constexpr(given[0].as_python_constant()))
        return construct(variable, tracer, arguments, keywords)

    module.UserDefinedClassVariable.call_function = construct_whole


def _clone_views_by_element(module: ModuleType) -> None:
    clone_storage = module.clone_preserve_strides

    def clone(tensor: Any) -> Any:
        import torch
        from torch._prims_common import compute_required_storage_length
        from torch.fx.experimental.symbolic_shapes import statically_known_true as is_known

        span = compute_required_storage_length(tensor.shape, tensor.stride(), tensor.storage_offset())
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        is_expanded = any(is_known(stride == 0) and not is_known(size == 1) for size, stride in axes)
        if is_known(span == tensor.numel()) or is_expanded:  # `copy_` refuses an expanded tensor
            return clone_storage(tensor)
        copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
        return copy.copy_(tensor)

    vars(module).update(clone_preserve_strides=clone)


def _keep_kernels_copies(module: ModuleType) -> None:
    remove = module.remove_noop_ops

    def is_users_kernel(node: Any) -> bool:
        return getattr(node.target, "__name__", "") == "triton_kernel_wrapper_functional"

    def remove_others(graph: Any) -> None:
        storage_of = module.get_node_storage
        passed = {storage_of(each) for node in filter(is_users_kernel, graph.nodes) for each in node.all_input_nodes}
        noops = (node for node in graph.nodes if node.target in module.noop_registry)
        hidden = {node: node.target for node in noops if storage_of(node) in passed}
        for node, target in hidden.items():
            node.target = partial(target)  # which is in no registry
        remove(graph)
        for node, target in hidden.items():
            node.target = target

    vars(module).update(remove_noop_ops=remove_others)


def _change_users_kernels(module: ModuleType) -> None:
    _replace_write_analysis(module)
    _pass_defaults(module)
    _clone_views_by_element(module)


def _refuse_export(*arguments: Any, **keywords: Any) -> NoReturn:
    raise TegulaError(
        "AOTInductor and Inductor's cpp_wrapper launch kernels from C++ as Triton would, which Tegula's kernels do not "
        "allow. Use torch.compile with its default wrapper, or export the model without the alias."
    )


def _refuse_unpassable(kernel: JITFunction, configs: Sequence[Any], arguments: Mapping[str, Any]) -> None:
    for parameter in kernel.params:
        # Inductor launches all configurations with the same arguments, and so cannot give one of them a default.
        if len({parameter.name in config.kwargs for config in configs}) > 1:
            raise TegulaError(
                f"only some configurations of {kernel.__name__} set {parameter.name}. Inductor needs it in all of them."
            )
        value = arguments.get(parameter.name)
        if isinstance(value, str) and (not parameter.is_constexpr or _UNQUOTABLE.search(value)):
            raise TegulaError(
                f"Inductor cannot pass {parameter.name}={value!r} to {kernel.__name__}. A string must go to a "
                "tl.constexpr parameter, and have no single quote, line break or final backslash."
            )


def _change_code_generator(module: ModuleType) -> None:
    define = module.PythonWrapperCodegen.define_user_defined_triton_kernel
    generate_call = module.PythonWrapperCodegen.generate_kernel_call

    def generate_python_call(wrapper: Any, *arguments: Any, triton: bool = True, **keywords: Any) -> Any:
        if triton and module.V.graph.cpp_wrapper:
            _refuse_export()
        return generate_call(wrapper, *arguments, triton=triton, **keywords)

    def check_and_define(wrapper: Any, kernel: Any, configs: Any, arguments: Any, *others: Any, **keywords: Any) -> Any:
        _refuse_unpassable(kernel, configs or (), arguments)
        return define(wrapper, kernel, configs, arguments, *others, **keywords)

    def copy(kernel: Any, epilogue_fusion: None = None) -> str:  # the write analysis permits no fusion
        return standalone_source(kernel)

    module.PythonWrapperCodegen.generate_kernel_call = generate_python_call
    module.PythonWrapperCodegen.define_user_defined_triton_kernel = check_and_define
    vars(module).update(user_defined_triton_kernel_transitive_closure_source_code=copy)


def _written_storages(tuner: Any, arguments: Sequence[Any]) -> list[Any]:
    written = set().union(*(result.kernel.written for result in tuner.compile_results))
    names = [parameter.name for parameter in tuner.fn.params if not parameter.is_constexpr]
    values = [value for name, value in zip(names, arguments, strict=False) if name in written]
    return [(value.base if isinstance(value, TensorDescriptor) else value).untyped_storage() for value in values]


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
    module.CachingAutotuner.bench = bench_and_restore
    module.CachingAutotuner.save_gpu_kernel = _refuse_export
    module.CachingAutotuner.save_cpu_kernel = _refuse_export
    compiles.change_tuner(module)
    cpu.change_tuner(module)


def _change_cpu_interface(module: ModuleType) -> None:
    """To time a fusion, Inductor selects the device, which PyTorch has left unwritten for a CPU."""
    module.CpuInterface.device = nullcontext


def _change_cpu_streams(module: ModuleType) -> None:
    """To time a fusion, Inductor pastes this text into indented code, so it must be one line."""
    module.CpuDeviceOpOverrides.import_get_raw_stream_as = lambda overrides, name: f"{name} = lambda device: 0"


def _change_cpp_templates(module: ModuleType) -> None:
    generate = module.CppTemplate.generate

    def generate_unless_triton(template: Any, **keywords: Any) -> Any:
        from torch._inductor import config

        if config.cpu_backend != "triton":
            return generate(template, **keywords)
        if template.name == "flex_attention":  # which has no other candidate
            raise TegulaError(
                "on a CPU, PyTorch has FlexAttention only in C++, which cannot be used with cpu_backend = 'triton'. "
                "Compile it with options={'cpu_backend': 'cpp'}, or use tegula.ops.attention."
            )
        raise NotImplementedError("a C++ template cannot join Triton's kernels")  # Inductor drops the candidate

    module.CppTemplate.generate = generate_unless_triton


def _refuse_late_alias(*arguments: Any, **keywords: Any) -> NoReturn:
    raise TegulaError(
        "PyTorch's compiler was imported before the alias was installed, and has concluded that there is no Triton. "
        "Call tegula.compat.install() before other imports, or start the program with `tegula run`."
    )


def _refuse_in_constructor(name: str, module: ModuleType) -> None:
    getattr(module, name).__init__ = _refuse_late_alias


_CHANGES: Changes = {
    "torch._dynamo.device_interface": _change_cpu_interface,
    "torch._dynamo.variables.user_defined": _make_constants_at_once,
    "torch._higher_order_ops.triton_kernel_wrap": _change_users_kernels,
    "torch._inductor.async_compile": compiles.change_pool,
    "torch._inductor.codegen.cpp_template": _change_cpp_templates,
    "torch._inductor.codegen.cpu_device_op_overrides": _change_cpu_streams,
    "torch._inductor.codegen.triton": compiles.change_kernel_generator,
    "torch._inductor.codegen.wrapper": _change_code_generator,
    "torch._inductor.fx_passes.post_grad": _keep_kernels_copies,
    "torch._inductor.runtime.triton_heuristics": _change_tuner,
}

# Only for a PyTorch that has missed the alias. A GPU's graph reaches the first class, and a CPU's the second.
_REFUSALS: Changes = {
    "torch._inductor.exc": partial(_refuse_in_constructor, "TritonMissing"),
    "torch._inductor.codegen.triton": partial(_refuse_in_constructor, "TritonScheduling"),
}


def adapt_pytorch() -> None:
    """Imports nothing of PyTorch's, which a program may never use."""
    if compiles.forks_compile_workers():
        compiles.prepare_for_forking()
    probe = getattr(sys.modules.get("torch.utils._triton"), "has_triton_package", None)
    is_late = probe is not None and probe.cache_info().currsize > 0 and not probe()
    change_on_import(_REFUSALS if is_late else _CHANGES)
