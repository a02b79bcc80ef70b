"""Catalogues in Dask arrays, on a real cluster of two worker processes."""

import inspect
import os
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import torch
from known import BANDS, SIGMAS, sed_catalogue
from torch.distributions import LogNormal

import steadfit as sf
from steadfit.models import line, modified_blackbody

SIZES = (20, 1, 15, 4)
OBJECTS = sum(SIZES)
PRIORS = {
    "beta": 1.8,
    "redshift": np.linspace(0, 0.5, OBJECTS),
    "temperature": LogNormal(torch.linspace(3, 3.5, OBJECTS), 0.5),
}


def catalogues(trap=None):
    """The same data in arrays that only a worker can make, and in memory. One chunk is empty."""
    flux, *_ = sed_catalogue(OBJECTS)
    flux[-4:], flux[3, 1] = np.nan, np.nan
    client, edges = os.getpid(), np.cumsum((0, *SIZES))

    def chunk(block_id=None):
        assert os.getpid() != client
        if trap and block_id[0] == 2 and not Path(trap).exists():
            Path(trap).touch()
            os._exit(1)
        return flux[edges[block_id[0]] : edges[block_id[0] + 1]]

    lazy = da.map_blocks(chunk, chunks=(SIZES, (5,)), meta=np.empty((0, 0)))
    return [sf.Data(BANDS, y, 1.0, upper=y == 3) for y in (lazy, flux)]


def test_optimize_matches_one_process_even_if_a_worker_dies(client, tmp_path):
    lazy, local = (
        sf.optimize(modified_blackbody, data, priors=PRIORS)
        for data in catalogues(str(tmp_path / "died"))
    )
    assert (tmp_path / "died").exists()
    assert lazy.data is None
    lazy.save(tmp_path / "result")
    found, expected = sf.load(tmp_path / "result").to_table(), local.to_table()
    assert list(found["status"]) == list(expected["status"]) == ["ok"] * 36 + ["no data"] * 4
    for name in set(expected.colnames) - {"status", "dof"}:
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-4, err_msg=name)
    np.testing.assert_allclose(lazy.predict(BANDS), local.predict(BANDS), rtol=1e-4)
    assert str(lazy[5]).splitlines()[1:] == str(local[5]).splitlines()[1:]


def test_fit_matches_one_process_and_repeats(client):
    data, local_data = catalogues()
    lazy, again, local = (
        sf.fit(modified_blackbody, d, priors=PRIORS, seed=0) for d in (data, data, local_data)
    )
    assert torch.equal(lazy.samples["amplitude"][:36], again.samples["amplitude"][:36])
    gap = (lazy.log_evidence - local.log_evidence) / lazy.log_evidence_error.hypot(
        local.log_evidence_error
    )
    assert gap[:36].abs().max() < SIGMAS
    assert data[3].describe() == local_data[3].describe()


def test_least_squares_with_an_x_for_each_object(client):
    x, y = np.random.default_rng(0).normal(size=(2, 30, 8))
    lazy = sf.least_squares(line, sf.Data(x, da.from_array(y, (7, 3)), da.ones((30, 8), chunks=11)))
    np.testing.assert_allclose(lazy.cov, sf.least_squares(line, sf.Data(x, y, 1.0)).cov)


def test_mistakes_name_the_object_in_the_whole_catalogue(client):
    errors = np.ones((30, 8))
    errors[24, 2] = -1
    with pytest.raises(sf.InputError, match="25"):
        sf.optimize(line, sf.Data(np.arange(8), da.zeros((30, 8), chunks=10), errors))
    with pytest.raises(sf.InputError, match="30 objects"):
        sf.optimize(
            line, sf.Data(np.arange(8), da.zeros((30, 8), chunks=10)), priors={"slope": np.ones(10)}
        )


def test_data_keeps_its_signature():
    assert "limit_nsigma" in inspect.signature(sf.Data).parameters


def test_chunks_with_and_without_x_errors_are_refused():
    rng = np.random.default_rng(0)
    y = da.from_array(np.arange(10.0) + rng.normal(size=(4, 10)), chunks=(2, 10))
    data = sf.Data(np.arange(10.0), y, 1.0, xerr=np.repeat([[0.0], [0.1]], 20).reshape(4, 10))
    with pytest.raises(sf.InputError, match="some chunks"):
        sf.optimize(sf.models.line, data)
