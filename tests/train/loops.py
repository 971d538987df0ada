"""Running `TrainingLoop` with the options of a Trainer."""

from lightning.pytorch import LightningDataModule

from lightning_bio.batches import Batches
from lightning_bio.train.base_population import BasePopulation, SingleNetwork
from lightning_bio.train.loop import LoopOptions, TrainingLoop
from tests.support import create_quiet_trainer


class TrainingBatches(LightningDataModule):
    """Trains on `batches`, and has no validation data."""

    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def train_dataloader(self):
        return self.batches

    def val_dataloader(self):
        return ()


def as_population(model):
    return model if isinstance(model, BasePopulation) else SingleNetwork(model)


def build_loop(model, data, **trainer_options):
    """Return a loop for `model`, a model or a population, on a DataModule or `Batches`."""
    if isinstance(data, Batches):
        data = TrainingBatches(data)
    options = LoopOptions.from_trainer(create_quiet_trainer(**trainer_options))
    return TrainingLoop(as_population(model), data, options)


def fit_in_loop(model, data, **trainer_options):
    loop = build_loop(model, data, **trainer_options)
    loop.fit()
    return loop
