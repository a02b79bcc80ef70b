"""What every fit's result can do."""

from dataclasses import dataclass, field, fields, replace
from os import PathLike
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from steadfit.data import Data, anywhere
from steadfit.errors import InputError
from steadfit.problem.noise import Noise
from steadfit.problem.objects import pick_distribution
from steadfit.problem.observations import kept_points
from steadfit.results import formatting
from steadfit.results.intervals import ONE_SIGMA, Interval, quantiles, tails
from steadfit.results.new_points import abscissa, given_errors, typical_errors
from steadfit.results.prediction import Prediction, Predictor
from steadfit.runtime import scoped

if TYPE_CHECKING:
    from astropy.table import Table
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(kw_only=True, repr=False, eq=False)
class Result:
    """A fit. For a catalogue, every tensor has a leading axis of objects."""

    model_name: str
    method: str
    values: dict[str, Tensor]
    """The fitted parameters: the model's in its own order, then those of the noise."""
    errors: dict[str, Tensor]
    cov: Tensor
    """The parameters' covariance, in the order of `values`."""
    fixed: dict[str, Tensor] = field(default_factory=dict)
    """The parameters that `priors` held at a number."""
    status: Any = "ok"
    """"ok", or what is wrong. For a catalogue, a NumPy array with one string for each object."""
    outlier_probability: Tensor | None = None
    """In the shape of y, with NaN for missing points. None unless outliers were fitted."""
    diagnostics: dict[str, Any] = field(default_factory=dict)
    data: Data | None = None
    """None for a catalogue in Dask arrays, whose data stay on the cluster."""
    noise: Noise = field(default_factory=Noise)
    predictor: Predictor | None = None
    model: Any = None
    """The model as it was given. A user's own function is not saved."""

    _COLUMNS: ClassVar[tuple[str, ...]] = ()
    """Attributes with one number for each object, which `to_table` lists."""

    @property
    def is_catalogue(self) -> bool:
        return isinstance(self.status, np.ndarray)

    @property
    def flags(self) -> Tensor | None:
        """True where the probability of being an outlier is above one half."""
        return None if self.outlier_probability is None else self.outlier_probability > 0.5

    def interval(self, level: float = ONE_SIGMA) -> dict[str, Interval]:
        """Each parameter's central interval, as (lower, upper)."""
        raise NotImplementedError

    def predict(
        self, x: Any, level: float = ONE_SIGMA, *, measurement: bool = False, yerr: Any = None
    ) -> Prediction:
        """The curve at `x`, with the `lower` and `upper` bounds of its central band.

        With `measurement=True` the band is for a new good point, so it includes the scatter and
        the error bar `yerr`, which defaults to the median of the data's.
        """
        if self.predictor is None:
            raise InputError("This result has no curve to predict from.")
        tails(level)
        with scoped(self.cov.device, seed=0):
            columns = self.diagnostics.get("x_columns", 0)
            x, shape = abscissa(x, self.data, self.cov.shape[:-2], columns)
            variance = None
            if yerr is not None:
                variance = given_errors(yerr, self.data, shape, x.shape[1]).square()
            elif measurement:
                variance = typical_errors(self.data, x.shape[1]).square()
            predictor = self.predictor
            if self.data is not None and not predictor.curve.pointwise:
                predictor = predictor.away_from(kept_points(self.data, every_x=True)[0], x)
            prediction = predictor.predict(x, level, variance)
        return Prediction(*(tensor.reshape(shape) for tensor in prediction))

    def plot(
        self, ax: "Axes | None" = None, *, level: float = ONE_SIGMA, residuals: bool | None = None
    ) -> "Figure":
        """The data with the curve and its band and, in a figure of its own, the residuals."""
        from steadfit.plots.fit import plot_fit

        return plot_fit(self, ax=ax, level=level, residuals=residuals)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the result to a file that `sf.load` reads."""
        from steadfit.io.storage import save

        save(self, path)

    def to_latex(self) -> str:
        """The parameters as a LaTeX table."""
        from steadfit.io.latex import to_latex

        return to_latex(self)

    def to_table(self) -> "Table":
        """An astropy table with a row for each object: its status, values, errors and figures."""
        from astropy.table import Table

        columns: dict[str, Any] = {}
        labels = (
            self.diagnostics.get("object_labels") if self.data is None else self.data.object_labels
        )
        if labels is not None:
            columns["object"] = list(labels)
        columns["status"] = self.status
        for name, value in self.values.items():
            columns[name], columns[f"{name}_error"] = value.cpu(), self.errors[name].cpu()
        for name in self._COLUMNS:
            columns[f"fit_{name}" if name in columns else name] = getattr(self, name).cpu()
        return Table({name: np.atleast_1d(np.asarray(column)) for name, column in columns.items()})

    def __getitem__(self, index: int) -> Self:
        """One object of a catalogue, as a result of its own."""
        if not self.is_catalogue:
            raise TypeError(
                "Only a catalogue's result can be indexed. For a parameter, use .values."
            )
        if not hasattr(index, "__index__"):
            raise TypeError(
                "Index a catalogue's result with one integer. For many, use to_table()."
            )
        count = len(self.status)
        index = range(count)[index]

        changes = {
            each.name: _of_object(getattr(self, each.name), index, count) for each in fields(self)
        }
        changes["data"] = None if self.data is None else self.data[index]
        changes["diagnostics"].pop("object_labels", None)
        objects = torch.tensor([index], device=self.cov.device)
        changes["predictor"] = self.predictor and self.predictor.select(objects)
        return replace(self, **changes)

    def observed(self) -> dict[str, Tensor | None]:
        """What the likelihood is a density of. Only results that share it can be compared."""
        if self.data is None:
            raise InputError("This result does not hold its data, so it cannot be compared.")
        data = self.data
        names = ("y", "yerr", "yerr_minus", "upper", "lower")
        observed = {name: getattr(data, name) for name in names}
        # With a population for x, the likelihood is that of x and y together.
        observed["x"] = data.x.expand_as(data.y) if self.noise.x_population == "gaussian" else None
        if not anywhere(~data.valid):
            return observed | {"cov": data.cov}
        cov = data.cov
        if cov is not None and not data.is_catalogue:
            cov = cov[data.valid][:, data.valid]
        used = {name: t if t is None else t[data.valid] for name, t in observed.items()}
        return used | {"cov": cov}

    def _title(self) -> str:
        about = "" if self.data is None else f": {self.data.describe()}"
        return f"{type(self).__name__} for {formatting.printable(self.model_name)}{about}"

    def _cell(self, name: str) -> str:
        return formatting.with_error(float(self.values[name]), float(self.errors[name]))

    def _rows(self) -> list[tuple[str, str]]:
        if self.is_catalogue:
            rows = [(name, _over_objects(value)) for name, value in self.values.items()]
        else:
            rows = [(name, self._cell(name)) for name in self.values]
        for name, value in self.fixed.items():
            shared = value.numel() == 1
            rows.append(
                (name, f"{float(value):.12g} (fixed)" if shared else "fixed for each object")
            )
        return rows

    def _figures(self) -> list[str]:
        """Lines about the fit as a whole, for one object."""
        return []

    def _notes(self) -> list[str]:
        if self.is_catalogue:
            kinds, counts = np.unique(self.status, return_counts=True)
            tally = ", ".join(
                f"{count:,} {kind}" for kind, count in zip(kinds, counts, strict=True)
            )
            return [f"Status: {tally}. to_table() lists every object."]
        notes = self._figures()
        if self.flags is not None and self.data is not None:
            rows = self.flags.nonzero().squeeze(1)
            labels = [self.data.labels[row] for row in rows[: formatting.MOST_LISTED].tolist()]
            found = f"point{'s' * (len(rows) > 1)} {formatting.listed(labels, len(rows))}"
            notes.append(f"Outliers (probability above 0.5): {found if labels else 'none'}")
        return notes

    def __repr__(self) -> str:
        return formatting.as_text(self._title(), self._rows(), self._notes())

    def _repr_html_(self) -> str:
        return formatting.as_html(self._title(), self._rows(), self._notes())


def _of_object(value: Any, index: int, count: int) -> Any:
    """One object's part of an attribute of a catalogue's result."""
    if isinstance(value, dict):
        return {name: _of_object(item, index, count) for name, item in value.items()}
    if isinstance(value, torch.distributions.Distribution):
        return pick_distribution(value, torch.tensor([index], device="cpu"))
    if isinstance(value, Tensor | np.ndarray) and value.shape[:1] == (count,):
        return str(value[index]) if isinstance(value, np.ndarray) else value[index]
    return value


def _over_objects(values: Tensor) -> str:
    values = values[values.isfinite()]
    if not len(values):
        return "no values"
    low, middle, high = (float(q) for q in quantiles(values, (0.16, 0.5, 0.84)))
    return f"median {middle:.4g}; 68% of objects from {low:.4g} to {high:.4g}"
