"""What makes two commands the same job: equal settings, and one version of the data and code."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lightning_bio.config.builders import build_data, build_model_and_data, get_shared_data
from lightning_bio.data import SupervisedData
from lightning_bio.data.fingerprints import record_samples
from lightning_bio.errors import StorageError
from lightning_bio.plain_config import OBJECTS_MODULE, Config, flatten_config, get_class_name
from lightning_bio.provenance import (
    CHANGED,
    MODULE_PREFIX,
    NUMERICAL_LIBRARIES,
    PACKAGE_KEY,
    UNKNOWN,
    get_input_digests,
    hash_code,
    hash_path,
    list_changed_keys,
    list_definitions,
)
from lightning_bio.redaction import redact_secrets
from lightning_bio.tracking.results import SPANS_VERSIONS_TAG, VERSION_TAG
from lightning_bio.tracking.run import Run
from lightning_bio.tracking.run_log import Outcome, compute_digest

SAMPLES_PREFIX = "the samples of "
_VERSION_FILE = "version.json"
# Format 1 has the same `parts` and `files`, and two further keys that are not read.
_VERSION_FORMAT = 2
# These options select what is displayed or where it runs, and not what is computed.
_IGNORED_OPTIONS = ("trainer.enable_progress_bar", "trainer.default_root_dir", "trainer.devices")
_BATCH_LIMITS = frozenset({"max_steps", "limit_train_batches", "fast_dev_run"})


@dataclass
class JobVersion:
    """The digests of all that is known to affect a job's results, other than its settings.

    Attributes:
        parts: The digests of the code and the samples.
        files: The digests of the declared input files by path. Training may add to them.
        has_user_code: Whether the job runs code whose other inputs are unknown.
    """

    parts: dict[str, str]
    files: dict[str, str] = field(default_factory=dict)
    has_user_code: bool = False

    @property
    def tags(self) -> dict[str, str]:
        return {VERSION_TAG: compute_digest(self.parts)}

    def list_changes(self, run: Run) -> list[str]:
        """Return what differs from the version of `run`, or nothing if the digests are equal."""
        stored = read_version(run)
        has_same_tag = run.tags.get(VERSION_TAG) == self.tags[VERSION_TAG]
        if VERSION_TAG not in run.tags or (stored is None and not has_same_tag):
            return ["the release of lightning-bio"]
        if stored is None:  # it was killed as it began, or its files are gone
            return ["the job's record"] if run.is_complete else []
        changes = list_changed_keys(stored.parts, self.parts) + stored.list_changed_files()
        if SPANS_VERSIONS_TAG in run.tags and (_has_ended(run) or not (changes or has_same_tag)):
            changes.append(run.tags[SPANS_VERSIONS_TAG])
        return changes

    def list_data_changes(self, run: Run) -> list[str]:
        """Return the samples and data files that differ from the version of `run`."""
        stored = read_version(run)
        if stored is None:
            return []
        changes = list_changed_keys(stored.parts, self.parts)
        sample_changes = [name for name in changes if name.startswith(SAMPLES_PREFIX)]
        # Format 1 also lists the source files that the user's code imported.
        file_changes = [name for name in stored.list_changed_files() if not name.endswith(".py")]
        return sample_changes + file_changes

    def requires_resume(self, run: Run) -> bool:
        """Return whether equal digests are not enough to reuse `run` without `--resume`."""
        return _has_ended(run) and (self.has_user_code or UNKNOWN in self.parts.values())

    def save_to_run(self, run: Run) -> None:
        """Record this version in a `run` that the command starts or continues."""
        if stored := read_version(run):
            self.files = self.files | stored.files
        self._write_file(run)

    def verify_sources(self, run: Run, sources: Mapping[str, str]) -> None:
        """Check the `sources` that a group was trained from, before its results count.

        Raises:
            StorageError: If a file or module differs from the one that the job started with.
        """
        expected = self.parts | self.files
        changes = [
            name
            for name, actual in sources.items()
            # A worker imports a module from its file, whatever the command has in memory.
            if expected.get(name, actual).partition(",")[0] != actual.partition(",")[0]
            or actual == CHANGED
        ]
        if changes:
            mark_mixed_versions(run, changes)
            raise StorageError("the job", f"{changes[0]} changed while it ran")
        new_files = {
            name: file_digest
            for name, file_digest in sources.items()
            if name not in expected and not name.startswith(MODULE_PREFIX)
        }
        if new_files:
            self.files |= new_files
            self._write_file(run)

    def list_changed_files(self) -> list[str]:
        return [name for name, expected in self.files.items() if hash_path(Path(name)) != expected]

    def _write_file(self, run: Run) -> None:
        contents = {"format": _VERSION_FORMAT, "parts": self.parts, "files": self.files}
        run.write_file(_VERSION_FILE, json.dumps(contents, indent=1))
        run.upload_file(_VERSION_FILE)


def compute_version(
    configs: Sequence[Config], include_test_samples: bool = False, extra_specs: object = None
) -> JobVersion:
    """Hash the code and data of a job's members.

    Args:
        configs: The members' resolved configs, after planning.
        include_test_samples: Whether the test samples count too.
        extra_specs: Further classes that the job runs, such as a sampler.
    """
    definitions = list_definitions([configs, extra_specs])
    parts = hash_code(definitions)
    has_user_code = bool(parts.keys() - {PACKAGE_KEY, *NUMERICAL_LIBRARIES.values()})
    has_user_code |= any(name.startswith(f"{OBJECTS_MODULE}.") for name in definitions)
    # The samples of one split represent all splits, so further seeds and folds change nothing.
    representatives = {
        compute_digest(config.get("data") or config["model"]): config
        for config in map(_select_first_split, configs)
    }
    for key, config in representatives.items():
        if samples_digest := _hash_samples(config, include_test_samples):
            source_name = get_class_name(config, "data") or "the model"
            parts[f"{SAMPLES_PREFIX}{source_name} {key[:4]}"] = samples_digest
    return JobVersion(parts, get_input_digests(), has_user_code)


def read_version(run: Run) -> JobVersion | None:
    path = run.fetch_file(_VERSION_FILE)
    if not path.exists():
        return None
    contents = json.loads(path.read_text(encoding="utf-8"))
    return JobVersion(contents["parts"], contents["files"])


def select_settings(config: Config) -> Config:
    """Return the options in `config` that affect its results, by dotted name."""
    options = {name: value for name, value in flatten_config(config).items() if value is not None}
    return redact_secrets({name: options[name] for name in options if name not in _IGNORED_OPTIONS})


def mark_mixed_versions(run: Run, changes: Sequence[str], is_resumable: bool = False) -> None:
    """Tag `run` as mixing versions. Unless `is_resumable`, only `--resume` continues it."""
    descriptions = (
        [run.tags[SPANS_VERSIONS_TAG], *changes] if SPANS_VERSIONS_TAG in run.tags else changes
    )
    names = dict.fromkeys(", ".join(descriptions).split(", "))
    tags = {SPANS_VERSIONS_TAG: ", ".join(list(names)[:10])}
    if not is_resumable:
        tags[VERSION_TAG] = "several"
    run.set_tags(tags)
    run.flush()


def _has_ended(run: Run) -> bool:
    return run.outcome not in (Outcome.RUNNING, Outcome.INTERRUPTED)


def _has_built_in_data(config: Config) -> bool:
    return "data" in config and config["data"]["class_path"].startswith("lightning_bio.data.")


def _select_first_split(config: Config) -> Config:
    """Return `config` with its seeds and fold indices set to 0."""
    result = {**config, "seed_everything": 0}
    if _has_built_in_data(config):
        options = config["data"].get("init_args", {})
        indices = {name: 0 for name in ("seed", "fold", "test_fold") if options.get(name)}
        result["data"] = {**config["data"], "init_args": options | indices}
    return result


def _hash_samples(config: Config, include_test_samples: bool) -> str | None:
    """Return a digest of the samples of `config`, or `UNKNOWN` if they cannot be listed.

    Return None for a built-in DataModule with a `path`, whose file is hashed instead.
    """
    if "data" in config and isinstance(get_shared_data(config["data"]), SupervisedData):
        if _has_built_in_data(config) and config["data"]["init_args"].get("path"):
            return None
        record = record_samples(build_data(config))
    else:
        model, data = build_model_and_data(config)
        source = data or model
        try:
            source.prepare_data()
            source.setup("fit")
            if include_test_samples:
                source.setup("test")
        except Exception:  # it may need its Trainer
            return UNKNOWN
        sees_all_batches = _BATCH_LIMITS.isdisjoint(config.get("trainer", {}))
        record = record_samples(source, sees_all_batches, include_test_samples)
    return compute_digest(record["digests"]) if record else UNKNOWN
