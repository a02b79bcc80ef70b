"""The Markov chain over flags, against a sum over every path."""

import itertools

import numpy as np
import pytest
import torch

from steadfit.waterfall import chain

STATES = len(chain.LENGTHS) + 1


def random_chain(steps, chains, seed):
    rng = np.random.default_rng(seed)
    shares, exits = rng.uniform(0.01, 0.1, STATES - 1), rng.random((STATES, STATES - 1))
    matrix = chain.transitions(torch.tensor(shares), torch.tensor(exits))
    return torch.tensor(rng.random((steps, STATES, chains)) ** 4), matrix


def test_forward_backward_equals_the_sum_over_all_paths():
    emitted, matrix = random_chain(5, 1, seed=0)
    law = np.linalg.matrix_power(matrix.numpy(), 10**6)[:, 0]
    paths = np.array(list(itertools.product(range(STATES), repeat=5)))
    weights = law[paths[:, 0]] * matrix.numpy()[paths[:, 1:], paths[:, :-1]].prod(1)
    weights *= emitted.numpy()[np.arange(5), paths, 0].prod(1)
    assert float(chain.log_likelihood(emitted.split(2), matrix[None])) == pytest.approx(
        np.log(weights.sum())
    )
    weights /= weights.sum()
    states, moves = np.zeros((5, STATES)), np.zeros((STATES, STATES))
    np.add.at(states, (np.arange(5), paths), weights[:, None])
    before = np.pad(paths[:, :-1], ((0, 0), (1, 0)))
    np.add.at(moves, (paths, before), weights[:, None])
    found = chain.smooth(emitted, matrix)
    np.testing.assert_allclose(found.states[..., 0], states, atol=1e-9)
    np.testing.assert_allclose(found.moves, moves, atol=1e-9)


@pytest.mark.parametrize("steps", [256, 700, 1025])
def test_a_long_chain_in_pieces_equals_the_plain_recursion(steps):
    emitted, matrix = random_chain(steps, chain.FEW_CHAINS, seed=steps)
    few = emitted[..., :2]
    # One draw for each chain, and each with runs of its own frequency.
    shares = torch.linspace(0.001, 0.1, chain.FEW_CHAINS, dtype=torch.float64)
    matrices = chain.transitions(shares[:, None].expand(-1, STATES - 1))
    together = chain.log_likelihood([emitted], matrices)
    torch.testing.assert_close(chain.log_likelihood(few.split(300), matrices[:2]), together[:2])
    torch.testing.assert_close(
        chain.log_likelihood([emitted[..., -1:]], matrices[-1:]), together[-1:]
    )
    torch.testing.assert_close(
        chain.smooth(few, matrix).states, chain.smooth(emitted, matrix).states[..., :2]
    )


def test_runs_take_up_their_shares():
    shares = torch.linspace(0.01, 0.05, STATES - 1, dtype=torch.float64)
    torch.testing.assert_close(chain.stationary(chain.transitions(shares))[1:, 0], shares)
