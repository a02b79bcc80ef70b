"""Running Pyro's MCMC to a checked result: on our many-chain kernel, or on Pyro's own NUTS."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from pyro.infer import MCMC, NUTS
from pyro.ops import stats
from torch import Tensor
from torch.distributions import AffineTransform, ComposeTransform, biject_to

from steadfit.engines import weights
from steadfit.engines.draws import Draws
from steadfit.engines.importance import tails_for, with_tails
from steadfit.engines.kernel import ManyChainHMC
from steadfit.engines.pool import draw
from steadfit.engines.tempering import Population
from steadfit.problem.supports import true_support
from steadfit.problem.target import Target
from steadfit.runtime import progress

MAX_R_HAT = 1.05
HOPELESS_R_HAT = 1.5
MAX_DIVERGED = 0.02
LEAST_LENGTH = 48
ATTEMPTS = 4


def _hook(label: str, total: int) -> Callable[..., None]:
    def report(kernel: Any, samples: Any, stage: str, step: int) -> None:
        if not stage.startswith("Warmup"):
            progress(label, step / total)

    return report


def _statistics(target: Target, chains: Tensor) -> tuple[float, float]:
    """The worst ESS and split R-hat of chains (dim, steps, chains)."""
    values = target.reported(chains.flatten(1).unsqueeze(0)).view(chains.shape)
    values = values - values.mean((1, 2), keepdim=True)
    values = values / values.abs().amax((1, 2), keepdim=True)
    ess = stats.effective_sample_size(values, chain_dim=2, sample_dim=1)
    # In unconstrained numbers, which have no heavy tails to hide a chain that is stuck.
    r_hat = stats.split_gelman_rubin(chains, chain_dim=2, sample_dim=1)
    worst = ess.nan_to_num(0.0).min().clamp(0, 2 * chains[0].numel())
    return float(worst), float(r_hat.nan_to_num(math.inf).max())


def many_chains(target: Target, population: Population, draws: int) -> Draws:
    """Run the many-chain kernel, for longer and with shorter steps until its checks pass."""
    count = min(max(draws // LEAST_LENGTH, 16), 4096 if population.u.is_cpu else 16384)
    length = max(-(-draws // count), LEAST_LENGTH)
    kernel = ManyChainHMC.from_target(target, population, count)
    for attempt in range(ATTEMPTS):
        # Tempered chains are in place already, and many of them tune the step size at once.
        warmup = 48 if attempt or count < 256 else 16 if count < 2048 else 8
        mcmc = MCMC(kernel, length, warmup, hook_fn=_hook("sampling", length), disable_progbar=True)
        mcmc.run()
        chains = mcmc.get_samples()["u"].transpose(0, 1)
        ess, r_hat = _statistics(target, chains)
        rates = kernel.rates()
        smooth = rates["diverged"] < MAX_DIVERGED
        trusted = smooth and r_hat < MAX_R_HAT and ess > 0.1 * min(draws, 10_000)
        if trusted or (attempt and r_hat > HOPELESS_R_HAT):
            break
        if not smooth:
            kernel.target_accept_prob = (3 + kernel.target_accept_prob) / 4
        kernel.trajectory *= 1.5
        kernel.thinning *= 2
    diagnostics = {
        "method": "hmc",
        "r_hat": r_hat,
        "chains": count,
        "acceptance": rates["accepted"],
        "divergences": rates["diverged"],
    }
    u = chains.flatten(1).unsqueeze(0)
    population = replace(population, mixture=kernel.mixture)
    return _with_evidence(target, population, u, draws, ess, trusted, diagnostics)


def stock_nuts(
    target: Target,
    population: Population,
    draws: int,
    model: Callable[[], None],
    priors: dict[str, Any],
) -> Draws:
    """Pyro's NUTS on `model`, whose sites are the target's free parameters under `priors`.

    The tempered population gives it a start and the scale of each site, and checks its answer:
    one chain cannot tell that it has missed a mode.
    """
    free = target.priors.free
    particles = target.priors.named(population.u)
    transforms, initial = {}, {}
    for name in free:
        values = particles[name][0]
        opened = biject_to(true_support(priors[name])).inv
        middle, width = opened(values).median(), opened(values).std()
        transforms[name] = ComposeTransform([opened, AffineTransform(middle, width).inv])
        initial[name] = transforms[name](values[:1]).reshape(())
    for attempt in range(2):
        length = max(draws, 200) * 3**attempt
        tuning = {"step_size": 0.2, "target_accept_prob": 0.95 if attempt else 0.8}
        kernel = NUTS(model, full_mass=True, transforms=transforms, max_plate_nesting=1, **tuning)
        hook = _hook("NUTS", length)
        mcmc = MCMC(kernel, length, 200, initial, hook_fn=hook, disable_progbar=True)
        with torch.enable_grad():
            mcmc.run()
        samples = mcmc.get_samples()
        u = target.priors.unconstrain(torch.stack([samples[name] for name in free]).unsqueeze(0))
        ess, r_hat = _statistics(target, u[0].unsqueeze(-1))
        diverged = len(mcmc.diagnostics()["divergences"]["chain 0"]) / length
        trusted = r_hat < MAX_R_HAT and ess > 30 and diverged < MAX_DIVERGED
        trusted = trusted and _agrees(u, ess, population)
        if trusted:
            break
    diagnostics = {"method": "nuts", "r_hat": r_hat, "chains": 1, "divergences": diverged}
    return _with_evidence(target, population, u, draws, ess, trusted, diagnostics)


def _agrees(u: Tensor, ess: float, population: Population) -> bool:
    """Whether a chain reaches both ends of the tempered population, and has the same middle."""
    marks = population.u.quantile(torch.tensor([0.04, 0.5, 0.96]), dim=2).unsqueeze(-1)
    low, middle, high = (u < marks).double().mean(-1)
    centred = (middle - 0.5).abs() < 2.5 * (1 / ess + 1 / 200) ** 0.5
    return bool((centred & (low > 0) & (high < 1)).all())


def _with_evidence(
    target: Target,
    population: Population,
    u: Tensor,
    draws: int,
    ess: float,
    trusted: bool,
    diagnostics: dict[str, Any],
) -> Draws:
    """The chains, thinned to `draws`, and the evidence by bridge sampling (Meng & Wong 1996)."""
    u, ess = u[..., torch.linspace(0, u.shape[2] - 1, draws).long()], min(ess, 2 * draws)
    proposal = with_tails(population.mixture, tails_for(target, population))
    count = int(min(max(2e8 / target.cost, 1000), 16384))
    posterior = u[..., :: -(-u.shape[2] // count)]
    density = target.log_density(posterior)
    inside = density - proposal.log_prob(posterior)
    outside = draw(target, proposal, count).log_weights
    effective = min(ess, posterior.shape[2]) + 1e-9
    odds, estimate = math.log(effective / count), inside.median()
    for _ in range(20):
        upward = torch.nn.functional.logsigmoid(outside - estimate + odds) - odds
        downward = torch.nn.functional.logsigmoid(estimate - inside - odds)
        estimate = estimate + weights.log_mean(upward) - weights.log_mean(downward)
    error = torch.hypot(
        weights.log_mean_error(upward),
        weights.log_mean_error(downward) * math.sqrt(posterior.shape[2] / effective),
    )
    best = posterior[..., int(density.argmax())]
    return Draws(
        u, best, torch.tensor([ess]), estimate, error, torch.tensor([trusted]), diagnostics
    )
