"""The interface through which a job trains a group, and its implementation by `TrainingLoop`."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer

from lightning_bio.models import Population, Swarms
from lightning_bio.plain_config import Config
from lightning_bio.tracking.checkpoints import (
    Checkpoint,
    ResumeState,
    RunCheckpoints,
    get_rng_states,
    get_validation_score,
    set_rng_states,
)
from lightning_bio.tracking.run_log import PRUNED_METRIC, History, RunLog
from lightning_bio.train.base_population import BasePopulation, MemberData, SingleNetwork
from lightning_bio.train.engines.selection import EngineKind, TrainingPlan
from lightning_bio.train.loop import Evaluation, LoopHooks, LoopOptions, TrainingLoop
from lightning_bio.train.loop_checkpoints import (
    build_checkpoint,
    build_final_checkpoint,
    load_checkpoint,
)
from lightning_bio.train.stacking.layer import RandomStream
from lightning_bio.train.tasks import Details


class TrialPruner(Protocol):
    """Decides from a trial's metrics so far whether a search should end it."""

    @property
    def monitor(self) -> str:
        """The metric that it reads."""

    def __call__(self, history: History) -> bool: ...


@dataclass(frozen=True)
class BuiltGroup:
    """The objects that train together. Each sequence has one item per member.

    Args:
        config: The first member's config, with its default stopping rule.
        streams: The state of torch's generator after each model was built.
        pruners: Empty if no search may prune the members.
        checkpoint_path: The checkpoint to resume from, if any; `checkpoint` is its contents.
        on_progress: Receives the fraction of the training that is done.
    """

    config: Config
    models: Sequence[Any]
    datamodules: Sequence[Any]
    streams: Sequence[RandomStream]
    pruners: Sequence[TrialPruner]
    checkpoints: RunCheckpoints
    checkpoint_path: Path | None
    checkpoint: Checkpoint | None
    on_progress: Callable[[float], None]
    on_plan: Callable[[TrainingPlan], None]

    @property
    def run_logs(self) -> Sequence[RunLog]:
        return self.checkpoints.run_logs

    def should_prune(self, member: int, epoch_count: int) -> bool:
        """Ask the pruner of `member`, and log a decision to prune."""
        run_log = self.run_logs[member]
        if not (self.pruners and self.pruners[member](run_log.history)):
            return False
        run_log.log_metrics({PRUNED_METRIC: epoch_count}, epoch_count - 1)
        return True

    def read_pruned_epoch(self, member: int) -> int | None:
        """Return the epoch count at which the restored metrics say that `member` was pruned."""
        values = self.run_logs[member].history.get(PRUNED_METRIC)
        return int(max(values.values())) if values else None


@dataclass(frozen=True)
class FinalState:
    """How a member's training ended.

    Args:
        is_validated: Whether its last validation was of its final weights.
        has_stopped: Whether early stopping, and not a limit, ended it.
    """

    epoch_count: int
    is_validated: bool
    has_stopped: bool
    pruned_after_epoch: int | None


@dataclass(frozen=True)
class StageScores:
    """A member's metrics from one validation or test, by name and step, and their details."""

    history: History = field(default_factory=dict)
    details: Details | None = None

    @property
    def latest_metrics(self) -> dict[str, float]:
        return {name: values[max(values)] for name, values in self.history.items()}


class Driver(ABC):
    """Trains and scores a `BuiltGroup`. Call `fit` before any other method."""

    plan = TrainingPlan(EngineKind.NONE)
    monitor: tuple[str, str] | None = None
    """The metric that selected the final weights, and its mode, "min" or "max"."""
    is_global_zero = True

    @abstractmethod
    def fit(self) -> list[FinalState]:
        """Train the members to their final weights."""

    @abstractmethod
    def save_final_checkpoint(self, member: int) -> None:
        """Ensure that `member` has its `last.ckpt`."""

    @abstractmethod
    def validate(self, member: int, with_details: bool) -> StageScores:
        """Return the validation scores of the final weights of `member`."""

    @abstractmethod
    def test(self, member: int) -> StageScores:
        """Return the test scores of the final weights of `member`."""

    @abstractmethod
    def close(self, status: str) -> None:
        """Move the models to the CPU, and finalize a user's loggers with `status`."""


class LoopDriver(Driver, LoopHooks):
    """Trains a group in `TrainingLoop`, with the options of `trainer`, which never runs."""

    def __init__(self, group: BuiltGroup, trainer: Trainer) -> None:
        self._group = group
        self._loggers = trainer.loggers
        self._evaluations: dict[str, Evaluation | None] = {}
        self.monitored_metrics = [pruner.monitor for pruner in group.pruners[:1]]
        stopping = trainer.early_stopping_callback
        if stopping:
            self.monitor = stopping.monitor, stopping.mode

        trainer.accelerator.setup_device(trainer.strategy.root_device)
        has_shared_data = all(data is group.datamodules[0] for data in group.datamodules)
        data = group.datamodules[0] if has_shared_data else MemberData(group.datamodules)
        data.trainer = trainer  # the samples are moved to its device
        data.prepare_data()
        for model in group.models:
            model.prepare_data()
        data.setup("fit")
        group.checkpoints.samples = [data.sample_record for data in group.datamodules]

        self._initial_rng_states = get_rng_states(torch.device("cpu"))
        self._population: BasePopulation
        if group.models[0].swarm_size:
            self._population = Swarms(group.models, stopping)
        elif len(group.models) == 1:
            self._population = SingleNetwork(group.models[0], stopping)
        else:
            streams = [copy.copy(stream) for stream in group.streams]
            self._population = Population(group.models, stopping, streams)
            self._reset_member_streams()
        max_time = group.config["trainer"].get("max_time")
        max_seconds = Timer(max_time).time_remaining() if max_time else None
        options = LoopOptions.from_trainer(
            trainer, math.inf if max_seconds is None else max_seconds
        )
        self._loop = TrainingLoop(self._population, data, options, self)

    def fit(self) -> list[FinalState]:
        """Run the loop, from the group's checkpoint if any, and return the final states."""
        if self._group.checkpoint:
            self._restore_checkpoint(self._group.checkpoint)
        for logger in self._loggers:
            logger.log_graph(self._group.models[0])
        self._loop.fit()
        self._final_rng_states = get_rng_states(self._loop.options.device)
        members = range(len(self._group.models))
        self._final_states = [self._get_final_state(member) for member in members]
        return self._final_states

    def save_final_checkpoint(self, member: int) -> None:
        """Save the final weights and resume state of `member`, if checkpoints are enabled."""
        checkpoints = self._group.checkpoints
        if not checkpoints.is_enabled:
            return
        checkpoint = build_final_checkpoint(self._loop, member)
        final_state = self._final_states[member]
        streams = self._final_rng_states
        if rng_states := self._population.get_rng_states(member):
            streams = {**streams, "torch": rng_states["cpu"], "cuda": rng_states.get("cuda")}
        step = checkpoint["global_step"]
        is_stopped = final_state.has_stopped or final_state.pruned_after_epoch is not None
        state = ResumeState(
            streams,
            stopped=is_stopped and step != self._loop.options.max_steps,
            validated_step=step if final_state.is_validated else None,
        )
        checkpoints.save_member(member, checkpoints.add_metadata(checkpoint, [member], state))

    def validate(self, member: int, with_details: bool) -> StageScores:
        """Return the validation scores of `member`, reusing the last validation if current."""
        if "val" not in self._evaluations:
            evaluation = self._loop.last_validation
            has_all_members = evaluation and len(evaluation.members) == len(self._final_states)
            is_current = all(
                final_state.is_validated
                and final_state.epoch_count == self._loop.counters.epoch_count
                for final_state in self._final_states
            )
            if not (has_all_members and is_current):
                evaluation = self._run_evaluation(self._loop.validate)
            self._evaluations["val"] = evaluation
        return self._get_scores("val", member, with_details)

    def test(self, member: int) -> StageScores:
        if "test" not in self._evaluations:
            self._evaluations["test"] = self._run_evaluation(self._loop.test)
        return self._get_scores("test", member, with_details=True)

    def close(self, status: str) -> None:
        if status == "success" and self._loop.options.device.type != "cpu":
            self._population.cpu()
        for logger in self._loggers:
            logger.finalize(status)

    def on_plan(self, plan: TrainingPlan) -> None:
        """Store `plan`, and pass it to the group's callback."""
        self.plan = plan
        self._group.on_plan(plan)

    def on_progress(self, fraction: float) -> None:
        """Pass the completed `fraction` of training to the group's callback."""
        self._group.on_progress(fraction)

    def on_metrics(self, member: int, metrics: dict[str, float], epoch: int) -> None:
        """Log the `metrics` of `epoch` to the run of `member` and to the user's loggers."""
        self._group.run_logs[member].log_metrics(metrics, epoch)
        self._log_to_user_loggers(metrics, epoch)

    def should_prune(self, member: int, epoch_count: int) -> bool:
        return self._group.should_prune(member, epoch_count)

    def on_epoch_end(self, is_last: bool) -> None:
        """Save the group's checkpoint if one is due, unless `is_last`."""
        checkpoints = self._group.checkpoints
        if is_last or not checkpoints.is_save_due():
            checkpoints.skip_epoch(self._loop.counters.epoch_count - 1)
        else:
            checkpoints.save_group(self._build_group_checkpoint)

    def _build_group_checkpoint(self) -> Checkpoint:
        state = ResumeState(
            get_rng_states(self._loop.options.device),
            stopped=all(stopping.should_stop for stopping in self._population.stoppings),
            validated_step=self._loop.validated_step,
        )
        members = range(len(self._group.models))
        return self._group.checkpoints.add_metadata(build_checkpoint(self._loop), members, state)

    def _restore_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Restore the loop, the RNG states and the stopping state from `checkpoint`."""
        loop = self._loop
        stoppings = self._population.stoppings
        is_single_network = len(stoppings) == 1
        if (
            is_single_network and self.monitor
        ):  # the checkpoint may have been trained without this monitor
            stoppings[0].best_weights.score = get_validation_score(checkpoint, self.monitor[0])
        load_checkpoint(loop, checkpoint)
        state = self._group.checkpoints.restore(checkpoint, bool(loop.options.limit_val_batches))
        if not state:
            return
        set_rng_states(state.streams)
        loop.validated_step = state.validated_step
        for member, stopping in enumerate(stoppings):
            stopping.should_stop |= state.stopped
            if (epoch_count := self._group.read_pruned_epoch(member)) is not None:
                loop.pruned_after_epoch[member] = epoch_count

    def _get_final_state(self, member: int) -> FinalState:
        entries = self._population.ended_members[member]
        stopping = self._population.stoppings[member]
        has_last_weights = stopping.best_weights.last is None
        is_validated = entries.get("is_validated", False) and has_last_weights
        return FinalState(
            entries["epoch"],
            is_validated and not self._group.models[member].is_calibrated_after_training,
            stopping.should_stop,
            self._loop.pruned_after_epoch.get(member),
        )

    def _run_evaluation(self, evaluate: Callable[[], Evaluation | None]) -> Evaluation | None:
        """Call `evaluate` with the random state that scoring the checkpoint would have."""
        set_rng_states(self._initial_rng_states)
        self._reset_member_streams()
        return evaluate()

    def _reset_member_streams(self) -> None:
        if isinstance(self._population, Population):
            for stream, initial in zip(self._population.streams, self._group.streams, strict=True):
                stream.states = dict(initial.states)

    def _get_scores(self, stage: str, member: int, with_details: bool) -> StageScores:
        """Return the scores of `member` in the stored evaluation of `stage`."""
        evaluation = self._evaluations[stage]
        if evaluation is None:
            return StageScores()
        if not with_details:
            evaluation = replace(evaluation, predictions=None)
        details, metrics = evaluation.compute_details(member)
        prefixed = {f"{stage}/{name}": value for name, value in metrics.items()}
        step = self._final_states[member].epoch_count
        if with_details:
            self._log_to_user_loggers(prefixed, step)
        return StageScores({name: {step: value} for name, value in prefixed.items()}, details)

    def _log_to_user_loggers(self, metrics: dict[str, float], step: int) -> None:
        for logger in self._loggers:
            logger.log_metrics(metrics, step)
            logger.save()
