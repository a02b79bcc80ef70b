"""Moving a part of a user's model onto a feature that it has missed.

Far from a narrow line the likelihood is flat, so no climb leads there, and a random start must get
its position, width and height right at once. Here the residuals give the position and the width.
Each pair of parameters is tried in those two roles, and the linear ones are solved for.
"""

from itertools import permutations
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from steadfit.problem import features
from steadfit.problem.autograd import derivative
from steadfit.problem.coordinates import Flat
from steadfit.problem.features import Feature, Residuals
from steadfit.problem.newton import JACOBIAN_ELEMENTS, linearised, normal_equations
from steadfit.problem.noise import Noise
from steadfit.problem.observations import Observations
from steadfit.problem.priors import PriorSet
from steadfit.problem.target import Climb, Draw

if TYPE_CHECKING:
    from steadfit.problem.problem import Problem

FEATURES = 5
STARTS_EACH, STARTS_A_ROLE = 4, 2
"""For each feature, and of those for each parameter that is tried as its position."""
SPREAD_POINTS, FEATURE_POINTS, PARAMETER_POINTS = 128, 96, 32
"""What a search looks at: points from everywhere, about each feature, and that set a parameter."""
LOCAL_POINTS, LOCAL_SHARE = 2048, 0.1
KEPT_STRENGTH = 10.0
"""In σ. A broad feature keeps as many more points as it takes to stay so strong."""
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


def local(problem: "Problem", u: Tensor) -> Tensor:
    """Which numbers (dim,) change the curve at u (1, dim) at only a few of the points."""
    some = problem.thinned(LOCAL_POINTS)
    spread = 1 / _shares(some, u).square().sum(1)
    return pad(~(spread > LOCAL_SHARE * some.points), (0, problem.dim - problem.curve_dim))


def focused(problem: "Problem", u: Tensor) -> "Problem":
    """The few points that decide between the curve at u (1, dim) and those that take a feature."""
    found, runs = _scanned(problem, u)
    return _on(problem, found.order[0, _telling(problem, u, found, runs)])


def placements(
    problem: "Problem", u: Tensor, draw: Draw, climb: Climb, however_faint: bool
) -> tuple["Problem", Tensor] | None:
    """`focused`, and points (count, dim) at which the curve has taken up one of its features.

    Those for the strongest come first. The model is never called outside its priors.
    """
    found, runs = _scanned(problem, u)
    if not (however_faint or runs[0].strength > features.by_chance(problem)):
        return None
    places = _telling(problem, u, found, runs)
    guide = _guide(problem, found, places)
    count = int(min(SCAN_DRAWS, SCAN_BUDGET * problem.points / problem.cost + 16))
    here, others = (guide.reported(at[:, : guide.dim])[0] for at in (u.unsqueeze(-1), draw(count)))
    sane = here.abs() <= RUNAWAY * others.abs().nanquantile(0.9, 1, True)
    here = here.where(sane, others.nanmedian(1, True).values)
    flat = _unbounded(guide, u)
    positions, widths = _extents(found, runs)
    settings = _settings(flat, here, others, positions)
    settings = torch.stack([_within_priors(guide, each, here) for each in settings])
    linear, starts = _linear(flat, here, settings[:, :, 0]), []
    for k, run in enumerate(runs):
        trials, roles = _trials(here, others, settings[:, :, k], widths[k], linear)
        allowed = _opened(guide, trials.T).isfinite().all(0).nonzero().squeeze(1)
        most = int(TRIAL_BUDGET / (len(runs) * guide.size * guide.dim)) + 1
        chosen = allowed[torch.randperm(len(allowed))[:most]]
        if len(chosen):
            within = (places >= run.first) & (places < run.first + run.length)
            solved = _solved(guide, flat, trials[chosen], linear)
            starts.append(_best(flat, solved, roles[chosen], within, found.values[0, places]))
    if not starts or not len(values := torch.cat(starts)):
        return None
    ends = climb(guide, _opened(guide, values.T).T)
    moved = torch.cat([ends, u[:, guide.dim :].expand(len(ends), -1)], 1)
    return _on(problem, found.order[0, places]), moved


def _scanned(problem: "Problem", u: Tensor) -> tuple[Residuals, list[Feature]]:
    found = features.residuals(problem, u.unsqueeze(-1))
    return found, features.strongest(found, FEATURES)


def _opened(guide: "Problem", values: Tensor) -> Tensor:
    """The numbers for free values (dim, count), which are not finite outside a prior."""
    return guide.priors.unconstrain(values.unsqueeze(0))[0]


def _within_priors(guide: "Problem", values: Tensor, otherwise: Tensor) -> Tensor:
    return values.where(_opened(guide, values).isfinite(), otherwise)


def _on(problem: "Problem", points: Tensor) -> "Problem":
    return problem.subset(points.sort().values) if problem.separable else problem


def _shares(problem: "Problem", u: Tensor) -> Tensor:
    """Each point's part (the curve's numbers, points) in how the curve changes with each number."""
    theta = problem.split(u.unsqueeze(-1))[0]
    columns = torch.cat([linearised(part, u, theta)[1][..., 0] for part in problem.split_up()], 1)
    squares, variance = columns.square(), problem.rows.variance
    if variance is not None and not problem.rows.correlated and variance.all():
        squares = squares / variance[:, 0, 0]
    return squares / squares.sum(1, keepdim=True)


def _telling(problem: "Problem", u: Tensor, found: Residuals, runs: list[Feature]) -> Tensor:
    """Their places in the order of x."""
    if not problem.pointwise:
        return found.order[0].argsort()
    shares = _shares(problem, u)[:, found.order[0]].nan_to_num().amax(0)
    chance = SPREAD_POINTS / problem.points + PARAMETER_POINTS * shares
    for first, length, strength in runs:
        share = max(FEATURE_POINTS / (5 * length), (KEPT_STRENGTH / max(strength, 1.0)) ** 2)
        chance[max(first - 2 * length, 0) : first + 3 * length] += share
    return (torch.rand(problem.points) < chance).nonzero().squeeze(1)


def _guide(problem: "Problem", found: Residuals, places: Tensor) -> "Problem":
    """The curve alone on those points, by plain least squares."""
    y, precision = (column[0, places].view(-1, 1, 1) for column in (found.y, found.precision))
    rows = Observations(y, y.new_ones(1, 1, 1), precision)
    guide = problem.changed(rows, [problem.inputs[0][:, found.order[0, places]]])
    guide.noise, guide.priors = Noise(), problem.priors.leading(len(problem.curve.names))
    return guide


def _unbounded(guide: "Problem", u: Tensor) -> "Problem":
    """The same in the parameters' own values, in which some are linear."""
    flat, priors = guide.changed(guide.rows), guide.priors
    values = zip(priors.names, priors.constrain(u[:, : guide.dim, None]).flatten(), strict=True)
    flat.priors = PriorSet({k: Flat() if k in priors.free else v for k, v in values})
    return flat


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


def _settings(flat: "Problem", here: Tensor, others: Tensor, positions: Tensor) -> Tensor:
    """Values (2, parameters, features) that might put a part of the curve at each position.

    One is the position itself. The other, for a redshift or the like, is whichever of the `others`
    most changes the curve there.
    """
    direct = positions.expand(len(here), -1)
    if not flat.pointwise:
        return direct.unsqueeze(0)
    scanned = []
    for row, values in enumerate(others):
        theta = flat.priors.constrain(_with(here, row, values).unsqueeze(0))
        curve = flat.curve.evaluate(positions.unsqueeze(0), theta)[:, 0]
        change = (curve - curve[:, :64].nanmedian(1, True).values).abs().nan_to_num(0.0, 0.0)
        scanned.append(values[change.argmax(1)])
    return torch.stack([direct, torch.stack(scanned)])


def _linear(flat: "Problem", here: Tensor, settings: Tensor) -> Tensor:
    """Which parameters have a slope but no curvature, wherever those `settings` put the parts."""
    points = torch.cat([_with(here, row, values) for row, values in enumerate(settings.T)], 1)
    with torch.enable_grad():
        leaf = points.unsqueeze(0).requires_grad_()
        curve = flat.curve_at(flat.priors.constrain(leaf))[0]
        total = (curve * torch.rand(len(curve), 1, 1)).sum()
        slopes = derivative(total, leaf, create_graph=True)[0]
        bends = [derivative(s.sum(), leaf, keep_graph=True)[0, k] for k, s in enumerate(slopes)]
    return slopes.nan_to_num().any(1) & ~torch.stack(bends).nan_to_num().any(1)


def _trials(
    here: Tensor, others: Tensor, settings: Tensor, width: Tensor, linear: Tensor
) -> tuple[Tensor, Tensor]:
    """Values (trials, parameters), and which is at its setting. In most, another is the width."""
    rows = (~linear).nonzero().flatten().tolist()
    forms = torch.stack([width, 1 / width, width.square(), width.log()])
    placed = {row: _with(here, row, settings[:, row]) for row in rows}
    groups = [(-1, here[:, :0]), *placed.items()]
    for position, row in permutations(rows, 2):
        options = torch.cat([forms, others[row, :2]])
        groups += [(position, _with(at.unsqueeze(1), row, options)) for at in placed[position].T]
    roles = [position for position, group in groups for _ in range(group.shape[1])]
    return torch.cat([group for _, group in groups], 1).T, torch.tensor(roles, dtype=torch.long)


def _batches(flat: "Problem", trials: Tensor) -> tuple[Tensor, ...]:
    return trials.split(max(JACOBIAN_ELEMENTS // (flat.size * flat.dim), 1))


def _solved(
    guide: "Problem", flat: "Problem", trials: Tensor, linear: Tensor, passes: int = 5
) -> Tensor:
    """The trials with the best values of their `linear` parameters, where the priors allow."""
    if not linear.any():
        return trials
    steps = torch.zeros_like(trials)
    steps[:, linear] = torch.cat([_step(flat, some, linear) for some in _batches(flat, trials)])
    solved = _within_priors(guide, (trials + steps).T, trials.T).T.contiguous()
    # From a guess of 1 at a flux of 1e-17, the first step leaves only its rounding error.
    if passes > 1 and (rough := ((solved - trials).abs() > RUNAWAY * solved.abs()).any(1)).any():
        solved[rough] = _solved(guide, flat, solved[rough], linear, passes - 1)
    return solved


def _step(flat: "Problem", trials: Tensor, linear: Tensor) -> Tensor:
    assert flat.rows.weight is not None
    mean, columns = linearised(flat, trials, flat.priors.constrain(trials.unsqueeze(-1)))
    residual, weight = torch.broadcast_tensors(
        (flat.rows.y - mean)[..., 0], flat.rows.weight[..., 0]
    )
    slope, bend = normal_equations(columns[linear], residual * weight, weight)
    # The ridge leaves alone the height of a part that lies outside the data.
    ridge = torch.diag_embed(1e-10 * bend.diagonal(dim1=1, dim2=2) + 1e-290)
    return torch.linalg.solve_ex(bend + ridge, slope.unsqueeze(-1)).result[..., 0]


def _best(flat: "Problem", trials: Tensor, roles: Tensor, within: Tensor, before: Tensor) -> Tensor:
    """The best few trials that shrink the sum of the residuals `within` from what it was."""
    assert flat.rows.weight is not None
    weight, misfits = flat.rows.weight.flatten(), []
    for some in _batches(flat, trials):
        curve = flat.curve_at(flat.priors.constrain(some.T.unsqueeze(0)))[0]
        residual = (flat.rows.y - curve)[:, 0]
        misfits.append(torch.stack([weight @ residual.square(), (weight * within) @ residual]))
    chi2, left = torch.cat(misfits, 1)
    order = chi2.argsort()
    order = order[left[order].square() < (1 - ABSORBED) * ((weight * within) @ before).square()]
    ranks = one_hot(roles[order], flat.dim).cumsum(0).gather(1, roles[order, None])[:, 0]
    return trials[order[ranks <= STARTS_A_ROLE][:STARTS_EACH]]
