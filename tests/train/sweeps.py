"""Planning, grouping and training networks as a sweep does, but with no store and no report.

`options` are those of `fit` by their dotted names, such as `{"model": "MLP", "model.lr": 0.1}`.
No command starts, so parsed options and data stay cached between calls: name files by absolute
paths, and do not change them.
"""

from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

import torch

from lightning_bio.config.builders import build_model_and_data, silence_libraries
from lightning_bio.config.resolving import resolve_config
from lightning_bio.jobs.members import group_members
from lightning_bio.jobs.sweep import Sweep, plan_sweep
from lightning_bio.jobs.training import GroupSpec, TrainingResult, train_group
from lightning_bio.tracking.checkpoints import read_checkpoint
from lightning_bio.tracking.run_log import LAST_CHECKPOINT, RunLog
from tests.support import build_spec, create_quiet_trainer

# 6 steps per epoch, of which the last has a smaller batch.
SMALL_DIGITS = {"data": "Digits", "data.train_size": 180}


@dataclass
class TrainedNetwork:
    config: dict
    data_sizes: dict
    group_index: int
    result: TrainingResult
    run_log: RunLog

    @property
    def plan(self):
        return self.result.plan

    @property
    def metrics(self):
        return self.run_log.latest_metrics

    @property
    def checkpoint_path(self):
        return self.run_log.directory / LAST_CHECKPOINT

    def get_history(self, metric):
        """Return the values of `metric` by step."""
        return self.run_log.history[metric]

    def load_checkpoint(self):
        return torch.load(self.checkpoint_path, weights_only=True)

    def load_weights(self):
        return self.load_checkpoint()["state_dict"]

    def load_model_and_data(self):
        return build_model_and_data(self.config, read_checkpoint(self.checkpoint_path))

    def score_checkpoint(self, method="validate"):
        """Return the metrics of a Trainer's `method` on the checkpoint's model and data."""
        model, data = self.load_model_and_data()
        trainer = create_quiet_trainer(precision=self.config["trainer"].get("precision"))
        (metrics,) = getattr(trainer, method)(model, datamodule=data, verbose=False)
        return metrics


def build_early_stopping(monitor="val/loss", **options):
    return build_spec("lightning.pytorch.callbacks.EarlyStopping", monitor=monitor, **options)


def train_sweep(options, directory=None, **sweep_options):
    """Train the networks of a sweep, and return a `TrainedNetwork` for each.

    Args:
        directory: Receives the networks' files. Training resumes from any checkpoints in it.
        sweep_options: The arguments of `Sweep`.
    """
    silence_libraries()
    directory = Path(directory or mkdtemp(dir=".")).resolve()
    sweep = Sweep(**sweep_options)
    members = plan_sweep(resolve_config({}, {"seed_everything": 0, **options}), sweep)
    networks = {}
    for group_index, group in enumerate(group_members(members)):
        configs = [members[index].config for index in group.members]
        data_sizes = [members[index].data_sizes for index in group.members]
        spec = GroupSpec(configs, data_sizes, test=sweep.test, reason=group.reason)
        run_logs = [RunLog(str(index), directory / str(index)) for index in group.members]
        networks.update(zip(group.members, _train_spec(spec, run_logs, group_index), strict=True))
    return [networks[index] for index in range(len(members))]


def retrain_with_user_callback(network, test):
    """Train the config of `network` again with a callback, which makes a Trainer train it alone."""
    trainer = network.config["trainer"]
    callbacks = [*trainer.get("callbacks", []), build_spec("tests.support.BatchEndCallback")]
    config = {**network.config, "trainer": {**trainer, "callbacks": callbacks}}
    spec = GroupSpec([config], [network.data_sizes], test=test)
    (reference,) = _train_spec(spec, [RunLog("0", Path(mkdtemp(dir=".")).resolve())], 0)
    return reference


def _train_spec(spec, run_logs, group_index):
    results = train_group(spec, run_logs)
    for config, data_sizes, result, run_log in zip(
        spec.configs, spec.data_sizes, results, run_logs, strict=True
    ):
        assert not result.error, result.error
        yield TrainedNetwork(config, data_sizes, group_index, result, run_log)


def train_network(options):
    """Call `train_sweep` with `options` that define one network, and return its `TrainedNetwork`."""
    (network,) = train_sweep(options)
    return network
