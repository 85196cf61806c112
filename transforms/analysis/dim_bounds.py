"""Proofs that a symbolic dimension fits int32, assuming that every element count fits int32."""

import operator
from itertools import accumulate

from opt_tool.dialects.core.dims import Atom, Dim, Shape, get_factors

_MAX_INT32_CONSTANT = 2**24
"""The largest constant dimension that is assumed to fit int32."""
_MAX_INT32_FACTOR = 64
"""The largest constant factor for which a multiple of one dimension is assumed to fit int32."""


def _is_zero_or_one(atom: Atom) -> bool:
    return atom.kind == "min" and atom.is_non_negative and 1 in atom.arguments


class Int32DimBounds:
    """The products of symbols that are bounded by the element count of a recorded shape."""

    def __init__(self) -> None:
        self._max_coefficient_by_atoms: dict[tuple[Atom, ...], int] = {}
        self._recorded_shapes: set[Shape] = set()
        self._int32_atoms: set[Atom] = set()

    def fits_int32(self, dim: Dim) -> bool:
        """Whether `dim` and its subexpressions fit int32."""
        coefficient, atoms = get_factors(dim)
        factors = tuple(atom for atom in atoms if not _is_zero_or_one(atom))
        default_max_coefficient = (_MAX_INT32_CONSTANT, _MAX_INT32_FACTOR, 0)[min(len(factors), 2)]
        if abs(coefficient) > max(
            self._max_coefficient_by_atoms.get(atoms, 0), default_max_coefficient
        ):
            return False
        for atom in atoms:
            if atom not in self._int32_atoms:
                if atom.kind == "symbol" or not all(map(self.fits_int32, atom.arguments)):
                    return False
                self._int32_atoms.add(atom)
        return True

    def record_shape(self, shape: Shape) -> None:
        """Record that products of adjacent dimensions of `shape` fit int32.

        Each product is bounded by the element count, which is assumed to fit int32.
        """
        if shape in self._recorded_shapes:
            return
        self._recorded_shapes.add(shape)
        non_unit_dims = [dim for dim in shape if dim != 1]
        for start_index in range(len(non_unit_dims)):
            for coefficient, atoms in map(
                get_factors, accumulate(non_unit_dims[start_index:], operator.mul)
            ):
                if coefficient > self._max_coefficient_by_atoms.get(atoms, 0):
                    self._max_coefficient_by_atoms[atoms] = coefficient
                    self._int32_atoms.update(atom for atom in atoms if atom.kind == "symbol")
