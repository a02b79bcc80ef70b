"""The calls around a fit, each beside its fastest peer: `python calls.py [GROUP ...]`.

Each group yields a label, our call and the peers' calls. A peer starts from its own finished fit
wherever we start from ours.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import arviz
import emcee
import lmfit
import numpy as np
import pandas as pd
import statsmodels.api as sm
import torch
from arviz_stats.base import array_stats
from measuring import report, timed
from scipy import linalg, optimize, special, stats
from torch.distributions import Normal

import steadfit as sf

LEVEL = 0.95
TAILS = (0.025, 0.975)
TRUTH = {"amplitude": 5.0, "rate": 0.4, "level": 1.0}
PRIORS = {name: Normal(value, value / 3) for name, value in TRUTH.items()}
LOOPED = 200
"""A loop's time is proportional to its length, so a peer that loops makes only so many refits."""


class Share(NamedTuple):
    """A peer's call that does one part in `parts` of the job."""

    call: object
    parts: float


def decay(x, amplitude, rate, level):
    exp = torch.exp if torch.is_tensor(x) else np.exp
    return amplitude * exp(-rate * x) + level


def decay_jacobian(x, amplitude, rate, level):
    fall = np.exp(-rate * x)
    return np.stack([fall, -amplitude * x * fall, np.ones_like(x)], 1)


def decaying(points):
    rng = np.random.default_rng(0)
    x, errors = np.linspace(0, 10, points), rng.uniform(0.1, 0.3, points)
    return x, decay(x, **TRUTH) + errors * rng.normal(size=points), errors


def plane(points, parameters):
    rng = np.random.default_rng(0)
    x, errors = rng.normal(size=(points, parameters - 1)), rng.uniform(0.5, 2, points)
    return x, 1 + x.sum(1) + errors * rng.normal(size=points), errors


def with_ones(x):
    return np.column_stack([np.ones(len(x)), x])


def by_lmfit(x, y, errors):
    return lmfit.Model(decay).fit(y, x=x, weights=1 / errors, scale_covar=False, **TRUTH)


def by_statsmodels(x, y, errors):
    return sm.WLS(y, with_ones(x), errors**-2).fit()


def data():
    def checked(*columns):
        copies = [np.array(column) for column in columns]
        return np.logical_and.reduce([np.isfinite(copy) for copy in copies]), copies[2].min()

    def checked_matrix(cov):
        return linalg.issymmetric(cov, rtol=1e-6, atol=1e-12), linalg.cholesky(cov)

    for points in (20, 100_000, 10_000_000):
        columns = decaying(points)
        peers = {"NumPy's copies and checks": partial(checked, *columns)}
        yield f"Data, {points:,} points", partial(sf.Data, *columns), peers
    x, y, errors = decaying(1_000_000)
    frame = pd.DataFrame({"x": x, "y": y, "e": errors, "u": y < 1})
    ours = partial(sf.Data, frame.x, frame.y, frame.e, upper=frame.u)
    peers = {"NumPy's copies and checks": partial(checked, frame.x, frame.y, frame.e, frame.u)}
    yield "Data, 1,000,000 pandas rows with limits", ours, peers
    lists = [column.tolist() for column in (x, y, errors)]
    peers = {"NumPy's copies and checks": partial(checked, *lists)}
    yield "Data, lists of 1,000,000", partial(sf.Data, *lists), peers
    rows = plane(100_000, 4)[0].tolist()
    ours = partial(sf.Data, rows, y[:100_000])
    yield "Data, x as 100,000 lists", ours, {"np.array": partial(np.array, rows)}
    for points in (200, 2000):
        x, y, errors = decaying(points)
        cov = np.diag(errors**2) + 0.01 * np.exp(-abs(x - x[:, None]))
        peers = {"SciPy's issymmetric and cholesky": partial(checked_matrix, cov)}
        yield f"Data, cov of {points:,} points", partial(sf.Data, x, y, cov=cov), peers


def predict():
    def band(fit, x):
        return fit.get_prediction(with_ones(x)).conf_int(alpha=1 - LEVEL)

    for parameters, sizes in ((2, (5, 1_000_000)), (100, (100_000,))):
        columns = plane(1000, parameters)
        ours = sf.least_squares(sf.models.linear, sf.Data(*columns))
        for size in sizes:
            x = plane(size, parameters)[0]
            peers = {"statsmodels": partial(band, by_statsmodels(*columns), x)}
            label = f"predict, {parameters} linear parameters, {size:,} x"
            yield label, partial(ours.predict, x, LEVEL), peers
    columns = decaying(100)
    ours, theirs = sf.optimize(decay, sf.Data(*columns), start=TRUTH), by_lmfit(*columns)
    for size in (5, 1000, 1_000_000):
        x = np.linspace(0, 10, size)
        peers = {"lmfit": partial(theirs.eval_uncertainty, x=x, sigma=2)}
        yield f"predict, a decay, {size:,} x", partial(ours.predict, x, LEVEL), peers


def predict_posterior():
    def band(model, draws, x):
        blocks = np.array_split(x, -(-len(x) // 32))
        curves = (np.sort(model(block[:, None], *draws)) for block in blocks)
        return [ordered[:, [100, 2000, 3900]] for ordered in curves]

    def line(x, intercept, slope):
        return intercept + slope * x

    data = sf.Data(*decaying(100))
    for name, model, plain, priors in (
        ("line", sf.models.line, line, None),
        ("decay", decay, decay, PRIORS),
    ):
        post = sf.fit(model, data, priors=priors, draws=4000, seed=0)
        draws = [chain.numpy() for chain in post.samples.values()]
        for size in (5, 500, 20_000):
            x = np.linspace(0, 10, size)
            peers = {"NumPy, sorted in blocks": partial(band, plain, draws, x)}
            label = f"predict, a {name}'s posterior, {size:,} x"
            yield label, partial(post.predict, x, LEVEL), peers


def interval():
    columns = plane(1000, 100)
    ours, theirs = sf.least_squares(sf.models.linear, sf.Data(*columns)), by_statsmodels(*columns)
    peers = {"statsmodels": theirs.conf_int}
    yield "interval, curvature, 100 parameters", partial(ours.interval, LEVEL), peers
    for points in (20, 1000, 100_000):
        columns = decaying(points)
        ours, theirs = sf.optimize(decay, sf.Data(*columns), start=TRUTH), by_lmfit(*columns)
        peers = {"lmfit": partial(theirs.conf_interval, sigmas=[2])}
        yield f"interval, profile, a decay, {points:,} points", partial(ours.interval, LEVEL), peers
    for parameters in (2, 20):
        yield _linear_profile(parameters)
    post = sf.fit(sf.models.linear, sf.Data(*plane(200, 20)), draws=100_000, seed=0)
    draws = np.stack(list(post.samples.values()))
    peers = {"np.quantile": partial(np.quantile, draws, TAILS, 1)}
    yield "interval, 100,000 draws of 20 parameters", partial(post.interval, LEVEL), peers


def _linear_profile(parameters):
    x, y, errors = plane(200, parameters)
    design, target = with_ones(x) / errors[:, None], y / errors
    minimizer = lmfit.Minimizer(
        lambda p: design @ [*p.valuesdict().values()] - target,
        lmfit.create_params(**{f"c{k}": 1.0 for k in range(parameters)}),
    )
    peers = {"lmfit": partial(lmfit.conf_interval, minimizer, minimizer.leastsq(), sigmas=[2])}
    ours = partial(sf.optimize(sf.models.linear, sf.Data(x, y, errors)).interval, LEVEL)
    return f"interval, profile, {parameters} linear parameters", ours, peers


def _solution(design, y):
    """Least squares along the last axis of y, for any number of resamples at once."""
    return np.linalg.solve(design @ design.mT, design @ y[..., None])[..., 0]


def resample_linear():
    def downdated(x, y, errors):
        basis, upper = linalg.qr(with_ones(x) / errors[:, None], mode="economic")
        y, leverage = y / errors, np.einsum("ij,ij->i", basis, basis)
        pull = (y - basis @ (y @ basis)) / (1 - leverage)
        return np.cov(np.linalg.inv(upper) @ (basis.T * pull))

    def by_scipy(x, y, errors, resamples, method):
        rows = np.column_stack([with_ones(x), y]) / errors[:, None]

        def statistic(index, axis):
            drawn = rows[index].mT
            return _solution(drawn[..., :-1, :], drawn[..., -1, :]).T

        options = {"n_resamples": resamples, "batch": max(2**17 // rows.size, 1), "method": method}
        return stats.bootstrap((np.arange(len(y)),), statistic, vectorized=True, **options)

    def bca(data):
        return sf.bootstrap(sf.models.linear, data, seed=0).interval(LEVEL, "bca")

    for points, parameters in ((20, 2), (1000, 2), (1_000_000, 2), (1000, 100), (20_000, 100)):
        columns, size = plane(points, parameters), f"{points:,} points, {parameters} parameters"
        data = sf.Data(*columns)
        peers = {"SciPy's QR and leverages": partial(downdated, *columns)}
        yield f"jackknife, {size}", partial(sf.jackknife, sf.models.linear, data), peers
        resamples = 2000 if points <= 1000 else 100
        part = resamples if points * parameters < 10_000 else resamples // 10
        peer = Share(partial(by_scipy, *columns, part, "percentile"), resamples / part)
        ours = partial(sf.bootstrap, sf.models.linear, data, resamples=resamples)
        yield f"bootstrap, {resamples:,} of {size}", ours, {"scipy.stats.bootstrap": peer}
        if points * parameters < 10_000:
            peers = {"scipy.stats.bootstrap": partial(by_scipy, *columns, 2000, "bca")}
            yield "  with BCa intervals", partial(bca, data), peers


def resample_nonlinear():
    def loop(columns, choices):
        def residuals(theta, x, y, errors):
            return (decay(x, *theta) - y) / errors

        def slopes(theta, x, y, errors):
            return decay_jacobian(x, *theta) / errors[:, None]

        best = optimize.leastsq(residuals, list(TRUTH.values()), columns, slopes)[0]
        drawn = (tuple(column[index] for column in columns) for index in choices())
        return [optimize.leastsq(residuals, best, args, slopes, ftol=1e-6)[0] for args in drawn]

    rng, name = np.random.default_rng(0), "SciPy's leastsq with a Jacobian"
    for points, resamples in ((20, 2000), (1000, 2000), (100_000, 100)):
        columns, rows, part = decaying(points), np.arange(points), min(LOOPED, resamples // 5)
        data = sf.Data(*columns)
        drawn = partial(rng.integers, points, size=(part, points))
        ours = partial(sf.bootstrap, decay, data, start=TRUTH, resamples=resamples)
        peer = Share(partial(loop, columns, drawn), resamples / part)
        yield f"bootstrap, {resamples:,} of a decay, {points:,} points", ours, {name: peer}
    for points in (20, 1000, 5000):
        columns, rows, part = decaying(points), np.arange(points), min(LOOPED, points)
        rest = partial(list, [np.delete(rows, k) for k in range(part)])
        ours = partial(sf.jackknife, decay, sf.Data(*columns), start=TRUTH)
        peer = Share(partial(loop, columns, rest), points / part)
        yield f"jackknife, a decay, {points:,} points", ours, {name: peer}


def compare():
    def refitted(columns, starts):
        fits = [by_lmfit(*columns) for _ in starts]
        return pd.DataFrame({"aic": [fit.aic for fit in fits], "bic": [fit.bic for fit in fits]})

    def tabulated(fits):
        return pd.DataFrame({"aic": [fit.aic for fit in fits], "bic": [fit.bic for fit in fits]})

    for points in (20, 1_000_000):
        x, y, errors = decaying(points)
        data, degrees = sf.Data(x, y, errors), (1, 2, 3)
        ours = {k: sf.least_squares(sf.models.polynomial(k), data) for k in degrees}
        theirs = [by_statsmodels(np.vander(x, k + 1)[:, :-1], y, errors) for k in degrees]
        peers = {"statsmodels and pandas": partial(tabulated, theirs)}
        yield f"compare, 3 estimates, {points:,} points", partial(sf.compare, ours), peers
    for points in (20, 10_000):
        columns = decaying(points)
        ours = {k: sf.fit(decay, sf.Data(*columns), priors=PRIORS, seed=k) for k in (1, 2)}
        peers = {"lmfit and pandas": partial(refitted, columns, ours)}
        yield f"compare, 2 posteriors, {points:,} points", partial(sf.compare, ours), peers


def reweight():
    def bowl(centre, width):
        return lambda draws: sum(-0.5 * ((at - centre) / width) ** 2 for at in draws.values())

    def pair(library, design, y):
        def squares(draws):
            return (library.stack(list(draws.values()), 1) @ design.T - y) ** 2

        return (
            lambda draws: -0.5 * squares(draws).sum(1),
            lambda draws: -500.5 * library.log1p(squares(draws) / 1000).sum(1),
        )

    def psis(draws, fast, full, blocks=1):
        pieces = zip(*(np.split(chain, blocks) for chain in draws.values()), strict=True)
        parts = (dict(zip(draws, piece, strict=True)) for piece in pieces)
        # It takes the log likelihoods that are to be divided out.
        log_weights, k = array_stats.psislw(
            np.concatenate([fast(part) - full(part) for part in parts])
        )
        return np.exp(-special.logsumexp(2 * log_weights)), k

    def sampled(start, full, steps):
        def density(walkers):
            return full(dict(enumerate(walkers.T))) - (walkers**2).sum(1) / 200

        moves = emcee.moves.DEMove()
        sampler = emcee.EnsembleSampler(*start.shape, density, vectorize=True, moves=moves)
        sampler.run_mcmc(start, steps)
        return sampler

    rng, fast = np.random.default_rng(0), bowl(0, 1)
    for count in (4000, 1_000_000):
        draws, full = {name: rng.normal(size=count) for name in "ab"}, bowl(0.02, 0.99)
        ours, peer = (partial(call, draws, fast, full) for call in (sf.reweight, psis))
        yield f"reweight, {count:,} draws, trivial likelihoods", ours, {"ArviZ's psislw": peer}
    for count, parameters in ((4000, 2), (20_000, 100)):
        x, y, errors = plane(1000, parameters)
        design, y = with_ones(x) / errors[:, None], y / errors
        cov = np.linalg.inv(design.T @ design)
        draws = dict(enumerate(rng.multivariate_normal(cov @ design.T @ y, cov, count).T))
        ours = partial(sf.reweight, draws, *pair(torch, *map(torch.from_numpy, (design, y))))
        peers = {"ArviZ's psislw": partial(psis, draws, *pair(np, design, y), count // 200)}
        yield f"reweight, {count:,} draws of {parameters} parameters, 1,000 points", ours, peers
    for parameters in (2, 10):
        draws = {f"p{k}": rng.normal(size=4000) / 1.01**0.5 for k in range(parameters)}
        priors, full = dict.fromkeys(draws, Normal(0.0, 10.0)), bowl(3, 0.3)
        ours = partial(sf.reweight, draws, fast, full, priors=priors, seed=0)
        # Started at the answer, and charged only for our effective sample size.
        peer = partial(sampled, rng.normal(3, 0.3, (256, parameters)), full, 400)
        reached = 256 * 400 / peer().get_autocorr_time(tol=0).max()
        peers = {"emcee": Share(peer, float(ours().ess) / reached)}
        yield f"reweight with moves, {parameters} parameters", ours, peers


def exports():
    def arrays(post):
        columns = {name: getattr(post.data, name).numpy() for name in ("x", "y", "yerr")}
        return columns | {name: chain.numpy() for name, chain in post.samples.items()}

    def from_dict(x, y, yerr, intercept, slope):
        z = (y - intercept[:, None] - slope[:, None] * x) / yerr
        terms = -0.5 * z * z - np.log(yerr * (2 * np.pi) ** 0.5)
        draws = {"intercept": intercept[None], "slope": slope[None]}
        return arviz.from_dict(
            {"posterior": draws, "log_likelihood": {"y": terms[None]}, "observed_data": {"y": y}}
        )

    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "post.fit"), Path(folder, "post.npz")
        for points in (20, 1_000_000):
            post = sf.fit(sf.models.line, sf.Data(*decaying(points)), seed=0)
            peers = {"np.savez": partial(np.savez, theirs, **arrays(post))}
            yield f"save, a posterior of {points:,} points", partial(post.save, ours), peers
            yield "  load", partial(sf.load, ours), {"np.load": lambda: dict(np.load(theirs))}
            fit = by_statsmodels(*decaying(points))
            yield "  print", partial(str, post), {"statsmodels": lambda fit=fit: str(fit.summary())}
    for points in (20, 5000):
        post = sf.fit(sf.models.line, sf.Data(*decaying(points)), draws=4000, seed=0)
        peers = {"NumPy and arviz.from_dict": partial(from_dict, **arrays(post))}
        yield f"to_arviz, 4,000 draws of {points:,} points", post.to_arviz, peers


def likelihoods():
    def censored(y, mean, sigma, upper):
        terms = stats.norm.logpdf(y, mean, sigma)
        terms[upper] = special.log_ndtr((y[upper] - mean[upper]) / sigma[upper])
        return terms

    def gaussian(y, mean, sigma):
        return -0.5 * ((y - mean) / sigma) ** 2 - np.log(sigma) - 0.5 * np.log(2 * np.pi)

    def mixture(y, mean, sigma):
        good, bad = gaussian(y, mean, sigma), gaussian(y, 2.0, np.hypot(sigma, 3.0))
        return np.logaddexp(good + np.log(0.9), bad + np.log(0.1))

    def correlated(y, mean, cov):
        root = stats.Covariance.from_cholesky(np.linalg.cholesky(cov))
        return stats.multivariate_normal.logpdf(y, mean, root)

    x, y, sigma = decaying(1_000_000)
    mean, upper, own = decay(x, **TRUTH), y < 1, sf.likelihoods
    plain, tensors = (y, mean, sigma), [torch.from_numpy(at) for at in (y, mean, sigma)]
    for name, ours, peer in (
        ("gaussian", partial(own.gaussian, *tensors), partial(gaussian, *plain)),
        (
            "upper_limit",
            partial(own.upper_limit, *tensors),
            lambda: special.log_ndtr((y - mean) / sigma),
        ),
        (
            "censored",
            partial(own.censored, *tensors, torch.from_numpy(upper)),
            partial(censored, *plain, upper),
        ),
        (
            "hogg_mixture",
            partial(own.hogg_mixture, *tensors, 0.1, 2.0, 3.0),
            partial(mixture, *plain),
        ),
    ):
        yield f"likelihoods.{name}, 1,000,000 points", ours, {"NumPy and SciPy": peer}
    x, y, sigma = decaying(2000)
    plain = y, decay(x, **TRUTH), np.diag(sigma**2) + 0.01 * np.exp(-abs(x - x[:, None]))
    ours = partial(own.correlated_gaussian, *map(torch.from_numpy, plain))
    peers = {"SciPy": partial(correlated, *plain)}
    yield "likelihoods.correlated_gaussian, 2,000 points", ours, peers


GROUPS = (
    data,
    predict,
    predict_posterior,
    interval,
    resample_linear,
    resample_nonlinear,
    compare,
    reweight,
    exports,
    likelihoods,
)


def seconds(call):
    """A first call warms up, and shows how many more fit into a third of a second."""
    if isinstance(call, Share):
        return call.parts * seconds(call.call)
    first = timed(call)[0]
    return first if first > 1 else timed(call, min(max(int(0.3 / first), 1), 20))[0]


if __name__ == "__main__":
    for group in GROUPS:
        if sys.argv[1:] and group.__name__ not in sys.argv[1:]:
            continue
        for label, ours, peers in group():
            spent = seconds(ours)
            theirs, name = min((seconds(call), name) for name, call in peers.items())
            report(label, f"{spent * 1e3:,.2f} ms", f"{theirs / spent:.1f} x {name}")
