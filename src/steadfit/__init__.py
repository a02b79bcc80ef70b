"""Fit models to astronomical data with error bars, detection limits, outliers and interference."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Names load on first use, so that `steadfit --help` does not wait for torch.
_HOMES = {
    "Data": "data",
    "read": "io.reading",
    "load": "io.storage",
    "fit": "api.posterior",
    "pyro_model": "api.posterior",
    "least_squares": "api.least_squares",
    "optimize": "api.optimization",
    "bootstrap": "api.resampling",
    "jackknife": "api.resampling",
    "flag": "api.flagging",
    "reweight": "api.reweighting",
    "compare": "api.comparison",
    "Estimate": "results.estimate",
    "Posterior": "results.posterior",
    "Reweighted": "results.reweighted",
    "ManyChainHMC": "engines.kernel",
    "InputError": "errors",
    "ConvergenceError": "errors",
}
_MODULES = ("datasets", "distributions", "likelihoods", "models")
__all__ = [*_HOMES, *_MODULES]

if TYPE_CHECKING:
    from steadfit import datasets as datasets
    from steadfit import distributions as distributions
    from steadfit import likelihoods as likelihoods
    from steadfit import models as models
    from steadfit.api.comparison import compare as compare
    from steadfit.api.flagging import flag as flag
    from steadfit.api.least_squares import least_squares as least_squares
    from steadfit.api.optimization import optimize as optimize
    from steadfit.api.posterior import fit as fit
    from steadfit.api.posterior import pyro_model as pyro_model
    from steadfit.api.resampling import bootstrap as bootstrap
    from steadfit.api.resampling import jackknife as jackknife
    from steadfit.api.reweighting import reweight as reweight
    from steadfit.data import Data as Data
    from steadfit.engines.kernel import ManyChainHMC as ManyChainHMC
    from steadfit.errors import ConvergenceError as ConvergenceError
    from steadfit.errors import InputError as InputError
    from steadfit.io.reading import read as read
    from steadfit.io.storage import load as load
    from steadfit.results.estimate import Estimate as Estimate
    from steadfit.results.posterior import Posterior as Posterior
    from steadfit.results.reweighted import Reweighted as Reweighted


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"steadfit.{name}")
    if name in _HOMES:
        return getattr(import_module(f"steadfit.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'steadfit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
