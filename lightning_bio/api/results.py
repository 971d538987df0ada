"""The results of a job that was started from Python."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from lightning_bio.analysis.figures import plot_curves, use_style
from lightning_bio.analysis.listing import tabulate_results
from lightning_bio.inference import Predictor
from lightning_bio.jobs.runner import JobResult
from lightning_bio.jobs.runs import ERROR_FILE
from lightning_bio.tracking.results import RunResult, format_failures
from lightning_bio.tracking.run_log import History, Outcome
from lightning_bio.tracking.store import Store


class JobFailedError(RuntimeError):
    """A job in which a network raised an error, or none finished. `results` has all its runs."""

    def __init__(self, message: str, results: Sequence[RunResult] = ()) -> None:
        super().__init__(message)
        self.results = list(results)


class Results:
    """The results of a job. A notebook displays it as the job's report.

    Attributes:
        run_id: The id of the job's own MLflow run.
        runs: A row for each network, by run id, with its scores and the settings that differ. A
            comparison has one for each model and split: that of the selected trial.
        results: The same runs as objects, with their whole `config`, `metrics` and `tags`.
        verdicts: The table of verdicts, for a comparison or a sweep.
        summary: The conclusions, in a few sentences.
        figures: The report's Matplotlib figures, by name.
        page: The report's file.
        history: The metrics by epoch of a fit, or of a search's winner.
    """

    def __init__(self, job_result: JobResult) -> None:
        results = job_result.results
        if job_result.has_failed:
            raise JobFailedError(_format_failure(results), results)
        report = job_result.report
        parent = job_result.parent
        self._report = report
        self.run_id = parent.id if parent else "".join(result.run_id for result in results)
        self.results = results
        self.runs: pd.DataFrame = tabulate_results(results)
        self.verdicts: pd.DataFrame | None = report.verdicts if report else None
        self.summary = report.summary if report else ""
        self.figures: dict[str, Figure] = dict(report.figures) if report else {}
        self.page: Path | None = report.page if report else None
        self.history: pd.DataFrame | None = None
        self._model: Predictor | Exception | None = None
        if results and (job_result.search or not parent):
            self._load_network(results[0])

    @property
    def model(self) -> Predictor:
        """The trained model of a fit, or a search's winner."""
        if isinstance(self._model, Exception):
            raise self._model
        if self._model is None:
            raise AttributeError(
                "the job has no single model; pass a run id from `runs` to lightning_bio.load"
            )
        return self._model

    def _load_network(self, result: RunResult) -> None:
        """Load the model and curves of `result` now, since its class may be redefined later."""
        try:
            self._model = Predictor.load(result.run_id)
        except Exception as error:  # a user's model need not support prediction
            self._model = error
        names = [name for name in result.metrics if name.startswith(("train/", "val/"))]
        curves = result.read_epoch_curves(Store(), names or list(result.metrics))
        # Some metrics are computed only for the final weights, and have a single point.
        stages_with_curves = {name.partition("/")[0] for name in curves if len(curves[name]) > 1}
        curves = {
            name: curve
            for name, curve in curves.items()
            if len(curve) > 1 or name.partition("/")[0] not in stages_with_curves
        }
        self.history = pd.DataFrame(curves).sort_index().rename_axis("epoch")
        self.figures = self.figures or _plot_history(curves)

    def __repr__(self) -> str:
        return self.summary or self.runs.T.to_string(header=False)

    def _repr_html_(self) -> str:
        if self._report:
            return self._report._repr_html_()
        figures = "".join(figure._repr_html_() or "" for figure in self.figures.values())
        return self.runs.T.to_html(header=False) + figures


def _plot_history(curves: History) -> dict[str, Figure]:
    """Plot `curves` in one figure per measure, such as `loss`, with a line for each stage."""
    lines_by_measure: dict[str, dict[str, list[dict[int, float]]]] = {}
    for name, curve in curves.items():
        lines_by_measure.setdefault(name.rpartition("/")[2], {})[name] = [curve]
    with use_style():
        return {measure: plot_curves(lines, measure) for measure, lines in lines_by_measure.items()}


def _format_failure(results: list[RunResult]) -> str:
    """Return a line for each unfinished run in `results`, followed by the first traceback."""
    paths = (
        result.directory / ERROR_FILE for result in results if result.outcome is Outcome.FAILED
    )
    traceback = next((path.read_text(encoding="utf-8") for path in paths if path.exists()), "")
    return "\n".join([*format_failures(results), traceback])
