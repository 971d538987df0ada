"""The tripartite synapse, which the glia rule abstracts (the glia paper's equations 1 to 6).

It consists of two neurons, their synapse and an astrocyte.
"""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_bio.errors import InputError, check_range

__all__ = ["Trace", "Tripartite"]

VARIABLES = ("u1", "u2", "z", "c", "ce", "Sm", "Gm")
"""The two potentials, the synaptic activation, the calcium in the cytoplasm and in the store, the
second messenger and the gliotransmitter."""

MAX_DURATION = 100_000
MAX_SPIKES = 100_000
MAX_POINTS = 20_000

# The astrocyte of Postnov et al., with Basso and Barros's constants.
_TAU_C = 8.0
_EPS = 0.04
_R = 0.31
_C1 = 0.13
_C2 = 0.9
_C3 = 0.004


class _ThresholdKinetics(NamedTuple):
    """The constants of a variable v that rises while its drive exceeds the threshold h."""

    tau: float
    s: float
    h: float
    d: float

    def compute_derivative(self, v: float, drive: float) -> float:
        """Return the time derivative v' of `v` at `drive`.

        tau v' = (1 + tanh(s (drive - h))) (1 - v) - v / d, with the time constant tau, the
        steepness s, the threshold h and the decay constant d.
        """
        tau, s, h, d = self
        return ((1 + math.tanh(s * (drive - h))) * (1 - v) - v / d) / tau


_SYNAPSE_KINETICS = _ThresholdKinetics(10.0, 50.0, 0.7, 3.0)  # our choice
_MESSENGER_KINETICS = _ThresholdKinetics(100.0, 100.0, 0.45, 3.0)
_TRANSMITTER_KINETICS = _ThresholdKinetics(50.0, 100.0, 0.5, 3.0)


@dataclass(frozen=True)
class Trace:
    """The `values` of each of `VARIABLES` over `time`, and the times of each neuron's `spikes`."""

    time: NDArray[np.float64]
    values: dict[str, NDArray[np.float64]]
    spikes: tuple[list[float], list[float]]


@dataclass(frozen=True)
class Tripartite:
    """Two neurons, their synapse and an astrocyte. Potentials spike at 1, and reset to 0.

    Args:
        duration: The time to simulate.
        current: The input to the presynaptic neuron. Above 1, it fires.
        start: The time at which that input begins.
        stop: The time at which it ends.
        tau_m: The neurons' time constant.
        k_s: The synapse's strength.
        z0: The synaptic activation z that gives no current.
        delta: How much gliotransmitter weakens the synapse.
        gamma: How much gliotransmitter excites the postsynaptic neuron.
        alpha: How much the postsynaptic potential raises the astrocyte's calcium.
        beta: How much the synapse's second messenger raises it.
    """

    duration: float = 1200.0
    current: float = 1.2
    start: float = 100.0
    stop: float = 800.0
    tau_m: float = 10.0
    k_s: float = 1.8
    z0: float = 0.0
    delta: float = 0.5
    gamma: float = 1.5
    alpha: float = 0.0
    beta: float = 0.05

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            check_range(name, value, -MAX_DURATION, MAX_DURATION)
        check_range("duration", self.duration, 1, MAX_DURATION)
        check_range("tau_m", self.tau_m, 0.01)
        check_range("stop", self.stop, self.start)

    def simulate(self, astrocyte: bool = True) -> Trace:
        """Integrate from the resting state. If `astrocyte` is false, that cell stays at rest."""
        from scipy.integrate import solve_ivp  # slow to import, and needed only here

        grid = np.linspace(0, self.duration, min(int(4 * self.duration) + 1, MAX_POINTS))
        time = 0.0
        state = np.array([0, 0, 0, *compute_resting_calcium(), 0, 0])
        times = [np.zeros(1)]
        states = [state[:, None]]
        spikes: tuple[list[float], list[float]] = ([], [])
        # Each segment ends at a discontinuity: a spike, or a change of the input.
        while time < self.duration:
            end_time = min(t for t in (self.start, self.stop, self.duration) if t > time)
            current = self.current if self.start <= time < self.stop else 0.0
            segment = solve_ivp(
                self._compute_derivatives,
                (time, end_time),
                state,
                "LSODA",
                dense_output=True,
                events=[_create_spike_event(0), _create_spike_event(1)],
                args=(current, astrocyte),
                rtol=1e-8,
                atol=1e-10,
            )
            if not segment.success or len(spikes[0]) + len(spikes[1]) > MAX_SPIKES:
                raise InputError(
                    f"the simulation diverges at time {time:.0f} with these settings;"
                    " use values closer to the defaults"
                )
            grid_times = grid[grid.searchsorted(time, "right") : grid.searchsorted(segment.t[-1])]
            time = segment.t[-1]
            state = segment.y[:, -1].copy()
            times.append(np.append(grid_times, time))
            states.append(segment.sol(times[-1]))
            for neuron in (0, 1):
                if state[neuron] > 1 - 1e-9:
                    spikes[neuron].append(time)
                    state[neuron] = 0
        values = dict(zip(VARIABLES, np.hstack(states), strict=True))
        return Trace(np.concatenate(times), values, spikes)

    def _compute_derivatives(
        self, _: float, state: NDArray[np.float64], current: float, has_astrocyte: bool
    ) -> list[float]:
        """Return the time derivative of each variable in `state`, at the input `current`."""
        u1, u2, z, c, ce, messenger, transmitter = state.tolist()
        synaptic_current = (self.k_s - self.delta * transmitter) * (z - self.z0)
        neuron_derivatives = [
            (current - u1) / self.tau_m,
            (synaptic_current + self.gamma * transmitter - u2) / self.tau_m,
            _SYNAPSE_KINETICS.compute_derivative(z, u1),
        ]
        if not has_astrocyte:
            return [*neuron_derivatives, 0, 0, 0, 0]
        return [
            *neuron_derivatives,
            *compute_calcium_derivatives(c, ce, self.alpha * u2 + self.beta * messenger),
            _MESSENGER_KINETICS.compute_derivative(messenger, z),
            _TRANSMITTER_KINETICS.compute_derivative(transmitter, c),
        ]


def compute_calcium_derivatives(c: float, ce: float, drive: float) -> tuple[float, float]:
    """Return the derivatives of the calcium `c` in the cytoplasm and `ce` in the store.

    With f the flux into the store, tau_c c' = -c - c4 f + r + drive, and eps tau_c ce' = f.
    """
    f = _C1 * c**2 / (1 + c**2) - ce**2 / (1 + ce**2) * c**4 / (_C2**4 + c**4) - _C3 * ce
    return (-c - 2 / _EPS * f + _R + drive) / _TAU_C, f / (_EPS * _TAU_C)


def compute_resting_calcium() -> tuple[float, float]:
    """Return the equilibrium calcium in the cytoplasm and in the store, without drive."""
    from scipy.optimize import brentq

    return _R, brentq(lambda ce: compute_calcium_derivatives(_R, ce, 0)[1], 0, 10, xtol=1e-14)


def _create_spike_event(neuron: int) -> Callable[..., float]:
    """Create an event that stops `solve_ivp` when the potential of `neuron` rises through 1."""

    def compute_excess(_: float, state: NDArray[np.float64], *__: object) -> float:
        return state[neuron] - 1

    vars(compute_excess).update(terminal=True, direction=1)
    return compute_excess
