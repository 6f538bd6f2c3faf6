"""Dimensions as sums of products of axes, and finding the one that fits a series of observed sizes."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from .tiny import role

Term = tuple[str, ...]
Dimension = tuple[Term, ...]
Sizes = dict[str, int]

ANY = "_"
UNNAMED: Dimension = ((ANY,),)
# A larger factor or offset is likely to come from a setting that was not varied.
LARGEST_LITERAL = 4


def text(dimension: Dimension) -> str:
    return " + ".join(" * ".join(term) for term in dimension)


def axes_of(dimension: Dimension) -> list[str]:
    return [factor for term in dimension for factor in term if factor != ANY and not factor.isdigit()]


def products(axes: list[str]) -> Iterator[Term]:
    """The axes alone, and then the pairs that models fuse, slowest first."""
    yield from ((axis,) for axis in axes if role(axis) != "kv_head")
    yield from ((axis,) for axis in axes if role(axis) == "kv_head")
    for pair in [("head", "head_dim"), ("kv_head", "head_dim"), ("expert", "mlp"), ("expert", "embed")]:
        yield from (own for own in itertools.product(axes, axes) if tuple(map(role, own)) == pair)


def fit(samples: list[Sizes], observed: list[int], moves_otherwise: bool) -> Dimension | None:
    """The dimension that has each observed size at each sample of the axes' sizes."""
    if len(set(observed)) == 1:
        return UNNAMED
    for term in products(list(samples[0])):
        values = [math.prod(sizes[axis] for axis in term) for sizes in samples]
        other = next((at for at, value in enumerate(values) if value != values[0]), None)
        if other is None:
            continue
        times = (observed[other] - observed[0]) // (values[other] - values[0])
        plus = observed[0] - times * values[0]
        if times < 1 or plus < 0 or observed != [times * value + plus for value in values]:
            continue
        is_literal = not moves_otherwise and max(times, plus) <= LARGEST_LITERAL
        if is_literal:
            scaled = term if times == 1 else (str(times), *term)
            return ((str(plus),), scaled) if plus else (scaled,)
        if plus == 0:
            return ((*term, ANY),) if role(term[0]) in ("head", "kv_head", "layer", "expert") else ((ANY, *term),)
        if times == 1:
            return (term, (ANY,))
    triples = [
        own for own in itertools.permutations(samples[0], 3) if tuple(map(role, own)) == ("head", "kv_head", "head_dim")
    ]
    for head, kv_head, head_dim in triples if not moves_otherwise else ():
        if observed == [(sizes[head] + 2 * sizes[kv_head]) * sizes[head_dim] for sizes in samples]:
            return ((head, head_dim), ("2", kv_head, head_dim))
    return None


def common(dimensions: set[Dimension]) -> Dimension:
    """A dimension that covers those that one tensor has in different layers."""
    if len(dimensions) == 1:
        return next(iter(dimensions))
    shared = set.intersection(*(set(axes_of(own)) for own in dimensions))
    if any(len(own) > 1 for own in dimensions) or not shared:
        return UNNAMED
    axis = min(shared, key=lambda name: role(name) == "head_dim")
    return ((axis, ANY),) if "head" in axis else ((ANY, axis),)


def layouts(dimension: Dimension) -> list[Dimension]:
    """The orders that its terms and factors may have, the given one first. Sizes cannot tell them apart."""
    orders = [
        [own for own in itertools.permutations(term) if role(own[0]) != "head_dim"] or [term] for term in dimension
    ]
    return [order for terms in itertools.product(*orders) for order in itertools.permutations(terms)]


def mask(dimension: Dimension, length: int, sizes: Sizes, chosen: dict[str, slice]) -> Any:
    """Which of its entries belong to the chosen entries of any of these axes."""

    def shape(term: Term, unnamed: int) -> list[int]:
        return [unnamed if factor == ANY else int(factor) if factor.isdigit() else sizes[factor] for factor in term]

    without, with_one = (sum(math.prod(shape(term, unnamed)) for term in dimension) for unnamed in (0, 1))
    unnamed = (length - without) // (with_one - without) if with_one > without else 0
    parts = []
    for term in dimension:
        part = torch.zeros(shape(term, unnamed), dtype=torch.bool)
        for place, factor in enumerate(term):
            if factor in chosen:
                part.movedim(place, 0)[chosen[factor]] = True
        parts.append(part.flatten())
    return torch.cat(parts)
