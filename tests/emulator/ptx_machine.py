"""Models of the PTX instructions that touch memory, other threads or the tensor cores. Each calls the runtime."""

import re
from collections.abc import Callable

from tests.emulator.instruction import FLOATS, INTEGERS, PAIRS, Instruction, local, type_name, width

# Memory is sequentially consistent and has no caches, so these change nothing.
_ORDERS = ("weak", "relaxed", "acquire", "release", "acq_rel", "sc", "cta", "cluster", "gpu", "sys")
_CACHING = ("nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "L1::.*", "L2::(evict_.*|\\d+B)")
_ALIGNED = ("sync", "aligned")
_ATOMICS = ("add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec")
_OPERAND_TYPES = ("f16", "bf16", "tf32", "e4m3", "e5m2", "s8", "u8")
_SPACES = {"": "GENERIC", "global": "GLOBAL", "shared": "SHARED", "shared::cta": "SHARED", "shared::cluster": "CLUSTER"}


def _place(op: Instruction, operand: str) -> tuple[str, str]:
    space = _SPACES[op.take("global", "shared(::cta|::cluster)?")]
    return f"emu::{space}", op.address(operand, "u32" if space in ("SHARED", "CLUSTER") else "u64")


def _shared(op: Instruction, operand: str) -> str:
    if op.take("shared(::cta|::cluster)?"):
        return op.address(operand, "u32")
    return f"emu::shared_address((void*){op.address(operand, 'u64')})"


def _drop_hints(op: Instruction) -> None:
    op.ignore(*_ORDERS, *_CACHING)
    if op.take("L2::cache_hint"):
        op.operands.pop()


def _vector(op: Instruction, operand: str, kind: str, address: str) -> tuple[list[tuple[str, str]], str]:
    """Each element with its address, and the statements that must come before their accesses."""
    elements, size = op.elements(operand), width(kind) // 8
    if len(elements) != int((op.take("v[248]") or "v1")[1]):
        raise op.unknown("the vector has the wrong number of elements")
    prologue = f"const emu::u64 emu_at = {address};"
    if len(elements) > 1:
        prologue += f" emu::check_aligned(emu_at, {size * len(elements)});"
    return [(element, f"emu_at + {i * size}") for i, element in enumerate(elements)], prologue


def _load(op: Instruction) -> str:
    polls = bool(op.take("volatile", "relaxed", "acquire", "cv"))
    _drop_hints(op)
    kind, (target, source) = op.need(*INTEGERS, *FLOATS, *PAIRS), op.operands
    space, address = _place(op, source)
    elements, code = _vector(op, target, kind, address)
    extend = f"(emu::{kind})" if kind[0] == "s" else ""
    for i, (element, at) in enumerate(elements):
        code += op.write(element, f"{extend}emu::load({space}, {at}, {width(kind) // 8}, {int(polls and i == 0)})")
    return code


def _store(op: Instruction) -> str:
    op.ignore("volatile")
    _drop_hints(op)
    kind, (target, source) = op.need(*INTEGERS, *FLOATS, *PAIRS), op.operands
    space, address = _place(op, target)
    elements, code = _vector(op, source, kind, address)
    return code + "".join(f"emu::store({space}, {at}, {width(kind) // 8}, {op.read(x, kind)});" for x, at in elements)


def _store_async(op: Instruction) -> str:
    op.ignore("weak")
    op.need("shared::cluster"), op.need("mbarrier::complete_tx::bytes")
    kind = op.need("b32", "b64")
    target, source, barrier = op.operands
    addresses = f"{op.address(target, 'u32')}, {op.address(barrier, 'u32')}"
    return f"emu::store_async({addresses}, {width(kind) // 8}, {op.read(source, kind)});"


def _atomic(op: Instruction) -> str:
    _drop_hints(op)
    op.ignore("noftz")
    operation, kind = op.need(*_ATOMICS), op.need(*INTEGERS, *FLOATS, *PAIRS)
    target, location, source, *replacement = op.operands if op.name == "atom" else ["_", *op.operands]
    space, address = _place(op, location)
    elements, code = _vector(op, source, kind, address)
    targets = ["_"] * len(elements) if target == "_" else op.elements(target)
    call = f"emu::atomic(emu::{operation.upper()}, {type_name(kind)}, {space}"
    for result, (element, at) in zip(targets, elements, strict=True):
        values = ", ".join(op.read(x, kind) for x in (element, *replacement))
        if kind in PAIRS:
            code += f"emu::check_aligned({at}, 4);"
            code += op.write(result, f"{call}, {at}, {values}) | {call}, {at} + 2, {values} >> 16) << 16")
        else:
            code += op.write(result, f"{call}, {at}, {values})")
    return code


def _convert_address(op: Instruction) -> str:
    inwards, shared = op.take("to"), op.need("global", "shared(::cta)?", "param") not in ("global", "param")
    op.need("u64", "u32")
    form = ("emu::shared_address((void*){})" if inwards else "emu::generic_address({})") if shared else "{}"
    return op.write(op.operands[0], form.format(op.read(op.operands[1])))


def _map_address(op: Instruction) -> str:
    op.need("shared::cluster"), op.need("u32", "u64")
    target, address, rank = op.operands
    return op.write(target, f"emu::peer_address({op.read(address)}, {op.read(rank)})")


def _nothing(op: Instruction) -> str:
    op.modifiers.clear()
    return ""


def _fence(op: Instruction) -> str:
    covers_shared = op.modifiers[:2] == ["proxy", "async"] and "global" not in op.modifiers
    return _nothing(op) + "emu::fence_async_proxy();" * covers_shared


def _call(function: str, *ignored: str) -> Callable[[Instruction], str]:
    def model(op: Instruction) -> str:
        op.ignore(*ignored)
        return f"emu::{function}({', '.join(op.read(x, 'u32') for x in op.operands)});"

    return model


def _branch(op: Instruction) -> str:
    op.ignore("uni")
    return f"goto {local(op.operands[0])};"


def _barrier(op: Instruction) -> str:
    op.ignore("cta", "aligned")
    action = op.need("sync", "arrive", "red")
    operands = op.operands[1:-1] if action == "red" else op.operands
    number, threads = (op.read(x, "u32") for x in [*operands, "0"][:2])
    if action != "red":
        return f"emu::barrier({number}, {threads}, {int(action == 'sync')});"
    op.need("pred", "u32")
    negate, test = {"popc": ("", ""), "or": ("", " != 0"), "and": ("!", " == 0")}[op.need("popc", "or", "and")]
    vote = negate + op.read(op.operands[-1], "pred")
    return op.write(op.operands[0], f"emu::barrier({number}, {threads}, true, {vote}){test}")


def _mbarrier(op: Instruction) -> str:
    op.ignore(*_ORDERS, "b64")
    action = op.need("init", "inval", "arrive", "expect_tx", "try_wait", "test_wait")
    space = "emu::CLUSTER" if "shared::cluster" in op.modifiers else "emu::SHARED"
    target, location, *rest = ["_", *op.operands] if action in ("init", "inval", "expect_tx") else op.operands
    address, values = _shared(op, location), [op.read(x, "u32") for x in rest]
    if action == "init":
        return f"emu::mbarrier_init({address}, {values[0]});"
    if action == "inval":
        return f"emu::mbarrier_invalidate({address});"
    if action.endswith("wait"):
        op.ignore("parity")  # the state that an arrival returns is the parity of its phase
        return op.write(target, f"emu::mbarrier_wait({address}, {values[0]})")
    code = ""
    if action == "expect_tx" or op.take("expect_tx"):
        code = f"emu::mbarrier_expect({space}, {address}, {values.pop(0)});"
    if action == "arrive":
        code += op.write(target, f"emu::mbarrier_arrive({space}, {address}, {values[0] if values else 1})")
    return code


def _shuffle(op: Instruction) -> str:
    op.need("b32")
    kind = op.need("idx", "up", "down", "bfly").upper()
    target, in_range, *_ = [*map(str.strip, op.operands[0].split("|")), "_"]
    value, lane, clamp, mask = (op.read(x, "u32") for x in op.operands[1:])
    call = f"emu::shuffle(emu::{kind}, {mask}, {value}, {lane}, {clamp}, &emu_in_range)"
    return f"bool emu_in_range; {op.write(target, call)} {op.write(in_range, 'emu_in_range')}"


def _vote(op: Instruction) -> str:
    op.need("pred", "b32")
    target, vote, mask = op.operands
    ayes, noes = (f"emu::ballot({op.read(mask)}, {negate}{op.read(vote, 'pred')})" for negate in ("", "!"))
    forms = {"ballot": ayes, "any": f"{ayes} != 0", "all": f"!{noes}", "uni": f"!{ayes} | !{noes}"}
    return op.write(target, forms[op.need(*forms)])


def _reduce(op: Instruction) -> str:
    operation, kind = op.need(*_ATOMICS[:6]).upper(), type_name(op.need("u32", "s32", "b32"))
    target, value, mask = op.operands
    return op.write(target, f"emu::reduce(emu::{operation}, {kind}, {op.read(mask)}, {op.read(value)})")


def _elect(op: Instruction) -> str:
    lane, chosen = map(str.strip, op.operands[0].split("|"))
    writes = op.write(lane, "emu_lane") + op.write(chosen, "emu_lane == emu::thread_rank() % 32")
    return f"const emu::u32 emu_lane = emu::elect({op.read(op.operands[1])}); {writes}"


def _set_registers(op: Instruction) -> str:
    op.ignore(*_ALIGNED, "u32")
    return f"emu::set_registers({op.read(op.operands[0])}, {int(op.need('inc', 'dec') == 'inc')});"


def _copy(op: Instruction) -> str:
    only_16 = op.need("ca", "cg") == "cg"
    _drop_hints(op)
    op.need("global")
    target, source, size, *given = op.operands
    if size.isdigit() and size not in (("16",) if only_16 else ("4", "8", "16")):
        raise op.unknown("cp.async.ca copies 4, 8 or 16 bytes, and cp.async.cg 16")
    wanted = op.read(given[0] if given else size, "u32")
    if given and given[0].lstrip("!") in op.scope.predicates:
        wanted = f"{op.read(given[0], 'pred')} ? 0 : {op.read(size)}"
    return f"emu::copy_async({_shared(op, target)}, {op.address(source, 'u64')}, {op.read(size)}, {wanted});"


def _tensor_copy(op: Instruction) -> str:
    _drop_hints(op)
    op.ignore("tile")
    rank = int(op.need("[1-5]d")[0])
    loads = op.need("global", "shared::(cta|cluster)") != "global"
    op.need("global" if loads else "shared::cta")
    tensor_map, coordinates = op.elements(op.operands[loads])
    at = [op.read(x, "s32") for x in op.elements(coordinates)]
    if len(at) != rank:
        raise op.unknown(f"it needs {rank} coordinates")
    shared = op.address(op.operands[not loads], "u32")
    if not loads:
        op.need("bulk_group")
        operation = op.need(*_ATOMICS).upper() if "reduce" in op.name else "EXCH"
        return f"emu::tensor_store({op.read(tensor_map)}, {shared}, emu::{operation}, {rank}, {', '.join(at)});"
    op.need("mbarrier::complete_tx::bytes")
    barrier, *rest = op.operands[2:]
    im2col = bool(op.take("im2col"))
    if im2col:
        at += [op.read(x, "s32") for x in op.elements(rest.pop(0))]
    blocks = op.read(rest.pop(0), "u16") if op.take("multicast::cluster") else -1
    arguments = shared, op.read(tensor_map), op.address(barrier, "u32"), blocks, rank, int(im2col), *at
    return f"emu::tensor_load({', '.join(map(str, arguments))});"


def _tensor_wait(op: Instruction) -> str:
    return f"emu::tensor_wait({op.read(op.operands[0])}, {int(bool(op.take('read')))});"


def _words(op: Instruction, operand: str, count: int) -> str:
    elements = op.elements(operand)
    if len(elements) != count:
        raise op.unknown(f"{operand} should have {count} registers")
    return f"emu::Words{{{{{', '.join(op.read(x, 'u32') for x in elements)}}}}}"


def _unpack_words(op: Instruction, operand: str, count: int, call: str) -> str:
    writes = (op.write(x, f"emu_words.at[{i}]") for i, x in zip(range(count), op.elements(operand), strict=True))
    return f"const emu::Words emu_words = {call}; {' '.join(writes)}"


def _move_matrices(op: Instruction) -> str:
    op.ignore(*_ALIGNED, "m8n8", "b16")
    count = int(op.need("x[124]")[1])
    form = f"{count}, {int(bool(op.take('trans')))}"
    first, second = op.operands
    if op.name == "stmatrix":
        return f"emu::store_matrices({_shared(op, first)}, {form}, {_words(op, second, count)});"
    return _unpack_words(op, first, count, f"emu::load_matrices({_shared(op, second)}, {form})")


def _product(op: Instruction, shapes: str) -> tuple[int, int, str, str, str]:
    """The N, the K, the operands' types and the mode of a tensor-core instruction."""
    op.ignore(*_ALIGNED)
    _, n, k = map(int, re.findall(r"\d+", op.need(shapes)))
    result = op.need("f32", "s32")
    a, b = op.need(*_OPERAND_TYPES), op.need(*_OPERAND_TYPES)
    if (result == "s32") != (a in INTEGERS) or (a != b and (width(a) > 8 or width(b) > 8)):
        raise op.unknown("these types do not go together")
    return n, k, a, b, "emu::SATFINITE" if op.take("satfinite") else "emu::RN"


def _mma_f64(op: Instruction) -> str:
    op.ignore(*_ALIGNED, "row", "col", "f64")
    m, _, k = map(int, re.findall(r"\d+", op.need("m8n8k4", "m16n8k(4|8|16)")))
    d, a, b, c = map(op.elements, op.operands)
    bands = m // 8
    if [len(d), len(a), len(b), len(c)] != [2 * bands, bands * k // 4, k // 4, 2 * bands]:
        raise op.unknown("the fragments have the wrong numbers of registers")
    code = ""
    for band in range(bands):
        sums = f"emu_sums{band}"
        code += f"emu::Doubles {sums} = {{{{{op.read(c[2 * band], 'f64')}, {op.read(c[2 * band + 1], 'f64')}}}}};"
        for x, y in zip(a[band::bands], b, strict=True):
            code += f"{sums} = emu::mma_f64({op.read(x, 'f64')}, {op.read(y, 'f64')}, {sums});"
    return code + "".join(op.write(x, f"emu_sums{i // 2}.at[{i % 2}]") for i, x in enumerate(d))


def _mma(op: Instruction) -> str:
    if "f64" in op.modifiers:
        return _mma_f64(op)
    _, k, a_type, b_type, mode = _product(op, r"m16n8k\d+")
    op.need("row"), op.need("col"), op.need("f32", "s32")
    if k * width(a_type) not in (128, 256):
        raise op.unknown(f"K cannot be {k} for .{a_type}")
    halves = k * width(a_type) // 128
    d, a, b, c = op.operands
    fragments = f"{_words(op, a, 2 * halves)}, {_words(op, b, halves)}, {_words(op, c, 4)}"
    return _unpack_words(op, d, 4, f"emu::mma({type_name(a_type)}, {type_name(b_type)}, {k}, {mode}, {fragments})")


def _wgmma(op: Instruction) -> str:
    n, k, a_type, b_type, mode = _product(op, r"m64n\d+k\d+")
    step = 16 if a_type in INTEGERS and n > 32 else 8
    if k * width(a_type) != 256 or n % step or not 8 <= n <= 256:
        raise op.unknown(f"there is no such shape for .{a_type}")
    d, a, b, accumulates, *options = op.operands
    in_registers = a.startswith("{")
    expected = 0 if a_type in INTEGERS else 2 if width(a_type) != 16 else 4 - in_registers
    if len(options) != expected:
        raise op.unknown(f"it takes {expected} operands after scale-d")
    values = [op.read(x, "s32") for x in options]
    scales, transposes = values[:2] or ["1", "1"], ["0", "0", *values[2:]][-2:]
    registers = op.elements(d)
    if len(registers) != n // 2 or not all(x in op.scope.operands for x in registers):
        raise op.unknown(f"the accumulator must be {n // 2} operands of the asm statement")
    op.scope.addressed.update(registers)
    form = [type_name(a_type), type_name(b_type), str(n), mode, str(int(in_registers)), op.read(accumulates, "pred")]
    form += [*scales, *transposes, "0" if in_registers else op.read(a), op.read(b)]
    addresses = ", ".join(f"&({op.scope.operands[x]})" for x in registers)
    return f"emu::wgmma({{{', '.join(form)}}}, {_words(op, a, 4) if in_registers else '{}'}, {addresses});"


MODELS: dict[str, Callable[[Instruction], str]] = {
    "ld": _load,
    "st": _store,
    "st.async": _store_async,
    "atom": _atomic,
    "red": _atomic,
    "cvta": _convert_address,
    "mapa": _map_address,
    "fence": _fence,
    **dict.fromkeys(("membar", "pmevent", "prefetch", "griddepcontrol", "cp.async.bulk.prefetch"), _nothing),
    "createpolicy": lambda op: _nothing(op) + op.write(op.operands[0], "0"),
    "bra": _branch,
    "trap": _call("trap"),
    "nanosleep.u32": lambda op: "emu::pause();",
    "bar": _barrier,
    "barrier": _barrier,
    "bar.warp.sync": _call("sync_warp"),
    "barrier.cluster.arrive": _call("cluster_arrive", "aligned", *_ORDERS),
    "barrier.cluster.wait": _call("cluster_wait", "aligned", *_ORDERS),
    "mbarrier": _mbarrier,
    "shfl.sync": _shuffle,
    "vote.sync": _vote,
    "redux.sync": _reduce,
    "elect.sync": _elect,
    "setmaxnreg": _set_registers,
    "cp.async": _copy,
    "cp.async.commit_group": _call("copy_commit"),
    "cp.async.wait_group": _call("copy_wait"),
    "cp.async.wait_all": lambda op: "emu::copy_commit(); emu::copy_wait(0);",
    "cp.async.bulk.tensor": _tensor_copy,
    "cp.reduce.async.bulk.tensor": _tensor_copy,
    "cp.async.bulk.commit_group": _call("tensor_commit"),
    "cp.async.bulk.wait_group": _tensor_wait,
    "ldmatrix": _move_matrices,
    "stmatrix": _move_matrices,
    "mma": _mma,
    "wgmma.mma_async": _wgmma,
    "wgmma.fence": _call("wgmma_fence", *_ALIGNED),
    "wgmma.commit_group": _call("wgmma_commit", *_ALIGNED),
    "wgmma.wait_group": _call("wgmma_wait", *_ALIGNED),
}
