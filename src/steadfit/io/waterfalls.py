"""Which of a file's arrays is the waterfall, which are its axes, and which way round it lies."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from steadfit.errors import InputError, suggest
from steadfit.io.arrays import Stored

# A letter names an axis only alone or with such a word, since T_rx is no time.
_AFTER_A_LETTER = r"($|_([kmg]?hz|m?s|sec|min|h|hours?|days?|m?jd|utc|rad|deg|obs|axis|array)$)"
_AXIS_NAMES = {
    "frequency": re.compile(rf"freq|^(f|x|nu|chan|channels?){_AFTER_A_LETTER}|^[kmg]?hz$"),
    "time": re.compile(rf"time|^t{_AFTER_A_LETTER}|^(m?jd|utc|lsts?)($|_)"),
}
_NO_AXIS = re.compile(r"integ|(^|_)(int|exp|dead|live|res($|_|ol)|d[ft])|width|step|delta")
_COMPANIONS = re.compile(
    r"(flag|mask|weight|wgt)s?($|[_\d])|nsample|^y?err|_err|sigma|^noise$|^gains?$|anomal"
)
_OPTIONS = {"frequency": "--x", "time": "--time"}


@dataclass(frozen=True)
class Located:
    """A waterfall with time first, and its axes where the file has them."""

    name: str
    waterfall: Stored
    x: np.ndarray | None
    time: np.ndarray | None
    sources: dict[str, str]
    """For each axis that was found without being named, where."""

    def companion(self, array: Stored) -> Any:
        """An array that was stored beside the waterfall, turned so that channels come last."""
        waterfall = self.waterfall
        if waterfall.ndim < 2:
            return array
        if array.ndim == 1:
            return array[...][:, None] if self._runs_along_time(array) else array
        times, channels = waterfall.shape
        swapped = waterfall.swapped if times == channels else array.shape[-2:] == (channels, times)
        if array.ndim == 2:
            return replace(array, swapped=swapped)
        return array[...].swapaxes(-1, -2) if swapped else array  # a gain for each term

    def _runs_along_time(self, vector: Stored) -> bool:
        """Its length tells or, beside a square waterfall, the axis along which it was stored."""
        times, channels = self.waterfall.shape
        if times == channels and len(vector.source.shape) == len(self.waterfall.source.shape):
            return vector.kept[0] == self.waterfall.kept[0]
        return vector.shape[0] == times != channels

    def as_stored(self, values: np.ndarray) -> np.ndarray:
        """Values for each cell, in the shape and order of the array in the file."""
        return (values.T if self.waterfall.swapped else values).reshape(self.waterfall.source.shape)


def named(arrays: dict[str, Stored], name: str, option: str) -> Stored:
    """The array called `name`, in any case, and with or without its group or extension."""
    matches = [key for key in arrays if name.lower().strip("/") in (key.lower(), _leaf(key))]
    if name in arrays or len(matches) == 1:
        return arrays[name if name in arrays else matches[0]]
    problem = "fits several arrays" if matches else f"is not in the file.{suggest(name, arrays)}"
    raise InputError(f"{option} {name!r} {problem.rstrip('.')}. The file has {_listed(arrays)}.")


def locate(
    arrays: dict[str, Stored],
    name: str | None = None,
    x: Stored | None = None,
    time: Stored | None = None,
    transpose: bool = False,
) -> Located:
    """Rows are times, unless a header or the axes' lengths show otherwise, or `transpose` does."""
    if name is None:
        name = _only_candidate({k: v for k, v in arrays.items() if v is not x and v is not time})
    waterfall = named(arrays, name, "--array")
    if waterfall.ndim > 2:
        raise InputError(
            f"{name} has shape {waterfall.source.shape}, but a waterfall has two axes, time and "
            "frequency. Save one polarisation or baseline at a time."
        )
    others = {key: array for key, array in arrays.items() if array is not waterfall}
    axes, sources = {}, {}
    for kind, given in (("frequency", x), ("time", time)):
        if given is not None:
            axes[kind] = given[...]
        elif (kind, waterfall.ndim) != ("time", 1) and (found := _axis(others, waterfall, kind)):
            sources[kind], axes[kind] = found
    swapped = waterfall.ndim == 2 and (transpose or _lies_swapped(waterfall, axes))
    turned = replace(waterfall, swapped=swapped)
    return Located(name, turned, axes.get("frequency"), axes.get("time"), sources)


def _leaf(key: str) -> str:
    return key.rpartition("/")[2].lower()


def _listed(arrays: dict[str, Stored]) -> str:
    shown = [f"{key} {array.shape}" for key, array in list(arrays.items())[:20]]
    return ", ".join(shown) + ", ..." * (len(arrays) > 20) or "no numeric array"


def _only_candidate(arrays: dict[str, Stored]) -> str:
    """The one array that is not an axis, a mask, weights or errors."""
    rank = min(max((array.ndim for array in arrays.values()), default=0), 2)
    found = {key: a for key, a in arrays.items() if a.ndim >= rank and a.dtype.kind != "b"}
    for pattern in (_COMPANIONS, *(_AXIS_NAMES.values() if rank == 1 else ())):
        if len(found) > 1:
            found = {key: a for key, a in found.items() if not pattern.search(_leaf(key))} or found
    if len(found) == 1:
        return next(iter(found))
    if not found:
        raise InputError(f"The file holds no waterfall. It has {_listed(arrays)}.")
    raise InputError(f"Any of {_listed(found)} could be the waterfall. Choose with --array NAME.")


def _names_axis(key: str, kind: str) -> bool:
    return bool(_AXIS_NAMES[kind].search(_leaf(key))) and not _NO_AXIS.search(_leaf(key))


def _axis(arrays: dict[str, Stored], waterfall: Stored, kind: str) -> tuple[str, Any] | None:
    """A vector with a name of this kind, or else the header's axis. Tables are the more exact."""
    fitting = {
        key: array
        for key, array in arrays.items()
        if array.ndim == 1 and array.shape[0] in waterfall.shape and _names_axis(key, kind)
    }
    # A value that every row repeats, as in SDFITS, is a setting.
    fitting = {key: array for key, array in fitting.items() if np.diff(array[...]).any()}
    if len(fitting) > 1:
        raise InputError(
            f"Any of {_listed(fitting)} could be the {kind}. Choose with {_OPTIONS[kind]} NAME."
        )
    for key, array in fitting.items():
        return key, array[...]
    return ("the header", waterfall.axes[kind][1]) if kind in waterfall.axes else None


def _lies_swapped(waterfall: Stored, axes: dict[str, Any]) -> bool:
    for kind, place in (("frequency", 0), ("time", 1)):
        if kind in waterfall.axes:
            return waterfall.axes[kind][0] == waterfall.kept[place]
        named_so = [axis for axis, key in waterfall.dimensions.items() if _names_axis(key, kind)]
        if len(shown := set(named_so) & set(waterfall.kept)) == 1:
            return shown == {waterfall.kept[place]}
    for kind, place in (("frequency", 0), ("time", 1)):
        if kind in axes and waterfall.shape[0] != waterfall.shape[1]:
            return len(axes[kind]) == waterfall.shape[place]
    return False
