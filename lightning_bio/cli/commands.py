"""Each command, from its options to its printed results."""

import json
import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

import pandas as pd
from tabulate import tabulate

from lightning_bio.api.options import JobConfig, parse_command, run_command_job
from lightning_bio.cli import output
from lightning_bio.config.builders import command_scope, silence_libraries
from lightning_bio.config.imports import enforce_policy
from lightning_bio.errors import InputError
from lightning_bio.hardware import configure_allocator, detect_gpu_errors
from lightning_bio.inference import Predictor
from lightning_bio.inference.export import check_export_directory, export_model
from lightning_bio.inference.predictor import check_predictions_path, format_csv, write_predictions
from lightning_bio.jobs.reuse import get_job_name
from lightning_bio.jobs.runner import JobResult
from lightning_bio.jobs.simulation import run_simulation
from lightning_bio.notices import print_notice
from lightning_bio.plain_config import flatten_config
from lightning_bio.redaction import redact_secrets
from lightning_bio.tracking.results import format_failures
from lightning_bio.tracking.run_log import Outcome


@command_scope()
def run_command(command: str, description: str, args: list[str]) -> int:
    """Run `command` with `args`, print its results, and return the exit status."""
    silence_libraries()
    configure_allocator()
    job_config = parse_command(command, args, description)
    if command == "predict":
        run_predict(job_config)
        return 0
    if command == "export":
        detect_gpu_errors()  # hides a GPU that cannot start from torch's exporter
        run_export(job_config)
        return 0
    as_json = job_config.as_json
    stdout = sys.stdout
    with redirect_stdout(sys.stderr if as_json else stdout), ExitStack() as exit_stack:
        if job_config.synapse is not None:
            job_result = JobResult(command, [run_simulation(job_config.synapse)])
        else:
            job_result = exit_stack.enter_context(run_command_job(job_config))
        if job_result.results:
            text = _format_json(job_result) if as_json else _format_summary(job_result)
            print(text, file=stdout, flush=True)
    results = job_result.results
    if command == "compare":  # its verdicts already show which models diverged
        results = [result for result in results if result.outcome is Outcome.FAILED]
    for line in format_failures(results):
        print(line, file=sys.stderr)
    return int(job_result.has_failed)


def _format_json(job_result: JobResult) -> str:
    report = job_result.report if job_result.command == "compare" else None
    return output.format_json(job_result.results, report.verdicts if report else None)


def _format_summary(job_result: JobResult) -> str:
    """Return the text that the command line prints for `job_result`."""
    results = job_result.results
    report = job_result.report
    search = job_result.search
    if job_result.command == "compare" and report:
        parts = [output.format_comparison(report)]
    elif search and job_result.parent:
        study_name = get_job_name(job_result.parent)
        parts = [output.format_search(study_name, search, results)]
    elif job_result.command == "sweep":
        parts = [output.format_sweep(results)]
    elif job_result.command == "simulate":
        parts = [output.format_simulation(results[0])]
    else:
        parts = [output.format_run(results[0])]
    if job_result.command != "compare":
        parts.append("\n".join(output.list_notes(results)))
    if report:
        sentences = [] if search else report.sentences
        parts.append(output.format_conclusion(sentences, report.page, report.run_id))
    return "\n\n".join(filter(None, parts))


def run_predict(job: JobConfig) -> None:
    """Print or write the predictions that `job` asks for. No run is created."""
    assert job.checkpoint
    output_path = job.output
    if output_path:
        check_predictions_path(output_path, job.input)
    elif job.as_json:
        raise InputError("--json needs --output, since stdout cannot also hold the predictions")
    with redirect_stdout(sys.stderr), enforce_policy(job.import_policy):
        predictor = Predictor(job.checkpoint.contents, job.fit)
        source = job.input or flatten_config(predictor.config).get("data.path")
        table = predictor.predict(source) if source else _predict_test_data(predictor)
    if not output_path:
        sys.stdout.write(format_csv(table))
        return
    write_predictions(table, output_path)
    if predictor.targets:
        summary = tabulate(table.describe().loc[["count", "min", "mean", "max"]], "keys")
    else:
        label_counts = table["label"].value_counts().head(20).items()
        summary = tabulate(label_counts, ["label", "samples"], disable_numparse=True)
    _print_summary(job, predictor, f"{summary}\n\nWrote {output_path}")


def run_export(job: JobConfig) -> None:
    """Export the checkpoint of `job`. No run is created."""
    assert job.checkpoint
    output_directory = job.output or Path("export")
    check_export_directory(output_directory, job.export_format)
    for path in job.include:
        if not path.is_file():
            raise InputError(f"--include: {path} is not a file")
    with redirect_stdout(sys.stderr), enforce_policy(job.import_policy):
        predictor = Predictor(job.checkpoint.contents, job.fit)
        if predictor.edited:
            print_notice(f"Since this model was trained, {', '.join(predictor.edited)} changed.")
        paths = export_model(
            predictor, job.checkpoint.contents, output_directory, job.export_format, job.include
        )
    _print_summary(job, predictor, tabulate(paths.items(), tablefmt="plain"))


def _predict_test_data(predictor: Predictor) -> pd.DataFrame:
    if predictor.data is None:
        raise InputError("--input is required, since the model has no built-in DataModule")
    splits = predictor.data.splits
    return predictor.predict_inputs(
        predictor.data.encode(splits.test_x), list(range(len(splits.test_y)))
    )


def _print_summary(job: JobConfig, predictor: Predictor, summary: str) -> None:
    params = flatten_config(redact_secrets(predictor.config))
    run = {"run_id": predictor.run_id, "params": params, "metrics": {}}
    print(json.dumps({"runs": [run]}) if job.as_json else summary)
