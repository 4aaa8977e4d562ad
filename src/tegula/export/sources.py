"""Writes the C that repeats a recording's launches, and gathers the machine code that it calls.

Each launch becomes a block that lists its arguments and chooses between two variants of its kernel:

    {
        int32_t grid[] = {32, 1, 1};
        int64_t a[] = {at[0] + 0, at[2] + 0, 4096};         // `at` holds where each region starts
        if (a[0] % 16 == 0 && a[1] % 16 == 0) TEGULA_TRY(tegula_launch(call, 0, grid, a));
        else TEGULA_TRY(tegula_launch(call, 1, grid, a));   // needs no alignment and no guard
    }
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from typing import Any

from tegula.backends.artifact import Artifact
from tegula.backends.cpu.machine import AMX_REQUEST, MACHINES
from tegula.backends.cpu.native import object_code
from tegula.backends.cpu.pool import pool_text
from tegula.driver.cuda.description import Integers, encoding, function_attributes, launch_attributes
from tegula.driver.parameters import FIRST_ARGUMENT, parameters_of
from tegula.export import interface
from tegula.export.recording import RecordedCall, RecordedLaunch
from tegula.ir import recipes

_ALIGNMENT = 256
# Older compilers cannot ask for these. Every processor with AVX2 has the first two, and a grant of AMX shows the rest.
_IMPLIED_FLAGS = frozenset({"f16c", "movbe", "amx-tile", "amx-bf16", "amx-int8"})
_ESCAPES = [chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}" for byte in range(256)]


def _literal(text: str | bytes) -> str:
    data = text.encode(errors="replace") if isinstance(text, str) else text
    pieces = ("".join(map(_ESCAPES.__getitem__, data[at : at + 1024])) for at in range(0, len(data) or 1, 1024))
    return "\n".join(f'"{piece}"' for piece in pieces)


def _braces(items: Iterable[Any]) -> str:
    return "{" + (", ".join(str(int(item) if isinstance(item, bool) else item) for item in items) or "0") + "}"


class _Cpu:
    source = "cpu.c"

    def __init__(self, artifacts: Sequence[Artifact]) -> None:
        self.artifacts = artifacts
        machines = (MACHINES[artifact.resources["machine"]] for artifact in artifacts)
        self.machine = max(machines, key=lambda machine: len(machine.flags))
        tests = [f'__builtin_cpu_supports("{flag}")' for flag in sorted(self.machine.flags - _IMPLIED_FLAGS)]
        if self.machine.has_amx:
            tests.append(f"!syscall{AMX_REQUEST}")
        self.macros = {"PROCESSOR": _literal(self.machine.name), "SUPPORTED": " && ".join(tests) or "1"}

    def objects(self) -> dict[str, bytes]:
        # The variants of a kernel share one symbol, so each is compiled again under its number.
        texts = {"pool.o": pool_text(self.machine)}
        for number, artifact in enumerate(self.artifacts):
            symbol = rf"@{re.escape(artifact.symbol)}\("
            texts[f"kernel{number}.o"] = re.sub(symbol, f"@tegula_code_{number}(", artifact.asm["llvm"])
        return {name: object_code(text, self.machine) for name, text in texts.items()}

    def kernel(self, number: int, artifact: Artifact) -> tuple[str, str]:
        """What a kernel's row of the table refers to, and the row."""
        code = f"tegula_code_{number}"
        messages = f"tegula_messages_{number}"
        texts = _braces(map(_literal, artifact.messages))
        row = [code, len(artifact.arguments), artifact.resources["scratch"], artifact.resources["work"], messages]
        return f"extern tegula_code {code};\nstatic const char *const {messages}[] = {texts};", _braces(row)

    def launch(self, number: int, artifact: Artifact, names: list[str], grid: list[str]) -> Iterator[str]:
        yield f"TEGULA_TRY(tegula_launch(call, {number}, grid, a));"


class _Cuda:
    source = "cuda.c"

    def __init__(self, artifacts: Sequence[Artifact]) -> None:
        self.macros = {"PROCESSOR": _literal(artifacts[0].target)}

    def objects(self) -> dict[str, bytes]:
        return {}

    def kernel(self, number: int, artifact: Artifact) -> tuple[str, str]:
        launch = artifact.cuda
        cubin = f"tegula_cubin_{number}"
        assert launch is not None
        portable = artifact.target[-1].isdecimal() and "ptx" in artifact.asm
        code = [_literal(artifact.symbol), cubin, _literal(artifact.asm["ptx"]) if portable else "NULL"]
        counts = [len(artifact.arguments), len(launch.tensor_maps)]
        row = [*code, *counts, launch.threads, launch.shared_bytes, launch.cluster, launch.persistent]
        row += [*_attributes(function_attributes(launch)), *_attributes(launch_attributes(launch))]
        return f"static _Alignas(64) const char {cubin}[] = {_literal(artifact.code)};", _braces(row)

    def launch(self, number: int, artifact: Artifact, names: list[str], grid: list[str]) -> Iterator[str]:
        def spelled(argument: recipes.Recipe | Integers) -> str:
            if isinstance(argument, Integers):
                return f"(int{argument.bits}_t[]){_braces(map(spelled, argument.items))}"
            return recipes.spell(argument, names, grid, c=True)

        maps = artifact.cuda.tensor_maps if artifact.cuda else ()
        yield f"_Alignas(128) tegula_map maps[{len(maps) or 1}];"
        for index, (function, arguments) in enumerate(map(encoding, maps)):
            yield f"TEGULA_CUDA({function}, maps[{index}], {', '.join(map(spelled, arguments))});"
        yield f"TEGULA_TRY(tegula_launch(call, {number}, grid, a, maps));"


def _attributes(values: dict[int, int]) -> tuple[int, str]:
    """How many there are, and a pointer to them."""
    rows = _braces(_braces([number, _braces([value])]) for number, value in values.items())
    return len(values), f"(struct tegula_attribute[]){rows}" if values else "NULL"


def _variants(step: RecordedLaunch, recording: RecordedCall) -> tuple[dict[int, int], list[Artifact]]:
    """The alignment that the fastest variant assumes of the caller's pointers, and the variants from the fastest."""
    compiled = step.launch.compiled
    leaves = [leaf for slot in compiled.slots for leaf in slot.leaves]
    given = [index for index, (region, _) in step.places.items() if recording.regions[region].public]
    aligned = {index: leaves[index].divisor for index in given if leaves[index].divisor > 1}
    if not aligned and not compiled.artifact.guards:
        return {}, [compiled.artifact]
    if compiled.from_text and compiled.program.kernel.stage != "tile":
        return aligned, [compiled.artifact]  # scheduled IR has its assumptions built in
    return aligned, [compiled.artifact, compiled.variant(general=True, aligned=False).artifact]


class _Library:
    def __init__(self, recording: RecordedCall) -> None:
        self.recording = recording
        self.variants = [_variants(step, recording) for step in recording.steps]
        self.artifacts = list({id(each): each for _, artifacts in self.variants for each in artifacts}.values())
        self.numbers = {id(artifact): number for number, artifact in enumerate(self.artifacts)}
        self.device = (_Cuda if self.artifacts[0].cuda else _Cpu)(self.artifacts)
        self.constants = bytearray()
        self.workspace_bytes = 0

    def _constant(self, contents: bytes, misalignment: int = 0) -> str:
        self.constants += bytes(-len(self.constants) % _ALIGNMENT + misalignment) + contents
        return f"call->constants + {len(self.constants) - len(contents)}"

    def _regions(self) -> Iterator[str]:
        """Places each region, at an address with the alignment that its kernels were compiled for, and fills it."""
        starts = []
        fills = []
        for number, region in enumerate(self.recording.regions):
            if region.public:
                starts.append(f"tegula_start(&arrays[{number}])")
            elif not region.written:
                starts.append(self._constant(region.initial or b"", region.start % 16))
            else:
                self.workspace_bytes += -self.workspace_bytes % _ALIGNMENT + region.start % 16
                starts.append(f"call->workspace + {self.workspace_bytes}")
                self.workspace_bytes += region.size
            if region.written and region.initial:
                if region.initial.strip(b"\0"):
                    fills.append(f"tegula_copy(call, at[{number}], {self._constant(region.initial)}, {region.size})")
                else:
                    fills.append(f"tegula_zero(call, at[{number}], {region.size})")
        yield f"const int64_t at[] = {_braces(starts)};"
        yield from (f"TEGULA_TRY({fill});" for fill in fills)

    def _step(self, step: RecordedLaunch, aligned: dict[int, int], artifacts: list[Artifact]) -> Iterator[str]:
        launch = step.launch
        fastest = artifacts[0]
        names = [f"a[{index}]" for index in range(len(launch.numbers))]
        grid = [f"{side}LL" for side in launch.grid]
        word_of = parameters_of(fastest).convert
        values = [
            "at[{}] + {}".format(*step.places[index])
            if index in step.places
            else f"(int64_t){word_of(FIRST_ARGUMENT + index, number) % (1 << 64)}ULL"
            for index, number in enumerate(launch.numbers)
        ]
        conditions = [f"a[{index}] % {divisor} == 0" for index, divisor in aligned.items()]
        conditions += [recipes.spell(guard.condition, names, grid, c=True) for guard in fastest.guards]
        calls = [" ".join(self.device.launch(self.numbers[id(each)], each, names, grid)) for each in artifacts]
        refusal = _literal(f"{launch.compiled.name} was scheduled for arrays that are aligned as its examples were")
        calls.append(f'return tegula_fail(TEGULA_INVALID_ARGUMENT, "%s", {refusal});')
        yield "{"
        yield f"    int32_t grid[] = {_braces(launch.grid)};"
        yield f"    int64_t a[] = {_braces(values)};"
        yield f"    if ({' && '.join(conditions) or 1}) {{ {calls[0]} }}"
        yield f"    else {{ {calls[1]} }}"
        yield "}"

    def source(self, name: str) -> str:
        body = list(self._regions())
        for step, (aligned, artifacts) in zip(self.recording.steps, self.variants, strict=True):
            body += self._step(step, aligned, artifacts)
        declarations, rows = zip(*(self.device.kernel(*pair) for pair in enumerate(self.artifacts)), strict=True)
        arrays = []
        parameters = []
        for number, (each, region) in enumerate(interface.parameters(self.recording).items()):
            extent = [region.start - region.view.address, region.size, region.view.element.size]
            arrays.append(_braces([_literal(each), f"array_{number}", *extent, region.written]))
            parameters.append(f"{interface.pointer_type(region)}array_{number}, ")
        macros = {
            "PUBLIC(suffix)": f"{name}_##suffix",
            "NAME": name,
            "PARAMETERS": "".join(parameters) + "tegula_stream stream",
            "ARRAYS": _braces(arrays or ["{0}"]),
            "KERNELS": len(self.artifacts),
            "WORKSPACE_BYTES": self.workspace_bytes,
            "CONSTANT_BYTES": len(self.constants),
            **self.device.macros,
        }
        lines = [
            *(f"#define TEGULA_{macro} {value}" for macro, value in macros.items()),
            f'#include "{name}.h"\n#include "library.c"\n#include "{self.device.source}"',
            *declarations,
            f"static const struct tegula_kernel tegula_kernels[TEGULA_KERNELS] = {_braces(rows)};",
            f"static _Alignas(256) const char tegula_constants[] = {_literal(bytes(self.constants))};",
            "static tegula_status tegula_steps(const struct tegula_call *call, const struct tegula_array *arrays) {",
            *(f"    {line}" for line in body),
            "    return TEGULA_OK;\n}\n",
        ]
        return "\n".join(lines)


def library_files(name: str, recording: RecordedCall) -> dict[str, bytes]:
    """What the C compiler needs besides the header: exported.c, the files that it includes, and object code."""
    library = _Library(recording)
    files = {
        each: resources.files(__package__).joinpath(each).read_bytes() for each in ("library.c", library.device.source)
    }
    return files | library.device.objects() | {"exported.c": library.source(name).encode()}
