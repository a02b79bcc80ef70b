"""Time-frequency data for `flag`: a simulator with a known truth, and two real waterfalls."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.resources import files
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from steadfit.errors import InputError

TRUE_INDEX = 2.55


@dataclass(frozen=True, kw_only=True)
class Waterfall:
    """A measured (time, channel) array, with `x` in MHz and `time` in seconds."""

    x: Tensor = field(repr=False)
    time: Tensor = field(repr=False)
    waterfall: Tensor = field(repr=False)
    credit: str


@dataclass(frozen=True, kw_only=True)
class ToyWaterfall:
    """A simulated waterfall, with all that is needed to fit it and to check the answer.

    Attributes:
        x: The channels' frequencies in MHz, of shape (channels,).
        time: The time bins' numbers, from 0, of shape (times,).
        waterfall: The data, of shape (times, channels).
        gain: The known gain of each cell.
        anomalies: True in the cells where an anomaly was inserted.
        model: The spectrum, ``(x / 100) ** -theta``.
        truth: The values of ``theta``, ``scatter`` and ``outlier_fraction`` behind the data.
    """

    x: Tensor = field(repr=False)
    time: Tensor = field(repr=False)
    waterfall: Tensor = field(repr=False)
    gain: Tensor = field(repr=False)
    anomalies: Tensor = field(repr=False)
    model: Callable[..., Tensor] = field(repr=False)
    truth: dict[str, float]

    @property
    def priors(self) -> dict[str, Any]:
        """θ ~ U(0, 5), ln σ ~ U(−5, 3) and ln p ~ U(−18, −0.7), in a new dict."""
        from steadfit.distributions import LogUniform

        return {
            "theta": torch.distributions.Uniform(*self.x.new_tensor([0.0, 5.0])),
            "scatter": LogUniform(*self.x.new_tensor([-5.0, 3.0]).exp()),
            "outlier_fraction": LogUniform(*self.x.new_tensor([-18.0, -0.7]).exp()),
        }


def toy_spectrum(x: Any, theta: Any) -> Any:
    """The toy's sky: a power law that is 1 at 100 MHz."""
    return (x / 100) ** -theta


def toy_waterfall(
    times: int = 20,
    anomalies: int = 20,
    snr: float = 20.0,
    *,
    channels: int = 151,
    noise: float = 0.25,
    seed: int | None = 0,
    device: torch.device | str = "cpu",
) -> ToyWaterfall:
    """Simulate the toy model of Anstey & Leeney (2024, arXiv:2310.02146).

    Between 50 and 200 MHz the data are G (ν / 100 MHz)^−2.55 plus Gaussian noise. The gain is
    G = α sin(ων + φ) + γ, with α ~ U(0, 10), ω ~ U(0, 1), φ ~ U(0, 2π) and γ ~ U(100, 120)
    drawn afresh for each time bin. These ranges are our choice.

    Args:
        times: The number of time bins.
        anomalies: How many cells, picked at random, get an anomaly.
        snr: What an anomaly adds to its cell, in units of the noise.
        channels: The number of frequency channels.
        noise: The standard deviation of the noise in one cell.
        seed: One seed gives the same data on every device. None gives new data each time.
        device: Where the tensors are put.

    >>> toy = toy_waterfall(times=50, anomalies=3)
    >>> tuple(toy.waterfall.shape), int(toy.anomalies.sum())
    ((50, 151), 3)
    """
    _check_toy(times, anomalies, channels, noise)
    rng = np.random.default_rng(seed)
    x = np.linspace(50.0, 200.0, channels)
    alpha, omega, phase, offset = rng.uniform(
        [0, 0, 0, 100], [10, 1, 2 * math.pi, 120], (times, 4)
    ).T[..., None]
    gain = alpha * np.sin(omega * x + phase) + offset
    clean = gain * toy_spectrum(x, TRUE_INDEX) + rng.normal(0.0, noise, gain.shape)
    inserted = np.zeros(gain.shape, dtype=bool)
    inserted.flat[rng.choice(gain.size, anomalies, replace=False)] = True
    return ToyWaterfall(
        x=torch.as_tensor(x, device=device),
        time=torch.arange(times, dtype=torch.float64, device=device),
        waterfall=torch.as_tensor(clean + snr * noise * inserted, device=device),
        gain=torch.as_tensor(gain, device=device),
        anomalies=torch.as_tensor(inserted, device=device),
        model=toy_spectrum,
        truth={"theta": TRUE_INDEX, "scatter": noise, "outlier_fraction": anomalies / gain.size},
    )


def _check_toy(times: int, anomalies: int, channels: int, noise: float) -> None:
    counts = {"times": (times, 1), "channels": (channels, 1), "anomalies": (anomalies, 0)}
    for name, (count, least) in counts.items():
        if not isinstance(count, Integral) or count < least:
            raise InputError(f"{name} must be a whole number of at least {least}, not {count!r}.")
    if anomalies > times * channels:
        raise InputError(f"{anomalies} anomalies do not fit in {times * channels} cells.")
    if not noise > 0:
        raise InputError(f"noise must be positive, not {noise!r}.")


def callisto_burst() -> Waterfall:
    """The onset of a solar radio burst: 600 times by 191 channels, from 20 to 92 MHz.

    The e-CALLISTO spectrometer at Birr Castle took these 150 s from 06:24 UT on 7 June 2011. The
    burst begins after about 113 s. The values are the receiver's 8-bit digits.

    >>> tuple(callisto_burst().waterfall.shape)
    (600, 191)
    """
    return _load(
        "callisto_burst.npz",
        "e-CALLISTO, Birr Castle; from radiospectra 0.6.1 (The SunPy Developers, BSD 2-Clause)",
    )


def hera_autocorrelation() -> Waterfall:
    """One HERA antenna's uncalibrated power: 4 times by 1,536 channels, from 47 to 234 MHz.

    Antenna 36, xx polarisation, on JD 2459122.251. Narrow lines stand on a smooth bandpass, most
    of them in the FM band.

    >>> tuple(hera_autocorrelation().waterfall.shape)
    (4, 1536)
    """
    return _load(
        "hera_autocorrelation.npz",
        "Hydrogen Epoch of Reionization Array; from hera_qm 2.2.1 (MIT licence)",
    )


def _load(name: str, credit: str) -> Waterfall:
    with (files("steadfit.datasets") / "files" / name).open("rb") as file:
        arrays = {
            key: torch.from_numpy(values.astype(np.float64))
            for key, values in np.load(file).items()
        }
    return Waterfall(
        x=arrays["freq_mhz"], time=arrays["time_s"], waterfall=arrays["waterfall"], credit=credit
    )
