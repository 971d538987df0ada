import math

import numpy as np
import pytest
from scipy.integrate import odeint
from scipy.signal import find_peaks

from lightning_bio.biophysics import (
    Tripartite,
    compute_calcium_derivatives,
    compute_resting_calcium,
)


def measure_last_oscillation(time, calcium):
    """Return the period and the peak value of the last oscillation of `calcium`."""
    peaks = find_peaks(calcium, height=1)[0]
    return np.diff(time[peaks])[-1], calcium[peaks[-1]]


@pytest.mark.parametrize(("drive", "expected"), [(0.006, 178), (0.02, 144), (0.043, 112.5)])
def test_calcium_oscillates_with_the_known_period(drive, expected):
    time = np.arange(0, 600, 0.1)
    states = odeint(
        lambda state, _: compute_calcium_derivatives(*state.tolist(), drive),
        compute_resting_calcium(),
        time,
        rtol=1e-9,
        atol=1e-11,
    )
    period, peak = measure_last_oscillation(time, states[:, 0])
    assert period == pytest.approx(expected, rel=0.005)
    assert peak == pytest.approx(1.3, abs=0.06)


def test_calcium_stays_at_rest_without_input():
    assert Tripartite(current=0).simulate().values["c"] == pytest.approx(0.31)


@pytest.mark.slow
class TestConstantInput:
    @pytest.fixture(scope="class")
    @classmethod
    def trace(cls):
        return Tripartite(duration=500, start=0).simulate()

    @pytest.fixture(scope="class")
    @classmethod
    def trace_without_astrocyte(cls):
        return Tripartite(duration=250, start=0).simulate(astrocyte=False)

    def test_presynaptic_neuron_fires_at_the_analytic_interval(self, trace):
        assert np.diff(trace.spikes[0]) == pytest.approx(10 * math.log(1.2 / 0.2))

    def test_synapse_drives_calcium_oscillations(self, trace):
        period, _ = measure_last_oscillation(trace.time, trace.values["c"])
        # Sm saturates at 6/7, so the drive beta * Sm is 0.043.
        assert period == pytest.approx(112.5, rel=0.01)

    def test_astrocyte_excites_the_postsynaptic_neuron(self, trace, trace_without_astrocyte):
        end_time = trace_without_astrocyte.time[-1]
        spike_count = sum(time <= end_time for time in trace.spikes[1])
        assert spike_count > len(trace_without_astrocyte.spikes[1]) > 0

    def test_no_gliotransmitter_is_released_without_the_astrocyte(self, trace_without_astrocyte):
        assert not trace_without_astrocyte.values["Gm"].any()


def test_simulate_command_logs_the_figure_and_the_traces(cli):
    (run,) = cli.run("simulate --synapse.duration=120")
    assert cli.get_artifact_path(run, "synapse.png").read_bytes().startswith(b"\x89PNG")
    path = cli.get_artifact_path(run, "with_astrocyte.csv")
    assert np.genfromtxt(path, delimiter=",", names=True)["time"][-1] == 120


def test_simulate_command_rejects_an_excessive_duration(cli):
    assert "duration" in cli.expect_error("simulate --synapse.duration=1e9")
