"""`reproduce` for one paper: finding its data, and reporting its verdicts in tables and figures."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from lightning_bio.analysis.page import (
    PageSection,
    check_report_directory,
    render_page,
    write_report_files,
)
from lightning_bio.analysis.statistics import SplitDesign, run_t_test
from lightning_bio.config.builders import build_data
from lightning_bio.config.resolving import complete_config, resolve_config
from lightning_bio.data import SupervisedData
from lightning_bio.errors import InputError
from lightning_bio.jobs.versions import read_version
from lightning_bio.notices import print_notice
from lightning_bio.provenance import hash_code, hash_path
from lightning_bio.reproduce import denn, glia, single_branch
from lightning_bio.reproduce.protocol import (
    CLAIM_RULE,
    TUNING_SCORE,
    CheckResult,
    ClaimResult,
    ExperimentPart,
    FigurePanel,
    PaperExperiment,
    Scale,
    ScoresByX,
    evaluate_claim,
)
from lightning_bio.reproduce.runner import PARTS_DIRECTORY, ExperimentRunner, estimate_seconds
from lightning_bio.tracking.results import ORIGINAL_TITLE_TAG
from lightning_bio.tracking.run import Run
from lightning_bio.tracking.run_log import Outcome, compute_digest
from lightning_bio.tracking.store import Store

PAPERS = {"denn": denn.PAPER, "glia": glia.PAPER, "single-branch": single_branch.PAPER}
SAMPLE_CLASSES = {
    "MNIST": "Arrays",
    "FashionMNIST": "Arrays",
    "CIFAR10": "Arrays",
    "CIFAR100": "Arrays",
    "Dinosaurs": "Dinosaurs",
}
"""The DataModule that reads a sample of each data set."""

# The tag by which a repeated command finds the run that holds its report.
_REPRODUCTION_TAG = "resume.reproduction"
_SIDE_STYLES = {
    "for": ("C0", ">"),
    "against": ("C5", "<"),
    "equivalent": ("C2", "s"),
    "unclear": ("0.45", "o"),
}


class Reproduction:
    """One paper at one scale. Creating it reads or downloads all data.

    Args:
        name: A key of `PAPERS`.
        samples: Files that replace data sets, by the keys of `SAMPLE_CLASSES`.
        output_directory: The parent of the reproduction's own directory.
        job_options: Keywords for every sweep and search, such as `workers` or `fresh`.
        filters: If there are any, only the experiments that match one are run. The others' results
            are read from the tables of earlier commands, unless those were made from other data.

    Attributes:
        missing_data: For each data set that could not be read or downloaded, the reason.
        parts: All of the paper's parts.
        runnable_parts: The parts that this command runs.
    """

    def __init__(
        self,
        name: str,
        scale: Scale,
        samples: Mapping[str, Path],
        output_directory: Path,
        job_options: Mapping[str, object],
        filters: Sequence[str] = (),
    ) -> None:
        self.paper = PAPERS[name]
        self.scale = scale
        self.directory = output_directory / f"{name}-{scale}"
        self.runner = ExperimentRunner(f"{name} {scale}", self.directory, job_options)
        self.missing_data: dict[str, str] = {}
        self.parts: dict[str, ExperimentPart] = {}
        self.runnable_parts: list[ExperimentPart] = []
        for experiment in self.paper.iterate_experiments(scale):
            if not filters or any(
                matches_filter(experiment, part_filter) for part_filter in filters
            ):
                part = self._prepare_part(experiment, samples)
                if not part.is_data_missing:
                    self.runnable_parts.append(part)
            else:
                part = ExperimentPart(experiment, experiment.data_name)
                part.load_table(self.directory / PARTS_DIRECTORY)
            self.parts[experiment.name] = part
        self._discard_tables_of_other_data(samples)
        claim_codes = [claim.code for claim in self.paper.iterate_claims(self.parts)]
        check_report_directory(self.directory, ["claims", "experiments", "checks", *claim_codes])
        for part in self.runnable_parts:
            self.runner.check_outputs(part)

    def estimate_remaining_seconds(self) -> float:
        """Estimate the time for the parts whose last job cannot be reused."""
        store = Store()
        jobs = [
            job for kind in ("sweep", "search") for job in store.list_runs_with_tag("kind", kind)
        ]
        code_digests = hash_code(None)
        reusable_names = {
            re.sub(r"@\d+$", "", job.tags.get(ORIGINAL_TITLE_TAG, job.title))
            for job in jobs
            if self._is_reusable(job, code_digests)
        }
        return sum(
            estimate_seconds(part.experiment)
            for part in self.runnable_parts
            if self.runner.format_last_job_name(part) not in reusable_names
        )

    def write_report(self) -> list[ClaimResult]:
        """Evaluate the claims, and write the report to the directory and to a run of its own."""
        results = list(map(evaluate_claim, self.paper.iterate_claims(self.parts)))
        sentences = [f"Scale {self.scale}. {self.paper.scales[self.scale]}"]
        sentences += [f"{name} was unavailable." for name in self.missing_data]
        sections = self._iterate_sections(results)
        files = render_page(self.paper.title, [" ".join(sentences)], sections).files
        write_report_files(files, self.directory)
        run = self._open_report_run()
        run.set_tags({f"claim.{result.claim.code}": result.verdict for result in results})
        for name, contents in files.items():
            run.write_file(f"report/{name}", contents)
        run.close(Outcome.FINISHED)
        return results

    def _is_reusable(self, job: Run, code_digests: Mapping[str, str]) -> bool:
        """Return whether `job` finished, and will be reused by code with `code_digests`."""
        options = self.runner.job_options
        if job.outcome is not Outcome.FINISHED or options.get("fresh"):
            return False
        if options.get("resume"):
            return True
        version = read_version(job)
        return version is not None and code_digests.items() <= version.parts.items()

    def _open_report_run(self) -> Run:
        """Return the run that holds the report, which is started if no earlier command has one."""
        store = Store()
        title = f"reproduce {self.runner.prefix}"
        part_titles = [part.title for part in self.parts.values() if not part.is_data_missing]
        key = compute_digest([title, part_titles])
        if runs := store.list_runs_with_tag(_REPRODUCTION_TAG, key):
            return runs[0]
        return store.start_run(title, {"kind": "reproduce", _REPRODUCTION_TAG: key})

    def _prepare_part(
        self, experiment: PaperExperiment, samples: Mapping[str, Path]
    ) -> ExperimentPart:
        """Return the part for `experiment`, after loading its data or the file in `samples`."""
        name = experiment.data_name
        if name in samples:
            return ExperimentPart(
                _use_sample(experiment, samples[name]), name, _hash_sample(samples[name])
            )
        if name not in self.missing_data:
            try:
                _load_data(experiment)
            except InputError as error:
                self.missing_data[name] = str(error)
        return ExperimentPart(experiment, name, is_data_missing=name in self.missing_data)

    def _discard_tables_of_other_data(self, samples: Mapping[str, Path]) -> None:
        """Discard stored tables, so that the report uses only one version of each data set.

        That is the file in `samples`, or else the data of this command or of the newest table.
        """
        directory = self.directory / PARTS_DIRECTORY
        stored_parts = [part for part in self.parts.values() if not part.table.empty]
        stored_parts.sort(key=lambda part: (directory / part.file_name).stat().st_mtime)
        current_digests = {
            part.data_name: part.sample_digest for part in (*stored_parts, *self.runnable_parts)
        }
        current_digests |= {name: _hash_sample(path) for name, path in samples.items()}
        for part in stored_parts:
            name = part.data_name
            if part.sample_digest != current_digests[name]:
                path = directory / part.file_name
                print_notice(f"{path} was made from other {name} data, and is ignored.")
                self.parts[part.experiment.name] = ExperimentPart(
                    part.experiment, name, current_digests[name]
                )

    def _iterate_sections(self, results: Sequence[ClaimResult]) -> Iterator[PageSection]:
        """Yield the report's sections for `results`: verdicts, plots, checks and settings."""
        yield PageSection("claims", "Verdicts", CLAIM_RULE, tabulate_claims(results))
        for result in results:
            if plots := _plot_claim(result):
                code = result.claim.code
                caption = f"With {result.caveat}." if result.caveat else ""
                yield PageSection(code, f"{code}: {result.verdict}", caption, plots)
        if figure := plot_panels(self.paper.iterate_panels(self.parts)):
            caption = "Means over the seeds, with 95% intervals."
            yield PageSection("experiments", "The experiments", caption, figure)
        caption = "p is corrected for multiple comparisons, and the interval is not."
        yield PageSection("checks", "Every check", caption, tabulate_checks(results))
        caption = "Settings are tuned on seeds that no check uses."
        yield PageSection(
            "settings", "Every setting", caption, tabulate_settings(self.parts.values())
        )


def matches_filter(experiment: PaperExperiment, part_filter: str) -> bool:
    """Return whether `part_filter` occurs in the name of `experiment`, as whole words.

    For example, "CIFAR-10" does not match "CIFAR-100".
    """
    pattern = rf"(?<![\w-]){re.escape(part_filter)}(?![\w-])"
    return bool(re.search(pattern, experiment.name, re.IGNORECASE))


def _use_sample(experiment: PaperExperiment, path: Path) -> PaperExperiment:
    """Return `experiment` on the sample `path`, which is used whole if it has few rows."""
    name = experiment.data_name
    overrides = {**experiment.overrides, "data": SAMPLE_CLASSES[name]}
    overrides["data.path"] = str(path.absolute())
    train_size = overrides.pop("data.train_size", None)
    data = _load_data(replace(experiment, overrides=overrides))
    if data.target_summary["kind"] != "classification":
        raise InputError(f"--sample {name}={path}: the targets must be classes")
    if train_size and train_size <= len(data.samples["train"]):
        overrides["data.train_size"] = train_size
    return replace(experiment, overrides=overrides)


def _load_data(experiment: PaperExperiment) -> SupervisedData:
    data = build_data(complete_config(resolve_config(experiment.fit_config)))
    assert isinstance(data, SupervisedData)
    return data


def _hash_sample(path: Path) -> str:
    return hash_path(path)[:12]


def tabulate_claims(results: Sequence[ClaimResult]) -> pd.DataFrame:
    """Return a row for each of `results`, with its verdict and the counts of its checks."""
    return pd.DataFrame(
        {
            "claim": f"{result.claim.code}. {result.claim.statement}",
            "section": result.claim.section,
            "verdict": result.verdict,
            "checks": result.format_side_counts(controls=False),
            "controls": result.format_side_counts(controls=True),
            "data": result.caveat,
        }
        for result in results
    )


def tabulate_checks(results: Sequence[ClaimResult]) -> pd.DataFrame:
    """Return a row for each check of `results`, with its statistics."""
    rows = []
    for claim_result in results:
        for result in claim_result.check_results:
            check = result.check
            row: dict[str, object] = {
                "check": f"{claim_result.claim.code}. {check.label}",
                "kind": "control" if check.is_control else "check",
                "unit": check.unit,
                "pairs": result.statistics.pair_count if result.statistics else None,
            }
            for name in ("difference", "low", "high", "effect", "p"):
                row[name] = getattr(result.statistics, name, None)
            row["margin"] = check.margin if result.statistics else None
            row["side"] = result.side
            rows.append(row)
    return pd.DataFrame(rows)


def tabulate_settings(parts: Iterable[ExperimentPart]) -> pd.DataFrame:
    """Return a row for each setting of `parts`, with its tuned values and mean scores."""
    rows = []
    for part in parts:
        for setting, runs in part.table.groupby("setting", sort=False):
            row = {"experiment": part.title, "setting": setting}
            if not part.experiment.is_search:
                row |= runs.iloc[0].reindex(["learning rate", "tuned", TUNING_SCORE]).to_dict()
            row["seeds finished"] = part.get_scores(setting, "train/loss").count()
            for metric in ("train/loss", "train/accuracy", "test/accuracy"):
                row[metric] = part.get_scores(setting, metric).mean()
            rows.append(row)
    return pd.DataFrame(rows)


def plot_panels(all_panels: Iterable[FigurePanel]) -> Figure | None:
    """Plot those of `all_panels` that have scores, or return None if none has."""
    panels = [
        panel
        for panel in all_panels
        if any(len(scores) for points in panel.series.values() for scores in points.values())
    ]
    if not panels:
        return None
    column_count = min(len(panels), 3)
    row_count = math.ceil(len(panels) / column_count)
    figure = Figure((4 * column_count, 3.3 * row_count), layout="constrained")
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(row_count, column_count, number)
        axes.set(title=panel.title, xlabel=panel.x_label, ylabel=panel.y_label)
        for index, (name, points) in enumerate(panel.series.items()):
            if None in points:
                _plot_reference_level(axes, name, points[None], index)
            else:
                _plot_series(axes, name, points, index)
        if len(panel.series) > 1:
            axes.legend(fontsize="small")
    return figure


def _plot_series(axes: Axes, name: str, points: ScoresByX, index: int) -> None:
    """Plot the means and intervals of `points`, in the style of the series at `index`."""
    labels = list(map(str, points))
    means = [scores.mean() for scores in points.values()]
    errors = list(map(_compute_half_width, points.values()))
    style = "osD"[index % 3]
    if not isinstance(next(iter(points)), str):
        style += "-"
    axes.errorbar(labels, means, errors, fmt=style, color=f"C{index}", markersize=4, label=name)
    axes.margins(x=0.5 / len(labels))
    if len("".join(labels)) > 30:
        axes.set_xticks(range(len(labels)), labels, rotation=35, ha="right", fontsize="small")


def _plot_reference_level(axes: Axes, name: str, scores: pd.Series, index: int) -> None:
    """Plot the mean of `scores` as a horizontal line, and its interval as a band."""
    mean = scores.mean()
    error = _compute_half_width(scores)
    axes.axhline(mean, color=f"C{index}", linestyle=("-.", "--", ":")[index % 3], label=name)
    axes.axhspan(mean - error, mean + error, color=f"C{index}", alpha=0.18, linewidth=0)


def _compute_half_width(scores: pd.Series) -> float:
    """Return half the width of the 95% interval of the mean of `scores`, or 0 if it has none."""
    result = run_t_test(scores.dropna().to_numpy(), SplitDesign())
    return 0 if math.isnan(result.high) else result.high - result.difference


def _plot_claim(claim_result: ClaimResult) -> list[Figure]:
    """Plot the checks of `claim_result` that have runs, with a figure for each unit.

    Controls come last.
    """
    results_by_unit: dict[str, list[CheckResult]] = {}
    for result in sorted(claim_result.check_results, key=lambda result: result.check.is_control):
        if result.statistics:
            results_by_unit.setdefault(result.check.unit, []).append(result)
    claim = claim_result.claim
    title = f"{claim.code}. {claim.statement}: {claim_result.verdict}"
    return [_plot_checks(title, unit, results) for unit, results in results_by_unit.items()]


def _plot_checks(title: str, unit: str, results: Sequence[CheckResult]) -> Figure:
    """Plot the difference and interval of each of `results`. A control's marker is hollow."""
    figure = Figure((11.5, 1.4 + 0.27 * len(results)), layout="constrained")
    figure.suptitle(title)
    axes = figure.add_subplot(xlabel=f"difference in {unit}")
    axes.axvline(0, color="0.75", linewidth=1)
    labels = []
    numbers = []
    for index, result in enumerate(results):
        check = result.check
        statistics = result.statistics
        assert statistics
        colour, marker = _SIDE_STYLES.get(result.side, _SIDE_STYLES["unclear"])
        face_colour = "white" if check.is_control else colour
        axes.plot([statistics.low, statistics.high], [index, index], color=colour)
        axes.plot(statistics.difference, index, marker, color=colour, markerfacecolor=face_colour)
        labels.append(f"Control. {check.label}" if check.is_control else check.label)
        numbers.append(f"{statistics.difference:+.3g}")
    axes.set_yticks(range(len(results)), labels, fontsize="small")
    axes.set_ylim(len(results) - 0.4, -0.6)
    # The numbers are printed too, since one large difference would hide the sizes of the others.
    axes.secondary_yaxis("right").set_yticks(range(len(results)), numbers, fontsize="small")
    handles = [
        Line2D([], [], color=colour, marker=marker, label=side)
        for side, (colour, marker) in _SIDE_STYLES.items()
    ]
    handles.append(Line2D([], [], color="0.45", label="95% interval, not corrected"))
    figure.legend(handles=handles, loc="outside lower right", ncols=5, fontsize="small")
    return figure
