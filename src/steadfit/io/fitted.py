"""The fitted curve at the data's own x, for residuals."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from steadfit.results.base import Result

MOST_TERMS = 2**23
FEWEST_DRAWS = 100


def fitted_values(result: "Result") -> Tensor:
    """In the shape of y, with NaN for missing points. A large table uses fewer of the draws."""
    data, predictor = result.data, result.predictor
    assert data is not None and predictor is not None
    if predictor.draws is not None:
        step = -(-predictor.draws.shape[2] // max(MOST_TERMS // data.y.numel(), FEWEST_DRAWS))
        predictor = replace(predictor, draws=predictor.draws[..., ::step], scatter=None)
    used = torch.atleast_2d(data.valid).any(0)
    if needs_every_x(result):
        placed = data.x.isfinite().all(-1) if data.x_has_columns else data.x.isfinite()
        used = torch.atleast_2d(placed).any(0)
    fitted = torch.full_like(data.y, torch.nan)
    x = data.x[:, used] if data.x_per_object else data.x[used]
    fitted[..., used] = replace(result, predictor=predictor).predict(x).value
    return fitted.masked_fill(~data.valid, torch.nan)


def needs_every_x(result: "Result") -> bool:
    """Whether the model's value at one x depends on the others, even those without a y."""
    return result.predictor is not None and not result.predictor.curve.pointwise
