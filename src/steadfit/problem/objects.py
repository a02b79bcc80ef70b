"""Picking objects out of a catalogue's tensors."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform
from torch.distributions.transforms import _InverseTransform


def pick[Tree](value: Tree, objects: Tensor, axis: int = 0) -> Tree:
    """The given objects of a tensor. An axis of length one is shared by all, and stays."""
    if isinstance(value, Tensor) and value.ndim > axis and value.shape[axis] > 1:
        return value.index_select(axis, objects)  # type: ignore[return-value]
    return value


def picked[Tree](holder: Tree, objects: Tensor, axis: int = 0) -> Tree:
    """A copy of `holder` with `pick` applied to each of its attributes."""
    duplicate = copy.copy(holder)
    vars(duplicate).update({key: pick(value, objects, axis) for key, value in vars(holder).items()})
    return duplicate


def first_finite(values: Tensor) -> Tensor:
    """The index (1,) of the first object whose values are all finite, or else of the first."""
    return values.isfinite().flatten(1).all(1).int().argmax().view(1)


def map_tensors[Tree](tree: Tree, change: Callable[[Tensor], Tensor]) -> Tree:
    """A copy of a distribution with `change` applied to every floating tensor inside it."""
    if isinstance(tree, Tensor):
        return change(tree) if tree.is_floating_point() else tree  # type: ignore[return-value]
    if isinstance(tree, list):
        return [map_tensors(item, change) for item in tree]  # type: ignore[return-value]
    if not isinstance(tree, Distribution | Transform):
        return tree
    # Not copy.copy, which recurses for ever on a transform once Pyro has patched it.
    duplicate = object.__new__(type(tree))
    for key, value in vars(tree).items():
        # A transform and its cached inverse point at each other; the cache can be rebuilt.
        cached = key == "_inv" and not isinstance(tree, _InverseTransform)
        vars(duplicate)[key] = None if cached else map_tensors(value, change)
    if isinstance(duplicate, Distribution):
        duplicate._validate_args = False
    return duplicate


def pick_distribution(prior: Distribution, objects: Tensor) -> Distribution:
    """The given objects of a prior that has one value for each object."""
    if prior.batch_shape.numel() == 1:
        return prior
    count = prior.batch_shape[0]
    chosen = map_tensors(prior, lambda t: t[objects] if t.shape[:1] == (count,) else t)
    pending = [chosen]
    while pending:
        part = pending.pop()
        if part.batch_shape[:1] == (count,):
            part._batch_shape = torch.Size((len(objects), *part.batch_shape[1:]))
        pending += [inner for inner in vars(part).values() if isinstance(inner, Distribution)]
    return chosen


def pick_prior(prior: Distribution | Tensor, objects: Tensor) -> Distribution | Tensor:
    """The given objects of a prior or a fixed value."""
    return pick(prior, objects) if isinstance(prior, Tensor) else pick_distribution(prior, objects)
