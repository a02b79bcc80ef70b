"""Checking a covariance matrix."""

from itertools import combinations_with_replacement

import torch
from torch import Tensor

from steadfit.data.checks import Places, drop_missing
from steadfit.errors import InputError

SYMMETRY_TOLERANCE = 1e-6
"""Correlations that were stored as float32, or printed to seven digits, count as symmetric."""
TILE = 128
"""A square of this side is transposed within the cache, far faster than a whole matrix."""


def check_covariance(cov: Tensor, valid: Tensor, places: Places) -> Tensor:
    """Make `cov` exactly symmetric, in place. A missing variance clears `valid` on its row.

    Returns its Cholesky factor, in which the points that are not in use stand apart.
    """
    points = valid.shape[-1]
    if cov.shape not in ((points, points), (*valid.shape, points)):
        raise InputError(
            f"cov has shape {tuple(cov.shape)}, but {points} points need ({points}, {points})."
        )
    variance = cov.diagonal(dim1=-2, dim2=-1)
    drop_missing(valid, variance)
    used = valid.any(0) if valid.ndim > variance.ndim else valid
    places.refuse(used & (variance <= 0), "diag(cov)", variance, "cov must be positive definite.")
    in_use = cov
    if not used.all():
        identity = torch.eye(points, dtype=cov.dtype, device=cov.device)
        in_use = torch.where(used[..., :, None] & used[..., None, :], cov, identity)
    if not in_use.sum().isfinite():
        _refuse_entry(~in_use.isfinite(), "is missing, though both of its points are in use.")
    _symmetrise(cov, in_use)
    return _require_positive_definite(in_use)


def _refuse_entry(bad: Tensor, reason: str) -> None:
    if bad.any():
        raise InputError(f"cov{bad.nonzero()[0].tolist()} {reason}")


def _symmetrise(cov: Tensor, in_use: Tensor) -> None:
    """Asymmetry is judged on the correlations, so that the units of y do not matter."""
    sigma = in_use.diagonal(dim1=-2, dim2=-1).sqrt()
    tiles = [slice(start, start + TILE) for start in range(0, cov.shape[-1], TILE)]
    for rows, columns in combinations_with_replacement(tiles, 2):
        above, below = cov[..., rows, columns], cov[..., columns, rows].mT
        if torch.equal(above, below):
            continue
        if _asymmetric(in_use, sigma, rows, columns).any():
            bad = _asymmetric(in_use, sigma, slice(None), slice(None))
            _refuse_entry(bad, "differs from its mirror image: cov must be symmetric.")
        mean = (above + below) / 2
        above.copy_(mean)
        below.copy_(mean)


def _asymmetric(cov: Tensor, sigma: Tensor, rows: slice, columns: slice) -> Tensor:
    gap = (cov[..., rows, columns] - cov[..., columns, rows].mT).abs_()
    return gap > SYMMETRY_TOLERANCE * sigma[..., rows, None] * sigma[..., None, columns]


def _require_positive_definite(cov: Tensor) -> Tensor:
    factor, failed_at = cholesky(cov)
    points = cov.shape[-1]
    pivots = factor.diagonal(dim1=-2, dim2=-1).square() / cov.diagonal(dim1=-2, dim2=-1)
    # Rounding can leave a singular matrix with a tiny positive pivot.
    singular = pivots < 4 * points * torch.finfo(cov.dtype).eps
    rows = torch.arange(1, points + 1, device=cov.device)
    bad = singular | (rows == failed_at[..., None])
    if bad.any():
        *owner, row = bad.nonzero()[0].tolist()
        raise InputError(
            f"cov{owner or ''} is not positive definite: row {row} is a combination of the rows "
            "before it, or is more than fully correlated with them. If this is a systematic "
            "covariance, add the squared errors to its diagonal."
        )
    return factor


def cholesky(cov: Tensor) -> tuple[Tensor, Tensor]:
    """The lower factor of a symmetric matrix, and the row at which it failed, or 0."""
    upper, failed_at = torch.linalg.cholesky_ex(cov.mT, upper=True)  # the fastest of four ways
    return upper.mT, failed_at
