"""`simulate`: the tripartite synapse with and without its astrocyte, as a run."""

import io
from dataclasses import asdict
from typing import TYPE_CHECKING

import numpy as np

from lightning_bio.biophysics import Trace, Tripartite
from lightning_bio.jobs.runs import close_on_error, start_run
from lightning_bio.tracking.results import RunResult
from lightning_bio.tracking.run_log import Outcome
from lightning_bio.tracking.store import Store

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PANELS = {
    "u1": "presynaptic\npotential",
    "z": "synaptic\nactivation z",
    "c": "astrocyte\ncalcium",
    "Gm": "gliotransmitter",
    "u2": "postsynaptic\npotential",
}


def run_simulation(synapse: Tripartite) -> RunResult:
    """Simulate `synapse` with and without its astrocyte, and store the traces in a new run."""
    traces = {"with_astrocyte": synapse.simulate(), "without_astrocyte": synapse.simulate(False)}
    config = {"synapse": asdict(synapse)}
    run = start_run(Store(), config, "tripartite synapse", {"kind": "simulation"})
    with close_on_error(lambda: [run]):
        for name, trace in traces.items():
            for side, spikes in zip(("presynaptic", "postsynaptic"), trace.spikes, strict=True):
                run.log_metrics({f"{name}/{side}_spikes": len(spikes)})
            run.log_metrics({f"{name}/peak_calcium": trace.values["c"].max()})
            run.write_file(f"{name}.csv", _format_csv(trace))
        run.write_file("synapse.png", _draw_traces(traces))
    run.close(Outcome.FINISHED)
    return RunResult.from_run(run, config)


def _format_csv(trace: Trace) -> str:
    columns = {"time": trace.time, **trace.values}
    text = io.StringIO()
    np.savetxt(
        text, np.stack([*columns.values()], 1), "%.8g", ",", header=",".join(columns), comments=""
    )
    return text.getvalue()


def _draw_traces(traces: dict[str, Trace]) -> "Figure":
    """Return a figure with a column for each of `traces` and a row for each variable."""
    from matplotlib.figure import Figure  # slow to import, and needed only here

    figure = Figure((11, 7), dpi=130, layout="constrained")
    grid = figure.subplots(len(_PANELS), 2, sharex=True, sharey="row")
    for column, (name, trace), colour in zip(
        grid.T, traces.items(), ("#0072B2", "#D55E00"), strict=True
    ):
        for axes, variable in zip(column, _PANELS, strict=True):
            axes.plot(trace.time, trace.values[variable], colour, linewidth=0.8)
        column[0].set_title(name.replace("_", " the "))
        column[-1].set_xlabel("time (model units)")
    for axes, label in zip(grid[:, 0], _PANELS.values(), strict=True):
        axes.set_ylabel(label)
    return figure
