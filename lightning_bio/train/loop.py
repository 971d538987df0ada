"""The training loop: epochs, validation, stopping and best weights, for any `BasePopulation`.

It runs no Trainer and none of Lightning's hooks, so `eligibility` sends a model with such code
to a Trainer instead. It computes what a Trainer with the same options would.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Self

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.utilities.types import EVAL_DATALOADERS
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_bio.batches import Batches, EpochIterator
from lightning_bio.errors import InputError
from lightning_bio.train.base_population import BasePopulation
from lightning_bio.train.engines.kernel import KernelEvaluator
from lightning_bio.train.engines.selection import (
    EngineBuilder,
    EngineKind,
    TrainingPlan,
    build_kernel_evaluator,
    plan_swarm,
    select_engine,
)
from lightning_bio.train.engines.torch_engines import (
    Engine,
    SwarmEngine,
    TorchEngine,
    convert_batch,
)
from lightning_bio.train.loop_state import LoopCounters
from lightning_bio.train.steps import MONITORS_WITHOUT_DETAILS, Scores
from lightning_bio.train.swarms import Swarms
from lightning_bio.train.tasks import Details, Task


@dataclass(frozen=True)
class LoopOptions:
    """The options of a Trainer that the loop implements, with the same names and meanings.

    A limit that is not set is infinite. `max_seconds` is the duration of `max_time`.
    """

    max_epochs: float = math.inf
    max_steps: float = math.inf
    max_seconds: float = math.inf
    min_epochs: int = 0
    min_steps: int = 0
    limit_train_batches: float = 1.0
    limit_val_batches: float = 1.0
    limit_test_batches: float = 1.0
    val_check_interval: float = 1.0
    check_val_every_n_epoch: int = 1
    accumulate_grad_batches: int = 1
    gradient_clip_val: float | None = None
    clips_by_value: bool = False
    precision: Precision = field(default_factory=Precision)
    device: torch.device = field(default=torch.device("cpu"))

    @classmethod
    def from_trainer(cls, trainer: Trainer, max_seconds: float = math.inf) -> Self:
        """Read the options of `trainer`, which has validated them."""
        return cls(
            max_epochs=math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs or 0,
            max_steps=math.inf if trainer.max_steps == -1 else trainer.max_steps,
            max_seconds=max_seconds,
            min_epochs=trainer.min_epochs or 0,
            min_steps=trainer.min_steps or 0,
            limit_train_batches=trainer.limit_train_batches,
            limit_val_batches=trainer.limit_val_batches,
            limit_test_batches=trainer.limit_test_batches,
            val_check_interval=trainer.val_check_interval or 1.0,
            check_val_every_n_epoch=trainer.check_val_every_n_epoch or 1,
            accumulate_grad_batches=trainer.accumulate_grad_batches,
            gradient_clip_val=trainer.gradient_clip_val,
            clips_by_value=trainer.gradient_clip_algorithm == "value",
            precision=trainer.precision_plugin,
            device=trainer.strategy.root_device,
        )


class LoopHooks:
    """The callbacks of a `TrainingLoop`. By default nothing is logged, saved or pruned."""

    monitored_metrics: Sequence[str] = ()
    """The metrics that `should_prune` reads."""

    def on_plan(self, plan: TrainingPlan) -> None:
        """Receive the selected `plan`, before the first step."""

    def on_progress(self, fraction: float) -> None:
        """Receive the `fraction` of the maximum step count that has been taken."""

    def on_metrics(self, member: int, metrics: dict[str, float], epoch: int) -> None:
        """Receive some of the metrics of `member` in `epoch`."""

    def should_prune(self, member: int, epoch_count: int) -> bool:
        """Return True to end `member` now, after `epoch_count` epochs."""
        return False

    def on_epoch_end(self, is_last: bool) -> None:
        """Run after an epoch, when the loop can be saved. With `is_last`, no epoch follows."""


@dataclass
class Evaluation:
    """The result of one pass of a population over validation or test data.

    Args:
        members: The member in each row.
        metrics: For each of the task's `metric_names`, the value in each row.
        predictions: The outputs and targets, if they were kept and the task has details.
    """

    task: Task
    members: list[int]
    metrics: dict[str, list[float]]
    predictions: tuple[Tensor, Tensor] | None

    def get_metrics(self, member: int) -> dict[str, float]:
        row = self.members.index(member)
        return {name: values[row] for name, values in self.metrics.items()}

    def compute_details(self, member: int) -> tuple[Details | None, dict[str, float]]:
        """Return the details of `member`, if there are any, and all its metrics."""
        if self.predictions is None:
            return None, self.get_metrics(member)
        row = self.members.index(member)
        outputs, targets = self.predictions
        details = self.task.compute_details(outputs[row], targets[row % len(targets)], row)
        # Lightning logs float32 values, and both ways of training must log the same.
        rounded = {name: float(np.float32(value)) for name, value in details.metrics.items()}
        return details, self.get_metrics(member) | rounded


class TrainingLoop:
    """Trains `population` on `data`, a DataModule that is set up and whose loaders are `Batches`.

    Attributes:
        validated_step: The step count at the last validation.
        last_validation: The validation of the last epoch, with predictions, if it had one.
    """

    def __init__(
        self,
        population: BasePopulation,
        data: LightningDataModule,
        options: LoopOptions,
        hooks: LoopHooks | None = None,
    ) -> None:
        is_swarm = isinstance(population, Swarms)
        if is_swarm and isinstance(options.precision, MixedPrecision):
            options = replace(options, precision=Precision())  # as in `SwarmSteps.setup`
        self.population = population
        self.data = data
        self.options = options
        self.hooks = hooks or LoopHooks()
        self.counters = LoopCounters()
        self.plan = TrainingPlan(EngineKind.NONE)
        self.validated_step: int | None = None
        self.last_validation: Evaluation | None = None
        self.pruned_after_epoch: dict[int, int] = {}

        population.attach_data(data)
        options.precision.convert_module(population).to(options.device)
        self._batches: Batches = data.train_dataloader()
        self._validation_batches: EVAL_DATALOADERS = (
            data.val_dataloader() if options.limit_val_batches else None
        )
        self.batch_count = 1 if is_swarm else self._count_batches(self._batches, "train")
        self._validation_interval = self._compute_validation_interval()
        epoch_steps = math.ceil(self.batch_count / options.accumulate_grad_batches)
        self._max_step_count = min(epoch_steps * max(options.max_epochs, 1), options.max_steps)
        self.configure_optimizer()

    def configure_optimizer(self) -> None:
        """Create the optimizer and its scheduler for the population's current parameters."""
        configured = self.population.build_optimizer(self._max_step_count)
        schedule = configured.get("lr_scheduler")
        self.optimizer: Optimizer = configured["optimizer"]
        self.schedulers = [schedule["scheduler"]] if schedule else []
        self.scheduler_interval = schedule.get("interval", "epoch") if schedule else None

    @property
    def has_validation(self) -> bool:
        return bool(self._validation_batches)

    def fit(self) -> None:
        """Train until every member has ended. The members then hold their final weights."""
        population = self.population
        self._start_time = time.monotonic() - self.counters.seconds
        if not self._is_finished():
            self._begin_training()
        while not self._is_finished():
            self._run_epoch()
            is_last = self._end_stopped_members()
            self.hooks.on_epoch_end(is_last)
        population.verify_members(None)
        for member in population.active_members:
            self._end_member(member)
        population.finalize_members(self._validation_batches, self._batches)

    def validate(self) -> Evaluation | None:
        """Score the members' current weights on the validation data, if there are any."""
        if not self.has_validation:
            return None
        self._select_evaluator()
        return self._evaluate_validation(with_predictions=True)

    def test(self) -> Evaluation | None:
        """Score the members' current weights on the test data, if there are any."""
        self.data.setup("test")
        batches = self.data.test_dataloader()
        if not self._count_batches(batches, "test"):
            return None
        return self._evaluate_batches(batches, "test", with_predictions=True)

    def _begin_training(self) -> None:
        """Prepare the members, select the engines, and report the plan."""
        population = self.population
        for member in population.active_members:
            population.stoppings[member].best_weights.begin_training(population.members[member])
        population.prepare_members(self.optimizer, self._batches)
        self._select_engines()
        self._select_evaluator()
        self._mask_ended_members()
        self.hooks.on_plan(self.plan)

    def _run_epoch(self) -> None:
        """Take the steps of one epoch, validate when that is due, and log the metrics."""
        counters = self.counters
        counters.begin_epoch(self.batch_count)
        self._batches.sampler.set_epoch(counters.epoch_count - 1)
        epoch = EpochIterator(self._batches, counters.epoch_batch_count, self.batch_count)
        is_validation_epoch = counters.epoch_count % self.options.check_val_every_n_epoch == 0
        # With early stopping the last weights are always validated, so that they can be the best.
        must_validate_last = bool(self.population.stopping)
        is_interrupted = False
        while not (counters.is_epoch_complete or is_interrupted):
            self._take_steps(epoch)
            is_timed_out = self._is_timed_out()
            is_interrupted = is_timed_out or counters.step_count >= self.options.max_steps
            is_last = is_interrupted or (counters.is_epoch_complete and self._is_at_limit())
            is_at_interval = counters.epoch_batch_count % self._validation_interval == 0
            is_due = is_validation_epoch and (is_at_interval or is_timed_out)
            if self.has_validation and (is_due or (is_last and must_validate_last)):
                self._validate_epoch(is_last)
        self._log_metrics("train", _pop_metrics(self.population.train_scores))
        self.population.verify_members(counters.epoch_count)

    def _take_steps(self, epoch: EpochIterator) -> None:
        """Take as many steps of `epoch` as one engine call can, up to the next validation."""
        counters = self.counters
        batch_sizes = self._batches.sizes
        start = counters.epoch_batch_count
        interval = self._validation_interval
        stop = min((start // interval + 1) * interval, self.batch_count)
        engine = self._get_engine(batch_sizes[start])
        if engine is not self._general_engine and batch_sizes[stop - 1] != batch_sizes[start]:
            stop -= 1  # the last batch has another size, and so another engine
        accumulation = self.options.accumulate_grad_batches
        step_count = min(
            math.ceil((stop - start) / accumulation),
            self.options.max_steps - counters.step_count,
            engine.max_steps_per_call if counters.step_count else 1,
        )
        engine.run_steps(epoch, self._list_rates(int(step_count)))
        batch_count = min(int(step_count) * accumulation, stop - start)
        counters.add_steps(int(step_count), batch_count, start + batch_count == self.batch_count)
        counters.seconds = time.monotonic() - self._start_time
        if self.schedulers and (self.scheduler_interval == "step" or counters.is_epoch_complete):
            self.schedulers[0].step()
        self.hooks.on_progress(min(counters.step_count / self._max_step_count, 1))

    def _validate_epoch(self, is_last: bool) -> None:
        """Validate and log the metrics, with details only if a monitor needs them."""
        # Details cost as much as a small epoch, so they are computed only if something reads them.
        monitored = {*self.hooks.monitored_metrics}
        if self.population.stopping:
            monitored.add(self.population.stopping.monitor)
        needs_details = not monitored <= MONITORS_WITHOUT_DETAILS
        evaluation = self._evaluate_validation(needs_details or is_last)
        self.validated_step = self.counters.step_count
        self.last_validation = evaluation if is_last else None
        self.counters.add_validation(self._count_batches(self._validation_batches, "val"))
        if not needs_details:
            self._log_metrics("val", evaluation.metrics)
            return
        for member in self.population.active_members:
            self._log_member_metrics(member, "val", evaluation.compute_details(member)[1])

    def _end_stopped_members(self) -> bool:
        """Apply early stopping and pruning after an epoch. Return whether training is finished."""
        population = self.population
        epoch_count = self.counters.epoch_count
        is_validated = self.validated_step == self.counters.step_count
        stopped = population.update_stopping(epoch_count - 1, is_validated)
        if self._is_at_limit() or not self._can_stop_early():
            return self._is_finished()
        active = population.active_members
        for member in active:
            if self.hooks.should_prune(member, epoch_count):
                self.pruned_after_epoch[member] = epoch_count
            if member in stopped or member in self.pruned_after_epoch:
                self._end_member(member)
        if self._is_finished():
            return True
        if population.should_remove_ended_members(epoch_count, len(self._batches.samples)):
            population.remove_ended_members(self.optimizer)
            self._select_engines()
            self._select_evaluator()
        elif population.active_members != active:
            self._mask_ended_members()
        return False

    def _end_member(self, member: int) -> None:
        entries = {
            **self.counters.get_checkpoint_entries(self.scheduler_interval),
            **self.population.get_optimizer_entries(member, self.optimizer, self.schedulers),
            "is_validated": self.validated_step == self.counters.step_count,
        }
        self.population.end_member(member, entries)

    # When training ends

    def _is_finished(self) -> bool:
        stoppings = self.population.stoppings
        active_members = self.population.active_members
        have_stopped = all(stoppings[member].should_stop for member in active_members)
        return (
            not active_members
            or self._is_at_limit()
            or self._is_timed_out()
            or (have_stopped and self._can_stop_early())
        )

    def _is_at_limit(self) -> bool:
        return (
            self.counters.epoch_count >= self.options.max_epochs
            or self.counters.step_count >= self.options.max_steps
            or not self.batch_count
        )

    def _is_timed_out(self) -> bool:
        return self.counters.seconds >= self.options.max_seconds and self._can_stop_early()

    def _can_stop_early(self) -> bool:
        complete_epochs = self.counters.epoch_count
        if not self.counters.is_epoch_complete:
            complete_epochs -= 1
        return (
            complete_epochs >= self.options.min_epochs
            and self.counters.step_count >= self.options.min_steps
        )

    # Engines

    def _select_engines(self) -> None:
        """Select the engines for the population's current rows."""
        population = self.population
        options = self.options
        self._engines: dict[int, Engine] = {}
        self._build_engine: EngineBuilder | None = None
        if isinstance(population, Swarms):
            self.plan = plan_swarm(population.swarm_models[0])
            self._general_engine: Engine = SwarmEngine(population, self.optimizer)
            return
        self._general_engine = TorchEngine(
            population,
            self.optimizer,
            self._batches,
            options.precision,
            options.accumulate_grad_batches,
            self._clip_gradients if options.gradient_clip_val else None,
        )
        if options.accumulate_grad_batches != 1:
            self.plan = TrainingPlan(EngineKind.TORCH, "trainer.accumulate_grad_batches")
        elif options.gradient_clip_val:
            self.plan = TrainingPlan(EngineKind.TORCH, "trainer.gradient_clip_val")
        else:
            self.plan, self._build_engine = select_engine(
                population, self.optimizer, self._batches, options.precision
            )

    def _select_evaluator(self) -> None:
        """Select the kernel for validation if it trains the population's current rows whole."""
        self._evaluator: KernelEvaluator | None = None
        is_in_kernel = self.plan.engine is EngineKind.KERNEL and not self.plan.torch_layers
        if is_in_kernel and self._validation_batches:
            self._evaluator = build_kernel_evaluator(self.population, self._validation_batches)

    def _mask_ended_members(self) -> None:
        rows = self.population.get_masked_rows()
        for engine in (*self._engines.values(), self._evaluator):
            if engine and rows:
                engine.mask_rows(rows)

    def _get_engine(self, batch_size: int) -> Engine:
        # The first step creates the optimizer's state, which the other engines update in place.
        if not (self._build_engine and self.counters.step_count):
            return self._general_engine
        if batch_size not in self._engines:
            self._engines[batch_size] = self._build_engine(batch_size) or self._general_engine
            self._mask_ended_members()
        return self._engines[batch_size]

    def _list_rates(self, step_count: int) -> list[float]:
        """Return the next `step_count` learning rates, advancing a per-step scheduler."""
        group = self.optimizer.param_groups[0]
        if self.scheduler_interval != "step":
            return [group.get("lr", 0.0)] * step_count
        rates = [group["lr"]]
        for _ in range(step_count - 1):
            self.schedulers[0].step()
            rates.append(group["lr"])
        return rates

    def _clip_gradients(self) -> None:
        limit = self.options.gradient_clip_val
        assert limit
        if self.options.clips_by_value:
            nn.utils.clip_grad_value_(self.optimizer.param_groups[0]["params"], limit)
        else:
            self.population.clip_member_gradients(limit)

    # Evaluation

    def _evaluate_validation(self, with_predictions: bool) -> Evaluation:
        """Score the validation samples, with the kernel's metrics if it has an evaluator."""
        # The kernel gives the metrics whenever it can, so that equal weights have equal scores.
        if self._evaluator and not with_predictions:
            evaluation = Evaluation(self.population.task, self.population.row_members, {}, None)
        else:
            evaluation = self._evaluate_batches(self._validation_batches, "val", with_predictions)
        if self._evaluator:
            self.population.val_scores.update(self._evaluator.compute_totals())
            evaluation.metrics = _pop_metrics(self.population.val_scores)
        return evaluation

    @torch.no_grad()
    def _evaluate_batches(self, batches: Batches, stage: str, with_predictions: bool) -> Evaluation:
        """Score the population on `batches` in evaluation mode, then restore its modes."""
        population = self.population
        precision = self.options.precision
        scores = population.val_scores
        scores.predictions = [] if with_predictions else None
        # A user may have put some modules, such as a frozen BatchNorm, in evaluation mode.
        training_modules = [module for module in population.modules() if module.training]
        population.eval()
        population.zero_grad()  # as Lightning does; a user's layer may read its gradients
        for batch in islice(batches, self._count_batches(batches, stage)):
            with precision.forward_context():
                population.score_batch(convert_batch(batch, precision), scores)
        for module in training_modules:
            module.training = True
        predictions = None
        if scores.predictions:
            outputs, targets = zip(*scores.predictions, strict=True)
            predictions = torch.cat(outputs, 2).cpu(), torch.cat(targets, 1).cpu()
        scores.predictions = None
        return Evaluation(
            population.task, population.row_members, _pop_metrics(scores), predictions
        )

    def _log_metrics(self, stage: str, metrics: dict[str, list[float]]) -> None:
        for row, member in enumerate(self.population.row_members):
            if member not in self.population.ended_members:
                member_metrics = {name: values[row] for name, values in metrics.items()}
                self._log_member_metrics(member, stage, member_metrics)

    def _log_member_metrics(self, member: int, stage: str, metrics: dict[str, float]) -> None:
        prefixed = {f"{stage}/{name}": value for name, value in metrics.items()}
        self.population.metrics[member].update(prefixed)
        self.hooks.on_metrics(member, prefixed, self.counters.epoch_count - 1)

    def _count_batches(self, batches: Batches, stage: str) -> int:
        """Return how many of `batches` the option `limit_{stage}_batches` leaves."""
        limit = getattr(self.options, f"limit_{stage}_batches")
        if isinstance(limit, int):
            return min(limit, len(batches))
        count = int(limit * len(batches))
        if limit and len(batches) and not count:
            raise InputError(
                f"trainer.limit_{stage}_batches={limit} leaves none of the {len(batches)} batches"
            )
        return count

    def _compute_validation_interval(self) -> int:
        """Return the number of training batches between two validations."""
        interval = self.options.val_check_interval
        if not isinstance(interval, int) or not self.has_validation:
            return max(int(self.batch_count * min(interval, 1)), 1)
        if interval > self.batch_count > 0:
            raise InputError(
                f"trainer.val_check_interval={interval} exceeds the {self.batch_count} training"
                " batches of an epoch"
            )
        return interval


def _pop_metrics(scores: Scores) -> dict[str, list[float]]:
    """Return each metric in `scores` with one value per row, and reset `scores`."""
    metrics = {name: values.tolist() for name, values in scores.compute().items()}
    scores.reset()
    return metrics
