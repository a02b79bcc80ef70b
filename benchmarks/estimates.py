"""`least_squares` and `optimize` on small and large problems of every kind, beside their peers.

Every time runs from the arrays to the values and their errors. All start from the same guess.
"""

from functools import partial

import lmfit
import numpy as np
import statsmodels.api as sm
from cases import OUTLIER_TRUTH, Case
from measuring import quickest, report
from scipy import optimize, special

import steadfit as sf

LINEAR = [
    ("plain", 5, 1),
    ("plain", 10_000, 10),
    ("plain", 100_000, 100),
    ("plain", 10_000_000, 3),
    ("covariance", 2000, 3),
]
OPTIMA = [
    ("linear", "plain", 1_000_000, 3),
    ("linear", "limits", 50, 2),
    ("linear", "limits", 10_000, 5),
    ("linear", "limits", 5000, 100),
    ("linear", "limits", 1_000_000, 2),
    ("linear", "outliers", 200, 2),
    ("linear", "outliers", 3000, 100),
    ("linear", "outliers", 30_000, 2),
    ("decay", "plain", 100, 2),
    ("decay", "plain", 10_000, 2),
    ("decay", "plain", 100_000, 2),
    ("decay", "plain", 1_000_000, 2),
    ("decay", "plain", 10_000_000, 2),
    ("decay", "covariance", 1000, 2),
    ("lines", "plain", 1000, 15),
    ("lines", "plain", 2000, 99),
    ("lines", "limits", 600, 9),
    ("lines", "outliers", 500, 6),
]


def with_statsmodels(case):
    fit = sm.GLS(case.y, case.design, case.errors**2 if case.cov is None else case.cov).fit()
    return fit.params, fit.bse


def curve(case):
    return lambda x, *theta: case.mean(np, np.array(theta))


def with_curve_fit(case):
    sigma = case.errors if case.cov is None else case.cov
    return optimize.curve_fit(curve(case), case.x, case.y, case.guess, sigma, absolute_sigma=True)


def deviance(case, theta):
    """Residuals whose squares add up to -2 ln L, so that least squares can take limits."""
    z = case.scores(np, theta)
    if case.noise == "limits":
        z[case.upper] = np.sqrt(-2 * special.log_ndtr(z[case.upper]))
    return z


def with_leastsq(case):
    return optimize.leastsq(partial(deviance, case), case.guess, full_output=True)[:2]


def with_lmfit(case):
    start = lmfit.create_params(**dict(zip(case.names, case.guess, strict=True)))
    fit = lmfit.minimize(lambda p: deviance(case, np.array([*p.valuesdict().values()])), start)
    return np.array([*fit.params.valuesdict().values()]), fit.covar


def with_minimize(case):
    """The background starts at its true values, and the errors are BFGS's own estimate."""
    start = np.append(case.guess, OUTLIER_TRUTH) if case.noise == "outliers" else case.guess
    fit = optimize.minimize(
        lambda theta: -case.log_likelihood(np, special.log_ndtr, theta),
        start,
        options={"gtol": 1e-3 * case.points**0.5},
    )
    return fit.x, fit.hess_inv


def peers_for(case):
    if case.noise == "outliers":
        return {"minimize": with_minimize}
    if case.noise == "limits":
        return {"leastsq": with_leastsq, "minimize": with_minimize, "lmfit": with_lmfit}
    if case.curve == "linear":
        return {"statsmodels": with_statsmodels}
    return {"curve_fit": with_curve_fit} | ({"lmfit": with_lmfit} if case.cov is None else {})


def compare(case, name, ours):
    seconds, result = quickest(ours)
    values, errors = (
        np.array([float(numbers[name]) for name in case.names])
        for numbers in (result.values, result.errors)
    )
    ratios = []
    for peer, call in peers_for(case).items():
        spent, (found, _) = quickest(partial(call, case))
        gap = abs((found[: len(values)] - values) / errors).max()
        ratios.append(f"{spent / seconds:.2f} x {peer}" + f" (off by {gap:.1f} σ)" * int(gap > 0.1))
    report(f"{name}, {case}", f"{1000 * seconds:.1f} ms", "; ".join(ratios))


def least_squares(case):
    return sf.least_squares(case.model, case.data())


def optimum(case):
    start = None if case.curve == "linear" else dict(zip(case.names, case.guess, strict=True))
    return sf.optimize(case.model, case.data(), start=start, outliers=case.noise == "outliers")


if __name__ == "__main__":
    for case in (Case("linear", *options) for options in LINEAR):
        compare(case, "least_squares", partial(least_squares, case))
    for case in (Case(*options) for options in OPTIMA):
        compare(case, "optimize", partial(optimum, case))
