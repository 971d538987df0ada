"""LightningModules, DataModules and callbacks in the idioms that researchers use."""

import copy
from pathlib import Path

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset


class PlateauModel(LightningModule):
    """Tests by its `validation_step`, and fails in epoch 5 if the file `fail` exists."""

    def __init__(self, lr: float = 0.3):
        super().__init__()
        self.linear = torch.nn.Linear(4, 2)
        self.lr = lr

    def training_step(self, batch):
        if self.current_epoch == 5 and Path("fail").exists():
            raise RuntimeError("the file `fail` exists")
        return cross_entropy(self.linear(batch[0]), batch[1])

    def validation_step(self, batch):
        loss = cross_entropy(self.linear(batch[0]), batch[1])
        self.log_dict({"val/loss": loss, "countdown": 99.0 - self.current_epoch})

    test_step = validation_step

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.lr)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "monitor": "countdown"},
        }


class SeededLoaders(LightningDataModule):
    """Each loader has its own generator."""

    def create_loader(self, seed, shuffle=False):
        generator = torch.Generator().manual_seed(seed)
        samples = TensorDataset(torch.randn(30, 4, generator=generator), torch.arange(30) % 2)
        return DataLoader(samples, 10, shuffle=shuffle, generator=generator)

    def train_dataloader(self):
        return self.create_loader(0, shuffle=True)

    def val_dataloader(self):
        return self.create_loader(1)

    def test_dataloader(self):
        return self.create_loader(2)


class _RandomSamples(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.randn(4), index % 2


class RandomTrainingData(SeededLoaders):
    def train_dataloader(self):
        return DataLoader(_RandomSamples(), 10)


class JitteredImages(LightningDataModule):
    """Trains on augmented versions of the 14 images in `pictures`, and tests on the originals."""

    def load_images(self, is_augmented):
        from torchvision import datasets, transforms

        steps = [transforms.Resize((2, 2)), transforms.ToTensor()]
        if is_augmented:
            steps.insert(0, transforms.ColorJitter(0.5))
        return datasets.ImageFolder("pictures", transforms.Compose(steps))

    def train_dataloader(self):
        return DataLoader(Subset(self.load_images(is_augmented=True), range(14)), 7)

    def test_dataloader(self):
        return DataLoader(self.load_images(is_augmented=False), 7)


class RestoreFirstEpoch(Callback):
    def on_train_epoch_end(self, trainer, model):
        if trainer.current_epoch == 0:
            self.first_weights = copy.deepcopy(model.state_dict())

    def on_fit_end(self, trainer, model):
        model.load_state_dict(self.first_weights)
