"""Measurements, checked once and held as float64 tensors."""

from steadfit.data.checks import anywhere, where_set
from steadfit.data.container import Data
from steadfit.data.convert import as_mask, as_tensor

__all__ = ["Data", "anywhere", "as_mask", "as_tensor", "where_set"]
