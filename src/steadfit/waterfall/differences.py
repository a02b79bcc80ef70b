"""Derivatives from one batch of nearby points.

A pass over the cells serves many draws at once, whereas autograd would trace every block, and
every step of a chain, twice for each parameter.
"""

import torch
from torch import Tensor

from steadfit.engines.optimizer import Derivatives
from steadfit.problem.target import Target

STEP = 0.1
"""In widths of the density: a parabola still fits, and rounding and kinks do not show."""


def differences(root: Tensor, jacobian: bool) -> Derivatives:
    """For a density whose covariance is roughly `root` @ `root`.T, by central differences."""
    dim, axes = len(root), STEP * root
    first, second = torch.triu_indices(dim, dim, 1)
    steps = torch.cat([axes, axes[:, first] + axes[:, second]], 1)
    steps = torch.cat([torch.zeros(dim, 1), steps, -steps], 1)
    inverse = torch.linalg.solve_triangular(axes, torch.eye(dim), upper=False)

    def derivatives(target: Target, u: Tensor) -> tuple[Tensor, Tensor]:
        values = target.log_density(u.unsqueeze(-1) + steps, jacobian)
        ahead, behind = (values[:, 1:] - values[:, :1]).chunk(2, 1)
        own, joint = (-ahead - behind).tensor_split([dim], 1)
        bend = torch.diag_embed(own)
        bend[:, first, second] = bend[:, second, first] = (
            joint - own[:, first] - own[:, second]
        ) / 2
        return (ahead - behind)[:, :dim] / 2 @ inverse, inverse.T @ bend @ inverse

    return derivatives
