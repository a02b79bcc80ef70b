"""What an engine sees: a batched log density over unconstrained numbers."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Self

import torch
from torch import Tensor

from steadfit.problem.autograd import derivative
from steadfit.problem.priors import PriorSet

IMPOSSIBLE = -1e300
"""Stands for ln 0 and NaN, so that differences and multiples of log densities stay numbers."""

CACHE_ELEMENTS = 2**16
"""Temporaries of this many float64 numbers stay in a core's cache."""
CHUNK_ELEMENTS = 2**18
"""A likelihood is dozens of operations, and on fewer numbers the time goes on calling them."""

GPU_ELEMENTS = 2**24
COSTLY = 2e4
"""From this `cost` on, searches and populations are kept small, and HMC would take hours."""

Draw = Callable[[int], Tensor]
"""So many random points (1, dim, count), which cover the range to be searched."""
Climb = Callable[["Target", Tensor], Tensor]
"""From a target and starts (count, dim) to points near the tops of their hills."""


def possible(log_density: Tensor) -> Tensor:
    """A log density with everything that is not finite replaced by `IMPOSSIBLE`."""
    return log_density.nan_to_num(IMPOSSIBLE, IMPOSSIBLE, IMPOSSIBLE).clamp_(min=IMPOSSIBLE)


class Target:
    """A prior and a likelihood for one or more independent objects.

    A subclass gives `log_likelihood`. `u` is always (objects, dim, draws) and densities are
    (objects, draws): draws come last, where torch vectorises. All methods expect to run inside
    `runtime.scoped`.
    """

    priors: PriorSet
    objects: int = 1
    size: int = 1
    """Elements in the largest temporary for one draw of one object. It sets the chunks."""
    cost: float = 1.0
    """The work for one draw of one object, in units of one Gaussian point. It sets the budgets."""
    differentiable: bool = True
    unimodal: bool = False
    """True only if the posterior is known to have one mode, so that no search is needed."""
    may_have_kinks: bool = False
    placeable: bool = False
    """Whether it is one object, with `placements` that may lead to all of its modes."""
    periodic: Sequence[int] = ()
    """The numbers along which a mode may have aliases."""
    vanishing: int | None = None
    """The number for a width that the data may allow to be zero: a long tail in its logarithm."""
    has_rivals: bool = False
    """Whether `rivals` must always be tried, because tempering is known to miss a mode."""

    def log_likelihood(self, u: Tensor) -> Tensor:
        raise NotImplementedError

    def first_order_likelihood(self, u: Tensor) -> Tensor:
        """`log_likelihood`, in a form that need have only a first derivative."""
        return self.log_likelihood(u)

    def select(self, objects: Tensor) -> Self:
        """The same problem for some of the objects, which may repeat."""
        return self

    def parts(self) -> Sequence["Target"]:
        """Targets whose likelihoods add up to this one, each small enough to hold in memory."""
        return (self,)

    def ladder(self) -> Sequence["Target"]:
        """Cheaper versions of this target, on growing subsets of the data; it need have none."""
        return ()

    def sketch(self) -> "Target | None":
        """A subset below the ladder's first rung: worth trying, though it may be too small."""
        return None

    def annealed(self, beta: Tensor | None) -> "Target | None":
        """A better bridge from the prior than L^β, if the target has one, at β (objects, 1).

        Its likelihood is 1 at β = 0 and this target's at β = 1. For `None`, it is the L whose
        L^β the bridge resembles at small β.
        """
        return None

    def reported(self, u: Tensor) -> Tensor:
        """The free parameters as the user sees them, in the shape of `u`."""
        return self.priors.constrain(u)[:, self.priors.free_rows]

    def smoothed(self, u: Tensor) -> Tensor:
        """Other numbers for u, in its shape, in which the likelihood is nearer to a polynomial."""
        return u

    def remote_mode(self, centre: Tensor, width: Tensor) -> tuple[Tensor, Tensor] | None:
        """The centre and width (objects, dim) of a mode known in advance, given the prior's."""
        return None

    def contested(self, u: Tensor) -> Tensor:
        """For each object, whether one of its `rivals` already beats u (objects, dim, 1)."""
        return torch.zeros(u.shape[0], dtype=torch.bool)

    def rivals(self, u: Tensor) -> Tensor:
        """Groups of points (1, dim, groups, trials) that may lead from draws u to another mode."""
        raise NotImplementedError

    def rescued(self, u: Tensor) -> Tensor | None:
        """A higher point than u (1, dim) that no climb would reach, if the target knows one."""
        return None

    def unexplained(self, u: Tensor, plainly: bool = False) -> Tensor:
        """For each object, whether the fit at u (objects, dim, 1) leaves a local feature.

        Unless it must do so `plainly`, that is often only noise.
        """
        return torch.zeros(u.shape[0], dtype=torch.bool)

    def placements(
        self, u: Tensor, draw: Draw, climb: Climb, however_faint: bool
    ) -> "tuple[Target, Tensor] | None":
        """`focused`, and points (count, dim) that explain such a feature of u (1, dim), if any."""
        return None

    def local(self, u: Tensor) -> Tensor:
        """Which numbers of a `placeable` target belong, at u (1, dim), to a narrow feature."""
        raise NotImplementedError

    def focused(self, u: Tensor) -> "Target":
        """A cheaper version, on the points that tell u (1, dim) from fits to other features."""
        return self

    def pace(self, u: Tensor, step: Tensor) -> Tensor:
        """How far a `step` from each draw moves a periodic curve, in its spread over the draws."""
        raise NotImplementedError

    def suspect(self, u: Tensor) -> Tensor:
        """For each object, whether the fit at u (objects, dim, 1) is too poor to be the best."""
        return torch.zeros(u.shape[0], dtype=torch.bool)

    @property
    def dim(self) -> int:
        return self.priors.dim

    def log_prior(self, u: Tensor, jacobian: bool = True) -> Tensor:
        """The prior density of `u` or, without the Jacobian, of the parameters' values."""
        if jacobian:
            return self.priors.log_prob(u)
        if self.priors.flat:
            return torch.zeros_like(u[:, 0])
        return self.priors.log_prob(u) - self.priors.log_jacobian(u)

    def blocks(
        self, objects: Tensor, draws: int = 1, least: int = 32
    ) -> Iterator[tuple[Tensor, Self]]:
        """The given objects, in groups that are quick to evaluate at `draws` points each."""
        elements = CACHE_ELEMENTS if objects.is_cpu else GPU_ELEMENTS
        step = max(elements // (self.size * draws), least if self.size <= 2**14 else 1)
        if not len(objects):
            return
        for block in objects.split(step) if len(objects) > step else (objects,):
            yield block, self.select(block)

    def chunks(self, u: Tensor) -> Iterator[slice]:
        """Slices of the draws that are quick to evaluate and small in memory."""
        objects, _, draws = u.shape
        if u.is_cpu:
            step = CHUNK_ELEMENTS // (objects * self.size)
            # Torch vectorises along the last axis longer than one, so that must not be short.
            if self.size > 16384 or (draws < 16 and objects * self.size > 2048):
                step = 1
            elif objects * self.size <= 16 * CACHE_ELEMENTS:
                step = max(step, 16)
        else:
            step = GPU_ELEMENTS // (objects * self.size)
        pieces = -(-draws // max(step, 1))
        step = -(-draws // pieces)
        return (slice(start, start + step) for start in range(0, draws, step))

    def likelihood(self, u: Tensor) -> Tensor:
        """`log_likelihood` for any number of draws, with failures made `IMPOSSIBLE`."""
        if self.objects == 1 and u.shape[0] > 1:
            return self.likelihood(_as_draws(u)).view(u.shape[0], -1)
        return possible(reduce(torch.add, (part._in_chunks(u) for part in self.parts())))

    def _in_chunks(self, u: Tensor) -> Tensor:
        chunks = list(self.chunks(u)) if u.shape[2] > 1 else ()
        if len(chunks) <= 1:
            return self.log_likelihood(u)
        total = torch.empty_like(u[:, 0])
        for chunk in chunks:
            total[:, chunk] = self.log_likelihood(u[..., chunk])
        return total

    def log_density(self, u: Tensor, jacobian: bool = True) -> Tensor:
        """Prior and likelihood together."""
        if not jacobian and self.priors.flat:
            return self.likelihood(u)
        return possible(self.log_prior(u, jacobian)) + self.likelihood(u)

    def highest(self, u: Tensor, jacobian: bool = True) -> Tensor:
        """For each object, the densest of its draws u, as (objects, dim, 1)."""
        index = self.log_density(u, jacobian).argmax(1)
        return u[torch.arange(len(u)), :, index].unsqueeze(-1)

    def gradient(
        self, u: Tensor, likelihood: float | Tensor = 1.0, prior: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """The weighted sum of log likelihood and log prior, and its gradient."""
        value, slope = torch.zeros_like(u[:, 0]), torch.zeros_like(u)
        for chunk, leaf, density in self._graphs(u, likelihood, prior, True, once=True):
            value[:, chunk] += density.detach()
            with torch.enable_grad():
                slope[..., chunk] += derivative(density.sum(), leaf)
        return possible(value), slope

    def hessian(self, u: Tensor, jacobian: bool) -> tuple[Tensor, Tensor]:
        """The gradient (objects, dim) and minus the Hessian at one point u (objects, dim)."""
        objects, dim = u.shape
        # A copy of the point for each row of the Hessian turns dim backward passes into one. That
        # pays where the time goes on calling operations, rather than on their arithmetic.
        shared = self.objects == 1 and objects > 1
        copies = dim if shared or objects * self.size <= (2048 if dim < 16 else 16384) else 1
        points = u.unsqueeze(-1).expand(objects, dim, copies)
        rows = torch.eye(dim).expand(objects, dim, dim)
        if shared:
            points, rows = _as_draws(points), _as_draws(rows)
        slope, bend = torch.zeros(points.shape), torch.zeros(rows.shape)
        for chunk, leaf, density in self._graphs(points, 1.0, 1.0, jacobian):
            with torch.enable_grad():
                first = derivative(density.sum(), leaf, create_graph=True)
                if copies == dim:
                    bend[..., chunk] -= derivative((first * rows[..., chunk]).sum(), leaf)
                else:
                    for row, total in enumerate(first.sum((0, 2))):
                        bend[..., row] -= derivative(total, leaf, keep_graph=True)[..., 0]
            slope[..., chunk] += first.detach()
        if shared:
            slope, bend = (t.view(dim, objects, dim).transpose(0, 1) for t in (slope, bend))
        return slope[..., 0], (bend + bend.mT) / 2

    def rough_hessian(self, u: Tensor, jacobian: bool) -> tuple[Tensor, Tensor]:
        """The same with a curvature that need only be near enough to climb by."""
        return self.hessian(u, jacobian)

    def scouting_hessian(self, u: Tensor, jacobian: bool) -> tuple[Tensor, Tensor]:
        """The cheapest of all, for a climb of which only the end point is kept."""
        return self.rough_hessian(u, jacobian)

    def _graphs(
        self,
        u: Tensor,
        likelihood: float | Tensor,
        prior: float,
        jacobian: bool,
        once: bool = False,
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Shares of the density, each with its own autograd graph, so that memory stays small."""
        for index, part in enumerate(self.parts()):
            function = part.first_order_likelihood if once else part.log_likelihood
            for chunk in part.chunks(u):
                with torch.enable_grad():
                    leaf = u[..., chunk].detach().contiguous().requires_grad_()
                    density = likelihood * function(leaf)
                    if prior and not index:
                        density = density + prior * self.log_prior(leaf, jacobian)
                yield chunk, leaf, density


def _as_draws(u: Tensor) -> Tensor:
    """Several starts on one object are that object's draws."""
    return u.transpose(0, 1).reshape(1, u.shape[1], -1)


class FunctionTarget(Target):
    """A likelihood given as a function from a dict of draws, each (draws,), to (draws,)."""

    def __init__(
        self,
        priors: PriorSet,
        function: Callable[[dict[str, Tensor]], Tensor],
        size: int = 64,
        differentiable: bool = False,
    ) -> None:
        self.priors, self.function, self.differentiable = priors, function, differentiable
        self.size = size
        self.cost = size

    def log_likelihood(self, u: Tensor) -> Tensor:
        values = {name: value[0] for name, value in self.priors.named(u).items()}
        return self.function(values).unsqueeze(0)
