"""Sampling a periodic model with its phases taken in the middle of the data."""

from dataclasses import replace

import torch
from torch import Tensor

from steadfit.engines import sampling
from steadfit.engines.draws import Draws
from steadfit.problem.centring import Centring
from steadfit.problem.problem import Problem

LARGEST_LOGIT = 35.0


def sample_centred(problem: Problem, centring: Centring, method: str, draws: int | None) -> Draws:
    """`sampling.sample`, in the problem's own coordinates whichever were used."""
    centred = centring.applied(problem)
    found = sampling.sample(centred, method, draws)
    if centred is problem:
        return found
    if centring.out_of_reach(problem.priors.constrain(found.u)):
        return sample_centred(problem, centring._replace(pairs=()), method, draws)
    places = [problem.priors.free_rows.index(row) for row in centring.rows]

    def at_zero(u: Tensor) -> Tensor:
        opened, u = problem.priors.unconstrain(centred.reported(u)), u.clone()
        u[:, places] = opened[:, places].nan_to_num(LARGEST_LOGIT, LARGEST_LOGIT, -LARGEST_LOGIT)
        return u

    u = torch.cat([at_zero(found.u[..., chunk]) for chunk in centred.chunks(found.u)], 2)
    return replace(found, u=u, best=at_zero(found.best.unsqueeze(-1))[..., 0], emulator=None)
