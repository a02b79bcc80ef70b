"""Drawing from the posterior of one object, or of every object of a catalogue."""

from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor

from steadfit.api.assembly import Statuses
from steadfit.api.centring import sample_centred
from steadfit.engines import sampling
from steadfit.engines.draws import Draws
from steadfit.engines.exploration import explore, particle_count
from steadfit.errors import ConvergenceError, InputError
from steadfit.problem.centring import Centring
from steadfit.problem.objects import pick_prior
from steadfit.problem.priors import Prior
from steadfit.problem.problem import Problem
from steadfit.runtime import progress

FEW_DRAWS = 1000
PILOT_OBJECTS = 64
BLOCK_COST = 2000
"""A costlier object gains nothing from being fitted together with others."""
BLOCK_NUMBERS = 2**19


def sample_one(
    problem: Problem,
    priors: Mapping[str, Prior],
    centring: Centring,
    method: str,
    draws: int | None,
) -> Draws:
    if method != "nuts":
        return sample_centred(problem, centring, method, draws)
    from steadfit.engines.markov import stock_nuts
    from steadfit.problem.pyro_model import as_pyro_model

    model = as_pyro_model(problem, priors)
    result = stock_nuts(problem, explore(problem), draws or FEW_DRAWS, model, dict(priors))
    return sampling.require_trusted(result, ' One chain cannot cross between modes, as "auto" can.')


def sample_catalogue(
    problem: Problem,
    priors: Mapping[str, Prior],
    centring: Centring,
    method: str,
    draws: int | None,
    statuses: Statuses,
) -> Draws:
    """Blocks of objects together, then alone each one whose diagnostics failed."""
    draws = draws or FEW_DRAWS
    ledger = _Ledger(problem, draws, "reweight" if method == "auto" else method, statuses.failed)
    if method in ("auto", "reweight") and problem.cost < BLOCK_COST and not problem.has_rivals:
        _in_blocks(problem, draws, ledger)
    for alone in ledger.pending().unsqueeze(1):
        own = {name: pick_prior(prior, alone) for name, prior in priors.items()}
        with suppress(ConvergenceError, InputError):
            ledger.store(alone, sample_one(problem.select(alone), own, centring, method, draws))
    statuses.mark(~ledger.result.trusted, "not converged")
    return ledger.result


class _Ledger:
    """Every object's draws, filled in as they are found."""

    def __init__(self, problem: Problem, draws: int, method: str, excluded: Tensor) -> None:
        blank = torch.full((problem.objects,), torch.nan)
        self.excluded = excluded
        self.result = Draws(
            u=torch.full((problem.objects, problem.dim, draws), torch.nan),
            best=torch.full((problem.objects, problem.dim), torch.nan),
            ess=blank.clone(),
            log_evidence=blank.clone(),
            log_evidence_error=blank.clone(),
            trusted=torch.zeros_like(excluded),
            diagnostics={"method": method, "pareto_k": blank},
        )

    def store(self, objects: Tensor, found: Draws) -> None:
        for name, value in vars(found).items():
            if isinstance(value, Tensor):
                getattr(self.result, name)[objects] = value
        self.result.diagnostics["pareto_k"][objects] = found.diagnostics.get("pareto_k", torch.nan)
        progress("objects", float(self.result.trusted.double().mean()))

    def pending(self) -> Tensor:
        return (~self.result.trusted & ~self.excluded).nonzero().squeeze(1)


def _in_blocks(problem: Problem, draws: int, ledger: _Ledger) -> None:
    everyone, climb = ledger.pending(), False
    if len(everyone) > 3 * PILOT_OBJECTS:
        pilot = everyone[torch.randperm(len(everyone))[:PILOT_OBJECTS]]
        ledger.store(pilot, tempered := sampling.sample_block(problem.select(pilot), draws))
        climb = sampling.climbing_suffices(problem.select(pilot), tempered)
    step = max(BLOCK_NUMBERS // (max(particle_count(problem), draws) * problem.dim), 2)
    # A further pass mends most failures, which are chance, at the price of a batch.
    for quick in (True,) * climb + (False, False):
        for block in ledger.pending().split(step):
            if len(block) > 1:
                ledger.store(block, sampling.sample_block(problem.select(block), draws, quick))
