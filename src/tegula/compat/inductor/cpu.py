"""Fits Inductor's launches and block sizes, which are made for a GPU, to a CPU.

- A kernel pushes the interpreter out of the caches, so each Python function on the way to the next takes microseconds.
  Inductor's launcher would pass through three of Triton's interface. It calls the dispatcher itself instead.
- Inductor reduces columns 64 or fewer at a time, to fill a GPU. A CPU reads long runs of each row much faster.
"""

import operator
from types import ModuleType
from typing import Any

_BEFORE_ARGUMENTS = 9  # of what Triton's `run` takes: the grid's three sides, the stream, and five that are ignored
_WIDE_BLOCKS = ((128, 4), (1024, 1))  # columns and rows


def change_tuner(module: ModuleType) -> None:
    _launch_directly(module)
    _offer_wide_blocks(module)


def _launch_directly(module: ModuleType) -> None:
    generate_launcher = module.CompileResult._gen_launcher_code

    def generate_direct_launcher(result: Any, scope: dict[str, Any], parameters: list[str], passed: list[str]) -> Any:
        """The launcher ends in a call of the scope's `runner`, with the expressions that are passed."""
        if result.compile_meta["device_type"] == "cpu":
            scope["runner"] = operator.call
            scope |= result.kernel.launch_scope()
            sides = ", ".join(passed[:3])
            arguments = "".join(f"{each}, " for each in result.kernel.launch_arguments(passed[_BEFORE_ARGUMENTS:]))
            passed = ["_dispatcher.launch", f"({sides})", f"({arguments})", "{}"]
        return generate_launcher(result, scope, parameters, passed)

    module.CompileResult._gen_launcher_code = generate_direct_launcher


def _offer_wide_blocks(module: ModuleType) -> None:
    configs_for_a_gpu = module._reduction_configs

    def configs_with_wide_blocks(
        *, size_hints: dict[str, int], inductor_meta: Any, triton_meta: Any, **others: Any
    ) -> Any:
        configs = configs_for_a_gpu(
            size_hints=size_hints, inductor_meta=inductor_meta, triton_meta=triton_meta, **others
        )
        if triton_meta["device"].type != "cpu" or not _may_reduce_columns(size_hints, inductor_meta, triton_meta):
            return configs
        columns = size_hints["x"]
        blocks = [{"XBLOCK": min(width, columns), "R0_BLOCK": rows} for width, rows in _WIDE_BLOCKS]
        return [*configs, *(module.Config(block, num_warps=1, num_stages=1) for block in blocks)]

    vars(module).update(_reduction_configs=configs_with_wide_blocks)


def _may_reduce_columns(size_hints: dict[str, int], inductor_meta: Any, triton_meta: Any) -> bool:
    """Whether the kernel is a plain reduction of a matrix with many results, and not known to run along its rows."""
    if size_hints.keys() != {"x", "r0_"} or triton_meta.get("native_matmul") or "combo_grid_meta" in inductor_meta:
        return False
    hint = getattr(inductor_meta.get("reduction_hint"), "name", None)
    return hint != "INNER" and size_hints["x"] >= _WIDE_BLOCKS[0][0]
