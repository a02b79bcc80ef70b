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
    ("linear", "scatter", 300, 2),
    ("linear", "scatter", 20_000, 25),
    ("linear", "scatter", 50_000, 4),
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


def peer_draws(case, post):
    """Our draws (draws, parameters), in the peers' coordinates."""
    draws = np.column_stack([values.numpy() for values in post.samples.values()])
    if case.noise == "outliers":
        draws[:, -3], draws[:, -1] = special.logit(draws[:, -3]), np.log(draws[:, -1])
    if case.noise == "scatter":
        draws[:, -1] = np.log(draws[:, -1])
    return draws


def with_nutpie(log_density, dim, draws, tune, adaptations):
    import pymc as pm
    import pytensor.tensor as pt

    with pm.Model() as model:
        z = pm.Flat("z", shape=dim)
        pm.Potential("y", log_density(pt, partial(pm.logcdf, pm.Normal.dist()), z))
    return max(nutpie_rates(model, {"z": np.zeros(dim)}, draws, tune, adaptations).values())


def with_numpyro(log_density, dim, draws, tune):
    import jax

    def potential(sites):
        return -log_density(jax.numpy, jax.scipy.special.log_ndtr, sites["z"])

    return numpyro_rate(potential, {"z": np.zeros(dim)}, draws, tune, dense=dim < 20)


def with_emcee(case, start):
    seconds, ess = emcee_run(partial(case.log_posterior, np, special.log_ndtr), start, 400, 0)
    return ess / seconds


def ours(case):
    """The median time from the arrays to the result, and the posterior."""
    seeds = iter(range(5))

    def run():
        options = {name: case.noise == name for name in ("outliers", "scatter")}
        return sf.fit(case.model, case.data(), priors=case.priors(), seed=next(seeds), **options)

    return timed(run, 5 if case.points * case.parameters < 10**5 else 1)


def posterior(case):
    seconds, post = ours(case)
    found, size = peer_draws(case, post), case.points * case.parameters
    centre, width = found.mean(0), found.std(0)

    def log_density(xp, log_ndtr, z):
        """The peers are told where the posterior is, and how wide."""
        return case.log_posterior(xp, log_ndtr, centre + width * z)

    huge = case.points > 10**5
    draws = int(np.clip(PEER_BUDGET / size, 30 if huge else 500, 20_000))
    run = (log_density, len(centre), draws, tune := min(draws, 300))
    kindness = 1 + tune / draws  # They are not charged for their warm-up.
    rates = {"nutpie": with_nutpie(*run, ["diagonal"] + ["low rank"] * (not huge)) * kindness}
    if size <= 10**4:
        rates["NumPyro"] = with_numpyro(*run) * kindness
    if size <= 1000:
        rates["emcee"] = with_emcee(case, found[::7][:256])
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
