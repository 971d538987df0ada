"""The small built-in data sets that need no download."""

from abc import abstractmethod
from typing import Any

import numpy as np
import torch

from lightning_bio.data.array_files import MAX_VALUES
from lightning_bio.data.base import Splits, SupervisedData
from lightning_bio.data.preprocessing import UNIT_LEVELS, Levels
from lightning_bio.errors import InputError, check_range

MAX_POINTS = 10_000_000

Points = tuple[np.ndarray, np.ndarray]
"""Coordinates (points, 2) and labels (points,)."""


class Digits(SupervisedData):
    """1,797 digits of 8 × 8 pixels, with no download. Every fifth one is a test sample.

    Args:
        batch_size: The training batch size, per device.
        val_size: Training samples held out for validation: a count, or a fraction below 1.
    """

    pixel_levels = Levels(0, 16)

    def __init__(self, *, batch_size: int = 32, val_size: int | float = 0.2, **kwargs: Any) -> None:
        super().__init__(batch_size=batch_size, val_size=val_size, **kwargs)

    def load(self) -> Splits:
        """Return scikit-learn's digits, scaled to [0, 1], with every fifth as a test sample."""
        from sklearn.datasets import load_digits  # slow to import, and needed only here

        digits = load_digits()
        x = torch.from_numpy(digits.images).float().unsqueeze(1) / 16
        y = torch.from_numpy(digits.target).long()
        is_test = torch.arange(len(y)) % 5 == 4
        return Splits(x[~is_test], y[~is_test], x[is_test], y[is_test], num_classes=10)


class _Points(SupervisedData):
    """Two classes of points in the unit square that are not linearly separable.

    Validation and test points are generated separately, so all defining points are trained on.
    """

    feature_names = ("x", "y")
    pixel_levels = UNIT_LEVELS

    def __init__(self, points: int, noise: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_range("points", points, 1, MAX_POINTS)
        check_range("noise", noise, 0)
        if (self.val_size, self.val_split) != (0.1, "random"):
            raise InputError(
                f"{type(self).__name__} generates its own validation points; remove val_size and"
                " val_split"
            )
        self.points = points
        self.noise = noise

    @abstractmethod
    def generate_points(self, stage: int) -> Points:
        """Return the noiseless points of `stage`: training (0), validation (1) or testing (2)."""

    def load(self) -> Splits:
        """Generate the training, validation and test points, and add Gaussian noise."""
        rng = np.random.default_rng([self.seed, 0, 4])
        inputs = []
        labels = []
        for stage in range(3):
            coordinates, classes = self.generate_points(stage)
            noise = rng.normal(0, self.noise, coordinates.shape)
            inputs.append(torch.from_numpy(coordinates + noise).float())
            labels.append(torch.from_numpy(classes).long())
        train_count = len(labels[0])
        return Splits(
            train_x=torch.cat(inputs[:2]),
            train_y=torch.cat(labels[:2]),
            test_x=inputs[2],
            test_y=labels[2],
            num_classes=2,
            val_rows=torch.arange(train_count, train_count + len(labels[1])),
        )


class XOR(_Points):
    """The corners of the square. With no noise, all three splits are the same four points.

    It generates its own validation points, so it rejects `val_size` and `val_split`.

    Args:
        points: Points at each corner.
        noise: The standard deviation of the Gaussian noise on each coordinate.
    """

    def __init__(self, points: int = 1, noise: float = 0.0, **kwargs: Any) -> None:
        super().__init__(points, noise, **kwargs)

    def generate_points(self, stage: int) -> Points:
        corners = np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (self.points, 1))
        return corners, corners[:, 0] ^ corners[:, 1]


class Spirals(_Points):
    """Two spirals, each the other's negation. Held-out points lie between the training points.

    It generates its own validation points, so it rejects `val_size` and `val_split`.

    Args:
        turns: Turns of each spiral.
        points: Training points on each spiral.
        noise: The standard deviation of the Gaussian noise on each coordinate.
    """

    def __init__(
        self, turns: float = 1.0, points: int = 100, noise: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(points, noise, **kwargs)
        check_range("turns", turns, 0)
        check_range("points", points, 2, MAX_POINTS)
        self.turns = turns

    def generate_points(self, stage: int) -> Points:
        positions = np.linspace(0, 1, self.points)
        if stage:  # a third, or two thirds, of the way to the next training point
            positions = positions[:-1] + stage / 3 / (self.points - 1)
        angles = 2 * np.pi * self.turns * positions
        radii = 0.1 + 0.9 * positions
        spiral = radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1)
        return (np.vstack([spiral, -spiral]) + 1) / 2, np.repeat([0, 1], len(spiral))


class GaussianNoise(SupervisedData):
    """Vectors of standard normal values with random labels, and a sixth as many to test on.

    There is nothing to learn, so the training loss measures only a network's capacity.

    Args:
        size: The number of training samples, including those held out for validation.
        features: The number of values in a sample.
        classes: The number of classes.
    """

    pixel_levels = UNIT_LEVELS

    def __init__(
        self, size: int = 60_000, features: int = 784, classes: int = 10, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        check_range("size", size, 6)
        check_range("features", features, 1, MAX_VALUES // size)
        check_range("classes", classes, 2)
        self.size = size
        self.features = features
        self.classes = classes

    def load(self) -> Splits:
        """Draw standard normal inputs and independent random labels from `seed`."""
        rng = np.random.default_rng([self.seed, 0, 2])
        sample_count = self.size + self.size // 6
        x = torch.from_numpy(rng.standard_normal((sample_count, self.features), np.float32))
        y = torch.from_numpy(rng.integers(self.classes, size=sample_count))
        return Splits(x[: self.size], y[: self.size], x[self.size :], y[self.size :], self.classes)
