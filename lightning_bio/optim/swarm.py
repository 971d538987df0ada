"""Particle swarm optimisation, vectorised over many swarms."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_bio.errors import InputError, check_range

Objective = Callable[[list[Tensor]], Tensor]
"""Maps each parameter's candidates (swarms, particles, ...) to their costs (swarms, particles)."""

_MAX_DRAWS_PER_CHUNK = 1 << 16


@dataclass(frozen=True)
class SwarmSettings:
    """The settings of the update of a particle's velocity v, at its position x.

        v = inertia * v + attraction * (r1 * (personal best - x) + r2 * (neighbourhood best - x))

    r1 and r2 are drawn uniformly from [0, 1).

    Args:
        particles: The number of particles in a swarm.
        iterations: The number of moves of each particle in one step.
        neighbourhood: A particle follows the best of the swarm ("global"), or the best of itself
            and its two neighbours ("ring").
        inertia: The fraction of its velocity that a particle keeps.
        attraction: The acceleration coefficient of each of the two best positions.
        bound: Each coordinate of a position is clipped to [-bound, bound].
    """

    particles: int = 60
    iterations: int = 100
    neighbourhood: Literal["ring", "global"] = "ring"
    inertia: float = 0.7298
    attraction: float = 1.496
    bound: float = 6.0

    def __post_init__(self) -> None:
        check_range("particles", self.particles, 2, 100_000)
        check_range("iterations", self.iterations, 1)
        check_range("inertia", self.inertia, 0, 1)
        check_range("attraction", self.attraction, 0)
        check_range("bound", self.bound, 1e-6)
        if self.neighbourhood not in ("ring", "global"):
            raise InputError(
                f"neighbourhood must be 'ring' or 'global', not {self.neighbourhood!r}"
            )


class _SwarmState(NamedTuple):
    """Each is (swarms, particles, dimensions), but `best_cost` is (swarms, particles).

    The field names are the keys of the optimizer's state dict.
    """

    position: Tensor
    velocity: Tensor
    best_position: Tensor
    best_cost: Tensor


class ParticleSwarm(torch.optim.Optimizer):
    """Minimises without gradients. After each step the parameters hold the best position so far.

    Each parameter group, such as one seed's model, has a `seed` and is an independent problem, as
    is each index of its parameters' first dimension. All swarms move in one pass, with the same
    results as separately. Groups must have the same shapes. `objective` must be set before the
    first step, and `start` may map the initial, uniformly drawn candidates to better ones.
    """

    objective: Objective

    def __init__(
        self,
        params: Iterable[Any],
        settings: SwarmSettings,
        start: Callable[[list[Tensor]], list[Tensor]] | None = None,
    ) -> None:
        super().__init__(params, {"seed": 0, "moves": 0})
        self.settings = settings
        self._start = start
        self._shapes = [parameter.shape[1:] for parameter in self.param_groups[0]["params"]]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Call `closure`, move each particle `iterations` times, and return `closure`'s result."""
        result = closure() if closure else None
        with torch.no_grad():
            state = self._gather_state()
            # With a generator per group and step, results are independent of the other groups and
            # of restarts.
            generators = [
                np.random.default_rng([group["seed"], 1, group["moves"]])
                for group in self.param_groups
            ]
            swarm_count, particle_count, dimension_count = state.position.shape
            move_shape = (2, swarm_count // len(generators), particle_count, dimension_count)
            moves_per_chunk = max(_MAX_DRAWS_PER_CHUNK // math.prod(move_shape), 1)
            for first_move in range(0, self.settings.iterations, moves_per_chunk):
                shape = (min(moves_per_chunk, self.settings.iterations - first_move), *move_shape)
                draws = np.concatenate([rng.random(shape, np.float32) for rng in generators], 2)
                chunk = torch.from_numpy(draws).to(state.position).mul_(self.settings.attraction)
                for coefficients in chunk:
                    self._move_particles(state, coefficients)
            self._store_state(state)
        return result

    def _move_particles(self, state: _SwarmState, coefficients: Tensor) -> None:
        """Update `state` in place. `coefficients` is attraction * r1 and attraction * r2."""
        position, velocity, best_position, best_cost = state
        neighbourhood_best = self._find_neighbourhood_best(best_position, best_cost)
        velocity.mul_(self.settings.inertia)
        # `addcmul` would round differently at the end of a tensor, and a swarm amplifies that.
        velocity.add_((best_position - position).mul_(coefficients[0]))
        velocity.add_((neighbourhood_best - position).mul_(coefficients[1]))
        position.add_(velocity).clamp_(-self.settings.bound, self.settings.bound)
        cost = self._compute_cost(position)
        torch.where((cost < best_cost).unsqueeze(2), position, best_position, out=best_position)
        torch.minimum(best_cost, cost, out=best_cost)

    def _find_neighbourhood_best(self, positions: Tensor, costs: Tensor) -> Tensor:
        """Return the one of `positions` with the lowest cost in each particle's neighbourhood."""
        if self.settings.neighbourhood == "global":
            return _find_swarm_best(positions, costs).unsqueeze(1)
        swarm_count, particle_count = costs.shape
        # An offset is 0, 1 or 2 for the previous particle, the particle itself or the next.
        offsets = torch.stack([costs.roll(1, 1), costs, costs.roll(-1, 1)]).min(0).indices
        previous_indices = torch.arange(-1, particle_count - 1, device=costs.device)
        indices = (offsets + previous_indices) % particle_count
        total_count = swarm_count * particle_count
        indices += torch.arange(0, total_count, particle_count, device=costs.device)[:, None]
        return positions.flatten(0, 1).index_select(0, indices.flatten()).view_as(positions)

    def _compute_cost(self, position: Tensor) -> Tensor:
        costs = self.objective(self._split_into_parameters(position))
        return costs.nan_to_num(nan=torch.inf, posinf=torch.inf)

    def _split_into_parameters(self, position: Tensor) -> list[Tensor]:
        """Split the last axis of `position` into a tensor with each parameter's shape."""
        sections = position.split([shape.numel() for shape in self._shapes], -1)
        return [
            section.reshape(*section.shape[:-1], *shape)
            for section, shape in zip(sections, self._shapes, strict=True)
        ]

    def _gather_state(self) -> _SwarmState:
        """Return the concatenated state of all groups, or a new one before the first step."""
        states = [self.state[group["params"][0]] for group in self.param_groups]
        if not states[0]:
            return self._create_initial_state()
        tensors = [torch.cat([state[name] for state in states]) for name in _SwarmState._fields]
        return _SwarmState(*tensors)

    def _create_initial_state(self) -> _SwarmState:
        """Return particles at rest, drawn uniformly in ±`bound` and mapped by `start` if given."""
        first_parameter = self.param_groups[0]["params"][0]
        dimension_count = sum(shape.numel() for shape in self._shapes)
        shape = (len(first_parameter), self.settings.particles, dimension_count)
        bound = self.settings.bound
        draws = [
            np.random.default_rng([group["seed"], 0]).uniform(-bound, bound, shape)
            for group in self.param_groups
        ]
        position = torch.from_numpy(np.concatenate(draws)).to(first_parameter)
        if self._start:
            candidates = self._start(self._split_into_parameters(position))
            position = torch.cat([x.reshape(*position.shape[:2], -1) for x in candidates], 2)
        velocity = torch.zeros_like(position)
        return _SwarmState(position, velocity, position.clone(), self._compute_cost(position))

    def _store_state(self, state: _SwarmState) -> None:
        """Divide `state` among the groups, and copy their best positions to their parameters."""
        chunks = zip(*(tensor.chunk(len(self.param_groups)) for tensor in state), strict=True)
        for group, tensors in zip(self.param_groups, chunks, strict=True):
            group_state = _SwarmState(*(tensor.clone() for tensor in tensors))
            self.state[group["params"][0]] = group_state._asdict()
            group["moves"] += self.settings.iterations
            best_position = _find_swarm_best(group_state.best_position, group_state.best_cost)
            best_values = self._split_into_parameters(best_position)
            for parameter, values in zip(group["params"], best_values, strict=True):
                parameter.copy_(values)


def _find_swarm_best(positions: Tensor, costs: Tensor) -> Tensor:
    """Return the one of `positions` with the lowest cost in each swarm: (swarms, dimensions)."""
    return positions[torch.arange(len(positions), device=positions.device), costs.min(1).indices]
