"""Axis permutations, in the convention of `numpy.transpose`."""

from collections.abc import Sequence

type Perm = tuple[int, ...]


def invert_permutation(perm: Sequence[int]) -> Perm:
    return tuple(map(perm.index, range(len(perm))))


def is_identity(perm: Sequence[int]) -> bool:
    return list(perm) == sorted(perm)


def make_channels_last_perm(rank: int) -> Perm:
    return (0, *range(2, rank), 1)
