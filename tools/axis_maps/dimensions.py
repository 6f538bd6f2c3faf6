"""Tensor dimensions as sums of products of axes, and fitting such a formula to a series of observed sizes."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from .tiny import role

# A product of axis names, literal numbers and `ANY`, with the slowest-varying factor first.
Term = tuple[str, ...]
# A sum of terms, which are concatenated in this order.
Dimension = tuple[Term, ...]
Sizes = dict[str, int]

# A factor whose size belongs to no axis.
ANY = "_"
UNNAMED: Dimension = ((ANY,),)
# A larger factor or offset probably comes from a config field that was not varied, so it is not written as a number.
LARGEST_LITERAL = 4


def text(dimension: Dimension) -> str:
    return " + ".join(" * ".join(term) for term in dimension)


def axes_of(dimension: Dimension) -> list[str]:
    return [factor for term in dimension for factor in term if factor != ANY and not factor.isdigit()]


def products(axes: list[str]) -> Iterator[Term]:
    """The terms to try: each single axis, then the pairs that models fuse, with the slower-varying axis first."""
    yield from ((axis,) for axis in axes if role(axis) != "kv_head")
    yield from ((axis,) for axis in axes if role(axis) == "kv_head")
    for roles in [("head", "head_dim"), ("kv_head", "head_dim"), ("expert", "mlp"), ("expert", "embed")]:
        yield from (term for term in itertools.product(axes, axes) if tuple(map(role, term)) == roles)


def fit(samples: list[Sizes], observed: list[int], depends_on_other_fields: bool) -> Dimension | None:
    """Finds a dimension whose size is `observed[i]` when the axes have the sizes `samples[i]`, or returns None.

    `depends_on_other_fields` means that the size also depends on a config field that is not an axis.
    """
    if len(set(observed)) == 1:
        return UNNAMED
    for term in products(list(samples[0])):
        values = [math.prod(sizes[axis] for axis in term) for sizes in samples]
        differing = next((index for index, value in enumerate(values) if value != values[0]), None)
        if differing is None:
            continue
        factor = (observed[differing] - observed[0]) // (values[differing] - values[0])
        offset = observed[0] - factor * values[0]
        if factor < 1 or offset < 0 or observed != [factor * value + offset for value in values]:
            continue
        is_literal = not depends_on_other_fields and max(factor, offset) <= LARGEST_LITERAL
        if is_literal:
            scaled = term if factor == 1 else (str(factor), *term)
            return ((str(offset),), scaled) if offset else (scaled,)
        if offset == 0:
            return ((*term, ANY),) if role(term[0]) in ("head", "kv_head", "layer", "expert") else ((ANY, *term),)
        if factor == 1:
            return (term, (ANY,))
    if depends_on_other_fields:
        return None
    # A fused query, key and value projection with grouped KV heads.
    triples = [
        triple
        for triple in itertools.permutations(samples[0], 3)
        if tuple(map(role, triple)) == ("head", "kv_head", "head_dim")
    ]
    for head, kv_head, head_dim in triples:
        if observed == [(sizes[head] + 2 * sizes[kv_head]) * sizes[head_dim] for sizes in samples]:
            return ((head, head_dim), ("2", kv_head, head_dim))
    return None


def common(dimensions: set[Dimension]) -> Dimension:
    """One dimension that covers all the dimensions that a tensor has in different layers."""
    if len(dimensions) == 1:
        return next(iter(dimensions))
    shared = set.intersection(*(set(axes_of(dimension)) for dimension in dimensions))
    if any(len(dimension) > 1 for dimension in dimensions) or not shared:
        return UNNAMED
    axis = min(shared, key=lambda name: role(name) == "head_dim")
    return ((axis, ANY),) if "head" in axis else ((ANY, axis),)


def layouts(dimension: Dimension) -> list[Dimension]:
    """Every possible order of a dimension's terms and factors, the given one first. Sizes cannot distinguish them."""
    orders = [
        [factors for factors in itertools.permutations(term) if role(factors[0]) != "head_dim"] or [term]
        for term in dimension
    ]
    return [order for terms in itertools.product(*orders) for order in itertools.permutations(terms)]


def mask(dimension: Dimension, length: int, sizes: Sizes, chosen: dict[str, slice]) -> Any:
    """A boolean mask of a dimension's entries that belong to the `chosen` slice of any of the axes."""

    def shape(term: Term, unnamed: int) -> list[int]:
        return [unnamed if factor == ANY else int(factor) if factor.isdigit() else sizes[factor] for factor in term]

    # The length is linear in the size of `ANY`, so two values are enough to solve for that size.
    length_at_zero, length_at_one = (sum(math.prod(shape(term, unnamed)) for term in dimension) for unnamed in (0, 1))
    unnamed = (length - length_at_zero) // (length_at_one - length_at_zero) if length_at_one > length_at_zero else 0
    parts = []
    for term in dimension:
        part = torch.zeros(shape(term, unnamed), dtype=torch.bool)
        for index, factor in enumerate(term):
            if factor in chosen:
                part.movedim(index, 0)[chosen[factor]] = True
        parts.append(part.flatten())
    return torch.cat(parts)
