"""Finding the coefficients of a sine and a cosine that wind as a period changes."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Normal, Uniform
from torch.nn.functional import normalize

from steadfit.errors import InputError
from steadfit.problem.curves import Curve, FunctionCurve, jacobian
from steadfit.problem.cycles import (
    CHECKED_POINTS,
    WINDING,
    can_trace,
    cycles,
    ends,
    levers,
    turning,
)
from steadfit.problem.priors import Prior, PriorSet
from steadfit.problem.supports import circular_centre

HOPELESS = 100.0
"""From this lever on, a fit fails unless it is centred, or its period's prior is narrow."""
LOOSE_TURNS = 10.0
"""That prior is not narrow if it leaves the phase at x = 0 open by so many turns."""
IN_QUADRATURE = 1e-4
MULTIPLES = (1, -1, 2, -2, 3, -3)
"""A harmonic may be written as a product of sines and cosines."""
_ADVICE = "Subtract an epoch from x in the model, as in x - 2460000"


class Quadrature(NamedTuple):
    """The rows of the coefficients of the sine and the cosine of one argument."""

    sine: int
    cosine: int
    operation: int
    multiple: int
    """Of the operation's argument; negative if one of the terms is subtracted."""
    reach: float
    """The amplitude up to which their priors are the same at every phase."""


def phase_at_zero(*names: str) -> InputError:
    return InputError(
        f"The prior on {' and '.join(map(repr, names))} favours some phases at x = 0, which lies "
        "so far from the data that each cycle count would be a mode of its own. "
        f"{_ADVICE}, or use a prior that is the same at every phase."
    )


def quadratures(
    curve: Curve, x: Tensor, theta: Tensor, priors: Mapping[str, Prior]
) -> tuple[Quadrature, ...]:
    """The pairs that wind, from one object's x and trial parameters (1, parameters, 1).

    Raises:
        InputError: A pair or a phase winds hopelessly, and cannot be turned back.
    """
    if not (can_trace(curve) and (distances(x) >= WINDING).any()):
        return ()
    try:
        # Whole days over a round period would have no sine.
        return _quadratures(curve, x, theta * (1 + math.pi / 1000), priors)
    except (RuntimeError, IndexError):
        return ()  # The change may leave the range of a table inside the model.


def distances(x: Tensor) -> Tensor:
    """For each object, how far the middle of x is from zero, in units of its span."""
    low, high = x.reshape(*x.shape[:2], -1)[..., 0].aminmax(dim=1)
    return ((low + high).abs() / (2 * (high - low))).nan_to_num(0.0, 0.0)


def _quadratures(
    curve: FunctionCurve, x: Tensor, theta: Tensor, priors: Mapping[str, Prior]
) -> tuple[Quadrature, ...]:
    outer, names = ends(curve, x), curve.names
    angles, slopes = turning(curve, outer, theta)
    lever, spread = levers(slopes)[:, 0], torch.tensor([_spread(priors.get(n)) for n in names])
    hopeless = ((lever > HOPELESS) & (slopes[:, 0, 0].abs() * spread > LOOSE_TURNS)).any(1)
    circular = [name for name, prior in priors.items() if circular_centre(prior) is not None]
    for row, cycle in cycles(curve, x, theta).items() if circular else ():
        if hopeless[cycle.operation] and names[row] in circular:
            raise phase_at_zero(names[row])
    found: list[Quadrature] = []
    matches = _in_quadrature(curve, outer, theta, angles[..., 0])
    for operation, sine, cosine, multiple in matches:
        if lever[operation].max() < WINDING or {sine, cosine} & {r for p in found for r in p[:2]}:
            continue
        reach = _reach(priors.get(names[sine]), priors.get(names[cosine]))
        if reach == math.inf or (reach > 0 and hopeless[operation]):
            found.append(Quadrature(sine, cosine, operation, multiple, reach))
        elif hopeless[operation]:
            raise phase_at_zero(names[sine], names[cosine])
    # A period with neither a pair nor a phase may still have other parameters that turn it.
    enters = slopes.any(1)[:, 0]
    covered = enters.sum(1) > 1
    covered[[match[0] for match in matches]] = True
    for row in (enters[hopeless].any(0) & ~enters[covered].any(0)).nonzero()[:, 0].tolist():
        if 0 < _own_share(curve, x, theta, row) < WINDING / lever[:, row].max():
            raise InputError(
                f"x = 0 lies so far from the data that {names[row]!r} cannot be told from the "
                f"coefficients that set the phase there. {_ADVICE}."
            )
    return tuple(found)


def _slopes(curve: FunctionCurve, x: Tensor, theta: Tensor) -> Tensor:
    """Of one object's curve, (points, parameters)."""
    with torch.enable_grad():
        leaf = theta.clone().requires_grad_()
        return jacobian(curve.evaluate(x, leaf), leaf)[:, 0]


def _own_share(curve: FunctionCurve, x: Tensor, theta: Tensor, row: int) -> Tensor:
    """How much of the curve's slope in one parameter the others cannot imitate."""
    some = x[:, :: -(-x.shape[1] // CHECKED_POINTS)] if curve.pointwise else x
    slopes = normalize(_slopes(curve, some, theta).nan_to_num(), dim=0, eps=1e-300)
    others = slopes.index_fill(1, torch.tensor(row), 0.0)
    return (slopes[:, row] - others @ (others.pinverse() @ slopes[:, row])).norm()


def _in_quadrature(
    curve: FunctionCurve, outer: Tensor, theta: Tensor, angles: Tensor
) -> list[tuple[int, int, int, int]]:
    """Each operation, two rows and a multiple, for which the curve's slopes in those rows are as
    the sine of that multiple to its cosine, at both ends of the data."""
    slopes = _slopes(curve, outer, theta)[[0, -1]]
    first, second = slopes.unsqueeze(2), slopes.unsqueeze(1)
    usable, found = (first * second != 0).all(0).fill_diagonal_(False), []
    for multiple in MULTIPLES:
        for operation, angle in enumerate(2 * math.pi * multiple * angles[..., None, None]):
            misses = (first * angle.cos() - second * angle.sin()) / first.hypot(second)
            matched = (usable & (misses.abs() < IN_QUADRATURE).all(0)).nonzero().tolist()
            found += [(operation, sine, cosine, multiple) for sine, cosine in matched]
    return found


def _spread(prior: Prior | None) -> float:
    if prior is None or isinstance(prior, Tensor):
        return math.inf if prior is None else 0.0
    priors = PriorSet({"period": prior})
    return float(priors.constrain(priors.sample(prior.batch_shape.numel(), 16)).std(2).nanmedian())


def _reach(first: Prior | None, second: Prior | None) -> float:
    match first, second:
        case None, None:
            return math.inf
        case Normal(), Normal():
            same = (first.scale == second.scale) & (first.loc == 0) & (second.loc == 0)
            return math.inf if same.all() else 0.0
        case Uniform(), Uniform():
            return min(float(end.min()) for p in (first, second) for end in (-p.low, p.high))
    return 0.0
