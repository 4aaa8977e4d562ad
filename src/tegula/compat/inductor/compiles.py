"""Keeps compiles out of the way of Inductor's main thread, whose time is what a user of `torch.compile` waits for.

Inductor hands each kernel to a worker process, goes on with the graph, and then waits for them all. Left to itself,

- the main thread compiles the kernels itself until the workers have started, which takes seconds;
- a worker compiles the candidates of its kernel one after another;
- the main thread compiles the smaller blocks of a reduction, which Triton cannot choose without a GPU;
- the main thread compiles each candidate again at its first launch, if two arguments turn out to share a storage;
- the main thread compiles Tegula's native functions at the second launch, when the workers are idle;
- a template is written to one file for the workers and to another for the main thread, and each is compiled.

NVRTC and LLVM run without the GIL, so threads can do much of what workers do.
"""

import contextvars
import gc
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from tegula.compat.compiler import SHARES_STORAGE
from tegula.errors import DeviceError
from tegula.language.source import SourceFunction
from tegula.runtime.devices import is_set


def change_tuner(module: ModuleType) -> None:
    precompile = module.CachingAutotuner.precompile
    precompile_candidates = module.CachingAutotuner._precompile_worker
    precompile_config = module.CachingAutotuner._precompile_config

    def precompile_all(tuner: Any, warm_cache_only: bool = False, *arguments: Any, **keywords: Any) -> None:
        precompile(tuner, warm_cache_only, *arguments, **keywords)
        if warm_cache_only:  # as a worker asks
            with _replaced(tuner, "_make_launchers", lambda: None):  # a worker may not load code
                tuner._dynamic_scale_rblock()

    def precompile_side_by_side(tuner: Any) -> None:
        threads = _threads_for(tuner)
        if threads < 2:
            precompile_candidates(tuner)
            return
        with ThreadPoolExecutor(threads) as pool:
            # PyTorch keeps its settings in context variables.
            futures = {
                id(config): pool.submit(contextvars.copy_context().run, tuner._precompile_config, config)
                for config in tuner.configs
            }
            # Inductor still decides, in its own order, which errors only drop a candidate.
            with _replaced(tuner, "_precompile_config", lambda config: futures[id(config)].result()):
                precompile_candidates(tuner)

    def precompile_as_workers_do(tuner: Any, *arguments: Any, **keywords: Any) -> Any:
        if tuner.heuristic_type.name == "TEMPLATE":
            _name_the_workers_file(tuner.fn)
        return precompile_config(tuner, *arguments, **keywords)

    module.CachingAutotuner.precompile = precompile_all
    module.CachingAutotuner._precompile_worker = precompile_side_by_side
    module.CachingAutotuner._precompile_config = precompile_as_workers_do


@contextmanager
def _replaced(owner: Any, method: str, stand_in: Callable[..., Any]) -> Iterator[None]:
    setattr(owner, method, stand_in)
    try:
        yield
    finally:
        delattr(owner, method)


def _allowed_threads() -> int:
    """TORCHINDUCTOR_COMPILE_THREADS, or what Inductor makes of the machine."""
    from torch._inductor.async_compile import get_compile_threads

    return int(get_compile_threads())


def _threads_for(tuner: Any) -> int:
    if tuner.compile_results or tuner.device_props.type != "cuda":  # LLVM compiles one kernel at a time
        return 0
    return min(len(tuner.configs or ()), _allowed_threads())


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


def change_kernel_generator(module: ModuleType) -> None:
    attributes_of = module.config_of

    def attributes_with_storages(arguments: Sequence[Any], **keywords: Any) -> Any:
        """The parts of a `cat` share a storage, as do the two pointers of an update in place."""
        attributes = attributes_of(arguments, **keywords)
        first_in: dict[str, int] = {}
        for index, argument in enumerate(arguments):
            if isinstance(argument, module.TensorArg):
                first = first_in.setdefault(_owner_of(argument.buffer, module.V.graph), index)
                if first != index:
                    attributes.setdefault((index,), []).append([SHARES_STORAGE, first])
        return attributes

    vars(module).update(config_of=attributes_with_storages)


def _owner_of(buffer: str, graph: Any) -> str:
    """The name of the buffer whose storage this one lies in. A wrong answer is safe, since a launch checks."""
    from torch._inductor.ir import NonOwningLayout

    layout = getattr(graph.name_to_buffer.get(buffer), "layout", None)
    return _owner_of(layout.view.get_name(), graph) if isinstance(layout, NonOwningLayout) else buffer


def change_pool(module: ModuleType) -> None:
    compile_kernel = module.AsyncCompile.triton
    native_jobs: list[Any] = []

    def compile_on_a_thread(compiler: Any, name: str, source: str, *arguments: Any, **keywords: Any) -> Any:
        tuner = module._load_triton_kernel_from_source(name, source)
        job = _threads(os.getpid()).submit(contextvars.copy_context().run, _precompile_once, tuner)

        def finish() -> Any:
            """Inductor finds the same tuner, and has only its code to load."""
            job.result()
            with _replaced(compiler, "use_process_pool", lambda: False):
                return compile_kernel(compiler, name, source, *arguments, **keywords)

        return module.LambdaFuture(finish, job)

    def compile_aside(compiler: Any, kernel_name: str, source_code: str, *arguments: Any, **keywords: Any) -> Any:
        if _allowed_threads() < 2 or is_set("TRITON_INTERPRET", "0") or module.CompiledTritonKernels.get(source_code):
            return compile_kernel(compiler, kernel_name, source_code, *arguments, **keywords)
        has_workers = compiler.use_process_pool()
        start = compile_kernel if has_workers else compile_on_a_thread
        future = start(compiler, kernel_name, source_code, *arguments, **keywords)
        if not native_jobs:  # if the job fails, the second launch compiles them as usual
            pool = compiler.process_pool() if has_workers else _threads(os.getpid())
            native_jobs.append(pool.submit(_compile_native_functions))
        return future

    module.AsyncCompile.triton = compile_aside


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's."""
    return ThreadPoolExecutor(_allowed_threads(), "tegula-compile")


def _precompile_once(tuner: Any) -> None:
    with tuner.lock:  # two graphs may ask for one kernel
        if not tuner.compile_results:
            tuner.precompile(warm_cache_only=True)


def _compile_native_functions() -> None:
    from tegula.driver import native
    from tegula.driver.cuda import launcher
    from tegula.runtime.launch import warm

    native.prepare(warm.launch)
    native.prepare(launcher.launch)


def forks_compile_workers() -> bool:
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    return script.parent.parts[-2:] == ("_inductor", "compile_worker")


def prepare_for_forking() -> None:
    """Spares each of Inductor's compile workers what can be done once for all."""
    # A full collection in a worker would otherwise visit all of PyTorch's objects, and so copy their pages.
    os.register_at_fork(before=gc.freeze)
    if sys.modules["torch"].version.cuda:
        from tegula.backends.cuda import nvrtc

        with suppress(DeviceError):  # the first compile reports it
            nvrtc.version()
