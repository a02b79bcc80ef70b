"""The `Data` class."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from steadfit.data import checks, uncertainties
from steadfit.data.chunked import ChunkedCatalogue, is_dask
from steadfit.data.convert import Device, as_tensor
from steadfit.data.covariance import check_covariance
from steadfit.data.indexing import as_labels, selected
from steadfit.data.logarithm import logarithms
from steadfit.data.units import error_in_unit, split_unit
from steadfit.errors import InputError, NoDataError


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Data:
    """Measurements with their errors and limits, checked once.

    Lists, NumPy and masked arrays, pandas and astropy columns, quantities and tensors go in.
    They are copied to float64 tensors, in the same order. A point whose x, y or error is NaN,
    infinite or masked stays in place but is left out of fits: see `valid`.

    Args:
        x: Shape (points,), or (points, columns). In a catalogue whose objects have their own x,
            (objects, points) or (objects, points, columns).
        y: Shape (points,), or (objects, points) for a catalogue of independent fits. A catalogue
            in a Dask array is not read: see `ChunkedCatalogue`.
        yerr: Standard deviations: one for all, or one for each point. A tuple `(minus, plus)` is
            a split normal. Without `yerr` or `cov`, fits estimate one scatter.
        xerr: Standard deviations of x.
        rho: The correlation between each point's x and y errors.
        cov: The covariance of y, (points, points), in place of `yerr`.
        upper: True where y is an upper limit. There y is the threshold and `yerr` the noise.
        lower: True where y is a lower limit, such as a saturated measurement.
        limit_nsigma: For limits whose `yerr` is missing or zero. With 3, an upper limit on a
            linear flux has noise y/3. With `math.inf`, limits are sharp thresholds, and a fit
            needs `scatter`. In a catalogue, a 3σ limit of zero with no noise is a missing band.
        labels: What to call each point in output. By default they count from 1.
        object_labels: The same for the objects of a catalogue.
        x_label: Plain text for the x axis.
        y_label: Plain text for the y axis.
        x_unit: The unit shown for x, where x does not carry an astropy unit.
        y_unit: The same for y.

    >>> data = Data([1, 2, 3, 4], [2.1, 3.9, 9.0, None], [0.2, 0.2, None, 0.2],
    ...             upper=[False, False, True, False], limit_nsigma=3)
    >>> data
    Data(3 of 4 points used, 1 upper limit, 1 left out)
    >>> data[2:].yerr
    tensor([3.0000, 0.2000], dtype=torch.float64)
    """

    x: Tensor
    y: Tensor
    yerr: Tensor | None
    """In the shape of y. For a split normal, the mean of `yerr_minus` and `yerr_plus`."""
    yerr_minus: Tensor | None
    yerr_plus: Tensor | None
    xerr: Tensor | None
    rho: Tensor | None
    cov: Tensor | None
    upper: Tensor
    lower: Tensor
    valid: Tensor
    """In the shape of y: True for the points that fits use. Limits are marked only on those."""
    x_per_object: bool
    """Whether each object of a catalogue has its own x."""
    labels: Sequence[Any]
    object_labels: Sequence[Any] | None
    x_label: str
    y_label: str
    x_unit: str | None
    y_unit: str | None

    def __new__(cls, x: Any = None, y: Any = None, yerr: Any = None, **options: Any) -> Any:
        if is_dask(y) and y.ndim == 2:
            return ChunkedCatalogue({"x": x, "y": y, "yerr": yerr, **options})
        return super().__new__(cls)

    def __init__(
        self,
        x: Any,
        y: Any,
        yerr: Any = None,
        *,
        xerr: Any = None,
        rho: Any = None,
        cov: Any = None,
        upper: Any = None,
        lower: Any = None,
        limit_nsigma: float | None = None,
        labels: Any = None,
        object_labels: Any = None,
        x_label: str | None = None,
        y_label: str | None = None,
        x_unit: str | None = None,
        y_unit: str | None = None,
    ) -> None:
        device = _device_of(y, x, yerr, cov, xerr)
        text = {"x_label": x_label or _name_of(x, "x"), "y_label": y_label or _name_of(y, "y")}
        x, unit_of_x = split_unit(x, "x", device)
        y, unit_of_y = split_unit(y, "y", device)
        checks.check_y(y)
        if object_labels is not None and y.ndim == 1:
            raise InputError("object_labels is for a catalogue. Name single points with labels.")
        vars(self).update(
            text,
            x=x,
            y=y,
            x_per_object=checks.is_per_object(x, y),
            x_unit=x_unit if unit_of_x is None else str(unit_of_x),
            y_unit=y_unit if unit_of_y is None else str(unit_of_y),
            labels=as_labels(labels, "labels", y.shape[-1]),
            object_labels=as_labels(object_labels, "object_labels", len(y)) if y.ndim > 1 else None,
            valid=torch.ones_like(y, dtype=torch.bool),
        )
        checks.drop_missing(self.valid, y)
        checks.drop_missing(self.valid, x, self.x_has_columns)
        places = checks.Places(self.labels, self.object_labels)
        self._set_x_errors(xerr, rho, unit_of_x, places)
        sides = uncertainties.error_sides(yerr, y, unit_of_y)
        self._set_y_errors(sides, upper, lower, limit_nsigma, places)
        self._set_covariance(cov, unit_of_y, places)
        if not checks.anywhere(self.valid):
            raise NoDataError("No point is usable: in every one, x, y or an error is missing.")

    def _set_x_errors(self, xerr: Any, rho: Any, unit: Any, places: checks.Places) -> None:
        if xerr is None and rho is not None:
            raise InputError("rho is the correlation of the x and y errors, so it needs xerr.")
        if xerr is not None:
            if self.x_has_columns:
                raise InputError("xerr needs one x for each point, but x has columns.")
            xerr = checks.match_y(
                error_in_unit(xerr, "xerr", unit, "x", self.device), "xerr", self.y
            )
            if rho is not None:
                rho = as_tensor(rho, "rho", self.device, copy=True).detach()
                rho = checks.match_y(rho, "rho", self.y)
            uncertainties.check_x_errors(xerr, rho, self.valid, places)
        vars(self).update(xerr=xerr, rho=rho)

    def _set_y_errors(
        self,
        sides: list[Tensor],
        upper: Any,
        lower: Any,
        limit_nsigma: float | None,
        places: checks.Places,
    ) -> None:
        if self.rho is not None and not sides:
            raise InputError("rho is the correlation of the x and y errors, so it needs yerr.")
        uncertainties.check_nsigma(limit_nsigma, bool(sides))
        limits, any_given = None, upper is not None or lower is not None
        upper = uncertainties.limit_mask(upper, "upper", self.y, self.valid, places)
        lower = uncertainties.limit_mask(lower, "lower", self.y, self.valid, places)
        if any_given:
            uncertainties.drop_blank_bands(self.valid, upper, sides, self.y, limit_nsigma)
            limits = upper | lower
            places.refuse(upper & lower, "y", self.y, "it is both an upper and a lower limit.")
            if sides:
                sides = uncertainties.with_limit_noise(
                    sides, self.y, self.y_unit, upper, lower, limit_nsigma, places
                )
        uncertainties.check_yerr(sides, self.valid, limits, places)
        yerr, minus, plus = (sides[0] if sides else None), None, None
        if len(sides) == 2:
            minus, plus = sides
            yerr = (minus + plus) / 2
        vars(self).update(yerr=yerr, yerr_minus=minus, yerr_plus=plus, upper=upper, lower=lower)

    def _set_covariance(self, cov: Any, unit: Any, places: checks.Places) -> None:
        if cov is not None:
            if self.yerr is not None:
                raise InputError("Give yerr or cov, not both: add yerr² to the diagonal of cov.")
            if self.xerr is not None:
                raise InputError("cov cannot be combined with xerr.")
            if self.has_limits:
                raise InputError(
                    "cov cannot be combined with limits: correlated limits have no product form."
                )
            cov = error_in_unit(cov, "cov", unit, "y", self.device, power=2)
            # Factoring it is most of a fit's work, so the check's factor is kept.
            vars(self).update(_cov_root=check_covariance(cov, self.valid, places))
        vars(self).update(cov=cov)

    @property
    def device(self) -> torch.device:
        """Where the tensors are."""
        return self.y.device

    @property
    def is_catalogue(self) -> bool:
        """Whether y has a row for each of several objects."""
        return self.y.ndim == 2

    @property
    def x_has_columns(self) -> bool:
        """Whether the last axis of x runs over predictors."""
        return self.x.ndim > 1 + self.x_per_object

    @property
    def known_cov_root(self) -> Tensor | None:
        """The Cholesky factor of `cov` from its check; None once the data are indexed or moved."""
        return vars(self).get("_cov_root")

    @property
    def has_limits(self) -> bool:
        """Whether any valid point is an upper or a lower limit."""
        return checks.anywhere(self.upper) or checks.anywhere(self.lower)

    def counts(self) -> dict[str, int]:
        """How many points there are, and how many are used, limits or left out."""
        points, used = self.valid.numel(), int(self.valid.count_nonzero())
        return {
            "points": points,
            "used": used,
            "upper_limits": int(self.upper.count_nonzero()),
            "lower_limits": int(self.lower.count_nonzero()),
            "left_out": points - used,
        }

    def describe(self) -> str:
        """The counts in words."""
        counts = self.counts()
        parts = [f"{counts['used']:,} of {counts['points']:,} points used"]
        if self.is_catalogue:
            parts.insert(0, f"{len(self):,} objects")
        for side in ("upper", "lower"):
            if number := counts[f"{side}_limits"]:
                parts.append(f"{number:,} {side} limit{'s' * (number > 1)}")
        if counts["left_out"]:
            parts.append(f"{counts['left_out']:,} left out")
        return ", ".join(parts)

    def to(self, device: Device) -> "Data":
        """The same data on another device."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return self._changed({name: value.to(device) for name, value in tensors.items()})

    def log10(self, axes: str = "xy") -> "Data":
        """Take the logarithm of `"x"`, `"y"` or both, carrying errors and limits along.

        An error σ becomes σ / (value · ln 10). A value that is not positive is refused, since
        dropping it would bias the fit.

        >>> logged = Data([1, 10], [100, 1000], 10).log10("y")
        >>> logged.y.tolist(), logged.y_label
        ([2.0, 3.0], 'log10(y)')
        """
        return self._changed(logarithms(self, axes))

    @classmethod
    def restored(cls, attributes: dict[str, Any]) -> "Data":
        """From the attributes of a `Data`, which were checked when it was made."""
        data = object.__new__(cls)
        vars(data).update({field.name: attributes[field.name] for field in fields(cls)})
        return data

    def _changed(self, changes: dict[str, Any]) -> "Data":
        return self.restored(vars(self) | changes)

    def __getitem__(self, index: Any) -> "Data":
        """Some of the points. For a catalogue, `[objects]` or `[objects, points]`."""
        return self._changed(selected(self, index))

    def __len__(self) -> int:
        return len(self.y)

    def __repr__(self) -> str:
        return f"Data({self.describe()})"


# `help` and editors would otherwise show the signature of `__new__`.
Data.__new__.__wrapped__ = Data.__init__  # type: ignore[attr-defined]


def _device_of(*values: Any) -> torch.device | None:
    """An accelerator that holds any of the inputs, or None for the CPU."""
    for value in values:
        if isinstance(value, Tensor) and not value.is_cpu:
            return value.device
    return None


def _name_of(column: Any, default: str) -> str:
    name = getattr(column, "name", None)
    return name if isinstance(name, str) and name else default
