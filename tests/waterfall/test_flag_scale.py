"""Waterfalls that are not in memory: mapped files, and Dask arrays on a real cluster."""

import os
import tracemalloc
from pathlib import Path

import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from waterfall.flag_cases import assert_same_posterior, clean_waterfall, flag_toy

import steadfit as sf
from steadfit.waterfall import cells


@pytest.mark.parametrize("method", ["auto", "averaged"])
def test_a_mapped_file_is_read_in_blocks_and_gives_the_same_result(method, tmp_path, monkeypatch):
    toy = sf.datasets.toy_waterfall(40, 10)
    expected = flag_toy(toy, method=method)
    np.save(tmp_path / "data.npy", toy.waterfall)
    monkeypatch.setattr(cells, "RESIDENT_CELLS", 1000)
    monkeypatch.setattr(cells, "CACHE_ELEMENTS", 2000)
    post = flag_toy(toy, waterfall=np.load(tmp_path / "data.npy", mmap_mode="r"), method=method)
    assert torch.equal(post.flags, toy.anomalies)
    assert_same_posterior(post, expected)
    assert post.events.row.tolist() == expected.events.row.tolist()
    post.save(tmp_path / "result.fit")
    assert torch.equal(sf.load(tmp_path / "result.fit").waterfall, toy.waterfall)


@pytest.mark.parametrize("correlated", ["frequency", "time"])
def test_blocks_do_not_change_the_baseline(correlated, monkeypatch):
    data, sigma = clean_waterfall(1, 90, 80)
    data[30:60, 20:50] += 1.5 * sigma[30:60, 20:50]
    whole = sf.flag(None, None, data, correlated=correlated)
    monkeypatch.setattr(cells, "CACHE_ELEMENTS", 500)
    pieces = sf.flag(None, None, data, correlated=correlated)
    torch.testing.assert_close(
        pieces.outlier_probability, whole.outlier_probability, atol=1e-3, rtol=0
    )


def on_workers(chunks, rows, trap=None):
    """The toy's data and gain as Dask arrays, which only the workers can make."""
    client_process = os.getpid()

    def piece(name, block_id=None):
        assert os.getpid() != client_process
        if trap and block_id[0] == 2 and not Path(trap).exists():
            # This worker dies in the fold, after it has finished tasks of the same pass.
            with Path(f"{trap}.calls").open("a") as calls:
                if calls.write(".") and calls.tell() > 8:
                    Path(trap).touch()
                    os._exit(1)
        return getattr(sf.datasets.toy_waterfall(rows, 3, seed=block_id[0]), name).numpy()

    layout = {"chunks": ((rows,) * chunks, (151,)), "meta": np.empty((0, 0))}
    return [da.map_blocks(piece, name, **layout) for name in ("waterfall", "gain")]


def in_memory(chunks, rows):
    toys = [sf.datasets.toy_waterfall(rows, 3, seed=seed) for seed in range(chunks)]
    return toys[0], *(
        torch.cat([getattr(t, n) for t in toys]) for n in ("waterfall", "gain", "anomalies")
    )


def test_a_cluster_gives_the_single_process_result_and_keeps_the_data(client):
    # The scheduler shares this process, and takes some 12 MB whatever the size of the data.
    toy, data, gain, anomalies = in_memory(8, 6000)
    expected = flag_toy(toy, waterfall=data, gain=gain)
    lazy_data, lazy_gain = on_workers(8, 6000)
    tracemalloc.start()
    post = flag_toy(toy, waterfall=lazy_data, gain=lazy_gain)
    events, peak = post.events, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < data.numpy().nbytes / 2
    assert_same_posterior(post, expected)
    assert sorted(zip(events.row, events.channel, strict=True)) == list(
        map(tuple, anomalies.nonzero().tolist())
    )
    assert isinstance(post.flags, da.Array)
    assert np.array_equal(post.flags.compute(), anomalies)


def test_a_worker_that_dies_loses_nothing(client, tmp_path):
    toy, data, gain, anomalies = in_memory(6, 100)
    lazy_data, lazy_gain = on_workers(6, 100, trap=str(tmp_path / "died"))
    post = flag_toy(toy, waterfall=lazy_data, gain=lazy_gain)
    assert (tmp_path / "died").exists()
    assert_same_posterior(post, flag_toy(toy, waterfall=data, gain=gain))
    assert np.array_equal(post.flags.compute(), anomalies)


@pytest.mark.parametrize("correlated", ["frequency", "time"])
def test_a_cluster_fits_the_same_baseline(client, correlated):
    data, sigma = clean_waterfall(1, 90, 80)
    data[30:60, 20:50] += 1.5 * sigma[30:60, 20:50]
    options = {"mask": np.arange(80) == 5, "yerr": sigma, "correlated": correlated}
    post = sf.flag(None, None, da.from_array(data, chunks=(40, 30)), **options)
    expected = sf.flag(None, None, data, **options)
    np.testing.assert_allclose(post.outlier_probability, expected.outlier_probability, atol=1e-3)
    assert "Dask" in repr(post)
    plt.close(post.plot())


def test_what_cannot_be_folded_is_refused_on_a_cluster(client):
    toy = sf.datasets.toy_waterfall()
    with pytest.raises(sf.InputError, match="On a Dask array"):
        flag_toy(toy, waterfall=da.from_array(toy.waterfall.numpy()), method="full")
