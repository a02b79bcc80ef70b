"""Time `sf.flag` on waterfalls of many kinds, each beside its best peer.

    python benchmarks/flagging.py [--quick] [WORD ...]

The figure is the effective sample size a second, with every default. The peer has the same
likelihood and priors, and as many draws unless that would take minutes. It starts at the truth and
may use both cores, and its compiling is not counted. A WORD selects the cases that it names.
"""

import argparse
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from inspect import Parameter, Signature

import numpy as np
import pytensor.tensor as pt
import torch
from measuring import numpyro_rate, nutpie_rates, report, timed
from scipy import special
from torch.distributions import Uniform

import steadfit as sf
from steadfit.distributions import LogUniform
from steadfit.waterfall import chain

NOISE = 0.25
SCATTER, FRACTION = (0.01, 20.0), (1e-8, 0.5)
PEER_CELLS = 2e7
"""Draws times cells in one of the peer's chains, which keeps its run to some seconds."""


def sky(x, index):
    return 100 * (x / 100) ** -index


def trough(x, amplitude, index, depth, centre, width):
    return amplitude * (x / 100) ** -index - depth / (1 + ((x - centre) / width) ** 2)


def drifting(x, time, index, rate):
    return sky(x, index + rate * time)


INDEX = {"index": (2.55, 0.0, 5.0)}
TROUGH = INDEX | {
    "amplitude": (100.0, 1.0, 1000.0),
    "depth": (3.0, 0.0, 20.0),
    "centre": (78.0, 55.0, 190.0),
    "width": (8.0, 1.0, 30.0),
}


@dataclass
class Case:
    """`parameters` maps each name to its true value and the ends of its uniform prior."""

    times: int
    channels: int
    model: Callable = sky
    parameters: dict = field(default_factory=INDEX.copy)
    share: float = 0.01
    options: dict = field(default_factory=dict)

    def __post_init__(self):
        rng, shape = np.random.default_rng(0), (self.times, self.channels)
        self.x = np.linspace(50.0, 200.0, self.channels)
        self.truth = {name: value for name, (value, _, _) in self.parameters.items()}
        anomalies = (rng.random(shape) < self.share) * rng.uniform(10, 100, shape)
        self.data = self.mean(self.truth) + NOISE * (rng.normal(size=shape) + anomalies)
        self.noise = {} if "yerr" in self.options else {"scatter": (NOISE, *SCATTER)}
        self.noise["outlier_fraction"] = (self.share, *FRACTION)
        if self.options.get("correlated"):
            self.noise["extended_fraction"] = (1e-4, *FRACTION)

    def mean(self, values):
        time = [np.arange(float(self.times))[:, None]] * (self.model is drifting)
        return self.model(self.x, *time, **{name: values[name] for name in self.parameters})

    def flag(self):
        priors = {name: Uniform(*ends) for name, (_, *ends) in self.parameters.items()}
        priors |= {name: LogUniform(*ends) for name, (_, *ends) in self.noise.items()}
        return sf.flag(self.model, self.x, self.data, priors=priors, seed=0, **self.options)

    def start(self):
        return self.truth | {name: math.log(value) for name, (value, _, _) in self.noise.items()}

    def bounds(self):
        """Of the peer's uniform priors, which are on the logarithms of the noise's parameters."""
        logs = {name: np.log(ends) for name, (_, *ends) in self.noise.items()}
        return {name: ends for name, (_, *ends) in self.parameters.items()} | logs


def cosines(terms, channels):
    """A user's model with many parameters, and their priors: a sum of cosines across the band."""
    basis = np.cos(np.pi * np.outer(np.linspace(0, 1, channels), np.arange(terms)))
    names, tensor = [f"c{k}" for k in range(terms)], torch.from_numpy(basis)

    def model(x, **values):
        values = [values[name] for name in names]
        if isinstance(x, torch.Tensor):
            return tensor @ torch.stack(values)
        return pt.dot(basis, pt.stack(values)) if hasattr(values[0], "type") else basis @ values

    model.__signature__ = Signature(Parameter(n, Parameter.KEYWORD_ONLY) for n in ("x", *names))
    return model, {name: (1 / (k + 1), -10.0, 10.0) for k, name in enumerate(names)}


def nutpie_rate(case, draws):
    import pymc as pm

    with pm.Model() as model:
        values = {name: pm.Uniform(name, *ends) for name, ends in case.bounds().items()}
        log_sigma, log_p = values.get("scatter", math.log(NOISE)), values["outlier_fraction"]
        z = (case.data - case.mean(values)) * pt.exp(-log_sigma)
        good = pt.log1mexp(log_p) - log_sigma - 0.5 * math.log(2 * math.pi) - 0.5 * z * z
        bad = log_p - math.log(np.ptp(case.data))
        hard = case.options.get("form") == "threshold"
        pm.Potential("cells", (pt.maximum(good, bad) if hard else pt.logaddexp(good, bad)).sum())
    return max(nutpie_rates(model, case.start(), draws, tune=min(draws, 300)).values())


def chain_likelihood(case, values):
    """The forward algorithm along frequency, in JAX."""
    import jax
    import jax.numpy as jnp

    sigma, p, extended = (jnp.exp(values[name]) for name in case.noise)
    level, spread = np.array([(0.0, 1.0), *(run[:2] for run in chain.RUNS)]).T
    leave, share = 1 / np.array(chain.LENGTHS), extended / len(chain.LENGTHS)
    enter, uniform = share * leave / (1 - extended), 1 / np.ptp(case.data)
    matrix = jnp.diag(jnp.r_[1 - enter.sum(), 1 - leave]).at[0, 1:].set(enter).at[1:, 0].set(leave)
    residual = (case.data - case.mean(values)).T[..., None]
    gaussian = (1 - p) * jax.scipy.stats.norm.pdf(residual, sigma * level, sigma * spread)
    emitted = jnp.concatenate([gaussian + p * uniform, jnp.full(residual.shape, uniform)], -1)

    def step(law, emission):
        total = (law * emission).sum(-1, keepdims=True)
        return (law * emission / total) @ matrix, total

    law = jnp.tile(jnp.r_[1 - extended, share * np.ones_like(leave)], (case.times, 1))
    return jnp.log(jax.lax.scan(step, law, emitted)[1]).sum()


def chain_rate(case, post, draws):
    """PyMC has no quick scan, so the chain's peer is NumPyro. It is told the posterior's widths,
    without which its warm-up takes minutes."""
    import jax

    bounds = case.bounds()

    def logit(name, value):
        return special.logit((value - bounds[name][0]) / np.ptp(bounds[name]))

    found = {n: (v.log() if n in case.noise else v).numpy() for n, v in post.samples.items()}
    centre = {name: logit(name, value) for name, value in case.start().items()}
    width = {name: logit(name, values).std() for name, values in found.items()}

    def potential(z):
        u = {name: centre[name] + width[name] * z[name] for name in z}
        values = {n: bounds[n][0] + np.ptp(bounds[n]) * jax.nn.sigmoid(u[n]) for n in u}
        prior = sum(2 * jax.nn.log_sigmoid(value) - value for value in u.values())
        return -prior - chain_likelihood(case, values)

    return numpyro_rate(potential, dict.fromkeys(centre, 0.0), draws, tune=100, dense=False)


def cases():
    return {
        "a spectrum of 151 channels": Case(1, 151, share=0.02),
        "a spectrum of 4,096, 5 parameters": Case(1, 4096, trough, TROUGH),
        "5 by 512, yerr given": Case(5, 512, options={"yerr": NOISE}),
        "40 by 256, 20 parameters": Case(40, 256, *cosines(20, 256)),
        "100 by 151, 30% bad, threshold": Case(100, 151, share=0.3, options={"form": "threshold"}),
        "50 by 151, a model of time": Case(50, 151, drifting, INDEX | {"rate": (1e-3, -0.1, 0.1)}),
        "20 by 151, correlated": Case(20, 151, options={"correlated": True}),
        "500 by 256, 10% bad": Case(500, 256, share=0.1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", metavar="WORD")
    parser.add_argument("--quick", action="store_true", help="short runs of the peers")
    args = parser.parse_args()
    os.environ.setdefault("TQDM_DISABLE", "1")
    Case(5, 50).flag()
    for label, case in cases().items():
        if args.words and not any(word in label for word in args.words):
            continue
        seconds, post = timed(case.flag, 3)
        draws = 100 if args.quick else int(np.clip(PEER_CELLS / case.data.size, 150, 1500))
        linked, ours = "correlated" in case.options, post.ess / seconds
        theirs = chain_rate(case, post, draws // 3) if linked else nutpie_rate(case, draws)
        peer = f"{'NumPyro' if linked else 'nutpie'} {theirs:,.0f}"
        report(label, f"{ours:,.0f}", f"in {seconds:.3f} s; {peer}; {ours / theirs:.1f} times")
    if not args.words:
        data = Case(100 if args.quick else 1000, 1024).data
        seconds, _ = timed(lambda: sf.flag(None, None, data))
        report("no model, which has no peer", f"{seconds:.2f} s", f"for {data.size:,} cells")


if __name__ == "__main__":
    main()
