"""The three ways to a waterfall's posterior: folded, time-averaged and full."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steadfit.engines import weights
from steadfit.engines.draws import Draws
from steadfit.engines.mixture import Mixture
from steadfit.engines.tempering import Population
from steadfit.problem.priors import PriorSet
from steadfit.problem.target import Target
from steadfit.waterfall.approach import approach, noise_guess, sample_from
from steadfit.waterfall.averaging import time_averaged
from steadfit.waterfall.folding import FoldedTarget
from steadfit.waterfall.levels import other_levels
from steadfit.waterfall.likelihood import Tally, WaterfallTarget
from steadfit.waterfall.scouting import Scout
from steadfit.waterfall.search import GUIDE_DRAWS, Guide, search

FOLD_TOLERANCE = 0.1
"""The most by which the folded log likelihood may miss the full one, at the most extreme draws."""
PROBED_DRAWS, PROBED_CELLS = 1000, 2**16
"""Those are sought among so many draws, of which the outermost get spectra of this many cells."""
FIRST_EXACT_CELLS, GROWTH = 32, 8
"""How many cells a fold keeps whole at first, and the factor on that when it fails."""
MOST_FOLDS = 12
FEW_ROWS = 3
"""For each term. With no more, a fold costs as much as the cells do."""
RIVALS = 32
"""The draws that are compared on every cell, where the stand-in may prefer the wrong mode."""
RIVAL_DROP, RIVAL_ERROR = 20.0, 3.0
"""A draw within this of the best ln L, which a fold puts this much too low, is in another mode."""
LEAST_SHARE = 0.05
"""Of the proposal, for each mode that is kept."""
ONE_STEP_DRAWS, ONE_STEP_BUDGET = (256, 2000), 2e8
"""The bounds on the draws that are reweighted in one step, and their cost between those."""
NEGLIGIBLE = 7.0
"""A mode whose ln evidence is this far below the best one's is dropped."""

type Start = tuple[Guide, Tally]


class Inferred(NamedTuple):
    draws: Draws
    target: Target
    """What was sampled: the full likelihood, or a fold that was checked against it."""
    method: str
    diagnostics: dict[str, Any]


def infer(full: WaterfallTarget, own: PriorSet | None, method: str, draws: int | None) -> Inferred:
    """`own` holds the priors of the model's parameters, or is None if all of them are fixed."""
    if method == "averaged":
        return _averaged(full, own, draws)
    starts = _scouted(full, own)
    folds = full.flagging.general is None and not full.flagging.correlated
    folds &= method == "auto" and full.cells.times > FEW_ROWS * full.signal.terms
    return _over_modes(full, starts, draws, folds)


def _over_modes(
    full: WaterfallTarget, starts: list[Start], draws: int | None, folds: bool
) -> Inferred:
    """Sample from each start at each noise level, and keep the modes that hold any evidence."""
    found = [
        (_folded(full, guide, level, draws) if folds else None) or _full(full, guide, level, draws)
        for guide, tally in starts
        for level in (tally, *other_levels(full, full.point(_centre(full, guide, tally)), tally))
    ]
    best = max(found, key=lambda mode: float(mode.draws.log_evidence))
    rivals = [
        mode.draws
        for mode in found
        if mode.draws.log_evidence > best.draws.log_evidence - NEGLIGIBLE and _apart(mode, best)
    ]
    if not rivals:
        return best
    modes = [best.draws, *rivals]
    shares = torch.cat([mode.log_evidence for mode in modes]).softmax(0).clamp(min=LEAST_SHARE)
    mixture = Mixture.blend([Mixture.matching(mode.u) for mode in modes], shares.tolist())
    population = replace(
        Population.of(mixture.sample(GUIDE_DRAWS)),
        mixture=mixture,
        log_evidence=best.draws.log_evidence,
    )
    return Inferred(sample_from(full, population, draws), full, "full", {"route": "several modes"})


def _apart(first: Inferred, second: Inferred) -> bool:
    spread, centre = zip(
        *(torch.std_mean(mode.draws.u, 2) for mode in (first, second)), strict=True
    )
    return bool(((centre[0] - centre[1]).abs() > spread[0].minimum(spread[1])).any())


def _scouted(full: WaterfallTarget, own: PriorSet | None) -> list[Start]:
    """From the stand-in, the starts that the full likelihood does not rule out; the best first."""
    scout = Scout(full.cells, full.signal, own)
    nothing = torch.zeros(1, 0, 1)
    starts = []
    for guide in [Guide(nothing, nothing, True)] if own is None else search(scout):
        tally = _first_tally(full, scout, guide.best)
        if not guide.single or (own is not None and full.flagging.general is not None):
            guide.best = full.highest(_rivals(full, guide, tally))[:, : guide.u.shape[1]]
        starts.append((guide, tally))
    if len(starts) == 1:
        return starts
    heights = full.log_density(torch.cat([_centre(full, *start) for start in starts], 2))[0]
    hopeful = heights > heights.max() - RIVAL_DROP
    return [starts[k] for k in heights.argsort(descending=True).tolist() if hopeful[k]]


def _centre(full: WaterfallTarget, guide: Guide, tally: Tally) -> Tensor:
    return noise_guess(full.priors, guide.best, tally)[0]


def _first_tally(full: WaterfallTarget, scout: Scout, model: Tensor) -> Tally:
    u = torch.nn.functional.pad(model, (0, 0, 0, full.dim - model.shape[1]))
    sigma, bad = scout.noise_at(full.priors.constrain(u)[0, : len(full.signal.curve.names)])
    clean = (full.cells.used - bad).clamp(min=1)
    return Tally(clean, bad, clean * sigma.square())


def _rivals(full: WaterfallTarget, guide: Guide, tally: Tally) -> Tensor:
    """Some of the guide's draws, with one guess at the noise."""
    start = _centre(full, guide, tally).repeat(1, 1, RIVALS)
    start[:, : guide.u.shape[1], 1:] = guide.u[..., torch.randint(guide.u.shape[2], (RIVALS - 1,))]
    return start


def _full(full: WaterfallTarget, guide: Guide, tally: Tally, draws: int | None) -> Inferred:
    for _ in range(2):
        tally = full.tally(full.point(_centre(full, guide, tally)))
    population, route = approach(full, guide, tally)
    return Inferred(sample_from(full, population, draws), full, "full", {"route": route})


def _averaged(full: WaterfallTarget, own: PriorSet | None, draws: int | None) -> Inferred:
    """Sample the averaged likelihood, and reweight its draws to the full one.

    In one step the weights collapse, since only the model's parameters carry over: averaged data
    say little about σ, and their p is another quantity. So those two are proposed afresh from the
    full residuals.
    """
    fast = time_averaged(full)
    guide, tally = _scouted(fast, own)[0]
    fewest, most = ONE_STEP_DRAWS
    first = _full(fast, guide, tally, max(draws or 0, most)).draws
    count = int(min(max(ONE_STEP_BUDGET / full.cost, fewest), most))
    some = first.u[..., torch.randperm(first.u.shape[2])[:count]]
    slow = full.likelihood(some)
    log_weights = slow - fast.likelihood(some)
    diagnostics = {
        "one_step_draws": count,
        "one_step_ess": weights.effective_size(log_weights),
        "one_step_pareto_k": weights.pareto_k(log_weights),
        "averaged_log_evidence": first.log_evidence,
    }
    dim = guide.u.shape[1]
    best = weights.take(some, slow.argmax(1, keepdim=True))
    guide = Guide(first.u[:, :dim], best[:, :dim], guide.single)
    tally = _first_tally(full, Scout(full.cells, full.signal, None), guide.best)
    result = _over_modes(full, [(guide, tally)], draws, folds=False)
    return result._replace(method="averaged", diagnostics=diagnostics | result.diagnostics)


def _folded(
    full: WaterfallTarget, guide: Guide, tally: Tally, draws: int | None
) -> Inferred | None:
    """Fold, sample and check. If the check fails, fold again about the posterior, and then with
    more cells kept whole. None means that folding would save nothing."""
    centre, exact = _centre(full, guide, tally), FIRST_EXACT_CELLS
    rivals = None if guide.single else _rivals(full, guide, tally)
    dim = guide.u.shape[1]
    for folds in range(1, MOST_FOLDS + 1):
        fold = FoldedTarget(full, full.point(centre), exact)
        if rivals is not None and _has_rival(full, fold, rivals):
            return None
        population, route = approach(fold, guide, fold.tally)
        result = sample_from(fold, population, draws)
        best, error = result.best.unsqueeze(-1), _fold_error(full, fold, result.u)
        if rivals is not None:
            # The fold's own draws say nothing of a mode that it has wrongly suppressed.
            rivals[:, dim:] = result.u[:, dim:, torch.randint(result.u.shape[2], (RIVALS,))]
            error = max(error, _error_among(full, fold, rivals))
        if error < FOLD_TOLERANCE:
            figures = {"folds": folds, "exact_cells": len(fold.near.z), "fold_error": error}
            return Inferred(result, fold, "folding", figures | {"route": route})
        if fold.log_density(best) - fold.log_density(centre) < 2 * full.dim or folds % 3 == 0:
            exact *= GROWTH
        if 4 * exact > full.cells.used:
            return None
        model = result.u[:, :dim] if guide.single else guide.u
        centre, guide = best, Guide(model, best[:, :dim], guide.single)
    return None


def _error_among(full: WaterfallTarget, fold: FoldedTarget, u: Tensor) -> float:
    """The largest difference from the full likelihood, discounted at the poorer of the points u."""
    true = full.likelihood(u)
    weight = (true - true.max() + full.dim).clamp(max=0).exp()
    return float((weight * (true - fold.likelihood(u)).abs()).max())


def _has_rival(full: WaterfallTarget, fold: FoldedTarget, rivals: Tensor) -> bool:
    """Whether another mode fits about as well with other cells flagged. No one fold holds both."""
    true = full.likelihood(rivals)
    return bool(
        ((true > true.max() - RIVAL_DROP) & (true - fold.likelihood(rivals) > RIVAL_ERROR)).any()
    )


def _fold_error(full: WaterfallTarget, fold: FoldedTarget, u: Tensor) -> float:
    """The largest difference from the full likelihood, at the draws where the fold is most
    strained: those with the farthest spectrum, the extreme rates and the most unlike noise."""
    u = u[..., :: -(-u.shape[2] // PROBED_DRAWS)]
    outer = Mixture.matching(u).log_prob(u)[0].argsort()[: max(PROBED_CELLS // fold.size, 16)]
    u = u[..., torch.cat([outer, u[0].argmin(1), u[0].argmax(1)])]
    point, reference = full.point(u), fold.reference
    change = (point.model - reference.model) / reference.sigma
    strains = [
        fold.sums.clean.per_channel(change).sum(1),
        point.fraction,
        -point.fraction,
        (point.sigma / reference.sigma).log().abs(),
    ]
    probes = u[..., torch.stack(strains).argmax(1).unique()]
    return float((full.likelihood(probes) - fold.likelihood(probes)).abs().max())
