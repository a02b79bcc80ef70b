"""`flag` with no model, on simulations and on real waterfalls."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.ndimage import convolve1d
from waterfall.flag_cases import clean_waterfall, drift_scan

import steadfit as sf


def flags_of(data, **options):
    return sf.flag(None, None, data, seed=0, **options).flags.cpu().numpy()


@pytest.mark.parametrize("seeds", [12, pytest.param(240, marks=pytest.mark.slow)])
def test_clean_noise_is_left_alone(seeds):
    shapes = [(100, 256), (30, 1024), (600, 64), (5, 512), (60, 151)]
    flags = [flags_of(clean_waterfall(seed, *shapes[seed % 5])[0]) for seed in range(seeds)]
    rate = sum(f.sum() for f in flags) / sum(f.size for f in flags)
    print(rate)
    assert rate < 1e-4


def test_noise_that_is_correlated_between_channels_is_left_alone():
    white = np.random.default_rng(0).normal(size=(200, 512))
    assert flags_of(100 + convolve1d(white, [0.25, 0.5, 0.25], mode="wrap")).mean() < 1e-3


@pytest.mark.parametrize("correlated", ["frequency", "time"])
def test_missing_cells_are_no_evidence_of_interference(correlated):
    data, _ = clean_waterfall(1, 300, 128)
    data[np.random.default_rng(0).random(data.shape) < 0.7] = np.nan
    data[100:150] = np.nan
    assert flags_of(data, correlated=correlated).sum() <= 1


SPIKES = (np.arange(5, 95, 9), np.arange(10, 250, 24))
KINDS = {  # cells, size in σ, least share found, most false flags for each true one
    "spikes": (SPIKES, 10, 1, 0.3),
    "dips": (SPIKES, -10, 1, 0.3),
    "enormous spikes": (SPIKES, 1e20, 1, 0.3),
    "persistent lines": (np.s_[:, [30, 100, 101, 200]], 100, 1, 0),
    "a persistent band": (np.s_[:, 100:110], 300, 1, 0),
    "an intermittent line": (np.s_[20:50, 90], 10, 1, 0.5),
    "a flash": (np.s_[40], 3, 0.99, 0.05),
    "a long broadband burst": (np.s_[70:], 100, 1, 0),
    "a faint block": (np.s_[40:55, 60:160], 0.8, 0.7, 0.2),
    "a dropout": (np.s_[40:45, 60:160], -4, 0.95, 0.05),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", [4, 5])
def test_each_kind_of_interference_is_found(kind, seed):
    cells, size, share, false = KINDS[kind]
    data, sigma = clean_waterfall(seed)
    inserted = np.zeros(data.shape, bool)
    inserted[cells] = True
    flags = flags_of(data + size * sigma * inserted)
    assert flags[inserted].mean() >= share
    assert flags[~inserted].sum() <= false * inserted.sum()


def test_a_faint_line_needs_the_chain_along_time():
    data, sigma = clean_waterfall(1, 400, 64)
    data[100:200, 30] += 1.2 * sigma[100:200, 30]
    assert flags_of(data, correlated="time")[100:200, 30].mean() > 0.8
    assert flags_of(data, correlated=False)[100:200, 30].mean() < 0.1


@pytest.mark.parametrize("given_errors", [False, True])
def test_the_baseline_and_the_noise_are_recovered(given_errors, device):
    data, sigma = clean_waterfall(1, 400)
    data[:, 77] += 50 * sigma[:, 77]
    post = sf.flag(
        None, None, torch.tensor(data, device=device), yerr=sigma if given_errors else None
    )
    assert post.line_probability.device == post.residuals.device == device
    assert (post.line_probability > 0.5).nonzero().flatten().tolist() == [77]
    assert abs(post.residuals[:, 77].mean() - 50) < 5
    others = np.arange(256) != 77
    ratio = post.sigma.cpu().numpy()[:, others] / sigma[:, others]
    assert np.sqrt(np.mean((ratio - 1) ** 2)) < 1 / np.sqrt(2 * 400)
    assert abs(post.residuals.cpu()[:, others].std() - 1) < 0.02


@settings(max_examples=5)
@given(power=st.integers(-40, 40))
def test_units_change_no_flag(power):
    data, sigma = clean_waterfall(2, 40, 128)
    data[10:14, 30:90] += 1.5 * sigma[10:14, 30:90]
    flags = flags_of(data)
    assert flags.any()
    assert np.array_equal(flags, flags_of(data * 10.0**power))


def test_digitised_dead_and_empty_channels():
    data = np.round(np.random.default_rng(0).normal(100, 0.4, (200, 64))).astype(np.uint8)
    data[50, 20] += 9
    assert np.argwhere(flags_of(data)).tolist() == [[50, 20]]
    data, _ = clean_waterfall(1)
    data[:, :12], data[:, 100], data[:, 150], data[7] = 0, 55.0, np.nan, np.nan
    post = sf.flag(None, None, data)
    assert post.flags.any(0).nonzero().flatten().tolist() == [*range(12), 100]
    assert np.array_equal(post.outlier_probability.isnan(), np.isnan(data))


def test_a_filter_banks_scallops_are_not_lines():
    data, sigma = clean_waterfall(1, 60, 512)
    data[:, 200] += 20 * sigma[:, 200]
    coarse = np.r_[0.5, 0.8, np.ones(6), 1.3, np.ones(5), 0.8, 0.5]
    assert np.flatnonzero(flags_of(data * np.tile(coarse, 32)).any(0)).tolist() == [200]


@pytest.mark.parametrize(("first", "height"), [(3, 20), (3, 1000), (8, 1000)])
def test_a_comb_of_harmonics_is_not_a_filter_bank(first, height):
    data, sigma = clean_waterfall(1, 60, 512)
    data[:, first::16] += height * sigma[:, first::16]
    assert np.flatnonzero(flags_of(data).all(0)).tolist() == list(range(first, 512, 16))


@pytest.mark.parametrize("seed", range(3))
def test_carriers_that_crowd_a_band(seed):
    rng, (data, sigma) = np.random.default_rng(seed), clean_waterfall(4 * seed, 60, 512)
    carriers = rng.choice(np.arange(200, 320), 36, replace=False)
    data[:, carriers] += sigma[:, carriers] * 10 ** rng.uniform(1.5, 3, 36)
    found = flags_of(data).all(0)
    assert found[carriers].mean() > 0.9
    assert not found[:190].any() and not found[330:].any()


def test_a_bandpass_that_is_rough_in_one_half_has_no_lines():
    rng = np.random.default_rng(0)
    bandpass = 30 * (1 + 0.05 * rng.normal(size=1024) * (np.arange(1024) > 500))
    assert flags_of(bandpass * (1 + 1e-3 * rng.normal(size=(40, 1024)))).all(0).sum() <= 3


@pytest.mark.parametrize("rows", [1, 60])
def test_the_ends_of_separate_bands_are_not_lines(rows):
    x = np.concatenate([start + np.arange(40.0) for start in (300, 100, 900, 500)])
    data = 1e8 * x**-2.5 * (1 + 1e-4 * np.random.default_rng(0).normal(size=(rows, 160)))
    data[:, 60] *= 1.05
    assert sf.flag(None, x, data).flags.any(0).nonzero().flatten().tolist() == [60]


@pytest.mark.parametrize("jitter", [0.5, 3.0])
def test_a_gain_that_jitters_is_not_interference(jitter):
    rng = np.random.default_rng(0)
    data = 100 * (1 + 0.01 * (rng.normal(size=(200, 256)) + jitter * rng.normal(size=(200, 1))))
    data[50] += 30
    data[120, 40:90] += 4
    flags = flags_of(data)
    assert flags[50].all() and flags[120, 40:90].mean() > 0.9
    assert np.delete(flags, [50, 120], 0).mean() < 0.01


@pytest.mark.parametrize(("times", "width"), [(60, 0.3), (300, 0.1), (1500, 0.1)])
@pytest.mark.parametrize("noise", [1e-2, 1e-4])
def test_a_transit_is_not_a_burst(times, width, noise):
    data, sigma = drift_scan(1, width, noise, times)
    inserted = np.zeros(data.shape, bool)
    inserted[times // 2 : times // 2 + 5, 30:50] = True
    flags = flags_of(data + 8 * sigma * inserted)
    assert flags[inserted].all()
    assert flags[~inserted].mean() < 0.01


def test_a_single_spectrum():
    data, sigma = clean_waterfall(1, 1, 1024)
    data[0, [100, 102, 600]] += 30 * sigma[0, [100, 102, 600]]
    assert np.flatnonzero(flags_of(data[0])).tolist() == [100, 102, 600]


def test_the_bundled_waterfalls():
    sun = sf.datasets.callisto_burst()
    flags = sf.flag(None, sun.x, sun.waterfall, time=sun.time).flags.double()
    assert flags[sun.time > 135][:, (sun.x > 40) & (sun.x < 80)].mean() > 0.9
    assert flags[sun.time < 100].mean() < 0.05
    hera = sf.datasets.hera_autocorrelation()
    lines = sf.flag(None, hera.x, hera.waterfall).line_probability > 0.5
    level = hera.waterfall.median(0).values
    assert lines[10:-10][level[10:-10] > 1.2 * level.unfold(0, 21, 1).median(1).values].all()
    assert lines.double().mean() < 0.05


def test_the_bright_mwa_burst(reference_data):
    file = np.load(reference_data / "radio" / "mwa_1061313128_dtv.npz")
    flags, band = (
        flags_of(file["amplitude"]),
        (file["freq_mhz"] > 181.5) & (file["freq_mhz"] < 187.5),
    )
    assert flags[7:15, band].all()
    assert flags[17:].mean() < 0.01
    assert flags[:, file["freq_mhz"] < 179].mean() < 0.01


def test_the_faint_mwa_block(reference_data):
    file = np.load(reference_data / "radio" / "mwa_1090867840_ssins.npz")
    flags, valid = flags_of(file["amplitude"]), np.isfinite(file["amplitude"])
    assert flags[valid & file["flags_ssins"]].mean() >= 0.7
    assert flags[valid & ~file["flags_ssins"]].mean() <= 0.02


@pytest.mark.parametrize(("name", "most"), [("power_cal_jy", 0.01), ("power_uncal_approx", 0.05)])
def test_heras_lines_and_not_its_bandpass(reference_data, name, most):
    file = np.load(reference_data / "radio" / "hera_2458101_ant54.npz")
    level = np.median(file[name], 0)
    around = np.median(np.lib.stride_tricks.sliding_window_view(level, 21), 1)
    strong = [k for k in range(80, 950) if abs(np.log2(level[k] / around[k - 10])) > 1]
    flags = flags_of(file[name])
    assert len(strong) >= 5
    assert flags[:, strong].mean(0).min() > 0.9
    assert flags[~file["flags_xrfi"]].mean() < most


@pytest.mark.parametrize("noise", [stats.rayleigh(), *map(stats.gamma, (1, 4, 16))])
@pytest.mark.parametrize("correlated", ["frequency", False])
def test_the_long_tail_of_short_integrations_is_not_interference(noise, correlated):
    data = noise.rvs((200, 256), np.random.default_rng(3))
    data[SPIKES] = noise.isf(stats.norm.sf(8))
    flags = flags_of(data * (1 + 0.5 * np.sin(np.arange(256) / 40)), correlated=correlated)
    assert flags[SPIKES].all()
    flags[SPIKES] = False
    assert flags.mean() < 1e-4


def test_a_faint_block_is_found_in_skewed_noise():
    data = np.random.default_rng(3).gamma(4, size=(100, 256))
    data[40:55, 60:160] *= 1.5  # 1σ a cell
    flags = flags_of(data)
    assert flags[40:55, 60:160].mean() > 0.7
    assert flags.sum() - flags[40:55, 60:160].sum() < 0.2 * 1500


def test_no_rows_of_single_powers_are_left_flagged_by_the_start():
    for seed in range(16):
        data = np.random.default_rng(seed).gamma(1, size=(100, 256))
        data[10, 32] += 100
        assert flags_of(data).mean(1).max() < 0.5


@pytest.mark.parametrize("rate", [0.003, 0.03, 0.3, 2.0])
@pytest.mark.parametrize("shape", [(200, 128), (5, 512), (1024,)])
@pytest.mark.parametrize("unit", [1, np.float32(0.37)])
def test_sparse_counts_are_not_interference(rate, shape, unit):
    counts = np.random.default_rng(0).poisson(rate, shape)
    assert not flags_of(unit * counts).any()
    counts.flat[700] += 40
    assert np.flatnonzero(flags_of(unit * counts)).tolist() == [700]


def test_a_flare_is_found_in_a_falling_spectrum_of_counts():
    rate = np.tile(np.geomspace(30, 0.01, 128), (200, 1))
    rate[90:94, 60:] += 5
    flags = flags_of(np.random.default_rng(0).poisson(rate))
    assert flags[90:94, 60:].mean() > 0.9
    assert not np.delete(flags, np.s_[90:94], 0).any()


@pytest.mark.parametrize("channels", [1, 2, 3])
def test_a_spike_in_very_few_channels(channels):
    data = 100 + np.random.default_rng(0).normal(size=(80, channels))
    data[40, 0] += 12
    assert np.argwhere(flags_of(data)).tolist() == [[40, 0]]
