"""Checks and exports that look at a finished fit one point at a time."""

import numpy as np
import torch
from torch import Tensor

from steadfit import likelihoods
from steadfit.data import Data
from steadfit.problem.curves import Curve, FunctionCurve, LinearCurve
from steadfit.problem.noise import Components, Noise, summed
from steadfit.problem.observations import Observations, observe
from steadfit.problem.problem import Problem, curve_at, curve_inputs
from steadfit.problem.target import CACHE_ELEMENTS

CURVED = (
    "The model curves too much within the x errors for a fit that treats it as straight across "
    "each. Fit in variables in which it is straighter, such as logarithms, or give each point a "
    "latent true x in your own Pyro model."
)


def pointwise_terms(
    curve: Curve, data: Data, noise: Noise, theta: Tensor, values: dict[str, Tensor]
) -> Tensor:
    """Each valid point's log likelihood (draws, points), given the others if they correlate."""
    rows, x, kept = observe(data, noise.scatter, every_x=not curve.pointwise)
    noise.prepare(rows)
    inputs = curve_inputs(curve, x, rows)
    draws, points = theta.shape[2], slice(None) if kept is None else data.valid[kept]
    nuisance = {name: values[name].reshape(1, -1).expand(1, draws) for name in noise.names}
    rotation = rows.rotation_matrix() if rows.correlated else None
    size = len(rows.y) * curve.size
    step = max(2 * CACHE_ELEMENTS // size, 16 if size < 2 * CACHE_ELEMENTS else 1)
    shape = draws, int(data.valid.count_nonzero())
    # NumPy asks for huge pages, which fill in half the time.
    terms = torch.from_numpy(np.empty(shape)) if theta.is_cpu else torch.empty(shape)
    for chunk in (slice(start, start + step) for start in range(0, draws, step)):
        some = {name: value[:, chunk] for name, value in nuisance.items()}
        parts = noise.components(rows, *curve_at(curve, inputs, theta[..., chunk]), some)
        if rotation is None:
            terms[chunk] = summed(parts, some)[points, 0].T
        else:
            terms[chunk] = _given_the_rest(rows, rotation, parts)[points].T
    return terms


def _given_the_rest(rows: Observations, rotation: Tensor, parts: Components) -> Tensor:
    """With precision P, a point given the rest has residual (P r) / P_ii and variance 1 / P_ii."""
    variance = rows.total_variance(parts.extra)[:, 0]
    precision = rotation.square().T @ variance.reciprocal()
    residual = rotation.T @ (parts.residual[:, 0] / variance) / precision
    return likelihoods.gaussian_residual(residual, 1 / precision)


def too_curved(problem: Problem, x: Tensor, u: Tensor) -> Tensor:
    """For each object, whether linearising in x shifts the fit at u by over a standard error.

    Across an error σ a curve's mean moves by f''σ²/2, which the likelihood leaves out.
    """
    rows, curve = problem.rows, problem.curve
    straight = isinstance(curve, LinearCurve) and (curve.model.degree or 0) <= 1
    if rows.x_variance is None or straight:
        return torch.zeros(len(u), dtype=torch.bool)
    theta, values = problem.split(u)
    step = rows.x_variance[..., 0].T.sqrt() / 2
    if not isinstance(curve, LinearCurve | FunctionCurve):
        step = torch.minimum(step, x / 2)
    left, middle, right = (curve.evaluate(curve.inputs(x + k * step), theta) for k in (-1, 0, 1))
    scale = (rows.x_variance / step.T.unsqueeze(-1).square()).nan_to_num(0.0)
    shift = (left + right - 2 * middle) * scale / 2
    variance = rows.total_variance(problem.components(theta, values).extra)
    return ~(rows.total(shift.square() / variance)[:, 0] <= 1)
