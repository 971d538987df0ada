"""Reading a stored sweep or search without rendering its report."""

from contextlib import chdir

from lightning_bio.analysis.listing import list_matching_jobs
from lightning_bio.analysis.table import build_stored_job, read_member_results
from lightning_bio.tracking.results import RunResult
from lightning_bio.tracking.store import Store


def read_job(cli, include=lambda result: True, **options):
    """Return the latest job in the store of `cli`, with the members for which `include` is true.

    `options` are those of `build_stored_job`.
    """
    with chdir(cli.directory):
        store = Store()
        parent = max(list_matching_jobs(store, None), key=lambda run: run.start_time)
        results = list(filter(include, read_member_results(store, parent)))
        return build_stored_job(parent, RunResult.from_run(parent).config, results, **options)


def get_report_path(cli, name="index.html"):
    """Return the path of the file `name` in the report of the first job in the store of `cli`."""
    return cli.get_artifact_path({"run_id": cli.list_runs()[0].info.run_id}, f"report/{name}")
