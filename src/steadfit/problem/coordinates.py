"""Maps from unconstrained numbers to parameters, each with the prior density of those numbers.

Every method takes or returns (objects, parameters, draws). Neighbouring parameters of one kind
share a block, so a hundred normal priors cost no more operations than one.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.distributions import Distribution, biject_to, constraints
from torch.nn.functional import logsigmoid

from steadfit import likelihoods
from steadfit.problem.autograd import derivative
from steadfit.problem.objects import pick_distribution, picked
from steadfit.problem.supports import circular_centre, true_support

Pair = tuple[Tensor, Tensor]


def _by_autograd(function: Callable[[Tensor], Tensor], u: Tensor) -> Pair:
    """The first two derivatives of an elementwise function, at ten times a closed form's cost."""
    with torch.enable_grad():
        leaf = u.detach().requires_grad_()
        first = derivative(function(leaf).sum(), leaf, create_graph=True)
        return first.detach(), derivative(first.sum(), leaf)


def standard_normal(*shape: int) -> Tensor:
    """Normal deviates. Torch vectorises only the float32 generator, which is six times faster."""
    return torch.randn(shape, dtype=torch.float32).double()


@dataclass
class Block:
    """Parameters with no prior: flat wherever they are allowed."""

    merges: ClassVar[bool] = False

    @property
    def width(self) -> int:
        """How many unconstrained numbers the block takes."""
        return 1

    @property
    def nonlinear(self) -> bool:
        """Whether the map saturates, so that an optimiser must take short steps in it."""
        return False

    @property
    def affine(self) -> bool:
        return False

    def constrain(self, u: Tensor) -> Tensor:
        return u

    def unconstrain(self, value: Tensor) -> Tensor:
        return value

    def log_jacobian(self, u: Tensor) -> Tensor:
        return torch.zeros_like(u)

    def log_prob(self, u: Tensor) -> Tensor:
        return self.log_jacobian(u)

    def derivatives(self, u: Tensor) -> Pair:
        """The first two of `constrain`."""
        return torch.ones_like(u), torch.zeros_like(u)

    def prior_derivatives(self, u: Tensor, jacobian: bool) -> Pair:
        """The first two of `log_prob` or, without the `jacobian`, of what `log_jacobian` leaves."""
        if jacobian:
            return _by_autograd(self.log_prob, u)
        return torch.zeros_like(u), torch.zeros_like(u)

    def sample(self, objects: int, draws: int) -> Tensor:
        raise NotImplementedError("a flat prior cannot be sampled")

    def select(self, objects: Tensor) -> Self:
        return picked(self, objects)


@dataclass
class Flat(Block):
    """Any real numbers."""

    merges: ClassVar[bool] = True
    count: int = 1

    @property
    def width(self) -> int:
        return self.count

    @property
    def affine(self) -> bool:
        return True


@dataclass
class Folded(Block):
    """A width that is only ever squared. Zero is then an ordinary point, not a boundary."""

    def constrain(self, u: Tensor) -> Tensor:
        return torch.where(u < 0, -u, u)

    def derivatives(self, u: Tensor) -> Pair:
        return torch.ones_like(u).copysign_(u), torch.zeros_like(u)


@dataclass
class Positive(Block):
    """Any positive number, in logarithms."""

    @property
    def nonlinear(self) -> bool:
        return True

    def constrain(self, u: Tensor) -> Tensor:
        return u.exp()

    def unconstrain(self, value: Tensor) -> Tensor:
        return value.log()

    def log_jacobian(self, u: Tensor) -> Tensor:
        return u

    def derivatives(self, u: Tensor) -> Pair:
        value = u.exp()
        return value, value


@dataclass
class Fraction(Block):
    """Any number strictly between 0 and 1, in logits."""

    @property
    def nonlinear(self) -> bool:
        return True

    def constrain(self, u: Tensor) -> Tensor:
        return u.sigmoid().clamp(*_INSIDE)

    def unconstrain(self, value: Tensor) -> Tensor:
        return value.clamp(*_INSIDE).logit()

    def log_jacobian(self, u: Tensor) -> Tensor:
        return 2 * logsigmoid(u) - u

    def derivatives(self, u: Tensor) -> Pair:
        return _sigmoid_derivatives(u)


_INSIDE = torch.finfo(torch.float64).tiny, 1 - torch.finfo(torch.float64).eps


def _sigmoid_derivatives(u: Tensor) -> Pair:
    above, below = u.sigmoid(), (-u).sigmoid()
    first = above * below
    return first, first * (below - above)


@dataclass
class Fixed(Block):
    """A parameter that is not fitted."""

    value: Tensor

    @property
    def width(self) -> int:
        return 0

    def constrain(self, u: Tensor) -> Tensor:
        return self.value.expand(u.shape[0], 1, u.shape[2])


@dataclass
class Gaussian(Block):
    """Normal or log-normal priors, on numbers that are standard normal."""

    merges: ClassVar[bool] = True
    loc: Tensor
    scale: Tensor
    logarithmic: bool

    @property
    def width(self) -> int:
        return self.loc.shape[1]

    @property
    def affine(self) -> bool:
        return not self.logarithmic

    def constrain(self, u: Tensor) -> Tensor:
        value = torch.addcmul(self.loc, self.scale, u)
        return value.exp() if self.logarithmic else value

    def unconstrain(self, value: Tensor) -> Tensor:
        return ((value.log() if self.logarithmic else value) - self.loc) / self.scale

    def log_jacobian(self, u: Tensor) -> Tensor:
        exponent = torch.addcmul(self.loc, self.scale, u) if self.logarithmic else 0.0
        return (self.scale.log() + exponent).expand_as(u)

    def log_prob(self, u: Tensor) -> Tensor:
        return likelihoods.gaussian_residual(u)

    def derivatives(self, u: Tensor) -> Pair:
        if not self.logarithmic:
            return self.scale.expand_as(u), torch.zeros_like(u)
        first = self.scale * self.constrain(u)
        return first, self.scale * first

    def prior_derivatives(self, u: Tensor, jacobian: bool) -> Pair:
        tilted = self.logarithmic and not jacobian
        return -u - self.scale if tilted else -u, torch.full_like(u, -1.0)

    def sample(self, objects: int, draws: int) -> Tensor:
        return standard_normal(objects, self.width, draws)


@dataclass
class Logistic(Block):
    """Beta, uniform or log-uniform priors on an interval, in logits."""

    merges: ClassVar[bool] = True
    low: Tensor
    span: Tensor
    alpha: Tensor
    beta: Tensor
    log_norm: Tensor
    logarithmic: bool = False

    @classmethod
    def of_beta(cls, alpha: Tensor, beta: Tensor) -> Self:
        log_norm = (alpha + beta).lgamma() - alpha.lgamma() - beta.lgamma()
        return cls(alpha.new_zeros(1, 1, 1), alpha.new_ones(1, 1, 1), alpha, beta, log_norm)

    @classmethod
    def of_range(cls, low: Tensor, high: Tensor, logarithmic: bool) -> Self:
        one = low.new_ones(1, 1, 1)
        return cls(low, high - low, one, one, 0 * one, logarithmic)

    @property
    def width(self) -> int:
        return self.low.shape[1]

    @property
    def nonlinear(self) -> bool:
        return True

    def constrain(self, u: Tensor) -> Tensor:
        value = torch.addcmul(self.low, self.span, u.sigmoid())
        return value.exp() if self.logarithmic else value

    def unconstrain(self, value: Tensor) -> Tensor:
        return (((value.log() if self.logarithmic else value) - self.low) / self.span).logit()

    def log_jacobian(self, u: Tensor) -> Tensor:
        exponent = torch.addcmul(self.low, self.span, u.sigmoid()) if self.logarithmic else 0.0
        return self.span.log() + 2 * logsigmoid(u) - u + exponent

    def log_prob(self, u: Tensor) -> Tensor:
        return self.log_norm + (self.alpha + self.beta) * logsigmoid(u) - self.beta * u

    def derivatives(self, u: Tensor) -> Pair:
        first, second = (self.span * slope for slope in _sigmoid_derivatives(u))
        if not self.logarithmic:
            return first, second
        value = self.constrain(u)
        return value * first, value * torch.addcmul(second, first, first)

    def prior_derivatives(self, u: Tensor, jacobian: bool) -> Pair:
        alpha, beta = (self.alpha, self.beta) if jacobian else (self.alpha - 1, self.beta - 1)
        slope, bend = _sigmoid_derivatives(u)
        first, second = alpha * (-u).sigmoid() - beta * u.sigmoid(), -(alpha + beta) * slope
        if self.logarithmic and not jacobian:
            return first - self.span * slope, second - self.span * bend
        return first, second

    def sample(self, objects: int, draws: int) -> Tensor:
        shape = (objects, self.width, draws)
        first, second = (
            torch.distributions.Gamma(count.expand(shape), 1.0, validate_args=False).sample()
            for count in (self.alpha, self.beta)
        )
        return first.log() - second.log()


@dataclass
class General(Block):
    """One parameter with any continuous prior."""

    prior: Distribution

    def __post_init__(self) -> None:
        self.support = true_support(self.prior)
        self.transform = biject_to(self.support)

    @property
    def nonlinear(self) -> bool:
        return self.support is not constraints.real

    # A distribution keeps its objects on the last axis.
    def constrain(self, u: Tensor) -> Tensor:
        return self.transform(u.transpose(0, 2)).transpose(0, 2)

    def unconstrain(self, value: Tensor) -> Tensor:
        return self.transform.inv(value.transpose(0, 2)).transpose(0, 2)

    def log_jacobian(self, u: Tensor) -> Tensor:
        u = u.transpose(0, 2)
        return self.transform.log_abs_det_jacobian(u, self.transform(u)).transpose(0, 2)

    def log_prob(self, u: Tensor) -> Tensor:
        return self._density(u) + self.log_jacobian(u)

    def _density(self, u: Tensor) -> Tensor:
        return self.prior.log_prob(self.transform(u.transpose(0, 2))).transpose(0, 2)

    def derivatives(self, u: Tensor) -> Pair:
        return _by_autograd(self.constrain, u)

    def prior_derivatives(self, u: Tensor, jacobian: bool) -> Pair:
        return _by_autograd(self.log_prob if jacobian else self._density, u)

    def sample(self, objects: int, draws: int) -> Tensor:
        shape = (draws, objects) if self.prior.batch_shape.numel() == 1 else (draws,)
        value = self.prior.sample(shape)
        if (centre := circular_centre(self.prior)) is not None:
            value = centre + (value - centre + math.pi).remainder(2 * math.pi) - math.pi
        value = value.reshape(draws, 1, objects).transpose(0, 2)
        bound = -math.log(torch.finfo(value.dtype).tiny)
        return self.unconstrain(value).nan_to_num(posinf=bound, neginf=-bound)

    def select(self, objects: Tensor) -> Self:
        return type(self)(pick_distribution(self.prior, objects))


def merged(run: list[Block]) -> Block:
    """One block for a run of blocks of one kind."""
    if len(run) == 1:
        return run[0]
    if isinstance(run[0], Flat):
        return Flat(len(run))
    stacked = {
        name: torch.cat(torch.broadcast_tensors(*(vars(block)[name] for block in run)), 1)
        for name, value in vars(run[0]).items()
        if isinstance(value, Tensor)
    }
    return replace(run[0], **stacked)
