"""Permutations of axes, and which axes a reshape keeps together."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from tensorkiln.ir import Dim, Shape, dims

T = TypeVar("T")
Perm: TypeAlias = tuple[int, ...]


def permuted(items: Sequence[T], perm: Sequence[int]) -> tuple[T, ...]:
    """Also composes: a transpose by `p` and then by `q` is one by `permuted(p, q)`."""
    return tuple(items[axis] for axis in perm)


def inverse(perm: Sequence[int]) -> Perm:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def long_axes(shape: Shape, perm: Sequence[int] | None = None) -> Perm:
    """The axes not of size one, in the order of `perm`. Their order alone fixes the layout."""
    return tuple(axis for axis in (perm or range(len(shape))) if shape[axis] != 1)


def moves_data(shape: Shape, perm: Sequence[int]) -> bool:
    return long_axes(shape, perm) != long_axes(shape)


class Group(NamedTuple):
    """Neighbouring axes that hold the same elements before and after a reshape."""

    old: Perm
    new: Perm


def reshape_groups(old: Shape, new: Shape) -> list[Group] | None:
    """The smallest groups, in order, leaving out axes of size one."""
    if 0 in old or 0 in new:
        return None
    before, after = long_axes(old), long_axes(new)
    front, before, after = _leading_groups(old, new, before, after)
    # Sizes that only a check makes equal end the search, so go on from the other end.
    back, before, after = _leading_groups(old, new, before[::-1], after[::-1])
    if bool(before) != bool(after):
        return None
    rest = [*back, Group(before, after)] if before else back
    return front + [Group(group.old[::-1], group.new[::-1]) for group in reversed(rest)]


def _leading_groups(
    old: Shape, new: Shape, before: Perm, after: Perm
) -> tuple[list[Group], Perm, Perm]:
    ends = {size: j for j, size in enumerate(_running_products(new, after), 1)}
    groups, i0, j0 = [], 0, 0
    for i, size in enumerate(_running_products(old, before), 1):
        if (j := ends.get(size, 0)) > j0:
            groups.append(Group(before[i0:i], after[j0:j]))
            i0, j0 = i, j
    return groups, before[i0:], after[j0:]


def _running_products(shape: Shape, axes: Perm) -> list[Dim]:
    return list(itertools.accumulate(permuted(shape, axes), lambda a, b: a * b))


@functools.lru_cache(maxsize=4096)
def regrouped_order(old: Shape, new: Shape, order: Perm) -> Perm | None:
    """The order of `new`'s axes nearest to `order` of `old`'s.

    A group stands where its longest axis does, and is in one piece even if it was not.
    """
    groups = reshape_groups(old, new)
    if groups is None:
        return None
    place = inverse(order)
    groups.sort(key=lambda group: place[max(group.old, key=lambda a: nominal(old[a]))])
    moved = tuple(axis for group in groups for axis in group.new)
    if len(old) == len(new) and moved == long_axes(new, order):
        return order
    following = iter(moved)
    return tuple(axis if size == 1 else next(following) for axis, size in enumerate(new))


def order_after_reshape(old: Shape, new: Shape, order: Perm) -> Perm | None:
    """The order in which `new`'s axes lie in memory, if `old`'s lie in `order` and none moves."""
    after = regrouped_order(old, new, order)
    back = None if after is None else regrouped_order(new, old, after)
    return after if back is not None and long_axes(old, back) == long_axes(old, order) else None


def stretched_shape(own: Shape, old: Shape, new: Shape) -> Shape | None:
    """For a tensor that stretches to `old`, the shape in which it stretches alike to `new`."""
    if own == old or not own:
        return new if own else ()
    groups = reshape_groups(old, new)
    if groups is None:
        return None
    shape: list[Dim] = [1] * len(new)
    for group in groups:
        sizes = permuted(own, group.old)
        if dims.product(sizes) == dims.product(permuted(new, group.new)):
            for axis in group.new:
                shape[axis] = new[axis]
        elif set(sizes) != {1}:
            return None
    return tuple(shape)


# What a size that is unknown until run time counts as, when costs are compared.
_NOMINAL_SIZE = 64


@functools.lru_cache(maxsize=4096)
def nominal(dim: Dim) -> int:
    if isinstance(dim, int):
        return dim
    return max(dims.evaluate(dim, dict.fromkeys(dim.symbols, _NOMINAL_SIZE)), 1)
