"""Errors from the curvature at an optimum, and the parameters that it leaves unconstrained."""

from typing import NamedTuple

import torch
from torch import Tensor

from steadfit.engines.optimizer import Optimum, scaled_eigen
from steadfit.problem.priors import PriorSet
from steadfit.problem.target import Target

SINGULAR = 2e-14
"""An eigenvalue of a correlation matrix below this is zero, to rounding."""
FLAT_DROP = 0.02
"""Three standard errors from the top, ln L should have fallen by 4.5; this is no fall at all."""
SATURATED = 40.0
SLIDING = 30.0
"""The error of a logarithm or logit is larger only where a climb was still nearing the edge."""


class Spread(NamedTuple):
    """For each object, in the unconstrained numbers."""

    root: Tensor
    """The covariance is root @ root.mT."""
    loose: Tensor
    """(objects, dim): the density does not fall off along this number, on one side or both."""


def spread(
    target: Target, optimum: Optimum, structure: Tensor | None = None, roots: Tensor | None = None
) -> Spread:
    """`structure` is a Gauss-Newton matrix for the leading numbers.

    It is singular wherever two parameters do one job; the Hessian is so only at the very top.
    `roots`, from `sharpened`, overrule both.
    """
    root, loose = inverse_root(optimum.curvature)
    if structure is not None and structure.shape[1]:
        loose[:, : structure.shape[1]] |= inverse_root(structure)[1]
    cov = root @ root.mT
    errors = cov.diagonal(dim1=1, dim2=2).sqrt()
    everyone = torch.ones(len(root), dtype=torch.bool)
    flat, irregular = _probed(target, optimum, cov / errors.unsqueeze(1), everyone)
    if irregular.any():
        # Far from a parabola, the covariance may not point along the flat direction.
        flat |= _probed(target, optimum, torch.diag_embed(errors), irregular)[0]
    if flat.any():
        up, down = flat.unbind(1)
        side = up.double() - down.double()
        loose |= (up | down) & ~_just_inside(target.priors, optimum.u[..., None], errors, side)
    if roots is not None:
        sharp = roots[:, :1, :1].isfinite()
        root, loose = roots.where(sharp, root), loose & ~sharp[..., 0]
    return Spread(root, loose)


def _just_inside(priors: PriorSet, u: Tensor, errors: Tensor, flat_side: Tensor) -> Tensor:
    """A top so near the end of a range that the density has no room to fall is still a top."""
    probes = u + flat_side.unsqueeze(-1) * torch.tensor([0.0, SATURATED, 2 * SATURATED])
    here, edge, beyond = priors.constrain(probes)[:, priors.free_rows].unbind(2)
    ends = (beyond - edge).abs() < 1e-2 * (edge - here).abs()
    return ends & ((errors < SLIDING) | ~on_edge(priors, u))


def on_edge(priors: PriorSet, u: Tensor) -> Tensor:
    """Pushed further, a parameter at the edge of its range stays put, and a runaway does not."""
    probes = torch.cat([0 * u, u, u + SATURATED * u.sign()], 2)
    middle, here, beyond = priors.constrain(probes)[:, priors.free_rows].unbind(2)
    stays = (beyond - here).abs() <= 1e-2 * (beyond - middle).abs()
    return priors.nonlinear & stays & (u[..., 0].abs() > 5)


def _probed(
    target: Target, optimum: Optimum, steps: Tensor, chosen: Tensor
) -> tuple[Tensor, Tensor]:
    """Where the density stays flat (objects, sides, steps), and for whom it is no parabola."""
    steps = torch.cat([steps, -steps], 2).nan_to_num(0.0, 0.0, 0.0)
    flat, irregular = chosen.unsqueeze(1).repeat(1, steps.shape[2]), torch.zeros_like(chosen)
    # Two distances, since one could land on a mirror image or on the next period.
    for distance in (3.0, 7.0):
        for block, some in target.blocks(flat.any(1).nonzero().squeeze(1)):
            drop = drops(some, optimum.take(block), distance * steps[block])
            flat[block] &= drop < FLAT_DROP
            irregular[block] |= ((drop < 0.5) | (drop > 1000)).any(1)
    return flat.view(len(flat), 2, -1), irregular


def drops(target: Target, optimum: Optimum, steps: Tensor) -> Tensor:
    """How far the density has fallen after each of the steps (objects, dim, count) from the top."""
    limited = steps.clamp(-SATURATED, SATURATED)
    steps = torch.where(target.priors.nonlinear[:, None], limited, steps)
    return optimum.value[:, None] - target.log_density(optimum.u[..., None] + steps, False)


def inverse_root(bend: Tensor) -> tuple[Tensor, Tensor]:
    """A root of each matrix's inverse, without its null directions, and the numbers in those."""
    factor, failed = torch.linalg.cholesky_ex(bend)
    pivots = factor.diagonal(dim1=1, dim2=2).square() / bend.diagonal(dim1=1, dim2=2)
    root = torch.linalg.solve_triangular(factor.mT, torch.eye(bend.shape[1]), upper=True)
    null = torch.zeros(bend.shape[:2], dtype=torch.bool)
    doubtful = ((failed > 0) | ~(pivots.amin(1) > 1e-9)).nonzero().squeeze(1)
    if len(doubtful):
        eigenvalues, directions = scaled_eigen(bend[doubtful])
        zero = (eigenvalues < SINGULAR).unsqueeze(1)
        shares = directions / directions.norm(dim=2, keepdim=True)
        null[doubtful] = (shares.square() * zero).sum(2) > 1e-6
        root[doubtful] = torch.where(zero, 0.0, directions * eigenvalues.rsqrt().unsqueeze(1))
    return root, null
