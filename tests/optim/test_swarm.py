import numpy as np
import pytest
import torch
from torch.testing import assert_close

from lightning_bio.optim.swarm import ParticleSwarm, SwarmSettings


def compute_cost(points):
    return ((points - 1) ** 2).sum(-1)


def run_swarm(seed, dtype=torch.float32, **settings):
    """Return the best position in three dimensions after one step of a swarm with `settings`.

    `seed` determines the random draws, and `dtype` is the type of the position.
    """
    parameter = torch.zeros(1, 3, dtype=dtype)
    optimizer = ParticleSwarm([{"params": [parameter], "seed": seed}], SwarmSettings(**settings))
    optimizer.objective = lambda candidates: compute_cost(candidates[0])
    optimizer.step()
    return parameter[0]


def run_reference_swarm(seed, particles, iterations, neighbourhood):
    """Return the same as `run_swarm`, by the textbook algorithm with the same draws from `seed`.

    `particles`, `iterations` and `neighbourhood` are as in `SwarmSettings`.
    """
    x = np.random.default_rng([seed, 0]).uniform(-6, 6, (particles, 3))
    velocity = np.zeros_like(x)
    best = x.copy()
    if neighbourhood == "ring":
        neighbours = [[i - 1, i, (i + 1) % particles] for i in range(particles)]
    else:
        neighbours = [list(range(particles))] * particles
    draws = np.random.default_rng([seed, 1, 0]).random((iterations, 2, particles, 3), np.float32)
    for r1, r2 in draws.astype(float):
        local_best = np.array([min(best[indices], key=compute_cost) for indices in neighbours])
        velocity = 0.7298 * velocity + 1.496 * (r1 * (best - x) + r2 * (local_best - x))
        x = (x + velocity).clip(-6, 6)
        best = np.where((compute_cost(x) < compute_cost(best))[:, None], x, best)
    return torch.from_numpy(min(best, key=compute_cost))


@pytest.mark.parametrize("neighbourhood", ["ring", "global"])
def test_equals_a_textbook_swarm_given_the_same_draws(neighbourhood):
    settings = {"particles": 5, "iterations": 9, "neighbourhood": neighbourhood}
    assert_close(run_swarm(7, torch.float64, **settings), run_reference_swarm(7, **settings))


def test_converges_to_the_minimum():
    assert_close(run_swarm(0, iterations=300), torch.ones(3), atol=1e-3, rtol=0)
