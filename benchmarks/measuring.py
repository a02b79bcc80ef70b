"""What the benchmarks share: timing, the peers' samplers, and the tests' reference problems."""

import logging
import os
import statistics
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np

os.environ |= {"JAX_ENABLE_X64": "1", "JAX_NUM_CPU_DEVICES": "2"}
sys.path.append(str(Path(__file__).parents[1] / "tests"))
warnings.simplefilter("ignore", FutureWarning)
warnings.filterwarnings("ignore", "PyTensor could not link")  # nutpie compiles with Numba instead
logging.getLogger("pymc").setLevel(logging.ERROR)


def timed(call, repeats=1):
    """The median wall time, and the last result."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - started)
    return statistics.median(times), result


def quickest(call, seconds=0.5):
    """The least wall time of as many calls as fit in about `seconds`, and the result."""
    first, result = timed(call)
    repeats = min(int(seconds / first), 50) or int(first < 4 * seconds)
    return min([first, *(timed(call)[0] for _ in range(repeats))]), result


def in_new_process(code):
    """What the code prints in a fresh interpreter."""
    return subprocess.run(
        [sys.executable, "-c", code], check=True, capture_output=True, text=True
    ).stdout


def megabytes_above(setup, call):
    """How far `call` raises a fresh process's peak memory above what `setup` leaves in use."""
    code = f"""
{setup}
def status(key):
    return next(int(row.split()[1]) for row in open("/proc/self/status") if row.startswith(key))
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
{call}
print((status("VmHWM") - before) / 1024)
"""
    return float(in_new_process(code).split()[-1])


def worst_ess(chains):
    """The smallest bulk ESS of arrays (chains, draws, ...). It is kinder than the mean's ESS."""
    import arviz

    sizes = arviz.ess(arviz.convert_to_dataset(dict(chains)))
    return min(float(size.min()) for size in sizes.values())


def nutpie_rates(model, start, draws, tune, adaptations=("diagonal", "low rank")):
    """ESS a second for each adaptation, on both cores, from `start`, compiling not counted."""
    import nutpie

    compiled = nutpie.compile_pymc_model(model, initial_points=start, jitter_rvs=set())
    options = {"draws": draws, "tune": tune, "chains": 2, "cores": 2, "seed": 1}
    options |= {"target_accept": 0.7, "save_warmup": False, "progress_bar": False}
    rates = {}
    for name in adaptations:
        low_rank = name == "low rank"
        run = partial(nutpie.sample, compiled, low_rank_modified_mass_matrix=low_rank, **options)
        seconds, trace = timed(run)
        rates[name] = worst_ess({site: trace.posterior[site].values for site in start}) / seconds
    return rates


def numpyro_rate(potential, start, draws, tune, dense):
    """ESS a second of NUTS on both cores, from `start`, compiling not counted."""
    import jax
    from numpyro.infer.hmc import hmc

    begin, step = hmc(potential, algo="NUTS")

    # MCMC.run compiles again at each call, so the loop is written out and compiled once.
    def chain(key):
        state = begin(start, tune, dense_mass=dense, rng_key=key)
        return jax.lax.scan(lambda state, _: (step(state), state.z), state, length=tune + draws)[1]

    keys = jax.random.split(jax.random.PRNGKey(0), 2)
    chains = jax.pmap(chain).lower(keys).compile()
    seconds, found = timed(lambda: jax.block_until_ready(chains(keys)))
    return worst_ess({name: np.asarray(z)[:, tune:] for name, z in found.items()}) / seconds


def emcee_run(log_density, start, steps, burn):
    """Seconds and the worst ESS of vectorised emcee, from walkers `start` (walkers, dim)."""
    import emcee

    sampler = emcee.EnsembleSampler(
        *start.shape, log_density, vectorize=True, moves=emcee.moves.DEMove()
    )
    seconds, _ = timed(lambda: sampler.run_mcmc(start, steps))
    tau = sampler.get_autocorr_time(discard=burn, tol=0).max()
    return seconds, len(start) * (steps - burn) / tau


def report(label, figure, note=""):
    print(f"{label:<58}{figure:>14}  {note}", flush=True)
