"""Moving a part of a user's model onto a feature that it has missed.

Far from a narrow line the likelihood is flat, so no climb leads there, and a random start must get
its position, width and height right at once. Here the residuals give the position and the width.
Each pair of parameters is tried in those two roles, and the linear ones are solved for.
"""

from itertools import permutations
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from steadfit.problem import features
from steadfit.problem.autograd import derivative
from steadfit.problem.coordinates import Flat
from steadfit.problem.features import Feature, Residuals
from steadfit.problem.newton import JACOBIAN_ELEMENTS, linearised, normal_equations
from steadfit.problem.noise import Noise
from steadfit.problem.observations import Observations
from steadfit.problem.phases import with_values
from steadfit.problem.priors import PriorSet
from steadfit.problem.target import Climb, Draw

if TYPE_CHECKING:
    from steadfit.problem.problem import Problem

FEATURES = 5
STARTS_EACH = 3
SPREAD_POINTS, FEATURE_POINTS, PARAMETER_POINTS = 128, 64, 32
"""What a search looks at: points from everywhere, about each feature, and that set a parameter."""
SCAN_DRAWS, SCAN_BUDGET = 2**13, 1e5
"""The most values that are scanned for a position, and the most times the cost of one point."""
TRIAL_BUDGET = 1e8
"""The most numbers in the Jacobians of all trials."""
RUN_WIDTHS = 2.5
"""The best run for a Gaussian line is about this many σ long."""
RUNAWAY = 1e6
"""A part with nothing to fit may drift so many times beyond any plausible value."""
ABSORBED = 0.2
"""The share of a feature's χ² that a trial must remove."""


def focused(problem: "Problem", u: Tensor) -> "Problem":
    """The few points that decide between the curve at u (1, dim) and those that take a feature."""
    found = features.residuals(problem, u.unsqueeze(-1))
    runs = features.strongest(found, FEATURES)
    return _on(problem, found.order[0, _telling(problem, u, found, runs)])


def placements(
    problem: "Problem", u: Tensor, draw: Draw, climb: Climb
) -> tuple["Problem", Tensor] | None:
    """`focused`, and points (count, dim) at which the curve has taken up one of its features."""
    found = features.residuals(problem, u.unsqueeze(-1))
    runs = features.strongest(found, FEATURES)
    places = _telling(problem, u, found, runs)
    guide = _guide(problem, u, found, places)
    count = int(min(SCAN_DRAWS, SCAN_BUDGET * problem.points / problem.cost + 16))
    drawn = draw(count)[:, : problem.curve_dim]
    drawn = torch.cat([drawn, u[:, problem.curve_dim :, None].expand(-1, -1, count)], 1)
    here, others = (
        problem.priors.constrain(point)[0, guide.priors.free_rows]
        for point in (u.unsqueeze(-1), drawn)
    )
    here = here.where(
        here.abs() <= RUNAWAY * others.abs().nanquantile(0.9, 1, True),
        others.nanmedian(1, True).values,
    )
    positions, widths = _extents(found, runs)
    settings = _settings(guide, here, others, positions)
    linear = _linear(guide, here, settings[:, :, 0])
    starts = []
    for k, run in enumerate(runs):
        trials = _trials(here, others, settings[:, :, k], widths[k], linear)
        most = int(TRIAL_BUDGET / (len(runs) * guide.size * guide.dim)) + 1
        trials = trials[torch.randperm(len(trials))[:most]]
        within = (places >= run.first) & (places < run.first + run.length)
        starts.append(_best(guide, trials, linear, within, found.values[0, places]))
    if not len(values := torch.cat(starts)):
        return None
    moved = u.unsqueeze(-1).expand(-1, -1, len(values))
    # Where a climb has left a parameter's range, the trial's own value stays.
    for reached in (values, climb(guide, values)):
        changes = dict(zip(guide.priors.free, reached.T.unsqueeze(1), strict=True))
        moved = with_values(problem.priors, moved, changes)
    return _on(problem, found.order[0, places]), moved[0].T


def _on(problem: "Problem", points: Tensor) -> "Problem":
    return problem.subset(points.sort().values) if problem.separable else problem


def _telling(problem: "Problem", u: Tensor, found: Residuals, runs: list[Feature]) -> Tensor:
    """Their places in the order of x."""
    if not problem.pointwise:
        return found.order[0].argsort()
    theta = problem.split(u.unsqueeze(-1))[0]
    columns = torch.cat([linearised(part, u, theta)[1][..., 0] for part in problem.split_up()], 1)
    shares = columns[:, found.order[0]].square() * found.precision
    shares = (shares / shares.sum(1, keepdim=True)).nan_to_num(0.0, 0.0).amax(0)
    chance = SPREAD_POINTS / problem.points + PARAMETER_POINTS * shares
    for first, length, _ in runs:
        chance[max(first - 2 * length, 0) : first + 3 * length] += FEATURE_POINTS / (5 * length)
    return (torch.rand(problem.points) < chance).nonzero().squeeze(1)


def _guide(problem: "Problem", u: Tensor, found: Residuals, places: Tensor) -> "Problem":
    """Plain least squares on those points, in the values of the curve's parameters."""
    precision, points = found.precision[0, places], found.order[0, places]
    y = found.y[0, places].view(-1, 1, 1)
    rows = Observations(y, y.new_ones(1, 1, 1), precision.view(-1, 1, 1))
    guide = problem.changed(rows, [problem.inputs[0][:, points]])
    values = zip(problem.curve.names, problem.split(u.unsqueeze(-1))[0].flatten(), strict=True)
    guide.priors = PriorSet({k: Flat() if k in problem.priors.free else v for k, v in values})
    guide.noise = Noise()
    return guide


def _extents(found: Residuals, runs: list[Feature]) -> tuple[Tensor, Tensor]:
    """The features' positions and widths in x. A gap in the data does not widen them."""
    x = found.x[0]
    steps = [x[max(first - 1, 0) : first + length + 1].diff() for first, length, _ in runs]
    pitches = torch.stack([step.masked_fill(step == 0, torch.nan).nanmedian() for step in steps])
    first, length = torch.tensor([run[:2] for run in runs]).T
    return x[first + length // 2], pitches * length / RUN_WIDTHS


def _with(here: Tensor, row: int, values: Tensor) -> Tensor:
    """Copies of `here` (parameters, 1) that have these values in one row."""
    return torch.where(torch.arange(len(here)).unsqueeze(1) == row, values, here)


def _settings(guide: "Problem", here: Tensor, others: Tensor, positions: Tensor) -> Tensor:
    """Values (2, parameters, features) that might put a part of the curve at each position.

    One is the position itself. The other, for a redshift or the like, is whichever of the `others`
    most changes the curve there.
    """
    direct = positions.expand(len(here), -1)
    if not guide.pointwise:
        return direct.unsqueeze(0)
    scanned = []
    for row, values in enumerate(others):
        theta = guide.priors.constrain(_with(here, row, values).unsqueeze(0))
        curve = guide.curve.evaluate(positions.unsqueeze(0), theta)[:, 0]
        change = (curve - curve[:, :64].nanmedian(1, True).values).abs().nan_to_num(0.0, 0.0)
        scanned.append(values[change.argmax(1)])
    return torch.stack([direct, torch.stack(scanned)])


def _linear(guide: "Problem", here: Tensor, settings: Tensor) -> Tensor:
    """Which parameters have a slope but no curvature, wherever those `settings` put the parts."""
    points = torch.cat([_with(here, row, values) for row, values in enumerate(settings.T)], 1)
    with torch.enable_grad():
        leaf = points.unsqueeze(0).requires_grad_()
        curve = guide.curve_at(guide.priors.constrain(leaf))[0]
        total = (curve * torch.rand(len(curve), 1, 1)).sum()
        slopes = derivative(total, leaf, create_graph=True)[0]
        bends = [derivative(s.sum(), leaf, keep_graph=True)[0, k] for k, s in enumerate(slopes)]
    return slopes.nan_to_num().any(1) & ~torch.stack(bends).nan_to_num().any(1)


def _trials(
    here: Tensor, others: Tensor, settings: Tensor, width: Tensor, linear: Tensor
) -> Tensor:
    """(trials, parameters): one parameter at its setting and, in most, another as the width."""
    rows = (~linear).nonzero().flatten().tolist()
    forms = torch.stack([width, 1 / width, width.square(), width.log()])
    placed = {row: _with(here, row, settings[:, row]) for row in rows}
    trials = [here[:, :0], *placed.values()]
    for position, row in permutations(rows, 2):
        options = torch.cat([forms, others[row, :2]])
        trials += [_with(point.unsqueeze(1), row, options) for point in placed[position].T]
    return torch.cat(trials, 1).T


def _best(
    guide: "Problem", trials: Tensor, linear: Tensor, within: Tensor, before: Tensor
) -> Tensor:
    """The best few trials, their linear parameters solved, that shrink the residuals `within`."""
    if not len(trials):
        return trials
    assert guide.rows.weight is not None
    weight = guide.rows.weight.flatten()
    solved, misfits = [], []
    for some in trials.split(max(JACOBIAN_ELEMENTS // (guide.size * guide.dim), 1)):
        solved.append(_solved(guide, some, linear, weight) if linear.any() else some)
        curve = guide.curve_at(guide.priors.constrain(solved[-1].T.unsqueeze(0)))[0]
        residual = (guide.rows.y - curve)[:, 0]
        misfits.append(torch.stack([weight @ residual.square(), (weight * within) @ residual]))
    chi2, left = torch.cat(misfits, 1)
    taken = left.square() < (1 - ABSORBED) * ((weight * within) @ before).square()
    best = chi2.masked_fill(~taken, torch.inf).argsort()[:STARTS_EACH]
    return torch.cat(solved)[best[taken[best]]]


def _solved(
    guide: "Problem", trials: Tensor, linear: Tensor, weight: Tensor, passes: int = 5
) -> Tensor:
    mean, columns = linearised(guide, trials, guide.priors.constrain(trials.unsqueeze(-1)))
    residual = (guide.rows.y - mean)[..., 0]
    weight = weight.unsqueeze(1).expand_as(residual)
    slope, bend = normal_equations(columns[linear], residual * weight, weight)
    # The ridge leaves alone the height of a part that lies outside the data.
    ridge = torch.diag_embed(1e-10 * bend.diagonal(dim1=1, dim2=2) + 1e-290)
    steps = torch.linalg.solve_ex(bend + ridge, slope.unsqueeze(-1)).result[..., 0]
    trials = trials.clone()
    trials[:, linear] += steps
    # From a guess of 1 at a flux of 1e-17, the first step leaves only its rounding error.
    if passes > 1 and (rough := (steps.abs() > RUNAWAY * trials[:, linear].abs()).any(1)).any():
        trials[rough] = _solved(guide, trials[rough], linear, weight[:, 0], passes - 1)
    return trials
