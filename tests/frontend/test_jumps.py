"""Random nests of loops, branches, `break`, `continue` and `return` do what Python does with the same text."""

import random
import runpy

import numpy as np
import pytest

import tegula
import tegula.language as tl

PROGRAM = """\
@jit
def function(a, b):
    trace = a
{body}
    return trace + b

@jit
def kernel(out):
    i = tl.program_id(0)
    tl.store(out + i, function(i % 3, i // 3))
"""


def statements(rng, depth, names, in_loop):
    """Each statement leaves its mark in `trace`, so one that is wrongly run or skipped changes the result."""
    lines = []
    for _ in range(rng.randint(1, 3)):
        name, fresh = rng.choice(names), f"v{rng.randrange(10**9)}"
        condition = f"(trace + {name}) % {rng.randint(2, 3)} == 0"
        kind = rng.choice(["mark", "local", "jump"] + ["if", "if", "loop", "while"] * (depth > 0))

        def inner(*new, loop=in_loop, names=names):
            return [f"    {line}" for line in statements(rng, depth - 1, [*names, *new], loop)]

        if kind == "mark":
            lines += [f"{rng.choice(['trace', 'trace', 'b'])} = (trace * 7 + {name} + {rng.randrange(9)}) % 10007"]
        elif kind == "local":
            lines += [f"{fresh} = trace % 11"]
            names = [*names, fresh]
        elif kind == "jump":
            jump = rng.choice([f"return trace + {name}"] + ["break", "continue"] * 2 * in_loop)
            lines += [jump] if rng.random() < 0.2 else [f"if {condition}:", f"    {jump}"]
        elif kind == "if":
            lines += [f"if {rng.choice([condition] * 4 + ['True', 'False'])}:", *inner(), f"    {fresh} = trace + 1"]
            lines += ["else:", *inner(), f"    {fresh} = b + 2"]
            names = [*names, fresh]
        elif kind == "loop":
            span = rng.choice(["range(a + 1)", "range(3)", "range(a + 3, 0, -2)", "range(a)", "tl.static_range(2)"])
            lines += [f"for {fresh} in {span}:", *inner(fresh, loop=True)]
        else:
            lines += [f"{fresh} = a * 0", f"while {fresh} < a + 1:", f"    {fresh} += 1", *inner(fresh, loop=True)]
        lines += ["trace = (trace * 3 + 1) % 10007"]
    return lines


@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
@pytest.mark.parametrize("seed", range(40))
def test_jumps_go_where_python_goes(backend, seed, tmp_path):
    body = "\n".join(f"    {line}" for line in statements(random.Random(seed), 3, ["a", "b"], False))
    path = tmp_path / "jumps.py"
    path.write_text(PROGRAM.format(body=body))
    python = runpy.run_path(str(path), {"jit": lambda fn: fn, "tl": type("tl", (), {"static_range": range})})
    out = np.zeros(12, np.int32)
    runpy.run_path(str(path), {"jit": tegula.jit, "tl": tl})["kernel"][(12,)](out)
    assert out.tolist() == [python["function"](i % 3, i // 3) for i in range(12)], body
