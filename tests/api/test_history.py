"""`Results.history` has one row per epoch, whatever index a metric was logged with."""

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn

import lightning_bio
from lightning_bio.models import MLP

EPOCH_COUNT = 3
STEPS_PER_EPOCH = 4
DATA = {"data.batch_size": 10, "data.val_size": 10, "data.test_size": 0}


class StepLoggingMLP(MLP):
    def training_step(self, batch, batch_idx):
        self.log("train/global_step", float(self.global_step))
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("val/current_epoch", float(self.current_epoch))
        return super().validation_step(batch, batch_idx)


class StepLoggingModule(LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2)

    def forward(self, x):
        return self.linear(x)

    def training_step(self, batch, batch_idx):
        self.log("train/global_step", float(self.global_step))
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))
        self.log("val/current_epoch", float(self.current_epoch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit_history(model, **trainer_options):
    data = torch.randn(50, 3).numpy(), (torch.arange(50) % 2).numpy()
    trainer = {"max_epochs": EPOCH_COUNT, **trainer_options}
    return lightning_bio.fit(model, data, trainer=trainer, **DATA).history


@pytest.mark.parametrize("logging_interval", [1, STEPS_PER_EPOCH])
@pytest.mark.parametrize("model", [StepLoggingMLP, StepLoggingModule])
def test_metric_logged_by_step_has_its_last_value_in_each_epoch(client, model, logging_interval):
    history = fit_history(model, log_every_n_steps=logging_interval)
    assert history.index.tolist() == [0, 1, 2]
    assert history["val/current_epoch"].tolist() == [0, 1, 2]
    assert history["train/global_step"].tolist() == [3, 7, 11]
    assert history.notna().all(axis=None)


def test_validation_after_calibration_is_not_an_epoch(client):
    assert fit_history("DNM").index.tolist() == [0, 1, 2]


def test_sparse_validation_has_history_rows_and_a_valid_best_epoch(client):
    trainer = {"max_epochs": 5, "check_val_every_n_epoch": 3}
    result = lightning_bio.fit("MLP", "Digits", trainer=trainer)
    assert result.history["val/loss"].dropna().index.tolist() == [2]
    assert result.results[0].metrics["best/epoch"] == 4
