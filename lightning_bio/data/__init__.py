"""DataModules. Each gives a model its input shape and a summary of its targets."""

from lightning_bio.data.arrays import Arrays
from lightning_bio.data.base import Splits, SupervisedData
from lightning_bio.data.corpora import IMDB, Dinosaurs
from lightning_bio.data.forecasting import MackeyGlass
from lightning_bio.data.image_folder import ImageFolder
from lightning_bio.data.series import Series
from lightning_bio.data.table import Table
from lightning_bio.data.toy import XOR, Digits, GaussianNoise, Spirals
from lightning_bio.data.vision import CIFAR10, CIFAR100, MNIST, FashionMNIST

__all__ = [
    "CIFAR10",
    "CIFAR100",
    "IMDB",
    "MNIST",
    "XOR",
    "Arrays",
    "Digits",
    "Dinosaurs",
    "FashionMNIST",
    "GaussianNoise",
    "ImageFolder",
    "MackeyGlass",
    "Series",
    "Spirals",
    "Splits",
    "SupervisedData",
    "Table",
]
