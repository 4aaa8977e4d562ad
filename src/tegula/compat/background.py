"""`triton.AsyncCompileMode`: inside it, `warmup` compiles on an executor's threads and returns at once."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, Self

from tegula.errors import LaunchError
from tegula.runtime.compile.compiled import CompiledKernel
from tegula.runtime.launch.interface import REQUEST


class FutureKernel:
    """A kernel that is being compiled. Using it waits for it."""

    def __init__(self, future: Future[CompiledKernel]) -> None:
        self.future = future

    def result(self, ignore_errors: bool = False) -> CompiledKernel | None:
        return None if ignore_errors and self.future.exception() else self.future.result()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.future.result(), name)

    def __getitem__(self, grid: Any) -> Callable[..., CompiledKernel]:
        return self.future.result()[grid]


class AsyncCompileMode:
    """Leaving it waits for every kernel, and raises the first error unless `ignore_errors` is set."""

    def __init__(self, executor: Executor, *, ignore_errors: bool = False) -> None:
        self.executor = executor
        self.ignore_errors = ignore_errors
        self._kernels: list[FutureKernel] = []

    def _submit(self, compile: Callable[[], CompiledKernel]) -> FutureKernel:
        self._kernels.append(FutureKernel(self.executor.submit(compile)))
        return self._kernels[-1]

    def __enter__(self) -> Self:
        if REQUEST.submit:
            raise LaunchError("another AsyncCompileMode is active in this thread")
        REQUEST.submit = self._submit
        return self

    def __exit__(self, *failure: object) -> None:
        REQUEST.submit = None
        kernels = self._kernels
        self._kernels = []
        for kernel in kernels:
            kernel.result(self.ignore_errors)
