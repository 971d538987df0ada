"""Stacking: running many small networks as one wide network with block-diagonal layers."""

from lightning_bio.train.stacking.chain import register
from lightning_bio.train.stacking.layer import Layer
from lightning_bio.train.stacking.stacked import Stacked, Unitwise

__all__ = ["Layer", "Stacked", "Unitwise", "register"]
