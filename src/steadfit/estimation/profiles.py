"""From a best fit to each parameter's profile interval, in the user's own terms."""

from collections.abc import Iterator, Sequence
from itertools import batched

import torch
from torch import Tensor
from torch.nn.functional import normalize

from steadfit.engines.curvature import inverse_root
from steadfit.engines.profile import profile_bounds
from steadfit.estimation.starts import Starts
from steadfit.problem.build import Setup
from steadfit.problem.coordinates import Folded
from steadfit.problem.curves import Curve, FunctionCurve, LinearCurve
from steadfit.problem.cycles import cycles
from steadfit.problem.problem import Problem

CURVATURE_ELEMENTS = 2**22
"""Parameters are profiled together while their searches' curvature matrices fit in this."""
SWEPT = 8192
LARGEST_LOGARITHM = 700.0
"""A value on the very edge of its range has an infinite logarithm or logit. This one is finite."""


def profile_intervals(
    whole: Setup, curve: Curve, theta: Tensor, sigmas: float
) -> dict[str, Tensor]:
    """Each free parameter's bounds (objects, 2), about the best fit `theta` in `curve`'s terms."""
    count = len(curve.names)
    intervals: dict[str, Tensor] = {}
    public = curve.public(theta[:, :count])
    for exposed, names in _groups(whole):
        best = torch.cat([exposed.curve.internal(public), theta[:, count:]], 1)
        intervals |= _intervals(exposed, best, names, sigmas)
    return intervals


def _groups(whole: Setup) -> Iterator[tuple[Setup, Sequence[str]]]:
    """The free parameters, in groups that are coordinates of one and the same problem."""
    free = [name for name in whole.names if not isinstance(whole.given.get(name), Tensor)]
    derived = whole.curve.names if isinstance(whole.curve, LinearCurve) else ("amplitude",)
    plain = []
    for name in free:
        if name in derived and not isinstance(whole.curve, FunctionCurve):
            yield whole.exposing(name), [name]
        else:
            plain.append(name)
    step = max(CURVATURE_ELEMENTS // (2 * whole.objects * len(free) ** 2), 1)
    for start in range(0, len(plain), step):
        yield whole, plain[start : start + step]


def _intervals(
    exposed: Setup, best: Tensor, names: Sequence[str], sigmas: float
) -> dict[str, Tensor]:
    problem, count = exposed.flat(best.expand(-1, -1, 2)), len(exposed.curve.names)
    centring, swept = exposed.centring(phases_too=False), {}
    if centring.rows:
        problem = centring.applied(problem)
        best = torch.cat([problem.curve.internal(best[:, :count]), best[:, count:]], 1)
        swept = _swept(problem, best, centring.rows, sigmas)
        if not (names := [name for name in names if name not in swept]):
            return swept
    priors = problem.priors
    guess = torch.cat([Starts(exposed, None).theta, best[:, count:]], 1)
    edge = torch.where(priors.nonlinear, LARGEST_LOGARITHM, 1e300).unsqueeze(1)
    start, home = (
        priors.unconstrain(theta[:, priors.free_rows]).clamp(-edge, edge) for theta in (best, guess)
    )
    rows = [priors.free.index(name) for name in names]
    folded = [isinstance(exposed.flat_priors[name], Folded) for name in names]
    ends = start.repeat(1, 1, 2)
    cycle = _cycle_lengths(problem, best)[:, rows]
    ends[:, rows] = profile_bounds(
        problem, start[..., 0], home[..., 0], rows, folded, cycle, sigmas
    )
    values = priors.named(ends)
    return swept | {name: _rising(values[name]) for name in names}


def _swept(problem: Problem, best: Tensor, rows: list[int], sigmas: float) -> dict[str, Tensor]:
    """The bounds of winding coefficients: their extremes over the centred problem's ellipsoid."""
    bounds: dict[str, Tensor] = {}
    priors = problem.priors
    u = priors.unconstrain(best[:, priors.free_rows])
    for pair in batched(rows, 2):
        places, pieces = [priors.free_rows.index(row) for row in pair], []
        for block, some in problem.blocks(torch.arange(problem.objects)):
            root = inverse_root(some.hessian(u[block, :, 0], False)[1])[0]
            axes = torch.linalg.qr(root[:, [*places, *problem.periodic]].mT).Q
            steps = sigmas * root @ axes @ normalize(torch.randn(axes.shape[2], SWEPT), dim=0)
            pieces.append(torch.stack(some.reported(u[block] + steps)[:, places].aminmax(dim=2), 2))
        names = (priors.free[place] for place in places)
        bounds |= dict(zip(names, torch.cat(pieces).unbind(1), strict=True))
    return bounds


def _cycle_lengths(problem: Problem, best: Tensor) -> Tensor:
    """(objects, dim): after how much each unbounded number repeats, or infinity."""
    priors, lengths = problem.priors, torch.full((problem.objects, problem.dim), torch.inf)
    found = cycles(problem.curve, problem.inputs[0], best[:, : len(problem.curve.names)])
    for place, row in enumerate(priors.free_rows):
        if row in found and priors.unchanged[place]:
            lengths[:, place] = found[row].step.abs().nan_to_num(torch.inf)
    return lengths


def _rising(pairs: Tensor) -> Tensor:
    """Sorting would turn the upper bound into the lower one, where the search for that failed."""
    return pairs.flip(1).where(pairs[:, :1] > pairs[:, 1:], pairs)
