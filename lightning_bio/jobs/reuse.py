"""Finding the stored job that a command continues, and opening a job's parent run."""

import json
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from lightning_bio import slurm
from lightning_bio.config.resolving import resolve_config
from lightning_bio.errors import InputError
from lightning_bio.jobs.versions import JobVersion, mark_mixed_versions, read_version
from lightning_bio.notices import print_notice
from lightning_bio.plain_config import Config, dump_config, flatten_config, get_class_name
from lightning_bio.provenance import PACKAGE_KEY
from lightning_bio.redaction import redact_secrets
from lightning_bio.tracking.results import (
    LAST_USED_TAG,
    ORIGINAL_TITLE_TAG,
    SPANS_VERSIONS_TAG,
    RunResult,
    get_last_use_time,
)
from lightning_bio.tracking.run import Run
from lightning_bio.tracking.run_log import CONFIG_FILE, compute_digest
from lightning_bio.tracking.store import Store

NO_PRUNER = {"class_path": "optuna.pruners.NopPruner"}

_SETTINGS_TAG = "resume.settings"
_SLURM_JOB_TAG = "resume.slurm_job"
# Another release may give the same settings another digest, so its jobs' configs must be parsed.
# Without --resume that only serves a notice, and is limited to this many jobs.
_MAX_JOBS_TO_PARSE = 10

SettingsSelector = Callable[[Config], Config]
"""Returns the settings of a job's config that a job must share with it to be reused."""


@dataclass(frozen=True)
class ReusePolicy:
    """Which earlier runs a command may continue.

    Attributes:
        fresh: Use no earlier run.
        resume: Also use runs of other code, and finished runs of a user's code.
    """

    fresh: bool = False
    resume: bool = False

    def __post_init__(self) -> None:
        if self.fresh and self.resume:
            raise InputError("--fresh and --resume are mutually exclusive")

    def allows_run(self, run: Run) -> bool:
        """Return whether the command may continue `run`.

        SLURM repeats the command of a job that it requeues. With `fresh` it would never finish,
        so it continues the runs that this SLURM job created.
        """
        if not self.fresh:
            return True
        return slurm.was_requeued() and run.tags.get(_SLURM_JOB_TAG, "") == slurm.get_job_id()


@dataclass(frozen=True)
class JobQuery:
    """What a sweep, search or comparison looks for in the store.

    Attributes:
        kind: The command, which is also the name of its section in `config`.
        config: The job's config with the seed as it was given, so that a job which drew its seed
            is found again.
        is_eligible: A further condition on a stored job.
    """

    kind: str
    config: Config
    select_settings: SettingsSelector
    version: JobVersion
    is_eligible: Callable[[Run], bool] = lambda _: True

    def compute_digest(self) -> str:
        return compute_digest(self.select_settings(self.config))

    def iterate_matches(self, store: Store, is_exhaustive: bool = False) -> Iterator[Run]:
        """Yield the jobs in `store` with these settings, in any version, the last used first.

        Unless `is_exhaustive`, only the latest jobs of other releases are examined.
        """
        digest = self.compute_digest()
        matches = list(filter(self.is_eligible, store.list_runs_with_tag(_SETTINGS_TAG, digest)))
        if matches:
            yield from _sort_by_last_use(matches)
            return
        limit = None if is_exhaustive else _MAX_JOBS_TO_PARSE
        for run in _sort_by_last_use(store.list_runs_with_tag("kind", self.kind, limit)):
            if not (self.is_eligible(run) and self._is_of_other_release(run)):
                continue
            with suppress(InputError, OSError):  # its classes or its files are gone
                stored_config = RunResult.from_run(run).config
                if _has_same_settings(self.config, stored_config, self.select_settings):
                    yield run

    def _is_of_other_release(self, run: Run) -> bool:
        stored_version = read_version(run) if _SETTINGS_TAG in run.tags else None
        if stored_version is None:
            return True
        return stored_version.parts[PACKAGE_KEY] != self.version.parts[PACKAGE_KEY]


def find_job(store: Store, query: JobQuery, reuse: ReusePolicy) -> Run | None:
    """Return the parent run in `store` that `query` may continue, or print why none is reused.

    Raises:
        InputError: If `reuse.resume` is set, and every job with these settings had other data.
    """
    version = query.version
    latest_rejected = None
    for run in filter(reuse.allows_run, query.iterate_matches(store, reuse.resume)):
        changes = version.list_changes(run)
        if not changes and (reuse.resume or not version.requires_resume(run)):
            return run
        if reuse.resume and not version.list_data_changes(run):
            mark_mixed_versions(run, changes)
            return run
        latest_rejected = latest_rejected or run
    if latest_rejected:
        _report_rejection(latest_rejected, query, reuse)
    return None


def apply_stored_defaults(kind: str, config: Config, select_settings: SettingsSelector) -> Config:
    """Return `config` with the options that it omits taken from the stored job that it names.

    This lets `--resume` continue a job whose defaults an upgrade has changed. `config` is returned
    unchanged if it names no job, or if an option that it gives differs from that job's.
    """
    name = config[kind].get("name")
    if not name:
        return config
    completed_configs = []
    for run in _sort_by_last_use(Store().list_runs_with_tag("kind", kind)):
        if not re.fullmatch(rf"{re.escape(name)}(@\d+)?", get_job_name(run)):
            continue
        with suppress(InputError, OSError):  # its classes or its files are gone
            stored_config = RunResult.from_run(run).config
            if _has_same_settings(config, stored_config, select_settings):
                return config
            completed = _merge_defaults(kind, config, stored_config)
            if _has_same_settings(completed, stored_config, select_settings):
                completed_configs.append(completed)
    if not completed_configs:
        return config
    print_notice(f"Omitted options take their values from the stored {kind} {name!r}.")
    return completed_configs[0]


def choose_job_name(store: Store, kind: str, name: str | None, description: str) -> str:
    """Return an unused name: `name`, `name@2`, …, or else `kind`, a number and `description`.

    The number comes early, since MLflow's UI truncates long names.
    """
    jobs = store.list_runs_with_tag("kind", kind)
    used_names = {job.title for job in jobs} | {get_job_name(job) for job in jobs}
    if name:
        name = redact_secrets(name)
        candidates = (f"{name}@{number}" if number > 1 else name for number in count(1))
        return next(candidate for candidate in candidates if candidate not in used_names)
    matches = (re.match(rf"{kind} (\d+) ", used_name) for used_name in used_names)
    last_number = max((int(match[1]) for match in matches if match), default=0)
    return redact_secrets(f"{kind} {last_number + 1} {description}")[:200]


def open_parent_run(
    store: Store,
    query: JobQuery,
    earlier_run: Run | None,
    *,
    name: str,
    title: str,
    config: Config,
    member_configs: Sequence[Config],
    tags: Mapping[str, str],
    params: Config,
) -> Run:
    """Reopen `earlier_run`, or start a run called `title` for the job `name`, and store `config`.

    The run's parameters are the job's own section of `config`, overridden by `params`, and the
    settings that all `member_configs` share.
    """
    kind = query.kind
    tags = {
        **tags,
        "kind": kind,
        "seed": str(config["seed_everything"]),
        _SETTINGS_TAG: query.compute_digest(),
        LAST_USED_TAG: str(time.time_ns() // 1_000_000),
    }
    if earlier_run:
        run = earlier_run
        run.reopen()
        run.set_tags(tags)
    else:
        tags |= {ORIGINAL_TITLE_TAG: name, **get_slurm_tags(), **query.version.tags}
        for section in ("model", "data"):
            class_names = {
                get_class_name(member_config, section) for member_config in member_configs
            }
            if len(class_names) == 1:
                tags[section] = class_names.pop()
        run = store.start_run(redact_secrets(title), redact_secrets(tags))
    shared_options = flatten_config(
        {section: value for section, value in config.items() if section != kind}
    )
    for options in map(flatten_config, member_configs):
        shared_options = {
            key: value
            for key, value in shared_options.items()
            if key in options and options[key] == value
        }
    redacted_options = flatten_config(redact_secrets(config))
    shared_options = {
        key: value for key, value in redacted_options.items() if key in shared_options
    }
    run.log_params(
        shared_options
        | flatten_config(redact_secrets({kind: config[kind]}))
        | redact_secrets(dict(params))
    )
    run.write_file(CONFIG_FILE, dump_config(config))
    run.flush()
    query.version.save_to_run(run)
    if SPANS_VERSIONS_TAG in run.tags:
        print_notice(format_mixed_versions_notice(run))
    return run


def get_job_name(parent: Run) -> str:
    """Return the name with which `parent` was created, since a user may rename it in MLflow."""
    return parent.tags.get(ORIGINAL_TITLE_TAG, parent.title)


def get_slurm_tags() -> dict[str, str]:
    """Return the tags of a new run that `ReusePolicy.allows_run` reads."""
    job_id = slurm.get_job_id()
    return {_SLURM_JOB_TAG: job_id} if job_id else {}


def print_reuse_notice(reused_count: int, total_count: int, parent: Run) -> None:
    if reused_count:
        print_notice(
            f"Reused {reused_count} of {total_count} networks from {parent.id};"
            " --fresh retrains them."
        )


def format_mixed_versions_notice(run: Run) -> str:
    changes = run.tags[SPANS_VERSIONS_TAG]
    return f"These results span versions; between its runs these changed: {changes}."


def _sort_by_last_use(parents: Sequence[Run]) -> list[Run]:
    return sorted(parents, key=get_last_use_time, reverse=True)


def _has_same_settings(
    config: Config, stored_config: Config, select_settings: SettingsSelector
) -> bool:
    seed = config.get("seed_everything", 0)
    if isinstance(seed, bool):  # any drawn seed matches
        stored_config = {**stored_config, "seed_everything": seed}
    expected_digest = compute_digest(select_settings({**config, "seed_everything": seed}))
    return compute_digest(select_settings(stored_config)) == expected_digest


def _report_rejection(run: Run, query: JobQuery, reuse: ReusePolicy) -> None:
    """Print why `run` is not reused, or raise `InputError` if `reuse.resume` demands it."""
    data_changes = query.version.list_data_changes(run)
    changes = data_changes or query.version.list_changes(run)
    if not changes:
        print_notice(
            f"Training from scratch; {query.kind} {run.id} ran your own code, whose inputs cannot"
            " all be tracked. --resume reuses it."
        )
        return
    cause = f"since {query.kind} {run.id}, these changed: {', '.join(changes[:3])}"
    if reuse.resume:
        raise InputError(f"--resume needs the same data, but {cause}")
    remedy = "" if data_changes else " --resume continues that job."
    print_notice(f"Training from scratch; {cause}.{remedy}")


def _merge_defaults(kind: str, config: Config, stored_config: Config) -> Config:
    """Return `config` with the options of `stored_config` that it omits."""
    merged = dict(config)
    for section in ("trainer", kind):
        stored_options = _drop_class_options(stored_config.get(section) or {})
        merged[section] = stored_options | (config.get(section) or {})
    for section in ("model", "data"):
        if section in config and section in stored_config:
            spec = config[section]
            stored_spec = stored_config[section]
            if resolve_config({section: spec})[section]["class_path"] == stored_spec["class_path"]:
                stored_options = _drop_class_options(stored_spec.get("init_args", {}))
                merged[section] = {**spec, "init_args": stored_options | spec.get("init_args", {})}
    return merged


def _drop_class_options(options: Config) -> Config:
    """Return `options` without those that could import code, since a store may be untrusted."""
    return {
        name: value
        for name, value in options.items()
        if value == NO_PRUNER or "class_path" not in json.dumps(value)
    }
