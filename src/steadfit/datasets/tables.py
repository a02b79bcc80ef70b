"""Published tables that ship with the package."""

from pathlib import Path

import numpy as np

from steadfit.data import Data
from steadfit.errors import require_choice

_TABLES = ("hogg2010", "size_mass", "tully_fisher")


def path(name: str) -> Path:
    """The CSV file behind `"hogg2010"`, `"size_mass"` or `"tully_fisher"`.

    >>> path("hogg2010").read_text().splitlines()[0]
    'id,x,y,sigma_y,sigma_x,rho_xy'
    """
    require_choice("name", name, _TABLES)
    return Path(__file__).parent / "files" / f"{name}.csv"


def hogg2010(xerr: bool = False) -> Data:
    """Table 1 of Hogg, Bovy & Lang (2010): 20 points near a line, of which 2, 3 and 4 are not.

    With `xerr`, the x errors and their correlations with the y errors are included.
    The table is taken from astroML (BSD licence).

    >>> hogg2010()[4:]
    Data(16 of 16 points used)
    """
    _, x, y, sigma_y, sigma_x, rho = _columns("hogg2010")
    return Data(x, y, sigma_y, xerr=sigma_x, rho=rho) if xerr else Data(x, y, sigma_y)


def tully_fisher(xerr: bool = True) -> Data:
    """K-band absolute magnitude against rotation velocity for 55 galaxies.

    The sample is from Obreschkow & Meyer (2013), taken from hyperfit (MIT licence) without its
    selection weights. `xerr=False` leaves out the errors on the velocities.

    >>> len(tully_fisher())
    55
    """
    return _relation("tully_fisher", xerr, "log10(velocity / (km / s))", "absolute K magnitude")


def size_mass(xerr: bool = True) -> Data:
    """Effective radius against stellar mass, both as logarithms, for 1,854 GAMA galaxies.

    The sample is from Lange et al. (2015), taken from hyperfit (MIT licence) without its
    selection weights. `xerr=False` leaves out the errors on the masses.

    >>> len(size_mass())
    1854
    """
    labels = "log10(stellar mass / solMass)", "log10(effective radius / kpc)"
    return _relation("size_mass", xerr, *labels)


def _relation(name: str, xerr: bool, x_label: str, y_label: str) -> Data:
    x, x_error, y, y_error = _columns(name)
    return Data(x, y, y_error, xerr=x_error if xerr else None, x_label=x_label, y_label=y_label)


def _columns(name: str) -> np.ndarray:
    return np.loadtxt(path(name), delimiter=",", skiprows=1, unpack=True)
