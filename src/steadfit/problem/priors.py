"""Checking the priors that a user gives, and joining them into one batched density."""

import copy
from collections.abc import Iterable, Mapping
from functools import reduce
from itertools import compress, groupby
from typing import Any, Self

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution

from steadfit.data import as_tensor
from steadfit.errors import InputError, suggest
from steadfit.problem.coordinates import (
    Block,
    Fixed,
    Flat,
    Gaussian,
    General,
    Logistic,
    Pair,
    merged,
)
from steadfit.problem.objects import map_tensors
from steadfit.problem.supports import true_support

Prior = Distribution | Tensor
"""A distribution, or the value of a fixed parameter; either may have one entry an object."""

_ONE_HILL = (
    distributions.HalfNormal,
    distributions.Exponential,
    distributions.Gamma,
    distributions.Laplace,
)
_EXAMPLE = "such as torch.distributions.Normal(0.0, 10.0), or a number to fix it"


def require_known(argument: str, given: Any, names: Iterable[str]) -> None:
    """Refuse a mapping that names something other than a parameter."""
    names = list(names)
    if not isinstance(given, Mapping):
        raise InputError(f"{argument} must be a dict from parameter names, not {given!r}.")
    for name in given:
        if name not in names:
            hint = suggest(name, names)
            if str(name).startswith(("scatter", "outlier_", "x_")) and not hint:
                hint = " It needs scatter=True, outliers=True or x errors, as the case may be."
            raise InputError(
                f"{argument} names {name!r}, which is not a parameter of this fit. "
                f"The parameters are {', '.join(names)}.{hint}"
            )


def require_priors(names: Iterable[str], priors: Mapping[str, Any]) -> None:
    """Refuse parameters that have no prior."""
    missing = [name for name in names if name not in priors]
    if missing:
        raise InputError(
            f"priors has no entry for {', '.join(map(repr, missing))}. "
            f"Give each a distribution, {_EXAMPLE}."
        )


def checked_priors(
    priors: Mapping[str, Any] | None, names: Iterable[str], device: torch.device, objects: int = 1
) -> dict[str, Prior]:
    """A user's priors, checked against the parameters and copied in float64 to `device`."""
    priors = {} if priors is None else priors
    require_known("priors", priors, names)
    return {name: _checked(name, prior, device, objects) for name, prior in priors.items()}


def _checked(name: str, prior: Any, device: torch.device, objects: int) -> Prior:
    where = f"priors[{name!r}]"
    if type(prior).__name__ == "Delta":
        prior = prior.v
    if isinstance(prior, Distribution):
        if prior.event_shape or getattr(prior.support, "is_discrete", False):
            raise InputError(f"{where} must be a continuous distribution of one number.")
        _require_resolution(where, prior)
        prior = map_tensors(prior, lambda tensor: tensor.detach().to(device, torch.float64))
        _require_sampling(where, prior)
        shape = prior.batch_shape
    elif isinstance(prior, tuple) and len(prior) == 2:
        raise InputError(
            f"{where} is the pair {prior}, which could be a range or a mean and a width. "
            f"Write torch.distributions.Uniform{prior} or Normal{prior}."
        )
    elif callable(prior) or isinstance(prior, str) or prior is None or hasattr(prior, "logpdf"):
        raise InputError(f"{where} must be a torch or Pyro distribution, {_EXAMPLE}.")
    else:
        prior = as_tensor(prior, where, device)
        shape = prior.shape
        if shape.numel() == 1 and not prior.isfinite().all():
            raise InputError(f"{where} fixes the parameter at {float(prior)}, which is not finite.")
    if tuple(shape) not in {(), (1,), (objects,)}:
        allowed = f"one value, or one for each of {objects} objects" if objects > 1 else "one value"
        raise InputError(f"{where} has shape {tuple(shape)}, but must hold {allowed}.")
    return prior


def _require_sampling(where: str, prior: Distribution) -> None:
    if isinstance(prior, distributions.Normal | distributions.Uniform):
        return
    try:
        overflowed = prior.log_prob(prior.sample()).isnan().all()
        distributions.biject_to(true_support(prior))
    except (NotImplementedError, AttributeError) as error:
        raise InputError(
            f"{where} is a {type(prior).__name__}, which cannot be sampled or has no density. A "
            "prior must be proper: for a flat one, use a wide Uniform."
        ) from error
    if overflowed:
        raise InputError(
            f"{where} has no finite density. A number beyond 3e38 overflows torch's float32: "
            "give it as torch.tensor(value, dtype=torch.float64)."
        )


def _require_resolution(where: str, prior: Distribution) -> None:
    """`Normal(2459000.37, 0.01)` is float32, which has already moved its centre by 12σ."""
    if isinstance(prior, distributions.Uniform):
        centre, width = prior.low, prior.high - prior.low
    else:
        centre, width = getattr(prior, "loc", None), getattr(prior, "scale", None)  # type: ignore[assignment]
    if not isinstance(centre, Tensor) or not isinstance(width, Tensor):
        return
    if not (centre.isfinite() & width.isfinite()).any():
        raise InputError(f"{where} must have a finite centre and width in {centre.dtype}.")
    coarse = centre.dtype != torch.float64
    if coarse and (width < 20 * torch.finfo(centre.dtype).eps * centre.abs()).any():
        raise InputError(
            f"{where} is too narrow for {centre.dtype}, which has rounded its position. Build it "
            "from float64 numbers, as in Normal(torch.tensor(centre, dtype=torch.float64), width)."
        )


def _block(prior: Prior | Block) -> Block:
    def column(value: Tensor) -> Tensor:
        return value.reshape(-1, 1, 1)

    if isinstance(prior, Block):
        return prior
    if isinstance(prior, Tensor):
        return Fixed(column(prior))
    # A subclass may have its own density, but Pyro's only add the means to sample in a model.
    if type(prior).__module__.startswith(("torch.distributions.", "pyro.distributions.torch")):
        if isinstance(prior, distributions.Normal | distributions.LogNormal):
            logarithmic = isinstance(prior, distributions.LogNormal)
            return Gaussian(column(prior.loc), column(prior.scale), logarithmic)
        if isinstance(prior, distributions.Uniform):
            return Logistic.of_range(column(prior.low), column(prior.high), logarithmic=False)
        if isinstance(prior, distributions.Beta):
            return Logistic.of_beta(column(prior.concentration1), column(prior.concentration0))
    base, steps = getattr(prior, "base_dist", None), getattr(prior, "transforms", ())
    if isinstance(base, distributions.Uniform) and steps == [distributions.ExpTransform()]:
        return Logistic.of_range(column(base.low), column(base.high), logarithmic=True)
    return General(prior)


def _is_rugged(block: Block) -> bool:
    return isinstance(block, General) and not isinstance(block.prior, _ONE_HILL)


class PriorSet:
    """Independent priors for all the parameters of a fit, in order.

    Engines work on unconstrained numbers `u` of shape (objects, dim, draws), one for each free
    parameter. `constrain` gives (objects, parameters, draws), the fixed parameters included.
    A `Block` in place of a prior leaves the parameter flat, for maximum likelihood.
    """

    def __init__(self, priors: Mapping[str, Prior | Block]) -> None:
        self.names = tuple(priors)
        blocks = [_block(prior) for prior in priors.values()]
        self.free_rows = [row for row, block in enumerate(blocks) if block.width]
        self.free = tuple(self.names[row] for row in self.free_rows)
        self.dim = len(self.free)
        if not self.dim:
            raise InputError("priors fixes every parameter, so there is nothing to fit.")
        self.nonlinear = torch.tensor([block.nonlinear for block in blocks if block.width])

        def kind(block: Block) -> object:
            return (type(block), getattr(block, "logarithmic", None)) if block.merges else id(block)

        self.blocks = [merged(list(run)) for _, run in groupby(blocks, kind)]
        self._unmerged = blocks
        self._selections: tuple[Tensor, ...] = ()
        self._widths = [block.width for block in self.blocks]
        self.affine = [block.affine for block in blocks if block.width]
        """For each free parameter, whether its value is linear in its unconstrained number."""
        self.unchanged = [isinstance(block, Flat) for block in blocks if block.width]
        """For each free parameter, whether its value is its unconstrained number."""
        self.saturates = any(block.nonlinear for block in blocks)
        self.flat = not any(isinstance(block, Gaussian | Logistic | General) for block in blocks)
        """Whether no parameter has a prior."""
        self.smooth = not any(isinstance(block, General) for block in blocks)
        self.rugged = list(compress(self.names, map(_is_rugged, blocks)))
        """The parameters whose priors may add an optimum of their own."""

    def _split(self, u: Tensor) -> Iterable[tuple[Block, Tensor]]:
        pieces = u.split_with_sizes(self._widths, 1) if self.blocks[1:] else (u,)
        return zip(self.blocks, pieces, strict=True)

    def constrain(self, u: Tensor) -> Tensor:
        """The parameters' values."""
        return _joined([block.constrain(piece) for block, piece in self._split(u)])

    def derivatives(self, u: Tensor) -> Pair:
        """The first two of each free parameter's value in its own number, in the shape of `u`."""
        return _paired(block.derivatives(piece) for block, piece in self._split(u) if block.width)

    def prior_derivatives(self, u: Tensor, jacobian: bool) -> Pair:
        """The log prior's gradient, and its Hessian's diagonal, which is all there is of it."""
        pieces = ((block, piece) for block, piece in self._split(u) if block.width)
        return _paired(block.prior_derivatives(piece, jacobian) for block, piece in pieces)

    def named(self, u: Tensor) -> dict[str, Tensor]:
        """The parameters' values by name, each (objects, draws)."""
        return dict(zip(self.names, self.constrain(u).unbind(1), strict=True))

    def unconstrain(self, values: Tensor) -> Tensor:
        """The inverse of `constrain`, from the *free* parameters (objects, dim, draws)."""
        return _joined(
            [block.unconstrain(part) for block, part in self._split(values) if block.width]
        )

    def log_prob(self, u: Tensor) -> Tensor:
        """The prior density of `u`, (objects, draws)."""
        terms = [block.log_prob(piece) for block, piece in self._split(u) if block.width]
        return _joined(terms).sum(1)

    def log_jacobian(self, u: Tensor) -> Tensor:
        """What `log_prob` exceeds the density of the parameters' values by."""
        terms = [block.log_jacobian(piece) for block, piece in self._split(u) if block.width]
        return _joined(terms).sum(1)

    def sample(self, objects: int, draws: int) -> Tensor:
        """Draws of `u` from the prior."""
        return _joined([block.sample(objects, draws) for block in self.blocks if block.width])

    def select(self, objects: Tensor) -> Self:
        """The priors of some objects of a catalogue."""
        chosen = copy.copy(self)
        chosen.blocks = [block.select(objects) for block in self.blocks]
        chosen._selections = (*self._selections, objects)
        return chosen

    def leading(self, count: int) -> "PriorSet":
        """The priors of the first so many parameters."""
        first = PriorSet(dict(zip(self.names[:count], self._unmerged, strict=False)))
        return reduce(PriorSet.select, self._selections, first)


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)


def _paired(pairs: Iterable[Pair]) -> Pair:
    first, second = (_joined(list(pieces)) for pieces in zip(*pairs, strict=True))
    return first, second
