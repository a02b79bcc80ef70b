"""Data: what goes in, what counts as missing, and what is refused."""

import dataclasses
import math

import numpy as np
import pandas as pd
import pytest
import torch
from astropy import units as u
from astropy.table import MaskedColumn
from astropy.time import Time
from astropy.utils.masked import Masked
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import steadfit as sf
from steadfit import Data, InputError

X, Y, E = [1.0, 2.0, 3.0], [4.0, 5.0, 6.0], [0.1, 0.2, 0.3]
GAP = [False, True, False]
NAN = math.nan


@pytest.mark.parametrize(
    "y",
    [
        [4, None, 6],
        [4, math.inf, 6],
        np.ma.array([4, 5, 6], mask=GAP),
        pd.Series([4, pd.NA, 6], dtype="Int64"),
        pd.Series([4, pd.NA, 6], dtype=object),
        MaskedColumn(Y, mask=GAP, unit="Jy"),
        Masked(Y * u.Jy, mask=GAP),
        np.array([6, NAN, 4], dtype=">f4")[::-1],
        torch.tensor([4, NAN, 6], requires_grad=True),
    ],
    ids=lambda y: type(y).__name__,
)
def test_every_kind_of_missing_value_keeps_its_place(y):
    data = Data(X, y, E)
    assert data.valid.tolist() == [True, False, True]
    assert data.y[data.valid].tolist() == [4, 6]
    assert data.y.dtype == torch.float64 and not data.y.requires_grad


def test_masks_survive_in_a_list_of_rows():
    data = Data(X, [np.ma.array(Y, mask=GAP), Y], E)
    assert data.valid.tolist() == [[True, False, True], [True, True, True]]


def test_julian_dates_keep_their_precision():
    assert len(Data([2459000 + 0.01 * day for day in range(20)], range(20)).x.unique()) == 20


def test_inputs_are_copied_and_attributes_are_read_only():
    x, y = np.array(X), torch.tensor(Y, dtype=torch.float64)
    data = Data(x, y)
    x[0] = y[0] = -1
    assert (data.x[0], data.y[0]) == (1, 4)
    with pytest.raises(dataclasses.FrozenInstanceError):
        data.y = y


def test_tensors_follow_the_input_and_not_the_default_device(device):
    y = torch.tensor(Y, device=device)
    with torch.device("meta"):
        made = [
            Data(X, y, (E, 0.5), xerr=0.1, rho=0.2, upper=GAP)[[0, 1]].log10(),
            Data(X, y, cov=np.eye(3))[1:],
        ]
    devices = {v.device for data in made for v in vars(data).values() if torch.is_tensor(v)}
    assert devices == {device}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": [1, 2]}, "x has 2 values but y has 3"),
        ({"yerr": [0.1]}, "yerr has 1 values but y has 3"),
        ({"yerr": [0.1, 0, 0.1]}, r"yerr\[1\] \(point 2\) is 0"),
        ({"yerr": (E, [1, 1, -1])}, r"yerr\[2\] \(point 3\) is -1"),
        ({"y": [1, "<2", 3]}, r"y\[1\] is '<2'"),
        ({"y": [1j, 2, 3]}, "y must be real"),
        ({"y": [[1, 2, 3], [1, 2]]}, "y is ragged"),
        ({"y": [NAN] * 3}, "No point is usable"),
        ({"x": [], "y": []}, "y is empty"),
        ({"x": np.arange(3).astype("datetime64[D]")}, "x holds dates"),
        ({"x": Time(X, format="mjd")}, "x.mjd"),
        ({"xerr": [0, -1, 0]}, r"xerr\[1\]"),
        ({"xerr": 1, "rho": [0, 0, 1.5]}, r"rho\[2\]"),
        ({"rho": 0.5}, "needs xerr"),
        ({"x": np.ones((3, 2)), "xerr": 1}, "x has columns"),
        ({"upper": [0, 2, 0]}, "it holds 2"),
        ({"upper": [0, NAN, 0]}, "could be a limit or a detection"),
        ({"upper": GAP, "lower": GAP}, "both an upper and a lower"),
        ({"upper": GAP, "yerr": [1, NAN, 1]}, "limit_nsigma=3"),
        ({"lower": GAP, "yerr": [1, 0, 1], "limit_nsigma": 3}, "only of an upper limit"),
        ({"upper": GAP, "limit_nsigma": 0}, "positive number"),
        ({"upper": GAP, "limit_nsigma": 3, "yerr": None}, "detections have none"),
        ({"cov": np.eye(3)}, "not both"),
        ({"cov": np.eye(3), "yerr": None, "upper": GAP}, "limits"),
        ({"cov": np.eye(2), "yerr": None}, r"need \(3, 3\)"),
        ({"cov": np.ones((3, 3)) * 1e-30, "yerr": None}, "not positive definite: row 1"),
        ({"cov": np.triu(np.ones((3, 3))) * 1e-30, "yerr": None}, r"cov\[0, 1\].*symmetric"),
        ({"x": [1, 2], "y": [1, 2], "yerr": (1, 2)}, "could be"),
        ({"y": Y * u.Jy, "yerr": E * u.s}, "cannot be scaled to Jy"),
        ({"yerr": E * u.mJy}, "y has no unit"),
        ({"labels": "ab"}, "labels has 2 entries"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        Data(**{"x": X, "y": Y, "yerr": E, **changes})


@pytest.mark.parametrize("noise", [NAN, 0, None])
def test_a_limit_without_noise_takes_it_from_nsigma(noise):
    options = {"upper": [True, True, False]}
    assert Data(X, [4, 6, 6], [0.5, noise, 1], limit_nsigma=3, **options).yerr.tolist() == [
        0.5,
        2,
        1,
    ]
    sharp = Data(X, Y, [0.5, noise, 1], limit_nsigma=math.inf, **options)
    assert sharp.yerr.tolist() == [0.5, 0, 1] and sharp.valid.all()


def test_a_limit_of_zero_without_noise_is_a_missing_band_of_a_catalogue():
    options = {"upper": [True, True, False], "limit_nsigma": 3}
    data = Data(X, [[0, 0, 1], Y], [[0, 1, 1], E], **options)
    assert data.valid[0].tolist() == [False, True, True] and data.upper[0].tolist() == GAP
    with pytest.raises(InputError, match="no data"):
        Data(X, [0, 0, 1], [0, 1, 1], **options)


def test_split_errors_are_symmetric_on_limits():
    data = Data(X, Y, np.array([[1, 1, 1], [3, 3, 3]]), upper=GAP)
    assert data.yerr_minus.tolist() == [1, 2, 1]
    assert data.yerr_plus.tolist() == [3, 2, 3]
    assert data.yerr.tolist() == [2, 2, 2]


@given(st.integers(-150, 150))
def test_a_covariance_is_judged_on_valid_rows_at_any_scale(power):
    cov = np.array([[1, NAN, 0.5], [NAN, NAN, NAN], [0.5, NAN, 1]]) * 10.0**power
    assert Data(X, Y, cov=cov).valid.tolist() == [True, False, True]


def test_errors_are_converted_to_the_unit_of_their_values():
    data = Data(X * u.km, Y * u.Jy, ([100, 200, 300] * u.mJy, 1 * u.Jy), xerr=5 * u.m)
    assert_allclose(data.yerr_minus, E)
    assert_allclose(data.xerr, 0.005)
    assert (data.x_unit, data.y_unit) == ("km", "Jy")
    assert_allclose(Data(X, Y * u.Jy, cov=np.eye(3) * u.mJy**2).cov, 1e-6 * np.eye(3))
    assert_allclose(Data(X, Y * u.ABmag, 100 * u.mmag).yerr, 0.1)
    assert_allclose(Data(X, [1 * u.Jy, 2000 * u.mJy, 3 * u.Jy]).y, X)


def test_logarithms_match_the_spread_of_simulated_values():
    y, cov = np.array([100.0, 300, 50]), np.array([[1, 0.5, 0], [0.5, 4, -0.3], [0, -0.3, 0.25]])
    draws = np.log10(np.random.default_rng(0).multivariate_normal(y, cov, 200_000))
    logged = Data(X, y * u.Jy, cov=cov).log10("y")
    scale = np.outer(draws.std(0), draws.std(0))
    assert_allclose(logged.cov.numpy() / scale, np.corrcoef(draws.T), atol=0.015)
    assert_allclose(Data(X, y, np.diag(cov) ** 0.5).log10("y").yerr, draws.std(0), rtol=0.008)
    assert (logged.y_label, logged.y_unit) == ("log10(y / Jy)", None)
    with pytest.raises(InputError, match=r"y\[1\].*no logarithm"):
        Data(X, [1, -1, 1]).log10()


@given(
    st.one_of(
        st.slices(20),
        st.lists(st.integers(-20, 19)),
        st.lists(st.booleans(), min_size=20, max_size=20),
    )
)
def test_indexing_agrees_with_numpy(index):
    data = sf.datasets.hogg2010(xerr=True)
    if not len(np.arange(20)[index]):
        with pytest.raises(InputError, match="no data"):
            data[index]
        return
    for name in ("x", "y", "yerr", "xerr", "rho", "valid", "labels"):
        assert_array_equal(getattr(data[index], name), np.asarray(getattr(data, name))[index])


@pytest.mark.parametrize(
    ("shape", "per_object", "of_one"),
    [((3,), False, (2,)), ((3, 2), False, (2, 2)), ((4, 3), True, (2,)), ((4, 3, 2), True, (2, 2))],
)
def test_catalogues_index_objects_then_points(shape, per_object, of_one):
    y = np.arange(12.0).reshape(4, 3)
    y[0] = NAN
    data = Data(np.ones(shape), y, cov=np.eye(3), object_labels=list("abcd"))
    assert data.x_per_object == per_object and len(data) == 4
    one = data[2, 1:]
    assert (one.is_catalogue, one.x.shape, one.y.tolist()) == (False, of_one, [7, 8])
    assert data[[3, 1]].object_labels == ("d", "b")
    assert not data[0].valid.any()


def test_the_bundled_tables_give_published_fits():
    data = sf.datasets.hogg2010()[4:]
    assert_allclose(np.polyfit(data.x, data.y, 1, w=1 / data.yerr), [2.24, 34.05], atol=0.005)
    assert sf.datasets.tully_fisher(xerr=False).xerr is None
    assert sf.datasets.size_mass().valid.all()


def test_a_large_covariance_is_made_symmetric_or_refused_at_the_entry():
    x = np.arange(300.0)
    cov = np.exp(-abs(x - x[:, None]) / 50) + np.eye(300)
    cov[290, 3] += 1e-7
    given = cov.copy()
    np.testing.assert_array_equal(Data(x, x, cov=cov).cov, (given + given.T) / 2)
    np.testing.assert_array_equal(cov, given)
    cov[290, 200] += 1e-4
    with pytest.raises(InputError, match=r"cov\[200, 290\].*symmetric"):
        Data(x, x, cov=cov)
    assert Data(x, np.where(x == 200, np.nan, x), cov=cov).counts()["used"] == 299


def test_rows_in_lists_keep_their_gaps_and_masks():
    masked = np.ma.array([3.0, 4.0], mask=[True, False])
    for rows in ([[1, 2], [None, 4]], [np.array([1, 2]), masked], [(1, 2), [np.nan, 4]]):
        np.testing.assert_array_equal(Data([0, 1], rows).y, [[1, 2], [np.nan, 4]])
    nested = Data([[masked, [1.0, 2.0]]], [[1.0, 2.0]])
    assert nested.valid.tolist() == [[False, True]]
