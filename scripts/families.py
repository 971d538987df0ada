"""Compare each family of models with its plain baseline.

The parts use Fashion-MNIST under noise, few samples and few weights, or the public tables in
LIGHTNING_BIO_DATA. Each writes its report to a directory of its name, and resumes when run again.
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.defaults import TABLES

import lightning_bio
from lightning_bio import models
from lightning_bio.data import FashionMNIST, Table

IMAGE_PARTS = ("dense", "convolutional", "residual", "recurrent")
TABLE_PARTS = ("tables", "branched")

type ModelFactories = dict[str, Callable[..., models.Supervised]]


def list_dense_models(width: int, **shared_options: Any) -> ModelFactories:
    """Return the dense models of `width` units. All but the DANNs have about as many weights."""
    glia = partial(models.GliaMLP, hidden=[width], **shared_options)
    dann = partial(models.DANN, hidden=[width], **shared_options)
    return {
        "MLP": partial(models.MLP, hidden=[width], **shared_options),
        "glia": glia,
        "glia, gain": partial(glia, coupling="gain"),
        "glia, spread": partial(glia, glia=4, alpha=0.135, spread=0.3),
        "glia, learned": partial(glia, learn=True),
        "DENN": partial(models.DENN, hidden=[width], **shared_options),
        "Maxout": partial(models.Maxout, hidden=[width // 2], **shared_options),
        "DANN": dann,
        "DANN, local": partial(dann, sampling="local"),
    }


def build_image_options(part: str) -> dict[str, Any]:
    """Return the arguments of `compare` for `part`, which is one of `IMAGE_PARTS`."""
    cnn_options: dict[str, Any] = {"channels": [8], "hidden": [32], "lr": 0.003, "patience": 10}
    resnet_options: dict[str, Any] = cnn_options | {"channels": [4]}
    lstm = partial(models.GliaLSTM, hidden=32, lr=0.01, patience=10)
    families = {
        "dense": list_dense_models(64, patience=10),
        "convolutional": {
            "CNN": partial(models.GliaCNN, glia=0, **cnn_options),
            "GliaCNN": partial(models.GliaCNN, **cnn_options),
            "DendriticCNN": partial(models.DendriticCNN, **cnn_options),
        },
        "residual": {
            "ResNet": partial(models.GliaResNet, glia=0, **resnet_options),
            "GliaResNet": partial(models.GliaResNet, **resnet_options),
        },
        "recurrent": {"LSTM": partial(lstm, glia=0), "GliaLSTM": lstm},
    }
    if part == "dense":
        curves = {
            "noise": [0.25, 0.5, 1],
            "train_size": [100, 300, 1000],
            "weights": [5000, 20_000, 80_000],
        }
    else:  # these models cost several times as much
        curves = {"noise": [0.25, 1], "train_size": [100, 1000], "weights": [5000, 20_000]}
    return {"data": FashionMNIST(train_size=1000), "models": families[part], **curves}


def build_table_options(part: str) -> dict[str, Any]:
    """Return the arguments of `compare` for `part`, which is one of `TABLE_PARTS`."""
    root = Path(os.environ["LIGHTNING_BIO_DATA"])
    tables = {}
    for file_name, overrides in TABLES.items():
        options: dict[str, Any] = {"target": -1, **overrides}
        tables[Path(file_name).stem.removeprefix("processed.")] = Table(root / file_name, **options)
    if part == "branched":  # only on tables: a product over an image's pixels would not learn
        return {"data": tables, "models": {"MLP": models.MLP, "DNM": models.DNM}}
    factories = list_dense_models(128)
    del factories["DANN, local"]  # local sampling needs images
    return {"data": tables, "models": factories}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = (*IMAGE_PARTS, *TABLE_PARTS)
    parser.add_argument("parts", nargs="*", choices=parts)
    for part in parser.parse_args().parts or parts:
        options = build_image_options(part) if part in IMAGE_PARTS else build_table_options(part)
        print(lightning_bio.compare(**options, repeats=1, name=part, output=part), flush=True)
