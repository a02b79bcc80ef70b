"""Sampling a periodic model with its phases taken in the middle of the data."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from steadfit.engines import sampling
from steadfit.engines.draws import Draws
from steadfit.problem.curves import FunctionCurve
from steadfit.problem.cycles import CentredCurve, Phase, ends
from steadfit.problem.problem import Problem

LARGEST_LOGIT = 35.0


def sample_centred(
    problem: Problem, phases: Mapping[int, Phase], method: str, draws: int | None
) -> Draws:
    """`sampling.sample`, in the problem's own coordinates whichever were used."""
    curve, x = problem.curve, problem.inputs[0]
    phases = {row: phase for row, phase in phases.items() if phase.needs_centring}
    if not phases:
        return sampling.sample(problem, method, draws)
    assert isinstance(curve, FunctionCurve)
    centred = problem.changed(problem.rows)
    centred.curve = CentredCurve(**vars(curve), phases=phases, outer=ends(curve, x))
    places = [problem.priors.free_rows.index(row) for row in phases]

    def at_zero(u: Tensor) -> Tensor:
        opened, u = problem.priors.unconstrain(centred.reported(u)), u.clone()
        u[:, places] = opened[:, places].nan_to_num(LARGEST_LOGIT, LARGEST_LOGIT, -LARGEST_LOGIT)
        return u

    found = sampling.sample(centred, method, draws)
    u = torch.cat([at_zero(found.u[..., chunk]) for chunk in centred.chunks(found.u)], 2)
    return replace(found, u=u, best=at_zero(found.best.unsqueeze(-1))[..., 0], emulator=None)
