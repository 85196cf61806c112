"""Symbolic dimensions: an integer coefficient times a product of atoms.

An atom is a symbol, or an irreducible sum, quotient, minimum or maximum. Products are never
expanded, so exact division reduces to comparing factors. Equality is conservative: dimensions that
compare unequal may still be equal at run time.
"""

from collections.abc import Iterable
from functools import lru_cache
from math import gcd, prod
from typing import Any, Literal, NamedTuple

type AtomKind = Literal["symbol", "sum", "floordiv", "min", "max"]

SYMBOL_SIZE_ESTIMATE = 32
"""The value that cost models assume for a symbol."""


class Atom:
    """A factor of a dimension. `key` is a structural digest, so comparison takes constant time."""

    __slots__ = ("arguments", "depth", "is_non_negative", "key", "kind", "size_estimate")

    def __init__(
        self, kind: AtomKind, arguments: tuple[Any, ...], is_non_negative: bool, size_estimate: int
    ):
        from hashlib import blake2b

        self.kind = kind
        self.arguments = arguments
        self.is_non_negative = is_non_negative
        self.size_estimate = size_estimate
        self.depth: int = 1 + max(
            (
                get_expression_depth(argument)
                for argument in arguments
                if isinstance(argument, SymbolicDim)
            ),
            default=0,
        )
        argument_keys = [
            (argument.coefficient, [atom.key for atom in argument.atoms])
            if isinstance(argument, SymbolicDim)
            else argument
            for argument in arguments
        ]
        self.key: bytes = blake2b(repr((kind, argument_keys)).encode(), digest_size=16).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    def __hash__(self) -> int:
        return hash(self.key)


class SymbolicDim:
    """A dynamic dimension. Supports the arithmetic operators of `int`."""

    __slots__ = ("_hash", "atoms", "coefficient")

    def __init__(self, coefficient: int, atoms: tuple[Atom, ...]):
        self.coefficient = coefficient
        self.atoms = atoms
        self._hash = hash((coefficient, atoms))

    def __eq__(self, other: object) -> bool:
        return (
            type(other) is SymbolicDim
            and self._hash == other._hash
            and (self.coefficient, self.atoms) == (other.coefficient, other.atoms)
        )

    def __hash__(self) -> int:
        return self._hash

    def __str__(self) -> str:
        return "?"

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, SymbolicDim):
            atoms = tuple(sorted(self.atoms + other.atoms))
            return SymbolicDim(self.coefficient * other.coefficient, atoms)
        return self if other == 1 else make_monomial(self.coefficient * other, self.atoms)

    def __add__(self, other: Dim) -> Dim:
        return self if other == 0 else _add_dims_cached(self, other)

    __rmul__ = __mul__
    __radd__ = __add__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide_dims(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide_dims(other, self)


type Dim = int | SymbolicDim
type Shape = tuple[Dim, ...]


class Monomial(NamedTuple):
    coefficient: int
    atoms: tuple[Atom, ...]


def get_factors(dim: Dim) -> Monomial:
    return (
        Monomial(dim.coefficient, dim.atoms) if isinstance(dim, SymbolicDim) else Monomial(dim, ())
    )


def make_monomial(coefficient: int, atoms: tuple[Atom, ...]) -> Dim:
    return SymbolicDim(coefficient, atoms) if atoms and coefficient else coefficient


def _make_atomic_dim(
    kind: AtomKind, arguments: tuple[Any, ...], is_non_negative: bool, size_estimate: int
) -> SymbolicDim:
    return SymbolicDim(1, (Atom(kind, arguments, is_non_negative, size_estimate),))


def make_symbol(*identity: object, is_non_negative: bool = True) -> SymbolicDim:
    """Create a symbol. Symbols with equal `identity` are equal."""
    return _make_atomic_dim("symbol", identity, is_non_negative, SYMBOL_SIZE_ESTIMATE)


def multiply_dims(dims: Iterable[Dim]) -> Dim:
    product: Dim = 1
    for dim in dims:
        product = product * dim
    return product


def estimate_size(dim: Dim) -> int:
    if isinstance(dim, SymbolicDim):
        return dim.coefficient * prod(atom.size_estimate for atom in dim.atoms)
    return dim


def get_expression_depth(dim: SymbolicDim) -> int:
    return max(atom.depth for atom in dim.atoms)


def is_non_negative_dim(dim: Dim) -> bool:
    coefficient, atoms = get_factors(dim)
    return coefficient >= 0 and all(atom.is_non_negative for atom in atoms)


def divide_dims_exactly(dividend: Dim, divisor: Dim) -> Dim | None:
    """Return `dividend / divisor` if the division is exact for all symbol values, else None."""
    if isinstance(dividend, int):
        is_divisible = isinstance(divisor, int) and divisor != 0 and dividend % divisor == 0
        return dividend // divisor if is_divisible else None
    coefficient, atoms = get_factors(divisor)
    if coefficient == 0 or dividend.coefficient % coefficient:
        return None
    remaining_atoms = list(dividend.atoms)
    for atom in atoms:
        if atom not in remaining_atoms:
            return None
        remaining_atoms.remove(atom)
    return make_monomial(dividend.coefficient // coefficient, tuple(remaining_atoms))


def _get_terms(dim: Dim) -> tuple[Dim, ...]:
    if isinstance(dim, SymbolicDim) and len(dim.atoms) == 1 and dim.atoms[0].kind == "sum":
        return tuple(term * dim.coefficient for term in dim.atoms[0].arguments)
    return (dim,)


def add_dims(dims: Iterable[Dim]) -> Dim:
    coefficient_by_atoms: dict[tuple[Atom, ...], int] = {}
    for dim in dims:
        for coefficient, atoms in map(get_factors, _get_terms(dim)):
            coefficient_by_atoms[atoms] = coefficient_by_atoms.get(atoms, 0) + coefficient
    terms = sorted(
        (atoms, coefficient) for atoms, coefficient in coefficient_by_atoms.items() if coefficient
    )
    if len(terms) < 2:
        return make_monomial(terms[0][1], terms[0][0]) if terms else 0
    common_factor = gcd(*(coefficient for _, coefficient in terms))
    reduced_terms = tuple(
        make_monomial(coefficient // common_factor, atoms) for atoms, coefficient in terms
    )
    size_estimate = max(sum(map(estimate_size, reduced_terms)), 2)
    return (
        _make_atomic_dim(
            "sum", reduced_terms, all(map(is_non_negative_dim, reduced_terms)), size_estimate
        )
        * common_factor
    )


@lru_cache(maxsize=4096)
def _add_dims_cached(lhs: SymbolicDim, rhs: Dim) -> Dim:
    return add_dims((lhs, rhs))


@lru_cache(maxsize=4096)
def _floor_divide_dims(dividend: Dim, divisor: Dim) -> Dim:
    exact_quotient = divide_dims_exactly(dividend, divisor)
    if exact_quotient is not None:
        return exact_quotient
    quotient_terms: list[Dim] = []
    if isinstance(divisor, int) and divisor > 0:
        remainder_terms: list[Dim] = []
        for coefficient, atoms in map(get_factors, _get_terms(dividend)):
            quotient = coefficient // divisor if not atoms or coefficient % divisor == 0 else 0
            quotient_terms.append(make_monomial(quotient, atoms))
            remainder_terms.append(make_monomial(coefficient - quotient * divisor, atoms))
        dividend = add_dims(remainder_terms)
        if isinstance(dividend, int):
            return add_dims(quotient_terms)
        common_factor = gcd(dividend.coefficient, divisor)
        dividend, divisor = (
            SymbolicDim(dividend.coefficient // common_factor, dividend.atoms),
            divisor // common_factor,
        )
        if unnested_quotient := _unnest_quotient(dividend):
            numerator, inner_divisor = unnested_quotient
            return add_dims([*quotient_terms, numerator // (inner_divisor * divisor)])
    is_non_negative = is_non_negative_dim(dividend) and is_non_negative_dim(divisor)
    size_estimate = max(estimate_size(dividend) // max(estimate_size(divisor), 1), 2)
    return add_dims(
        [
            *quotient_terms,
            _make_atomic_dim("floordiv", (dividend, divisor), is_non_negative, size_estimate),
        ]
    )


def _unnest_quotient(dim: SymbolicDim) -> tuple[Dim, int] | None:
    """Rewrite `dim` as a (numerator, divisor) pair, so that nested floor divisions merge.

    Returns None unless `dim` is `numerator // divisor + offset` with a static divisor and offset.
    """
    *constant_terms, last_term = _get_terms(dim)
    coefficient, atoms = get_factors(last_term)
    if coefficient == 1 and len(atoms) == 1 and atoms[0].kind == "floordiv":
        numerator, divisor = atoms[0].arguments
        if (
            isinstance(divisor, int)
            and divisor > 0
            and all(type(term) is int for term in constant_terms)
        ):
            return numerator + add_dims(constant_terms) * divisor, divisor
    return None


def make_min_dim(lhs: Dim, rhs: Dim) -> Dim:
    if is_non_negative_dim(rhs - lhs):
        return lhs
    if is_non_negative_dim(lhs - rhs):
        return rhs
    is_non_negative = is_non_negative_dim(lhs) and is_non_negative_dim(rhs)
    return _make_atomic_dim(
        "min",
        (lhs, rhs),
        is_non_negative,
        max(min(estimate_size(lhs), estimate_size(rhs)), 2),
    )


def make_max_dim(lhs: Dim, rhs: Dim) -> Dim:
    if is_non_negative_dim(rhs - lhs):
        return rhs
    if is_non_negative_dim(lhs - rhs):
        return lhs
    is_non_negative = is_non_negative_dim(lhs) or is_non_negative_dim(rhs)
    return _make_atomic_dim(
        "max", (lhs, rhs), is_non_negative, max(estimate_size(lhs), estimate_size(rhs), 2)
    )


def convert_to_type_shape(shape: Iterable[Dim | None]) -> tuple[int | None, ...]:
    """Replace each symbolic dimension of `shape` with None."""
    return tuple([size if type(size) is int else None for size in shape])


def are_dims_known_unequal(lhs: Dim, rhs: Dim) -> bool:
    """Whether `lhs` and `rhs` are static and differ."""
    return isinstance(lhs, int) and isinstance(rhs, int) and lhs != rhs
