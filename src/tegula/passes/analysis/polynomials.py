"""Polynomials with integer coefficients, in a tile's coordinates and in values that algebra cannot see into.

`64 pid + axis0` has the terms {(pid,): 64, (axis0,): 1}. They are kept sorted, so equal polynomials have equal terms.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tegula.ir.nodes import Value


class Atom(NamedTuple):
    """A coordinate, a scalar, or an opaque tile."""

    number: int  # gives a stable order
    # The one axis of a coordinate. For an opaque tile, the axis that each of its own runs along, or -1 for a side of 1.
    axes: tuple[int, ...] = ()
    value: Value | None = None

    @property
    def varies(self) -> bool:
        return any(axis >= 0 for axis in self.axes)

    def __repr__(self) -> str:
        return f"{self.value.name or f'%{self.number}'}{list(self.axes) or ''}" if self.value else f"axis{self.axes[0]}"


def coordinate(axis: int) -> Atom:
    return Atom(-1, (axis,))


Monomial: TypeAlias = tuple[Atom, ...]  # sorted, with repeats for powers


class Polynomial:
    __slots__ = ("terms",)

    def __init__(self, terms: Iterable[tuple[Monomial, int]] = ()) -> None:
        summed: dict[Monomial, int] = {}
        for monomial, coefficient in terms:
            summed[monomial] = summed.get(monomial, 0) + coefficient
        self.terms: Mapping[Monomial, int] = {key: summed[key] for key in sorted(summed) if summed[key]}

    @staticmethod
    def of(value: "Polynomial | Atom | int") -> "Polynomial":
        if isinstance(value, Polynomial):
            return value
        return Polynomial([((value,), 1) if isinstance(value, Atom) else ((), value)])

    def __add__(self, other: "Polynomial | Atom | int") -> "Polynomial":
        return Polynomial([*self.terms.items(), *Polynomial.of(other).terms.items()])

    def __mul__(self, other: "Polynomial | Atom | int") -> "Polynomial":
        right = Polynomial.of(other).terms.items()
        return Polynomial((tuple(sorted(a + b)), x * y) for a, x in self.terms.items() for b, y in right)

    def __neg__(self) -> "Polynomial":
        return self * -1

    def __sub__(self, other: "Polynomial | Atom | int") -> "Polynomial":
        negated = ((atoms, -count) for atoms, count in Polynomial.of(other).terms.items())
        return Polynomial([*self.terms.items(), *negated])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial | int) and self.terms == Polynomial.of(other).terms

    def __hash__(self) -> int:
        return hash(tuple(self.terms.items()) if self.constant is None else self.constant)

    def __repr__(self) -> str:
        return " + ".join("*".join(map(repr, (count, *atoms))) for atoms, count in self.terms.items()) or "0"

    @property
    def constant(self) -> int | None:
        return None if any(self.terms) else self.terms.get((), 0)

    def atoms(self) -> Iterator[Atom]:
        return (atom for monomial in self.terms for atom in monomial)

    def part(self, holding: Callable[[Atom], bool]) -> "Polynomial":
        """The terms that hold such an atom."""
        return Polynomial(term for term in self.terms.items() if any(map(holding, term[0])))

    def replace(self, image: Callable[[Atom], "Polynomial | Atom | int"]) -> "Polynomial":
        terms: list[tuple[Monomial, int]] = []
        for monomial, coefficient in self.terms.items():
            products: list[tuple[Monomial, int]] = [((), coefficient)]
            for atom in monomial:
                factor = Polynomial.of(image(atom)).terms.items()
                products = [(a + b, x * y) for a, x in products for b, y in factor]
            terms += [(tuple(sorted(atoms)), count) for atoms, count in products]
        return Polynomial(terms)

    def renamed(self, axes: Sequence[int]) -> "Polynomial":
        """With `axes[i]` in the place of axis i."""

        def moved(atom: Atom) -> Atom:
            return Atom(atom.number, tuple(-1 if axis < 0 else axes[axis] for axis in atom.axes), atom.value)

        return Polynomial((tuple(sorted(map(moved, atoms))), count) for atoms, count in self.terms.items())

    def slope(self, axis: int) -> "Polynomial | None":
        """How much it grows with each step along the axis, if that is one scalar expression."""
        growth, rest = self.divide(Polynomial.of(coordinate(axis)))
        regular = not any(atom.varies for atom in growth.atoms()) and not any(axis in a.axes for a in rest.atoms())
        return growth if regular else None

    def divide(self, divisor: "Polynomial") -> "tuple[Polynomial, Polynomial]":
        """The terms that a one-term divisor goes into, divided by it, and the rest."""
        ((factors, scale),) = divisor.terms.items()
        quotient = []
        remainder = []
        for monomial, coefficient in self.terms.items():
            if coefficient % scale == 0 and all(monomial.count(atom) >= factors.count(atom) for atom in factors):
                rest = list(monomial)
                for atom in factors:
                    rest.remove(atom)
                quotient.append((tuple(rest), coefficient // scale))
            else:
                remainder.append((monomial, coefficient))
        return Polynomial(quotient), Polynomial(remainder)
