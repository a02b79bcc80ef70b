"""Reweighting draws from a heavy-tailed proposal to the posterior."""

import torch
from torch import Tensor

from steadfit.engines import weights
from steadfit.engines.draws import Draws
from steadfit.engines.mixture import Mixture
from steadfit.engines.patching import LOCAL_DIM, WILD_WEIGHT, extended, patched
from steadfit.engines.pool import Pool, draw, joined
from steadfit.engines.tempering import Population
from steadfit.problem.target import IMPOSSIBLE, Target

TAIL_SHARE = 0.08
"""This much of the proposal follows the hotter stages, to reach far tails and lesser modes."""
GOOD_EFFICIENCY, FAIR_EFFICIENCY, NOISY_EFFICIENCY = 0.72, 0.5, 0.2
LEAST_EFFICIENCY, HOPELESS = 0.03, 0.01
"""Shares of the draws that are effective: what to aim at, and what can still be trusted."""
MANY_DRAWS = 20_000
SPARE_DRAWS, SPARE_COST = 8192, 1e6
"""Draws within both limits add little to the time of a call."""
MAX_COMPONENTS = 48
PATCHED_K = 0.6
"""A proposal is mended before its Pareto k reaches the limit."""
RIDGE_COMPONENTS = 12
"""A posterior that needs this many components is probably a thin, curved ridge."""
PATCHES = 4
MEASURED_WIDTH, LONG_TAIL = 0.1, 1.5
"""In the logarithm of a width: the error of one that is far from zero, and its tail's scale."""


def tails_for(target: Target, population: Population) -> Mixture:
    """Wide components for the far tails: a few stages of the tempering, and any known mode."""
    history = population.history
    if not history:
        if target.dim >= 10:
            wide = population.mixture.widened(1 + 2 / target.dim**0.5)
        else:
            wide = population.as_one_component().widened(1.5)
        return with_long_tail(target, population.mixture, wide, 2 / 3)
    tails = [
        history[place] for place in sorted({round(f * (len(history) - 1)) for f in (0.5, 0.8)})
    ]
    tails.append(history[-1].widened(1 + 1.5 / target.dim**0.5))
    prior = history[0]
    remote = target.remote_mode(prior.means[:, 0, :, 0], prior.roots[:, 0].norm(dim=2))
    if remote is not None:
        tails.append(Mixture.single(remote[0], torch.diag_embed(remote[1])))
    return Mixture.blend(tails, [1.0] * len(tails))


def with_long_tail(target: Target, core: Mixture, proposal: Mixture, share: float) -> Mixture:
    """The proposal, with a `share` for the core drawn out far down a `vanishing` width."""
    row = target.vanishing
    if row is None or not (core.roots[:, :, row].norm(dim=2) > MEASURED_WIDTH).any():
        return proposal
    means, roots = core.means.clone(), core.roots.clone()
    means[:, :, row] -= LONG_TAIL
    roots[:, :, row, row] += LONG_TAIL
    return Mixture.blend([proposal, Mixture(core.log_weights, means, roots)], [1 - share, share])


def with_tails(core: Mixture, tails: Mixture) -> Mixture:
    return Mixture.blend([core, tails], [1 - TAIL_SHARE, TAIL_SHARE])


def adapt(target: Target, population: Population, draws: int) -> tuple[Mixture, Pool]:
    """Refit and enlarge the mixture while that pays. Returns it with a pool drawn from it."""
    dim, single = target.dim, target.objects == 1
    core, tails = population.mixture, tails_for(target, population)
    count = min(max(draws // 24, 1024 if single else 512, 4 * dim * dim), max(draws, 512))
    # The more draws are to come, the more a better proposal is worth.
    good = GOOD_EFFICIENCY if draws >= MANY_DRAWS else FAIR_EFFICIENCY
    pool = draw(target, with_tails(core, tails), count)
    for attempt in range(8 if single else 5):
        efficiency = pool.low_efficiency()
        if efficiency > good or (not population.history and efficiency * pool.size < dim * dim):
            break
        candidate = _improved(core, pool, population, attempt)
        trial = draw(target, with_tails(candidate, tails), count)
        gain = trial.low_efficiency() / efficiency
        # A low efficiency is too noisy to judge by: it may only mean that new ground was found.
        if gain > 0.9 or efficiency < NOISY_EFFICIENCY:
            core, pool = candidate, trial
        if 0.7 < gain < 1.08 and efficiency > 0.3:  # It has levelled off.
            break
        if HOPELESS < efficiency < NOISY_EFFICIENCY and single and count * target.cost < 5e7:
            count = min(2 * count, 2**14)
    return core, pool


def _improved(core: Mixture, pool: Pool, population: Population, attempt: int) -> Mixture:
    """The mixture refitted to the pool, with as many more components as its draws can shape."""
    dim = core.dim
    u, shares = _training_set(pool, population, 0.3 ** (attempt + 1))
    if pool.low_efficiency() < NOISY_EFFICIENCY / 2 and attempt < 3:
        # Tempering has stopped short of some region. Reach it first, and refine afterwards.
        return core.refitted(u, shares).widened(1 + 0.5 / dim)
    most = max(min(MAX_COMPONENTS, 128 // dim), 4) if len(u) == 1 else 3
    room = int(1 / shares.square().sum(1).quantile(0.9)) // (4 * dim + dim * dim)
    return core.grown(u, shares, min(max(2 * core.components, 3), most, room))


def _training_set(pool: Pool, population: Population, trust: float) -> tuple[Tensor, Tensor]:
    """The pool, with wild weights capped, and the population, each particle worth `trust` draws."""
    # Capped at the weight of a draw of fixed rank, so that no handful of draws sets a shape.
    rank = min(4 * pool.u.shape[1], pool.size // 8)
    cap = pool.log_weights.topk(rank).values[:, -1:]
    capped = torch.minimum(pool.log_weights, cap)
    shares = weights.normalised(capped) * weights.effective_size(capped).unsqueeze(1)
    particles = population.u[..., :: -(-population.u.shape[2] // 1024)]
    # The population counts for little if the pool has found far more than it holds.
    worth = (population.log_evidence + 1 - weights.log_mean(pool.log_weights)).clamp(-10, 0).exp()
    shares = torch.cat([shares, (trust * worth).unsqueeze(1).expand(-1, particles.shape[2])], 1)
    return torch.cat([pool.u, particles], 2), shares / shares.sum(1, keepdim=True)


def weighted_pool(
    target: Target, population: Population, draws: int, spare: float = 0.0
) -> tuple[Pool, Tensor, Tensor]:
    """Weighted draws worth nearly `draws`, their Pareto k, and whether they can be trusted.

    `population.mixture` is improved along the way. Up to `spare` draws are made if fewer would
    leave resampling to repeat some.
    """
    core, pool = adapt(target, population, draws)
    if target.objects == 1 and target.dim < LOCAL_DIM and core.components >= RIDGE_COMPONENTS:
        core = extended(target, core, pool)
    proposal = with_tails(core, tails_for(target, population))
    efficiency = pool.low_efficiency()
    hopeful = efficiency > HOPELESS or target.objects > 1
    if hopeful:
        share = max(efficiency, NOISY_EFFICIENCY)
        wanted = int(max(0.75 * draws / share, min(spare, 1.3 * draws / share), 1000))
        # A pool that helped to choose between proposals would flatter the winner.
        kept = [pool] if core is population.mixture else []
        if wanted > sum(each.size for each in kept):
            pool = joined([*kept, draw(target, proposal, wanted - pool.size * len(kept))])
    k = weights.pareto_k(pool.log_weights)
    for _ in range(PATCHES if hopeful else 0):
        largest = weights.normalised(pool.log_weights).amax(1) * pool.size
        # A catalogue's block is patched only if that is cheaper than fitting its failures again.
        if ((k > PATCHED_K) | (largest > WILD_WEIGHT)).double().mean() < 0.2:
            break
        proposal, pool = patched(target, proposal, pool)
        k = weights.pareto_k(pool.log_weights)
    population.mixture = core
    return pool, k, _trusted(pool, k, population, draws)


def importance_sample(target: Target, population: Population, draws: int) -> Draws:
    """Equally weighted posterior draws, and the evidence."""
    spare = min(SPARE_DRAWS, SPARE_COST / target.cost) if target.objects == 1 else 0.0
    pool, k, trusted = weighted_pool(target, population, draws, spare)
    index = weights.resample(pool.log_weights, draws)
    u = weights.take(pool.u, index)
    return Draws(
        u,
        weights.take(pool.u, pool.log_density.argmax(1, keepdim=True))[..., 0],
        resampled_ess(target.reported(u), index),
        weights.log_mean(pool.log_weights),
        weights.log_mean_error(pool.log_weights),
        trusted,
        {
            "method": "reweight",
            "pareto_k": k,
            "efficiency": pool.efficiency(),
            "stages": len(population.history),
            "components": population.mixture.components,
        },
    )


def _trusted(pool: Pool, k: Tensor, population: Population, draws: int) -> Tensor:
    efficiency = pool.efficiency()
    enough = (efficiency > LEAST_EFFICIENCY) & (efficiency * pool.size > min(0.2 * draws, 4000))
    # An evidence well below that of the tempering means that the proposal has lost a mode.
    evidence = weights.log_mean(pool.log_weights)
    complete = evidence > population.log_evidence - 1 - 6 * population.variance.sqrt()
    return enough & complete & (k < weights.k_threshold(pool.size)) & (evidence > IMPOSSIBLE / 2)


def resampled_ess(values: Tensor, index: Tensor) -> Tensor:
    """The ESS of the worst mean, for values (objects, dim, draws) resampled by `index`."""
    copies = index.new_zeros(len(index), int(index.max()) + 1).scatter_add_(
        1, index, torch.ones_like(index)
    )
    centred = values - values.mean(2, keepdim=True)
    squares = (centred / centred.abs().amax(2, keepdim=True)).square_()
    repeats = (squares @ copies.gather(1, index).double().unsqueeze(-1))[..., 0] / squares.sum(2)
    return index.shape[1] / repeats.nan_to_num(1.0).amax(1)
