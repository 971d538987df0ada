"""The commands `validate` and `test`: scoring a checkpoint on samples that it has not seen."""

import inspect
import math
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_bio.config.builders import build_model, build_model_and_data, create_data
from lightning_bio.config.resolving import (
    complete_config,
    import_class,
    list_changed_options,
    resolve_config,
)
from lightning_bio.config.trainers import build_trainer
from lightning_bio.data import Arrays, ImageFolder, SupervisedData
from lightning_bio.data.fingerprints import SampleRecord
from lightning_bio.data.targets import select_positive_class
from lightning_bio.errors import InputError
from lightning_bio.hardware import connect_ranks
from lightning_bio.jobs.artifacts import (
    compute_training_tags,
    get_details,
    record_evaluation,
    record_scores,
    save_artifacts,
)
from lightning_bio.jobs.leakage import (
    DATA_CHANGED,
    UNKNOWN_SAMPLES_NOTICE,
    LoaderCheck,
    RecordGetter,
    are_samples_unrecognizable,
    check_loaders,
    exclude_used_test_samples,
    may_be_unchanged,
    read_sample_record,
    record_loader_samples,
    select_held_out_samples,
    select_new_samples,
)
from lightning_bio.jobs.runs import close_on_error, start_run
from lightning_bio.migrations import METADATA_KEY, PlainDict
from lightning_bio.models import Supervised
from lightning_bio.models.branched import Branched
from lightning_bio.notices import print_notice
from lightning_bio.plain_config import Config, flatten_config, format_job_title, get_class_name
from lightning_bio.provenance import list_edited_code
from lightning_bio.tracking.checkpoints import Checkpoint
from lightning_bio.tracking.results import RunResult
from lightning_bio.tracking.run import Run
from lightning_bio.tracking.run_log import LAST_CHECKPOINT, Outcome, prefix_test_metrics
from lightning_bio.tracking.store import Store

_BATCH_LIMITS = ("limit_val_batches", "limit_test_batches", "fast_dev_run")
# Options that a trained network's scores do not depend on.
_TRAINING_OPTIONS = (
    *("optimizer", "lr_scheduler", "start_from"),
    *("model.lr", "model.lr_decay", "model.weight_decay", "model.patience"),
    *("data.augment", "data.random_labels", "data.class_weights", "data.task"),
)
# Options whose effect is fixed by the checkpoint's encoding.
_ENCODING_OPTIONS = (
    *("data.ignore", "data.keep", "data.categorical", "data.size", "data.grey"),
    *("data.time", "data.series_id", "data.max_gap", "data.vocabulary_size"),
)
# Options that split the training samples, and options that select the test samples.
_VALIDATION_OPTIONS = (
    *("data.val_size", "data.val_split", "data.folds", "data.fold", "data.train_size"),
)
_TEST_OPTIONS = ("data.test_size", "data.test_folds", "data.test_fold")
# A score varies by less than this with the thread count, or when computed within a population.
_SCORE_TOLERANCES = {"rel_tol": 1e-3, "abs_tol": 1e-5}


def evaluate(
    config: Config,
    checkpoint_path: Path,
    checkpoint: Checkpoint,
    stage: Literal["validate", "test"],
) -> RunResult | None:
    """Score `checkpoint` on the validation or test samples of `config`.

    The scores are logged to the checkpoint's run if they are those of its final weights on its
    held-out samples, and otherwise to a new run.

    Returns:
        The run with the scores, or None in a rank other than the first.
    """
    config = complete_config(resolve_config(config))
    metadata = checkpoint[METADATA_KEY]
    training_config = resolve_config(metadata["config"])
    get_sample_record = cache(lambda: read_sample_record(checkpoint))
    is_new_file = _names_another_file(config, training_config)
    _check_options_apply(config, training_config, stage, is_new_file)
    if is_new_file:
        config = _remove_training_limits(config, metadata["config"])
        model, data = _build_for_new_file(config, training_config, checkpoint, get_sample_record())
    else:
        model, data = build_model_and_data(config, checkpoint)
    _apply_positive_class(model, data, training_config)
    if not can_score(model, data, stage):
        raise InputError(
            f"there is nothing to {stage}: the data have no such samples, or the model no such step"
        )
    is_held_out = False
    if not is_new_file:
        is_held_out = _exclude_seen_samples(data, config, checkpoint, get_sample_record, stage)
    loader_check = LoaderCheck(get_sample_record)
    trainer = build_trainer(config, callbacks=[loader_check])
    connect_ranks(trainer)
    scores = getattr(trainer, stage)(model, datamodule=data, verbose=False)
    if not trainer.is_global_zero:
        return None

    metrics = {name: value for part in scores for name, value in part.items() if name != "step"}
    if stage == "test":
        metrics = prefix_test_metrics(metrics)
    epoch = checkpoint["epoch"]
    store = Store()
    run_id = metadata.get("run_id")
    run = store.find_run(run_id) if run_id and is_held_out and loader_check.is_held_out else None
    if run and _are_final_scores(run, metrics, config, checkpoint_path, metadata):
        new_metrics = {name: metrics[name] for name in metrics if name not in run.latest_metrics}
        run.log_metrics(new_metrics, epoch)
        record_evaluation(run, get_details(model), model, data, epoch, with_charts=True)
        run.close()
        return RunResult.from_run(run, config)

    tags = {"checkpoint_of": run_id} if run_id else {}
    run = start_run(store, config, f"{stage} {format_job_title(config)}", tags)
    with close_on_error(lambda: [run]):
        run.log_metrics(metrics, epoch)
        record_scores(run, get_details(model), model, data, epoch, with_charts=True)
        training_tags = compute_training_tags(run, model, data, True)
        run.set_tags({name: text for name, text in training_tags.items() if text})
        if not (is_new_file and isinstance(model, Branched)):  # rules would be fitted to the file
            save_artifacts(run, model, data, epoch, with_charts=True)
        run.close(Outcome.FINISHED)
    return RunResult.from_run(run, config)


def check_testable(config: Config) -> None:
    """Raise `InputError`, before training, if the network of `config` could not be tested."""
    model, data = build_model_and_data(config)
    if not can_score(model, data, "test"):
        raise InputError("sweep.test needs test samples, and a model with a test step")
    if isinstance(data, SupervisedData):
        exclude_used_test_samples(data, data.sample_record)
    elif record := record_loader_samples(data or model, with_test=True):
        check_loaders(data or model, record, "test")


def can_score(model: LightningModule, data: object, stage: str) -> bool:
    """Return whether `model` has a step, and `data` have samples, for `stage`."""
    if not is_overridden("test_step" if stage == "test" else "validation_step", model):
        return False
    split = "test" if stage == "test" else "val"
    if isinstance(data, SupervisedData):
        return len(data.samples[split]) > 0
    return is_overridden(f"{split}_dataloader", data or model)


def _check_options_apply(
    config: Config, training_config: Config, stage: str, is_new_file: bool
) -> None:
    """Raise if `config` sets an option that scoring would ignore. Its default is always accepted.

    Args:
        config: The resolved options of the command.
        training_config: Those of the checkpoint.
        stage: "validate" or "test".
        is_new_file: Whether `config` names another file, which is scored whole.
    """
    names = [*_TRAINING_OPTIONS]
    if get_class_name(config, "data") == get_class_name(training_config, "data"):
        names += _ENCODING_OPTIONS
    if is_new_file or stage == "test":
        names += _VALIDATION_OPTIONS
    if is_new_file:
        names += _TEST_OPTIONS
    for name in names:
        value = _get_option(config, name)
        if value is None or value == _get_option(training_config, name):
            continue
        section, _, option = name.partition(".")
        if option:
            cls = import_class(config[section])
            if not issubclass(cls, Supervised | SupervisedData):  # a user's class may apply it
                continue
            if value == _get_default(cls, option):
                continue
        raise InputError(
            f"{name} has no effect in `{stage}`, but differs from its value in training; remove it"
        )


def _get_option(config: Config, name: str) -> object:
    """Return the value in `config` of `name`, a section or "section.option", or else None."""
    section, _, option = name.partition(".")
    value = config.get(section)
    return value.get("init_args", {}).get(option) if value and option else value


def _get_default(cls: type, option: str) -> object:
    """Return the default of `option` in the nearest constructor that declares it."""
    signatures = (inspect.signature(base).parameters for base in cls.__mro__[:-1])
    return next(
        (signature[option].default for signature in signatures if option in signature), None
    )


def _apply_positive_class(model: LightningModule, data: object, training_config: Config) -> None:
    """Apply a changed `data.positive` to the metrics of `model`. Its weights are unaffected."""
    if not (isinstance(data, SupervisedData) and isinstance(model, Supervised)):
        return
    if data.positive not in ("auto", _get_option(training_config, "data.positive")):
        positive = select_positive_class(data.positive, (), data.class_names or [])
        model.task = type(model.task)({**model.task.summaries[0], "positive": positive})
        model.reset_scores(1)


def _names_another_file(config: Config, training_config: Config) -> bool:
    """Return whether `config` gives a built-in DataModule another path than `training_config`."""
    if not config.get("data", {}).get("class_path", "").startswith("lightning_bio."):
        return False
    path = flatten_config(config).get("data.path")
    training_path = flatten_config(training_config).get("data.path")
    if not (path and training_path):
        return bool(path)
    return Path(path).expanduser().resolve() != Path(training_path).expanduser().resolve()


def _remove_training_limits(config: Config, stored_config: Config) -> Config:
    """Return `config` without the batch limits that it only inherited from `stored_config`."""
    stored_options = stored_config.get("trainer", {}).items()
    options = {
        name: value
        for name, value in config["trainer"].items()
        if name not in _BATCH_LIMITS or (name, value) not in stored_options
    }
    return {**config, "trainer": options}


def _build_for_new_file(
    config: Config, training_config: Config, checkpoint: Checkpoint, record: SampleRecord | None
) -> tuple[LightningModule, Any]:
    """Build the model of `checkpoint`, and data that score the new samples at `data.path`.

    The file is encoded as the training data were, even if those were of another class.
    """
    sizes = checkpoint[METADATA_KEY]["sizes"]
    data = create_data(config["data"])
    data_name = get_class_name(training_config, "data")
    state = checkpoint.get(data_name, {})
    if "scaler" not in state:  # the user's own DataModule
        state = {
            **data.state_dict(),
            "class_names": list(map(str, range(sizes["num_classes"] or 0))),
            "target_summary": sizes.get("target_summary"),
        }
    reads_any_arrays = isinstance(data, Arrays | ImageFolder) and not state["encoding"]
    if data_name != type(data).__name__ and not reads_any_arrays:
        raise InputError(
            f"a model that was trained on {data_name} cannot read {type(data).__name__}"
        )
    training_options = flatten_config(training_config)
    scaling = training_options.get("data.scaling", "none")
    if data.scaler.kind != scaling:
        raise InputError(f"the model was trained with --data.scaling={scaling}; use that value")
    for option in ("data.target", "data.window", "data.horizon"):
        value = training_options.get(option)
        if value is not None and value != flatten_config(config).get(option):
            raise InputError(f"the model was trained with --{option}={value}; use that value")
    data.load_state_dict(state)
    select_new_samples(data, record, sizes["input_shape"])
    return build_model(config, SimpleNamespace(**sizes), checkpoint), data


def _exclude_seen_samples(
    data: object,
    config: Config,
    checkpoint: Checkpoint,
    get_sample_record: RecordGetter,
    stage: str,
) -> bool:
    """Exclude seen samples of `data` from `stage`. Return whether it has the held-out ones."""
    changes = list_changed_options({"data": checkpoint[METADATA_KEY]["config"].get("data")}, config)
    is_resplit = any(not change.startswith("data.batch_size") for change in changes)
    if not isinstance(data, SupervisedData):
        if not is_resplit and are_samples_unrecognizable(checkpoint):
            raise InputError(f"{DATA_CHANGED}, and no longer contain its samples; restore them")
        return True
    split = "test" if stage == "test" else "val"
    record = checkpoint[METADATA_KEY].get("samples")
    if not record or record["digests"].get(split) != data.sample_record["digests"][split]:
        record = get_sample_record()
    if record:
        return select_held_out_samples(data, record, split, is_resplit)
    if getattr(data, "path", None) and not may_be_unchanged(checkpoint):
        raise InputError(
            f"{DATA_CHANGED}; restore them, or name a file of new samples with --data.path"
        )
    print_notice(UNKNOWN_SAMPLES_NOTICE)
    return True


def _are_final_scores(
    run: Run,
    metrics: dict[str, float],
    config: Config,
    checkpoint_path: Path,
    metadata: PlainDict,
) -> bool:
    """Return whether `metrics` are those of the final weights of `run`, computed as in training."""
    if edited := list_edited_code(metadata.get("code", {}), config):
        print_notice(f"This code has changed since training: {', '.join(edited[:3])}.")
        return False
    if not run.is_complete:  # training will resume, so these weights are not its last
        return False
    stored_trainer = metadata["config"].get("trainer", {})
    for name in (*_BATCH_LIMITS, "precision"):
        if stored_trainer.get(name) != config["trainer"].get(name):
            return False
    if list_changed_options(metadata["config"], config):
        return False
    stored_metrics = run.latest_metrics
    for name, score in metrics.items():
        if not _are_scores_close(stored_metrics.get(name, score), score):
            return False
    return run.has_identical_file(LAST_CHECKPOINT, checkpoint_path)


def _are_scores_close(stored: float, score: float) -> bool:
    return math.isclose(stored, score, **_SCORE_TOLERANCES) or (
        math.isnan(stored) and math.isnan(score)
    )
