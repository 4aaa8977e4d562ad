"""The rarer math functions, one lane at a time in float64: from the C library, or built on it where it lacks them."""

import math
from collections.abc import Callable, Sequence

from tegula.backends.cpu.code import Function, Operand, Term, Variable

_ROOT_PI = math.sqrt(math.pi)


def by_lane(name: str, terms: Sequence[Term]) -> Term:
    code = terms[0].code
    kind = "i32" if name == "ilogb" else terms[0].kind

    def compute(*scalars: Term) -> Term:
        if name == "nextafter" and kind == "float":
            return code.call("nextafterf", scalars, kind)
        wide = [scalar.resize("double") if scalar.is_float else scalar for scalar in scalars]
        return code.call(name, wide, kind) if name == "ilogb" else _call(name, *wide).resize(kind)

    return code.each_lane(compute, terms, other=code.constant(0, kind))


def _call(name: str, first: Term, *others: Operand) -> Term:
    code = first.code
    if name in _BUILT:
        definition = _BUILT[name]
        name = f"tegula.{name}"
        if name not in code.module.functions:
            function = Function(code.module, name, ["double"], "double")
            function.finish(definition(*function.parameters))
    return code.call(name, [first, *map(first.like, others)], "double")


def _half_turns(x: Term) -> Term:
    """The same angle between -1 and 1, exactly."""
    return x - (x * 0.5).intrinsic("rint") * 2.0


def _sinpi(x: Term) -> Term:
    angle = _half_turns(x)
    folded = abs(angle).at_most(1.0 - abs(angle))
    return _call("sin", folded * math.pi).intrinsic("copysign", folded.equals(0.0).select(x, angle))


def _erfcx(x: Term) -> Term:
    square = x * x
    lost = (square < math.inf).select(x.intrinsic("fma", x, -square), 0.0)
    direct = _call("exp", square) * _call("erfc", x) * (lost.at_least(-0.5) + 1.0)
    series = x.like(1.0)
    for odd in range(17, 0, -2):
        series = 1.0 - series * (odd / 2) / square
    return (x > 25.0).select(series / _ROOT_PI / x, direct)


def _solve(start: Term, correction: Callable[[Term], Term]) -> Term:
    root = Variable(start)
    with start.code.loop(0, 7):
        root.set(root.get() + correction(root.get()))
    return root.get()


def _central_inverse(y: Term) -> Term:
    """erfinv by Newton's method, for |y| <= 1/2."""
    root = _solve(y * (_ROOT_PI / 2), lambda x: (y - _call("erf", x)) * _call("exp", x * x) * (_ROOT_PI / 2))
    return root.intrinsic("copysign", y)


def _tail_inverse(y: Term) -> Term:
    """erfcinv for y <= 1/2, by Newton's method on log erfc, which is nearly a parabola and never underflows."""
    goal = _call("log", y)

    def correction(x: Term) -> Term:
        scaled = _call("erfcx", x)
        return (_call("log", scaled) - x * x - goal) * scaled * (_ROOT_PI / 2)

    return y.equals(0.0).select(math.inf, _solve((-goal).intrinsic("sqrt"), correction))


def _inverse(central: Term, tail: Term) -> Term:
    """The x with erf(x) = central, given also the exact 1 - |central|."""

    def far() -> Term:
        return _tail_inverse(tail).intrinsic("copysign", central)

    return central.code.choose(abs(central) <= 0.5, lambda: _central_inverse(central), far, central)


def _normcdf(x: Term) -> Term:
    # In the far tail, rounding x / sqrt(2) would cost a thousand units in the last place. The slope puts that right.
    scaled = x * -math.sqrt(0.5)
    lost = x.intrinsic("fma", -math.sqrt(0.5), -scaled) + x * 4.833646656726457e-17
    factor = ((x < -1.0) & (x > -40.0)).select(1.0 - scaled * lost * 2.0, 1.0)
    return _call("erfc", scaled) * factor * 0.5


def _bessel(x: Term, order: int) -> Term:
    """The modified function of the first kind: its power series up to 20, and its asymptotic series beyond."""
    size = abs(x).at_most(720.0)
    near = size < 20.0
    term = Variable(x.like(1.0))
    total = Variable(x.like(1.0))
    with x.code.loop(1, 40) as count:
        k = count.convert("sitofp", "double")
        asymptotic = ((k * 2.0 - 1.0) * (k * 2.0 - 1.0) - 4.0 * order) / (k * 8.0 * size)
        term.set(term.get() * near.select(size * size * 0.25 / (k * (k + order)), asymptotic))
        total.set(total.get() + term.get())
    root = _call("exp", size * 0.5)  # exp(size) itself overflows before the result does
    far = total.get() * root / (size * (2 * math.pi)).intrinsic("sqrt") * root
    result = near.select(total.get() * size * 0.5 if order else total.get(), far)
    return result.intrinsic("copysign", x) if order else result


_BUILT: dict[str, Callable[[Term], Term]] = {
    "exp10": lambda x: _call("pow", x.like(10.0), x),
    "sinpi": _sinpi,
    "cospi": lambda x: _call("sin", (0.5 - abs(_half_turns(x))) * math.pi),
    "erfcx": _erfcx,
    "erfinv": lambda y: _inverse(y, 1.0 - abs(y)),
    "erfcinv": lambda y: _inverse(1.0 - y, y.at_most(2.0 - y)),
    "normcdf": _normcdf,
    "normcdfinv": lambda p: 0.0 - _call("erfcinv", p * 2.0) * math.sqrt(2),
    "cyl_bessel_i0": lambda x: _bessel(x, 0),
    "cyl_bessel_i1": lambda x: _bessel(x, 1),
}
