"""The Hogg mixture beside nutpie, NumPyro and emcee. Our times include all warm-up."""

import statistics
import subprocess
import sys

import numpy as np
from measuring import (
    emcee_run,
    in_new_process,
    megabytes_above,
    numpyro_rate,
    nutpie_rates,
    report,
    timed,
)

from known import HOGG_PRIORS  # isort: skip

import steadfit as sf

DATA = sf.datasets.hogg2010()
X, Y, SIGMA = (column.numpy() for column in (DATA.x, DATA.y, DATA.yerr))
MAIN_JOB = (
    "import steadfit as sf; print(sf.fit(sf.models.line, sf.datasets.hogg2010(), outliers=True))"
)


def ours(seeds, **options):
    """ESS a second over the seeds, the median time, and the posteriors."""
    runs = [
        timed(
            lambda seed=seed: sf.fit(
                sf.models.line, DATA, priors=HOGG_PRIORS, outliers=True, seed=seed, **options
            )
        )
        for seed in range(seeds)
    ]
    times, posteriors = zip(*runs, strict=True)
    return (
        sum(float(post.ess) for post in posteriors) / sum(times),
        statistics.median(times),
        posteriors,
    )


def log_likelihood(xp, intercept, slope, fraction, mean, scale):
    variance = SIGMA**2 + scale**2
    good = xp.log1p(-fraction) - 0.5 * ((Y - intercept - slope * X) / SIGMA) ** 2 - np.log(SIGMA)
    bad = xp.log(fraction) - 0.5 * ((Y - mean) ** 2 / variance + xp.log(variance))
    return xp.logaddexp(good, bad).sum(-1)


def with_nutpie():
    import pymc as pm
    import pytensor.tensor as pt

    with pm.Model() as model:
        sites = [
            pm.Normal("intercept", 0, 500),
            pm.Normal("slope", 0, 5),
            pm.Uniform("outlier_fraction", 0, 1),
            pm.Normal("outlier_mean", 400, 300),
            pm.LogNormal("outlier_scale", 4.5, 1),
        ]
        pm.Potential("y", log_likelihood(pt, *sites))
    start = dict(zip(HOGG_PRIORS, (32.0, 2.25, 0.3, 446.0, 80.0), strict=True))
    return nutpie_rates(model, start, draws=100_000, tune=400)


def with_numpyro():
    """Both cores, a dense mass matrix, a start at the answer, and no time for compiling."""
    import jax
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer.util import initialize_model

    def model():
        priors = (
            dist.Normal(0, 500),
            dist.Normal(0, 5),
            dist.Uniform(0, 1),
            dist.Normal(400, 300),
            dist.LogNormal(4.5, 1),
        )
        sites = [numpyro.sample(*pair) for pair in zip(HOGG_PRIORS, priors, strict=True)]
        numpyro.factor("y", log_likelihood(jax.numpy, *sites))

    potential = initialize_model(jax.random.key(0), model).potential_fn
    start = dict(zip(HOGG_PRIORS, (32.0, 2.25, -1.0, 446.0, 4.4), strict=True))
    return numpyro_rate(potential, start, draws=70_000, tune=500, dense=True)


def with_emcee():
    def log_density(walkers):
        intercept, slope, logit, mean, log_scale = walkers.T[..., None]
        fraction = 1 / (1 + np.exp(-logit))
        z = (walkers[:, [0, 1, 3, 4]] - [0, 0, 400, 4.5]) / [500, 5, 300, 1]
        prior = np.log(fraction * (1 - fraction))[:, 0] - 0.5 * (z * z).sum(1)
        return prior + log_likelihood(np, intercept, slope, fraction, mean, np.exp(log_scale))

    start = np.random.default_rng(0).normal(
        [32, 2.25, -1, 446, 4.4], [10, 0.05, 0.3, 20, 0.2], (256, 5)
    )
    seconds, ess = emcee_run(log_density, start, 3000, 200)
    return ess / seconds


def main():
    peers = {f"nutpie, {name}": rate for name, rate in with_nutpie().items()}
    nutpie = max(peers.values())
    peers |= {"NumPyro NUTS": with_numpyro(), "emcee, vectorised": with_emcee()}
    for name, rate in peers.items():
        report(f"ESS a second: {name}", f"{rate:,.0f}")
    rate, seconds, posteriors = ours(60)
    report(
        "ESS a second: default",
        f"{rate:,.0f}",
        f"{rate / nutpie:.1f} x nutpie; {seconds:.3f} s a call",
    )
    many = ours(5, draws=1_000_000)[0]
    report("ESS a second: draws=1_000_000", f"{many:,.0f}", f"{many / nutpie:.1f} x nutpie")
    rate, _, chains = ours(5, method="hmc", draws=150_000)
    ess = statistics.median(float(post.ess) for post in chains)
    report(
        "ESS a second: method='hmc'",
        f"{rate:,.0f}",
        f"{rate / peers['NumPyro NUTS']:.1f} x NumPyro; ESS {ess:,.0f}",
    )

    variances = [[float(post.samples[name].var()) for name in HOGG_PRIORS] for post in posteriors]
    means = [[float(post.samples[name].mean()) for name in HOGG_PRIORS] for post in posteriors]
    measured = (np.mean(variances, 0) / np.var(means, 0, ddof=1)).min()
    claimed = statistics.mean(float(post.ess) for post in posteriors)
    report(
        "ESS from the scatter of means over 60 seeds (± 18%)",
        f"{measured:,.0f}",
        f"reported {claimed:,.0f}",
    )

    bare, whole = (
        timed(lambda code=code: in_new_process(code), 7)[0]
        for code in ("import torch, pyro", MAIN_JOB)
    )
    report(
        "New process to printed posterior, beyond the import",
        f"{whole - bare:.2f} s",
        f"of {whole:.2f} s",
    )
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            crowded = ours(15)[1]
        finally:
            busy.kill()
    report("Time with another process busy on one core", f"{crowded / seconds:.2f} x")
    report(
        "Peak memory above the import", f"{megabytes_above('import torch, pyro', MAIN_JOB):.0f} MB"
    )


if __name__ == "__main__":
    main()
