"""A Pyro MCMC kernel that advances many Hamiltonian chains as one tensor."""

import math
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Self

import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from pyro.ops.dual_averaging import DualAveraging
from torch import Tensor

from steadfit.engines import hamiltonian
from steadfit.engines.exploration import explore
from steadfit.engines.importance import tails_for, with_tails
from steadfit.engines.mixture import Mixture
from steadfit.engines.settling import settled
from steadfit.engines.tempering import Population
from steadfit.problem.pyro_target import PyroTarget
from steadfit.problem.target import Target
from steadfit.runtime import progress, scoped, whole_number

MAX_STEPS = 128
MAX_TEMPERED_DIM = 64
TRAJECTORY = 1.8
"""In posterior widths. With the jitter of the steps, this is about a quarter of an orbit."""


class ManyChainHMC(MCMCKernel):
    """Hamiltonian Monte Carlo on many chains at once, for Pyro's `MCMC`.

    The chains are started and preconditioned by tempering, and after each trajectory they are
    offered a jump drawn from a mixture fitted to them, which carries them between modes. Discrete
    sites are enumerated by Pyro. The model is written for one chain, as usual.

    Leave `MCMC`'s own `num_chains` at 1. Samples have shape (num_samples, chains, ...), in float64.
    Seed a run with `pyro.set_rng_seed`, as for any kernel.

    >>> import pyro, torch
    >>> import pyro.distributions as dist
    >>> def model(y):
    ...     mean = pyro.sample("mean", dist.Normal(0.0, 10.0))
    ...     with pyro.plate("points", len(y)):
    ...         pyro.sample("y", dist.Normal(mean, 1.0), obs=y)
    >>> mcmc = pyro.infer.MCMC(ManyChainHMC(model, chains=128), 20, 10, disable_progbar=True)
    >>> mcmc.run(torch.tensor([2.0, 4.0]))
    >>> mcmc.get_samples()["mean"].shape
    torch.Size([20, 128])
    """

    def __init__(
        self,
        model: Callable[..., Any] | None,
        *,
        chains: int = 256,
        target_accept_prob: float = 0.8,
        max_plate_nesting: int | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.chains = whole_number("chains", chains, 2, 2**20)
        self.target_accept_prob = target_accept_prob
        self.max_plate_nesting = max_plate_nesting
        self.device = torch.empty(0, device=device).device
        self.transforms: dict[str, Any] | None = None
        self.step_size, self.trajectory, self.thinning = 0.5, TRAJECTORY, 1
        self._initial_params: dict[str, Tensor] | None = None

    @classmethod
    def from_target(cls, target: Target, population: Population, chains: int) -> Self:
        """The kernel for a target that has been explored. Its one site, "u", is (dim, chains)."""
        kernel = cls(None, chains=chains, device=population.u.device)
        kernel.transforms = {}
        kernel._start(target, population)
        return kernel

    def _scope(self) -> AbstractContextManager[None]:
        return scoped(self.device, int(torch.randint(2**62, (), device="cpu")))

    def _start(self, target: Target, population: Population) -> None:
        self.target, self.mixture = target, population.mixture
        self._tails = tails_for(target, population)
        self._proposal = with_tails(self.mixture, self._tails)
        count = population.u.shape[2]
        u = population.u[..., torch.randperm(max(count, self.chains))[: self.chains] % count]
        self.state = hamiltonian.Chains(u, *target.gradient(u))
        self._root, self._jumps = self.mixture.within(), True

    def setup(self, warmup_steps: int, *args: Any, **kwargs: Any) -> None:
        if self.model is not None:
            with self._scope():
                target = PyroTarget(self.model, args, kwargs, self.max_plate_nesting)
                self.transforms = target.transforms
                if target.dim <= MAX_TEMPERED_DIM:
                    self._start(target, explore(target))
                else:
                    u, root, self.step_size = settled(target, self.chains)
                    gaussian = Mixture.single(u.mean(2), root)
                    self._start(target, replace(Population.of(u), mixture=gaussian))
        self._warmup_steps, self._iteration = warmup_steps, 0
        self._window: list[Tensor] = []
        self._tally = {"transitions": 0, "accepted": 0.0, "jumped": 0.0, "diverged": 0.0}
        self._restart_tuning()
        self._initial_params = self._params()

    def _restart_tuning(self) -> None:
        # The mean over many chains is nearly free of noise, so the tuning can be gentle.
        self._tuner = DualAveraging(prox_center=math.log(self.step_size), t0=3, gamma=0.3)

    def _params(self) -> dict[str, Tensor]:
        if isinstance(self.target, PyroTarget):
            return self.target.sites(self.state.u)
        return {"u": self.state.u[0]}

    @property
    def initial_params(self) -> dict[str, Tensor] | None:
        return self._initial_params

    @initial_params.setter
    def initial_params(self, params: dict[str, Tensor]) -> None:
        raise ValueError("ManyChainHMC finds its own starting points; leave out initial_params.")

    def sample(self, params: dict[str, Tensor]) -> dict[str, Tensor]:
        self._iteration += 1
        with self._scope():
            for _ in range(self.thinning):
                steps = min(math.ceil(self.trajectory / self.step_size), MAX_STEPS)
                self.state, outcome = hamiltonian.transition(
                    self.state, self.target.gradient, self._root, self.step_size, steps
                )
                jumped = self._jump() if self._jumps else 0.0
                if self._iteration > self._warmup_steps:
                    self._tally["transitions"] += 1
                    self._tally["accepted"] += float(outcome.accepted.double().mean())
                    self._tally["diverged"] += float(outcome.diverged.double().mean())
                    self._tally["jumped"] += jumped
            if self._iteration <= self._warmup_steps:
                self._adapt(float(outcome.probability.mean()), jumped)
                progress("warming up", self._iteration / self._warmup_steps)
            return self._params()

    def _jump(self) -> float:
        u = self._proposal.sample(self.chains)
        proposed = hamiltonian.Chains(u, *self.target.gradient(u))
        old, new = self._proposal.log_prob(torch.cat([self.state.u, u], 2)).chunk(2, 1)
        accepted = hamiltonian.accept(proposed.log_density - self.state.log_density + old - new)
        self.state = self.state.where(accepted, proposed)
        return float(accepted.double().mean())

    def _adapt(self, acceptance: float, jumped: float) -> None:
        self._tuner.step(self.target_accept_prob - acceptance)
        latest, average = self._tuner.get_state()
        last = self._iteration == self._warmup_steps
        self.step_size = math.exp(min(average if last else latest, 0.3))
        self._window.append(self.state.u)
        if self._iteration in {self._warmup_steps * eighths // 8 for eighths in (1, 2, 4, 6)}:
            self._refit(torch.cat(self._window[len(self._window) // 2 :][-8:], 2))
            self._window.clear()
        if last:
            self._jumps = jumped > 0.005 or self.mixture.components > 1
            self._window.clear()

    def _refit(self, u: Tensor) -> None:
        """Precondition by the chains themselves, if there are enough of them."""
        dim, count = u.shape[1:]
        if count >= 20 * dim and self.mixture.components * dim * dim < count:
            self.mixture = self.mixture.refitted(u, torch.full((1, count), 1 / count), 1)
            self._root = self.mixture.within()
        self._proposal = with_tails(self.mixture, self._tails)
        self._restart_tuning()

    def rates(self) -> dict[str, float]:
        """The shares of transitions after the warm-up that were accepted, jumped or diverged."""
        count = max(self._tally["transitions"], 1)
        return {key: self._tally[key] / count for key in ("accepted", "jumped", "diverged")}

    def logging(self) -> OrderedDict[str, str]:
        rate = self.rates()["accepted"]
        return OrderedDict([("step size", f"{self.step_size:.2e}"), ("acc. prob", f"{rate:.3f}")])

    def diagnostics(self) -> dict[str, float]:
        rates = self.rates()
        return {
            "acceptance rate": rates["accepted"],
            "jump rate": rates["jumped"],
            "divergence rate": rates["diverged"],
        }
