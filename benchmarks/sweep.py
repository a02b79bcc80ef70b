"""`fit` on small and large problems of every kind, each beside its peers.

Words on the command line choose cases: `sweep.py lines outliers`.
"""

import sys
from functools import partial

import numpy as np
from cases import Case
from measuring import emcee_run, numpyro_rate, nutpie_rates, report, timed
from scipy import special, stats

import steadfit as sf

CASES = [
    ("linear", "plain", 5, 1),
    ("linear", "plain", 1000, 100),
    ("linear", "plain", 10_000_000, 3),
    ("linear", "covariance", 500, 3),
    ("linear", "limits", 50, 2),
    ("linear", "limits", 10_000, 5),
    ("linear", "limits", 5000, 100),
    ("linear", "limits", 1_000_000, 2),
    ("linear", "outliers", 200, 2),
    ("linear", "outliers", 500, 30),
    ("linear", "outliers", 3000, 100),
    ("linear", "outliers", 30_000, 2),
    ("decay", "plain", 50, 2),
    ("decay", "plain", 100_000, 2),
    ("decay", "plain", 10_000_000, 2),
    ("decay", "covariance", 1000, 2),
    ("decay", "outliers", 1000, 2),
    ("lines", "plain", 1000, 15),
    ("lines", "plain", 2000, 99),
    ("lines", "limits", 600, 9),
    ("lines", "outliers", 500, 6),
]
EVIDENCE_CASES = [("decay", "plain", 50, 2), ("lines", "limits", 600, 9)]
PEER_BUDGET = 1e8
"""A peer's draws, times the points and parameters: a few seconds."""


def with_nutpie(case, draws, tune):
    import pymc as pm
    import pytensor.tensor as pt

    with pm.Model() as model:
        theta = pm.Flat("theta", shape=len(case.truth))
        pm.Potential("y", case.log_posterior(pt, partial(pm.logcdf, pm.Normal.dist()), theta))
    return max(nutpie_rates(model, {"theta": case.truth}, draws, tune).values())


def with_numpyro(case, draws, tune):
    import jax

    def potential(sites):
        return -case.log_posterior(jax.numpy, jax.scipy.special.log_ndtr, sites["theta"])

    return numpyro_rate(potential, {"theta": case.truth}, draws, tune, len(case.truth) < 20)


def with_emcee(case, post):
    """From our own draws, so that it needs no burn-in."""
    start = np.column_stack([draws.numpy()[::97][:256] for draws in post.samples.values()])
    if case.noise == "outliers":
        start[:, -3], start[:, -1] = special.logit(start[:, -3]), np.log(start[:, -1])
    seconds, ess = emcee_run(partial(case.log_posterior, np, special.log_ndtr), start, 600, 0)
    return ess / seconds


def ours(case):
    """The median time from the arrays to the result, and the posterior."""
    seeds = iter(range(5))

    def run():
        options = {"priors": case.priors(), "outliers": case.noise == "outliers"}
        return sf.fit(case.model, case.data(), seed=next(seeds), **options)

    return timed(run, 5 if case.points * case.parameters < 10**5 else 1)


def posterior(case):
    seconds, post = ours(case)
    size = case.points * case.parameters
    draws = int(min(max(PEER_BUDGET / size, 60 if case.points > 10**5 else 500), 20_000))
    tune = min(draws, 300)
    # The peers are not charged for their warm-up.
    kindness = 1 + tune / draws
    rates = {"nutpie": with_nutpie(case, draws, tune) * kindness}
    if case.points <= 10**5:
        rates["NumPyro"] = with_numpyro(case, draws, tune) * kindness
    if size <= 3000:
        rates["emcee"] = with_emcee(case, post)
    rate = float(post.ess) / seconds
    ratios = [f"{rate / rates[peer]:.1f} x {peer}" for peer in sorted(rates, key=rates.get)[::-1]]
    report(f"fit, {case}", f"{seconds:.3f} s", f"ESS {float(post.ess):,.0f}; " + "; ".join(ratios))


def evidence(case):
    """Nested sampling, to its default ESS of 10,000."""
    from nautilus import Sampler

    seconds, post = ours(case)
    sampler = Sampler(
        stats.norm(case.guess, case.doubt).ppf,
        partial(case.log_likelihood, np, special.log_ndtr),
        n_dim=case.parameters,
        n_live=500,
        n_networks=1,
        vectorized=True,
        seed=0,
    )
    spent = timed(sampler.run)[0]
    constant = -np.log(case.errors[~case.upper] * np.sqrt(2 * np.pi)).sum()
    both = f"ln Z {float(post.log_evidence):.2f} and {sampler.log_z + constant:.2f}"
    report(f"evidence, {case}", f"{seconds:.3f} s", f"{spent / seconds:.0f} x nautilus; {both}")


if __name__ == "__main__":
    for benchmark, cases in ((posterior, CASES), (evidence, EVIDENCE_CASES)):
        for options in cases:
            if set(sys.argv[1:]) <= {benchmark.__name__, *map(str, options)}:
                benchmark(Case(*options))
