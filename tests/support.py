"""Sample data for several test modules, and classes that tests name on the command line."""

import enum
import gzip
import hashlib
import io
import math
import os
import pickle
import signal
import struct
import sys
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_bio.batches import Batches, Samples
from lightning_bio.kernels.launch import COMPILE_NOTICE_TEXT
from lightning_bio.models import MLP

ROOT = Path(__file__).parent.parent
CLI_COMMAND = [sys.executable, "-m", "lightning_bio"]


def strip_compile_notice(stderr):
    """Remove from `stderr` the line that depends on which kernels earlier tests have compiled."""
    return stderr.replace(f"{COMPILE_NOTICE_TEXT}\n", "")


def create_quiet_trainer(**options):
    """Create a CPU Trainer that prints and saves nothing, unless `options` says otherwise."""
    defaults = {
        "accelerator": "cpu",
        "enable_checkpointing": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
        "logger": False,
    }
    return Trainer(**(defaults | options))


def create_fixed_batches(x, labels, rows):
    """Create a loader whose batches are the indices in `rows`, shaped (steps, batch size)."""
    return Batches(Samples(x, labels, rows.flatten()), rows.shape[1])


def build_spec(name, **options):
    """Return the config of the class `name`, which is in `torch.nn` unless it has a module."""
    return {"class_path": name if "." in name else f"torch.nn.{name}", "init_args": options}


def write_idx(directory, train_count=64, test_count=16, is_compressed=True):
    """Write MNIST's four files to `directory`. In each image, the row of its label is white."""
    directory.mkdir(parents=True, exist_ok=True)
    for split, count in {"train": train_count, "t10k": test_count}.items():
        labels = (torch.arange(count) % 10).byte()
        images = torch.zeros(count, 28, 28, dtype=torch.uint8)
        images[torch.arange(count), labels.long()] = 255
        for name, array in {"images-idx3": images, "labels-idx1": labels}.items():
            header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            contents = header + array.numpy().tobytes()
            path = directory / f"{split}-{name}-ubyte"
            if is_compressed:
                path.with_suffix(".gz").write_bytes(gzip.compress(contents))
            else:
                path.write_bytes(contents)


def write_cifar(directory, dataset_class, monkeypatch):
    """Write a small CIFAR archive to `directory`, and patch its checksums into `dataset_class`."""
    class_count = 10 if dataset_class.__name__ == "CIFAR10" else 100
    batch = {
        "data": np.arange(2600 * 3072, dtype=np.uint8).reshape(2600, -1),
        "labels": [index % class_count for index in range(2600)],
    }
    metadata = {dataset_class.meta["key"]: list(map(str, range(class_count)))}
    checksums = {}
    path = directory / dataset_class.filename
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        for name, value in {"a": batch, "b": batch, "test": batch, "meta": metadata}.items():
            contents = pickle.dumps(value)
            checksums[name] = hashlib.md5(contents).hexdigest()
            _add_archive_member(archive, f"{dataset_class.base_folder}/{name}", contents)
    attributes = {
        "train_list": [["a", checksums["a"]], ["b", checksums["b"]]],
        "test_list": [["test", checksums["test"]]],
        "meta": {**dataset_class.meta, "filename": "meta", "md5": checksums["meta"]},
        "tgz_md5": hashlib.md5(path.read_bytes()).hexdigest(),
    }
    for name, value in attributes.items():
        monkeypatch.setattr(dataset_class, name, value)
    return path


def write_imdb(path, extra=()):
    """Write a small IMDB archive to `path`. Each review has one word that no other has.

    `extra` holds further (name, text) pairs.
    """
    with tarfile.open(path, "w:gz") as archive:
        for split in ("train", "test"):
            for label, word in (("neg", "dull"), ("pos", "fine")):
                for index in range(20):
                    text = f"A {word},<br />{word.upper()} film: {split}{label}{index}"
                    text += " yes" * (index % 3)
                    name = f"aclImdb/{split}/{label}/{index}_1.txt"
                    _add_archive_member(archive, name, text.encode())
        for name, text in extra:
            _add_archive_member(archive, name, text.encode())


def _add_archive_member(archive, name, contents):
    member = tarfile.TarInfo(name)
    member.size = len(contents)
    archive.addfile(member, io.BytesIO(contents))


def create_fruit_table(seed=0):
    """Create 120 rows from `seed`: integers, floats with missing values, a category and a label."""
    rng = np.random.default_rng(seed)
    labels = np.arange(120) % 3
    is_missing = rng.random(120) < 0.1
    widths = (labels + rng.normal(3, 0.3, 120)).round(2)
    return pd.DataFrame(
        {
            "grams": 900 + 300 * labels + rng.integers(200, size=120),
            "width": np.where(is_missing, np.nan, widths),
            "colour": rng.choice(["red", "green"], 120),
            "kind": np.array(["apple", "pear", "plum"])[labels],
        }
    )


def write_images(directory, count=10):
    """Write `count` distinct images of different widths to each of two class directories."""
    for colour in ("red", "blue"):
        (directory / colour).mkdir(parents=True)
        for index in range(count):
            image = Image.new("RGB", (9 + index, 7), colour)
            image.putpixel((index, 3), (9, 200, 9))
            image.save(directory / colour / f"{index}.png")


class FailingMLP(MLP):
    """Raises an error in training if its first hidden layer has more than 10 units."""

    def training_step(self, batch, batch_idx):
        if self.hparams["hidden"][0] > 10:
            raise RuntimeError("too wide")
        return super().training_step(batch, batch_idx)


class CrashOnceMLP(MLP):
    """Kills its process in the second epoch, once per working directory."""

    def on_train_epoch_start(self):
        if self.current_epoch == 1 and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), int(os.environ.get("DYING_SIGNAL", signal.SIGKILL)))


class BatchEndCallback(Callback):
    """Does nothing, but its hook makes each network train alone under a Trainer."""

    def on_train_batch_end(self, *args):
        pass


class CustomNetwork(nn.Sequential):
    def __init__(self, input_shape: list[int], num_classes: int, width: int = 16):
        super().__init__(
            nn.Flatten(),
            nn.Linear(math.prod(input_shape), width),
            nn.Tanh(),
            nn.Linear(width, num_classes),
        )


class CustomDataModule(LightningDataModule):
    """Ordinary DataLoaders, with no test data and no declared input shape or class count."""

    def setup(self, stage):
        x = torch.randn(205, 2, generator=torch.Generator().manual_seed(0))
        y = (x[:, 0] > 0).long()
        self.train = TensorDataset(x[5:], y[5:])
        self.val = TensorDataset(x[:5], y[:5])

    def train_dataloader(self):
        return DataLoader(self.train, 20, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, 2)


class Colour(enum.Enum):
    RED = 1


class ThirdPartyModel(LightningModule):
    """A plain LightningModule, with non-JSON hyperparameters and metric names that MLflow rejects."""

    def __init__(
        self,
        head: nn.Module,
        directory: Path = Path("somewhere"),
        colour: Colour = Colour.RED,
        note: str = "",
    ):
        super().__init__()
        self.save_hyperparameters()
        self.head = head

    def forward(self, x):
        return self.head(x.flatten(1))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        loss = self.training_step(batch)
        self.log_dict({"val/loss": loss, "α": 1.0, "γ": 2.0, "top@1": 3.0, "top#1": 4.0})

    def test_step(self, batch):
        self.log("test/loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


THIRD_PARTY_MODEL = build_spec(
    "tests.support.ThirdPartyModel", head=build_spec("Linear", in_features=64, out_features=10)
)
