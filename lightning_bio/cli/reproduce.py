"""The `reproduce` command, which takes none of `fit`'s options."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import get_args

from tabulate import tabulate

from lightning_bio.analysis.page import PAGE_FILE, check_report_directory
from lightning_bio.api.options import FRESH_HELP, RESUME_HELP
from lightning_bio.cli.output import format_json
from lightning_bio.config.builders import command_scope, silence_libraries
from lightning_bio.errors import InputError
from lightning_bio.hardware import configure_allocator
from lightning_bio.jobs.reuse import ReusePolicy
from lightning_bio.jobs.scheduling import format_duration
from lightning_bio.jobs.workers.placement import Placement
from lightning_bio.reproduce.protocol import Scale
from lightning_bio.reproduce.reproduction import (
    PAPERS,
    SAMPLE_CLASSES,
    Reproduction,
    matches_filter,
    tabulate_claims,
)
from lightning_bio.tracking.results import format_failures
from lightning_bio.tracking.run_log import Outcome


@command_scope()
def run_reproduce(description: str, args: list[str]) -> int:
    """Run `lightning-bio reproduce` with the arguments `args`, and return its exit status."""
    options = _build_parser(description).parse_args(args)
    silence_libraries()
    configure_allocator()
    samples = dict(map(_parse_sample, options.sample))
    check_report_directory(options.output)
    names = list(PAPERS) if options.paper == "all" else [options.paper]
    _check_filters(options.part, names, options.scale)
    job_options = {name: getattr(options, name) for name in ("workers", "ray", "fresh", "resume")}
    # These raise for bad `job_options`, which the first job would do only after downloading data.
    ReusePolicy(options.fresh, options.resume)
    Placement({}, options.workers, options.ray).close()
    with redirect_stdout(sys.stderr if options.json else sys.stdout):
        reproductions = [
            Reproduction(name, options.scale, samples, options.output, job_options, options.part)
            for name in names
        ]
        _print_plan(reproductions)
        if not options.estimate:
            for reproduction in reproductions:
                _run_reproduction(reproduction)
    results = {
        result.run_id: result
        for reproduction in reproductions
        for result in reproduction.runner.results
    }
    if options.json:
        print(format_json(list(results.values())))
    failures = [result for result in results.values() if result.outcome is Outcome.FAILED]
    for line in format_failures(failures):
        print(line, file=sys.stderr)
    return 1 if failures else 0


def _check_filters(filters: Sequence[str], paper_names: Sequence[str], scale: Scale) -> None:
    """Raise `InputError` unless each of `filters` matches an experiment of `paper_names`."""
    experiments = [
        experiment for name in paper_names for experiment in PAPERS[name].iterate_experiments(scale)
    ]
    for part_filter in filters:
        if not any(matches_filter(experiment, part_filter) for experiment in experiments):
            names = "; ".join(experiment.name for experiment in experiments)
            raise InputError(f"--part={part_filter} matches no experiment; the names are {names}")


def _print_plan(reproductions: Sequence[Reproduction]) -> None:
    """Print the missing data sets and the estimated duration of each of `reproductions`."""
    missing_data: dict[str, str] = {}
    for reproduction in reproductions:
        missing_data |= reproduction.missing_data
    for name, reason in missing_data.items():
        remedy = f" To use a sample, pass --sample {name}=FILE" if name in SAMPLE_CLASSES else ""
        print(f"{name} is unavailable, so its experiments are skipped: {reason}.{remedy}")
    for reproduction in reproductions:
        duration = format_duration(reproduction.estimate_remaining_seconds())
        print(f"{reproduction.paper.title}, {reproduction.scale} scale: {duration}.", flush=True)


def _run_reproduction(reproduction: Reproduction) -> None:
    """Run the parts of `reproduction`, write its report and print its verdicts."""
    parts = reproduction.runnable_parts
    for number, part in enumerate(parts, 1):
        print(f"{number} of {len(parts)}: {part.title}", file=sys.stderr, flush=True)
        reproduction.runner.run_part(part)
    claims = tabulate_claims(reproduction.write_report()).drop(columns="section")
    table = tabulate(claims, "keys", showindex=False)
    print(f"\n{table}\n\nThe report is {reproduction.directory / PAGE_FILE}\n", flush=True)


def _parse_sample(text: str) -> tuple[str, Path]:
    """Return the data set and the file that `text`, a value of `--sample`, names."""
    name, _, file = text.partition("=")
    names = {data_name.lower(): data_name for data_name in SAMPLE_CLASSES}
    data_name = names.get(name.lower().replace("-", ""))
    if not (file and data_name):
        choices = ", ".join(SAMPLE_CLASSES)
        raise InputError(f"--sample takes SET=FILE, where SET is one of {choices}; got {text}")
    path = Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"--sample {data_name}: there is no file {file}")
    return data_name, path


def _build_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("lightning-bio reproduce", description=description)
    add_argument = parser.add_argument
    add_argument("paper", choices=[*PAPERS, "all"])
    add_argument("--scale", choices=get_args(Scale), default="quick", help="default: %(default)s")
    add_argument(
        "--sample",
        action="append",
        default=[],
        metavar="SET=FILE",
        help="a file that replaces a data set",
    )
    add_argument(
        "--part",
        action="append",
        default=[],
        help="run only the experiments with this in their name",
    )
    add_argument("--estimate", action="store_true", help="print the estimated duration, and exit")
    add_argument("--output", type=Path, default=Path("reproduction"), help="default: %(default)s")
    add_argument("--workers", type=int, help="local processes, as for a sweep")
    add_argument("--ray", help="the address of a Ray cluster, or auto")
    add_argument("--fresh", action="store_true", help=FRESH_HELP)
    add_argument("--resume", action="store_true", help=RESUME_HELP)
    add_argument("--json", action="store_true", help="print only the runs, as JSON")
    return parser
