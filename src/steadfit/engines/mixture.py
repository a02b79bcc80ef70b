"""The proposal: a mixture of Student-t distributions fitted to weighted draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from steadfit.problem.coordinates import standard_normal
from steadfit.problem.target import CACHE_ELEMENTS, GPU_ELEMENTS


def root_of(cov: Tensor) -> Tensor:
    """A Cholesky factor that exists even if a population has collapsed in some direction."""
    variance = cov.diagonal(dim1=-2, dim2=-1)
    root, failed = torch.linalg.cholesky_ex(cov + torch.diag_embed(1e-13 * variance + 1e-290))
    fallback = torch.diag_embed(variance.nan_to_num(1.0, 1.0).clamp(min=1e-290).sqrt())
    return torch.where(failed[..., None, None] > 0, fallback, root)


def moments(u: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The mean (..., dim, 1) and covariance of draws (..., dim, draws) under normalised weights."""
    mean = u @ weights.unsqueeze(-1)
    centred = u - mean
    return mean, (centred * weights.unsqueeze(-2)) @ centred.mT


@dataclass
class Mixture:
    """One mixture for each object."""

    log_weights: Tensor
    """(objects, components)"""
    means: Tensor
    """(objects, components, dim, 1)"""
    roots: Tensor
    """(objects, components, dim, dim): lower Cholesky factors of the scale matrices."""

    @classmethod
    def single(cls, mean: Tensor, root: Tensor) -> Self:
        """One component, from a mean (objects, dim) and a covariance's lower Cholesky factor."""
        return cls(torch.zeros(len(mean), 1), mean[:, None, :, None], root.unsqueeze(1))

    @classmethod
    def matching(cls, u: Tensor, weights: Tensor | None = None) -> Self:
        """One component with the moments of the draws."""
        weights = torch.full_like(u[:, 0], 1 / u.shape[2]) if weights is None else weights
        mean, cov = moments(u, weights)
        return cls.single(mean[..., 0], root_of(cov))

    @classmethod
    def blend(cls, mixtures: Sequence[Self], shares: Sequence[float | Tensor]) -> Self:
        """Several mixtures as one."""
        logs = [
            m.log_weights + torch.as_tensor(s).log() for m, s in zip(mixtures, shares, strict=True)
        ]
        means, roots = (torch.cat([getattr(m, n) for m in mixtures], 1) for n in ("means", "roots"))
        return cls(torch.cat(logs, 1).log_softmax(1), means, roots)

    def widened(self, factor: float) -> Self:
        return type(self)(self.log_weights, self.means, self.roots * factor)

    @property
    def components(self) -> int:
        return self.means.shape[1]

    @property
    def dim(self) -> int:
        return self.means.shape[2]

    @property
    def dof(self) -> int:
        """Tails heavy enough to bound the weights, yet a shell no thicker than a Gaussian's."""
        return 2 * (3 + self.dim // 2 + max(self.dim - 10, 0))

    @cached_property
    def _whitening(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        dim, dof = self.dim, self.dof
        inverse = torch.linalg.solve_triangular(self.roots, torch.eye(dim), upper=False) / dof**0.5
        # Measured from the heaviest component, so that narrow ones far from 0 keep their digits.
        origin = self.means[torch.arange(len(self.means)), self.log_weights.argmax(1)]
        shift = -inverse @ (self.means - origin.unsqueeze(1))
        constant = math.lgamma((dof + dim) / 2) - math.lgamma(dof / 2) - dim / 2 * math.log(math.pi)
        log_norm = self.log_weights + inverse.diagonal(dim1=-2, dim2=-1).log().sum(-1) + constant
        return origin, shift.flatten(1, 2), inverse.flatten(1, 2), log_norm.unsqueeze(-1)

    def _log_joint(self, u: Tensor) -> Tensor:
        origin, shift, inverse, log_norm = self._whitening
        z = torch.baddbmm(shift, inverse, u - origin).unflatten(1, (self.components, self.dim))
        # log takes a third of the time of log1p.
        return torch.add(
            log_norm, z.square_().sum(2).add_(1).log_(), alpha=-(self.dof + self.dim) / 2
        )

    def _step(self) -> int:
        elements = 2 * CACHE_ELEMENTS if self.means.is_cpu else GPU_ELEMENTS
        return max(elements // self.means.numel(), 256)

    def log_prob(self, u: Tensor) -> Tensor:
        """(objects, draws)"""
        joints = (self._log_joint(chunk) for chunk in u.split(self._step(), 2))
        return torch.cat([_log_sum(joint) for joint in joints], 1)

    def nearest(self, u: Tensor) -> Tensor:
        """For each draw, the component whose centre is closest, in units of the typical width."""
        offsets = self.means - u.unsqueeze(1)
        scaled = torch.linalg.solve_triangular(self.within().unsqueeze(1), offsets, upper=False)
        return scaled.square().sum(2).argmin(1)

    def sample(self, draws: int) -> Tensor:
        """(objects, dim, draws)"""
        step = self._step()
        return torch.cat([self._sample(min(step, draws - n)) for n in range(0, draws, step)], 2)

    def _sample(self, draws: int) -> Tensor:
        objects, dim = len(self.means), self.dim
        # A χ² with 2n degrees of freedom is -2 ln of a product of n uniform numbers.
        uniform = 1 - torch.rand(objects, self.dof // 2, draws, dtype=torch.float32).double()
        chi2 = -2 * (uniform.prod(1) if self.dof < 200 else uniform).log()
        chi2 = chi2.view(objects, -1, draws).sum(1, keepdim=True)
        z = standard_normal(objects, dim, draws) * (chi2 / self.dof).rsqrt_()
        every = torch.baddbmm(self.means.flatten(1, 2), self.roots.flatten(1, 2), z)
        if self.components == 1:
            return every
        edges = self.log_weights.exp().cumsum(1)[:, :-1].contiguous()
        chosen = torch.searchsorted(edges, torch.rand(objects, draws))
        return every.gather(1, dim * chosen.unsqueeze(1) + torch.arange(dim).unsqueeze(1))

    def within(self) -> Tensor:
        """A root of the mean covariance of the components, which ignores the gaps between modes."""
        covariances = self.roots @ self.roots.mT
        return root_of((self.log_weights.exp()[..., None, None] * covariances).sum(1))

    def refitted(self, u: Tensor, weights: Tensor, rounds: int = 2) -> Self:
        """The mixture after some rounds of expectation-maximisation on weighted draws."""
        if self.components == 1:
            return self.matching(u, weights)
        mixture = self
        for _ in range(rounds):
            mixture = mixture._maximised(u, weights, mixture._log_joint(u).softmax(1))
        return mixture

    def _maximised(self, u: Tensor, weights: Tensor, responsibility: Tensor) -> Self:
        shares = responsibility * weights.unsqueeze(1) + 1e-290
        mass = shares.sum(2, keepdim=True)
        shares /= mass
        means, covariances = moments(u.unsqueeze(1), shares)
        # A component that rests on a few draws keeps some of its old shape, not a singular one.
        support = shares.square().sum(2).reciprocal()[..., None, None]
        kept = (self.dim / support).square().clamp(max=1) / 2
        covariances = torch.lerp(covariances, self.roots @ self.roots.mT, kept)
        log_weights = mass[..., 0].clamp(min=0.01 / self.components).log().log_softmax(1)
        return type(self)(log_weights, means, root_of(covariances))

    def grown(self, u: Tensor, weights: Tensor, components: int, rounds: int = 4) -> Self:
        """More components, started at draws that the present ones explain poorly, and refitted."""
        mixture = self
        while (count := min(components - mixture.components, -(-mixture.components // 2))) > 0:
            density = mixture.log_prob(u)
            typical = (density * weights).sum(1, keepdim=True)
            need = weights * (typical - density).clamp(0, 10 * self.dim).square() + 1e-290
            seeds = torch.multinomial(need, count).unsqueeze(1).expand(-1, self.dim, -1)
            means = u.gather(2, seeds).mT.unsqueeze(-1)
            roots = mixture.within().unsqueeze(1).expand(-1, count, -1, -1) * 0.7
            added = type(self)(torch.zeros(len(u), count), means, roots)
            mixture = self.blend([mixture, added], [1.0, 0.5 / mixture.components])
            mixture = mixture.refitted(u, weights, 2)
        return mixture.refitted(u, weights, rounds - 2)


def _log_sum(joint: Tensor) -> Tensor:
    if joint.shape[1] == 1:
        return joint[:, 0]
    top = joint.amax(1, keepdim=True)
    # exp2 is several times faster than exp in torch, and has no slow path for underflow.
    return (joint - top).mul_(1 / math.log(2)).exp2_().sum(1).log_().add_(top[:, 0])
