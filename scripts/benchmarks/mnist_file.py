"""MNIST for the plain PyTorch rivals. Importing Lightning would slow their steps by a third."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.harness import Timing, run_isolated

TRAIN_SIZE = 55_000  # the last 5,000 training images are the validation set


def write_mnist(directory: str) -> Path:
    """Write the training images to a file in `directory`, from another process."""
    path = Path(directory, "mnist.pt")
    run_isolated(partial(_save_tensors, path))
    return path


def load_mnist(path: Path) -> tuple[Tensor, Tensor]:
    """Return the pixels at `path` in [0, 1], shaped (60000, 784), and the labels."""
    pixels, labels = torch.load(path)
    return pixels / 255, labels


def _save_tensors(path: Path) -> Timing:
    from lightning_bio.data import MNIST

    splits = MNIST().splits
    torch.save(((splits.train_x.flatten(1) * 255).round().byte(), splits.train_y), path)
    return Timing(0)
