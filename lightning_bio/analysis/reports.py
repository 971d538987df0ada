"""A job's report: building it, from memory or from the store, and storing it in the job's run."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path

import pandas as pd

from lightning_bio.analysis.comparison import ComparisonAnalysis
from lightning_bio.analysis.listing import list_matching_jobs
from lightning_bio.analysis.page import (
    FOLLOW_UP_FILE,
    PAGE_FILE,
    Page,
    check_report_directory,
    encode_csv,
    render_page,
    write_report_files,
)
from lightning_bio.analysis.search import SearchAnalysis
from lightning_bio.analysis.sweep import SweepAnalysis
from lightning_bio.analysis.table import (
    ResultsTable,
    StoredJob,
    build_stored_job,
    read_member_results,
)
from lightning_bio.errors import InputError
from lightning_bio.metrics import Direction
from lightning_bio.plain_config import Config, dump_config
from lightning_bio.tracking.results import (
    SPANS_VERSIONS_TAG,
    RunResult,
    get_last_use_time,
)
from lightning_bio.tracking.run import Run, escape_markdown
from lightning_bio.tracking.run_log import History, Outcome, compute_digest
from lightning_bio.tracking.store import Store

REPORT_DIRECTORY = "report"
RESULTS_FILE = "results.json"
"""The file of a comparison's run that holds its `ResultsTable`."""


@dataclass(frozen=True, kw_only=True, repr=False)
class JobReport(Page):
    """A job's report. A notebook displays it as its page.

    Attributes:
        run_id: The id of the job's own MLflow run.
        results: The runs that the report covers, unless a comparison has just trained them.
        verdicts: The table of verdicts. A search has none.
        page: The page's file, or None if it is only on the tracking server.
    """

    run_id: str
    results: Sequence[RunResult]
    verdicts: pd.DataFrame | None
    page: Path | None

    @property
    def summary(self) -> str:
        """The conclusion, in a few sentences."""
        return " ".join(self.sentences)

    def __repr__(self) -> str:
        return self.summary

    def _repr_html_(self) -> str:
        source = escape(self.files[PAGE_FILE].decode())
        return f'<iframe sandbox srcdoc="{source}" width="100%" height="640"></iframe>'


def report_job(
    parent: Run,
    results: Sequence[RunResult],
    config: Config | None = None,
    curves: Mapping[str, History] | None = None,
) -> JobReport | None:
    """Build the report of a sweep or a search that has just ended, and store it in `parent`.

    Args:
        parent: The job's run.
        results: The results of all its members.
        config: Its config; by default it is read from `parent`.
        curves: The whole history of each run that is in memory, by id. The others are read.

    Returns:
        The report, or None if the runs share no metric whose direction is known.
    """
    config = config or RunResult.from_run(parent).config
    try:
        job = build_stored_job(parent, config, results, histories=curves)
    except InputError:
        return None
    directory = _locate_directory(parent, REPORT_DIRECTORY)
    report = _render_job(job, None, directory, _has_figure_files(parent))
    _store_report(parent, report)
    return report


def report_comparison(
    parent: Run, table: ResultsTable, config: Config, output_directory: Path | None = None
) -> JobReport:
    """Build a comparison's report from `table`, in its run `parent` and any `output_directory`."""
    parent.write_file(RESULTS_FILE, table.to_json())
    directory = output_directory or _locate_directory(parent, REPORT_DIRECTORY)
    report = _render_comparison(parent, table, config, [], directory)
    _store_report(parent, report)
    if output_directory:
        write_report_files(report.files, output_directory)
    return report


def build_report(
    job: str | None = None,
    metric: str | None = None,
    direction: Direction | None = None,
    baseline: str | None = None,
    output_directory: Path | None = None,
) -> JobReport:
    """Rebuild a job's report from the store, with each figure also as PNG and PDF.

    Args:
        job: The job's name or run id; by default the job that ran last.
        metric: By default the search's, or the one that a search would select on.
        direction: Required if `metric` is not built in.
        baseline: The sweep's setting that the others are compared with.
        output_directory: A directory for a copy of the files.
    """
    check_report_directory(output_directory)
    store = Store()
    parent = _find_job(store, job)
    config = RunResult.from_run(parent).config
    results = read_member_results(store, parent)
    # Each choice of options has its own directory, so that it replaces no other report.
    report_options = [metric, direction, baseline]
    name = (
        f"{REPORT_DIRECTORY}-{compute_digest(report_options)[:8]}"
        if any(report_options)
        else REPORT_DIRECTORY
    )
    directory = output_directory or _locate_directory(parent, name)
    if parent.tags["kind"] == "compare":
        if any(report_options):
            raise InputError(
                f"--metric, --direction and --baseline do not apply to {parent.title}; run its"
                " compare command again with --compare.metric, which trains no network"
            )
        table = _read_table(parent)
        report = _render_comparison(parent, table, config, results, directory)
    else:
        stored_job = build_stored_job(parent, config, results, metric=metric, direction=direction)
        report = _render_job(stored_job, baseline, directory, save_figures=True)
    if output_directory:
        write_report_files(report.files, output_directory)
    if not (output_directory and parent.has_file(f"{name}/{PAGE_FILE}")):
        _store_report(parent, report, name)
    return report


def _find_job(store: Store, name: str | None) -> Run:
    """Return the job with the title or id `name` that ran last."""
    if matches := list_matching_jobs(store, name):
        return sorted(matches, key=get_last_use_time)[-1]
    message = f"there is no sweep, search or comparison {name or 'here'}"
    if latest := sorted(list_matching_jobs(store, None), key=get_last_use_time)[-5:]:
        message += f"; the latest are {', '.join(dict.fromkeys(job.title for job in latest))}"
    raise InputError(message)


def _read_table(parent: Run) -> ResultsTable:
    """Read the results table that the comparison `parent` stored."""
    if not parent.has_file(RESULTS_FILE):
        raise InputError(
            f"{parent.title} has no {RESULTS_FILE}, since it is unfinished or from an earlier"
            " release; run its compare command again, with --resume"
        )
    return ResultsTable.from_json(parent.fetch_file(RESULTS_FILE).read_text(encoding="utf-8"))


def _has_figure_files(parent: Run) -> bool:
    """Return whether the stored report of `parent` has figure files, which must be kept current."""
    return any(name.endswith(".pdf") for name in parent.list_files(REPORT_DIRECTORY))


def _locate_directory(parent: Run, name: str) -> Path | None:
    """Return the path of the artifact directory `name` of `parent`, or None if it is remote."""
    return parent.directory / name if parent.is_local else None


def _render_job(
    job: StoredJob, baseline: str | None, directory: Path | None, save_figures: bool
) -> JobReport:
    """Render the report of the sweep or search `job`.

    Args:
        baseline: The name of a sweep's baseline setting.
        directory: Where the report's files will be, or None if only on a tracking server.
        save_figures: Also save each figure as PNG and PDF.
    """
    parent = job.parent
    verdicts = None
    files = {}
    if "search" in job.config:
        search = SearchAnalysis(job)
        sentences = list(search.iterate_sentences())
        sections = search.iterate_sections()
    else:
        sweep = SweepAnalysis(job, baseline)
        follow_up_path = (directory or Path()) / FOLLOW_UP_FILE
        if follow_up_path.is_relative_to(Path.cwd()):
            follow_up_path = follow_up_path.relative_to(Path.cwd())
        sentences = list(sweep.iterate_sentences(shlex.quote(str(follow_up_path))))
        sections = sweep.iterate_sections()
        verdicts = sweep.verdicts
        files["comparison.csv"] = encode_csv(verdicts)
        if sweep.supports_follow_up:
            files[FOLLOW_UP_FILE] = dump_config(sweep.build_follow_up_config()).encode()
    if changes := parent.tags.get(SPANS_VERSIONS_TAG):
        note = f"These results span versions; between its runs these changed: {changes}."
        sentences.insert(-1, note)  # the last sentence ends in a command
    page = render_page(
        parent.title,
        sentences,
        sections,
        config_text=dump_config(job.config),
        footer=f"Run {parent.id}: {_format_outcomes(job)}.",
        save_figures=save_figures,
        files=files,
    )
    return _build_report(parent, page, list(job.results.values()), verdicts, directory)


def _format_outcomes(job: StoredJob) -> str:
    """Count the runs of `job` by outcome, as in "42 of 100 trials finished; 58 pruned"."""
    counts = Counter(row.outcome for row in job.rows)
    noun = "trials" if "search" in job.config else "networks"
    finished = f"{counts.pop(Outcome.FINISHED, 0)} of {len(job.rows)} {noun} finished"
    return "; ".join([finished, *(f"{count} {outcome}" for outcome, count in counts.items())])


def _render_comparison(
    parent: Run,
    table: ResultsTable,
    config: Config,
    results: Sequence[RunResult],
    directory: Path | None,
) -> JobReport:
    """Return the report of the comparison `parent`, with the verdicts for `table`."""
    analysis = ComparisonAnalysis(table)
    page = render_page(
        parent.title,
        list(analysis.iterate_sentences()),
        analysis.iterate_sections(),
        config_text=dump_config(config),
        save_figures=True,
        files={"verdicts.csv": encode_csv(analysis.verdicts)},
    )
    return _build_report(parent, page, results, analysis.verdicts, directory)


def _build_report(
    parent: Run,
    page: Page,
    results: Sequence[RunResult],
    verdicts: pd.DataFrame | None,
    directory: Path | None,
) -> JobReport:
    path = directory / PAGE_FILE if directory else None
    return JobReport(**vars(page), run_id=parent.id, results=results, verdicts=verdicts, page=path)


def _store_report(parent: Run, report: JobReport, directory_name: str = REPORT_DIRECTORY) -> None:
    """Store `report` in `parent`. The default report also sets the run's MLflow description."""
    for name, contents in report.files.items():
        parent.write_file(f"{directory_name}/{name}", contents)
    if directory_name == REPORT_DIRECTORY:
        links = [f"[The report]({parent.format_file_link(f'{directory_name}/{PAGE_FILE}')})"]
        if winner_id := parent.tags.get("winner"):
            links.append(f"[The winner's run]({parent.ui_link.replace(parent.id, winner_id)})")
        paragraphs = [escape_markdown(sentence.replace("`", "")) for sentence in report.sentences]
        parent.set_description(paragraphs, " · ".join(links))
    parent.close()
