"""`train_group`, and the Trainer that it builds for a user's code."""

import os
import signal
from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback, Trainer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close

from lightning_bio.config.resolving import resolve_config
from lightning_bio.config.trainers import build_trainer
from lightning_bio.data import Digits
from lightning_bio.jobs.members import plan_member
from lightning_bio.jobs.training import GroupSpec, train_group
from lightning_bio.models import MLP, Population
from lightning_bio.tracking.run_log import LAST_CHECKPOINT, Outcome, RunLog
from lightning_bio.train.engines.selection import EngineKind
from tests.support import build_spec

pytestmark = pytest.mark.slow

USER_CALLBACK = build_spec("tests.support.BatchEndCallback")


class FixedEpochPruner:
    """Prunes a member once it has trained for `epoch_count` epochs."""

    monitor = "val/auc"

    def __init__(self, epoch_count):
        self.epoch_count = epoch_count

    def __call__(self, history):
        return len(history[self.monitor]) == self.epoch_count


def train_members(learning_rates, trainer=None, model="MLP", directory=Path(), **group_options):
    """Train one group with a member for each of `learning_rates`; return its results and logs."""
    members = []
    for learning_rate in learning_rates:
        config = {
            "model": build_spec(f"lightning_bio.models.{model}", lr=learning_rate),
            "data": build_spec("lightning_bio.data.Digits"),
            "trainer": {"max_epochs": 2, "limit_train_batches": 5, **(trainer or {})},
            "seed_everything": 0,
        }
        members.append(plan_member(resolve_config(config), ""))
    configs = [member.config for member in members]
    group = GroupSpec(configs, [member.data_sizes for member in members], **group_options)
    run_logs = [RunLog(str(index), directory / str(index)) for index in range(len(members))]
    return train_group(group, run_logs), run_logs


def load_weights(run_log):
    return torch.load(run_log.directory / LAST_CHECKPOINT, weights_only=True)["state_dict"]


def test_only_the_best_trial_of_each_selection_is_tested_and_saved():
    results, run_logs = train_members(
        [1e-5, 0.01, 1e30, 1e-4, 1e-5, 0.01, 1e-5],
        selection_keys=["a", "a", "a", "b", "b", "c", ""],
        best_losses={"c": 0.0},
        test=True,
    )
    assert [index for index, result in enumerate(results) if not result.is_rejected] == [1, 3, 6]
    assert results[2].outcome is Outcome.DIVERGED
    assert results[1].validation_loss == pytest.approx(results[5].validation_loss)
    assert results[1].validation_loss < results[0].validation_loss
    for result, run_log in zip(results, run_logs, strict=True):
        is_selected = not result.is_rejected
        assert "val/accuracy" in run_log.history
        assert ("val/auc" in run_log.history) is is_selected
        assert ("test/loss" in run_log.history) is is_selected
        assert (run_log.directory / LAST_CHECKPOINT).exists() is is_selected


def test_rejected_trial_under_a_trainer_is_neither_tested_nor_saved():
    options = {"test": True, "selection_keys": ["a"], "best_losses": {"a": 0.0}}
    (result,), (run_log,) = train_members([0.01], {"callbacks": [USER_CALLBACK]}, **options)
    assert result.plan.engine is EngineKind.LIGHTNING
    assert result.is_rejected
    assert "test/loss" not in run_log.history
    assert not (run_log.directory / LAST_CHECKPOINT).exists()


@pytest.mark.parametrize(
    ("epoch_counts", "callbacks"),
    [([1, 9, 3, 2], []), ([2], [USER_CALLBACK])],
    ids=["population", "trainer"],
)
def test_pruned_member_keeps_the_weights_of_its_last_epoch(epoch_counts, callbacks):
    pruners = list(map(FixedEpochPruner, epoch_counts))
    trainer = {"max_epochs": 3, "callbacks": callbacks}
    results, run_logs = train_members([0.01] * len(pruners), trainer, pruners=pruners)
    ((inputs, labels),) = Digits().val_dataloader()
    for result, run_log, epoch_count in zip(results, run_logs, epoch_counts, strict=True):
        assert result.pruned_after_epoch == (epoch_count if epoch_count < 3 else None)
        assert len(run_log.history["train/loss"]) == min(epoch_count, 3)
        model = MLP.load_from_checkpoint(run_log.directory / LAST_CHECKPOINT).eval()
        loss = torch.nn.functional.cross_entropy(model(inputs), labels).item()
        assert result.validation_loss == pytest.approx(loss, abs=1e-5)


def test_best_scores_of_a_calibrated_model_are_after_calibration():
    stopping = build_spec("lightning.pytorch.callbacks.EarlyStopping", monitor="val/loss")
    (result,), (run_log,) = train_members([0.03], {"callbacks": [stopping]}, model="DNM")
    metrics = run_log.latest_metrics
    assert metrics["best/val/loss"] == metrics["val/loss"] == result.validation_loss
    assert metrics["val/loss"] < run_log.history["val/loss"][result.best_epoch]


def test_group_that_runs_out_of_memory_is_split(monkeypatch):
    learning_rates = [0.001, 0.002, 0.003, 0.004, 0.005]
    _, expected_logs = train_members(learning_rates, model="GliaMLP", directory=Path("unsplit"))
    compute_outputs = Population.compute_outputs_and_targets

    def fail_above_two_members(population, batch):
        if len(population.members) > 2:
            raise torch.OutOfMemoryError("out of memory")
        return compute_outputs(population, batch)

    monkeypatch.setattr(Population, "compute_outputs_and_targets", fail_above_two_members)
    results, run_logs = train_members(learning_rates, model="GliaMLP")
    assert [result.plan.member_count for result in results] == [2, 2, 1, 2, 2]
    for run_log, expected_log in zip(run_logs, expected_logs, strict=True):
        assert_close(load_weights(run_log), load_weights(expected_log), atol=1e-5, rtol=0)


def test_built_in_code_runs_no_trainer(monkeypatch):
    for stage in ("fit", "validate", "test"):
        monkeypatch.delattr(Trainer, stage)
    results, _ = train_members([0.01, 0.02], test=True)
    assert [result.outcome for result in results] == [Outcome.FINISHED] * 2
    assert not results[0].plan.has_obstacle


def test_time_limit_stops_the_kernel_after_min_epochs():
    (result,), (run_log,) = train_members([0.01], {"max_time": "00:00:00:00", "min_epochs": 1})
    assert result.plan.engine is EngineKind.KERNEL
    assert list(run_log.history["train/loss"]) == [0]


def test_user_logger_receives_the_metrics_of_the_kernel():
    logger = build_spec("lightning.pytorch.loggers.CSVLogger", save_dir="logs")
    (result,), (run_log,) = train_members([0.01], {"logger": logger, "max_epochs": 1})
    logged = pd.read_csv(next(Path("logs").rglob("metrics.csv")))
    assert result.plan.engine is EngineKind.KERNEL
    assert logged["train/loss"].max() == pytest.approx(run_log.history["train/loss"][0])
    assert logged["val/auc"].max() == pytest.approx(run_log.latest_metrics["val/auc"])


def test_global_optimizer_hook_is_called_at_every_step():
    calls = []
    with register_optimizer_step_post_hook(lambda *args: calls.append(args)):
        (result,), _ = train_members([0.01])
    assert result.plan.engine is EngineKind.LIGHTNING
    assert len(calls) == 10


def test_trainer_installs_no_signal_handler_and_loads_no_hpc_checkpoint(monkeypatch):
    def get_handlers():
        return [signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGUSR1)]

    class StateRecorder(Callback):
        def on_train_start(self, trainer, model):
            self.handlers = get_handlers()
            self.checkpoint_path = trainer.ckpt_path

    expected_handlers = get_handlers()
    monkeypatch.setattr(os, "environ", {**os.environ, "SLURM_NTASKS": "1", "SLURM_JOB_NAME": "job"})
    torch.save({}, "hpc_ckpt_1.ckpt")
    recorder = StateRecorder()
    trainer = build_trainer(resolve_config({"trainer": {"max_steps": 1}}), callbacks=[recorder])
    trainer.fit(MLP(), Digits())
    assert recorder.handlers == expected_handlers
    assert recorder.checkpoint_path is None


def test_only_training_samples_are_sharded_across_devices():
    trainer = build_trainer(resolve_config({"trainer": {"accelerator": "cpu", "devices": 2}}))
    trainer.training = True
    assert trainer.distributed_sampler_kwargs["num_replicas"] == 2
    trainer.validating = True
    assert trainer.distributed_sampler_kwargs["num_replicas"] == 1
