"""The commands as functions. Each imports its dependencies when it is called.

`model` is a name such as "GliaMLP", a class, a `functools.partial` of one, or an object; it may be
any `nn.Module`. `data` is likewise a name or a DataModule, such as `Table(frame, target="kind")`,
or a pair `(x, y)`. `config` is a file or a dict of options. Further keywords are command options:
`trainer={"max_epochs": 5}`, `seed_everything`, `optimizer`, `start_from`, `fresh` and `workers`.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_bio.isolation import preserve_global_state

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn

    from lightning_bio.analysis.reports import JobReport
    from lightning_bio.api.activity import Activity
    from lightning_bio.api.results import Results
    from lightning_bio.inference import Predictor
    from lightning_bio.metrics import Direction

ConfigSource = str | PathLike[str] | Mapping[str, object] | None


def fit(
    model: object = None, data: object = None, *, config: ConfigSource = None, **options: object
) -> "Results":
    """Train `model` on `data`. The result has the trained `model`, and its `history` by epoch."""
    return _run_job("fit", model, data, config, options)


def sweep(
    model: object = None,
    data: object = None,
    grid: Mapping[str, object] | Sequence[Mapping[str, object]] | None = None,
    *,
    config: ConfigSource = None,
    **options: object,
) -> "Results":
    """Train each point of a `grid`, such as `{"model.glia": [0, 1]}`.

    It also takes `seeds`, `folds`, `test`, `vary_data` and `name`.
    """
    return _run_job("sweep", model, data, config, {"grid": grid, **options})


def search(
    model: object = None,
    data: object = None,
    space: Mapping[str, object] | None = None,
    *,
    config: ConfigSource = None,
    **options: object,
) -> "Results":
    """Optimize the hyperparameters in `space`. The result's `model` is the best trial's.

    It also takes `population`, `generations`, `metric`, `direction`, `seeds`, `folds`, `sampler`,
    `pruner`, `name` and `storage`.
    """
    return _run_job("search", model, data, config, {"space": space, **options})


def compare(
    data: object = None,
    models: Sequence[object] | Mapping[str, object] | None = None,
    *,
    config: ConfigSource = None,
    **options: object,
) -> "Results":
    """Test whether `models` outperform the first of them. `data` may be a list or a dict.

    It also takes `metric`, `margin`, `folds`, `repeats`, `space`, `trials`, `name` and `output`.
    """
    has_several_data_sets = isinstance(data, list) or (
        isinstance(data, Mapping) and "class_path" not in data
    )
    if has_several_data_sets:
        return _run_job("compare", None, None, config, {"models": models, "data": data, **options})
    return _run_job("compare", None, data, config, {"models": models, **options})


def runs(
    job: str | None = None,
    *,
    where: str | Sequence[str] = (),
    networks: bool = False,
    sort: str | None = None,
    limit: int | None = None,
) -> "pd.DataFrame":
    """List past jobs, the latest first, with their scores and the options in which they differ.

    Args:
        job: A job's name or run id, to list its networks.
        where: Conditions that must all hold, such as "model=DENN" or "val/accuracy>0.9".
        networks: List the networks of all jobs, in place of the jobs.
        sort: The column to sort by: best first for a metric, and otherwise ascending.
        limit: The maximum number of rows.
    """
    # This must not wait for the lock: it may list a job that another thread is training.
    with preserve_global_state(is_seeded=False):
        from lightning_bio.analysis.listing import list_runs
        from lightning_bio.tracking import configure_mlflow

        configure_mlflow()
        return list_runs(job, [where] if isinstance(where, str) else where, networks, sort, limit)


def report(
    job: str | None = None,
    *,
    metric: str | None = None,
    direction: "Direction | None" = None,
    baseline: str | None = None,
    output: str | PathLike[str] | None = None,
) -> "JobReport":
    """Rebuild a past job's report, with its `summary`, `verdicts`, `figures` and `page`.

    Args:
        job: A job's name or run id; by default the job that ran last.
        metric: By default the search's, or the one that a search would select on.
        direction: "maximize" or "minimize", for a metric that is not built in.
        baseline: The sweep's setting that the others are compared with.
        output: A directory for a copy of the report.
    """
    with preserve_global_state(is_seeded=False):
        from lightning_bio.analysis.reports import build_report
        from lightning_bio.tracking import configure_mlflow

        configure_mlflow()
        return build_report(job, metric, direction, baseline, Path(output) if output else None)


def load(checkpoint: str | PathLike[str], *, trust: bool = False) -> "Predictor":
    """Load a trained model from `checkpoint`, a path or a run id, without its training data.

    `trust` lets an untrusted checkpoint import and run the classes that it names.
    """
    with _enter_command():
        from lightning_bio.inference import Predictor

        model = Predictor.load(fspath(checkpoint), trust)
    if model.edited:
        edited = ", ".join(model.edited)
        warnings.warn(f"since this model was trained, {edited} changed", stacklevel=2)
    return model


def activity(model: "nn.Module", inputs: object = None, labels: object = None) -> "Activity":
    """Measure how often each neuron's glia fire and each branch is the maximum, by class.

    Args:
        model: An `nn.Module`, such as the result of `load` or a job's `model`.
        inputs: A tensor of samples. For a loaded model, anything that it predicts on; by default
            its validation samples, with their labels.
        labels: One for each sample, or the name of a DataFrame's column.
    """
    with preserve_global_state():
        from lightning_bio.api.activity import record_activity

        return record_activity(model, inputs, labels)


@contextmanager
def _enter_command() -> Iterator[None]:
    """Configure MLflow and logging for one command, and restore global state on exit."""
    with preserve_global_state():
        from lightning_bio.config.builders import command_scope, silence_libraries
        from lightning_bio.tracking import configure_mlflow

        configure_mlflow()
        silence_libraries()
        with command_scope():
            yield


def _run_job(
    command: str, model: object, data: object, config: ConfigSource, keywords: dict[str, object]
) -> "Results":
    """Run `command` with a Python call's arguments; `keywords` are its other options."""
    with _enter_command():
        from lightning_bio.api.options import parse_call, run_command_job
        from lightning_bio.api.results import Results
        from lightning_bio.api.specs import convert_arguments, convert_to_plain

        plain_config = convert_to_plain(config) if isinstance(config, Mapping) else config
        options = convert_arguments(command, model, data, keywords)
        with run_command_job(parse_call(command, plain_config, options)) as result:
            return Results(result)
