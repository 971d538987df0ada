"""Training one group. This needs no store, so it runs as well in a worker or on another rank."""

import gc
import math
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule

from lightning_bio.config.builders import build_model_and_data
from lightning_bio.config.trainers import add_default_stopping, get_reference_trainer
from lightning_bio.data import SupervisedData
from lightning_bio.errors import summarize_error
from lightning_bio.hardware import is_out_of_memory, raise_if_hardware_fault
from lightning_bio.jobs.artifacts import (
    compute_sample_tags,
    compute_training_tags,
    record_evaluation,
)
from lightning_bio.jobs.drivers import (
    BuiltGroup,
    Driver,
    FinalState,
    LoopDriver,
    StageScores,
    TrialPruner,
)
from lightning_bio.jobs.leakage import exclude_used_test_samples, has_same_split
from lightning_bio.jobs.trainer_driver import TrainerDriver
from lightning_bio.notices import print_notice
from lightning_bio.plain_config import Config
from lightning_bio.provenance import collect_sources, get_input_digest, hash_code_per_config
from lightning_bio.redaction import redact_secrets
from lightning_bio.tracking.checkpoints import RunCheckpoints, read_checkpoint
from lightning_bio.tracking.results import IMPROVING_TAG, SELECTED_ON_TAG, log_best_epoch
from lightning_bio.tracking.run_log import LAST_CHECKPOINT, Outcome, RunLog, prefix_test_metrics
from lightning_bio.train.eligibility import find_loop_obstacle
from lightning_bio.train.engines.selection import TrainingPlan
from lightning_bio.train.stacking.layer import RandomStream, UnstackableError
from lightning_bio.train.supervised import collect_data_sizes

_SELECTION_METRIC = "val/loss"
# Most trials are rejected, so their group is saved only after this much training.
_TRIALS_FIRST_SAVE_SECONDS = 2.0


@dataclass(frozen=True)
class GroupSpec:
    """Configs that train as one model. Each sequence that is not empty has one item per member.

    Args:
        key: Names the group's checkpoint.
        reason: Why a network trains alone.
        selection_keys: Members with the same key are trials, of which only the one with the
            lowest final `val/loss` is tested and saved. "" marks a member that is not a trial.
        best_losses: By selection key, the lowest `val/loss` of the trials in earlier groups.
    """

    configs: Sequence[Config]
    data_sizes: Sequence[dict[str, Any]]
    key: str = ""
    test: bool = False
    start_from: Path | None = None
    reason: str = ""
    pruners: Sequence[TrialPruner] = ()
    selection_keys: Sequence[str] = ()
    best_losses: Mapping[str, float] = field(default_factory=dict)
    with_charts: bool = False

    @property
    def checkpoint_name(self) -> str:
        """The file, in the first member's run, from which the group resumes."""
        return LAST_CHECKPOINT if len(self.configs) == 1 else f"checkpoints/group-{self.key}.ckpt"

    def select_members(self, members: slice, reason: str) -> "GroupSpec":
        """Return the subgroup of `members`, with its own key and the grouping `reason`."""
        return replace(
            self,
            configs=self.configs[members],
            data_sizes=self.data_sizes[members],
            key=f"{self.key}-{members.start}",
            reason=reason,
            pruners=self.pruners[members],
            selection_keys=self.selection_keys[members],
        )


@dataclass(frozen=True)
class TrainingResult:
    """The result of training one member.

    Args:
        sources: Digests of the user's code and files, as the process that trained it found them.
        tags: Tags for its run. An empty value removes that of an earlier training.
        validation_loss: The `val/loss` of its final weights, if it has one.
        is_rejected: Whether it is a trial that was not selected, and so was not saved or tested.
    """

    outcome: Outcome
    error: str = ""
    sources: dict[str, str] = field(default_factory=dict)
    plan: TrainingPlan | None = None
    tags: dict[str, str] = field(default_factory=dict)
    pruned_after_epoch: int | None = None
    best_epoch: int | None = None
    is_still_improving: bool = False
    validation_loss: float | None = None
    is_rejected: bool = False


def train_group(
    group: GroupSpec,
    run_logs: Sequence[RunLog],
    on_progress: Callable[[float], None] | None = None,
    on_plan: Callable[[TrainingPlan], None] | None = None,
) -> list[TrainingResult]:
    """Train and score `group`. An error fails only its member, unless it is a hardware fault.

    Args:
        on_progress: Receives how many of the group's networks are done, with fractions.
        on_plan: Receives the plan before the first step.
    """
    try:
        return _train_and_score(group, run_logs, on_progress, on_plan)
    except Exception as error:
        raise_if_hardware_fault(error)
        if len(run_logs) == 1:
            return [record_failure(run_logs[0], error)]
        # It may be one member's error, or that of a layer that has stopped being stackable.
        part_size = math.ceil(len(run_logs) / 2) if is_out_of_memory(error) else 1
        reason = str(error)
        if not isinstance(error, UnstackableError):
            reason = f"its population raised {type(error).__name__}: {summarize_error(error)}"
    gc.collect()  # outside the handler, whose traceback holds the tensors
    torch.cuda.empty_cache()
    results = []
    for start in range(0, len(run_logs), part_size):
        members = slice(start, start + part_size)
        part = group.select_members(members, redact_secrets(reason))
        results += train_group(part, run_logs[members], on_progress, on_plan)
    return results


def print_plan(plan: TrainingPlan | None) -> None:
    """Print `plan`. With `--json` notices go to standard error, which only an obstacle may fill."""
    if plan and (plan.has_obstacle or sys.stdout is not sys.stderr):
        text = str(plan)
        print_notice(f"{text[0].upper()}{text[1:]}.")


def record_failure(run_log: RunLog, error: BaseException) -> TrainingResult:
    """Write the traceback of `error` to `error.txt`, and return a failed result."""
    run_log.write_file("error.txt", redact_secrets("".join(traceback.format_exception(error))))
    return TrainingResult(Outcome.FAILED, redact_secrets(f"{type(error).__name__}: {error}")[:1000])


def _train_and_score(
    group: GroupSpec,
    run_logs: Sequence[RunLog],
    on_progress: Callable[[float], None] | None,
    on_plan: Callable[[TrainingPlan], None] | None,
) -> list[TrainingResult]:
    """Train and validate `group`, and save, and optionally test, its accepted members."""

    def add_group_to_plan(plan: TrainingPlan) -> TrainingPlan:
        return replace(plan, member_count=len(run_logs), grouping_reason=group.reason)

    code_digests = hash_code_per_config(group.configs)
    built = _build_group(
        group,
        run_logs,
        code_digests,
        lambda fraction: on_progress(fraction * len(run_logs)) if on_progress else None,
        lambda plan: on_plan(add_group_to_plan(plan)) if on_plan else None,
    )
    driver = _select_driver(built)
    try:
        final_states = driver.fit()
        accepted = _select_trials(group, built, driver)
        for member in accepted:
            driver.save_final_checkpoint(member)
        scores = [
            {"val": driver.validate(member, with_details=member in accepted)}
            for member in range(len(run_logs))
        ]
        if group.test:
            for data in dict.fromkeys(built.datamodules[member] for member in accepted):
                if isinstance(data, SupervisedData):
                    exclude_used_test_samples(data, data.sample_record)
            for member in accepted:
                scores[member]["test"] = driver.test(member)
    except BaseException:
        driver.close("failed")
        raise
    driver.close("success")

    results = []
    for member, final_state in enumerate(final_states):
        result = _log_scores(built, driver, member, final_state, scores[member])
        if member in accepted:
            result = _record_member(
                group, built, driver, member, final_state, scores[member], result
            )
        else:
            (run_logs[member].directory / LAST_CHECKPOINT).unlink(missing_ok=True)
        results.append(replace(result, is_rejected=member not in accepted))
    sources = collect_sources(code_digests)
    plan = add_group_to_plan(driver.plan)
    return [replace(result, sources=sources, plan=plan) for result in results]


def _build_group(
    group: GroupSpec,
    run_logs: Sequence[RunLog],
    code_digests: Sequence[dict[str, str]],
    on_progress: Callable[[float], None],
    on_plan: Callable[[TrainingPlan], None],
) -> BuiltGroup:
    """Build the models and data of `group`, and read the checkpoint to resume from, if any."""
    path: Path | None = run_logs[0].directory / group.checkpoint_name
    if path and not path.exists():
        path = group.start_from
    checkpoint = read_checkpoint(path) if path else None
    is_single_network = len(run_logs) == 1
    models = []
    datamodules = []
    streams = []
    for config in group.configs:
        model, data = build_model_and_data(config, checkpoint if is_single_network else None)
        models.append(model)
        datamodules.append(data)
        streams.append(RandomStream.from_global_state())
    sizes = group.data_sizes
    if checkpoint and is_single_network and isinstance(datamodules[0], SupervisedData):
        sizes = [collect_data_sizes(datamodules[0])]  # it keeps its checkpoint's split
    elif checkpoint and not is_single_network and not has_same_split(checkpoint, datamodules[0]):
        path = checkpoint = None  # or the members would validate on rows that they trained on
    metadata = [
        {"sizes": member_sizes, "data_digest": _get_data_digest(data), "code": digests}
        for member_sizes, data, digests in zip(sizes, datamodules, code_digests, strict=True)
    ]
    is_enabled = group.configs[0]["trainer"].get("enable_checkpointing") is not False
    checkpoints = RunCheckpoints(
        run_logs, group.configs, metadata, group.checkpoint_name, is_enabled
    )
    if any(group.selection_keys):
        checkpoints.postpone_saving(_TRIALS_FIRST_SAVE_SECONDS)
    return BuiltGroup(
        add_default_stopping(group.configs[0], models[0], datamodules[0]),
        models,
        datamodules,
        streams,
        group.pruners,
        checkpoints,
        path,
        checkpoint,
        on_progress,
        on_plan,
    )


def _select_driver(built: BuiltGroup) -> Driver:
    """Return a `LoopDriver` if `built` is eligible, else a `TrainerDriver` for one network."""
    trainer = get_reference_trainer(built.config)
    options = built.config["trainer"]
    obstacle = find_loop_obstacle(built.models[0], built.datamodules[0], trainer, options)
    if not obstacle:
        return LoopDriver(built, trainer)
    if len(built.models) > 1:
        raise UnstackableError(obstacle)
    return TrainerDriver(built, obstacle)


def _select_trials(group: GroupSpec, built: BuiltGroup, driver: Driver) -> list[int]:
    """Return the indices in `group` of each selection's best trial, and of all non-trials."""
    accepted = []
    best_losses = dict(group.best_losses)
    best_members = {}
    for member, model in enumerate(built.models):
        key = group.selection_keys[member] if group.selection_keys else ""
        if not key:
            accepted.append(member)
            continue
        metrics = built.run_logs[member].latest_metrics
        metrics |= driver.validate(member, with_details=False).latest_metrics
        loss = metrics.get(_SELECTION_METRIC, math.inf)
        if loss < best_losses.get(key, math.inf) and not _has_diverged(metrics, model):
            best_losses[key] = loss
            best_members[key] = member
    return sorted([*accepted, *best_members.values()])


def _log_scores(
    built: BuiltGroup,
    driver: Driver,
    member: int,
    final_state: FinalState,
    scores: Mapping[str, StageScores],
) -> TrainingResult:
    """Log the final and the best scores of `member`, and return the result that they imply."""
    run_log = built.run_logs[member]
    model = built.models[member]
    validation = scores["val"]
    if not final_state.is_validated:
        run_log.log_history(validation.history)
    elif steps := run_log.history.get("val/loss"):
        # The last validation was of these weights, but may have left out the costly metrics.
        step = max(steps)
        metrics = validation.latest_metrics.items()
        missing = {
            name: value for name, value in metrics if step not in run_log.history.get(name, ())
        }
        run_log.log_metrics(missing, step)
    if "test" in scores:
        run_log.log_metrics(
            prefix_test_metrics(scores["test"].latest_metrics), final_state.epoch_count
        )
    has_diverged = _has_diverged(run_log.latest_metrics, model)
    tags = compute_training_tags(
        run_log, model, built.datamodules[member], has_diverged or final_state.has_stopped
    )
    tags[SELECTED_ON_TAG] = driver.monitor[0] if driver.monitor else ""
    if final_state.pruned_after_epoch is not None:
        tags[IMPROVING_TAG] = ""
    best_epoch = _log_best_epoch(run_log, driver, model, final_state, validation)
    return TrainingResult(
        Outcome.DIVERGED if has_diverged else Outcome.FINISHED,
        tags=tags,
        pruned_after_epoch=final_state.pruned_after_epoch,
        best_epoch=best_epoch,
        is_still_improving=bool(tags[IMPROVING_TAG]),
        validation_loss=run_log.latest_metrics.get(_SELECTION_METRIC),
    )


def _log_best_epoch(
    run_log: RunLog,
    driver: Driver,
    model: LightningModule,
    final_state: FinalState,
    validation: StageScores,
) -> int | None:
    """Log `best/epoch` and its scores to `run_log`, and return that epoch."""
    detail_names = validation.details.metrics if validation.details else ()
    final_only_metrics = [f"val/{name}" for name in detail_names]
    log_best_epoch(run_log, final_state.epoch_count, driver.monitor, final_only_metrics)
    best_epoch = run_log.history.get("best/epoch", {}).get(final_state.epoch_count)
    if best_epoch is None:
        return None
    has_best_weights = driver.monitor or best_epoch == final_state.epoch_count - 1
    if has_best_weights and getattr(model, "is_calibrated_after_training", False):
        # Calibration has changed the scores of that epoch's weights.
        metrics = {f"best/{name}": value for name, value in validation.latest_metrics.items()}
        logged = {name: value for name, value in metrics.items() if name in run_log.history}
        run_log.log_metrics(logged, final_state.epoch_count)
    return int(best_epoch)


def _record_member(
    group: GroupSpec,
    built: BuiltGroup,
    driver: Driver,
    member: int,
    final_state: FinalState,
    scores: Mapping[str, StageScores],
    result: TrainingResult,
) -> TrainingResult:
    """Write the artifacts of `member`, and return `result` with the tags of its samples."""
    data = built.datamodules[member]
    is_complete = result.outcome is Outcome.FINISHED and final_state.pruned_after_epoch is None
    if is_complete and driver.is_global_zero:
        details = {
            stage: stage_scores.details
            for stage, stage_scores in scores.items()
            if stage_scores.details
        }
        run_log = built.run_logs[member]
        model = built.models[member]
        record_evaluation(run_log, details, model, data, final_state.epoch_count, group.with_charts)
    return replace(
        result, tags=result.tags | compute_sample_tags(data, built.checkpoints.samples[member])
    )


def _get_data_digest(data: object) -> str | None:
    path = getattr(data, "path", None) if isinstance(data, SupervisedData) else None
    return get_input_digest(path) if path else None


def _has_diverged(metrics: Mapping[str, float], model: LightningModule) -> bool:
    if not all(math.isfinite(value) for name, value in metrics.items() if "loss" in name):
        return True
    return any(parameter.isnan().any() for parameter in model.parameters())
